"""Rotary position embedding, with the per-head norm that may come before it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quiree.ops.draw import Draw, in_every_dtype
from quiree.ops.norms import DEFAULT_EPS, check_norm, normalize, reference_norm
from quiree.ops.op import Example, Guard, Op
from quiree.ops.options import scalar_operand
from quiree.runtime.checks import check_choice, check_dtype, check_shape
from quiree.runtime.dtypes import FLOATS, HostArray
from quiree.runtime.errors import ArgumentError, about
from quiree.runtime.guards import span_within

MODES = TRANSPOSE, NORM_AND_HALVES, HALVES, NEIGHBOURS = range(4)


def qk_norm_rope(
    x: Any, weight: Any, cos: Any, sin: Any, pos_offset: Any = 0, *, mode: int, eps: float = DEFAULT_EPS
) -> jax.Array:
    """Normalizes and rotates each head in f32, rounds once to x's dtype, and puts heads first.

    x: [T, H, D].  weight: [D].  cos, sin: [P, D / 2].  Each is bf16, f16 or f32.  Result: [H, T, D].
    A pair (a, b) of token t becomes (a * cos - b * sin, b * cos + a * sin), by row `pos_offset + t`.
    mode: 0 only transposes. 1 applies `rms_norm`, then rotates the pairs (i, i + D / 2).
    2 rotates those pairs with no norm. 3 rotates the pairs (2i, 2i + 1) with no norm.
    An array that the mode does not read may be None.
    pos_offset: an int32 scalar, read at run time, with `0 <= pos_offset <= P - T`.
    If it is computed on the device, each token's row is clamped to [0, P).
    """
    with about("qk_norm_rope"):
        check_choice("mode", mode, MODES)
        tokens, _, dim = check_shape("x", x, "T", "H", "D")
        check_dtype("x", x, *FLOATS)
        pos_offset = scalar_operand("pos_offset", pos_offset)
        weight, eps = (weight, check_norm(x, weight, eps)) if mode == NORM_AND_HALVES else (None, 0.0)
        if mode == TRANSPOSE:
            cos = sin = None
        else:
            _check_tables(cos, sin, tokens, dim)
    result: jax.Array = QK_NORM_ROPE(x, weight, cos, sin, pos_offset, mode=int(mode), eps=eps)
    return result


def _check_tables(cos: Any, sin: Any, tokens: int, dim: int) -> None:
    if dim % 2:
        raise ArgumentError(f"x has D={dim}; expected an even head size, since pairs are rotated")
    positions, _ = check_shape("cos", cos, "P", dim // 2, why=f"for D={dim}")
    check_shape("sin", sin, *cos.shape, why="like cos")
    check_dtype("sin", sin, check_dtype("cos", cos, *FLOATS))
    if positions < tokens:
        raise ArgumentError(f"cos has {positions} rows; expected at least one for each of {tokens} tokens")


def _definition(
    x: jax.Array,
    weight: jax.Array,
    cos: jax.Array,
    sin: jax.Array,
    pos_offset: jax.Array,
    *,
    mode: int,
    eps: float,
) -> jax.Array:
    heads = x.swapaxes(0, 1)
    if mode == TRANSPOSE:
        return heads
    values = normalize(heads, weight, eps) if mode == NORM_AND_HALVES else heads.astype(jnp.float32)
    last = len(cos) - 1  # The offset is capped first, so that the sum can't overflow.
    rows = jnp.clip(jnp.minimum(pos_offset, last) + jnp.arange(len(x), dtype=jnp.int32), 0, last)
    cos, sin = cos[rows].astype(jnp.float32), sin[rows].astype(jnp.float32)
    pair_shape, axis = ((-1, 2), -1) if mode == NEIGHBOURS else ((2, -1), -2)
    a, b = jnp.unstack(values.reshape(*heads.shape[:2], *pair_shape), axis=axis)
    return jnp.stack([a * cos - b * sin, b * cos + a * sin], axis).reshape(heads.shape).astype(x.dtype)


def _guards(x: Any, weight: Any, cos: Any, sin: Any, pos_offset: Any, **options: Any) -> list[Guard]:
    if cos is None:
        return []
    return [
        Guard(
            span_within,
            (pos_offset,),
            {"name": "pos_offset", "length": x.shape[0], "count": cos.shape[0], "of": "cos and sin"},
        )
    ]


def _reference(
    x: HostArray,
    weight: HostArray,
    cos: HostArray,
    sin: HostArray,
    pos_offset: Any = 0,
    *,
    mode: int,
    eps: float = DEFAULT_EPS,
) -> HostArray:
    if mode == TRANSPOSE:
        return x.transpose(1, 0, 2).copy()
    values = reference_norm(x, weight, eps=eps) if mode == NORM_AND_HALVES else x.astype(np.float64)
    half, rows = x.shape[-1] // 2, slice(int(pos_offset), int(pos_offset) + len(x))
    real, imaginary = (np.s_[0::2], np.s_[1::2]) if mode == NEIGHBOURS else (np.s_[:half], np.s_[half:])
    turns = cos[rows].astype(np.float64) + 1j * sin[rows].astype(np.float64)
    turned = (values[..., real] + 1j * values[..., imaginary]) * turns[:, None]
    values[..., real], values[..., imaginary] = turned.real, turned.imag
    return values.transpose(1, 0, 2).copy()


def _example(
    draw: Draw,
    *,
    tokens: int = 1,
    heads: int,
    head_dim: int,
    mode: int = NORM_AND_HALVES,
    pos_offset: int = 0,
    positions: int | None = None,
    theta: float = 10000.0,
    eps: float = 1e-5,
    dtype: str = "bf16",
) -> Example:
    """The tables have `positions` rows; by default, just enough."""
    x = draw.uniform((tokens, heads, head_dim), dtype, -2, 2)
    weight = draw.uniform((head_dim,), dtype, 0.5, 1.5) if mode == NORM_AND_HALVES else None
    frequencies = theta ** (-np.arange(0, head_dim, 2) / head_dim)
    angles = np.outer(np.arange(pos_offset + tokens if positions is None else positions), frequencies)
    cos, sin = (None if mode == TRANSPOSE else wave(angles).astype(np.float32) for wave in (np.cos, np.sin))
    arrays = {"x": x, "weight": weight, "cos": cos, "sin": sin, "pos_offset": np.int32(pos_offset)}
    return Example(arrays, {"mode": mode, "eps": eps})


QK_NORM_ROPE = Op(
    function=qk_norm_rope,
    definition=_definition,
    reference=_reference,
    example=_example,
    guards=_guards,
    cases=[
        {"tokens": 3, "heads": 5, "head_dim": 64, "mode": 1, "pos_offset": 9, "eps": 0.1},
        {"tokens": 5, "heads": 3, "head_dim": 42, "mode": 3, "positions": 8, "dtype": "f32"},
    ],
    more_cases=[
        *in_every_dtype(
            {"tokens": 4, "heads": 8, "head_dim": 64, "mode": 0, "seed": 51},
            {"tokens": 4, "heads": 8, "head_dim": 64, "mode": 1, "seed": 53},
            {"tokens": 2, "heads": 32, "head_dim": 128, "mode": 1, "pos_offset": 64, "seed": 71},
        ),
        {"tokens": 1, "heads": 9, "head_dim": 64, "mode": 2, "pos_offset": 100},
        {"tokens": 7, "heads": 2, "head_dim": 42, "mode": 2, "pos_offset": 3, "dtype": "f16"},
    ],
)
