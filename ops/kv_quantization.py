"""Quantizing rows to int8, fp8 or int4 with f32 scales, and decoding them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quiree.ops.draw import Draw, in_every_dtype
from quiree.ops.op import Example, Op
from quiree.ops.options import dtype_option
from quiree.runtime.checks import check_choice, check_dtype, check_shape
from quiree.runtime.compare import AnyOf
from quiree.runtime.dtypes import F32, FLOATS, FP8, HostArray, parse_dtype
from quiree.runtime.errors import about
from quiree.runtime.quantized import DEFAULT_KV_GROUP_SIZE, GROUP_SIZES, KV_FORMATS, QuantizedKV, kv_shapes

# A smaller scale becomes 1, so that devices that flush subnormals agree with the rest.
SMALLEST_SCALE = 2.0**-126
FP8_MAX = KV_FORMATS["fp8"].largest_code

# A device may multiply by a reciprocal where the definition divides. These are what that can move.
_SCALE_ULPS = 2
_TIE_MARGIN = 1e-4


def quantize_kv_int8(x: Any) -> tuple[jax.Array, jax.Array]:
    """`(codes, scales)`, with `scale = max(abs(row)) / 127` and `code = round(x / scale)`, ties to even.

    x: [..., D] in bf16, f16 or f32.  codes: int8 [..., D].  scales: f32 [...].
    A scale below 2**-126, as of a zero row, becomes 1. A row with NaN or infinity gets scale NaN, codes 0.
    """
    with about("quantize_kv_int8"):
        _check_rows(x)
    codes, scales = QUANTIZE_KV_INT8(x)
    return codes, scales


def quantize_kv_fp8_per_token(x: Any) -> tuple[jax.Array, jax.Array]:
    """`(codes, scales)`, with `scale = max(abs(row)) / 448` and `code = to_fp8(x / scale)`.

    x: [..., D] in bf16, f16 or f32.  codes: e4m3fn [..., D].  scales: f32 [...].
    A scale below 2**-126, as of a zero row, becomes 1. A row with NaN or infinity gets scale NaN, codes 0.
    """
    with about("quantize_kv_fp8_per_token"):
        _check_rows(x)
    codes, scales = QUANTIZE_KV_FP8_PER_TOKEN(x)
    return codes, scales


def quantize_kv_int4(
    x: Any, *, group_size: int = DEFAULT_KV_GROUP_SIZE
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`(codes, scales, zeros)`: in each group, `zero = min`, `scale = (max - min) / 15` and
    `code = round((x - zero) / scale)`, ties to even.

    x: [..., D] in bf16, f16 or f32, D even.  group_size: 32, 64 or 128; a row's last group may be short.
    codes: uint8 [..., D / 2], the even element in the low four bits.
    scales, zeros: f32 [..., ceil(D / group_size)].
    A scale below 2**-126, as of a constant group, becomes 1. A group with NaN or infinity, or whose
    range overflows, gets scale NaN, zero 0 and codes 0.
    """
    with about("quantize_kv_int4"):
        check_choice("group_size", group_size, GROUP_SIZES)
        kv_shapes(_check_rows(x), group_size)
    codes, scales, zeros = QUANTIZE_KV_INT4(x, group_size=int(group_size))
    return codes, scales, zeros


def dequantize_kv_int8(codes: Any, scales: Any, *, dtype: object = "f32") -> jax.Array:
    """`codes * scales` in f32, rounded to `dtype`: bf16, f16 or f32.

    codes: int8 [..., D].  scales: f32 [...].  Result: [..., D].  A NaN scale gives a row of NaN.
    """
    with about("dequantize_kv_int8"):
        record_of("int8", codes, scales).check()
        dtype = dtype_option("dtype", dtype, *FLOATS)
    result: jax.Array = DEQUANTIZE_KV_INT8(codes, scales, dtype=dtype)
    return result


def dequantize_kv_fp8_per_token(codes: Any, scales: Any, *, dtype: object = "f32") -> jax.Array:
    """`codes * scales` in f32, rounded to `dtype`: bf16, f16 or f32.

    codes: [..., D] in e4m3fn, or its bits as uint8.  scales: f32 [...].  Result: [..., D].
    A NaN scale gives a row of NaN.
    """
    with about("dequantize_kv_fp8_per_token"):
        record_of("fp8", codes, scales).check()
        dtype = dtype_option("dtype", dtype, *FLOATS)
    result: jax.Array = DEQUANTIZE_KV_FP8_PER_TOKEN(codes, scales, dtype=dtype)
    return result


def dequantize_kv_int4(
    codes: Any, scales: Any, zeros: Any, *, group_size: int = DEFAULT_KV_GROUP_SIZE, dtype: object = "f32"
) -> jax.Array:
    """`codes * scales + zeros` in f32, rounded to `dtype`: bf16, f16 or f32.

    codes: uint8 [..., D / 2].  scales, zeros: f32 [..., ceil(D / group_size)].  Result: [..., D].
    A NaN scale gives a group of NaN.
    """
    with about("dequantize_kv_int4"):
        check_choice("group_size", group_size, GROUP_SIZES)
        record_of("int4", codes, scales, zeros, group_size=group_size).check()
        dtype = dtype_option("dtype", dtype, *FLOATS)
    result: jax.Array = DEQUANTIZE_KV_INT4(codes, scales, zeros, group_size=int(group_size), dtype=dtype)
    return result


def to_fp8(x: Any) -> jax.Array:
    """The nearest e4m3fn value, ties to even. It saturates at +-448, where a plain cast gives NaN.

    x: [..., D] in bf16, f16 or f32.  Result: e4m3fn [..., D].  Only NaN gives NaN.
    """
    with about("to_fp8"):
        _check_rows(x)
    result: jax.Array = TO_FP8(x)
    return result


def _check_rows(x: Any) -> tuple[int, ...]:
    check_dtype("x", x, *FLOATS)
    return check_shape("x", x, "...", "D")


def record_of(
    format: str, codes: Any, scales: Any, zeros: Any = None, *, group_size: int | None = None
) -> QuantizedKV:
    return QuantizedKV.unchecked((codes, scales, zeros), {"format": format, "group_size": group_size})


def divide(numerator: jax.Array, denominator: jax.Array | int) -> jax.Array:
    """The barrier keeps a division from becoming a product with a reciprocal, which moves ties."""
    whole = jnp.broadcast_to(jnp.asarray(denominator, jnp.float32), numerator.shape)
    quotient: jax.Array = numerator / jax.lax.optimization_barrier(whole)
    return quotient


def _saturate_to_fp8(x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)  # Selects, because some devices' min and max lose a NaN.
    return jnp.where(wide > FP8_MAX, FP8_MAX, jnp.where(wide < -FP8_MAX, -FP8_MAX, wide)).astype(FP8)


def scale_for(reach: jax.Array, format: str) -> jax.Array:
    """The scale that makes `reach` the format's largest code."""
    scales = divide(reach, KV_FORMATS[format].largest_code)
    return jnp.where(scales < SMALLEST_SCALE, 1, scales)


def in_steps(values: jax.Array, reach: jax.Array, format: str) -> tuple[jax.Array, jax.Array]:
    """`values` in units of the scale for `reach`, and that scale."""
    scales, finite = scale_for(reach, format), jnp.isfinite(reach)
    steps = jnp.where(finite[..., None], divide(values, scales[..., None]), 0)
    return steps, jnp.where(finite, scales, jnp.nan)


def quantize_rows(x: jax.Array, format: str, group_size: int | None = None) -> tuple[jax.Array, ...]:
    """Codes and scales, and for int4 zeros."""
    wide = x.astype(jnp.float32)
    if group_size is None:
        reach = jnp.where(jnp.isfinite(wide), jnp.abs(wide), jnp.inf).max(-1)
        steps, scales = in_steps(wide, reach, format)
        if format == "fp8":
            return _saturate_to_fp8(steps), scales
        return jnp.clip(jnp.round(steps), -127, 127).astype(jnp.int8), scales
    *rows, dim = x.shape
    # Repeating the last value fills a short group and leaves its range as it is.
    filler = jnp.broadcast_to(wide[..., -1:], (*rows, -dim % group_size))
    groups = jnp.concatenate([wide, filler], -1).reshape(*rows, -1, group_size)
    low = groups.min(-1)
    reach = jnp.where(jnp.isfinite(groups), groups, jnp.inf).max(-1) - low
    steps, scales = in_steps(groups - low[..., None], reach, format)
    codes = jnp.clip(jnp.round(steps), 0, 15).astype(jnp.int32).reshape(*rows, -1, 2)[..., : dim // 2, :]
    packed = (codes[..., 0] + 16 * codes[..., 1]).astype(jnp.uint8)
    return packed, scales, jnp.where(jnp.isfinite(reach), low, 0)


def decode_rows(cache: QuantizedKV) -> jax.Array:
    """The f32 values."""
    if cache.group_size is None:
        codes = cache.codes.view(KV_FORMATS[cache.format].dtype)
        return jnp.asarray(codes.astype(jnp.float32) * cache.scales[..., None])
    nibbles = cache.codes.astype(jnp.int32)[..., None] >> 4 * jnp.arange(2, dtype=jnp.int32) & 15
    scales, zeros = (
        jnp.repeat(part, cache.group_size, -1)[..., : cache.shape[-1]] for part in (cache.scales, cache.zeros)
    )
    return jnp.asarray(nibbles.reshape(cache.shape).astype(jnp.float32) * scales + zeros)


def _decode_definition(
    *arrays: jax.Array, format: str, dtype: str, group_size: int | None = None
) -> jax.Array:
    return decode_rows(record_of(format, *arrays, group_size=group_size)).astype(parse_dtype(dtype))


def reference_codes(steps: HostArray, format: str) -> HostArray:
    """The nearest code to each of `steps`, in the format's dtype. int4 codes are not packed."""
    dtype, top = KV_FORMATS[format]
    bounded = np.clip(steps.astype(np.float64), 0 if format == "int4" else -top, top)
    # e4m3fn has four significant bits, and no step finer than 2**-9.
    spacing = np.ldexp(1.0, np.maximum(np.frexp(bounded)[1] - 4, -9)) if format == "fp8" else 1
    return np.asarray(np.rint(bounded / spacing) * spacing).astype(dtype)


def reference_steps(x: HostArray, format: str) -> tuple[HostArray, HostArray, HostArray]:
    """For rows [..., n] with one scale each: the unrounded codes, then f32 scales and zeros [..., 1]."""
    values = x.astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        low = values.min(axis=-1, keepdims=True) if format == "int4" else np.zeros_like(values[..., :1])
        reach = np.abs(values - low).max(axis=-1, keepdims=True).astype(np.float32)
        broken = ~np.isfinite(reach)
        scales = (reach.astype(np.float64) / KV_FORMATS[format].largest_code).astype(np.float32)
        scales[scales < SMALLEST_SCALE] = 1
        scales[broken], low[broken] = np.nan, 0
        return np.where(broken, 0, (values - low) / scales), scales, low.astype(np.float32)


def reference_quantize(x: HostArray, format: str, group_size: int | None = None) -> tuple[AnyOf, ...]:
    """Every right answer for the codes and scales, and for int4 the zeros."""
    width = group_size or x.shape[-1]
    groups = [reference_steps(x[..., at : at + width], format) for at in range(0, x.shape[-1], width)]
    steps, scales, zeros = (np.concatenate(parts, axis=-1) for parts in zip(*groups, strict=True))
    codes = [
        reference_codes(np.copysign(np.maximum(np.abs(steps) + margin, 0), steps), format)
        for margin in (-_TIE_MARGIN, _TIE_MARGIN)
    ]
    ulps = sorted(range(-_SCALE_ULPS, _SCALE_ULPS + 1), key=abs)
    near = np.stack([(scales.view(np.int32) + ulp).view(np.float32) for ulp in ulps])
    near = np.where(np.isnan(scales), scales, near)
    if format != "int4":
        return AnyOf(np.stack(codes)), AnyOf(near[..., 0])
    packed = [even[..., 0::2] | odd[..., 1::2] << 4 for even in codes for odd in codes]
    either_zero = np.stack([zeros, np.where(zeros == 0, -zeros, zeros)])  # min(0, -0) has either sign.
    return AnyOf(np.stack(packed)), AnyOf(near), AnyOf(either_zero)


def reference_decode(cache: QuantizedKV, rows: Any = ...) -> HostArray:
    """The float64 values of `cache[rows]`."""
    codes, scales = cache.codes[rows], cache.scales[rows].astype(np.float64)
    if cache.group_size is None:
        return np.asarray(codes.view(KV_FORMATS[cache.format].dtype).astype(np.float64) * scales[..., None])
    column = np.arange(cache.shape[-1])
    values = np.where(column % 2, codes[..., column // 2] // 16, codes[..., column // 2] % 16)
    group = column // cache.group_size
    return np.ascontiguousarray(values * scales[..., group] + cache.zeros[rows][..., group])


def _decode_reference(
    *arrays: HostArray, format: str, dtype: object = F32, group_size: int | None = None
) -> HostArray:
    return reference_decode(record_of(format, *arrays, group_size=group_size))


def _rows_example(draw: Draw, *, tokens: int = 1, dim: int, dtype: str = "bf16") -> Example:
    return Example({"x": draw.uniform((tokens, dim), dtype, -2, 2)})


def _groups_example(
    draw: Draw, *, tokens: int = 1, dim: int, group_size: int = DEFAULT_KV_GROUP_SIZE, dtype: str = "bf16"
) -> Example:
    return Example(
        _rows_example(draw, tokens=tokens, dim=dim, dtype=dtype).arrays, {"group_size": group_size}
    )


def _int8_codes_example(draw: Draw, *, tokens: int = 1, dim: int, dtype: str = "f32") -> Example:
    cache = draw.quantized_kv((tokens, dim), "int8")
    return Example({"codes": cache.codes, "scales": cache.scales}, {"dtype": dtype})


def _fp8_codes_example(draw: Draw, *, tokens: int = 1, dim: int, dtype: str = "f32") -> Example:
    cache = draw.quantized_kv((tokens, dim), "fp8")
    return Example({"codes": cache.codes, "scales": cache.scales}, {"dtype": dtype})


def _int4_codes_example(
    draw: Draw, *, tokens: int = 1, dim: int, group_size: int = DEFAULT_KV_GROUP_SIZE, dtype: str = "f32"
) -> Example:
    cache = draw.quantized_kv((tokens, dim), "int4", group_size)
    arrays = dict(zip(cache.ARRAYS, cache.arrays(), strict=True))
    return Example(arrays, {"group_size": group_size, "dtype": dtype})


def _cast_example(draw: Draw, *, tokens: int = 1, dim: int, dtype: str = "bf16") -> Example:
    """Magnitudes run from below the smallest step of e4m3fn to above its largest value."""
    x = draw.uniform((tokens, dim), F32) * 2.0 ** (np.arange(dim) % 21 - 10)
    return Example({"x": x.astype(parse_dtype(dtype))})


_PER_ROW_CASES = [*in_every_dtype({"tokens": 8, "dim": 32}), {"tokens": 130, "dim": 128}]
_GROUPED_CASES = [
    *in_every_dtype({"tokens": 8, "dim": 64}),
    {"tokens": 130, "dim": 256, "group_size": 128},
    {"tokens": 3, "dim": 6, "group_size": 128},
]

QUANTIZE_KV_INT8 = Op(
    function=quantize_kv_int8,
    definition=functools.partial(quantize_rows, format="int8"),
    reference=functools.partial(reference_quantize, format="int8"),
    example=_rows_example,
    rows=(0,),
    cases=[{"tokens": 7, "dim": 83}],
    more_cases=_PER_ROW_CASES,
)

QUANTIZE_KV_FP8_PER_TOKEN = Op(
    function=quantize_kv_fp8_per_token,
    definition=functools.partial(quantize_rows, format="fp8"),
    reference=functools.partial(reference_quantize, format="fp8"),
    example=_rows_example,
    rows=(0,),
    cases=[{"tokens": 7, "dim": 83, "dtype": "f32"}],
    more_cases=_PER_ROW_CASES,
)

QUANTIZE_KV_INT4 = Op(
    function=quantize_kv_int4,
    definition=functools.partial(quantize_rows, format="int4"),
    reference=functools.partial(reference_quantize, format="int4", group_size=DEFAULT_KV_GROUP_SIZE),
    example=_groups_example,
    rows=(0,),
    cases=[{"tokens": 7, "dim": 80, "group_size": 32, "dtype": "f16"}],
    more_cases=_GROUPED_CASES,
)

DEQUANTIZE_KV_INT8 = Op(
    function=dequantize_kv_int8,
    definition=functools.partial(_decode_definition, format="int8"),
    reference=functools.partial(_decode_reference, format="int8"),
    example=_int8_codes_example,
    rows=(0, 1),
    cases=[{"tokens": 7, "dim": 83, "dtype": "bf16"}],
    more_cases=_PER_ROW_CASES,
)

DEQUANTIZE_KV_FP8_PER_TOKEN = Op(
    function=dequantize_kv_fp8_per_token,
    definition=functools.partial(_decode_definition, format="fp8"),
    reference=functools.partial(_decode_reference, format="fp8"),
    example=_fp8_codes_example,
    rows=(0, 1),
    cases=[{"tokens": 7, "dim": 83, "dtype": "f16"}],
    more_cases=_PER_ROW_CASES,
)

DEQUANTIZE_KV_INT4 = Op(
    function=dequantize_kv_int4,
    definition=functools.partial(_decode_definition, format="int4"),
    reference=functools.partial(_decode_reference, format="int4", group_size=DEFAULT_KV_GROUP_SIZE),
    example=_int4_codes_example,
    rows=(0, 1, 2),
    cases=[{"tokens": 7, "dim": 80, "group_size": 32}],
    more_cases=_GROUPED_CASES,
)

TO_FP8 = Op(
    function=to_fp8,
    definition=_saturate_to_fp8,
    reference=functools.partial(reference_codes, format="fp8"),
    example=_cast_example,
    rows=(0,),
    cases=[{"tokens": 7, "dim": 331}],
    more_cases=in_every_dtype({"tokens": 64, "dim": 512}),
)
