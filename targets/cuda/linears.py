"""The linear layers on the tensor cores: dense, affine, W8A8, fused and experts."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from quiree.ops.affine import AFFINE_LINEAR
from quiree.ops.dense import LINEAR
from quiree.ops.experts import EXPERT_GATE, EXPERT_REDUCE, GATHER_QMM
from quiree.ops.fused import GATED_LINEAR, LINEAR_RESIDUAL, NORM_QKV
from quiree.ops.w8a8 import QUANTIZED_MATMUL, quantize_tensor
from quiree.runtime.dtypes import BF16, F16, F32, FP8, I8, DType
from quiree.runtime.quantized import AffineWeight
from quiree.runtime.trees import Tensor
from quiree.targets.builder.launch import MAX_BINDINGS
from quiree.targets.common.rows import like, row_count
from quiree.targets.cuda.arguments import Epilogue
from quiree.targets.cuda.product import Product, multiply, storage_of
from quiree.targets.cuda.variant import with_triton
from quiree.targets.simt.inputs import prepared
from quiree.targets.variant import DeclinedError, Site, kernel

# Up to here, the SIMT kernel decodes each weight only once too, and needs no second dispatch.
_FEW_ROWS = 4
# Splitting an f32 weight in two costs about as many instructions as multiplying it by so many rows.
_FEW_F32_ROWS = 16


def _check_rows(rows: int, dtype: DType = BF16) -> None:
    if rows <= (_FEW_F32_ROWS if dtype == F32 else _FEW_ROWS):
        raise DeclinedError(f"{rows} rows are too few for the tensor cores")


def _multiplied_as(x: Any, *weights: Any) -> DType:
    """x's dtype if that holds the weights well enough, and otherwise f32."""

    def holds(weight: Any) -> bool:
        bits, _, stored = storage_of(weight)
        # A bf16 has the range for any scale.
        return stored in (x.dtype, I8, FP8) or (bits is not None and x.dtype == BF16)

    dtype: DType = x.dtype if all(map(holds, weights)) else F32
    _check_rows(row_count(x), dtype)
    return dtype


def _result(x: Any, weight: Any) -> Tensor:
    return like(x, width=weight.n if isinstance(weight, AffineWeight) else len(weight))


@kernel(LINEAR)
def linear(site: Site, x: Any, weight: Any) -> jax.Array:
    return multiply(site, Product(x, [weight], [_result(x, weight)], _multiplied_as(x, weight)))[0]


@kernel(AFFINE_LINEAR)
def affine_linear(
    site: Site, x: Any, weight: AffineWeight, matrix_index: Any, *, activations: str | None
) -> jax.Array:
    dtype, inputs = _multiplied_as(x, weight), prepared(site, x, [weight], activations)
    return multiply(site, Product(inputs, [weight], [_result(x, weight)], dtype, index=matrix_index))[0]


@kernel(QUANTIZED_MATMUL)
def quantized_matmul(
    site: Site, x: Any, w_q: Any, w_scale: Any, *, x_q_dtype: str | None, blocks: Sequence[int] | None
) -> jax.Array:
    if x_q_dtype is None:
        inputs, x_scale, dtype = x, None, _multiplied_as(x, w_q)
    else:
        _check_rows(row_count(x))
        inputs, x_scale = quantize_tensor(x, dtype=x_q_dtype)
        # Only a bf16 result hides how coarsely fp8 tensor cores add. Every fp8 is also an f16.
        dtype = I8 if x_q_dtype == "int8" else FP8 if with_triton(site).has_fp8 and x.dtype == BF16 else F16
    epilogue = Epilogue(row_scales=x_scale, column_scales=w_scale)
    return multiply(site, Product(inputs, [w_q], [_result(x, w_q)], dtype, epilogue), blocks)[0]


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
    """Neighbours that are stored alike share a dispatch."""
    dtype, inputs = _multiplied_as(x, *weights), prepared(site, x, weights, activations, norm, eps)

    def kind(pair: tuple[Any, Any]) -> Any:
        return storage_of(pair[0]), getattr(pair[1], "dtype", "no bias")

    results = []
    for _, run in itertools.groupby(zip(weights, biases, strict=True), kind):
        alike = list(run)
        too_many = len(jax.tree.leaves([site.live, x, alike])) + len(alike) > MAX_BINDINGS
        for group in (alike[:1], alike[1:]) if too_many else (alike,):
            own, added = zip(*group, strict=True)
            epilogue = Epilogue(biases=None if added[0] is None else added)
            results += multiply(site, Product(inputs, own, [_result(x, w) for w in own], dtype, epilogue))
    return results


@kernel(GATED_LINEAR)
def gated_linear(
    site: Site, x: Any, gate: Any, up: Any, norm: Any, *, eps: float, activation: str, activations: str | None
) -> jax.Array:
    dtype, inputs = _multiplied_as(x, gate, up), prepared(site, x, [gate, up], activations, norm, eps)
    return multiply(site, Product(inputs, [gate, up], [_result(x, gate)], dtype, activation=activation))[0]


@kernel(LINEAR_RESIDUAL)
def linear_residual(
    site: Site, x: Any, weight: Any, residual: Any, bias: Any, *, activations: str | None
) -> jax.Array:
    dtype, inputs = _multiplied_as(x, weight), prepared(site, x, [weight], activations)
    epilogue = Epilogue(biases=None if bias is None else (bias,), residual=residual)
    return multiply(site, Product(inputs, [weight], [like(residual)], dtype, epilogue))[0]


def _by_expert(
    site: Site, x: Any, weights: Sequence[AffineWeight], experts: Any, result: Tensor, **finish: Any
) -> jax.Array:
    _check_rows(len(experts))
    if experts.size < weights[0].matrices:
        raise DeclinedError("few of its rows would share an expert")
    dtype = F32 if result.dtype == F32 else _multiplied_as(x, *weights)
    return multiply(site, Product(x, weights, [result], dtype, experts=experts, **finish))[0]


@kernel(GATHER_QMM)
def gather_qmm(site: Site, x: Any, weight: AffineWeight, experts: Any) -> jax.Array:
    result = Tensor.of((*experts.shape, weight.n), jnp.promote_types(x.dtype, weight.scales.dtype))
    return _by_expert(site, x, [weight], experts, result)


@kernel(EXPERT_GATE)
def expert_gate(
    site: Site, x: Any, gate: AffineWeight, up: AffineWeight, experts: Any, *, activation: str
) -> jax.Array:
    result = Tensor.of((*experts.shape, gate.n), x.dtype)
    return _by_expert(site, x, [gate, up], experts, result, activation=activation)


@kernel(EXPERT_REDUCE)
def expert_reduce(site: Site, h: Any, down: AffineWeight, experts: Any, routes: Any) -> jax.Array:
    result = Tensor.of((len(h), down.n), h.dtype)
    return _by_expert(site, h, [down], experts, result, epilogue=Epilogue(routes=routes))
