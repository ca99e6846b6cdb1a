"""Looks up rows of an affine-quantized table."""

from typing import Any

import jax

from quiree.ops.embedding import EMBEDDING_LOOKUP
from quiree.runtime.quantized import AffineWeight
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets.simt.matrices import Affine
from quiree.targets.simt.workgroups import launch_items
from quiree.targets.variant import DeclinedError, Site, kernel


@kernel(EMBEDDING_LOOKUP)
def embedding_lookup(site: Site, table: Any, ids: Any, *, dtype: str) -> jax.Array:
    if not isinstance(table, AffineWeight):
        raise DeclinedError("the table is not quantized")
    matrix, run = Affine(table), Affine.run

    def body(token: b.Value, item: b.Value, rows: b.Buffer, *buffers: b.Buffer) -> None:
        *weight, result = buffers
        values = matrix.reader(*weight)(b.as_index(b.clamp(rows[token], 0, table.n - 1)), 1, item * run, run)
        result.store(token * table.k + item * run, b.stack([values[column] for column in range(run)]))

    result = Tensor.of((*ids.shape, table.k), dtype)
    return launch_items(
        site, "affine_embedding", ids.size, table.k // run, body, [ids, *matrix.arrays], result
    )
