"""The rotary embedding, with the per-head norm that may come before it."""

from typing import Any

import jax

from quiree.ops.rope import NEIGHBOURS, QK_NORM_ROPE, ROPE_QKV, TRANSPOSE
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets.common.copies import swap_leading_axes
from quiree.targets.common.norms import inverse_rms
from quiree.targets.common.rows import Row, Team, Teams, like, sum_of_squares
from quiree.targets.variant import Site, kernel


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
def rope_qkv(
    site: Site,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    cos: Any,
    sin: Any,
    positions: jax.Array,
    q_norm: Any,
    k_norm: Any,
    *,
    eps: float,
) -> list[jax.Array]:
    """A team takes one KV head of a token, and the query heads that read it."""
    (tokens, kv_heads, dim), group, last = k.shape, q.shape[1] // k.shape[1], len(cos) - 1

    def body(team: Team, q_norm: b.Buffer | None, k_norm: b.Buffer | None, *buffers: b.Buffer) -> None:
        q, k, v, cos, sin, positions, rotated, new_kv = buffers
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

    teams = Teams(site, tokens * kv_heads, dim // 2, q.dtype, folds=q_norm is not None)
    results = [like(q), Tensor.of((tokens, 2 * kv_heads, dim), q.dtype)]
    return teams.launch("rope_qkv", body, [q_norm, k_norm, q, k, v, cos, sin, positions], results)
