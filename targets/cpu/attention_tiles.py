"""Many queries against their keys, on the CPU.

A vector's lanes are different queries, so the keys need no transposing and the softmax never works
across lanes. Three vectors of a tile's rows are a strip, and its strips share each decoded block of keys.
"""

import itertools

from quiree.runtime.dtypes import F32, I32
from quiree.runtime.integers import ceil_div, round_up
from quiree.targets import builder as b
from quiree.targets.common.attention_plan import Dealer, Plan, Tile
from quiree.targets.common.attention_softmax import HIDDEN, NO_TOP, Softmax, capped, reciprocal
from quiree.targets.cpu import CpuVariant
from quiree.targets.cpu.attention_vectors import Pairs, Table, carve, floats_in
from quiree.targets.cpu.lanes import transposed

STRIP_VECTORS = 3
# The keys between two updates of the softmax.
_BLOCK = 64
# A tile's queries and sums stay in the second level of cache.
_TILE_BYTES = 192 << 10
# Tiles shrink until each workgroup has about this many.
_TILES_A_WORKGROUP = 4
# Keeps a column of the decoded block from falling into a few sets of the cache.
_SKEW = 16


def _strips(pairs: Pairs) -> int:
    """The most in one tile."""
    batch, rows = pairs.batch, STRIP_VECTORS * pairs.lanes
    return min(
        max(_TILE_BYTES // (8 * rows * pairs.width), 1), ceil_div(batch.token_counts[-1] * batch.group, rows)
    )


def _shapes(pairs: Pairs) -> list[tuple[int, int]]:
    rows, strips = STRIP_VECTORS * pairs.lanes, _strips(pairs)
    block, by_column = (_BLOCK, pairs.width + _SKEW), (strips * pairs.width, rows)
    return [
        block,
        block,
        (_BLOCK, rows),
        by_column,
        by_column,
        (strips, rows),
        (strips, rows),
        (strips, rows),
    ]


def workspace_floats(plan: Plan, variant: CpuVariant) -> int:
    """What each workgroup needs. It is more than the stack holds."""
    return round_up(floats_in(_shapes(Pairs(plan.batch, variant.lanes))), 16)


class Tiles:
    """A kernel's body."""

    def __init__(self, plan: Plan, variant: CpuVariant, result: b.Buffer, workspace: b.Buffer) -> None:
        self.plan, self.batch, self.result, self.lanes = plan, plan.batch, result, variant.lanes
        self.pairs, self.rows = Pairs(plan.batch, variant.lanes), STRIP_VECTORS * variant.lanes
        self.vectors = range(0, self.rows, self.lanes)
        # The keys or columns whose sums with a strip fill three quarters of the registers.
        self.step = variant.registers // 4
        tables = carve(workspace, b.workgroup() * workspace_floats(plan, variant), _shapes(self.pairs))
        self.keys, self.values, self.weights, self.queries, self.sums, self.tops, self.totals, self.ends = (
            tables
        )

    def run(self, dealer: Dealer) -> None:
        batch = self.batch
        for sequence in self.plan.tiled_sequences():
            strips = (sequence.tokens * batch.group - 1) // self.rows + 1
            wanted = b.workgroups().to(I32) * _TILES_A_WORKGROUP
            each = b.clamp(strips * batch.kv_heads // wanted, 1, _strips(self.pairs))
            tiles = (strips - 1) // each + 1
            for item in dealer.take(tiles * batch.kv_heads):
                # Later queries see more keys, so they go first.
                stop = strips - item // batch.kv_heads * each
                first = b.maximum(stop - each, 0)
                self._tile(Tile(batch, sequence, item % batch.kv_heads, first * self.rows), stop - first)

    def _tile(self, tile: Tile, strips: b.Value) -> None:
        rows = self.rows
        for strip in b.loop(strips):
            for row in b.loop(rows):
                self.pairs.read_query(tile.query_at(strip * rows + row), self.keys.from_row(row))
                self.ends.store(strip, row, tile.end(strip * rows + row).bitcast(F32))
            self._start(strip)
        start, stop = tile.keys_of(0, strips * rows)
        # Blocks begin at multiples of their size, so that a row's rounding does not depend on its tile.
        for block in b.loop(start // _BLOCK * _BLOCK, stop, _BLOCK):
            self._decode(tile, block, *_within(block, start, stop), stop)
            for strip in b.loop(strips):
                low, high = _within(block, *tile.keys_of(strip * rows, strip * rows + rows))
                with b.when(low < high):
                    self._attend(strip, block, low, high)
        for strip in b.loop(strips):
            self._finish(strip)
            for row in b.loop(b.minimum(tile.live_rows - strip * rows, rows)):
                self.pairs.write_sums(self.keys.from_row(row), self.result, tile.query_at(strip * rows + row))

    def _start(self, strip: b.Value) -> None:
        """Takes a strip's queries from the rows of `keys`."""
        lanes, width = self.lanes, self.pairs.width
        for row in b.loop(0, self.rows, lanes):
            for column in b.loop(0, width, lanes):
                square = transposed([self.keys.load(row + at, column, lanes) for at in range(lanes)])
                for at, vector in enumerate(square):
                    self.queries.store(strip * width + column + at, row, vector)
                    self.sums.store(strip * width + column + at, row, b.constant(0.0, F32, lanes))
            self.tops.store(strip, row, b.constant(NO_TOP, F32, lanes))
            self.totals.store(strip, row, b.constant(0.0, F32, lanes))

    def _finish(self, strip: b.Value) -> None:
        """Leaves a strip's answers in the rows of `keys`."""
        lanes, width = self.lanes, self.pairs.width
        for row in b.loop(0, self.rows, lanes):
            factor = reciprocal(self.totals.load(strip, row, lanes))
            for column in b.loop(0, width, lanes):
                square = [
                    self.sums.load(strip * width + column + at, row, lanes) * factor for at in range(lanes)
                ]
                for at, vector in enumerate(transposed(square)):
                    self.keys.store(row + at, column, vector)

    def _decode(self, tile: Tile, block: b.Value, low: b.Value, high: b.Value, stop: b.Value) -> None:
        batch, pairs = self.batch, self.pairs
        for key in b.loop(low, high):
            here, ahead = (
                b.as_index(batch.key_row(tile.sequence, at))
                for at in (block + key, b.minimum(block + key + _BLOCK, stop - 1))
            )
            pairs.prefetch(ahead, tile.kv_head)
            for cached, table in ((batch.keys, self.keys), (batch.values, self.values)):
                row = here + cached.head_row(tile.kv_head)
                scale = pairs.row_scale(cached, row)
                for ((column, count),) in pairs.runs(1):
                    for half, codes in enumerate(pairs.codes(cached, row, column, count)):
                        table.store(
                            key, column + half * self.lanes, codes if scale is None else codes * scale
                        )

    def _attend(self, strip: b.Value, block: b.Value, low: b.Value, high: b.Value) -> None:
        """Adds a block's keys from `low` up to `high` to a strip's sums."""
        batch, lanes, step = self.batch, self.lanes, self.step
        queries, sums = (table.from_row(strip * self.pairs.width) for table in (self.queries, self.sums))
        # A step may overhang those keys. The scores that it then makes of stale rows are never read.
        for key in b.loop(low // step * step, high, step):
            self._product(self.weights.from_row(key), None, self.keys.from_row(key), queries, 0, batch.dim, 4)

        softmaxes = [
            Softmax(self.tops.load(strip, at, lanes), self.totals.load(strip, at, lanes))
            for at in self.vectors
        ]
        peaks = [b.Variable(HIDDEN, F32, lanes) for _ in self.vectors]
        ends = [self.ends.load(strip, at, lanes).bitcast(I32) for at in self.vectors]
        for key in b.loop(low, high):
            for at, peak, end in zip(self.vectors, peaks, ends, strict=True):
                scores = capped(self.weights.load(key, at, lanes), batch.soft_cap)
                scores = b.where(batch.sees(block + key, end), scores, HIDDEN)
                self.weights.store(key, at, scores)
                peak.set(b.maximum(scores, peak))
        shrinks = [softmax.raise_top(peak) for softmax, peak in zip(softmaxes, peaks, strict=True)]
        for key in b.loop(low, high):
            for at, softmax in zip(self.vectors, softmaxes, strict=True):
                self.weights.store(key, at, softmax.weigh(self.weights.load(key, at, lanes)))
        for at, softmax in zip(self.vectors, softmaxes, strict=True):
            self.tops.store(strip, at, softmax.top)
            self.totals.store(strip, at, softmax.total)

        for column in b.loop(0, batch.dim, step):
            values = self.values.by_columns().from_row(column)
            self._product(sums.from_row(column), shrinks, values, self.weights, low, high, 1)

    def _product(
        self,
        target: Table,
        kept: list[b.Value] | None,
        factors: Table,
        strips: Table,
        start: b.Index,
        stop: b.Index,
        unrolled: int,
    ) -> None:
        """`target[n] = kept * target[n] + sum(factors[n, at] * strips[at])`, for a step of rows."""
        cells = list(itertools.product(range(self.step), enumerate(self.vectors)))
        sums = [
            b.Variable(target.load(n, row, self.lanes) * kept[index] if kept else 0.0, F32, self.lanes)
            for n, (index, row) in cells
        ]
        for first in b.loop(start, stop, unrolled):
            for at in (first + offset for offset in range(unrolled)):
                vectors = [strips.load(at, row, self.lanes) for row in self.vectors]
                scalars = [factors.load(n, at) for n in range(self.step)]
                for total, (n, (index, _)) in zip(sums, cells, strict=True):
                    total.set(b.fma(scalars[n], vectors[index], total))
        for total, (n, (_, row)) in zip(sums, cells, strict=True):
            target.store(n, row, total)


def _within(block: b.Value, start: b.Value, stop: b.Value) -> tuple[b.Value, b.Value]:
    """The part of a range of keys that lies in a block, counted from the block's start."""
    return b.maximum(start - block, 0), b.minimum(stop - block, _BLOCK)
