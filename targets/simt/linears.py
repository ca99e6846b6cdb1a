"""The linear layers: dense, affine and W8A8."""

from collections.abc import Sequence
from typing import Any

import jax

from quiree.ops.affine import AFFINE_LINEAR
from quiree.ops.dense import LINEAR
from quiree.ops.w8a8 import QUANTIZED_MATMUL, quantize_tensor
from quiree.runtime.dtypes import F32, I32
from quiree.runtime.quantized import AffineWeight
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets.common.kv_formats import step_for
from quiree.targets.simt.matmul import multiply
from quiree.targets.simt.matrices import Affine, Dense, Int8Words
from quiree.targets.simt.product import Choice, Epilogue, Product
from quiree.targets.simt.tiles import Tile
from quiree.targets.simt.workgroups import launch_items
from quiree.targets.variant import Site, kernel

_ROUNDED_AT_ONCE = 8


def _result(x: Any, n: int) -> Tensor:
    return Tensor.of((*x.shape[:-1], n), x.dtype)


@kernel(LINEAR)
def linear(site: Site, x: Any, weight: Any) -> jax.Array:
    return multiply(site, Product(Dense(x), [Dense(weight)], _result(x, len(weight))))


@kernel(AFFINE_LINEAR)
def affine_linear(
    site: Site, x: Any, weight: AffineWeight, matrix_index: Any, *, activations: str | None
) -> jax.Array:
    inputs = round_to_int8(site, x, weight.group_size) if activations else x
    choice = Choice(matrix_index, weight.matrices) if weight.matrices > 1 else Choice()
    return multiply(site, Product(Dense(inputs), [Affine(weight)], _result(x, weight.n), choice=choice))


def round_to_int8(site: Site, x: Any, group_size: int) -> jax.Array:
    """f32. A dispatch of its own, or every workgroup of the matmul would repeat these divisions."""
    k, lanes = x.shape[-1], _ROUNDED_AT_ONCE

    def body(row: b.Value, item: b.Value, source: b.Buffer, rounded: b.Buffer) -> None:
        at, largest = row * k + item * lanes, b.Variable(0, I32)
        for column in b.loop(0, group_size, lanes):
            magnitudes = b.magnitude_bits(source.load(at - at % group_size + column, lanes))
            largest.set(b.maximum(largest, magnitudes.reduce(b.maximum)))
        step = step_for(largest.bitcast(F32), 127)
        rounded.store(at, b.round_even(b.divide(source.load(at, lanes), step)) * step)

    return launch_items(site, "round_to_int8", x.size // k, k // lanes, body, [x], Tensor.of(x.shape, F32))


@kernel(QUANTIZED_MATMUL)
def quantized_matmul(
    site: Site, x: Any, w_q: Any, w_scale: Any, *, x_q_dtype: str | None, blocks: Sequence[int] | None
) -> jax.Array:
    def scaled(
        sums: Sequence[b.Value], row: b.Value, column: b.Value, of_w: b.Buffer, of_x: b.Buffer | None
    ) -> b.Value:
        return (sums[0] if of_x is None else sums[0].to(F32) * of_x[row]) * of_w[column]

    inputs, x_scale = quantize_tensor(x, dtype=x_q_dtype) if x_q_dtype else (x, None)
    matrix, per_column = (Int8Words, 4) if x_q_dtype == "int8" else (Dense, 1)
    product = Product(
        matrix(inputs), [matrix(w_q)], _result(x, len(w_q)), epilogue=Epilogue(scaled, (w_scale, x_scale))
    )
    return multiply(site, product, Tile(blocks[0], blocks[1], blocks[2] // per_column) if blocks else None)
