"""Converts between f32 and the bits of narrower floats, with the same result on every target."""

import ml_dtypes

from quiree.runtime.dtypes import BF16, F16, F32, FP8, I8, I16, I32, U16, U32, DType
from quiree.targets.builder.emit import current, on_cpu
from quiree.targets.builder.values import Value, maximum, minimum, where

_INFINITY = 0x7F800000
# That of 2**-6, as an f32's field.
_FP8_LOWEST_EXPONENT = 121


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
    if dtype == FP8:
        return fp8_over_256(bits) * 256.0
    return bits.bitcast(F32)


def fp8_over_256(bits: Value) -> Value:
    """What an fp8 code reads as once it is moved into an f16's fields. A scale can take the 256."""
    # A CPU fits twice as many 16-bit lanes in a register. Either way, the sign is extended.
    moved = bits.to(I8).to(I16) << 7 if on_cpu() else bits.bitcast(I32) << 24 >> 17
    # That leaves a copy of the sign atop the exponent. It becomes the carry that only NaN's code makes.
    return (moved ^ moved + 0x80 & 0x4000).to(U16).bitcast(F16).to(F32)


def narrow(value: Value, dtype: DType) -> Value:
    """The bits of the nearest `dtype` float, ties to even, in a uint32. fp8 overflows to NaN."""
    bits = value.bitcast(U32)
    if dtype == BF16:
        nan = value.differs(value) if on_cpu() else is_nan(value)
        return where(nan, -1, bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    if dtype == F32:
        return bits
    # Vulkan lets a device round a sum or a conversion toward zero instead.
    if current().backend == "spirv":
        return _round_fields(value, dtype)
    return value.to(F16).bitcast(U16).to(U32) if dtype == F16 else _round_to_fp8(value)


def rounded(value: Value, dtype: DType) -> Value:
    """What storing as `dtype` and loading again would give."""
    return widen(narrow(value, dtype), dtype)


def _round_to_fp8(value: Value) -> Value:
    """Adds a float whose last place is one fp8 step, and whose low byte holds the exponent's code."""
    magnitude = minimum(magnitude_bits(value), 0x43F00000)  # 480, which would have NaN's code.
    exponent = maximum(magnitude & _INFINITY, _FP8_LOWEST_EXPONENT << 23)
    addend = exponent + (exponent >> 20) + ((20 << 23) + (-8 * _FP8_LOWEST_EXPONENT & 0xFF))
    code = (magnitude.bitcast(F32) + addend.bitcast(F32)).bitcast(U32)
    return code & 0x7F | value.bitcast(U32) >> 24 & 0x80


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
