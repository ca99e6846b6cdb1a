"""Ops that only move rows, bit for bit."""

import math
from typing import Any

import jax
import numpy as np

from quiree.ops.embedding import EMBEDDING_LOOKUP
from quiree.ops.layout import SPLIT_QKV, TRANSPOSE_HEAD_TO_TOKEN
from quiree.runtime.dtypes import DType, parse_dtype
from quiree.runtime.quantized import AffineWeight
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets.common.rows import Row, Team, Teams, like, row_count
from quiree.targets.variant import DeclinedError, Site, kernel


def in_words(dtype: DType, *widths: int) -> tuple[DType, list[int]]:
    """The widest unsigned integer that rows of these widths are made of, and their widths in it."""
    sizes = [width * dtype.itemsize for width in widths]
    word = math.gcd(4, *sizes)
    return np.dtype(f"u{word}"), [size // word for size in sizes]


def copy(team: Team, source: Row, destination: Row, width: int | None = None) -> None:
    for at in team.sweep(width, prefetch=[source, destination]):
        destination[at] = source[at]


@kernel(SPLIT_QKV)
def split_qkv(site: Site, x: jax.Array, *, q_dim: int, kv_dim: int) -> list[jax.Array]:
    dims = q_dim, kv_dim, kv_dim
    word, widths = in_words(x.dtype, *dims)

    def body(team: Team, x: b.Buffer, *parts: b.Buffer) -> None:
        source = Row(x.view(word), team.index * sum(widths))
        for part, width in zip(parts, widths, strict=True):
            copy(team, source, team.output(part.view(word), width=width), width)
            source = source.after(width)

    teams = Teams(site, row_count(x), max(widths), word, aligned_to=widths)
    return teams.launch("split_qkv", body, [x], [like(x, width=dim) for dim in dims])


@kernel(TRANSPOSE_HEAD_TO_TOKEN)
def swap_leading_axes(site: Site, x: jax.Array) -> jax.Array:
    outer, inner, dim = x.shape
    word, (width,) = in_words(x.dtype, dim)

    def body(team: Team, x: b.Buffer, result: b.Buffer) -> None:
        swapped = team.index % inner * outer + team.index // inner
        copy(team, team.row(x.view(word)), team.output(result.view(word), swapped))

    teams = Teams(site, outer * inner, width, word)
    return teams.launch("swap_leading_axes", body, [x], [Tensor.of((inner, outer, dim), x.dtype)])[0]


@kernel(EMBEDDING_LOOKUP)
def embedding_lookup(site: Site, table: Any, ids: jax.Array, *, dtype: str) -> jax.Array:
    if isinstance(table, AffineWeight):
        raise DeclinedError("the table is quantized")
    (vocabulary, dim), wanted = table.shape, parse_dtype(dtype)
    converts = wanted != table.dtype
    word, (width,) = (table.dtype, [dim]) if converts else in_words(table.dtype, dim)

    def body(team: Team, table: b.Buffer, ids: b.Buffer, result: b.Buffer) -> None:
        token = b.as_index(b.clamp(ids[team.index], 0, vocabulary - 1))
        copy(team, team.row(table.view(word), token), team.output(result if converts else result.view(word)))

    teams = Teams(site, ids.size, width, word)
    return teams.launch("embedding_lookup", body, [table, ids], [Tensor.of((*ids.shape, dim), wanted)])[0]
