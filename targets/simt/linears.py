"""The linear layers: dense, affine and W8A8."""

from collections.abc import Sequence
from typing import Any

import jax

from quiree.ops.affine import AFFINE_LINEAR
from quiree.ops.dense import LINEAR
from quiree.ops.w8a8 import QUANTIZED_MATMUL, quantize_tensor
from quiree.runtime.dtypes import F32
from quiree.runtime.quantized import AffineWeight
from quiree.targets import builder as b
from quiree.targets.common.rows import like
from quiree.targets.simt.inputs import prepared
from quiree.targets.simt.matmul import multiply
from quiree.targets.simt.matrices import Affine, Dense, Int8Words
from quiree.targets.simt.product import Choice, Epilogue, Product
from quiree.targets.simt.tiles import Tile
from quiree.targets.variant import Site, kernel


@kernel(LINEAR)
def linear(site: Site, x: Any, weight: Any) -> jax.Array:
    return multiply(site, Product(Dense(x), [Dense(weight)], like(x, width=len(weight))))


@kernel(AFFINE_LINEAR)
def affine_linear(
    site: Site, x: Any, weight: AffineWeight, matrix_index: Any, *, activations: str | None
) -> jax.Array:
    inputs = prepared(site, x, [weight], activations)
    choice = Choice(matrix_index, weight.matrices) if weight.matrices > 1 else Choice()
    return multiply(site, Product(Dense(inputs), [Affine(weight)], like(x, width=weight.n), choice=choice))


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
        matrix(inputs), [matrix(w_q)], like(x, width=len(w_q)), epilogue=Epilogue(scaled, (w_scale, x_scale))
    )
    return multiply(site, product, Tile(blocks[0], blocks[1], blocks[2] // per_column) if blocks else None)
