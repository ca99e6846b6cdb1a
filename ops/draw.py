"""Seeded inputs for the ops' cases."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from quiree.runtime.checks import check_positive
from quiree.runtime.dtypes import F32, FLOATS, SHORT_NAMES, U32, HostArray
from quiree.runtime.limits import check_size
from quiree.runtime.quantized import (
    KV_FORMATS,
    AffineWeight,
    QuantizedKV,
    check_affine_format,
    check_kv_format,
    kv_shapes,
)
from quiree.runtime.samples import Sample
from quiree.runtime.trees import Tensor


def in_every_dtype(*cases: dict[str, Any]) -> list[dict[str, Any]]:
    return [case | {"dtype": SHORT_NAMES[dtype]} for case in cases for dtype in FLOATS]


class Draw:
    """Makes input number n from `seed + n`, and remembers how, so that a bundle need not store it."""

    def __init__(self, seed: int = 0) -> None:
        self._next_seed = seed
        self._drawn: dict[int, tuple[HostArray, Sample]] = {}

    def uniform(self, shape: Sequence[int], dtype: object, low: float = -1, high: float = 1) -> HostArray:
        """A read-only array with values in `[low, high)`. Copy it to change it."""
        sample = Sample(Tensor.of(shape, dtype), float(low), float(high), self._next_seed)
        check_size("an input", sample.tensor)
        array = sample.make()
        array.flags.writeable = False
        self._next_seed += 1
        self._drawn[id(array)] = array, sample
        return array

    def sample_of(self, array: HostArray) -> Sample | None:
        return self._drawn[id(array)][1] if id(array) in self._drawn else None

    def activations(self, tokens: int, k: int, dtype: object, outliers: bool = False) -> HostArray:
        """[tokens, K]. With `outliers`, one channel in 50 is 100 times the rest."""
        x = self.uniform((tokens, k), dtype)
        return (x * np.where(np.arange(k) % 50 == 7, 100, 1)).astype(x.dtype) if outliers else x

    def affine(self, shape: Sequence[int], dtype: object, bits: int, group_size: int) -> AffineWeight:
        """A weight of logical shape [N, K] or [E, N, K], with scales of both signs."""
        *rows, k = shape
        check_affine_format(bits, group_size, k)
        groups, reach = (*rows, k // group_size), check_positive("k", k) ** -0.5
        return AffineWeight(
            self.uniform((*rows, k * bits // 32), U32, 0, 2**32),
            self.uniform(groups, dtype, -2 * reach / 2**bits, 2 * reach / 2**bits),
            self.uniform(groups, dtype, -reach, reach),
            bits=bits,
            group_size=group_size,
        )

    def shuffled(self, *shape: int) -> HostArray:
        """int32 rows that each hold 0, 1, 2, ... in a random order."""
        return self.uniform(shape, F32).argsort(kind="stable").astype(np.int32)

    def quantized_kv(self, shape: Sequence[int], format: str, group_size: int | None = None) -> QuantizedKV:
        """Rows of logical shape [..., D] that decode to values near [-1, 1]."""
        group_size = check_kv_format(format, group_size)
        codes, scales = kv_shapes(shape, group_size)
        dtype, top = KV_FORMATS[format]
        if format != "int4":
            drawn = self.uniform(codes, dtype, -top, top + 1), self.uniform(scales, F32, 0.5 / top, 1.5 / top)
            return QuantizedKV(*drawn, format=format)
        return QuantizedKV(
            self.uniform(codes, dtype, 0, 256),
            self.uniform(scales, F32, 1 / top, 3 / top),
            self.uniform(scales, F32, -1.5, -0.5),
            format=format,
            group_size=group_size,
        )
