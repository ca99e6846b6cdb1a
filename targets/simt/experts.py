"""The expert projections. They read only the experts that were chosen."""

from typing import Any

import jax
import jax.numpy as jnp

from quiree.ops.experts import EXPERT_GATE, EXPERT_REDUCE, GATHER_QMM
from quiree.runtime.quantized import AffineWeight
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets.simt.matmul import multiply
from quiree.targets.simt.matrices import Affine, Dense, Reader, Run
from quiree.targets.simt.product import Choice, Product, Prologue, Span, gating
from quiree.targets.variant import Site, kernel


@kernel(GATHER_QMM)
def gather_qmm(site: Site, x: Any, weight: AffineWeight, experts: Any) -> jax.Array:
    result = Tensor.of((*experts.shape, weight.n), jnp.promote_types(x.dtype, weight.scales.dtype))
    choice = Choice(experts, weight.matrices, repeats=experts.shape[1] if x.ndim == 2 else 1)
    return multiply(site, Product(Dense(x), [Affine(weight)], result, choice=choice))


@kernel(EXPERT_GATE)
def expert_gate(
    site: Site, x: Any, gate: AffineWeight, up: AffineWeight, experts: Any, *, activation: str
) -> jax.Array:
    result, weights = Tensor.of((*experts.shape, gate.n), x.dtype), [Affine(gate), Affine(up)]
    choice = Choice(experts, gate.matrices, repeats=experts.shape[1])
    return multiply(
        site,
        Product(Dense(x), weights, result, epilogue=gating(activation), choice=choice),
    )


@kernel(EXPERT_REDUCE)
def expert_reduce(site: Site, h: Any, down: AffineWeight, experts: Any, routes: Any) -> jax.Array:
    def weighted(read: Reader, span: Span, weights: b.Buffer) -> Reader:
        def read_weighted(row: b.Index, rows: int, first: b.Index, count: int) -> Run:
            values, route = read(row, rows, first, count), weights[row]
            return Run([values[column] * route for column in range(count)])

        return read_weighted

    result = Tensor.of((len(h), down.n), h.dtype)
    choice = Choice(experts, down.matrices, parts=experts.shape[1])
    return multiply(
        site, Product(Dense(h), [Affine(down)], result, prologue=Prologue(weighted, [routes]), choice=choice)
    )
