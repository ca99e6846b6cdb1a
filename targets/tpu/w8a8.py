"""`quantized_matmul`: blocks of outputs are summed over K in VMEM."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from quiree.ops.w8a8 import QUANTIZED_MATMUL
from quiree.runtime.dtypes import BF16, F32, I8, I32
from quiree.runtime.errors import CompileError
from quiree.runtime.integers import round_up
from quiree.targets.tpu import chips
from quiree.targets.tpu.chips import LANES
from quiree.targets.tpu.kv_formats import QUANTIZER_COPIES, quantize_block
from quiree.targets.tpu.launch import Window, contract, launch, pad_columns, without_f16
from quiree.targets.variant import DeclinedError, Site, kernel

# So many products of int8 codes have an exact sum in f32.
_EXACT_TERMS = 1024


@kernel(QUANTIZED_MATMUL)
def quantized_matmul(
    site: Site,
    x: jax.Array,
    w_q: jax.Array,
    w_scale: jax.Array,
    *,
    x_q_dtype: str | None,
    blocks: Sequence[int] | None,
) -> jax.Array:
    rows = without_f16(x).reshape(-1, x.shape[-1])
    attempt = functools.partial(_in_blocks, site, rows, w_q, w_scale.astype(F32)[None], x_q_dtype)
    if blocks is None:
        result = chips.first_that_fits(attempt, _default_blocks(len(rows), *w_q.shape))
    else:
        try:
            result = attempt(blocks)
        except DeclinedError as reason:
            raise CompileError(
                f"quantized_matmul: blocks is {tuple(blocks)}, which {site.variant.name} can't use: "
                f"{reason}. Leave it out, or give multiples of (32, 128, 128) that fit"
            ) from None
    return result.reshape(*x.shape[:-1], -1).astype(x.dtype)


def _default_blocks(m: int, n: int, k: int) -> list[tuple[int, ...]]:
    """The depth divides K where it can, as padding copies the weight."""
    padded = round_up(k, LANES)
    depth = max(size for size in range(LANES, 4096 + 1, LANES) if padded % size == 0)
    return [
        (rows, min(max(2 * rows, LANES) if shrunk else 1024, round_up(n, LANES)), depth)
        for rows in chips.row_blocks(m, I8)
        for shrunk in (False, True)
    ]


def _in_blocks(
    site: Site, x: jax.Array, w_q: jax.Array, w_scale: jax.Array, format: str | None, blocks: Sequence[int]
) -> jax.Array:
    (m, k), n, (rows, columns, depth) = x.shape, len(w_q), blocks
    grid = pl.cdiv(m, rows), pl.cdiv(n, columns), pl.cdiv(k, depth)
    # Rows past the end of an array reach only results that are dropped, but columns would be summed.
    x, w_q = pad_columns(x, depth), pad_columns(w_q, depth)
    codes = w_q.dtype
    # bf16 holds every int8 and fp8 code.
    operand = x.dtype if not format else codes if chips.chip(site).is_matmul_supported(codes, codes) else BF16
    total = I32 if format == "int8" else F32

    def product(left: jax.Array, right: jax.Array) -> jax.Array:
        left, right = (a if a.dtype == operand else a.astype(F32).astype(operand) for a in (left, right))
        run = _EXACT_TERMS if total == I32 and operand != I8 else depth
        runs = (slice(start, start + run) for start in range(0, depth, run))
        parts = (contract("mk,nk->mn", left[:, at], right[:, at]).astype(total) for at in runs)
        return functools.reduce(jnp.add, parts)

    def body(source: Any, weights: Any, scales: Any, result: Any, sums: Any, *quantized: Any) -> None:
        step = pl.program_id(2)

        @pl.when(step == 0)
        def start() -> None:
            sums[...] = jnp.zeros(sums.shape, total)

        if format:
            x_codes, x_scales = quantized

            @pl.when((pl.program_id(1) == 0) & (step == 0))
            def quantize() -> None:
                x_codes[...], x_scales[...] = quantize_block(source[...], format)

            left = x_codes[:, pl.ds(pl.multiple_of(step * depth, depth), depth)]
        else:
            left = source[...]
        sums[...] += product(left, weights[...])

        @pl.when(step == grid[2] - 1)
        def finish() -> None:
            values = sums[...].astype(F32) * x_scales[...] if format else sums[...]
            result[...] = (values * scales[...]).astype(result.dtype)

    scratch = [pltpu.VMEM((rows, columns), total)]
    temporaries = math.prod(blocks[1:]) * 4 + 2 * chips.vmem_bytes((rows, columns), F32)
    if format:
        # A row has one scale, so all of it is quantized at once, and kept for every block of outputs.
        whole = rows, x.shape[1]
        source = Window(x, whole, lambda row, column, step: (row, 0))
        scratch += [pltpu.VMEM(whole, codes), pltpu.VMEM((rows, 1), F32)]
        temporaries += QUANTIZER_COPIES * chips.vmem_bytes(whole, F32)
        chips.check_block((rows, depth), x.shape, codes)
    else:
        source = Window(x, (rows, depth), lambda row, column, step: (row, step))
    inputs = [
        source,
        Window(w_q, (columns, depth), lambda row, column, step: (column, step)),
        Window(w_scale, (1, columns), lambda row, column, step: (0, column)),
    ]
    output = Window(
        jax.ShapeDtypeStruct((m, n), x.dtype), (rows, columns), lambda row, column, step: (row, column)
    )
    return launch(
        site,
        "quantized_matmul",
        body,
        grid,
        inputs,
        [output],
        parallel_axes=1 if format else 2,
        scratch=scratch,
        temporaries=temporaries,
    )[0]
