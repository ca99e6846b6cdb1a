"""Teams that each work on a row: a core with its vectors on the CPU, some threads on a GPU.

A kernel sweeps its row in spans, as in `for at in team.sweep(): out[at] = x[at] + y[at]`.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import jax

from quiree.runtime.dtypes import F32, I32, DType
from quiree.runtime.integers import ceil_div, next_power_of_two
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets.cpu import CpuVariant
from quiree.targets.variant import Site

Combine = Callable[[b.Value, b.Value], b.Value]

_VECTORS_A_SPAN = 4
_PREFETCH_BYTES = 1024
# The least work that is worth a core of its own.
_CORE_BYTES = 32 << 10
# Results this large would leave the caches before anything read them.
STREAMED_BYTES = 16 << 20

_ACCESS_BYTES = 16
_THREADS = 256
_MAX_WORKGROUPS = 65535
# Several times what the largest GPU runs at once.
_PLENTY_WORKGROUPS = 8192
# The most partial results that a thread reads from shared memory between two barriers.
_FAN_IN = 16


class Span(NamedTuple):
    """The columns that one step of a sweep covers."""

    column: b.Index
    lanes: int

    def columns(self) -> b.Value:
        return b.constant(range(self.lanes), I32) + b.as_index(self.column).to(I32)

    def doubled(self) -> "Span":
        """The same part of a row that has two values for each of these."""
        return Span(self.column * 2, self.lanes * 2)


@dataclass(frozen=True)
class Row:
    """A buffer from `start` on, indexed by spans. The row that comes next lies `stride` further."""

    buffer: b.Buffer
    start: b.Index = 0
    stride: int = 0
    # Whether stores pass the CPU's caches by.
    streamed: bool = False

    def __getitem__(self, at: Span) -> b.Value:
        return self.buffer.load(self.start + at.column, at.lanes)

    def __setitem__(self, at: Span, value: b.Value) -> None:
        (self.buffer.stream if self.streamed else self.buffer.store)(self.start + at.column, value)

    def after(self, columns: b.Index) -> "Row":
        return replace(self, start=self.start + columns)


class Team:
    """Those who work on row number `index`. All of them must take part in a `Fold`."""

    def __init__(self, index: b.Value, width: int, lanes: int) -> None:
        self.index, self.width, self.lanes = index, width, lanes

    def row(self, buffer: b.Buffer, index: b.Index | None = None, width: int | None = None) -> Row:
        """A row of `buffer`: by default the team's own, at the team's width."""
        width = width or self.width
        return Row(buffer, (self.index if index is None else index) * width, width)

    def output(self, buffer: b.Buffer, index: b.Index | None = None, width: int | None = None) -> Row:
        """A `row` that the kernel writes and does not read."""
        return self.row(buffer, index, width)

    def sweep(self, width: int | None = None, *, prefetch: Sequence[Row] = ()) -> Iterator[Span]:
        """Covers each column once. The loop's body may be built twice, the second time for a ragged end.

        `prefetch` lists the rows that a CPU should meanwhile fetch the continuation of.
        """
        raise NotImplementedError

    def once(self) -> AbstractContextManager[None]:
        """For what only one member should do, such as storing the row's result."""
        return nullcontext()

    def combine(self, value: b.Value, combine: Combine) -> b.Value:
        """Gives every member the combination of all their scalars."""
        return value


class Fold:
    """A reduction over a team's row. `step(values, so_far)` is `combine` unless it is given."""

    def __init__(
        self, team: Team, combine: Combine, identity: float, dtype: DType = F32, step: Combine | None = None
    ) -> None:
        self._team, self._combine, self._step = team, combine, step or combine
        self._identity = b.constant(identity, dtype, team.lanes)
        self._so_far = b.Variable(self._identity)

    def take(self, values: b.Value) -> None:
        if values.lanes < self._team.lanes:
            values = values.shuffle([min(n, values.lanes) for n in range(self._team.lanes)], self._identity)
        self._so_far.set(self._step(values, self._so_far))

    def result(self) -> b.Value:
        return self._team.combine(self._so_far.get().reduce(self._combine), self._combine)


def sum_of_squares(team: Team) -> Fold:
    return Fold(team, operator.add, 0.0, step=lambda values, so_far: b.fma(values, values, so_far))


class _Core(Team):
    def __init__(
        self, index: b.Value, teams: "Teams", lanes: int, piece: tuple[b.Value, b.Value] | None
    ) -> None:
        super().__init__(index, teams.width, lanes)
        self._teams, self._piece = teams, piece

    def output(self, buffer: b.Buffer, index: b.Index | None = None, width: int | None = None) -> Row:
        row = self.row(buffer, index, width)
        return replace(row, streamed=self._teams.streams and row.stride * buffer.dtype.itemsize % 32 == 0)

    def sweep(self, width: int | None = None, *, prefetch: Sequence[Row] = ()) -> Iterator[Span]:
        width = width or self.width
        whole, ragged = width - width % self.lanes, width % self.lanes
        first, stop = (self._piece[0], b.minimum(self._piece[1], whole)) if self._piece else (0, whole)
        for column in b.loop(first, stop, self.lanes) if whole else ():
            yield self._fetching(Span(column, self.lanes), prefetch)
        if ragged:
            with b.when(self._piece[0].equals(0)) if self._piece else nullcontext():
                yield self._fetching(Span(whole, ragged), prefetch)

    def _fetching(self, at: Span, prefetch: Sequence[Row]) -> Span:
        for row in (row for row in prefetch if not row.streamed):
            itemsize = row.buffer.dtype.itemsize
            # The rest of this row is already on its way if a fold read it, or if it is swept in parts.
            to_next_row = self._teams.folds or row.stride > self.width
            ahead = max(_PREFETCH_BYTES // itemsize, row.stride if to_next_row else 0)
            row.buffer.prefetch(row.start + at.column + ahead, at.lanes)
        return at


class _Threads(Team):
    """`size` threads, of which this one is number `member`. Past the last row, a team is not `active`."""

    def __init__(
        self, index: b.Value, width: int, lanes: int, size: int, member: b.Value, active: b.Value
    ) -> None:
        super().__init__(index, width, lanes)
        self._size, self._member, self._active = size, member, active

    def sweep(self, width: int | None = None, *, prefetch: Sequence[Row] = ()) -> Iterator[Span]:
        steps, ragged = divmod((width or self.width) // self.lanes, self._size)
        with b.when(self._active):
            for step in b.loop(steps) if steps else ():
                yield Span((step * self._size + self._member) * self.lanes, self.lanes)
            if ragged:
                with b.when(self._member < ragged):
                    yield Span((steps * self._size + self._member) * self.lanes, self.lanes)

    def once(self) -> AbstractContextManager[None]:
        return b.when(self._active & self._member.equals(0))

    def combine(self, value: b.Value, combine: Combine) -> b.Value:
        thread, spacing = b.thread(), 1
        while spacing < self._size:
            count, shared = min(self._size // spacing, _FAN_IN), b.scratch(_THREADS, value.dtype)
            shared[thread] = value
            b.barrier()
            first = thread - thread % (spacing * count)
            value = b.stack([shared[first + n * spacing] for n in range(count)]).reduce(combine)
            spacing *= count
        if spacing > 1:
            b.barrier()  # In a loop, the next round writes the same memory.
        return value


@dataclass(frozen=True)
class Teams:
    """Shares out up to `rows` rows of `width` elements of `dtype`.

    folds: whether a team reduces its row. If not, a long row is spread over several cores or workgroups.
    aligned_to: the other widths and offsets that the kernel uses, which a GPU's accesses must divide.
    most_lanes: a power of two that no span exceeds.
    runs: with it, the rows come in that many runs, each of `longest_run` rows at most.
    """

    site: Site
    rows: int
    width: int
    dtype: DType
    folds: bool = False
    aligned_to: Sequence[int] = ()
    most_lanes: int | None = None
    runs: int | None = None
    longest_run: int | None = None

    def launch(
        self,
        name: str,
        body: Callable[..., None],
        inputs: Sequence[Any],
        outputs: Sequence[Tensor] = (),
        updated: Sequence[Any] = (),
    ) -> list[jax.Array]:
        """Like `builder.launch`, but runs `body(team, *buffers)` for each live row."""

        def on_live_rows(live: b.Buffer | None, *buffers: b.Buffer) -> None:
            for team in self.each(self.site.live_rows(live, self.rows)):
                body(team, *buffers)

        live = None if self.rows % self.site.bucket else self.site.live
        return b.launch(
            name, self.site.variant.backend, self.grid, on_live_rows, [live, *inputs], outputs, updated
        )

    @property
    def grid(self) -> b.Cores | b.Blocks:
        if self._on_cpu:
            worthwhile = ceil_div(self.rows * self._row_bytes, _CORE_BYTES)
            return b.Cores(min(self.runs or self.rows * self._pieces, worthwhile))
        needed = ceil_div((self.longest_run or self.rows) * self._size, _THREADS)
        # A workgroup goes round again for the rows that the grid does not reach.
        across = min(needed, max(_PLENTY_WORKGROUPS // self.runs, 4)) if self.runs else needed
        return b.Blocks(tuple(min(count, _MAX_WORKGROUPS) for count in (across, self.runs or 1)), _THREADS)

    @property
    def streams(self) -> bool:
        return "x86_64" in self.site.variant.requires and self.rows * self._row_bytes >= STREAMED_BYTES

    def each_run(self, runs: b.Index) -> Iterator[b.Value]:
        """Loops over this workgroup's share of the first `runs` runs."""
        return self._share(runs) if self._on_cpu else b.loop(b.workgroup(1), runs, b.workgroups(1))

    def each(self, rows: b.Index) -> Iterator[Team]:
        """Loops over this workgroup's share of the first `rows` rows."""
        return self._each_core(rows) if self._on_cpu else self._each_threads(rows)

    def _share(self, items: b.Index) -> Iterator[b.Value]:
        yield from b.share(items)
        if self.streams:
            b.end_streams()

    def _each_core(self, rows: b.Index) -> Iterator[Team]:
        lanes = _VECTORS_A_SPAN * cast(CpuVariant, self.site.variant).lanes
        lanes, pieces = min(lanes, next_power_of_two(self.width), self.most_lanes or lanes), self._pieces
        length = ceil_div(self.width, pieces * lanes) * lanes
        for item in (b.loop if self.runs else self._share)(rows * pieces):
            first = item % pieces * length
            yield _Core(item // pieces, self, lanes, (first, first + length) if pieces > 1 else None)

    def _each_threads(self, rows: b.Index) -> Iterator[Team]:
        size = self._size
        for group in b.loop(b.workgroup(), (rows * size + _THREADS - 1) // _THREADS, b.workgroups()):
            thread = group * _THREADS + b.thread()
            row, last = thread // size, b.as_index(rows - 1)
            yield _Threads(b.minimum(row, last), self.width, self._lanes, size, thread % size, row <= last)

    @property
    def _on_cpu(self) -> bool:
        return self.site.variant.backend == "cpu"

    @property
    def _row_bytes(self) -> int:
        return self.width * self.dtype.itemsize

    @property
    def _pieces(self) -> int:
        return 1 if self.folds or self.runs else ceil_div(self._row_bytes, _CORE_BYTES)

    @property
    def _lanes(self) -> int:
        return math.gcd(_ACCESS_BYTES // self.dtype.itemsize, self.width, *self.aligned_to)

    @property
    def _size(self) -> int:
        """A GPU team's threads. To fold, they share a workgroup, and each has two accesses in flight."""
        accesses = self.width // self._lanes
        return min(next_power_of_two(ceil_div(accesses, 2)), _THREADS) if self.folds else accesses


def row_count(array: Any) -> int:
    """The product of all axes but the last."""
    return math.prod(array.shape[:-1])


def like(array: Any, dtype: DType | None = None, width: int | None = None) -> Tensor:
    """An output like `array`, but for its dtype or its last axis."""
    shape = (*array.shape[:-1], width or array.shape[-1])
    return Tensor.of(shape, array.dtype if dtype is None else dtype)
