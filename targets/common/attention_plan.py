"""How attention's work is divided, in at most two dispatches.

A sequence with few queries, as in decoding, is bound by reading its keys. The first dispatch splits
those among workgroups, and each leaves a partial answer. The second merges the partial answers, and
takes the other sequences in tiles of queries. Which way a sequence goes, and where its keys are split,
depends on its own lengths alone, so the rest of the batch can't change its rounding.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from quiree.runtime.dtypes import F32, I32
from quiree.runtime.integers import ceil_div
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets.common.attention_batch import Batch, Sequence
from quiree.targets.common.attention_softmax import Partial, merged, reciprocal

# After a partial answer's sums come its top and its total, padded to 16 bytes.
_TRAILER = 4


class Dealer:
    """Deals items to the workgroups in turn, from one run of them to the next."""

    def __init__(self) -> None:
        self._next = b.Variable(b.workgroup().to(I32))

    def take(self, items: b.Value) -> Iterator[b.Value]:
        """Loops over this workgroup's among the next `items`."""
        for item in b.loop(self._next.get(), items, b.workgroups()):
            yield item.to(I32)
            self._next += b.workgroups().to(I32)
        self._next.set(self._next - items.to(I32))


@dataclass(frozen=True)
class Squads:
    """The query heads in squads of `size`, each of which shares every load of its KV head."""

    size: int
    per_kv_head: int
    batch: Batch

    @classmethod
    def of(cls, batch: Batch, largest: int) -> "Squads":
        per_kv_head = ceil_div(batch.group, largest)
        return cls(ceil_div(batch.group, per_kv_head), per_kv_head, batch)

    @property
    def count(self) -> int:
        return self.batch.kv_heads * self.per_kv_head

    def kv_head(self, squad: b.Value) -> b.Value:
        return squad // self.per_kv_head

    def first_head(self, squad: b.Value) -> b.Value:
        """Where squads do not fill a group, the last overlaps its neighbour, and repeats its answers."""
        group = self.batch.group
        return self.kv_head(squad) * group + b.minimum(
            squad % self.per_kv_head * self.size, group - self.size
        )


@dataclass(frozen=True)
class Tile:
    """A KV head's queries as rows, by token and then by head, from row `first` on.

    The sequence's last row stands in for any after it.
    """

    batch: Batch
    sequence: Sequence
    kv_head: b.Value
    first: b.Value

    @property
    def live_rows(self) -> b.Value:
        return self.sequence.tokens * self.batch.group - self.first

    def query_at(self, row: b.Index) -> b.Value:
        group, number = self.batch.group, self._number(row)
        return self.batch.query_at(self.sequence, number // group, self.kv_head * group + number % group)

    def end(self, row: b.Index) -> b.Value:
        return self.sequence.end(self._number(row) // self.batch.group).to(I32)

    def keys_of(self, first_row: b.Index, stop_row: b.Index) -> tuple[b.Value, b.Value]:
        """The start and stop of the keys that any of these rows sees."""
        return self.batch.start(self.end(first_row)), self.end(stop_row - 1)

    def _number(self, row: b.Index) -> b.Value:
        return b.minimum(row, self.live_rows - 1) + self.first


@dataclass(frozen=True)
class Plan:
    batch: Batch
    # Up to this many queries, a sequence has its keys split.
    few_tokens: int
    # The keys are in 2**n splits, where n of these lengths lie below their number.
    doublings: tuple[int, ...]
    # A split's length is a multiple of this.
    granule: int

    @property
    def has_splits(self) -> bool:
        return self.batch.token_counts[0] <= self.few_tokens

    @property
    def has_tiles(self) -> bool:
        return self.batch.token_counts[-1] > self.few_tokens

    @property
    def split_tokens(self) -> int:
        """The most queries, in all, whose keys are split."""
        return min(self.batch.tokens, self.batch.room * self.few_tokens) if self.has_splits else 0

    @property
    def most_splits(self) -> int:
        return 1 << len(self._doublings)

    @property
    def partials(self) -> Tensor:
        return Tensor.of(
            [self.most_splits, self.split_tokens, self.batch.heads, self.batch.dim + _TRAILER], F32
        )

    @property
    def _doublings(self) -> list[int]:
        return [length for length in self.doublings if length < (self.batch.window or self.batch.capacity)]

    def split_sequences(self) -> Iterator[tuple[Sequence, b.Value]]:
        """Loops over the sequences with few queries, each with its number of splits."""
        for sequence in self.batch.sequences():
            with b.when((sequence.tokens > 0) & (sequence.tokens <= self.few_tokens)):
                end, splits = sequence.end(sequence.tokens - 1), b.constant(1, I32)
                for length in self._doublings:
                    splits <<= (end > length).to(I32)
                yield sequence, splits

    def tiled_sequences(self) -> Iterator[Sequence]:
        for sequence in self.batch.sequences():
            with b.when(sequence.tokens > self.few_tokens):
                yield sequence

    def keys_of(
        self, sequence: Sequence, token: b.Value, split: b.Value, splits: b.Value
    ) -> tuple[b.Value, b.Value]:
        """The start and stop of a split. It may be empty."""
        end = sequence.end(token)
        start, step = self.batch.start(end), splits * self.granule
        length = (end - start + step - 1) // step * self.granule
        return b.minimum(start + split * length, end), b.minimum(start + (split + 1) * length, end)

    def partial_at(self, sequence: Sequence, token: b.Value, head: b.Value, split: b.Value) -> b.Value:
        """Where a partial answer starts: `dim` weighted sums, then their softmax's top and total."""
        batch = self.batch
        first = sequence.first if self.split_tokens == batch.tokens else sequence.index * self.few_tokens
        row = (b.as_index(split) * self.split_tokens + first + token) * batch.heads + head
        return row * (batch.dim + _TRAILER)

    def answer(
        self,
        partials: b.Buffer,
        query: tuple[Sequence, b.Value, b.Value],
        splits: b.Value,
        column: b.Index,
        lanes: int,
        at_once: int,
    ) -> b.Value:
        """Some columns of the answer to a sequence's token and head."""

        def partial(split: b.Value) -> Partial:
            at = self.partial_at(*query, split)
            trailer = partials.load(at + self.batch.dim, 2)
            return Partial(trailer[0], trailer[1], partials.load(at + column, lanes))

        whole = merged(partial, splits, lanes, at_once)
        return whole.sums * reciprocal(whole.total)
