"""`affine_linear` on the checkpoint's own layout.

Each packed word stays in its lane. Plane p holds the p-th code that starts in each word, and x is
reordered to match, so decoding is shifts and masks on whole registers.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from quiree.ops.affine import AFFINE_LINEAR, round_to_int8
from quiree.runtime.dtypes import F32, I32, U32
from quiree.runtime.integers import ceil_div, round_up
from quiree.runtime.quantized import AffineWeight
from quiree.targets.tpu import chips
from quiree.targets.tpu.chips import LANES
from quiree.targets.tpu.launch import Window, contract, iota, launch, pad_columns, without_f16
from quiree.targets.variant import Site, kernel


@kernel(AFFINE_LINEAR)
def affine_linear(
    site: Site, x: jax.Array, weight: AffineWeight, matrix_index: jax.Array, *, activations: str | None
) -> jax.Array:
    rows = x.reshape(-1, weight.k)
    rows = round_to_int8(rows, weight.group_size) if activations else rows.astype(F32)
    bank = jax.tree.map(lambda part: without_f16(part).reshape(-1, *part.shape[-2:]), weight)
    chosen = jnp.clip(matrix_index, 0, weight.matrices - 1)[None]
    attempt = functools.partial(_in_blocks, site, _planes(rows, weight.bits), bank, chosen)
    sizes = [
        (height, min(width, round_up(weight.n, LANES)))
        for height in chips.row_blocks(len(rows), F32, most=256)
        for width in (512, LANES)
    ]
    return chips.first_that_fits(attempt, sizes).reshape(*x.shape[:-1], -1).astype(x.dtype)


def _planes(x: jax.Array, bits: int) -> jax.Array:
    """[planes, tokens, words], with zeros where a word has no such code. 32 codes fill `bits` words."""
    word = np.arange(bits)
    code = np.array([ceil_div(32 * at, bits) for at in range(bits)]) + np.arange(pl.cdiv(32, bits))[:, None]
    runs = pad_columns(x.reshape(len(x), -1, 32), 33)
    picked = runs[:, :, np.where(code * bits // 32 == word, code, 32)]
    return picked.transpose(2, 0, 1, 3).reshape(len(code), len(x), -1)


def _in_blocks(
    site: Site, planes: jax.Array, bank: AffineWeight, chosen: jax.Array, blocks: tuple[int, int]
) -> jax.Array:
    (count, tokens, words), (rows, columns) = planes.shape, blocks
    bits, groups, group_words = bank.bits, bank.scales.shape[-1], bank.group_size * bank.bits // 32
    # No code crosses the edge of a block.
    depth = math.lcm(LANES, bits)
    grid = pl.cdiv(tokens, rows), pl.cdiv(bank.n, columns), pl.cdiv(words, depth)
    first_bits = (-32 * np.arange(depth, dtype=I32) % bits)[None]

    def body(_: Any, x: Any, packed: Any, scales: Any, offsets: Any, first_bit: Any, result: Any) -> None:
        step = pl.program_id(2)

        @pl.when(step == 0)
        def start() -> None:
            result[...] = jnp.zeros(result.shape, F32)

        # The MXU spreads a group's value over its words. Words past the end of a row get zero.
        within = step * depth + iota((groups, depth), 1) - group_words * iota((groups, depth), 0)
        spread = ((within >= 0) & (within < group_words)).astype(F32)
        scale, offset = (contract("ng,gw->nw", part[...].astype(F32), spread) for part in (scales, offsets))
        word = packed[...]
        following = pltpu.roll(word, depth - 1, 1) if 32 % bits else None

        def add_plane(plane: jax.Array, sums: jax.Array) -> jax.Array:
            shift = jnp.minimum(first_bit[...] + plane * bits, 31).astype(U32)
            codes = word >> shift
            if following is not None:
                codes |= following << 1 << 31 - shift
            weights = (codes & 2**bits - 1).astype(I32).astype(F32) * scale + offset
            return sums + contract("mw,nw->mn", x[plane], weights)

        result[...] = jax.lax.fori_loop(0, count, add_plane, result[...])

    def by_column(array: jax.Array) -> Window:
        return Window(array, (None, columns, groups), lambda row, column, step, at: (at[0], column, 0))

    inputs = [
        Window(pad_columns(planes, depth), (count, rows, depth), lambda row, column, step, _: (0, row, step)),
        Window(bank.packed, (None, columns, depth), lambda row, column, step, at: (at[0], column, step)),
        by_column(bank.scales),
        by_column(bank.offsets),
        Window(jnp.asarray(first_bits), (1, depth), lambda *_: (0, 0)),
    ]
    output = Window(
        jax.ShapeDtypeStruct((tokens, bank.n), F32), (rows, columns), lambda row, column, *_: (row, column)
    )
    values = [(5, columns, depth), (2, rows, columns), (2, groups, depth), (columns, groups)]
    return launch(
        site,
        "affine_linear",
        body,
        grid,
        inputs,
        [output],
        parallel_axes=2,
        scalars=[chosen],
        temporaries=sum(chips.vmem_bytes(shape, F32) for shape in values),
    )[0]
