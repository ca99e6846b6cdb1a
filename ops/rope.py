"""Rotary position embedding, with the per-head norm that may come before it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quiree.ops.attention import check_heads
from quiree.ops.draw import Draw, in_every_dtype
from quiree.ops.norms import DEFAULT_EPS, check_norm, normalize, reference_norm
from quiree.ops.op import Example, Guard, Op
from quiree.ops.options import check_indices, scalar_operand
from quiree.ops.work import bytes_of, part_of
from quiree.runtime.checks import check_choice, check_dtype, check_shape
from quiree.runtime.dtypes import FLOATS, HostArray
from quiree.runtime.errors import ArgumentError, about
from quiree.runtime.guards import indices_below, span_within
from quiree.runtime.manifest import Work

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
            _check_tables("x", cos, sin, tokens, dim)
    result: jax.Array = QK_NORM_ROPE(x, weight, cos, sin, pos_offset, mode=int(mode), eps=eps)
    return result


def rope_qkv(
    q: Any,
    k: Any,
    v: Any,
    cos: Any,
    sin: Any,
    positions: Any,
    q_norm: Any = None,
    k_norm: Any = None,
    *,
    eps: float = DEFAULT_EPS,
) -> tuple[jax.Array, jax.Array]:
    """Rotates the pairs (i, i + D / 2) of q and k, and interleaves k with v as a paged cache holds them.

    q: [T, H, D].  k, v: [T, Hkv, D], in q's dtype.  cos, sin: [P, D / 2].
    Results: like q, and [T, 2 * Hkv, D].
    q_norm, k_norm: [D], or both None. With them, each head first goes through `rms_norm`.
    positions: int32 [T] in [0, P). One computed on the device is clamped to that.
    """
    with about("rope_qkv"):
        eps = check_rope_qkv(q, k, v, cos, sin, positions, q_norm, k_norm, eps=eps)
    rotated, new_kv = ROPE_QKV(q, k, v, cos, sin, positions, q_norm, k_norm, eps=eps)
    return rotated, new_kv


def check_rope_qkv(
    q: Any, k: Any, v: Any, cos: Any, sin: Any, positions: Any, q_norm: Any, k_norm: Any, *, eps: float
) -> float:
    """Returns the eps that counts."""
    tokens, heads, dim = check_shape("q", q, "T", "H", "D")
    _, kv_heads, _ = check_shape("k", k, tokens, "Hkv", dim, why=f"for q of shape {q.shape}")
    check_shape("v", v, *k.shape, why="like k")
    check_dtype("v", v, check_dtype("k", k, check_dtype("q", q, *FLOATS)))
    check_heads(heads, kv_heads)
    _check_tables("q", cos, sin, 1, dim)
    check_indices("positions", positions, tokens)
    if (q_norm is None) != (k_norm is None):
        raise ArgumentError("only one of q_norm and k_norm was given; give both or neither")
    if q_norm is None:
        return 0.0
    check_norm(q, q_norm, eps, "q_norm")
    return check_norm(k, k_norm, eps, "k_norm")


def _check_tables(rotated: str, cos: Any, sin: Any, tokens: int, dim: int) -> None:
    if dim % 2:
        raise ArgumentError(f"{rotated} has D={dim}; expected an even head size, since pairs are rotated")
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
    last = len(cos) - 1  # The offset is capped first, so that the sum can't overflow.
    rows = jnp.clip(jnp.minimum(pos_offset, last) + jnp.arange(len(x), dtype=jnp.int32), 0, last)
    return _rotate(heads, weight, cos[rows], sin[rows], eps, neighbours=mode == NEIGHBOURS)


def _rotate(
    x: jax.Array,
    weight: jax.Array | None,
    cos: jax.Array,
    sin: jax.Array,
    eps: float,
    neighbours: bool = False,
) -> jax.Array:
    values = x.astype(jnp.float32) if weight is None else normalize(x, weight, eps)
    cos, sin = cos.astype(jnp.float32), sin.astype(jnp.float32)
    pair_shape, axis = ((-1, 2), -1) if neighbours else ((2, -1), -2)
    a, b = jnp.unstack(values.reshape(*x.shape[:2], *pair_shape), axis=axis)
    return jnp.stack([a * cos - b * sin, b * cos + a * sin], axis).reshape(x.shape).astype(x.dtype)


def _qkv_definition(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    cos: jax.Array,
    sin: jax.Array,
    positions: jax.Array,
    q_norm: Any,
    k_norm: Any,
    *,
    eps: float,
) -> tuple[jax.Array, jax.Array]:
    rows = jnp.clip(positions, 0, len(cos) - 1)
    q, k = (
        _rotate(x, norm, cos[rows][:, None], sin[rows][:, None], eps)
        for x, norm in ((q, q_norm), (k, k_norm))
    )
    return q, jnp.stack([k, v], 2).reshape(len(k), -1, k.shape[-1])


def _qkv_guards(
    q: Any, k: Any, v: Any, cos: Any, sin: Any, positions: Any, *norms: Any, **options: Any
) -> list[Guard]:
    return [
        Guard(indices_below, (positions,), {"name": "positions", "count": cos.shape[0], "of": "rows in cos"})
    ]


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


def _qkv_reference(
    q: HostArray,
    k: HostArray,
    v: HostArray,
    cos: HostArray,
    sin: HostArray,
    positions: HostArray,
    q_norm: Any = None,
    k_norm: Any = None,
    *,
    eps: float = DEFAULT_EPS,
) -> tuple[HostArray, HostArray]:
    mode, new_kv = HALVES if q_norm is None else NORM_AND_HALVES, np.repeat(v.astype(np.float64), 2, axis=1)
    rotated, new_kv[:, ::2] = (
        _reference(x, norm, cos[positions], sin[positions], mode=mode, eps=eps).transpose(1, 0, 2)
        for x, norm in ((q, q_norm), (k, k_norm))
    )
    return rotated, new_kv


def _tables(positions: int, head_dim: int, theta: float) -> list[HostArray]:
    angles = np.outer(np.arange(positions), theta ** (-np.arange(0, head_dim, 2) / head_dim))
    return [wave(angles).astype(np.float32) for wave in (np.cos, np.sin)]


def _rope_work(x: Any, weight: Any, cos: Any, sin: Any, *pos_offset: Any, **options: Any) -> Work:
    return Work(bytes_of(x, weight) + part_of((cos, sin), x.shape[0]))


def _qkv_work(
    q: Any, k: Any, v: Any, cos: Any, sin: Any, positions: Any, *norms: Any, **options: Any
) -> Work:
    return Work(bytes_of(q, k, v, positions, norms) + part_of((cos, sin), len(np.unique(positions))))


def _qkv_example(
    draw: Draw,
    *,
    tokens: int = 1,
    heads: int,
    kv_heads: int,
    head_dim: int,
    positions: int = 64,
    norm: bool = False,
    dtype: str = "bf16",
) -> Example:
    counts = {"q": heads, "k": kv_heads, "v": kv_heads}
    arrays = {name: draw.uniform((tokens, count, head_dim), dtype, -2, 2) for name, count in counts.items()}
    arrays |= dict(zip(("cos", "sin"), _tables(positions, head_dim, 10000.0), strict=True))
    arrays["positions"] = draw.uniform([tokens], "int32", 0, positions)
    return Example(
        arrays | {name: draw.uniform([head_dim], dtype, 0.5, 1.5) for name in ("q_norm", "k_norm") if norm}
    )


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
    rows = pos_offset + tokens if positions is None else positions
    cos, sin = (None, None) if mode == TRANSPOSE else _tables(rows, head_dim, theta)
    arrays = {"x": x, "weight": weight, "cos": cos, "sin": sin, "pos_offset": np.int32(pos_offset)}
    return Example(arrays, {"mode": mode, "eps": eps})


QK_NORM_ROPE = Op(
    function=qk_norm_rope,
    work=_rope_work,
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

ROPE_QKV = Op(
    function=rope_qkv,
    work=_qkv_work,
    definition=_qkv_definition,
    reference=_qkv_reference,
    example=_qkv_example,
    guards=_qkv_guards,
    rows=(0, 1, 2, 5),
    cases=[{"tokens": 3, "heads": 6, "kv_heads": 2, "head_dim": 32, "norm": True}],
    more_cases=in_every_dtype(
        {"tokens": 20, "heads": 9, "kv_heads": 3, "head_dim": 64},
        {"heads": 1, "kv_heads": 1, "head_dim": 42, "norm": True},
    ),
)
