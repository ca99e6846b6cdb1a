"""What every matmul on the CPU shares: preparing rows, dividing the work among cores, storing results.

A few rows stream the weights straight from memory. More go through tiles, whose weights are decoded
once. Both ways sum in the same order, so a row's result does not depend on which was taken.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import msgspec

from quiree.runtime.dtypes import F32, I32, DType
from quiree.runtime.integers import ceil_div
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets.cpu import STACK_BYTES
from quiree.targets.cpu.routing import Route, Routing

# `load(column, lanes, count)` reads part of one row of x. With a count, later lanes are zero.
LoadRow = Callable[[b.Index, int, int | None], b.Value]
# Stack memory by name and size in words, which a kernel's projections share.
Scratch = Callable[[str, int], b.Buffer]

# Of a tile's sums, in bytes. They stay in the first-level cache beside its weights.
SUMS_BYTES = 16 << 10


class Tiling(msgspec.Struct, frozen=True):
    """The settings that a tuning table may change."""

    # Up to this many rows stream the weights.
    stream_rows: int
    # The rows of x, and the columns of the result, whose sums are held in registers.
    block_rows: int
    block_columns: int
    # The most streaming rows whose sums are held in registers. Others then reread the weights from cache.
    pass_rows: int = 4
    # The steps along K in the body of a tile's inner loop.
    unroll: int = 4
    # The panels of weights that one row streams at once. Memory serves several streams faster than one.
    streams: int = 2
    # How far ahead weights are fetched, in all streams together.
    prefetch_bytes: int = 2048
    # Workgroups for each core, when there are tiles. More even out cores that run at different speeds.
    per_core: int = 8


class Form(Protocol):
    """How rows of x are stored, as 32-bit words, for a matrix to multiply."""

    def words(self, rows: int) -> int: ...

    def prepare(self, load: LoadRow, rows: "Rows", position: b.Index) -> None: ...


@dataclass(frozen=True)
class Rows:
    """Prepared rows, with room for `capacity`, so that a last block may run past the live ones."""

    words: b.Buffer
    capacity: int


class Matrix(Protocol):
    array: jax.Array
    n: int
    form: Form
    tiling: Tiling
    # The columns of the result that one call of `tile` gives.
    tile_columns: int
    # Of a vector of sums, and how many vectors to ask of one call of `stream`.
    lanes: int
    streams: int

    def stream(
        self,
        weights: b.Buffer,
        matrix: b.Index,
        columns: Sequence[b.Value],
        rows: Rows,
        positions: Sequence[b.Index],
    ) -> list[list[b.Value]]:
        """For each position, a vector of its f32 sums from each of the columns."""

    def tile(
        self,
        weights: b.Buffer,
        matrix: b.Index,
        column: b.Value,
        rows: Rows,
        first: b.Index,
        count: b.Index,
        sums: b.Buffer,
        scratch: Scratch,
    ) -> DType:
        """Fills `sums[row * tile_columns + column]` for `count` rows. Returns the dtype of those bits."""


@dataclass(frozen=True)
class Spot:
    """Where a vector of sums belongs in the result. With a `count`, only that many lanes do."""

    row: b.Index
    column: b.Value
    n: int
    lanes: int
    count: b.Value | None

    def of_columns(self, vector: b.Buffer) -> b.Value:
        return vector.load(self.column, self.lanes, count=self.count)

    def of_result(self, matrix: b.Buffer) -> b.Value:
        return matrix.load(self.row * self.n + self.column, self.lanes, count=self.count)


@dataclass(frozen=True)
class Projection:
    """One result: `finish(spot, *sums, *extras)`, with sums for each of `matrices`, of one shape."""

    matrices: Sequence[Matrix]
    dtype: DType
    finish: Callable[..., b.Value] = lambda spot, sums: sums
    extras: Sequence[jax.Array | None] = ()


def unrolled(first: int, stop: b.Index, times: int) -> Iterator[b.Index]:
    """A loop whose body holds several steps. A short loop's exit is predicted, and a long one's is not."""
    whole = stop - (stop - first) % times
    for start in b.loop(first, whole, times):
        yield from (start + step for step in range(times))
    if not isinstance(stop, int) or (stop - first) % times:
        yield from b.loop(whole, stop)


def as_stored(row: b.Index, k: int, x: b.Buffer) -> LoadRow:
    return lambda column, lanes, count: x.load(row * k + column, lanes, count=count)


def matmul(
    name: str,
    x: Sequence[jax.Array],
    projections: Sequence[Projection],
    routing: Routing,
    read_row: Callable[..., LoadRow] = as_stored,
    longest: int | None = None,
) -> list[jax.Array]:
    """Each projection's [rows, N] result. `read_row(row, K, *x)` gives a row to multiply.

    All matrices take one form of rows. `longest` caps the rows that meet a tile at once.
    """
    leader, k = projections[0].matrices[0], x[0].shape[-1]
    tiling, form = leader.tiling, leader.form
    streams = routing.rows <= tiling.stream_rows and not routing.often_single
    longest = routing.rows if streams else _segment_rows(routing.rows, leader, longest)
    passes = ceil_div(routing.rows, tiling.pass_rows)
    pass_rows = ceil_div(routing.rows, passes)
    capacity = passes * pass_rows if streams else routing.rows + tiling.block_rows - 1
    plan, most_segments = routing.plan(longest)
    # Each core then prepares the rows for itself, which saves a dispatch.
    on_stack = streams and 4 * form.words(capacity) <= STACK_BYTES * 3 // 4

    def prepare(positions: Iterator[b.Value], route: Route, sources: Sequence[b.Buffer], rows: Rows) -> None:
        for position in positions:
            form.prepare(read_row(route.x_row(position), k, *sources), rows, position)

    def prepare_all(*buffers: Any) -> None:
        route = routing.bind(buffers[: len(plan)], longest)
        prepare(b.share(route.count()), route, buffers[len(plan) : -1], Rows(buffers[-1], capacity))

    if not on_stack:
        prepared = Tensor.of([form.words(capacity)], I32)
        x = b.launch(f"{name}_prepare", "cpu", b.Cores(routing.rows), prepare_all, [*plan, *x], [prepared])

    width = leader.lanes * leader.streams if streams else leader.tile_columns
    spans = [ceil_div(projection.matrices[0].n, width) for projection in projections]

    def multiply(*buffers: Any) -> None:
        remaining = iter(buffers)
        route = routing.bind(_take(remaining, len(plan)), longest)
        sources = _take(remaining, len(x))
        rows = Rows(b.scratch(form.words(capacity), I32) if on_stack else sources[0], capacity)
        if on_stack:
            prepare(b.loop(route.count()), route, sources, rows)
        given = [(_take(remaining, len(p.matrices)), _take(remaining, len(p.extras))) for p in projections]
        scratch = functools.cache(lambda name, words: b.scratch(words, I32))
        workers = [
            _Worker(projection, weights, extras, result, route, rows, scratch, longest)
            for projection, (weights, extras), result in zip(projections, given, remaining, strict=True)
        ]
        for item in b.share(route.segments() * sum(spans)):
            segment, span = route.segment(item // sum(spans)), item % sum(spans)
            for worker, start, length in zip(workers, itertools.accumulate([0, *spans]), spans, strict=False):
                with b.when((span >= start) & (span < start + length)):
                    if streams:
                        # Far apart, so that each is one long run. Neighbours confuse the prefetcher.
                        places = (span - start + stream * length for stream in range(leader.streams))
                        columns, (matrix, first, count) = [place * leader.lanes for place in places], segment
                        for done in b.loop(0, count, pass_rows) if passes > 1 else (0,):
                            worker.stream(matrix, first + done, count - done, columns, pass_rows)
                    else:
                        worker.tile(*segment, (span - start) * width, routing.often_single)

    arrays = [array for p in projections for array in (*(matrix.array for matrix in p.matrices), *p.extras)]
    results = [Tensor.of([routing.rows, p.matrices[0].n], p.dtype) for p in projections]
    grid = b.Cores(most_segments * sum(spans), 1 if streams else tiling.per_core)
    return b.launch(
        f"{name}_{'stream' if streams else 'tiles'}", "cpu", grid, multiply, [*plan, *x, *arrays], results
    )


def _take(buffers: Iterator[Any], count: int) -> list[Any]:
    return list(itertools.islice(buffers, count))


def _segment_rows(rows: int, matrix: Matrix, cap: int | None) -> int:
    """As many as the sums have room for, in whole blocks, and about equal between segments."""
    block = matrix.tiling.block_rows
    most = max(min(SUMS_BYTES // (4 * matrix.tile_columns), cap or rows + block) // block, 1)
    blocks = ceil_div(rows, block)
    return block * ceil_div(blocks, ceil_div(blocks, most))


@dataclass(frozen=True)
class _Worker:
    """Computes and stores parts of one projection."""

    projection: Projection
    weights: Sequence[b.Buffer]
    extras: Sequence[b.Buffer | None]
    result: b.Buffer
    route: Route
    rows: Rows
    scratch: Scratch
    longest: int

    def stream(
        self, matrix: b.Index, first: b.Index, count: b.Index, columns: Sequence[b.Value], rows: int
    ) -> None:
        positions = [first + row for row in range(rows)]
        pairs = zip(self.projection.matrices, self.weights, strict=True)
        sums = [item.stream(weights, matrix, columns, self.rows, positions) for item, weights in pairs]
        for row, position in enumerate(positions):
            with b.when(b.as_index(count) > row):
                for column, *vectors in zip(columns, *(of_matrix[row] for of_matrix in sums), strict=True):
                    self._store(position, column, vectors)

    def tile(
        self, matrix: b.Index, first: b.Index, count: b.Index, column: b.Value, often_single: bool
    ) -> None:
        leader = self.projection.matrices[0]
        width, lanes, single = (
            leader.tile_columns,
            leader.lanes,
            b.as_index(count) <= int(often_single),
        )
        stop = b.minimum(column + width, leader.n)
        if often_single:
            with b.when(single):
                for start in b.loop(column, stop, lanes):
                    self.stream(matrix, first, count, [start], 1)
        with b.when(~single):
            filled = []
            for number, (item, weights) in enumerate(
                zip(self.projection.matrices, self.weights, strict=True)
            ):
                sums = self.scratch(f"sums{number}", self.longest * width)
                filled.append(
                    (sums, item.tile(weights, matrix, column, self.rows, first, count, sums, self.scratch))
                )
            for row in b.loop(count):
                for start in b.loop(column, stop, lanes):
                    at = row * width + start - column
                    self._store(
                        first + row,
                        start,
                        [sums.load(at, lanes).bitcast(kind).to(F32) for sums, kind in filled],
                    )

    def _store(self, position: b.Index, column: b.Value, sums: list[b.Value]) -> None:
        n, lanes, row = self.projection.matrices[0].n, sums[0].lanes, self.route.result_row(position)
        whole, partial = (None, column + lanes <= n), (n - column, (column + lanes > n) & (column < n))
        for count, applies in (whole, partial) if n % lanes else (whole,):
            with b.when(applies):
                value = self.projection.finish(Spot(row, column, n, lanes, count), *sums, *self.extras)
                self.result.store(row * n + column, value, count=count)
