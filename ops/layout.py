"""Ops that only move values, bit for bit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quiree.ops.draw import Draw, in_every_dtype
from quiree.ops.op import Example, Op
from quiree.runtime.checks import check_dtype, check_positive, check_shape
from quiree.runtime.dtypes import FLOATS, HostArray
from quiree.runtime.errors import about


def split_qkv(x: Any, *, q_dim: int, kv_dim: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Splits the columns of a fused projection into `(q, k, v)`.

    x: [..., q_dim + 2 * kv_dim] in bf16, f16 or f32.  Results: [..., q_dim], then [..., kv_dim] twice.
    """
    with about("split_qkv"):
        q_dim, kv_dim = check_positive("q_dim", q_dim), check_positive("kv_dim", kv_dim)
        check_shape("x", x, "...", q_dim + 2 * kv_dim, why=f"for q_dim={q_dim}, kv_dim={kv_dim}")
        check_dtype("x", x, *FLOATS)
    q, k, v = SPLIT_QKV(x, q_dim=q_dim, kv_dim=kv_dim)
    return q, k, v


def transpose_head_to_token(x: Any) -> jax.Array:
    """`result[t, h] = x[h, t]`.

    x: [H, T, D] in bf16, f16 or f32.  Result: [T, H, D].
    """
    with about("transpose_head_to_token"):
        check_shape("x", x, "H", "T", "D")
        check_dtype("x", x, *FLOATS)
    result: jax.Array = TRANSPOSE_HEAD_TO_TOKEN(x)
    return result


def _split_definition(x: jax.Array, *, q_dim: int, kv_dim: int) -> tuple[jax.Array, ...]:
    return tuple(jnp.split(x, [q_dim, q_dim + kv_dim], axis=-1))


def _transpose_definition(x: jax.Array) -> jax.Array:
    return x.swapaxes(0, 1)


def _split_reference(x: HostArray, *, q_dim: int, kv_dim: int) -> tuple[HostArray, ...]:
    return x[..., :q_dim].copy(), x[..., q_dim:-kv_dim].copy(), x[..., -kv_dim:].copy()


def _transpose_reference(x: HostArray) -> HostArray:
    return np.stack(list(x), axis=1)


def _split_example(draw: Draw, *, tokens: int = 1, q_dim: int, kv_dim: int, dtype: str = "bf16") -> Example:
    x = draw.uniform((tokens, q_dim + 2 * kv_dim), dtype, -2, 2)
    return Example({"x": x}, {"q_dim": q_dim, "kv_dim": kv_dim})


def _transpose_example(
    draw: Draw, *, tokens: int = 1, heads: int, head_dim: int, dtype: str = "bf16"
) -> Example:
    return Example({"x": draw.uniform((heads, tokens, head_dim), dtype, -2, 2)})


SPLIT_QKV = Op(
    function=split_qkv,
    definition=_split_definition,
    reference=_split_reference,
    example=_split_example,
    rows=(0,),
    cases=[{"tokens": 3, "q_dim": 75, "kv_dim": 25}],
    more_cases=in_every_dtype({"tokens": 4, "q_dim": 64, "kv_dim": 32, "seed": 13}),
)

TRANSPOSE_HEAD_TO_TOKEN = Op(
    function=transpose_head_to_token,
    definition=_transpose_definition,
    reference=_transpose_reference,
    example=_transpose_example,
    cases=[{"tokens": 5, "heads": 3, "head_dim": 41}],
    more_cases=in_every_dtype({"tokens": 4, "heads": 4, "head_dim": 16, "seed": 11}),
)
