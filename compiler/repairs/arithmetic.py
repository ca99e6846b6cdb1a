"""Elementwise operations whose answer from IREE is not JAX's, written again from ones that are right."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from quiree.compiler.repairs.rewriting import (
    FP8_ELEMENT,
    NARROW_FLOATS,
    Repair,
    element,
    named,
    substitute,
    widen,
)
from quiree.compiler.stablehlo import Editor
from quiree.runtime.dtypes import F32, I32
from quiree.targets.builder import Backend

_FLOAT_ARITHMETIC = named(
    "abs add atan2 cbrt ceil clamp compare cosine divide exponential exponential_minus_one floor is_finite "
    "log log_plus_one logistic maximum minimum multiply negate power remainder round_nearest_afz "
    "round_nearest_even rsqrt sign sine sqrt subtract tan tanh chlo.erf chlo.erfc"
)
# These sum to 2 pi. All but the last have 6 bits, so that their products with 2**18 turns are exact.
_TURN = (6.25, 2**-5, 63 * 2**-15, 2 * math.pi - 6.25 - 2**-5 - 63 * 2**-15)


def _power(base: jax.Array, exponent: jax.Array) -> jax.Array:
    """IREE takes `exp(y * log(x))`, which is NaN for a negative x and for `0**0`."""
    size, is_whole = jnp.abs(base), jnp.floor(exponent) == exponent
    is_odd = is_whole & (jnp.floor(exponent / 2) * 2 != exponent)
    result = jnp.where((size == 1) & jnp.isinf(exponent), 1, jnp.exp(exponent * jnp.log(size)))
    result = jnp.where(jnp.signbit(base) & is_odd, -result, result)
    result = jnp.where((base < 0) & jnp.isfinite(base) & ~is_whole, jnp.nan, result)
    return jnp.where((exponent == 0) | (base == 1), 1, result)


def _within_a_turn(angle: jax.Array) -> jax.Array:
    """IREE subtracts whole turns in one rounded step, which at RoPE's angles leaves two digits."""
    turns = jnp.floor(angle / (2 * math.pi) + 0.5)
    for part in _TURN:
        # The `minimum` changes nothing, but keeps a Vulkan driver from summing the parts first.
        angle = jnp.minimum(angle - turns * part, 2.0**127)
    return angle


def _sine(angle: jax.Array) -> jax.Array:
    # IREE's sine of a small negative angle has no correct digit.
    reduced = _within_a_turn(angle)
    return jnp.sign(reduced) * jnp.sin(jnp.abs(reduced))


def _cosine(angle: jax.Array) -> jax.Array:
    return jnp.cos(jnp.abs(_within_a_turn(angle)))


def _log1p(x: jax.Array) -> jax.Array:
    """IREE's way rests on `(1 + x) - 1` being rounded, and a Vulkan driver may simplify that."""
    ratio = x / (2 + x)
    series = jnp.polyval(jnp.array([2 / 9, 2 / 7, 2 / 5, 2 / 3, 2]), ratio * ratio) * ratio
    return jnp.where(jnp.abs(x) < 0.25, series, jnp.log(1 + x))


def _remainder(dividend: jax.Array, divisor: jax.Array) -> jax.Array:
    """Under SPIR-V, IREE gives that of the lowest integer the wrong sign."""
    return dividend - lax.div(dividend, divisor) * divisor


def _quotient(dividend: jax.Array, divisor: jax.Array) -> jax.Array:
    """Under SPIR-V, IREE can't compile an unsigned division, or one that it can prove to be so."""
    dtype = dividend.dtype
    if dtype.kind == "i":
        lowest = jnp.iinfo(dtype).min
        quotient = jnp.where(divisor == lowest, dividend == lowest, -lax.div(dividend, -divisor))
        return jnp.where(divisor == 0, -1, quotient).astype(dtype)
    if dtype.itemsize < 4:
        return _quotient(dividend.astype(I32), divisor.astype(I32)).astype(dtype)
    # Half the dividend fits a signed integer, and leaves the quotient at most one short.
    half = _quotient((dividend >> 1).astype(I32), divisor.astype(I32)).astype(dtype)
    quotient = jnp.where(divisor.astype(I32) < 0, 0, half << 1)
    return jnp.where(divisor == 0, ~divisor, quotient + (dividend - quotient * divisor >= divisor))


def _in_f32(function: Any, *operands: jax.Array) -> Any:
    return function(*(operand.astype(F32) for operand in operands)).astype(operands[0].dtype)


def _float_repair(name: str, function: Any, *backends: Backend) -> Repair:
    def rewrite(editor: Editor, operation: Any, backend: Backend) -> None:
        if backend in backends and element(operation.result) in ("f32", *NARROW_FLOATS):
            substitute(editor, operation, _in_f32, function)

    return named(name), rewrite


def _integer_repair(name: str, function: Any) -> Repair:
    def rewrite(editor: Editor, operation: Any, backend: Backend) -> None:
        if backend == "spirv" and element(operation.result).startswith(("i", "ui")):
            substitute(editor, operation, function)

    return named(name), rewrite


def _widen_fp8(editor: Editor, operation: Any, backend: Backend) -> None:
    widen(editor, operation, [FP8_ELEMENT])


REPAIRS: list[Repair] = [
    _float_repair("power", _power, "cpu", "spirv"),
    _float_repair("sine", _sine, "cpu", "spirv"),
    _float_repair("cosine", _cosine, "cpu", "spirv"),
    _float_repair("log_plus_one", _log1p, "spirv"),
    _integer_repair("remainder", _remainder),
    _integer_repair("divide", _quotient),
    (_FLOAT_ARITHMETIC, _widen_fp8),
]
