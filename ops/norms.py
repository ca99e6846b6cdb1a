"""RMS normalization, alone and after a residual sum."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quiree.ops.draw import Draw, in_every_dtype
from quiree.ops.op import Example, Op
from quiree.ops.options import real_option
from quiree.runtime.checks import check_dtype, check_shape
from quiree.runtime.dtypes import FLOATS, HostArray
from quiree.runtime.errors import ArgumentError, about

DEFAULT_EPS = 1e-6


def rms_norm(x: Any, weight: Any, *, eps: float = DEFAULT_EPS) -> jax.Array:
    """`x * weight / sqrt(mean(x**2) + eps)` for each row, in f32 and rounded once to x's dtype.

    x: [..., D].  weight: [D].  Each is bf16, f16 or f32.  Result: like x.
    With `eps=0`, a row of zeros gives NaN.
    """
    with about("rms_norm"):
        eps = check_norm(x, weight, eps)
    result: jax.Array = RMS_NORM(x, weight, eps=eps)
    return result


def fused_add_rms_norm(
    residual: Any, x: Any, weight: Any, *, eps: float = DEFAULT_EPS
) -> tuple[jax.Array, jax.Array]:
    """`(total, rms_norm(total, weight))`, where `total = residual + x` is first rounded to their dtype.

    residual, x: [..., D], both bf16, f16 or f32.  weight: [D], any of the three.  Results: like x.
    """
    with about("fused_add_rms_norm"):
        eps = check_norm(x, weight, eps)
        check_shape("residual", residual, *x.shape, why="like x")
        check_dtype("residual", residual, check_dtype("x", x, *FLOATS))
    total, normed = FUSED_ADD_RMS_NORM(residual, x, weight, eps=eps)
    return total, normed


def check_norm(x: Any, weight: Any, eps: object, name: str = "weight") -> float:
    """Returns `eps` as a float. `name` is the weight's."""
    *_, dim = check_shape("x", x, "...", "D")
    check_dtype("x", x, *FLOATS)
    check_shape(name, weight, dim, why=f"for inputs of shape {x.shape}")
    check_dtype(name, weight, *FLOATS)
    value = real_option("eps", eps)
    if value < 0:
        raise ArgumentError(f"eps is {value}; expected 0 or more")
    return value


def normalize(x: jax.Array, weight: jax.Array, eps: float) -> jax.Array:
    """The norm in f32, not yet rounded."""
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + eps) * weight.astype(jnp.float32)


def round_to(x: jax.Array, dtype: Any) -> jax.Array:
    """A cast that a compiler can't cancel against a later widening."""
    rounded: jax.Array = jax.lax.optimization_barrier(x.astype(dtype))
    return rounded


def _definition(x: jax.Array, weight: jax.Array, *, eps: float) -> jax.Array:
    return normalize(x, weight, eps).astype(x.dtype)


def _fused_definition(
    residual: jax.Array, x: jax.Array, weight: jax.Array, *, eps: float
) -> tuple[jax.Array, jax.Array]:
    total = round_to(residual.astype(jnp.float32) + x.astype(jnp.float32), x.dtype)
    return total, _definition(total, weight, eps=eps)


def reference_norm(x: HostArray, weight: HostArray, *, eps: float = DEFAULT_EPS) -> HostArray:
    values = x.astype(np.float64)
    root = np.sqrt(np.square(values).mean(axis=-1, keepdims=True) + eps)
    return np.asarray(values * weight.astype(np.float64) / root)


def _fused_reference(
    residual: HostArray, x: HostArray, weight: HostArray, *, eps: float = DEFAULT_EPS
) -> tuple[HostArray, HostArray]:
    total = residual.astype(np.float64) + x.astype(np.float64)
    return total, reference_norm(total.astype(x.dtype), weight, eps=eps)


def _example(
    draw: Draw, *, tokens: int = 1, dim: int, eps: float = DEFAULT_EPS, dtype: str = "bf16"
) -> Example:
    arrays = {"x": draw.uniform((tokens, dim), dtype, -2, 2), "weight": draw.uniform((dim,), dtype, 0.5, 1.5)}
    return Example(arrays, {"eps": eps})


def _fused_example(
    draw: Draw, *, tokens: int = 1, dim: int, eps: float = DEFAULT_EPS, dtype: str = "bf16"
) -> Example:
    residual = draw.uniform((tokens, dim), dtype, -2, 2)
    norm = _example(draw, tokens=tokens, dim=dim, eps=eps, dtype=dtype)
    return Example({"residual": residual} | norm.arrays, norm.options)


RMS_NORM = Op(
    function=rms_norm,
    definition=_definition,
    reference=reference_norm,
    example=_example,
    rows=(0,),
    cases=[{"tokens": 1, "dim": 576}, {"tokens": 5, "dim": 203, "eps": 0.1, "dtype": "f32"}],
    more_cases=in_every_dtype(
        {"tokens": 4, "dim": 128, "seed": 42}, {"tokens": 4, "dim": 4096, "eps": 1e-5, "seed": 123}
    ),
)

FUSED_ADD_RMS_NORM = Op(
    function=fused_add_rms_norm,
    definition=_fused_definition,
    reference=_fused_reference,
    example=_fused_example,
    rows=(0, 1),
    cases=[{"tokens": 3, "dim": 331, "eps": 0.1}],
    more_cases=in_every_dtype({"tokens": 4, "dim": 256, "seed": 31}),
)
