"""Casts that IREE rounds wrongly, lets overflow, or can't compile."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quiree.compiler.repairs import kernels
from quiree.compiler.repairs.kernels import Array
from quiree.compiler.repairs.rewriting import (
    Repair,
    named,
    scalar_constant,
    substitute,
    suit_kernels,
)
from quiree.compiler.stablehlo import Editor, spec_of
from quiree.runtime.dtypes import BF16, F16, F32, FP8, I32, DType, is_float
from quiree.targets.builder import Backend


def _cast_in_kernel(backend: Backend, dtype: DType, values: jax.Array) -> jax.Array:
    """IREE rounds to fp8 wrongly and has no fp8 on CUDA. Vulkan lets a device truncate to f16."""

    def body(source: Array, result: Array) -> None:
        for item in kernels.each(values.size):
            result[item] = source[item]

    source = values if is_float(values.dtype) else values.astype(F32)
    result = jax.ShapeDtypeStruct(values.shape, dtype if is_float(dtype) else F32)
    (cast,) = kernels.launch("cast", backend, values.size, body, [source], [result])
    return _saturate(dtype, cast) if dtype.kind in "iu" else cast.astype(dtype)


def _constant(dtype: DType, bits: bytes, unused: jax.Array) -> Any:
    return np.frombuffer(bits, dtype).reshape(())


def _saturate(dtype: DType, values: jax.Array) -> jax.Array:
    """JAX gives the nearest integer that the type has, and 0 for NaN. IREE gives anything."""
    limits, wide = np.iinfo(dtype), values.astype(F32)
    past_the_end = np.float32(limits.max + 1)
    inside = jnp.clip(jnp.where(jnp.isnan(wide), 0, wide), float(limits.min), np.nextafter(past_the_end, 0))
    return jnp.where(wide >= past_the_end, dtype.type(limits.max), inside.astype(dtype))


def _extend_with_zeros(dtype: DType, values: jax.Array) -> jax.Array:
    """IREE would fold a plain cast into a matmul, which reads every integer as signed."""
    return _from_integer(dtype, values.astype(I32) & np.iinfo(values.dtype).max)


def _from_integer(dtype: DType, values: jax.Array) -> jax.Array:
    """Under SPIR-V, only a float can become a bf16. The `maximum` keeps the two casts apart."""
    return (jnp.maximum(values.astype(F32), -(2.0**32)) if dtype == BF16 else values).astype(dtype)


def _repair_cast(editor: Editor, convert: Any, backend: Backend) -> None:
    if not suit_kernels([convert.operands[0], convert.result]):
        return
    source, target = spec_of(convert.operands[0]).dtype, spec_of(convert.result).dtype
    if source == target:
        return
    if is_float(target) and (number := scalar_constant(convert.operands[0])) is not None:
        with np.errstate(over="ignore"):
            substitute(editor, convert, _constant, target, number.astype(target).tobytes())
    elif FP8 in (source, target) or (backend == "spirv" and target == F16):
        substitute(editor, convert, _cast_in_kernel, backend, target)
    elif is_float(source):
        if target.kind in "iu":
            substitute(editor, convert, _saturate, target)
    elif source.kind == "u" and source.itemsize < target.itemsize:
        substitute(editor, convert, _extend_with_zeros, target)
    elif backend == "spirv" and target == BF16:
        substitute(editor, convert, _from_integer, target)


REPAIRS: list[Repair] = [(named("convert"), _repair_cast)]
