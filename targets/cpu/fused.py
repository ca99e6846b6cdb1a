"""The fused linears on the CPU: a norm while rows are prepared, and the rest as sums are stored."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from quiree.ops.fused import GATED_LINEAR, LINEAR_RESIDUAL, NORM_QKV
from quiree.runtime.arrays import PackedWeight
from quiree.runtime.dtypes import F32
from quiree.targets import builder as b
from quiree.targets.activations import ACTIVATIONS
from quiree.targets.common.norms import inverse_rms
from quiree.targets.common.rows import row_count
from quiree.targets.cpu import cpu_variant
from quiree.targets.cpu.affine import AffineMatrix
from quiree.targets.cpu.dense import DenseMatrix
from quiree.targets.cpu.matmul import LoadRow, Matrix, Projection, Spot, as_stored, matmul
from quiree.targets.cpu.routing import OneMatrix
from quiree.targets.variant import DeclinedError, Site, kernel

_SUM_LANES = 32


def _matrices(site: Site, x: jax.Array, weights: Sequence[Any], activations: str | None) -> list[Matrix]:
    variant, rows = cpu_variant(site), row_count(x)
    widest = max(getattr(weight, "bits", 0) for weight in weights)
    matrices: list[Matrix] = [
        AffineMatrix(variant, weight, rows, activations, widest)
        if isinstance(weight, PackedWeight)
        else DenseMatrix(variant, weight, x.dtype, rows)
        for weight in weights
    ]
    if len({matrix.form for matrix in matrices}) > 1:
        raise DeclinedError("its weights differ in their kind or group size")
    # They share prepared rows, which have room for the first one's blocks.
    for matrix in matrices:
        matrix.tiling = matrices[0].tiling
    return matrices


def _normed(eps: float, row: b.Index, k: int, x: b.Buffer, norm: b.Buffer) -> LoadRow:
    load, squares, whole = as_stored(row, k, x), b.Variable(0.0, F32, _SUM_LANES), k - k % _SUM_LANES

    def add(values: b.Value) -> None:
        squares.set(b.fma(values, values, squares))

    for column in b.loop(0, whole, _SUM_LANES):
        add(load(column, _SUM_LANES, None))
    if whole < k:
        add(load(whole, _SUM_LANES, k - whole))
    factor = inverse_rms(squares.sum(), k, eps)
    return lambda column, lanes, count: b.rounded(
        load(column, lanes, count) * factor * norm.load(column, lanes, count=count), x.dtype
    )


def _run(
    site: Site, name: str, x: jax.Array, norm: jax.Array | None, eps: float, projections: Sequence[Projection]
) -> list[jax.Array]:
    read_row: Callable[..., LoadRow] = as_stored if norm is None else functools.partial(_normed, eps)
    results = matmul(
        name, [x] if norm is None else [x, norm], projections, OneMatrix(site, row_count(x)), read_row
    )
    return [result.reshape(*x.shape[:-1], -1) for result in results]


def _add(spot: Spot, sums: b.Value, bias: b.Buffer | None, residual: b.Buffer | None = None) -> b.Value:
    biased = sums if bias is None else sums + spot.of_columns(bias)
    return biased if residual is None else biased + spot.of_result(residual)


@kernel(NORM_QKV)
def norm_qkv(
    site: Site,
    x: jax.Array,
    norm: jax.Array,
    weights: Sequence[Any],
    biases: Sequence[Any],
    *,
    eps: float,
    activations: str | None,
) -> list[jax.Array]:
    pairs = zip(_matrices(site, x, weights, activations), biases, strict=True)
    return _run(
        site,
        "norm_qkv",
        x,
        norm,
        eps,
        [Projection([matrix], x.dtype, _add, [bias]) for matrix, bias in pairs],
    )


@kernel(GATED_LINEAR)
def gated_linear(
    site: Site,
    x: jax.Array,
    gate: Any,
    up: Any,
    norm: jax.Array | None,
    *,
    eps: float,
    activation: str,
    activations: str | None,
) -> jax.Array:
    def gated(spot: Spot, gates: b.Value, ups: b.Value) -> b.Value:
        return ACTIVATIONS[activation](gates) * ups

    return _run(
        site, "gated", x, norm, eps, [Projection(_matrices(site, x, [gate, up], activations), x.dtype, gated)]
    )[0]


@kernel(LINEAR_RESIDUAL)
def linear_residual(
    site: Site,
    x: jax.Array,
    weight: Any,
    residual: jax.Array,
    bias: jax.Array | None,
    *,
    activations: str | None,
) -> jax.Array:
    projection = Projection(_matrices(site, x, [weight], activations), x.dtype, _add, [bias, residual])
    return _run(site, "residual", x, None, 0.0, [projection])[0]
