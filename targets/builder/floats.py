"""Converts between f32 and the bits of narrower floats, with the same result on every target."""

import ml_dtypes

from quiree.runtime.dtypes import BF16, F16, F32, FP8, I32, U16, U32, DType
from quiree.targets.builder.emit import current
from quiree.targets.builder.values import Value, minimum, where

_INFINITY = 0x7F800000


def magnitude_bits(value: Value) -> Value:
    """`abs(value)` as an int32 that sorts like it, with NaN above infinity."""
    return value.bitcast(I32) & 0x7FFFFFFF


def is_finite(value: Value) -> Value:
    return magnitude_bits(value) < _INFINITY


def is_nan(value: Value) -> Value:
    return magnitude_bits(value) > _INFINITY


def widen(bits: Value, dtype: DType) -> Value:
    """The f32 value of the `dtype` float in the low bits of a uint32 whose other bits are zero."""
    if dtype == BF16:
        return (bits << 16).bitcast(F32)
    if dtype == F16:
        return bits.to(U16).bitcast(F16).to(F32)
    if dtype == FP8:  # Moved into an f16's fields, it reads as 2**-8 times its value.
        half = (bits & 0x80) << 8 | (bits & 0x7F) << 7
        return widen(where((bits & 0x7F).equals(0x7F), 0x7E00, half), F16) * 256.0
    return bits.bitcast(F32)


def narrow(value: Value, dtype: DType) -> Value:
    """The bits of the nearest `dtype` float, ties to even, in a uint32. fp8 overflows to NaN."""
    bits = value.bitcast(U32)
    if dtype == BF16:
        return where(is_nan(value), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
    # Vulkan lets a device round toward zero instead.
    if dtype == F16 and current().backend != "spirv":
        return value.to(F16).bitcast(U16).to(U32)
    return bits if dtype == F32 else _round_fields(value, dtype)


def rounded(value: Value, dtype: DType) -> Value:
    """What storing as `dtype` and loading again would give."""
    return widen(narrow(value, dtype), dtype)


def _round_fields(value: Value, dtype: DType) -> Value:
    info, magnitude = ml_dtypes.finfo(dtype), magnitude_bits(value)
    kept, lowest, width = int(info.nmant), int(info.minexp) + 127, 8 * dtype.itemsize
    overflow, nan = (0x7F, 0x7F) if dtype == FP8 else (0x7C00, 0x7E00)
    exponent = magnitude >> 23
    subnormal = exponent < lowest
    fields = where(subnormal, magnitude & 0x7FFFFF | 0x800000, magnitude - ((lowest - 1) << 23))
    dropped = where(subnormal, minimum(23 - kept + lowest - exponent, 25), 23 - kept)
    nearest = (fields + ((1 << dropped - 1) - 1) + (fields >> dropped & 1)) >> dropped
    code = where(is_nan(value), nan, minimum(nearest, overflow)).bitcast(U32)
    return code | value.bitcast(U32) >> 31 << width - 1
