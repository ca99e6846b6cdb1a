"""Attention over a contiguous cache."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quiree.ops.attention import attend, check_heads, keys_before, reference_sequence, window_option, with_nan
from quiree.ops.draw import Draw, in_every_dtype
from quiree.ops.op import Example, Guard, Op
from quiree.ops.options import real_option, scalar_operand
from quiree.ops.sharding import Axis, check_spec, on_shards
from quiree.ops.work import bytes_of, keys_seen
from quiree.runtime.checks import check_dtype, check_shape
from quiree.runtime.dtypes import FLOATS, SHORT_NAMES, HostArray
from quiree.runtime.errors import ArgumentError, about
from quiree.runtime.guards import count_within, not_negative
from quiree.runtime.manifest import Work


def flash_attention(
    q: Any,
    k: Any,
    v: Any,
    pos_offset: Any = 0,
    kv_len: Any = None,
    *,
    causal: bool = True,
    scale: float | None = None,
    sliding_window: int | None = None,
    mesh: Any = None,
    kv_pspec: Any = None,
) -> jax.Array:
    """`softmax(scale * q @ k.T) @ v` over the keys that each query sees, in f32 and rounded once.

    q: [B, H, Lq, D].  k, v: [B, Hkv, C, D], of one dtype.  Each is bf16, f16 or f32.  Result: like q.
    Query head h reads KV head `h // (H / Hkv)`.  scale: `1 / sqrt(D)` by default.
    pos_offset: the position of query 0.  kv_len: how many positions are in use, C by default; the rest
    may hold anything, even NaN. Both are int32 scalars, read at run time.
    Causal query i sees the keys before `end = min(pos_offset + i + 1, kv_len)`, and with a
    `sliding_window` above 0 only the last so many of them. With `causal=False` it sees all `kv_len`.
    A query that sees no key gives zeros. Computed on the device, both scalars are clamped to [0, C].
    mesh, kv_pspec: shard q, k, v and the result by heads, as `P(None, "x")` does, or by batch.
    """
    with about("flash_attention"):
        batch, heads, _, dim = check_shape("q", q, "B", "H", "Lq", "D")
        _, kv_heads, capacity, _ = check_shape(
            "k", k, batch, "Hkv", "C", dim, why=f"for q of shape {q.shape}"
        )
        check_shape("v", v, *k.shape, why="like k")
        check_heads(heads, kv_heads)
        check_dtype("q", q, *FLOATS)
        check_dtype("v", v, check_dtype("k", k, *FLOATS))
        pos_offset = scalar_operand("pos_offset", pos_offset)
        kv_len = scalar_operand("kv_len", capacity if kv_len is None else kv_len)
        if not isinstance(causal, bool):
            raise ArgumentError(f"causal is {causal!r}; expected True or False")
        scale = dim**-0.5 if scale is None else real_option("scale", scale)
        is_off = isinstance(sliding_window, int | np.integer) and sliding_window == 0
        window = None if is_off else window_option(sliding_window, capacity)
        axes = Axis("sequences", batch), Axis("KV heads", kv_heads), Axis("token axis")
        spec = check_spec(mesh, "kv_pspec", kv_pspec, *axes, Axis("values of a head"))
    on_one = functools.partial(
        FLASH_ATTENTION, causal=causal, scale=scale, sliding_window=window if causal else None
    )
    result: jax.Array = on_shards(on_one, mesh, (q, k, v, pos_offset, kv_len), [spec] * 3 + [None] * 2, spec)
    return result


def _definition(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    pos_offset: jax.Array,
    kv_len: jax.Array,
    *,
    causal: bool,
    scale: float,
    sliding_window: int | None,
) -> jax.Array:
    queries, capacity = q.shape[2], k.shape[2]
    end = jnp.full(queries, jnp.clip(kv_len, 0, capacity))
    if causal:
        end = jnp.minimum(end, jnp.clip(pos_offset, 0, capacity) + jnp.arange(queries, dtype=jnp.int32) + 1)
    return attend(q, k, v, keys_before(end, capacity, sliding_window)[None], scale).astype(q.dtype)


def _guards(q: Any, k: Any, v: Any, pos_offset: Any, kv_len: Any, **options: Any) -> list[Guard]:
    return [
        Guard(not_negative, (pos_offset,), {"name": "pos_offset"}),
        Guard(count_within, (kv_len,), {"name": "kv_len", "count": k.shape[2], "of": "positions in k and v"}),
    ]


def _reference(
    q: HostArray,
    k: HostArray,
    v: HostArray,
    pos_offset: Any = 0,
    kv_len: Any = None,
    *,
    causal: bool = True,
    scale: float | None = None,
    sliding_window: int | None = None,
) -> HostArray:
    length = k.shape[2] if kv_len is None else int(kv_len)
    if length == 0:
        return np.zeros(q.shape)
    ends = np.array([min(int(pos_offset) + i + 1, length) if causal else length for i in range(q.shape[2])])
    window = sliding_window if causal else None
    return np.stack([reference_sequence(q[b], k[b], v[b], ends, scale, window) for b in range(len(q))])


def _work(
    q: Any,
    k: Any,
    v: Any,
    pos_offset: Any,
    kv_len: Any,
    *,
    causal: bool,
    sliding_window: int | None,
    **options: Any,
) -> Work:
    ends = np.minimum(np.arange(q.shape[2]) + (int(pos_offset) + 1 if causal else int(kv_len)), int(kv_len))
    pairs, keys = keys_seen(ends, sliding_window if causal else None)
    flops = 4 * pairs * (q.size // q.shape[2])
    return Work(bytes_of(q) + bytes_of(k, v) // k.shape[2] * keys, flops, SHORT_NAMES[q.dtype])


def _example(
    draw: Draw,
    *,
    tokens: int = 1,
    heads: int,
    kv_heads: int | None = None,
    head_dim: int,
    kv_len: int | None = None,
    capacity: int | None = None,
    pos_offset: int | None = None,
    batch: int = 1,
    causal: bool = True,
    scale: float | None = None,
    sliding_window: int | None = None,
    dtype: str = "bf16",
    nan_padding: bool = False,
) -> Example:
    """By default the cache is full, and the queries are its last tokens."""
    if kv_len is None:
        kv_len = tokens if capacity is None else capacity
    shape = (
        batch,
        heads if kv_heads is None else kv_heads,
        kv_len if capacity is None else capacity,
        head_dim,
    )
    q = draw.uniform((batch, heads, tokens, head_dim), dtype)
    k, v = draw.uniform(shape, dtype), draw.uniform(shape, dtype)
    if nan_padding:
        k, v = (with_nan(cache, np.s_[:, :, kv_len:]) for cache in (k, v))
    pos_offset = max(kv_len - tokens, 0) if pos_offset is None else pos_offset
    return Example(
        {"q": q, "k": k, "v": v, "pos_offset": np.int32(pos_offset), "kv_len": np.int32(kv_len)},
        {"causal": causal, "scale": scale, "sliding_window": sliding_window},
    )


_PADDED = {"heads": 6, "kv_heads": 2, "capacity": 90, "nan_padding": True}

FLASH_ATTENTION = Op(
    function=flash_attention,
    work=_work,
    definition=_definition,
    reference=_reference,
    example=_example,
    guards=_guards,
    cases=[
        _PADDED | {"tokens": 1, "head_dim": 64, "kv_len": 77, "scale": 0.5},
        _PADDED
        | {"tokens": 19, "head_dim": 40, "kv_len": 70, "batch": 2, "sliding_window": 23, "dtype": "f32"},
        _PADDED | {"tokens": 13, "head_dim": 64, "kv_len": 81},
    ],
    more_cases=[
        *in_every_dtype({"tokens": 8, "heads": 4, "head_dim": 32, "seed": 41}),
        _PADDED | {"tokens": 5, "head_dim": 256, "kv_len": 33, "causal": False, "sliding_window": 2},
        _PADDED | {"tokens": 9, "head_dim": 96, "kv_len": 20, "pos_offset": 15, "sliding_window": 3},
        _PADDED | {"tokens": 3, "head_dim": 32, "kv_len": 60, "pos_offset": 2, "dtype": "f16"},
        {"tokens": 300, "heads": 9, "kv_heads": 3, "head_dim": 64, "kv_len": 333, "capacity": 512},
        {"tokens": 530, "heads": 32, "kv_heads": 8, "head_dim": 128},
        {"tokens": 1, "heads": 32, "kv_heads": 8, "head_dim": 128, "kv_len": 4001, "capacity": 4096},
    ],
)
