"""Reads and writes the rows of a KV cache in each of its formats, for every target's kernels."""

from dataclasses import dataclass
from typing import Any, Self

from quiree.runtime.dtypes import F32, FP8, I32
from quiree.runtime.quantized import QuantizedKV
from quiree.targets import builder as b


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
        return -(-self.dim // (self.group_size or self.dim))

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

    def _group(self, row: b.Index, column: b.Index) -> b.Index:
        return row * self.groups + column // self.group_size if self.group_size else row
