"""The one matmul.

It computes the transpose, `weight @ x.T`: Hopper takes the left operand from registers, where a weight is
decoded, and lets the right one be as narrow as a few tokens.
"""

import triton
import triton.language as tl

from quiree.targets.cuda.arguments import Epilogue, Routing, Weight
from quiree.targets.cuda.device.numbers import (
    LOG2_E,
    clamp,
    computed_once,
    converted,
    live_rows,
    load_unless,
    pick,
)
from quiree.targets.cuda.device.weights import read_weight

# A tile takes so many rows from a gate, then the same rows from its up, since a thread holds rows 8 apart.
_GATE_RUN = tl.constexpr(8)


@triton.jit
def _activated(gates: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    """GELU's `(1 + tanh(u)) / 2` is `sigmoid(2u)`, which does not cancel for negative u."""
    argument = gates if activation == "silu" else gates * 1.5957691216057308 * (1 + 0.044715 * gates * gates)
    return gates / (1 + tl.exp2(argument * -LOG2_E))


@triton.jit
def _place(block: tl.tensor, c: tl.constexpr) -> tl.tuple:
    """Which result a block of columns belongs to, that result's width, and the block's number in it."""
    number = 0
    for at in tl.static_range(1, len(c.widths)):
        number += (block >= c.first_blocks[at]).to(tl.int32)
    return number, pick(c.widths, number), block - pick(c.first_blocks, number)


@triton.jit
def _weight_rows(weights: tl.tuple, block: tl.tensor, matrix: tl.tensor, c: tl.constexpr) -> tl.tuple:
    """The weight and its row for each row of a tile. Past the last row, that one stands in."""
    number, n, own_block = _place(block, c)
    places = tl.arange(0, c.columns)[:, None]
    if c.activation is None:
        rows = own_block * c.columns + places
    else:
        number = places // _GATE_RUN % 2
        rows = own_block * (c.columns // 2) + places // (2 * _GATE_RUN) * _GATE_RUN + places % _GATE_RUN
    data = pick([weight.data for weight in weights], number)
    weight = Weight(
        # Triton forgets that pointers are aligned when each row picks its own.
        data if c.activation is None else tl.multiple_of(data, [16, 16]),
        pick([weight.scales for weight in weights], number),
        pick([weight.offsets for weight in weights], number),
    )
    return weight, matrix * n + tl.minimum(rows, n - 1)


@triton.jit
def _finish(
    sums: tl.tensor,
    rows: tl.tensor,
    kept: tl.tensor,
    block: tl.tensor,
    epilogue: Epilogue,
    results: tl.tuple,
    c: tl.constexpr,
) -> None:
    values = sums.to(tl.float32)
    if c.activation is not None:
        runs = values.reshape(c.columns // (2 * _GATE_RUN), 2, _GATE_RUN, c.tokens)
        gates, ups = runs.permute(0, 2, 3, 1).split()
        values = (_activated(gates, c.activation) * ups).reshape(c.columns // 2, c.tokens)
    number, n, own_block = _place(block, c)
    columns = own_block * values.shape[0] + tl.arange(0, values.shape[0])
    at, inside = rows[None, :] * n + columns[:, None], kept[None, :] & (columns[:, None] < n)
    if epilogue.row_scales is not None:
        values *= tl.load(epilogue.row_scales + rows, kept, 0.0)[None, :]
    if epilogue.column_scales is not None:
        values *= tl.load(epilogue.column_scales + columns, columns < n, 0.0).to(tl.float32)[:, None]
    if epilogue.biases is not None:
        values += tl.load(pick(epilogue.biases, number) + columns, columns < n, 0.0).to(tl.float32)[:, None]
    if epilogue.residual is not None:
        values += tl.load(epilogue.residual + at, inside, 0.0).to(tl.float32)
    tl.store(pick(results, number) + at, values, inside)


@triton.jit
def _add_product(sums: tl.tensor, weight: tl.tensor, x: tl.tensor, c: tl.constexpr) -> tl.tensor:
    # An f32 is split into two bf16s, which keep 16 of its bits and all of its range.
    precision: tl.constexpr = "bf16x3" if c.dtype == tl.float32 else None
    if c.dtype == tl.float8e4nv:
        # The fp8 tensor cores keep about 14 bits of a sum, so they only get short ones.
        return sums + tl.dot(weight, x, max_num_imprecise_acc=c.depth)
    elif c.weight_on_right:
        return tl.dot(x.T, weight.T, sums.T, input_precision=precision, out_dtype=sums.dtype).T
    else:
        return tl.dot(weight, x, sums, input_precision=precision, out_dtype=sums.dtype)


@triton.jit
def tensor_core_matmul(
    live: tl.tensor,
    x: tl.tensor,
    weights: tl.tuple,
    routing: Routing,
    epilogue: Epilogue,
    results: tl.tuple,
    c: tl.constexpr,
) -> None:
    """The grid is (tiles of rows in a band, blocks of columns, bands * splits)."""
    tile = tl.program_id(2) // c.splits * tl.num_programs(0) + tl.program_id(0)
    block, split = tl.program_id(1), tl.program_id(2) % c.splits
    if routing.tiles is not None:
        matrix = tl.load(routing.tiles + 3 * tile)
        first, stop = tl.load(routing.tiles + 3 * tile + 1), tl.load(routing.tiles + 3 * tile + 2)
    else:
        matrix = 0 if routing.index is None else clamp(tl.load(routing.index), 0, c.matrices - 1)
        first, stop = tile * c.tokens, live_rows(live, c.rows, c.bucket)
    if first >= stop:
        return

    # Past the last row, that one stands in, so that no load needs a mask for it.
    places = first + tl.arange(0, c.tokens)
    rows, kept = tl.minimum(places, stop - 1), places < stop
    if routing.order is not None:
        rows = tl.load(routing.order + rows)
    weight, weight_rows = _weight_rows(weights, block, matrix, c)

    sums = tl.zeros((c.columns, c.tokens), tl.int32 if c.dtype == tl.int8 else tl.float32)
    steps: tl.constexpr = (c.k + c.depth - 1) // c.depth
    for step in range(split * steps // c.splits, (split + 1) * steps // c.splits):
        start = step * c.depth
        depths = start + tl.arange(0, c.depth)[:, None]
        inputs = load_unless(
            x + (rows // c.repeats * c.k)[None, :] + depths, depths < c.k, c.k % c.depth == 0
        )
        if c.dtype == tl.float32:
            inputs = inputs.to(tl.float32)
        elif inputs.dtype != c.dtype:
            inputs = computed_once(converted(inputs, c.dtype))
        sums = _add_product(sums, read_weight(weight, weight_rows, start, c), inputs, c)

    if c.partial_width:
        tl.store(results[0] + _partial_at(rows * c.splits + split, block, c), sums, kept[None, :])
    else:
        _finish(sums, rows, kept, block, epilogue, results, c)


@triton.jit
def _partial_at(parts: tl.tensor, block: tl.tensor, c: tl.constexpr) -> tl.tensor:
    return parts[None, :] * c.partial_width + (block * c.columns + tl.arange(0, c.columns))[:, None]


@triton.jit
def sum_parts(
    live: tl.tensor, partials: tl.tensor, epilogue: Epilogue, results: tl.tuple, c: tl.constexpr
) -> None:
    """Adds up each row's splits of K, and its experts, always in the same order."""
    rows, block = tl.program_id(0) * c.tokens + tl.arange(0, c.tokens), tl.program_id(1)
    kept = rows < live_rows(live, c.result_rows, c.bucket)
    parts: tl.constexpr = c.rows // c.result_rows * c.splits
    sums = tl.zeros((c.columns, c.tokens), partials.dtype.element_ty)
    for part in tl.range(parts, loop_unroll_factor=min(parts, 8)):
        at = _partial_at(rows * parts + part, block, c)
        terms = tl.load(partials + at, kept[None, :], 0)
        if epilogue.routes is not None:
            routes = tl.load(epilogue.routes + (rows * parts + part) // c.splits, kept, 0.0)
            terms *= routes.to(tl.float32)[None, :]
        sums += terms
    _finish(sums, rows, kept, block, epilogue, results, c)
