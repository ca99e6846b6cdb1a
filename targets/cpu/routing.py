"""Which matrix each row of x meets. A matmul works on segments: runs of rows that meet the same one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax

from quiree.runtime.dtypes import I32
from quiree.runtime.integers import ceil_div
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets.variant import Site


class Route(Protocol):
    """Rows are handled in an order of its own. A position in that order is what a segment counts."""

    def count(self) -> b.Index: ...

    def result_row(self, position: b.Index) -> b.Index: ...

    def x_row(self, position: b.Index) -> b.Index: ...

    def segments(self) -> b.Index: ...

    def segment(self, number: b.Index) -> tuple[b.Index, b.Index, b.Index]:
        """Its matrix, first position and length."""


class Routing(Protocol):
    @property
    def rows(self) -> int: ...

    @property
    def often_single(self) -> bool:
        """Whether segments of one row are common enough to get their own code."""

    def plan(self, longest: int) -> tuple[list[Any], int]:
        """The arrays that `bind` needs for segments of up to `longest` rows, and the most segments."""

    def bind(self, buffers: Sequence[Any], longest: int) -> Route: ...


@dataclass(frozen=True)
class OneMatrix:
    """Every live row meets matrix `index`, in its own order."""

    site: Site
    rows: int
    index: jax.Array | None = None
    matrices: int = 1
    often_single = False

    def plan(self, longest: int) -> tuple[list[Any], int]:
        return [self.site.live, self.index if self.matrices > 1 else None], ceil_div(self.rows, longest)

    def bind(self, buffers: Sequence[Any], longest: int) -> Route:
        live, index = buffers
        matrix = 0 if index is None else b.as_index(b.clamp(index[0], 0, self.matrices - 1))
        return _InOrder(self.site.live_rows(live, self.rows), matrix, longest)


@dataclass(frozen=True)
class _InOrder:
    live: b.Index
    matrix: b.Index
    longest: int

    def count(self) -> b.Index:
        return self.live

    def result_row(self, position: b.Index) -> b.Index:
        return position

    x_row = result_row

    def segments(self) -> b.Index:
        return (self.live + self.longest - 1) // self.longest

    def segment(self, number: b.Index) -> tuple[b.Index, b.Index, b.Index]:
        first = b.as_index(number * self.longest)
        return self.matrix, first, b.minimum(self.live - first, self.longest)


@dataclass(frozen=True)
class ByExpert:
    """Row `t * k + j` meets matrix `experts[t, j]`. With `shared`, a token's k rows are one row of x."""

    site: Site
    experts: jax.Array
    matrices: int
    shared: bool
    often_single = True

    @property
    def rows(self) -> int:
        return self.experts.size

    def plan(self, longest: int) -> tuple[list[Any], int]:
        most = min(self.rows, self.matrices + self.rows // longest)

        def sort(live: b.Buffer | None, experts: b.Buffer, table: b.Buffer) -> None:
            """A counting sort. The table's tail holds each expert's next position meanwhile."""
            count, cursors = self.site.live_rows(live, self.rows), _Sorted.HEADER + self.rows + 3 * most

            def cursor(row: b.Value) -> b.Value:
                return b.as_index(b.clamp(experts[row], 0, self.matrices - 1)) + cursors

            for matrix in b.loop(self.matrices):
                table[cursors + matrix] = 0
            for row in b.loop(count):
                table[cursor(row)] += 1
            position, segments = b.Variable(0, I32), b.Variable(0, I32)
            for matrix in b.loop(self.matrices):
                length = table[cursors + matrix]
                table[cursors + matrix] = position
                for start in b.loop(0, length, longest):
                    for field, value in enumerate(
                        (matrix, start + position, b.minimum(length - start, longest))
                    ):
                        table[_Sorted.HEADER + self.rows + 3 * segments + field] = value
                    segments += 1
                position += length
            table[0], table[1] = position, segments
            for row in b.loop(count):
                table[_Sorted.HEADER + table[cursor(row)]] = row
                table[cursor(row)] += 1

        table = Tensor.of([_Sorted.HEADER + self.rows + 3 * most + self.matrices], I32)
        return b.launch(
            "sort_by_expert", "cpu", b.Cores(1), sort, [self.site.live, self.experts], [table]
        ), most

    def bind(self, buffers: Sequence[Any], longest: int) -> Route:
        return _Sorted(buffers[0], self.rows, self.experts.shape[1] if self.shared else 1)


@dataclass(frozen=True)
class _Sorted:
    """`table` holds the counts of rows and of segments, the rows in order, then three numbers a segment."""

    HEADER = 2

    table: b.Buffer
    rows: int
    rows_per_x: int

    def count(self) -> b.Index:
        return b.as_index(self.table[0])

    def result_row(self, position: b.Index) -> b.Index:
        return b.as_index(self.table[self.HEADER + position])

    def x_row(self, position: b.Index) -> b.Index:
        return self.result_row(position) // self.rows_per_x

    def segments(self) -> b.Index:
        return b.as_index(self.table[1])

    def segment(self, number: b.Index) -> tuple[b.Index, b.Index, b.Index]:
        matrix, first, length = (
            self.table[self.HEADER + self.rows + 3 * number + field] for field in range(3)
        )
        return b.as_index(matrix), b.as_index(first), b.as_index(length)
