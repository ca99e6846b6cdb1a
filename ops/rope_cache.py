"""Rotating a step's queries and keys and writing its keys and values to a paged cache, as one op."""

from typing import Any

import jax

from quiree.ops.draw import Draw, in_every_dtype
from quiree.ops.kv_cache import DEFAULT_PAGE_SIZE, KV_CACHE_UPDATE, check_update, kv_cache_update
from quiree.ops.norms import DEFAULT_EPS
from quiree.ops.op import Example, Guard, Op
from quiree.ops.rope import ROPE_QKV, check_rope_qkv, rope_qkv
from quiree.runtime.checks import check_dtype, check_positive, check_shape
from quiree.runtime.dtypes import HostArray, parse_dtype
from quiree.runtime.errors import ArgumentError, about
from quiree.runtime.manifest import Work
from quiree.runtime.quantized import QuantizedKV


def rope_cache_update(
    q: Any,
    k: Any,
    v: Any,
    cos: Any,
    sin: Any,
    positions: Any,
    slices: Any,
    kv_cache: Any,
    num_slices: Any,
    q_norm: Any = None,
    k_norm: Any = None,
    *,
    eps: float = DEFAULT_EPS,
    page_size: int = DEFAULT_PAGE_SIZE,
) -> tuple[jax.Array, jax.Array]:
    """`rope_qkv`, then `kv_cache_update` with its keys and values. Returns the cache, and the rotated q.

    Arguments are those of the two ops, but the cache is an array. Donate it to update it in place.
    """
    operands = q, k, v, cos, sin, positions, slices, kv_cache, num_slices, q_norm, k_norm
    with about("rope_cache_update"):
        if isinstance(kv_cache, QuantizedKV):
            raise ArgumentError("kv_cache is a QuantizedKV; call rope_qkv, then kv_cache_update")
        rotating, writing = split_operands(operands)
        eps, page_size = check_rope_qkv(*rotating, eps=eps), check_positive("page_size", page_size)
        new_kv = _new_kv(k)
        check_shape("kv_cache", kv_cache, "rows", *new_kv.shape[1:], why=f"for k and v of shape {k.shape}")
        check_dtype("kv_cache", kv_cache, new_kv.dtype)
        check_update(new_kv, *writing, page_size=page_size)
    cache, rotated = ROPE_CACHE_UPDATE(*operands, eps=eps, page_size=page_size)
    return cache, rotated


def split_operands(operands: tuple[Any, ...]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The operands of `rope_qkv`, and those of `kv_cache_update` after its first."""
    return operands[:6] + operands[9:], operands[6:9]


def _new_kv(k: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((k.shape[0], 2 * k.shape[1], k.shape[2]), parse_dtype(k.dtype))


def _definition(*operands: Any, eps: float, page_size: int) -> tuple[jax.Array, jax.Array]:
    rotating, writing = split_operands(operands)
    rotated, new_kv = rope_qkv(*rotating, eps=eps)
    return kv_cache_update(new_kv, *writing, page_size=page_size), rotated


def _guards(*operands: Any, eps: float, page_size: int) -> list[Guard]:
    rotating, writing = split_operands(operands)
    update_guards = KV_CACHE_UPDATE.guards(_new_kv(operands[1]), *writing, page_size=page_size)
    return [*ROPE_QKV.guards(*rotating), *update_guards]


def _reference(*operands: Any, eps: float = DEFAULT_EPS, **options: Any) -> tuple[HostArray, HostArray]:
    rotating, (slices, kv_cache, num_slices) = split_operands(operands)
    rotated, new_kv = ROPE_QKV.reference(*rotating, eps=eps)
    return KV_CACHE_UPDATE.reference(new_kv, slices, kv_cache.astype(new_kv.dtype), num_slices), rotated


def _work(*operands: Any, **options: Any) -> Work:
    rotating, (slices, _, num_slices) = split_operands(operands)
    written = 2 * operands[1].nbytes + slices[:, : num_slices[0]].nbytes
    return Work(ROPE_QKV.work(*rotating).bytes + written)


def _example(
    draw: Draw,
    *,
    tokens: int = 1,
    heads: int,
    kv_heads: int,
    head_dim: int,
    sequences: int = 1,
    pages: int | None = None,
    page_size: int = DEFAULT_PAGE_SIZE,
    norm: bool = False,
    dtype: str = "bf16",
) -> Example:
    sizes = {"tokens": tokens, "head_dim": head_dim, "dtype": dtype}
    rope = ROPE_QKV.example(draw, heads=heads, kv_heads=kv_heads, norm=norm, **sizes).arrays
    update = KV_CACHE_UPDATE.example(
        draw, heads=2 * kv_heads, sequences=sequences, pages=pages, page_size=page_size, **sizes
    ).arrays
    norms = {name: rope.pop(name) for name in ("q_norm", "k_norm") if norm}
    del update["new_kv"]
    return Example(rope | update | norms, {"page_size": page_size})


ROPE_CACHE_UPDATE = Op(
    function=rope_cache_update,
    work=_work,
    definition=_definition,
    reference=_reference,
    example=_example,
    guards=_guards,
    first_operand_has_rows=True,
    updates=(7,),
    cases=[
        {"tokens": 7, "sequences": 2, "heads": 4, "kv_heads": 2, "head_dim": 32, "page_size": 3, "norm": True}
    ],
    more_cases=in_every_dtype(
        {"heads": 9, "kv_heads": 3, "head_dim": 42},
        {"tokens": 300, "sequences": 70, "heads": 2, "kv_heads": 1, "head_dim": 64, "page_size": 4},
    ),
)
