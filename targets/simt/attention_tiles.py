"""Many queries against their keys, on a GPU, as two matrix products through shared memory.

The threads form a grid of 16 by 8. Each has a few of a tile's rows, four of a block's keys, and four
columns of every chunk of the head.
"""

import functools
import operator
from collections.abc import Callable

from quiree.runtime.dtypes import F32, I32
from quiree.targets import builder as b
from quiree.targets.common.attention_batch import Batch, Cached
from quiree.targets.common.attention_plan import Dealer, Plan, Tile
from quiree.targets.common.attention_softmax import HIDDEN, Softmax, capped, reciprocal

_DOWN, _ACROSS = 16, 8
THREADS = _DOWN * _ACROSS
# The keys of a block, and the columns of a chunk.
_SIDE = 4 * _ACROSS
# Eight rows this far apart lie in different banks.
_STRIDE = _SIDE + 4

# Reads so many values from a column of one row.
_Reader = Callable[[b.Value, int], b.Value]


def tile_rows(batch: Batch) -> int:
    """As many as leave a thread at most 64 sums."""
    return _DOWN * (4 if batch.dim <= 128 else 2 if batch.dim <= 256 else 1)


class Tiles:
    """A kernel's body."""

    def __init__(self, plan: Plan, result: b.Buffer) -> None:
        self.plan, self.batch, self.result, self.rows = plan, plan.batch, result, tile_rows(plan.batch)
        thread = b.thread().to(I32)
        self.across, self.my_rows = (
            thread % _ACROSS,
            [thread // _ACROSS + at for at in range(0, self.rows, _DOWN)],
        )
        # To fill shared memory, the threads lie along a chunk's rows, each with `width` values.
        self.width = 8 if plan.batch.dim % 8 == 0 and self.rows > _DOWN else 4
        pieces = _SIDE // self.width
        self.fill_row, self.fill_column = thread // pieces, thread % pieces * self.width
        self.fill_step = THREADS // pieces
        self.queries, self.weights = (b.scratch(self.rows * _STRIDE, lanes=4) for _ in range(2))
        self.block = b.scratch(_SIDE * _STRIDE, lanes=4)
        self.exchanged = b.scratch(self.rows * _ACROSS)

    def run(self, dealer: Dealer) -> None:
        batch = self.batch
        for sequence in self.plan.tiled_sequences():
            tiles = (sequence.tokens * batch.group - 1) // self.rows + 1
            for item in dealer.take(tiles * batch.kv_heads):
                # Later queries see more keys, so they go first.
                first = (tiles - 1 - item // batch.kv_heads) * self.rows
                self._tile(Tile(batch, sequence, item % batch.kv_heads, first))

    def _tile(self, tile: Tile) -> None:
        batch, chunks = self.batch, range(0, self.batch.dim, _SIDE)
        queries = [
            self._query(tile.query_at(self.fill_row + at)) for at in range(0, self.rows, self.fill_step)
        ]
        ends, softmaxes = [tile.end(row) for row in self.my_rows], [Softmax() for _ in self.my_rows]
        sums = [[b.Variable(0.0, F32, 4) for _ in self.my_rows] for _ in chunks]
        start, stop = tile.keys_of(0, self.rows)
        for block in (at.to(I32) for at in b.loop(start // _SIDE * _SIDE, stop, _SIDE)):
            # The nearest key that the tile sees stands in for the others, which may hold NaN.
            rows = [
                batch.key_row(tile.sequence, b.clamp(block + self.fill_row + at, start, stop - 1))
                for at in range(0, _SIDE, self.fill_step)
            ]
            keys, values = (
                [_reader(cached, tile, row) for row in rows] for cached in (batch.keys, batch.values)
            )
            mine = block + self.across + b.constant(range(0, _SIDE, _ACROSS), I32)
            scores = [
                b.where(batch.sees(mine, end), capped(dots, batch.soft_cap), HIDDEN)
                for dots, end in zip(self._dots(queries, keys), ends, strict=True)
            ]
            peaks = self._across([four.reduce(b.maximum) for four in scores], b.maximum)
            for at, (row, softmax) in enumerate(zip(self.my_rows, softmaxes, strict=True)):
                shrink = softmax.raise_top(peaks[at])
                for chunk in sums:
                    chunk[at].set(chunk[at] * shrink)
                weights = b.stack([softmax.weigh(scores[at][key]) for key in range(4)])
                self.weights.store(row * _STRIDE + self.across * 4, weights)
            for first, chunk in zip(chunks, sums, strict=True):
                self._fill(first, (self.block, values))
                self._add_values(chunk)
        factors = [*map(reciprocal, self._across([softmax.total for softmax in softmaxes], operator.add))]
        for first, chunk in zip(chunks, sums, strict=True):
            self._write(tile, first, [total * factor for total, factor in zip(chunk, factors, strict=True)])

    def _write(self, tile: Tile, first: int, answers: list[b.Value]) -> None:
        """Stores a chunk of the result, by way of shared memory so that each thread has a whole piece."""
        for row, answer in zip(self.my_rows, answers, strict=True):
            self.weights.store(row * _STRIDE + self.across * 4, answer)
        b.barrier()
        column = first + self.fill_column
        rows = b.where(column < self.batch.dim, b.minimum(tile.live_rows, self.rows), 0)
        for row in b.loop(self.fill_row, rows, self.fill_step):
            piece = self.weights.load(row * _STRIDE + self.fill_column, self.width)
            self.result.store(tile.query_at(row.to(I32)) + column, piece)
        b.barrier()

    def _query(self, at: b.Value) -> _Reader:
        at = at.to(I32)  # It lives through the whole tile, in one register instead of two.
        return lambda column, lanes: self.batch.queries.load(at + column, lanes) * self.batch.scale

    def _fill(self, first: b.Index, *targets: tuple[b.Buffer, list[_Reader]]) -> None:
        """Puts some rows' chunk from column `first` in shared memory, with zeros past the head."""
        dim, column, pieces = self.batch.dim, self.fill_column + first, []
        for shared, readers in targets:
            for step, read in enumerate(readers):
                piece = read(b.minimum(column, dim - self.width), self.width)
                at = (self.fill_row + step * self.fill_step) * _STRIDE + self.fill_column
                pieces.append((shared, at, b.where(column < dim, piece, 0.0) if dim % _SIDE else piece))
        b.barrier()
        for shared, at, piece in pieces:
            shared.store(at, piece)
        b.barrier()

    def _dots(self, queries: list[_Reader], keys: list[_Reader]) -> list[b.Variable]:
        """For each of this thread's rows, its products with keys `across`, `across + 8`, and so on."""
        dots = [b.Variable(0.0, F32, 4) for _ in self.my_rows]
        for first in b.loop(0, self.batch.dim, _SIDE):
            self._fill(first.to(I32), (self.queries, queries), (self.block, keys))
            for quad in b.loop(_ACROSS):
                mine = [_quad(self.block, self.across + key, quad) for key in range(0, _SIDE, _ACROSS)]
                columns = [b.stack([key[column] for key in mine]) for column in range(4)]
                self._accumulate(dots, self.queries, quad, columns)
        return dots

    def _add_values(self, sums: list[b.Variable]) -> None:
        for quad in b.loop(_ACROSS):
            values = [_quad(self.block, quad + key, self.across) for key in range(0, _SIDE, _ACROSS)]
            self._accumulate(sums, self.weights, quad, values)

    def _accumulate(
        self, sums: list[b.Variable], shared: b.Buffer, quad: b.Value, matrix: list[b.Value]
    ) -> None:
        """Adds to each row's sums the product of four of its shared values and a 4 by 4 matrix."""
        for row, total in zip(self.my_rows, sums, strict=True):
            factors = _quad(shared, row, quad)
            for at, line in enumerate(matrix):
                total.set(b.fma(factors[at], line, total))

    def _across(self, values: list[b.Value], combine: Callable[[b.Value, b.Value], b.Value]) -> list[b.Value]:
        """Combines a value for each of this thread's rows with those of the threads that share the row."""
        for row, value in zip(self.my_rows, values, strict=True):
            self.exchanged[row * _ACROSS + self.across] = value
        b.barrier()
        combined = [
            functools.reduce(combine, [self.exchanged[row * _ACROSS + other] for other in range(_ACROSS)])
            for row in self.my_rows
        ]
        b.barrier()
        return combined


def _reader(cached: Cached, tile: Tile, key_row: b.Value) -> _Reader:
    return functools.partial(cached.load, b.as_index(key_row + cached.head_row(tile.kv_head)))


def _quad(shared: b.Buffer, row: b.Value, quad: b.Value) -> b.Value:
    return shared.load((b.as_index(row) * (_STRIDE // 4) + quad) * 4, 4)
