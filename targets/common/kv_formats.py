"""Reads and writes the rows of a KV cache in each of its formats, for every target's kernels."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from quiree.ops.kv_quantization import SMALLEST_SCALE
from quiree.runtime.dtypes import F32, FP8, I32, DType
from quiree.runtime.integers import ceil_div
from quiree.runtime.quantized import KV_FORMATS, QuantizedKV
from quiree.targets import builder as b
from quiree.targets.common.rows import Fold, Row, Span, Team, Teams
from quiree.targets.variant import Site

_LOWEST, _HIGHEST = -(2**31), 2**31 - 1


def kv_arrays(cache: Any) -> list[Any]:
    """What to pass to `launch` for an array or a `QuantizedKV`: codes, scales and zeros, or None."""
    return cache.arrays() if isinstance(cache, QuantizedKV) else [cache, None, None]


@dataclass(frozen=True)
class KvRows:
    """A cache inside a kernel, as rows of `dim` values: `codes * scale + zero`.

    An access of several `lanes` stays within one int4 group and starts at an even column. On a GPU,
    `lanes` divides both `dim` and the column. `count` is that of `Buffer.load`.
    """

    data: b.Buffer
    scales: b.Buffer | None
    zeros: b.Buffer | None
    dim: int
    # None for a plain array.
    format: str | None = None
    # None where a row has one scale, or none.
    group_size: int | None = None

    @classmethod
    def of(
        cls, cache: Any, data: b.Buffer, scales: b.Buffer | None = None, zeros: b.Buffer | None = None
    ) -> Self:
        """Wraps the buffers that a kernel got for `kv_arrays(cache)`."""
        if not isinstance(cache, QuantizedKV):
            return cls(data, None, None, cache.shape[-1])
        data = data.view(FP8) if cache.format == "fp8" else data
        return cls(data, scales, zeros, cache.shape[-1], cache.format, cache.group_size)

    @property
    def groups(self) -> int:
        """The scales of one row."""
        return ceil_div(self.dim, self.group_size or self.dim)

    def codes(
        self, row: b.Index, column: b.Index, lanes: int = 1, *, count: b.Index | None = None
    ) -> b.Value:
        """The stored numbers as f32, before any scale."""
        at = row * self.dim + column
        if self.format != "int4":
            return self.data.load(at, lanes, count=count).to(F32)
        if lanes == 1:
            return (self.data[at // 2].bitcast(I32) >> (b.as_index(at) % 2 * 4).to(I32) & 15).to(F32)
        pairs = self.data.load(at // 2, lanes // 2, count=None if count is None else count // 2).bitcast(I32)
        twice = pairs.shuffle([lane // 2 for lane in range(lanes)])
        return (twice >> b.constant([0, 4] * (lanes // 2), I32) & 15).to(F32)

    def scale(self, row: b.Index, column: b.Index = 0) -> b.Value | None:
        """The scale of that column, or None if the format has none."""
        return None if self.scales is None else self.scales[self._group(row, column)]

    def zero(self, row: b.Index, column: b.Index = 0) -> b.Value | None:
        """The zero of that column, or None if the format has none."""
        return None if self.zeros is None else self.zeros[self._group(row, column)]

    def load(self, row: b.Index, column: b.Index, lanes: int = 1, *, count: b.Index | None = None) -> b.Value:
        """The decoded values. Lanes past `count` hold what a code of 0 decodes to."""
        codes = self.codes(row, column, lanes, count=count)
        scale, zero = self.scale(row, column), self.zero(row, column)
        if scale is None:
            return codes
        return codes * scale if zero is None else b.fma(codes, scale, zero)

    def by_groups(self) -> Self:
        """The same cache with each group as a row of its own, unless a row's last group is short."""
        return replace(self, dim=_width_by_groups(self.dim, self.group_size))

    def quantize(self, team: Team, row: b.Index, values: Row) -> None:
        """Has one of `quantizing_teams` write a row of `by_groups()`."""
        size = self.group_size or self.dim
        whole, short = divmod(self.dim, size)
        for group in b.loop(whole) if whole > 1 else range(whole):
            self._quantize_group(team, row, group * size, values.after(group * size), size)
        if short:
            self._quantize_group(team, row, whole * size, values.after(whole * size), short)

    def _quantize_group(self, team: Team, row: b.Index, first: b.Index, values: Row, width: int) -> None:
        assert self.format is not None
        zero, reach = (_range if self.format == "int4" else _reach)(team, values, width)
        finite, scale = b.is_finite(reach), step_for(reach, KV_FORMATS[self.format].largest_code)
        with team.once():
            for buffer, value, otherwise in (self.scales, scale, math.nan), (self.zeros, zero, 0.0):
                if buffer is not None:
                    buffer[self._group(row, first)] = b.where(finite, value, otherwise)
        packing, kept = 2 if self.format == "int4" else 1, b.where(finite, -1, 0)
        codes = team.output(self.data, row, self.dim // packing).after(first // packing)
        for at in team.sweep(width, prefetch=[values]):
            steps = (b.divide(values[at] - zero, scale).bitcast(I32) & kept).bitcast(F32)
            codes[Span(at.column // packing, at.lanes // packing)] = _nearest_codes(steps, self.format)

    def _group(self, row: b.Index, column: b.Index) -> b.Index:
        return row * self.groups + column // self.group_size if self.group_size else row


def quantizing_teams(site: Site, cache: QuantizedKV, rows: int, dtype: DType) -> Teams:
    """The teams that write `rows` rows of `dtype` into `cache`. Each takes a row of `by_groups()`."""
    dim = cache.shape[-1]
    rows *= dim // _width_by_groups(dim, cache.group_size)
    return Teams(site, rows, min(dim, cache.group_size or dim), dtype, folds=True, aligned_to=[dim])


def step_for(reach: b.Value, largest_code: float) -> b.Value:
    """The scale that takes `reach` to the largest code. A subnormal one, which devices may flush, is 1."""
    step = b.divide(reach, largest_code)
    return b.where(step < SMALLEST_SCALE, 1.0, step)


def _width_by_groups(dim: int, group_size: int | None) -> int:
    return group_size if group_size and dim % group_size == 0 else dim


def _nearest_codes(steps: b.Value, format: str) -> b.Value:
    """None needs clipping: rounding the scale moves the largest step by far less than half a code."""
    if format == "fp8":
        return steps
    codes = b.round_even(steps).to(I32)
    if format == "int8":
        return b.clamp(codes, -128, 127)  # Lets a CPU narrow with its saturating instructions.
    lanes = range(steps.lanes)
    return codes.shuffle(lanes[0::2]) | codes.shuffle(lanes[1::2]) << 4


def _reach(team: Team, values: Row, width: int) -> tuple[b.Value, b.Value]:
    """Zero, and the largest magnitude. That is NaN if any value is."""
    largest = Fold(team, b.maximum, 0, I32)
    for at in team.sweep(width):
        largest.take(b.magnitude_bits(values[at]))
    return b.constant(0.0, F32), largest.result().bitcast(F32)


def _range(team: Team, values: Row, width: int) -> tuple[b.Value, b.Value]:
    """The least value, and the distance to the greatest. That is not finite if any value is not."""
    least, greatest = Fold(team, b.minimum, _HIGHEST, I32), Fold(team, b.maximum, _LOWEST, I32)
    for at in team.sweep(width):
        keys = _flip_negatives(values[at].bitcast(I32))
        least.take(keys)
        greatest.take(keys)
    low, high = (_flip_negatives(fold.result()).bitcast(F32) for fold in (least, greatest))
    return low, high - low


def _flip_negatives(bits: b.Value) -> b.Value:
    """Makes floats' bits sort as int32, with NaN at either end. It is its own inverse."""
    return bits ^ (bits >> 31 & _HIGHEST)
