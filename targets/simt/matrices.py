"""How a thread reads a run of consecutive columns, for each way in which a matrix is stored."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from quiree.runtime.dtypes import BF16, F32, I8, I32, SHORT_NAMES, U8, U32, DType
from quiree.runtime.integers import ceil_div, round_up
from quiree.runtime.quantized import AffineWeight
from quiree.targets import builder as b
from quiree.targets.builder.emit import current
from quiree.targets.codes import code_at

_ACCESS_BYTES = 16
_MANTISSA_BITS = 23


class Run:
    """Consecutive columns of some rows. Each value has a lane for each row."""

    def __init__(self, columns: Sequence[b.Value]) -> None:
        self._columns = columns

    def __getitem__(self, column: int) -> b.Value:
        return self._columns[column]

    def __len__(self) -> int:
        return len(self._columns)

    def add_products(self, x: "Run", sums: Sequence[b.Value]) -> list[b.Value]:
        """`sums[t]` plus the dot products of these rows with row t of `x`."""
        for column in range(len(self)):
            sums = _add_outer(self[column], x[column], sums)
        return list(sums)

    def scaled(self, factor: b.Value) -> "Run":
        return Run([column * factor for column in self._columns])

    def bound(self) -> b.Value:
        """The `magnitude_bits` of a float that no column exceeds."""
        return functools.reduce(b.maximum, map(b.magnitude_bits, self._columns))


# `read(first_row, rows, first_column, columns)`. The columns start at a multiple of their count.
Reader = Callable[[b.Index, int, b.Index, int], Run]


class Matrix(Protocol):
    """Rows of `k` columns. Any leading axes count as more rows."""

    @property
    def arrays(self) -> Sequence[Any]: ...

    @property
    def k(self) -> int: ...

    @property
    def run(self) -> int:
        """How many columns a thread should read at once."""

    @property
    def dtype(self) -> DType:
        """That of the values read, and of their sums."""

    @property
    def format(self) -> str:
        """Its name in tuning tables."""

    @property
    def fits_f16(self) -> bool:
        """Whether every value that it can hold is also an f16's."""

    def reader(self, *buffers: b.Buffer) -> Reader: ...


def read_padded(read: Reader, row: b.Index, first: b.Value, count: int, k: int, depth: int) -> Run:
    """A run of one row, which is padded with zeros from `k` columns to a multiple of `depth`."""
    if round_up(k, count) % depth == 0:
        return read(row, 1, first, count)
    values = read(row, 1, b.minimum(first, (k - 1) // count * count), count)
    return Run([b.where(first < k, values[column], 0) for column in range(count)])


def multiply_add(first: b.Value, second: b.Value, sums: b.Value) -> b.Value:
    """For floats, `first * second + sums`. An int32 holds four int8s, and adds four products."""
    if sums.dtype == F32:
        return b.fma(first, second, sums)
    if current().backend == "llvmgpu":
        lanes = (
            [value.broadcast(sums.lanes)[lane] for value in (first, second, sums)]
            for lane in range(sums.lanes)
        )
        return b.stack([b.intrinsic("llvm.nvvm.idp4a.s.s", operands, I32, 1) for operands in lanes])
    return sum(((first << shift >> 24) * (second << shift >> 24) for shift in (24, 16, 8, 0)), sums)


def _add_outer(weights: b.Value, x: b.Value, sums: Sequence[b.Value]) -> list[b.Value]:
    return [multiply_add(weights, x[token], total) for token, total in enumerate(sums)]


def _load_columns(
    buffer: b.Buffer, k: int, first_row: b.Index, rows: int, first: b.Index, count: int
) -> list[b.Value]:
    """Columns from `k` on read as zero."""
    width, ragged, columns = math.gcd(k, count), k % count != 0, []
    for start in (b.as_index(first) + step for step in range(0, count, width)):
        at = first_row * k + (b.minimum(start, k - width) if ragged else start)
        loaded = [buffer.load(at, width, offset=row * k) for row in range(rows)]
        across = [b.stack([row[column] for row in loaded]) for column in range(width)]
        columns += [b.where(start < k, column, 0) for column in across] if ragged else across
    return columns


def _zero_after(loaded: Sequence[b.Value]) -> b.Value:
    """A zero that compilers can't see through, and that waits for all of `loaded`.

    NVIDIA's assembler otherwise saves registers by putting loads off, and waits for each in turn.
    """
    every = functools.reduce(operator.or_, [value.bitcast(U32) for value in loaded]).reduce(operator.or_)
    # No square leaves 2 when divided by 3.
    return every * ((b.thread() * b.thread()).to(U32) % 3 >> 1)


def _lifted(code: b.Value, position: int, zero: b.Value, flipped: int = 0) -> b.Value:
    """`(code ^ flipped) + 2**(23 - position)` as an f32, by bit operations.

    NVIDIA GPUs convert integers slowly. They mask and merge in one instruction, but only if it has
    a single literal, so the exponent hides behind `zero`.
    """
    exponent = (127 + _MANTISSA_BITS - position) << _MANTISSA_BITS
    return (code << position ^ zero + (exponent | flipped << position)).bitcast(F32)


@dataclass(frozen=True)
class Dense:
    """An array of floats or of int8, read as f32."""

    array: Any
    dtype = F32

    @property
    def arrays(self) -> Sequence[Any]:
        return (self.array,)

    @property
    def k(self) -> int:
        return int(self.array.shape[-1])

    @property
    def run(self) -> int:
        return int(_ACCESS_BYTES // self.array.dtype.itemsize)

    @property
    def format(self) -> str:
        return SHORT_NAMES[self.array.dtype]

    @property
    def fits_f16(self) -> bool:
        return self.array.dtype not in (BF16, F32)

    def reader(self, *buffers: b.Buffer) -> Reader:
        (buffer,) = buffers
        if buffer.dtype != I8:
            return lambda *place: Run(_load_columns(buffer, self.k, *place))

        def read(*place: Any) -> Run:
            columns = _load_columns(buffer.view(U8), self.k, *place)
            zero = _zero_after(columns[:1])
            return Run(
                [_lifted(byte, 0, zero, flipped=128) - (2.0**_MANTISSA_BITS + 128) for byte in columns]
            )

        return read


@dataclass(frozen=True)
class Int8Words:
    """An int8 array whose products are summed exactly. A column is an int32 that holds four codes."""

    array: Any
    dtype = I32
    run = _ACCESS_BYTES // 4
    format = "int8x4"
    fits_f16 = True

    @property
    def arrays(self) -> Sequence[Any]:
        return (self.array,)

    @property
    def k(self) -> int:
        return ceil_div(self.array.shape[-1], 4)

    def reader(self, *buffers: b.Buffer) -> Reader:
        (buffer,), codes = buffers, self.array.shape[-1]
        if codes % 4 == 0:
            return lambda *place: Run(_load_columns(buffer.view(I32), self.k, *place))

        def read(first_row: b.Index, rows: int, first: b.Index, count: int) -> Run:
            single = _load_columns(buffer.view(U8), codes, first_row, rows, 4 * first, 4 * count)
            fours = ([single[4 * word + byte] << 8 * byte for byte in range(4)] for word in range(count))
            return Run([functools.reduce(operator.or_, four).bitcast(I32) for four in fours])

        return read


class _AffineRun(Run):
    """32 codes, which share a scale and an offset. `words` are the `bits` words that they fill."""

    def __init__(self, words: Sequence[b.Value], scale: b.Value, offset: b.Value) -> None:
        self._words, self._bits, self._scale, self._offset = words, len(words), scale, offset
        self._zero = _zero_after([words[0], words[-1], scale, offset])

    def __len__(self) -> int:
        return Affine.run

    def __getitem__(self, column: int) -> b.Value:
        code, lift = self._lifted_code(column)
        return b.fma(code - lift, self._scale, self._offset)

    def scaled(self, factor: b.Value) -> Run:
        return _AffineRun(self._words, self._scale * factor, self._offset * factor)

    def bound(self) -> b.Value:
        """It leaves the codes unread."""
        return Run([self._offset, b.fma(2.0**self._bits - 1, self._scale, self._offset)]).bound()

    def _lifted_code(self, column: int) -> tuple[b.Value, float]:
        """Neighbours that fit the mantissa's top byte share one shift. Lower bits would cost precision."""
        together = 8 // self._bits
        position = _MANTISSA_BITS - self._bits * (together - column % together)
        code = code_at(self._words, column, self._bits)
        return _lifted(code, position, self._zero), 2.0 ** (_MANTISSA_BITS - position)

    def add_products(self, x: Run, sums: Sequence[b.Value]) -> list[b.Value]:
        """`scale * (codes . x) + offset * sum(x)`, so that a weight costs one multiplication."""
        dots = [b.constant(0.0, F32, self._scale.lanes)] * len(sums)
        lifts = totals = b.constant(0.0, F32, len(sums))
        for column in range(len(self)):
            code, lift = self._lifted_code(column)
            dots, lifts, totals = (
                _add_outer(code, x[column], dots),
                b.fma(lift, x[column], lifts),
                totals + x[column],
            )
        return [
            b.fma(dots[token] - lifts[token], self._scale, b.fma(totals[token], self._offset, total))
            for token, total in enumerate(sums)
        ]


@dataclass(frozen=True)
class Affine:
    """An `AffineWeight`, in the checkpoint's layout."""

    weight: AffineWeight
    dtype = F32
    run = 32
    fits_f16 = False

    @property
    def arrays(self) -> Sequence[Any]:
        return self.weight.arrays()

    @property
    def k(self) -> int:
        return self.weight.k

    @property
    def format(self) -> str:
        return f"affine{self.weight.bits}"

    def reader(self, *buffers: b.Buffer) -> Reader:
        (packed, *terms), bits, group_size = buffers, self.weight.bits, self.weight.group_size

        def read(first_row: b.Index, rows: int, first: b.Index, count: int) -> Run:
            assert count == self.run
            words = _load_columns(
                packed, self.k * bits // 32, first_row, rows, first // self.run * bits, bits
            )
            (scale,), (offset,) = (
                _load_columns(term, self.k // group_size, first_row, rows, first // group_size, 1)
                for term in terms
            )
            return _AffineRun(words, scale, offset)

        return read
