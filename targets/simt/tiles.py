"""The matmul for many rows of x, bound by arithmetic.

A workgroup decodes a slice of K of both operands into scratch, once. Each thread then multiplies
a square of the tile in registers. Its rows and columns are interleaved with its neighbours', so
that they read neighbouring banks and write neighbouring elements.
"""

import itertools
from collections.abc import Sequence
from typing import Protocol, TypeVar

import msgspec

from quiree.runtime.dtypes import DType
from quiree.runtime.integers import ceil_div
from quiree.targets import builder as b
from quiree.targets.simt.matrices import Reader, multiply_add, read_padded
from quiree.targets.simt.product import Operands, Product
from quiree.targets.simt.workgroups import MULTIPROCESSORS, Job, each_item
from quiree.targets.tuning import candidates, tuned
from quiree.targets.variant import Site

# Scratch is read four values of K, 16 bytes, at a time.
_QUAD = 4
SCRATCH_BYTES = 32 << 10
_SMALLEST, _LARGEST = 16, 128

candidates("tiled", tokens=(16, 32, 64, 128), columns=(16, 32, 64, 128), depth=(16, 32, 64))


class Tile(msgspec.Struct, frozen=True):
    """Rows of x, rows of all the weights together, and columns of both."""

    tokens: int
    columns: int
    depth: int


_DEFAULTS = (Tile(64, 128, 32), Tile(32, 64, 32), Tile(32, 32, 32))


class _Sized(Protocol):
    @property
    def tokens(self) -> int: ...

    @property
    def columns(self) -> int: ...


_Tile = TypeVar("_Tile", bound=_Sized)


def largest_filled(tiles: Sequence[_Tile], product: Product) -> _Tile:
    """The first that the rows fill and that leaves no multiprocessor idle, or else the last."""
    for tile in tiles:
        count = ceil_div(product.rows, tile.tokens) * ceil_div(product.n * len(product.weights), tile.columns)
        if count >= MULTIPROCESSORS and product.rows > tile.tokens // 2:
            break
    return tile


def _fitted(tile: Tile, product: Product) -> Tile:
    """The nearest powers of two that a workgroup has the threads and the scratch for."""
    tokens, columns, depth = (
        min(max(1 << max(size, 1).bit_length() - 1, least), _LARGEST)
        for size, least in ((tile.tokens, _SMALLEST), (tile.columns, _SMALLEST), (tile.depth, product.run))
    )
    while (tokens + columns + 1 + len(product.weights)) * depth * 4 > SCRATCH_BYTES:
        tokens, depth = (tokens, depth // 2) if depth > product.run else (tokens // 2, depth)
    return Tile(tokens, columns, depth)


class _Slice:
    """`depth` columns of `rows` rows in scratch, as [depth / 4, rows, 4] with a row of padding."""

    def __init__(self, rows: int, depth: int, dtype: DType) -> None:
        self._rows, self._depth = rows, depth
        self._values = b.scratch((rows + 1) * depth, dtype, lanes=_QUAD)

    def _at(self, row: b.Index, quad: b.Index) -> b.Index:
        return (quad * (self._rows + 1) + row) * _QUAD

    def fill(
        self, read: Reader, first: b.Index, last: b.Index, start: b.Value, k: int, run: int, threads: int
    ) -> None:
        """Rows past `last` repeat it, and columns from `k` on are zero."""
        runs = self._depth // run
        for item in each_item(self._rows * runs, threads):
            row, column = item // runs, start + item % runs * run
            values = read_padded(read, b.minimum(first + row, last), column, run, k, self._depth)
            for quad in range(run // _QUAD):
                four = b.stack([values[quad * _QUAD + lane] for lane in range(_QUAD)])
                at = self._at(row, item % runs * (run // _QUAD) + quad)
                self._values.store(at, four)

    def quads(self, first: b.Value, count: int, quad: b.Value) -> list[b.Value]:
        """Those of `count` rows that are spread evenly from `first` on."""
        at, step = self._at(first, quad), self._rows // count * _QUAD
        return [self._values.load(at, _QUAD, offset=number * step) for number in range(count)]


def tiled(site: Site, product: Product, tile: Tile | None = None) -> Job:
    default = largest_filled(_DEFAULTS, product)
    tile = _fitted(tile or tuned(site.variant, "tiled", default, **product.facts), product)
    weights, k, dtype = len(product.weights), product.x.k, product.x.dtype
    side = 8 if tile.tokens * tile.columns > 64 * 64 else 4
    down, across = tile.tokens // side, tile.columns // side
    threads, columns, own_columns = down * across, tile.columns // weights, side // weights
    x_run = min(product.x.run, tile.depth)

    def body(operands: Operands, first_row: b.Value, first_column: b.Value) -> None:
        x, slices = (
            _Slice(tile.tokens, tile.depth, dtype),
            [_Slice(columns, tile.depth, dtype) for _ in range(weights)],
        )
        row, column, matrix = b.thread() // across, b.thread() % across, operands.matrix_start(0)
        sums = [b.Variable(0, dtype, side) for _ in range(side)]
        for start in b.loop(0, k, tile.depth):
            x.fill(operands.read_x, first_row, product.rows - 1, start, k, x_run, threads)
            for part, read in zip(slices, operands.read_weights, strict=True):
                part.fill(read, matrix + first_column, matrix + product.n - 1, start, k, product.run, threads)
            b.barrier()
            for quad in b.loop(tile.depth // _QUAD):
                quads = [four for part in slices for four in part.quads(column, own_columns, quad)]
                for total, inputs in zip(sums, x.quads(row, side, quad), strict=True):
                    for lane in range(_QUAD):
                        total.set(multiply_add(b.stack([four[lane] for four in quads]), inputs[lane], total))
            b.barrier()

        # The sums move up a row at each step, so that one row's epilogue is all the code there is.
        for step in b.loop(side):
            token = first_row + row + step * down
            for number in range(own_columns):
                output = first_column + column + number * across
                with b.when((token < operands.live_rows) & (output < product.n)):
                    operands.store([sums[0][at] for at in range(number, side, own_columns)], token, output)
            for total, following in itertools.pairwise(sums):
                total.set(following)

    return product.job(site, "tiled_matmul", (tile.tokens, columns), threads, body)
