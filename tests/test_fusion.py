"""The compiler fuses simple neighbours, and only where that keeps the meaning."""

import jax
import jax.numpy as jnp
import pytest

import harness
from quiree import ops
from quiree.compiler import entries
from quiree.compiler.lowering import lower
from quiree.ops.draw import Draw
from quiree.targets.catalog import resolve

DRAW = Draw()
ARGUMENTS = (
    DRAW.uniform((2, 64), "bf16"),
    DRAW.uniform([64], "bf16", 0.5, 1.5),
    *(DRAW.affine((64, 64), "bf16", bits, 64) for bits in (4, 8)),
    DRAW.uniform((64, 64), "bf16", -0.1, 0.1),
)
affine = ops.affine_linear


def mlp(x, norm, a, b, dense):
    h = ops.rms_norm(x, norm, eps=0.1)
    return x + ops.linear(jax.nn.silu(affine(h, a)) * affine(h, b), dense)


def through_ops(x, norm, a, b, dense):
    return ops.residual_add(
        ops.linear(ops.silu_mul(jnp.concatenate([affine(x, b), affine(x, a)], -1)), dense), x
    )


def projections(x, norm, a, b, dense):
    h = ops.rms_norm(x, norm)
    return affine(h, b), affine(h, a)


def norm_is_also_a_result(x, norm, a, b, dense):
    h = ops.rms_norm(x, norm)
    return h, affine(h, a)


def product_is_also_a_result(x, norm, a, b, dense):
    y = affine(x, a)
    return y, x + y, jax.nn.silu(y) * affine(x, b)


def not_silu(x, norm, a, b, dense):
    y = affine(x, a)
    return y * (2 / (1 + jnp.exp(-y))) * affine(x, b)


def gates_of_two_inputs(x, norm, a, b, dense):
    return jax.nn.silu(affine(x, a)) * affine(-x, b)


def mixed_kinds(x, norm, a, b, dense):
    return ops.gated_linear(x, a, dense, norm)


EXPECTED = {
    mlp: {"gated_linear", "linear_residual"},
    through_ops: {"gated_linear", "linear_residual"},
    projections: {"norm_qkv"},
    norm_is_also_a_result: {"rms_norm", "affine_linear"},
    product_is_also_a_result: {"affine_linear"},
    not_silu: {"affine_linear"},
    gates_of_two_inputs: {"affine_linear"},
    mixed_kinds: {"rms_norm", "affine_linear", "linear"},
}


@pytest.fixture(scope="module")
def sources():
    return {function: entries.from_function(function, ARGUMENTS) for function in EXPECTED}


@pytest.mark.parametrize("function", EXPECTED, ids=lambda function: function.__name__)
def test_the_kernels_chosen(sources, function):
    lowered = lower({"f": sources[function].program}, resolve("cpu")[0], lambda *stage: None)
    assert {choice.op for choice in lowered.choices["f"] if choice.kernels} == EXPECTED[function]


def test_fused_functions_are_right(sources, target):
    harness.assert_parity(
        [sources[f] for f in (mlp, through_ops, projections, mixed_kinds)], target, tuned=False
    )
