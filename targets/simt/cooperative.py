"""The matmul for many rows of x, on cooperative matrices.

A workgroup decodes a slice of K of both operands into scratch, as f16 or int8, while it multiplies the
slice before. Each subgroup sums a rectangle of the tile. Which thread holds which sum is the device's
secret, so the sums reach the epilogue through the same scratch.
"""

import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import msgspec

from quiree.runtime.dtypes import BF16, F16, F32, I32, U16, U32
from quiree.targets import builder as b
from quiree.targets.builder.matrices import QUAD, MatrixUnit, Place
from quiree.targets.simt.matrices import Matrix, Reader, Run, read_padded
from quiree.targets.simt.product import Operands, Product
from quiree.targets.simt.ranges import power_of_two, unshifted
from quiree.targets.simt.tiles import SCRATCH_BYTES, Tile, largest_filled
from quiree.targets.simt.workgroups import Job
from quiree.targets.tuning import candidates, tuned
from quiree.targets.variant import Site

# The bits of an f32's mantissa that an f16 lacks.
_DROPPED_BITS = 13
_SIDES = (32, 64, 128)

candidates("cooperative", tokens=_SIDES, columns=_SIDES, words=(16, 32), across=(1, 2, 4), down=(1, 2, 4))


class Layout(msgspec.Struct, frozen=True):
    """Rows of x, rows of all the weights together, a slice's 32-bit words a row, and a grid of subgroups."""

    tokens: int
    columns: int
    words: int
    down: int = 2
    across: int = 2

    @property
    def pitch(self) -> int:
        """The spare quad spreads a matrix's rows over the banks."""
        return self.words + QUAD


_DEFAULTS = (Layout(128, 128, 16), Layout(64, 128, 32), Layout(64, 64, 32), Layout(32, 64, 32))


def suits(product: Product) -> bool:
    """Factors are rounded to f16, which an f32 result would show. Only the plain kernel takes a prologue."""
    precise = product.x.dtype == I32 or product.result.dtype in (BF16, F16)
    return precise and not product.choice.varies and not product.prologue.arrays


def _layout(site: Site, unit: MatrixUnit, product: Product, tile: Tile | None) -> Layout:
    def fits(layout: Layout) -> bool:
        return (
            layout.down * layout.across in (2, 4, 8)
            and layout.tokens % (layout.down * unit.side) == 0
            and layout.columns % (layout.across * unit.side * len(product.weights)) == 0
            and layout.tokens * layout.columns <= 64 * 64 * layout.down * layout.across
            and (layout.tokens + layout.columns) * layout.pitch * 4 <= SCRATCH_BYTES
        )

    if tile is None:
        return tuned(
            site.variant, "cooperative", largest_filled(_DEFAULTS, product), fits=fits, **product.facts
        )
    tokens, columns = (min(_SIDES, key=lambda side: abs(side - size)) for size in (tile.tokens, tile.columns))
    return Layout(tokens, columns, 16)


def _f16_bits(value: b.Value, nearest: bool) -> b.Value:
    if nearest:
        rounded = value.bitcast(U32) + (1 << _DROPPED_BITS - 1) & -1 << _DROPPED_BITS
        value = b.where(b.is_finite(value), rounded.bitcast(F32), value)
    return value.to(F16).bitcast(U16).to(U32)


@dataclass(frozen=True)
class _Factor:
    """x or a weight, and the `rows` rows of it that a tile has, from row `at` of the scratch."""

    matrix: Matrix
    read: Reader
    shifts: b.Buffer | None
    start: b.Index
    first: b.Value
    last: b.Index
    rows: int
    at: int

    def row(self, number: b.Value) -> b.Value:
        """Those past the last repeat it."""
        return b.minimum(self.first + number, self.last)

    def shift(self, row: b.Value) -> b.Value:
        return b.constant(0, I32) if self.shifts is None else self.shifts[row]


class _Copy:
    """A thread's part in filling the scratch: the same run of every slice, in the same row."""

    def __init__(self, factor: _Factor, first_item: int, threads: int, run: int, depth: int) -> None:
        self._factor, self._run, self._depth, runs = factor, run, depth, depth // run
        item, items = b.thread() + first_item, factor.rows * runs
        self._needed = item < items if first_item + threads > items else None
        self._number, self._column = item // runs % factor.rows, item % runs * run
        self._row = factor.row(self._number)
        self._scale = None if factor.shifts is None else power_of_two(factor.shift(self._row))

    def fetch(self, start: b.Value) -> Run:
        factor = self._factor
        place = factor.start + self._row, start + self._column
        run = read_padded(factor.read, *place, self._run, factor.matrix.k, self._depth)
        return run if self._scale is None else run.scaled(self._scale)

    def put(self, run: Run, scratch: b.Buffer, pitch: int, nearest: bool) -> None:
        per_word = 2 if self._factor.matrix.dtype == F32 else 1

        def word(number: int) -> b.Value:
            if per_word == 1:
                return run[number]
            low, high = (_f16_bits(run[2 * number + half], nearest) for half in range(2))
            return (low | high << 16).bitcast(I32)

        at = (self._factor.at + self._number) * pitch + self._column // per_word
        quads = [
            b.stack([word(first + lane) for lane in range(QUAD)])
            for first in range(0, self._run // per_word, QUAD)
        ]
        with nullcontext() if self._needed is None else b.when(self._needed):
            for number, quad in enumerate(quads):
                scratch.store(at + number * QUAD, quad)


class _Workgroup:
    def __init__(self, unit: MatrixUnit, layout: Layout, product: Product, operands: Operands) -> None:
        self._unit, self._layout, self._product, self._operands = unit, layout, product, operands
        self._subgroups, self._dtype = layout.down * layout.across, product.x.dtype
        self._threads, self._weights = self._subgroups * unit.subgroup_size, len(product.weights)
        # A subgroup's matrices of x, and of each weight.
        self._tall = layout.tokens // layout.down // unit.side
        self._wide = layout.columns // self._weights // layout.across // unit.side
        sums = self._subgroups * self._weights * unit.side**2
        self._scratch = unit.scratch(max((layout.tokens + layout.columns) * layout.pitch, sums), self._dtype)

    def run(self, first_row: b.Value, first_column: b.Value) -> None:
        product, operands, layout = self._product, self._operands, self._layout
        x_shifts, *weight_shifts = operands.extras
        x = _Factor(
            product.x, operands.read_x, x_shifts, 0, first_row, operands.live_rows - 1, layout.tokens, 0
        )
        columns, start = layout.columns // self._weights, operands.matrix_start(0)
        weights = [
            _Factor(*parts, start, first_column, product.n - 1, columns, layout.tokens + number * columns)
            for number, parts in enumerate(
                zip(product.weights, operands.read_weights, weight_shifts, strict=True)
            )
        ]
        self._finish(x, weights, self._sums(x, weights))

    def _corner(self, subgroup: b.Value) -> tuple[b.Value, b.Value]:
        across, side = self._layout.across, self._unit.side
        return subgroup // across * (self._tall * side), subgroup % across * (self._wide * side)

    def _sums(self, x: _Factor, weights: Sequence[_Factor]) -> list[b.Variable]:
        """In the order of rows, then columns, then weights."""
        per_word = 2 if self._dtype == F32 else 1
        depth, copies = self._layout.words * per_word, []
        for factor in (x, *weights):
            run = max(factor.matrix.run, QUAD * per_word)
            items = range(0, factor.rows * depth // run, self._threads)
            copies += [_Copy(factor, item, self._threads, run, depth) for item in items]
        sums = [
            b.Variable(self._unit.zeros(self._dtype)) for _ in range(self._tall * self._wide * self._weights)
        ]
        last = (self._product.x.k - 1) // depth * depth
        # A device may truncate to f16, and only an f16 result is precise enough to show that.
        nearest = self._product.result.dtype == F16
        for start in b.loop(0, last + 2 * depth, depth):
            runs = [copy.fetch(b.minimum(start, last)) for copy in copies]
            with b.when(start > 0):
                self._multiply(x, weights, sums)
            b.barrier()
            for copy, fetched in zip(copies, runs, strict=True):
                copy.put(fetched, self._scratch, self._layout.pitch, nearest)
            b.barrier()
        return sums

    def _multiply(self, x: _Factor, weights: Sequence[_Factor], sums: Sequence[b.Variable]) -> None:
        unit, pitch, (row, column) = self._unit, self._layout.pitch, self._corner(self._unit.subgroup())

        def place(first: b.Value, number: int, word: b.Value) -> Place:
            return Place(self._scratch, (first + number * unit.side) * pitch + word, pitch)

        for word in b.loop(0, self._layout.words, unit.words(self._dtype)):
            lefts = [unit.load(place(x.at + row, at, word), self._dtype, "left") for at in range(self._tall)]
            rights = [
                unit.load(place(weight.at + column, at, word), self._dtype, "right")
                for at in range(self._wide)
                for weight in weights
            ]
            for total, (left, right) in zip(sums, itertools.product(lefts, rights), strict=True):
                total.set(unit.multiply_add(left, right, total))

    def _finish(self, x: _Factor, weights: Sequence[_Factor], sums: Sequence[b.Variable]) -> None:
        """The sums move up at each step, so that one matrix's epilogue is all the code there is."""
        unit, side, size = self._unit, self._unit.side, self._unit.side**2
        for step in b.loop(self._tall * self._wide):
            for number in range(self._weights):
                at = (number * self._subgroups + unit.subgroup()) * size
                unit.store(Place(self._scratch, at, side), sums[number])
            b.barrier()
            for at in b.loop(b.thread() * QUAD, self._subgroups * size, self._threads * QUAD):
                row, column = self._corner(at // size)
                row = x.first + row + step // self._wide * side + at % size // side
                column = weights[0].first + column + step % self._wide * side + at % side
                quads = [
                    self._scratch.load(n * self._subgroups * size + at, QUAD) for n in range(len(weights))
                ]
                for lane in range(QUAD):
                    with b.when((row <= x.last) & (column + lane < self._product.n)):
                        totals = [
                            self._total(quad[lane], x.shift(row) + weight.shift(column + lane))
                            for quad, weight in zip(quads, weights, strict=True)
                        ]
                        self._operands.store(totals, row, column + lane)
            b.barrier()
            for total, following in zip(sums, sums[self._weights :], strict=False):
                total.set(following)

    def _total(self, bits: b.Value, shift: b.Value) -> b.Value:
        return bits if self._dtype == I32 else unshifted(bits.bitcast(F32), shift)


def cooperative(
    site: Site, unit: MatrixUnit, product: Product, shifts: Sequence[Any], tile: Tile | None = None
) -> Job:
    """`shifts` are the product's `row_shifts`."""
    layout = _layout(site, unit, product, tile)

    def body(operands: Operands, first_row: b.Value, first_column: b.Value) -> None:
        _Workgroup(unit, layout, product, operands).run(first_row, first_column)

    block = layout.tokens, layout.columns // len(product.weights)
    threads = layout.down * layout.across * unit.subgroup_size
    name = "cooperative_int8" if product.x.dtype == I32 else "cooperative_f16"
    return product.job(site, name, block, threads, body, shifts, unit.required_subgroup_size)
