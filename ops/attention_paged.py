"""Attention for a ragged batch, over a paged cache."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quiree.ops.attention import attend, check_heads, keys_before, reference_sequence, window_option, with_nan
from quiree.ops.draw import Draw, in_every_dtype
from quiree.ops.kv_cache import WILD_INDICES, check_cache, even_shares
from quiree.ops.kv_quantization import decode_rows, reference_decode
from quiree.ops.norms import round_to
from quiree.ops.op import Example, Guard, Op
from quiree.ops.options import check_indices, real_option
from quiree.ops.sharding import Axis, check_spec, on_shards
from quiree.ops.work import keys_seen, part_of
from quiree.runtime.checks import check_dtype, check_positive, check_shape
from quiree.runtime.dtypes import FLOATS, FP8, I8, SHORT_NAMES, HostArray, parse_dtype
from quiree.runtime.errors import ArgumentError, about
from quiree.runtime.guards import Limits, paged_sequences
from quiree.runtime.integers import ceil_div
from quiree.runtime.manifest import Work
from quiree.runtime.quantized import QuantizedKV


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
        check_heads(heads, both // 2)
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
        window = window_option(sliding_window, pages_per_seq * page_size)
        axes = Axis("pages"), Axis("token axis"), Axis("KV heads", both // 2), Axis("values of a head")
        spec = check_spec(mesh, "kv_pages_pspec", kv_pages_pspec, *axes)
    on_one = functools.partial(RAGGED_PAGED_ATTENTION, sliding_window=window, **options)
    operands = q, kv_pages, kv_lens, page_indices, cu_q_lens, num_seqs
    result: jax.Array = on_shards(on_one, mesh, operands, [spec[1:], spec, *[None] * 4], spec[1:])
    return result


def _definition(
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
    results = attend(queries, k, v, keys_before(end, capacity, sliding_window), sm_scale, soft_cap)
    return results.sum(0).swapaxes(0, 1).astype(q.dtype)


def _guards(q: Any, kv_pages: Any, *indices: Any, **options: Any) -> list[Guard]:
    limits: Limits = {"tokens": q.shape[0], "pages": kv_pages.shape[0], "page_size": kv_pages.shape[1]}
    return [Guard(paged_sequences, indices, limits)]


def _reference(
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
        heads = reference_sequence(
            q[first:last].transpose(1, 0, 2), k, v, ends, sm_scale, sliding_window, soft_cap
        )
        result[first:last] = heads.transpose(1, 0, 2)
    return result


def _work(
    q: Any, kv_pages: Any, kv_lens: Any, page_indices: Any, cu_q_lens: Any, num_seqs: Any, **options: Any
) -> Work:
    pairs, keys = 0, 0
    for kv_len, q_len in zip(kv_lens.tolist(), np.diff(cu_q_lens[: num_seqs[0] + 1]).tolist(), strict=False):
        own_pairs, own_keys = keys_seen(np.arange(kv_len - q_len, kv_len) + 1, options.get("sliding_window"))
        pairs, keys = pairs + own_pairs, keys + own_keys
    read = part_of(q, cu_q_lens[num_seqs[0]]) + part_of(kv_pages, keys) // kv_pages.shape[1]
    return Work(read, 4 * pairs * (q.size // q.shape[0]), SHORT_NAMES[q.dtype])


def _parse_lengths(lengths: str) -> list[tuple[int, int]]:
    try:
        return [
            (int(q_len), int(kv_len)) for q_len, kv_len in (pair.split("/") for pair in lengths.split("+"))
        ]
    except ValueError:
        raise ArgumentError(f"lengths is {lengths!r}; expected q_len/kv_len pairs, like 5/40+1/17") from None


def _example(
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
        q = with_nan(q, np.s_[cu_q_lens[len(pairs)] :])
        kv_pages = jax.tree.map(lambda part: with_nan(part, unused), kv_pages)
    arrays = {"q": q, "kv_pages": kv_pages, "kv_lens": kv_lens, "page_indices": table, "cu_q_lens": cu_q_lens}
    return Example(
        arrays | {"num_seqs": np.array([len(pairs)], np.int32)},
        {"sm_scale": sm_scale, "sliding_window": sliding_window, "soft_cap": soft_cap}
        | {"k_scale": k_scale, "v_scale": v_scale},
    )


# A prompt, a decode step, an idle sequence and a prompt's next chunk, with room to spare on every axis.
_MIXED = {"lengths": "9/9+1/70+0/3+5/37", "tokens": 17, "sequences": 5, "context": 80, "nan_padding": True}
_MIXED |= {"heads": 6, "kv_heads": 2, "sm_scale": 0.5}
_LARGE = {"lengths": "192/328+128/180+64/255", "tokens": 384, "sequences": 3, "context": 328}
_LARGE |= {"heads": 32, "kv_heads": 8, "head_dim": 128, "sm_scale": 1.0}

RAGGED_PAGED_ATTENTION = Op(
    function=ragged_paged_attention,
    work=_work,
    first_operand_has_rows=True,
    definition=_definition,
    reference=_reference,
    example=_example,
    guards=_guards,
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
