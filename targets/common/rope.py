"""The rotary embedding, with the per-head norm that may come before it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from quiree.ops.rope import NEIGHBOURS, QK_NORM_ROPE, ROPE_QKV, TRANSPOSE
from quiree.ops.rope_cache import ROPE_CACHE_UPDATE, split_operands
from quiree.runtime.dtypes import I32
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets.common.copies import swap_leading_axes
from quiree.targets.common.kv_cache import kv_cache_update, read_slice
from quiree.targets.common.norms import inverse_rms
from quiree.targets.common.rows import Row, Team, Teams, like, sum_of_squares
from quiree.targets.variant import Site, kernel

# Each token looks through the slices for its own. With more, a second dispatch costs less.
_MOST_SEARCHED_SLICES = 16


def rotate(first: b.Value, second: b.Value, cos: b.Value, sin: b.Value) -> tuple[b.Value, b.Value]:
    return b.fma(first, cos, -(second * sin)), b.fma(second, cos, first * sin)


def _rotate_halves(
    team: Team, x: Row, result: Row, cos: Row, sin: Row, weight: b.Buffer | None, eps: float
) -> None:
    half = team.width
    if weight is not None:
        squares = sum_of_squares(team)
        for at in team.sweep(2 * half):
            squares.take(x[at])
        factor = inverse_rms(squares.result(), 2 * half, eps)
    for at in team.sweep(prefetch=[x, x.after(half), result, result.after(half)]):
        first, second = x[at], x.after(half)[at]
        if weight is not None:
            first, second = first * factor * Row(weight)[at], second * factor * Row(weight, half)[at]
        result[at], result.after(half)[at] = rotate(first, second, cos[at], sin[at])


def _rotate_neighbours(team: Team, x: Row, result: Row, cos: Row, sin: Row) -> None:
    for at in team.sweep(prefetch=[x, x.after(team.width), result, result.after(team.width)]):
        pairs, lanes = x[at.doubled()], range(2 * at.lanes)
        first, second = rotate(pairs.shuffle(lanes[0::2]), pairs.shuffle(lanes[1::2]), cos[at], sin[at])
        result[at.doubled()] = first.shuffle([lane // 2 + lane % 2 * at.lanes for lane in lanes], second)


@kernel(QK_NORM_ROPE)
def qk_norm_rope(
    site: Site, x: jax.Array, weight: Any, cos: Any, sin: Any, pos_offset: jax.Array, *, mode: int, eps: float
) -> jax.Array:
    if mode == TRANSPOSE:
        return swap_leading_axes(site, x)
    (tokens, heads, dim), last = x.shape, len(cos) - 1

    def body(team: Team, weight: b.Buffer | None, *buffers: b.Buffer) -> None:
        x, cos, sin, pos_offset, result = buffers
        token, head = team.index // heads, team.index % heads
        # The offset is capped first, so that the sum can't overflow.
        position = b.clamp(b.minimum(pos_offset[0], last) + token, 0, last)
        rows = team.row(x, width=dim), team.output(result, head * tokens + token, dim)
        tables = team.row(cos, position), team.row(sin, position)
        if mode == NEIGHBOURS:
            _rotate_neighbours(team, *rows, *tables)
        else:
            _rotate_halves(team, *rows, *tables, weight, eps)

    teams = Teams(site, tokens * heads, dim // 2, x.dtype, folds=weight is not None)
    result = Tensor.of((heads, tokens, dim), x.dtype)
    return teams.launch("qk_norm_rope", body, [weight, x, cos, sin, pos_offset], [result])[0]


@kernel(ROPE_QKV)
def rope_qkv(site: Site, *operands: Any, eps: float) -> list[jax.Array]:
    return _rope_qkv(site, "rope_qkv", operands, eps)


@kernel(ROPE_CACHE_UPDATE)
def rope_cache_update(site: Site, *operands: Any, eps: float, page_size: int) -> list[jax.Array]:
    rotating, (slices, kv_cache, num_slices) = split_operands(operands)
    (tokens, kv_heads, dim), columns = operands[1].shape, slices.shape[1]
    if min(tokens, columns) > _MOST_SEARCHED_SLICES:
        rotated, new_kv = rope_qkv(site, *rotating, eps=eps)
        return [*kv_cache_update(site, new_kv, slices, kv_cache, num_slices, page_size=page_size), rotated]

    def write(team: Team, new_kv: b.Buffer, slices: b.Buffer, num_slices: b.Buffer, cache: b.Buffer) -> None:
        token, head = (team.index // kv_heads).to(I32), team.index % kv_heads
        for column in b.loop(b.clamp(num_slices[0], 0, columns)):
            to, source, length = read_slice(slices, column, page_size, len(kv_cache), tokens)
            with b.when((length > 0) & (token >= source) & (token - source < length)):
                place = b.as_index(to + (token - source)) * kv_heads + head
                new, cached = team.row(new_kv, width=2 * dim), team.row(cache, place, 2 * dim)
                # Each member copies what it wrote itself, so none waits for another.
                for at in team.sweep():
                    for half in range(0, 2 * dim, dim // 2):
                        cached.after(half)[at] = new.after(half)[at]

    return _rope_qkv(site, "rope_cache_update", rotating, eps, write, [slices, num_slices], [kv_cache])[:2]


def _rope_qkv(
    site: Site,
    name: str,
    operands: Sequence[Any],
    eps: float,
    then: Callable[..., None] = lambda team, new_kv: None,
    inputs: Sequence[jax.Array] = (),
    updated: Sequence[jax.Array] = (),
) -> list[jax.Array]:
    """A team takes one KV head of a token, and the query heads that read it.

    It ends with `then(team, new_kv, *inputs, *updated)`.
    """
    q, k, _, cos, _, _, q_norm, _ = operands
    (tokens, kv_heads, dim), group, last = k.shape, q.shape[1] // k.shape[1], len(cos) - 1

    def body(team: Team, *buffers: Any) -> None:
        q, k, v, cos, sin, positions, q_norm, k_norm, *others, rotated, new_kv = buffers
        position = b.as_index(b.clamp(positions[team.index // kv_heads], 0, last))
        tables = team.row(cos, position), team.row(sin, position)
        for head in b.loop(group):
            row = team.index * group + head
            _rotate_halves(team, team.row(q, row, dim), team.row(rotated, row, dim), *tables, q_norm, eps)
        _rotate_halves(
            team, team.row(k, width=dim), team.row(new_kv, 2 * team.index, dim), *tables, k_norm, eps
        )
        values, copied = team.row(v, width=dim), team.row(new_kv, 2 * team.index + 1, dim)
        for at in team.sweep():
            copied[at], copied.after(dim // 2)[at] = values[at], values.after(dim // 2)[at]
        then(team, new_kv, *others)

    teams = Teams(site, tokens * kv_heads, dim // 2, q.dtype, folds=q_norm is not None)
    results = [like(q), Tensor.of((tokens, 2 * kv_heads, dim), q.dtype)]
    return teams.launch(name, body, [*operands, *inputs], results, updated)
