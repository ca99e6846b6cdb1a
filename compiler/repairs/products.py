"""Matmuls and convolutions. IREE sums in the result's own type, and on a GPU often fails to compile."""

import math
from typing import Any

import jax

from quiree.compiler.repairs import kernels
from quiree.compiler.repairs.kernels import THREADS, Array
from quiree.compiler.repairs.rewriting import (
    FP8_ELEMENT,
    Repair,
    cast,
    element,
    named,
    substitute,
    suit_kernels,
    widen,
    widen_results,
)
from quiree.compiler.stablehlo import Editor, dimension_numbers, spec_of
from quiree.compiler.windows import keep_apart
from quiree.runtime.dtypes import BOOL, F32, I32, is_float
from quiree.runtime.integers import ceil_div
from quiree.targets import builder as b

_TILE = 16
# A side's batch axes, then the axes that are summed over.
_Axes = tuple[tuple[int, ...], tuple[int, ...]]


def _tiled_dot(
    backend: b.Backend, sides: tuple[_Axes, _Axes], result: Any, lhs: jax.Array, rhs: jax.Array
) -> jax.Array:
    """A workgroup makes one tile of the result, from tiles of both sides in its memory."""
    batches, depth = (math.prod(lhs.shape[axis] for axis in axes) for axes in sides[0])
    rows, columns = (side.size // batches // depth for side in (lhs, rhs))
    down, across = ceil_div(rows, _TILE), ceil_div(columns, _TILE)
    wide = F32 if is_float(result.dtype) else I32

    def body(left: Array, right: Array, out: Array) -> None:
        group, high, low = kernels.workgroup(), b.thread() // _TILE, b.thread() % _TILE
        batch = b.minimum(group // (down * across), batches - 1)
        corner = group // across % down * _TILE, group % across * _TILE
        # One spare column keeps a tile's rows in different banks.
        tiles, total = [b.scratch(_TILE * (_TILE + 1), wide) for _ in sides], b.Variable(0, wide)
        for start in b.loop(0, depth, _TILE):
            for side, (batched, summed), first, tile in zip((left, right), sides, corner, tiles, strict=True):
                free = side.other_axes(*batched, *summed)
                line, step = (high, low) if len(side.shape) - 1 in summed else (low, high)
                at = side.offset(batched, batch) + side.offset(
                    free, b.minimum(first + line, side.count(free) - 1)
                )
                value = side[at + side.offset(summed, b.minimum(start + step, depth - 1))]
                tile[line * (_TILE + 1) + step] = b.where(start + step < depth, value.to(wide), 0)
            b.barrier()
            for offset in range(_TILE):
                total += tiles[0][high * (_TILE + 1) + offset] * tiles[1][low * (_TILE + 1) + offset]
            b.barrier()
        row, column = corner[0] + high, corner[1] + low
        with b.when((row < rows) & (column < columns) & (group < batches * down * across)):
            out[(batch * rows + row) * columns + column] = total.differs(0) if result.dtype == BOOL else total

    return kernels.launch("matmul", backend, batches * down * across * THREADS, body, [lhs, rhs], [result])[0]


def _zeros(result: Any, *operands: jax.Array) -> jax.Array:
    return jax.numpy.zeros(result.shape, result.dtype)


def _any_product(numbers: Any, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    return jax.lax.dot_general(lhs.astype(I32), rhs.astype(I32), numbers) != 0


def _sum_widely(editor: Editor, product: Any) -> None:
    """Leaves the product to IREE, in the types that it gets right."""
    for position, operand in enumerate(list(product.operands)):
        if element(operand).startswith("u") and element(operand) != element(product.result):
            product.operands[position] = cast(editor, operand, spec_of(product.result).dtype, product)
    widen(editor, product, [FP8_ELEMENT])
    widen_results(editor, product)


def _repair_dot(editor: Editor, dot: Any, backend: b.Backend) -> None:
    numbers = dimension_numbers(dot.attributes["dot_dimension_numbers"])
    summed, batched = (
        tuple(tuple(numbers.get(f"{side}_{role}_dimensions", ())) for side in ("lhs", "rhs"))
        for role in ("contracting", "batching")
    )
    if any(0 in operand.type.shape for operand in dot.operands):
        substitute(editor, dot, _zeros, spec_of(dot.result))
    elif backend != "cpu" and suit_kernels([*dot.operands, dot.result]):
        substitute(
            editor, dot, _tiled_dot, backend, tuple(zip(batched, summed, strict=True)), spec_of(dot.result)
        )
    elif element(dot.result) == "i1":
        substitute(editor, dot, _any_product, (summed, batched))
    else:
        _sum_widely(editor, dot)


def _repair_convolution(editor: Editor, convolution: Any, backend: b.Backend) -> None:
    widen(editor, convolution)
    _sum_widely(editor, convolution)
    # IREE would fold the casts back in, and then fail on a grouped convolution's mixed types.
    for position in (0, 1):
        keep_apart(convolution, position)


REPAIRS: list[Repair] = [(named("dot_general"), _repair_dot), (named("convolution"), _repair_convolution)]
