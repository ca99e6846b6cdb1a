"""Writes new keys and values into a cache in place, touching no other row of it."""

from dataclasses import replace
from typing import Any

import jax

from quiree.ops.kv_cache import KV_CACHE_APPEND, KV_CACHE_UPDATE
from quiree.runtime.quantized import QuantizedKV
from quiree.targets import builder as b
from quiree.targets.common.copies import copy, in_words
from quiree.targets.common.kv_formats import KvRows, quantizing_teams
from quiree.targets.common.rows import Team, Teams
from quiree.targets.variant import Site, kernel


@kernel(KV_CACHE_APPEND)
def kv_cache_append(
    site: Site,
    cache_k: jax.Array,
    cache_v: jax.Array,
    new_k: jax.Array,
    new_v: jax.Array,
    cache_len: jax.Array,
) -> list[jax.Array]:
    (heads, capacity, dim), tokens = cache_k.shape, new_k.shape[1]
    word, (width,) = in_words(cache_k.dtype, dim)

    def body(team: Team, cache_len: b.Buffer, *buffers: b.Buffer) -> None:
        new_k, new_v, cache_k, cache_v = (buffer.view(word) for buffer in buffers)
        # The length is capped first, so that the sum can't overflow.
        head, position = team.index // tokens, b.minimum(cache_len[0], capacity) + team.index % tokens
        with b.when((position >= 0) & (position < capacity)):
            for new, cache in (new_k, cache_k), (new_v, cache_v):
                copy(team, team.row(new), team.output(cache, head * capacity + position))

    teams = Teams(site, heads * tokens, width, word)
    return teams.launch("kv_cache_append", body, [cache_len, new_k, new_v], updated=[cache_k, cache_v])


def read_slice(
    slices: b.Buffer, column: b.Value, page_size: int, capacity: int, tokens: int
) -> tuple[b.Value, b.Value, b.Value]:
    """Its start in the cache, its start among the new rows, and its length: 0 unless it fits both."""
    to, source, length = (slices[field * (slices.size // 3) + column] for field in range(3))
    fits = (length > 0) & (length <= page_size)
    for start, size in (to, capacity), (source, tokens):
        fits &= (start >= 0) & (start <= size - length)
    return to, source, b.where(fits, length, 0)


@kernel(KV_CACHE_UPDATE)
def kv_cache_update(
    site: Site,
    new_kv: jax.Array,
    slices: jax.Array,
    kv_cache: Any,
    num_slices: jax.Array,
    *,
    page_size: int,
    **hints: Any,
) -> list[jax.Array]:
    (tokens, heads, dim), capacity, columns = new_kv.shape, kv_cache.shape[0], slices.shape[1]
    if isinstance(kv_cache, QuantizedKV):
        teams = quantizing_teams(site, kv_cache, tokens * heads, new_kv.dtype)
    else:
        word, (width,) = in_words(new_kv.dtype, heads * dim)
        teams = Teams(site, tokens, width, word)
    rows_a_token = teams.rows // tokens
    teams = replace(teams, runs=columns, longest_run=min(page_size, tokens) * rows_a_token)

    def write(team: Team, new: b.Buffer, source: b.Value, cache: tuple[b.Buffer, ...], to: b.Value) -> None:
        if isinstance(kv_cache, QuantizedKV):
            rows = KvRows.of(kv_cache, *cache).by_groups()
            rows.quantize(team, to, team.row(new, source, rows.dim))
        else:
            copy(team, team.row(new.view(word), source), team.output(cache[0].view(word), to))

    def body(new: b.Buffer, slices: b.Buffer, num_slices: b.Buffer, *cache: b.Buffer) -> None:
        for column in teams.each_run(b.clamp(num_slices[0], 0, columns)):
            to, source, length = read_slice(slices, column, page_size, capacity, tokens)
            for team in teams.each(b.as_index(length) * rows_a_token):
                source_row, cache_row = (b.as_index(at) * rows_a_token + team.index for at in (source, to))
                write(team, new, source_row, cache, cache_row)

    inputs, parts = [new_kv, slices, num_slices], jax.tree.leaves(kv_cache)
    return b.launch("kv_cache_update", site.variant.backend, teams.grid, body, inputs, updated=parts)
