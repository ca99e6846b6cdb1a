"""Attention over a contiguous cache, and over a paged one for a ragged batch."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quiree.ops.draw import Draw, in_every_dtype
from quiree.ops.kv_cache import WILD_INDICES, check_cache, even_shares
from quiree.ops.kv_quantization import decode_rows, reference_decode
from quiree.ops.norms import round_to
from quiree.ops.op import Example, Guard, Op
from quiree.ops.options import check_indices, count_option, real_option, scalar_operand
from quiree.ops.sharding import Axis, check_spec, on_shards
from quiree.ops.work import bytes_of, keys_seen, part_of
from quiree.runtime.checks import check_dtype, check_positive, check_shape
from quiree.runtime.dtypes import FLOATS, FP8, I8, SHORT_NAMES, HostArray, is_float, parse_dtype
from quiree.runtime.errors import ArgumentError, about
from quiree.runtime.guards import Limits, count_within, not_negative, paged_sequences
from quiree.runtime.integers import ceil_div
from quiree.runtime.manifest import Work
from quiree.runtime.quantized import QuantizedKV

_REFERENCE_QUERIES = 64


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
        _check_heads(heads, kv_heads)
        check_dtype("q", q, *FLOATS)
        check_dtype("v", v, check_dtype("k", k, *FLOATS))
        pos_offset = scalar_operand("pos_offset", pos_offset)
        kv_len = scalar_operand("kv_len", capacity if kv_len is None else kv_len)
        if not isinstance(causal, bool):
            raise ArgumentError(f"causal is {causal!r}; expected True or False")
        scale = dim**-0.5 if scale is None else real_option("scale", scale)
        window = None if sliding_window == 0 else _window_option(sliding_window, capacity)
        axes = Axis("sequences", batch), Axis("KV heads", kv_heads), Axis("token axis")
        spec = check_spec(mesh, "kv_pspec", kv_pspec, *axes, Axis("values of a head"))
    attend = functools.partial(
        FLASH_ATTENTION, causal=causal, scale=scale, sliding_window=window if causal else None
    )
    result: jax.Array = on_shards(attend, mesh, (q, k, v, pos_offset, kv_len), [spec] * 3 + [None] * 2, spec)
    return result


def ragged_paged_attention(
    q: Any,
    kv_pages: Any,
    kv_lens: Any,
    page_indices: Any,
    cu_q_lens: Any,
    num_seqs: Any,
    *,
    sm_scale: float | None = None,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    mesh: Any = None,
    kv_pages_pspec: Any = None,
) -> jax.Array:
    """Causal attention for a batch of sequences of any lengths, in f32 and rounded once.

    q: [T, H, D] in bf16, f16 or f32.  Result: like q, with zeros from row `cu_q_lens[num_seqs[0]]` on.
    kv_pages: [pages, page_size, 2 * Hkv, D], with K of head h at 2h and V at 2h + 1. It is an array
    (bf16, f16, f32, int8 or fp8) or a `QuantizedKV`. Query head h reads KV head `h // (H / Hkv)`.
    kv_lens: [S].  page_indices: [S, pages_per_seq].  cu_q_lens: [S + 1], from 0.  num_seqs: [1].  All int32.

    Sequence `i < num_seqs[0]` owns the rows of q from `cu_q_lens[i]` up to `cu_q_lens[i + 1]`: the last
    of its `kv_lens[i]` tokens, so write their keys first. Its key j is in page
    `page_indices[i, j // page_size]`. Unused entries and slots may hold anything, even NaN.
    sm_scale: multiplies the scores; `1 / sqrt(D)` by default.
    sliding_window: a query sees at most so many keys, its own included.
    soft_cap: scores become `soft_cap * tanh(score / soft_cap)`.
    k_scale, v_scale: for array pages, each stored value is multiplied by this and rounded to q's dtype.
    mesh, kv_pages_pspec: shard the pages by heads, as `P(None, None, "x")` does. q and the result follow.

    Computed on the device, a page index is clamped to [0, pages), `kv_lens` to what a row of the table
    holds, `cu_q_lens` to [0, T] and `num_seqs` to [0, S]. A query that then sees no key gives zeros, and
    one that two sequences own has no defined value.
    """
    with about("ragged_paged_attention"):
        _, heads, dim = check_shape("q", q, "T", "H", "D")
        check_dtype("q", q, *FLOATS)
        _, page_size, both, page_dim = check_cache("kv_pages", kv_pages, "pages", "page_size", "2 * Hkv", "D")
        if both % 2:
            raise ArgumentError(f"kv_pages has {both} heads; expected an even number, a K and a V for each")
        if page_dim != dim:
            raise ArgumentError(f"kv_pages has D={page_dim}; expected D={dim}, as q has")
        _check_heads(heads, both // 2)
        if not isinstance(kv_pages, QuantizedKV):
            check_dtype("kv_pages", kv_pages, *FLOATS, I8, FP8)
        elif k_scale is not None or v_scale is not None:
            raise ArgumentError("k_scale and v_scale are for array pages; a QuantizedKV has its own scales")
        check_indices("num_seqs", num_seqs, 1)
        count, pages_per_seq = check_indices("page_indices", page_indices, "S", "pages_per_seq")
        check_indices("kv_lens", kv_lens, count, why=f"for page_indices with S={count}")
        check_indices("cu_q_lens", cu_q_lens, count + 1, why=f"for page_indices with S={count}")
        sm_scale = dim**-0.5 if sm_scale is None else sm_scale
        numbers = {"sm_scale": sm_scale, "soft_cap": soft_cap, "k_scale": k_scale, "v_scale": v_scale}
        options = {name: None if x is None else real_option(name, x) for name, x in numbers.items()}
        if soft_cap is not None and soft_cap <= 0:
            raise ArgumentError(f"soft_cap is {soft_cap}; expected a positive number, or None")
        window = _window_option(sliding_window, pages_per_seq * page_size)
        axes = Axis("pages"), Axis("token axis"), Axis("KV heads", both // 2), Axis("values of a head")
        spec = check_spec(mesh, "kv_pages_pspec", kv_pages_pspec, *axes)
    attend = functools.partial(RAGGED_PAGED_ATTENTION, sliding_window=window, **options)
    operands = q, kv_pages, kv_lens, page_indices, cu_q_lens, num_seqs
    result: jax.Array = on_shards(attend, mesh, operands, [spec[1:], spec, *[None] * 4], spec[1:])
    return result


def _check_heads(heads: int, kv_heads: int) -> None:
    if heads % kv_heads:
        raise ArgumentError(f"q has H={heads} heads; expected a multiple of the Hkv={kv_heads} KV heads")


def _window_option(sliding_window: object, capacity: int) -> int | None:
    """A window that spans the whole cache hides nothing, and need not fit an int32."""
    window = count_option("sliding_window", sliding_window)
    return window if window is not None and window < capacity else None


def _keys_before(end: jax.Array, capacity: int, window: int | None) -> jax.Array:
    """Bool [..., capacity]: the last `window` keys before each `end`."""
    keys, end = jnp.arange(capacity, dtype=jnp.int32), end[..., None]
    return keys < end if window is None else (keys < end) & (keys >= end - window)


def _attend(
    q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array, scale: float, soft_cap: float | None = None
) -> jax.Array:
    """q: [B, H, T, D].  k, v: [B, Hkv, C, D].  visible: bool [B or 1, T, C].  Result: f32, like q."""
    q, k, v = (array.astype(jnp.float32) for array in (q, k, v))
    grouped = q.reshape(*k.shape[:2], -1, *q.shape[2:])
    scores = scale * jnp.einsum("bhgtd,bhcd->bhgtc", grouped, k, precision="highest")
    if soft_cap is not None:
        scores = soft_cap * jnp.tanh(scores / soft_cap)
    # Fused into a reduction, the mask's index arithmetic does not compile to SPIR-V.
    visible = jax.lax.optimization_barrier(visible)
    shown = visible[:, None, None]
    highest = jnp.where(shown, scores, -jnp.inf).max(-1, keepdims=True)
    weights = jnp.where(shown, jnp.exp(scores - highest), 0)
    # A weight of 0 would not cancel a NaN.
    v = jnp.where(visible.any(1)[:, None, :, None], v, 0)
    summed = jnp.einsum("bhgtc,bhcd->bhgtd", weights, v, precision="highest")
    total = weights.sum(-1, keepdims=True)
    return jnp.where(total == 0, 0, summed / total).reshape(q.shape)


def _flash_definition(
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
    return _attend(q, k, v, _keys_before(end, capacity, sliding_window)[None], scale).astype(q.dtype)


def _paged_definition(
    q: jax.Array,
    kv_pages: Any,
    kv_lens: jax.Array,
    page_indices: jax.Array,
    cu_q_lens: jax.Array,
    num_seqs: jax.Array,
    *,
    sm_scale: float,
    sliding_window: int | None,
    soft_cap: float | None,
    k_scale: float | None,
    v_scale: float | None,
) -> jax.Array:
    (tokens, heads, dim), (sequences, pages_per_seq) = q.shape, page_indices.shape
    capacity = pages_per_seq * kv_pages.shape[1]
    table = jnp.clip(page_indices, 0, kv_pages.shape[0] - 1)
    gathered = jax.tree.map(lambda part: part[table], kv_pages)
    values = decode_rows(gathered) if isinstance(gathered, QuantizedKV) else gathered.astype(jnp.float32)
    pairs = jnp.unstack(values.reshape(sequences, capacity, -1, 2, dim).swapaxes(1, 2), axis=3)
    k, v = (
        stored if scale is None else round_to(stored * scale, q.dtype)
        for stored, scale in zip(pairs, (k_scale, v_scale), strict=True)
    )
    # Shapes are static, so every sequence is given every query, and shows no key to those of others.
    row, bounds = jnp.arange(tokens, dtype=jnp.int32), jnp.clip(cu_q_lens, 0, tokens)[:, None]
    owned = (jnp.arange(sequences) < num_seqs)[:, None] & (bounds[:-1] <= row) & (row < bounds[1:])
    end = jnp.where(owned, jnp.clip(kv_lens, 0, capacity)[:, None] - bounds[1:] + row + 1, 0)
    queries = jnp.broadcast_to(q.swapaxes(0, 1), (sequences, heads, tokens, dim))
    results = _attend(queries, k, v, _keys_before(end, capacity, sliding_window), sm_scale, soft_cap)
    return results.sum(0).swapaxes(0, 1).astype(q.dtype)


def _flash_guards(q: Any, k: Any, v: Any, pos_offset: Any, kv_len: Any, **options: Any) -> list[Guard]:
    return [
        Guard(not_negative, (pos_offset,), {"name": "pos_offset"}),
        Guard(count_within, (kv_len,), {"name": "kv_len", "count": k.shape[2], "of": "positions in k and v"}),
    ]


def _paged_guards(q: Any, kv_pages: Any, *indices: Any, **options: Any) -> list[Guard]:
    limits: Limits = {"tokens": q.shape[0], "pages": kv_pages.shape[0], "page_size": kv_pages.shape[1]}
    return [Guard(paged_sequences, indices, limits)]


def _reference_sequence(
    q: HostArray,
    k: HostArray,
    v: HostArray,
    ends: HostArray,
    scale: float | None,
    window: int | None,
    soft_cap: float | None = None,
) -> HostArray:
    """q: [H, T, D].  k, v: [Hkv, C, D].  Query t sees keys before `ends[t]`, which is above 0."""
    result, group = np.empty(q.shape), len(q) // len(k)
    starts = np.maximum(ends - min(window, k.shape[1]), 0) if window else np.zeros_like(ends)
    for kv_head, first in itertools.product(range(len(k)), range(0, len(ends), _REFERENCE_QUERIES)):
        rows, heads = slice(first, first + _REFERENCE_QUERIES), slice(kv_head * group, (kv_head + 1) * group)
        span = np.arange(starts[rows].min(), ends[rows].max())
        scores = q[heads, rows].astype(np.float64) @ k[kv_head, span].astype(np.float64).T
        scores *= 1 / np.sqrt(q.shape[-1]) if scale is None else scale
        if soft_cap is not None:
            scores = np.tanh(scores / soft_cap) * soft_cap
        scores[:, (span < starts[rows, None]) | (span >= ends[rows, None])] = -np.inf
        odds = np.exp(scores - scores.max(axis=-1, keepdims=True))
        result[heads, rows] = odds / odds.sum(axis=-1, keepdims=True) @ v[kv_head, span].astype(np.float64)
    return result


def _flash_reference(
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
    return np.stack([_reference_sequence(q[b], k[b], v[b], ends, scale, window) for b in range(len(q))])


def _paged_reference(
    q: HostArray,
    kv_pages: Any,
    kv_lens: HostArray,
    page_indices: HostArray,
    cu_q_lens: HostArray,
    num_seqs: HostArray,
    *,
    sm_scale: float | None = None,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> HostArray:
    def scaled(stored: HostArray, scale: float | None) -> HostArray:
        if scale is not None:  # This rounding is defined in f32.
            stored = (stored.astype(np.float32) * np.float32(scale)).astype(q.dtype)
        return stored.transpose(1, 0, 2)

    result = np.zeros(q.shape)
    for index, (first, last) in enumerate(itertools.pairwise(cu_q_lens[: num_seqs[0] + 1])):
        page, slot = np.divmod(np.arange(kv_lens[index]), kv_pages.shape[1])
        places = page_indices[index, page], slot
        kv = reference_decode(kv_pages, places) if isinstance(kv_pages, QuantizedKV) else kv_pages[places]
        k, v = scaled(kv[:, 0::2], k_scale), scaled(kv[:, 1::2], v_scale)
        ends = np.arange(len(kv) - (last - first), len(kv)) + 1
        heads = _reference_sequence(
            q[first:last].transpose(1, 0, 2), k, v, ends, sm_scale, sliding_window, soft_cap
        )
        result[first:last] = heads.transpose(1, 0, 2)
    return result


def _flash_work(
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


def _paged_work(
    q: Any, kv_pages: Any, kv_lens: Any, page_indices: Any, cu_q_lens: Any, num_seqs: Any, **options: Any
) -> Work:
    pairs, keys = 0, 0
    for kv_len, q_len in zip(kv_lens.tolist(), np.diff(cu_q_lens[: num_seqs[0] + 1]).tolist(), strict=False):
        own_pairs, own_keys = keys_seen(np.arange(kv_len - q_len, kv_len) + 1, options.get("sliding_window"))
        pairs, keys = pairs + own_pairs, keys + own_keys
    read = part_of(q, cu_q_lens[num_seqs[0]]) + part_of(kv_pages, keys) // kv_pages.shape[1]
    return Work(read, 4 * pairs * (q.size // q.shape[0]), SHORT_NAMES[q.dtype])


def _with_nan(array: Any, unused: Any) -> Any:
    """A copy with NaN at `unused`. What is not an array of floats stays as it is."""
    if array is None or not is_float(array.dtype):
        return array
    spoiled = array.copy()
    spoiled[unused] = np.nan
    return spoiled


def _flash_example(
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
        k, v = (_with_nan(cache, np.s_[:, :, kv_len:]) for cache in (k, v))
    pos_offset = max(kv_len - tokens, 0) if pos_offset is None else pos_offset
    return Example(
        {"q": q, "k": k, "v": v, "pos_offset": np.int32(pos_offset), "kv_len": np.int32(kv_len)},
        {"causal": causal, "scale": scale, "sliding_window": sliding_window},
    )


def _parse_lengths(lengths: str) -> list[tuple[int, int]]:
    try:
        return [
            (int(q_len), int(kv_len)) for q_len, kv_len in (pair.split("/") for pair in lengths.split("+"))
        ]
    except ValueError:
        raise ArgumentError(f"lengths is {lengths!r}; expected q_len/kv_len pairs, like 5/40+1/17") from None


def _paged_example(
    draw: Draw,
    *,
    tokens: int = 1,
    heads: int,
    kv_heads: int | None = None,
    head_dim: int,
    context: int,
    sequences: int = 1,
    lengths: str | None = None,
    pages: int | None = None,
    page_size: int = 16,
    dtype: str = "bf16",
    kv_dtype: str | None = None,
    kv_format: str | None = None,
    group_size: int | None = None,
    sm_scale: float | None = None,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    nan_padding: bool = False,
) -> Example:
    """There is room for `tokens` queries, and for `sequences` sequences of `context` keys.

    All of it is used, unless `lengths` gives each q_len/kv_len, as in "5/40+1/17".
    """
    pages_per_seq = ceil_div(check_positive("context", context), check_positive("page_size", page_size))
    full = [(min(share, context), context) for share in even_shares(tokens, sequences)]
    pairs = full if lengths is None else _parse_lengths(lengths)
    if len(pairs) > sequences or not all(0 <= q_len <= kv_len <= context for q_len, kv_len in pairs):
        raise ArgumentError(
            f"lengths is {lengths!r}; expected up to {sequences} with q_len <= kv_len <= {context}"
        )
    needed = sum(ceil_div(kv_len, page_size) for _, kv_len in pairs)
    pages = needed + 1 if pages is None else check_positive("pages", pages)

    q = draw.uniform((tokens, heads, head_dim), dtype)
    shape = (pages, page_size, 2 * (heads if kv_heads is None else kv_heads), head_dim)
    stored = parse_dtype(dtype if kv_dtype is None else kv_dtype)
    reach = {I8: 127, FP8: 448}.get(stored, 1)
    kv_pages = (
        draw.uniform(shape, stored, -reach, reach)
        if kv_format is None
        else draw.quantized_kv(shape, kv_format, group_size)
    )

    wild = np.array(WILD_INDICES, np.int32)
    kv_lens, cu_q_lens = np.resize(wild, sequences), np.resize(wild, sequences + 1)
    table, unused = np.resize(wild, (sequences, pages_per_seq)), np.ones((pages, page_size), bool)
    free_pages = itertools.cycle(draw.shuffled(pages))  # With too few pages, sequences share them.
    cu_q_lens[0] = 0
    for index, (q_len, kv_len) in enumerate(pairs):
        kv_lens[index], cu_q_lens[index + 1] = kv_len, cu_q_lens[index] + q_len
        for column, start in enumerate(range(0, kv_len, page_size)):
            table[index, column] = next(free_pages)
            unused[table[index, column], : kv_len - start] = False
    if nan_padding:
        q = _with_nan(q, np.s_[cu_q_lens[len(pairs)] :])
        kv_pages = jax.tree.map(lambda part: _with_nan(part, unused), kv_pages)
    arrays = {"q": q, "kv_pages": kv_pages, "kv_lens": kv_lens, "page_indices": table, "cu_q_lens": cu_q_lens}
    return Example(
        arrays | {"num_seqs": np.array([len(pairs)], np.int32)},
        {"sm_scale": sm_scale, "sliding_window": sliding_window, "soft_cap": soft_cap}
        | {"k_scale": k_scale, "v_scale": v_scale},
    )


_PADDED = {"heads": 6, "kv_heads": 2, "capacity": 90, "nan_padding": True}

FLASH_ATTENTION = Op(
    function=flash_attention,
    work=_flash_work,
    definition=_flash_definition,
    reference=_flash_reference,
    example=_flash_example,
    guards=_flash_guards,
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

# A prompt, a decode step, an idle sequence and a prompt's next chunk, with room to spare on every axis.
_MIXED = {"lengths": "9/9+1/70+0/3+5/37", "tokens": 17, "sequences": 5, "context": 80, "nan_padding": True}
_MIXED |= {"heads": 6, "kv_heads": 2, "sm_scale": 0.5}
_LARGE = {"lengths": "192/328+128/180+64/255", "tokens": 384, "sequences": 3, "context": 328}
_LARGE |= {"heads": 32, "kv_heads": 8, "head_dim": 128, "sm_scale": 1.0}

RAGGED_PAGED_ATTENTION = Op(
    function=ragged_paged_attention,
    work=_paged_work,
    first_operand_has_rows=True,
    definition=_paged_definition,
    reference=_paged_reference,
    example=_paged_example,
    guards=_paged_guards,
    cases=[
        _MIXED | {"head_dim": 64},
        _MIXED | {"head_dim": 80, "kv_format": "int4", "group_size": 32, "sliding_window": 7, "dtype": "f32"},
        _MIXED | {"head_dim": 32, "kv_format": "fp8", "page_size": 11, "soft_cap": 2.0, "dtype": "f16"},
    ],
    more_cases=[
        *in_every_dtype(_LARGE),
        _LARGE | {"sliding_window": 5},
        _LARGE | {"sliding_window": 128},
        _LARGE | {"soft_cap": 50.0},
        *(_MIXED | {"head_dim": 128, "kv_format": format} for format in ("int8", "fp8", "int4")),
        _MIXED | {"head_dim": 64, "kv_dtype": "int8", "k_scale": 0.011, "v_scale": 0.03},
        _MIXED | {"head_dim": 64, "kv_dtype": "fp8", "k_scale": 0.003, "v_scale": 0.01, "dtype": "f16"},
        _MIXED | {"head_dim": 256, "heads": 7, "kv_heads": 1, "page_size": 33, "dtype": "f16"},
        _MIXED | {"head_dim": 96, "heads": 3, "kv_heads": 3, "kv_dtype": "bf16", "dtype": "f32"},
        {"tokens": 8, "sequences": 8, "context": 1001, "heads": 32, "kv_heads": 8, "head_dim": 128},
    ],
)
