"""The fused linears, as prologues and epilogues of a product."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from quiree.ops.fused import GATED_LINEAR, LINEAR_RESIDUAL, NORM_QKV
from quiree.runtime.dtypes import F32
from quiree.runtime.quantized import AffineWeight
from quiree.targets import builder as b
from quiree.targets.common.norms import inverse_rms
from quiree.targets.common.rows import like, row_count
from quiree.targets.simt.inputs import prepared, rounding_group
from quiree.targets.simt.matmul import multiply, multiply_each
from quiree.targets.simt.matrices import Affine, Dense, Reader, Run
from quiree.targets.simt.product import Epilogue, Product, Prologue, Span, gating
from quiree.targets.variant import Site, kernel

_READ_AT_ONCE = 8
_FOLDED = 8


def _normalized(eps: float, k: int, read: Reader, span: Span, norm: b.Buffer) -> Reader:
    squares, thread, terms = b.Variable(), b.thread(), b.scratch(span.threads + _FOLDED, F32)
    for column in b.loop(thread * _READ_AT_ONCE, k, span.threads * _READ_AT_ONCE):
        values = read(0, 1, column, _READ_AT_ONCE)
        for at in range(_READ_AT_ONCE):
            squares.set(b.fma(values[at], values[at], squares))
    terms[thread] = squares
    b.barrier()
    with b.when(thread < _FOLDED):
        folded = b.Variable()
        for other in b.loop(thread, span.threads, _FOLDED):
            folded += terms[other]
        terms[span.threads + thread] = folded
    b.barrier()
    factor = inverse_rms(b.stack([terms[span.threads + at] for at in range(_FOLDED)]).sum(), k, eps)
    read_norm = Dense(jax.ShapeDtypeStruct((k,), norm.dtype)).reader(norm)

    def read_normalized(row: b.Index, rows: int, first: b.Index, count: int) -> Run:
        values, weights = read(row, rows, first, count), read_norm(0, 1, first, count)
        return Run([values[at] * factor * weights[at] for at in range(count)])

    return read_normalized


def _inputs(
    site: Site, x: Any, norm: Any, eps: float, weights: Sequence[Any], activations: str | None
) -> tuple[Dense, Prologue]:
    # Every workgroup repeats a prologue. With more rows, a norm is better off in a dispatch of its own.
    if norm is not None and row_count(x) == 1 and not rounding_group(weights, activations):
        return Dense(x), Prologue(functools.partial(_normalized, eps, x.shape[-1]), [norm])
    return Dense(prepared(site, x, weights, activations, norm, eps)), Prologue()


def _matrix(weight: Any) -> tuple[Affine | Dense, int]:
    return (Affine(weight), weight.n) if isinstance(weight, AffineWeight) else (Dense(weight), len(weight))


def _adding(n: int, bias: Any, residual: Any = None) -> Epilogue:
    def add(
        sums: Sequence[b.Value],
        row: b.Value,
        column: b.Value,
        bias: b.Buffer | None,
        residual: b.Buffer | None,
    ) -> b.Value:
        biased = sums[0] if bias is None else sums[0] + bias[column]
        return biased if residual is None else biased + residual[row * n + column]

    return Epilogue(add, [bias, residual])


@kernel(NORM_QKV)
def norm_qkv(
    site: Site,
    x: Any,
    norm: Any,
    weights: Sequence[Any],
    biases: Sequence[Any],
    *,
    eps: float,
    activations: str | None,
) -> list[jax.Array]:
    rows, prologue = _inputs(site, x, norm, eps, weights, activations)
    products = [
        Product(rows, [matrix], like(x, width=n), prologue, _adding(n, bias))
        for (matrix, n), bias in zip(map(_matrix, weights), biases, strict=True)
    ]
    return multiply_each(site, products)


@kernel(GATED_LINEAR)
def gated_linear(
    site: Site, x: Any, gate: Any, up: Any, norm: Any, *, eps: float, activation: str, activations: str | None
) -> jax.Array:
    rows, prologue = _inputs(site, x, norm, eps, [gate, up], activations)
    (gates, n), (ups, _) = _matrix(gate), _matrix(up)
    return multiply(site, Product(rows, [gates, ups], like(x, width=n), prologue, gating(activation)))


@kernel(LINEAR_RESIDUAL)
def linear_residual(
    site: Site, x: Any, weight: Any, residual: Any, bias: Any, *, activations: str | None
) -> jax.Array:
    (rows, prologue), (matrix, n) = _inputs(site, x, None, 0.0, [weight], activations), _matrix(weight)
    return multiply(site, Product(rows, [matrix], like(residual), prologue, _adding(n, bias, residual)))
