"""How the CPU's attention kernels move rows of q and of the cache between memory and vectors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from quiree.runtime.dtypes import BF16, F32, FP8, I32, U8, U32
from quiree.runtime.integers import round_up
from quiree.targets import builder as b
from quiree.targets.builder.floats import fp8_over_256
from quiree.targets.common.attention_batch import Batch, Cached


@dataclass(frozen=True)
class Table:
    """Rows of f32, `stride` apart, somewhere in a buffer."""

    buffer: b.Buffer
    start: b.Index
    stride: int
    column_stride: int = 1

    def load(self, row: b.Index, column: b.Index = 0, lanes: int = 1) -> b.Value:
        return self.buffer.load(self.start + row * self.stride + column * self.column_stride, lanes)

    def store(self, row: b.Index, column: b.Index, value: b.Value) -> None:
        self.buffer.store(self.start + row * self.stride + column * self.column_stride, value)

    def from_row(self, row: b.Index) -> "Table":
        return Table(self.buffer, self.start + row * self.stride, self.stride, self.column_stride)

    def by_columns(self) -> "Table":
        return Table(self.buffer, self.start, self.column_stride, self.stride)


def carve(buffer: b.Buffer, start: b.Index, shapes: Sequence[tuple[int, int]]) -> Iterator[Table]:
    """A table for each count of rows and stride, one after the other."""
    for rows, stride in shapes:
        yield Table(buffer, start, stride)
        start = start + rows * stride


def floats_in(shapes: Sequence[tuple[int, int]]) -> int:
    return sum(rows * stride for rows, stride in shapes)


@dataclass(frozen=True)
class Pairs:
    """Takes a row two vectors at a time, in the order that is cheapest to decode.

    Where two values share a word or a byte, one vector has the even columns and one the odd. Queries
    and sums are kept in that same order, so only the answers are put back. A short last pair is
    in plain order, and padded.
    """

    batch: Batch
    lanes: int

    @property
    def span(self) -> int:
        return 2 * self.lanes

    @property
    def width(self) -> int:
        """A row's length with its padding."""
        return round_up(self.batch.dim, self.span)

    def _order(self, count: int) -> list[int]:
        rows = self.batch.keys.rows
        alternate = count == self.span and (rows.data.dtype == BF16 or rows.format == "int4")
        return [*range(0, self.span, 2), *range(1, self.span, 2)] if alternate else [*range(self.span)]

    def runs(self, pairs: int) -> Iterator[list[tuple[b.Index, int]]]:
        """Covers a row in runs of up to `pairs`, each pair as its column and its count of real values."""
        dim, step = self.batch.dim, pairs * self.span
        looped = dim // step * step if dim >= 2 * step else 0
        if looped:
            for first in b.loop(0, looped, step):
                yield [(first + offset, self.span) for offset in range(0, step, self.span)]
        for start in range(looped, dim, step):
            yield [(at, min(self.span, dim - at)) for at in range(start, min(start + step, dim), self.span)]

    def codes(self, cached: Cached, row: b.Index, column: b.Index, count: int) -> list[b.Value]:
        """Two vectors of a cache's row, which still lack its `row_scale`."""
        rows, lanes, at = cached.rows, self.lanes, row * self.batch.dim + column
        partial = None if count == self.span else count
        packed_at = row * (self.batch.dim // 2) + column // 2
        if rows.data.dtype == BF16 and not partial:
            words = rows.data.view(U32).load(packed_at, lanes)
            pair = [(words << 16).bitcast(F32), (words & 0xFFFF0000).bitcast(F32)]
        elif rows.format == "int4" and not partial:
            both = rows.data.load(packed_at, lanes).bitcast(I32)
            scale, zero = rows.scale(row, column), rows.zero(row, column)
            assert scale is not None
            assert zero is not None
            pair = [b.fma(nibbles.to(F32), scale, zero) for nibbles in (both & 15, both >> 4)]
        elif rows.format == "fp8":
            pair = self._halves(fp8_over_256(rows.data.view(U8).load(at, self.span, count=partial)))
        else:
            read = rows.codes if self.has_row_scales else rows.load
            pair = self._halves(read(row, column, self.span, count=partial))
        return [cached.rescale(vector) for vector in pair]

    def row_scale(self, cached: Cached, row: b.Index) -> b.Value | None:
        """What `codes` must be multiplied by, if anything."""
        scale = cached.rows.scale(row) if self.has_row_scales else None
        return scale * 256.0 if scale is not None and cached.rows.data.dtype == FP8 else scale

    @property
    def has_row_scales(self) -> bool:
        return self.batch.keys.rows.format in ("int8", "fp8")

    def prefetch(self, key_row: b.Value, kv_head: b.Value) -> None:
        """Asks for a key and its value, with their scales."""
        for cached in (self.batch.keys, self.batch.values):
            rows, row = cached.rows, key_row + cached.head_row(kv_head)
            width = self.batch.row_bytes // rows.data.dtype.itemsize
            rows.data.prefetch(row * width, width, level=2)
        for part in filter(None, (rows.scales, rows.zeros)):
            part.prefetch(row * rows.groups, level=2)

    def read_query(self, at: b.Value, table: Table) -> None:
        """Puts a query, times the softmax's scale, in the table's first row."""
        for ((column, count),) in self.runs(1):
            query = self.batch.queries.load(
                at + column, self.span, count=None if count == self.span else count
            )
            table.store(0, column, query.shuffle(self._order(count)) * self.batch.scale)

    def write_sums(self, table: Table, buffer: b.Buffer, at: b.Value) -> None:
        """Stores the table's first row with its columns back in order."""
        for ((column, count),) in self.runs(1):
            places = sorted(range(self.span), key=self._order(count).__getitem__)
            buffer.store(at + column, table.load(0, column, self.span).shuffle(places[:count]))

    def _halves(self, both: b.Value) -> list[b.Value]:
        return [both.shuffle(range(first, first + self.lanes)) for first in (0, self.lanes)]
