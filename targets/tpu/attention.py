"""`ragged_paged_attention` with an online softmax, one page a step.

The queries are cut into runs, each within one block and one sequence. The grid is (runs, pages), and
the prefetched page table tells the pipeline which page to bring next.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from quiree.ops.attention_paged import RAGGED_PAGED_ATTENTION
from quiree.ops.norms import round_to
from quiree.runtime.dtypes import F16, F32, I32
from quiree.runtime.integers import next_power_of_two
from quiree.targets.tpu import chips
from quiree.targets.tpu.kv_formats import decode_block, evens_first, interleaved
from quiree.targets.tpu.launch import Window, contract, iota, launch
from quiree.targets.variant import DeclinedError, Site, kernel


class Runs(NamedTuple):
    """For each run: its queries, and the keys that any of them sees."""

    first_query: Any
    end_query: Any
    first_key: Any
    end_key: Any
    # Where its sequence's row of the page table starts.
    table_row: Any


@kernel(RAGGED_PAGED_ATTENTION)
def ragged_paged_attention(
    site: Site, q: jax.Array, kv_pages: Any, *indices: jax.Array, **options: Any
) -> jax.Array:
    if q.dtype == F16 and (options["k_scale"], options["v_scale"]) != (None, None):
        raise DeclinedError("Mosaic has no f16 to round scaled keys and values to")
    (tokens, heads, dim), kv_heads = q.shape, kv_pages.shape[2] // 2
    is_int4 = getattr(kv_pages, "format", None) == "int4"
    # The heads that share a KV head become rows of one matrix.
    grouped = (evens_first(q) if is_int4 else q).reshape(tokens, kv_heads, -1, dim).swapaxes(0, 1)
    attempt = functools.partial(_in_blocks, site, grouped, kv_pages, indices, **options)
    # A run of one query costs a whole block, so it is only as high as the MXU needs.
    most = max(chips.LANES // next_power_of_two(heads // kv_heads), 8)
    result = chips.first_that_fits(attempt, chips.row_blocks(tokens, F32, most))
    result = result.reshape(grouped.shape).swapaxes(0, 1).reshape(q.shape)
    return (interleaved(result) if is_int4 else result).astype(q.dtype)


def _runs(
    tokens: int,
    block: int,
    page_size: int,
    window: int | None,
    kv_lens: jax.Array,
    page_indices: jax.Array,
    cu_q_lens: jax.Array,
    num_seqs: jax.Array,
) -> Runs:
    """In order, and covering every query. One that no sequence owns has no keys."""
    sequences, pages_per_seq = page_indices.shape
    bounds = jnp.clip(cu_q_lens, 0, tokens)
    used = jnp.where(jnp.arange(sequences + 1) <= num_seqs, bounds, tokens)
    cuts = jnp.sort(jnp.concatenate([used, jnp.arange(0, tokens, block, I32), jnp.full(1, tokens, I32)]))
    first, end = cuts[:-1, None], cuts[1:, None]
    owns = (jnp.arange(sequences) < num_seqs) & (bounds[:-1] <= first) & (first < end) & (end <= bounds[1:])
    owner = jnp.where(owns, jnp.arange(sequences, dtype=I32), 0).max(1)
    past_queries = jnp.clip(kv_lens, 0, pages_per_seq * page_size) - bounds[1:]
    end_key = jnp.where(owns.any(1), jnp.maximum(past_queries[owner] + cuts[1:], 0), 0)
    first_key = jnp.maximum(end_key - jnp.diff(cuts) + 1 - window, 0) if window else jnp.zeros_like(end_key)
    return Runs(cuts[:-1], cuts[1:], jnp.minimum(first_key, end_key), end_key, owner * pages_per_seq)


def _in_blocks(
    site: Site,
    q: jax.Array,
    kv_pages: Any,
    indices: Sequence[jax.Array],
    block: int,
    *,
    sm_scale: float,
    sliding_window: int | None,
    soft_cap: float | None,
    k_scale: float | None,
    v_scale: float | None,
) -> jax.Array:
    """q: [Hkv, T, H / Hkv, D]."""
    (kv_heads, tokens, group, dim), (pages, page_size) = q.shape, kv_pages.shape[:2]
    rows, (parts, structure) = block * group, jax.tree.flatten(kv_pages)
    runs, page_indices = _runs(tokens, block, page_size, sliding_window, *indices), indices[1]
    page_counts = pl.cdiv(runs.end_key, page_size) - runs.first_key // page_size
    grid = (runs.first_query < tokens).sum(dtype=I32), jnp.maximum(page_counts.max(), 1)

    def page_of(part: jax.Array, at: Any, step: Any, table: Any, *fields: Any) -> tuple[Any, ...]:
        """Past a run's last page it stays there, so nothing more is fetched."""
        run = Runs(*(field[at] for field in fields))
        key = jnp.minimum(run.first_key + step * page_size, jnp.maximum(run.end_key - 1, 0))
        return table[run.table_row + jax.lax.div(key, page_size)], *[0] * (part.ndim - 1)

    def body(_: Any, *references: Any) -> None:
        at, step = pl.program_id(0), pl.program_id(1)
        run = Runs(*(field[at] for field in references[: len(runs)]))
        queries, *page, result, highest, total, summed = references[len(runs) :]
        query = jax.lax.div(run.first_query, block) * block + jax.lax.div(iota((1, rows, 1), 1), group)
        page_start = (jax.lax.div(run.first_key, page_size) + step) * page_size

        @pl.when(step == 0)
        def start() -> None:
            highest[...] = jnp.full(highest.shape, -jnp.inf, F32)
            total[...], summed[...] = jnp.zeros(total.shape, F32), jnp.zeros(summed.shape, F32)

        @pl.when(page_start < run.end_key)
        def add_page() -> None:
            stored = decode_block(jax.tree.unflatten(structure, [part[...] for part in page]))
            pairs = stored.swapaxes(0, 1).reshape(kv_heads, 2, page_size, dim)
            k, v = (
                pairs[:, side] if scale is None else round_to(pairs[:, side] * scale, q.dtype).astype(F32)
                for side, scale in enumerate((k_scale, v_scale))
            )
            scores = sm_scale * contract("hqd,hkd->hqk", queries[...], k)
            if soft_cap is not None:
                scores = soft_cap * jnp.tanh(scores / soft_cap)
            key, end = page_start + iota(scores.shape, 2), run.end_key - run.end_query + query + 1
            visible = key < end if sliding_window is None else (key < end) & (key >= end - sliding_window)
            peak = jnp.maximum(highest[...], jnp.where(visible, scores, -jnp.inf).max(-1, keepdims=True))
            base = jnp.where(peak == -jnp.inf, 0, peak)
            weights, decay = jnp.where(visible, jnp.exp(scores - base), 0), jnp.exp(highest[...] - base)
            # A weight of 0 would not cancel a NaN.
            slot = page_start + iota(v.shape, 1)
            v = jnp.where((slot >= run.first_key) & (slot < run.end_key), v, 0)
            highest[...] = peak
            total[...] = decay * total[...] + weights.sum(-1, keepdims=True)
            summed[...] = decay * summed[...] + contract("hqk,hkd->hqd", weights, v)

        @pl.when(step == pl.num_programs(1) - 1)
        def finish() -> None:
            # The block's later runs overwrite their own rows.
            values = jnp.where(total[...] == 0, 0, summed[...] / total[...])
            result[...] = jnp.where(query >= run.first_query, values, result[...])

    queries = Window(
        q.astype(F32).reshape(kv_heads, -1, dim),
        (kv_heads, rows, dim),
        lambda at, step, table, first_query, *_: (0, jax.lax.div(first_query[at], block), 0),
    )
    page = [Window(part, (None, *part.shape[1:]), functools.partial(page_of, part)) for part in parts]
    values = [
        (2, page_size, 2 * kv_heads, dim),
        (2 * kv_heads, page_size, dim),
        (3 * kv_heads, rows, page_size),
    ]
    return launch(
        site,
        "ragged_paged_attention",
        body,
        grid,
        [queries, *page],
        [queries],
        scalars=[jnp.clip(page_indices, 0, pages - 1).reshape(-1), *runs],
        scratch=[pltpu.VMEM((kv_heads, rows, width), F32) for width in (1, 1, dim)],
        temporaries=sum(chips.vmem_bytes(shape, F32) for shape in [*values, (kv_heads, rows, dim)]),
    )[0]
