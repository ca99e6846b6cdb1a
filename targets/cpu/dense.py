"""Unpacked weights on the CPU: float, int8 or fp8, in their own layout, with vectors along K."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax

from quiree.ops.dense import LINEAR
from quiree.ops.w8a8 import QUANTIZED_MATMUL, quantize_tensor
from quiree.runtime.dtypes import BF16, F32, FP8, I8, I32, U8, U16, DType
from quiree.runtime.integers import ceil_div, round_up
from quiree.targets import builder as b
from quiree.targets.builder.floats import fp8_over_256
from quiree.targets.cpu import CpuVariant, cpu_variant
from quiree.targets.cpu.dots import Step
from quiree.targets.cpu.lanes import folded
from quiree.targets.cpu.matmul import Form, LoadRow, Projection, Rows, Scratch, Spot, Tiling, matmul, unrolled
from quiree.targets.cpu.routing import OneMatrix
from quiree.targets.tuning import candidates, tuned
from quiree.targets.variant import Site, kernel

# The vectors along K whose products are summed lane by lane before the lanes are added.
_CHUNK_VECTORS = 48
_STREAM_COLUMNS = 4
_DECODED_BYTES = 18 << 10
_PAGE_BYTES = 4096

candidates(
    "dense",
    stream_rows=(1, 2, 3, 4, 6, 8, 12, 16),
    pass_rows=(2, 3, 4, 6),
    block_rows=(2, 3, 4, 6),
    unroll=(1, 2, 4, 8),
    per_core=(2, 8, 32),
)


@dataclass(frozen=True)
class Arithmetic:
    """`step(sums, weights, x)` on int32 words that each hold `depth` values, which `encode` makes."""

    depth: int
    sums: DType
    encode: Callable[[b.Value], b.Value]
    step: Step
    # The instruction takes unsigned weights, so 128 is added to each, and its share taken off later.
    biased: bool = False
    # The weights are fp8, and are read as `fp8_over_256`.
    reads_fp8: bool = False

    @property
    def parts(self) -> int:
        """The registers that one vector of words fills. fp8 widens through lanes that are half as wide."""
        return 2 if self.reads_fp8 else 1


def _float_step(sums: b.Value, weights: b.Value, x: b.Value) -> b.Value:
    return b.fma(weights.bitcast(F32), x.bitcast(F32), sums)


def _encode_f32(values: b.Value) -> b.Value:
    return values.to(F32).bitcast(I32)


def _encode_bf16(values: b.Value) -> b.Value:
    return (values.to(F32).bitcast(I32) >> 16).to(U16).bitcast(I32)


def arithmetic_for(variant: CpuVariant, x: DType, weights: DType) -> Arithmetic:
    if x == weights == I8:
        dot = next(dot for dot in variant.dots if dot.signed or dot.max_bits == 8)
        field = I8 if dot.width == 8 else U16
        return Arithmetic(dot.depth, I32, lambda v: v.to(field).bitcast(I32), dot.step, not dot.signed)
    # Every int8 and fp8 value is also a bf16 value.
    if variant.bf16_dot and all(dtype == BF16 or dtype.itemsize == 1 for dtype in (x, weights)):
        return Arithmetic(2, F32, _encode_bf16, variant.bf16_dot)
    return Arithmetic(1, F32, _encode_f32, _float_step, reads_fp8=weights == FP8)


@dataclass(frozen=True)
class Encoded:
    """Rows of whole vectors, padded with zeros. One more cache line holds a row's sum, and staggers them."""

    k: int
    lanes: int
    arithmetic: Arithmetic

    @property
    def span(self) -> int:
        """The values in one vector."""
        return self.lanes * self.arithmetic.depth

    @property
    def vectors(self) -> int:
        return ceil_div(self.k, self.span)

    @property
    def pitch(self) -> int:
        return round_up(self.vectors * self.lanes, 16) + 16

    def words(self, rows: int) -> int:
        return rows * self.pitch

    def sweep(self, first: b.Index, stop: b.Index, visit: Callable[[b.Index, int | None], None]) -> None:
        """Visits these vectors of a row. The row's last may be partial, and then comes with a count."""
        whole, rest = divmod(self.k, self.span)
        for vector in b.loop(first, b.minimum(stop, whole) if rest else stop):
            visit(vector, None)
        if rest:
            with b.when(b.as_index(stop) > whole):
                visit(whole, rest)

    def prepare(self, load: LoadRow, rows: Rows, position: b.Index) -> None:
        total = b.Variable(0, I32, self.span)

        def encode(vector: b.Index, count: int | None) -> None:
            values = load(vector * self.span, self.span, count)
            rows.words.store(position * self.pitch + vector * self.lanes, self.arithmetic.encode(values))
            if self.arithmetic.biased:
                total.set(total + values)

        self.sweep(0, self.vectors, encode)
        rows.words[(position + 1) * self.pitch - 1] = total.sum() * -128

    def initial(self, rows: Rows, position: b.Index, lanes: int) -> b.Value:
        """What a row's sums start from."""
        if self.arithmetic.biased:
            return rows.words[(position + 1) * self.pitch - 1].broadcast(lanes)
        return b.constant(0, self.arithmetic.sums, lanes)


class DenseMatrix:
    """`blocks` overrides the columns and the depth of a tile."""

    form: Form
    lanes, streams = _STREAM_COLUMNS, 1

    def __init__(
        self, variant: CpuVariant, weight: jax.Array, x: DType, rows: int, blocks: Sequence[int] | None = None
    ) -> None:
        self.array, (self.n, self._k), self._lanes = weight, weight.shape, variant.lanes
        self.arithmetic = arithmetic_for(variant, x, weight.dtype)
        self.form = self._encoded = Encoded(self._k, variant.lanes * self.arithmetic.parts, self.arithmetic)
        # A step that is two instructions takes one more register.
        block_rows, unroll = (3, 4 // self.arithmetic.parts) if self.arithmetic.sums == F32 else (2, 8)
        # Each pass over the weights widens them again.
        stream_rows = 4 if self.arithmetic.reads_fp8 else 6
        few_registers = Tiling(stream_rows, block_rows, _STREAM_COLUMNS, unroll=unroll)
        default = Tiling(6, 6, _STREAM_COLUMNS, pass_rows=6) if variant.registers > 16 else few_registers
        self.tiling = tuned(variant, "dense", default, rows=rows, k=self._k, dtype=weight.dtype.name)
        most = _DECODED_BYTES // (4 * self._encoded.lanes * _STREAM_COLUMNS)
        self._chunk = min(
            ceil_div(blocks[2], self._encoded.span) if blocks else _CHUNK_VECTORS // self.arithmetic.parts,
            self._encoded.vectors,
            most,
        )
        # The same number of chunks, but of about equal length.
        self._chunk = ceil_div(self._encoded.vectors, ceil_div(self._encoded.vectors, self._chunk))
        wanted = min(blocks[1] if blocks else 64, most * _STREAM_COLUMNS // self._chunk)
        self.tile_columns = max(wanted // _STREAM_COLUMNS, 1) * _STREAM_COLUMNS

    def _fetch_next_strip(self, weights: b.Buffer, column: b.Value, vector: b.Index) -> None:
        """The processor follows one stream in each page, so shorter rows are asked for as one."""
        span, start = self._encoded.span, (column + _STREAM_COLUMNS) * self._k
        if self._k * weights.dtype.itemsize < _PAGE_BYTES:
            weights.prefetch(start + vector * span * _STREAM_COLUMNS, span * _STREAM_COLUMNS)
            return
        for row in range(_STREAM_COLUMNS):
            weights.prefetch(start + row * self._k + vector * span)

    def _weights(self, weights: b.Buffer, column: b.Index, vector: b.Index, count: int | None) -> b.Value:
        """One encoded vector of a row of weights."""
        span = self._encoded.span
        at = b.minimum(column, self.n - 1) * self._k + vector * span
        if self.arithmetic.reads_fp8:
            return fp8_over_256(weights.view(U8).load(at, span, count=count)).bitcast(I32)
        words = self.arithmetic.encode(weights.load(at, span, count=count))
        return words ^ 0x80808080 if self.arithmetic.biased else words

    def _new_sums(self, rows: int) -> list[list[b.Variable]]:
        return [
            [b.Variable(0, self.arithmetic.sums, self._lanes) for _ in range(_STREAM_COLUMNS)]
            for _ in range(rows)
        ]

    def _accumulate(
        self,
        sums: list[list[b.Variable]],
        weights: list[b.Value],
        rows: Rows,
        positions: Sequence[b.Index],
        vector: b.Index,
    ) -> None:
        encoded, lanes = self._encoded, self._lanes
        for part in range(0, encoded.lanes, lanes):
            xs = [
                rows.words.load(at * encoded.pitch + vector * encoded.lanes + part, lanes) for at in positions
            ]
            for (column, weight), (row, x) in itertools.product(enumerate(weights), enumerate(xs)):
                own = weight.shuffle(range(part, part + lanes))
                sums[row][column].set(self.arithmetic.step(sums[row][column], own, x))

    def stream(
        self,
        weights: b.Buffer,
        matrix: b.Index,
        columns: Sequence[b.Value],
        rows: Rows,
        positions: Sequence[b.Index],
    ) -> list[list[b.Value]]:
        encoded, (column,) = self._encoded, columns
        totals = [b.Variable(encoded.initial(rows, position, _STREAM_COLUMNS)) for position in positions]
        for start in b.loop(0, encoded.vectors, self._chunk):
            sums = self._new_sums(len(positions))

            def multiply(vector: b.Index, count: int | None, sums: list[list[b.Variable]] = sums) -> None:
                self._fetch_next_strip(weights, column, vector)
                loaded = [self._weights(weights, column + at, vector, count) for at in range(_STREAM_COLUMNS)]
                self._accumulate(sums, loaded, rows, positions, vector)

            encoded.sweep(start, b.minimum(start + self._chunk, encoded.vectors), multiply)
            for total, of_row in zip(totals, sums, strict=True):
                total.set(total + _sum_each(of_row))
        return [[total.to(F32)] for total in totals]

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
        encoded, width, kind = self._encoded, self.tile_columns, self.arithmetic.sums
        lanes, block_rows, strip = encoded.lanes, self.tiling.block_rows, _STREAM_COLUMNS
        decoded = scratch("decoded", width * self._chunk * lanes)
        columns = (b.minimum(self.n - column, width) + strip - 1) // strip * strip

        # The next tile's weights are fetched in order, a little in each step, so that memory is never idle.
        blocks, step_weights = (count + block_rows - 1) // block_rows, strip * encoded.span
        fetched, pace = b.Variable((column + width) * self._k), b.as_index(step_weights - 1) // blocks + 1
        for line in b.loop(blocks * block_rows):
            sums.store(line * width, encoded.initial(rows, first + line, width).bitcast(I32))
        for start in b.loop(0, encoded.vectors, self._chunk):
            stop = b.minimum(start + self._chunk, encoded.vectors)
            for at in b.loop(0, columns, strip):

                def decode(
                    vector: b.Index, count: int | None, at: b.Value = at, start: b.Value = start
                ) -> None:
                    """The columns of a strip alternate, so that the inner loop reads one stream."""
                    for own in range(strip):
                        words = self._weights(weights, column + at + own, vector, count)
                        decoded.store((at * self._chunk + (vector - start) * strip + own) * lanes, words)

                encoded.sweep(start, stop, decode)
            for top in b.loop(0, count, block_rows):
                positions = [first + top + row for row in range(block_rows)]
                for at in b.loop(0, columns, strip):
                    partial = self._new_sums(block_rows)
                    # Each strip fetches one row of the next block.
                    coming = (first + top + block_rows + at // strip % block_rows) * encoded.pitch
                    for step in unrolled(0, stop - start, self.tiling.unroll):
                        rows.words.prefetch(coming + (start + step) * lanes, lanes)
                        weights.prefetch(fetched, step_weights // 2, level=2)
                        fetched += pace
                        loaded = [
                            decoded.load((at * self._chunk + step * strip + c) * lanes, lanes)
                            for c in range(strip)
                        ]
                        self._accumulate(partial, loaded, rows, positions, start + step)
                    for row, of_row in enumerate(partial):
                        cell = (top + row) * width + at
                        sums.store(
                            cell, (sums.load(cell, strip).bitcast(kind) + _sum_each(of_row)).bitcast(I32)
                        )
        return kind


def _sum_each(vectors: Sequence[b.Value]) -> b.Value:
    """Lane i of the result is the sum of vector i."""
    sums = folded(list(vectors))
    while sums.lanes > len(vectors):
        half = sums.lanes // 2
        sums = sums.shuffle(range(half)) + sums.shuffle(range(half, 2 * half))
    return sums


@kernel(LINEAR)
def linear(site: Site, x: jax.Array, weight: jax.Array) -> jax.Array:
    rows = x.size // x.shape[-1]
    matrix = DenseMatrix(cpu_variant(site), weight, x.dtype, rows)
    (result,) = matmul("dense", [x], [Projection([matrix], x.dtype)], OneMatrix(site, rows))
    return result.reshape(*x.shape[:-1], matrix.n)


@kernel(QUANTIZED_MATMUL)
def quantized_matmul(
    site: Site,
    x: jax.Array,
    w_q: jax.Array,
    w_scale: jax.Array,
    *,
    x_q_dtype: str | None,
    blocks: Sequence[int] | None,
) -> jax.Array:
    def scaled(spot: Spot, sums: b.Value, x_scales: b.Buffer | None, w_scales: b.Buffer) -> b.Value:
        sums = sums * 256.0 if matrix.arithmetic.reads_fp8 else sums
        return (sums if x_scales is None else sums * x_scales[spot.row]) * spot.of_columns(w_scales)

    rows = x.size // x.shape[-1]
    inputs, x_scale = quantize_tensor(x, dtype=x_q_dtype) if x_q_dtype else (x, None)
    matrix = DenseMatrix(cpu_variant(site), w_q, inputs.dtype, rows, blocks)
    projection = Projection([matrix], x.dtype, scaled, [x_scale, w_scale])
    (result,) = matmul(
        "w8", [inputs], [projection], OneMatrix(site, rows), longest=blocks[0] if blocks else None
    )
    return result.reshape(*x.shape[:-1], matrix.n)
