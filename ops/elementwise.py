"""The residual sum and the SiLU gate."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quiree.ops.activations import reference_silu
from quiree.ops.draw import Draw, in_every_dtype
from quiree.ops.op import Example, Op
from quiree.runtime.checks import check_dtype, check_shape
from quiree.runtime.dtypes import FLOATS, HostArray
from quiree.runtime.errors import ArgumentError, about


def residual_add(residual: Any, x: Any) -> jax.Array:
    """`residual + x`, in f32 and rounded once.

    residual, x: [..., D], of one shape and one dtype: bf16, f16 or f32.  Nothing is broadcast.
    """
    with about("residual_add"):
        check_shape("x", x, *check_shape("residual", residual, "...", "D"), why="like residual")
        check_dtype("x", x, check_dtype("residual", residual, *FLOATS))
    result: jax.Array = RESIDUAL_ADD(residual, x)
    return result


def silu_mul(gate_up: Any) -> jax.Array:
    """`up * gate / (1 + exp(-gate))`, in f32 and rounded once.

    gate_up: [..., 2 * I] in bf16, f16 or f32; a row is I gates, then I ups.  Result: [..., I].
    """
    with about("silu_mul"):
        *_, width = check_shape("gate_up", gate_up, "...", "2 * I")
        if width % 2:
            raise ArgumentError(f"gate_up has {width} columns; expected an even number: gates, then ups")
        check_dtype("gate_up", gate_up, *FLOATS)
    result: jax.Array = SILU_MUL(gate_up)
    return result


def _add_definition(residual: jax.Array, x: jax.Array) -> jax.Array:
    return (residual.astype(jnp.float32) + x.astype(jnp.float32)).astype(x.dtype)


def _silu_definition(gate_up: jax.Array) -> jax.Array:
    gate, up = jnp.split(gate_up.astype(jnp.float32), 2, axis=-1)
    return (up * jax.nn.silu(gate)).astype(gate_up.dtype)


def _add_reference(residual: HostArray, x: HostArray) -> HostArray:
    return residual.astype(np.float64) + x.astype(np.float64)


def _silu_reference(gate_up: HostArray) -> HostArray:
    values, dim = gate_up.astype(np.float64), gate_up.shape[-1] // 2
    return np.asarray(reference_silu(values[..., :dim]) * values[..., dim:])


def _add_example(draw: Draw, *, tokens: int = 1, dim: int, dtype: str = "bf16") -> Example:
    return Example({name: draw.uniform((tokens, dim), dtype, -2, 2) for name in ("residual", "x")})


def _silu_example(draw: Draw, *, tokens: int = 1, dim: int, dtype: str = "bf16") -> Example:
    return Example({"gate_up": draw.uniform((tokens, 2 * dim), dtype, -3, 3)})


RESIDUAL_ADD = Op(
    function=residual_add,
    definition=_add_definition,
    reference=_add_reference,
    example=_add_example,
    rows=(0, 1),
    cases=[{"tokens": 3, "dim": 331}],
    more_cases=in_every_dtype({"tokens": 1, "dim": 1024, "seed": 7}),
)

SILU_MUL = Op(
    function=silu_mul,
    definition=_silu_definition,
    reference=_silu_reference,
    example=_silu_example,
    rows=(0,),
    cases=[{"tokens": 3, "dim": 331, "dtype": "f16"}],
    more_cases=in_every_dtype({"tokens": 4, "dim": 256, "seed": 99}, {"tokens": 2, "dim": 14336, "seed": 7}),
)
