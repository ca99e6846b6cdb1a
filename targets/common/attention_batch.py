"""The geometry of attention: where a sequence's queries and keys lie, and which keys a query sees."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from quiree.runtime.dtypes import I32, U32
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets.common.kv_formats import KvRows, kv_arrays
from quiree.targets.variant import DeclinedError

_LARGEST_HEAD = 512


@dataclass(frozen=True)
class Sequence:
    """Inside a kernel. It has `tokens` queries from number `first`, and `length` keys.

    Its first query sees the keys before `reach`, and each later one sees one more, if there is one.
    """

    index: b.Value
    first: b.Value
    tokens: b.Value
    length: b.Value
    reach: b.Value

    def end(self, token: b.Index) -> b.Value:
        """One past the last key that the query sees."""
        return b.clamp(self.reach + token, 0, self.length)


@dataclass(frozen=True)
class Cached:
    """The keys or the values, inside a kernel."""

    rows: KvRows
    # How far a KV head's row is from `Batch.key_row`.
    head_row: Callable[[b.Index], b.Index]
    # Applies a static scale to decoded values.
    rescale: Callable[[b.Value], b.Value] = lambda values: values

    def load(self, row: b.Index, column: b.Index, lanes: int) -> b.Value:
        return self.rescale(self.rows.load(row, column, lanes))


class Batch(ABC):
    """One call of an attention op. The methods work only on what `launch` passes to a kernel's body."""

    # Of all sequences together, and the bounds on one sequence's.
    tokens: int
    token_counts: range
    # The most sequences, and the most keys of one.
    room: int
    capacity: int
    kv_heads: int
    # Whether all the rows of one token lie together.
    heads_adjoin: bool
    soft_cap: float | None = None

    queries: b.Buffer
    keys: Cached
    values: Cached

    def __init__(self, q: Any, cache: Any, operands: list[Any], scale: float, window: int | None) -> None:
        self.result, self.scale, self.window = Tensor.of(q.shape, q.dtype), scale, window
        self.heads, self.dim = int(q.shape[1]), int(q.shape[-1])
        codes = kv_arrays(cache)[0]
        self.row_bytes = int(codes.shape[-1] * codes.dtype.itemsize)
        self._inputs = [q, *operands]
        if self.dim % 4 or self.dim > _LARGEST_HEAD:
            raise DeclinedError(f"D={self.dim} is not a multiple of 4 up to {_LARGEST_HEAD}")

    @property
    def group(self) -> int:
        """The query heads of one KV head."""
        return self.heads // self.kv_heads

    def launch(
        self,
        name: str,
        backend: b.Backend,
        grid: b.Cores | b.Blocks,
        body: Callable[..., None],
        inputs: list[Any],
        outputs: list[Tensor],
    ) -> Any:
        """Runs `body(*inputs, *outputs)` with the op's own operands at hand. Returns the first output."""

        def bound(queries: b.Buffer, *buffers: Any) -> None:
            own = len(self._inputs) - 1
            self.queries = queries
            self._bind(*buffers[:own])
            body(*buffers[own:])

        return b.launch(name, backend, grid, bound, self._inputs + inputs, outputs)[0]

    def sequences(self) -> Iterator[Sequence]:
        for index in b.loop(self.count()):
            yield self._sequence(index)

    def start(self, end: b.Value) -> b.Value:
        """The first key that a query sees, given its `end`."""
        return b.maximum(end - self.window, 0) if self.window else b.constant(0, end.dtype, end.lanes)

    def sees(self, key: b.Value, end: b.Value) -> b.Value:
        return (key < end) & (key + self.window >= end) if self.window else key < end

    @abstractmethod
    def _bind(self, *buffers: Any) -> None: ...

    @abstractmethod
    def _sequence(self, index: b.Value) -> Sequence: ...

    @abstractmethod
    def count(self) -> b.Index:
        """The sequences in use."""

    @abstractmethod
    def query_at(self, sequence: Sequence, token: b.Index, head: b.Index) -> b.Value:
        """Where a query starts in q, and its answer in the result."""

    @abstractmethod
    def key_row(self, sequence: Sequence, key: b.Value) -> b.Value:
        """The first row of the cache that belongs to a key below `sequence.length`."""

    def idle_tokens(self) -> Iterator[b.Value]:
        """This workgroup's share of the result's rows that no sequence owns."""
        return iter(())


class Contiguous(Batch):
    """The operands of `flash_attention`."""

    heads_adjoin = False

    def __init__(
        self, q: Any, k: Any, v: Any, *scalars: Any, causal: bool, scale: float, sliding_window: int | None
    ) -> None:
        super().__init__(q, k, [k, v, *(scalar.reshape(1) for scalar in scalars)], scale, sliding_window)
        self.room, self.kv_heads, self.capacity, _ = k.shape
        self._each, self._causal = int(q.shape[2]), causal
        self.tokens, self.token_counts = self.room * self._each, range(self._each, self._each + 1)

    def _bind(self, *buffers: Any) -> None:
        k, v, self._pos_offset, self._kv_len = buffers
        self.keys, self.values = (
            Cached(KvRows(data, None, None, self.dim), lambda head: head * self.capacity) for data in (k, v)
        )

    def _sequence(self, index: b.Value) -> Sequence:
        length = b.clamp(self._kv_len[0], 0, self.capacity)
        reach = b.clamp(self._pos_offset[0], 0, self.capacity) + 1 if self._causal else length
        return Sequence(index, index * self._each, b.constant(self._each, I32), length, reach)

    def count(self) -> b.Index:
        return self.room

    def query_at(self, sequence: Sequence, token: b.Index, head: b.Index) -> b.Value:
        return ((sequence.index * self.heads + head) * self._each + token) * self.dim

    def key_row(self, sequence: Sequence, key: b.Value) -> b.Value:
        return sequence.index * (self.kv_heads * self.capacity) + key


class Paged(Batch):
    """The operands of `ragged_paged_attention`."""

    heads_adjoin = True

    def __init__(
        self,
        q: Any,
        kv_pages: Any,
        *indices: Any,
        sm_scale: float,
        sliding_window: int | None,
        soft_cap: float | None,
        k_scale: float | None,
        v_scale: float | None,
    ) -> None:
        super().__init__(q, kv_pages, [*kv_arrays(kv_pages), *indices], sm_scale, sliding_window)
        self._cache, self._static_scales, self.soft_cap = kv_pages, (k_scale, v_scale), soft_cap
        self._pages, self._page_size, both, _ = map(int, kv_pages.shape)
        self.room, self._pages_per_seq = indices[1].shape
        self.kv_heads, self.capacity = both // 2, self._pages_per_seq * self._page_size
        self.tokens, self.token_counts = q.shape[0], range(1, q.shape[0] + 1)

    def _bind(self, *buffers: Any) -> None:
        *cache, self._kv_lens, self._table, self._bounds, self._num_seqs = buffers
        rows = KvRows.of(self._cache, *cache)

        def cached(parity: int, scale: float | None) -> Cached:
            return Cached(
                rows,
                lambda head: head * 2 + parity,
                lambda values: values if scale is None else b.rounded(values * scale, self.result.dtype),
            )

        self.keys, self.values = map(cached, (0, 1), self._static_scales)

    def _bound(self, index: b.Index) -> b.Value:
        return b.clamp(self._bounds[index], 0, self.tokens)

    def _sequence(self, index: b.Value) -> Sequence:
        first, length = self._bound(index), b.clamp(self._kv_lens[index], 0, self.capacity)
        tokens = b.maximum(self._bound(index + 1) - first, 0)
        return Sequence(index, first, tokens, length, length - tokens + 1)

    def count(self) -> b.Index:
        return b.clamp(self._num_seqs[0], 0, self.room)

    def query_at(self, sequence: Sequence, token: b.Index, head: b.Index) -> b.Value:
        return ((b.as_index(sequence.first) + token) * self.heads + head) * self.dim

    def key_row(self, sequence: Sequence, key: b.Value) -> b.Value:
        column, slot = ((key.to(U32) // self._page_size).to(I32), (key.to(U32) % self._page_size).to(I32))
        page = b.clamp(self._table[sequence.index * self._pages_per_seq + column], 0, self._pages - 1)
        return (page * self._page_size + slot) * (2 * self.kv_heads)

    def idle_tokens(self) -> Iterator[b.Value]:
        for token in b.loop(b.workgroup(), self.tokens, b.workgroups()):
            with b.when((token < self._bound(0)) | (token >= self._bound(self.count()))):
                # Bounds that a device computed may decrease, and then own rows even here.
                owners = b.Variable(0, I32)
                for sequence in self.sequences():
                    owners += ((sequence.first <= token) & (token < sequence.first + sequence.tokens)).to(I32)
                with b.when(owners.equals(0)):
                    yield token
