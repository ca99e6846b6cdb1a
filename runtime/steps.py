"""Runs a model on a batch of sequences, over its paged KV cache."""

import threading
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from quiree.runtime import queues, trees
from quiree.runtime.arrays import DeviceArray
from quiree.runtime.dtypes import F32, I32, HostArray
from quiree.runtime.errors import ArgumentError, OutOfContextError, TargetError
from quiree.runtime.functions import Function, Workspace
from quiree.runtime.integers import ceil_div
from quiree.runtime.manifest import ModelInfo
from quiree.runtime.module import Module
from quiree.runtime.plans import Prepared
from quiree.runtime.sampling import top_logit
from quiree.runtime.trees import Tensor


class Chunk(NamedTuple):
    """The next tokens of one sequence.

    start: how many of its tokens are in the cache already.
    pages: its page table, with room for the new ones.
    outputs: how many of the last tokens to give a result for.
    """

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]
    outputs: int = 1


def checked_indices(name: str, values: Any, count: int, of: str) -> Sequence[int]:
    try:
        if isinstance(values, str | bytes | Set | Mapping):
            raise TypeError(
                "it is text" if isinstance(values, str) else f"its type is {type(values).__name__}"
            )
        indices = array("i", values.tolist() if hasattr(values, "tolist") else values)
    except (TypeError, OverflowError) as error:
        raise ArgumentError(f"{name} must be a flat list of int32 values: {error}") from None
    if not indices:
        raise ArgumentError(f"{name} is empty; expected at least one of the {of}")
    if min(indices) < 0 or max(indices) >= count:
        at = next(at for at, index in enumerate(indices) if not 0 <= index < count)
        raise ArgumentError(
            f"{name} has {indices[at]} at position {at}; expected 0 to {count - 1}, for {count} {of}"
        )
    return indices


def check_context(length: int, context: int) -> None:
    if length > context:
        raise OutOfContextError(
            f"out of context: the sequence has {length} tokens, and the limit is {context}; "
            "shorten it, or compile with a larger context"
        )


def _check_apart(chunks: Sequence[Chunk], size: int) -> None:
    if len(chunks) < 2:
        return
    written = sorted(
        (pages[at], max(start - at * size, 0), min(start + len(tokens) - at * size, size), number)
        for number, (tokens, start, pages, _) in enumerate(chunks)
        for at in range(start // size, len(pages))
    )
    for (page, _, stop, first), (next_page, slot, _, second) in pairwise(written):
        if page == next_page and slot < stop:
            raise ArgumentError(
                f"chunks {first} and {second} both write slot {slot} of page {page}; give each sequence "
                "pages of its own, and write a shared prefix only once"
            )


class Stepper:
    """Owns a cache, and the arrays that calls read and fill. Threads take turns."""

    def __init__(self, module: Module, info: ModelInfo) -> None:
        self._module, self._info, self._step, self._head = module, info, module["step"], module["head"]
        device, self._most_tokens = module.put(np.zeros(1, I32)).device, self._step.signature.buckets[-1]
        if device.target == "tpu" and not device.emulated:
            raise TargetError("running a whole model on a TPU is not implemented; load another target")
        given = {p.name: p.tree for entry in (self._step, self._head) for p in entry.signature.parameters}
        self._caches = trees.build(given["caches"], lambda tensor: DeviceArray.reserve(device, tensor))
        self._tables = trees.build(given["tables"], lambda tensor: np.zeros(tensor.shape, I32))
        self._tokens, self._positions = (np.zeros(self._most_tokens, I32) for _ in range(2))
        self._counting = np.arange(info.context, dtype=I32)
        self._hidden = trees.build(given["hidden"], lambda tensor: DeviceArray.reserve(device, tensor))
        self._in_order = module.put(np.arange(info.sequences, dtype=I32))
        self._logits = DeviceArray.reserve(device, Tensor.of((info.sequences, info.vocabulary), F32))
        self._best = DeviceArray.reserve(device, Tensor.of((info.sequences,), I32))
        # Prepared calls, by their count of rows, and the scratch that those of one bucket share.
        self._decodes: dict[int, Prepared] = {}
        self._workspaces: dict[Function, Workspace] = {}
        self._lock = threading.Lock()

    def step(self, chunks: Iterable[Chunk], greedy: bool = False) -> HostArray:
        return self.run(self._checked(chunks), greedy)

    def run(self, checked: list[Chunk], greedy: bool) -> HostArray:
        """Takes chunks that are known to be sound. Each has only the pages that it needs."""
        count = sum(chunk.outputs for chunk in checked)
        results = np.empty(count, I32) if greedy else np.empty((count, self._info.vocabulary), F32)
        done = 0
        with self._lock, self._recovering(), self._hidden.device.together():
            for pieces in self._calls(checked, self._most_tokens):
                rows, wanted = self._fill_tables(pieces)
                if rows == len(wanted) <= self._info.sequences:
                    self._decode(rows)
                    self._read(results[done : done + rows])
                else:
                    self._step(*self._arguments(rows), out=self._step_results(rows))
                    self._run_head(wanted, results[done:])
                done += len(wanted)
            queues.settle(results)
        return results

    def layer_outputs(self, chunk: Chunk) -> HostArray:
        """[layers, tokens, hidden]."""
        entry, parts = self._module["layers"], []
        with self._lock:
            for pieces in self._calls(self._checked([chunk]), entry.signature.buckets[-1]):
                outputs, _ = entry(*self._arguments(self._fill_tables(pieces)[0]))
                parts.append(np.stack([np.asarray(output) for output in outputs]))
        return np.concatenate(parts, axis=1)

    @contextmanager
    def _recovering(self) -> Iterator[None]:
        """After a GPU's failure, a prepared call would still wait on the semaphore that failed."""
        try:
            yield
        except TargetError:
            self._decodes.clear()
            raise

    def _checked(self, chunks: Iterable[Chunk]) -> list[Chunk]:
        """All are checked before the first is run, so that a refused step changes nothing."""
        info, checked = self._info, []
        if isinstance(chunks, Chunk) or not isinstance(chunks, Iterable):
            raise ArgumentError(f"chunks is a {type(chunks).__name__}; expected a list of quiree.Chunk")
        for number, chunk in enumerate(chunks):
            try:
                if not isinstance(chunk, Chunk):
                    raise ArgumentError(f"it is a {type(chunk).__name__}; expected a quiree.Chunk")
                tokens = checked_indices("tokens", chunk.tokens, info.vocabulary, "token ids")
                pages = checked_indices("pages", chunk.pages, info.pages, "pages")
                start, outputs = chunk.start, chunk.outputs
                if not isinstance(start, int | np.integer) or start < 0:
                    raise ArgumentError(f"start is {start!r}; expected an integer from 0")
                if not isinstance(outputs, int | np.integer) or not 0 <= outputs <= len(tokens):
                    raise ArgumentError(f"outputs is {outputs!r}; expected 0 to its {len(tokens)} tokens")
                end = int(start) + len(tokens)
                check_context(end, info.context)
                needed = ceil_div(end, info.page_size)
                if len(set(pages[:needed])) < needed:
                    raise ArgumentError(
                        f"{end} tokens need {needed} different pages of {info.page_size}, "
                        f"but pages begins with {len(set(pages[:needed]))}"
                    )
            except ArgumentError as error:
                raise type(error)(f"chunk {number}: {error}") from None
            checked.append(Chunk(tokens, int(start), pages[:needed], int(outputs)))
        _check_apart(checked, info.page_size)
        return checked

    def _calls(self, chunks: list[Chunk], most_tokens: int) -> Iterator[list[Chunk]]:
        """Where a chunk is cut depends on nothing else in the batch, and so neither does its rounding."""
        pieces: list[Chunk] = []
        rows = 0
        for tokens, start, pages, outputs in chunks:
            for first in range(0, len(tokens), most_tokens):
                part = tokens[first : first + most_tokens]
                if rows + len(part) > most_tokens or len(pieces) == self._info.sequences:
                    yield pieces
                    pieces, rows = [], 0
                later = len(tokens) - first - len(part)
                pieces.append(Chunk(part, start + first, pages, min(max(outputs - later, 0), len(part))))
                rows += len(part)
        if pieces:
            yield pieces

    def _fill_tables(self, pieces: list[Chunk]) -> tuple[int, list[int]]:
        """Returns the count of rows, and those whose results are wanted."""
        tables, size, slices = self._tables, self._info.page_size, self._tables["slices"]
        row, column, wanted = 0, 0, list[int]()
        for number, (tokens, position, pages, outputs) in enumerate(pieces):
            end, stop = position + len(tokens), row + len(tokens)
            self._tokens[row:stop], self._positions[row:stop] = tokens, self._counting[position:end]
            tables["kv_lens"][number], tables["cu_q_lens"][number + 1] = end, stop
            tables["page_indices"][number, : len(pages)] = pages
            wanted += range(stop - outputs, stop)
            while position < end:
                page, slot = divmod(position, size)
                length = min(size - slot, end - position)
                slices[:, column] = pages[page] * size + slot, row, length
                position, row, column = position + length, row + length, column + 1
        tables["num_seqs"][0], tables["num_slices"][0] = len(pieces), column
        return row, wanted

    def _arguments(self, rows: int) -> tuple[Any, ...]:
        return self._tokens[:rows], self._positions[:rows], self._tables, self._caches

    def _step_results(self, rows: int) -> tuple[Any, ...]:
        return self._hidden.first_rows(rows), self._caches

    def _head_results(self, rows: int) -> tuple[Any, ...]:
        return self._logits.first_rows(rows), self._best.first_rows(rows)

    def _decode(self, rows: int) -> None:
        """The step, and the head for every row. Only this is prepared, since it then keeps its scratch."""
        if rows not in self._decodes:
            both, picked = Prepared(self._hidden.device), self._in_order.first_rows(rows)
            both.workspaces = self._workspaces
            self._step.add_to(both, *self._arguments(rows), out=self._step_results(rows))
            self._head.add_to(both, picked, self._hidden, out=self._head_results(rows))
            both.finish()
            self._decodes[rows] = both
        self._decodes[rows]()

    def _run_head(self, wanted: list[int], results: HostArray) -> None:
        for first in range(0, len(wanted), self._info.sequences):
            rows = np.array(wanted[first : first + self._info.sequences], I32)
            self._head(rows, self._hidden, out=self._head_results(len(rows)))
            self._read(results[first : first + len(rows)])

    def _read(self, results: HostArray) -> None:
        """The head's logits, or into a vector, its likeliest tokens."""
        if results.ndim > 1:
            self._logits.read_into(results)
            return
        self._best.read_into(results)
        queues.settle(results)
        if 0 in results.tolist():  # A row of NaN gives token 0 too.
            for logits in np.asarray(self._logits.first_rows(len(results))):
                top_logit(logits)
