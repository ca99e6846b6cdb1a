"""The linears with their neighbours in a decoder, so that each step of a layer is one dispatch.

A weight here is an `AffineWeight` of shape [N, K], or an [N, K] array. `activations` is
`affine_linear`'s option, and dense weights ignore it.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quiree.ops.activations import ACTIVATIONS, activate, reference_activation
from quiree.ops.affine import AFFINE_LINEAR, affine_linear, check_affine_weight
from quiree.ops.dense import LINEAR, linear
from quiree.ops.draw import Draw, in_every_dtype
from quiree.ops.norms import DEFAULT_EPS, check_norm, reference_norm, rms_norm
from quiree.ops.op import Example, Op
from quiree.ops.work import bytes_of, product_work
from quiree.runtime.checks import check_choice, check_dtype, check_shape
from quiree.runtime.dtypes import FLOATS, HostArray
from quiree.runtime.errors import ArgumentError, about
from quiree.runtime.manifest import Work
from quiree.runtime.quantized import AffineWeight

MAX_PROJECTIONS = 3


def norm_qkv(
    x: Any,
    norm: Any,
    weights: Sequence[Any],
    biases: Sequence[Any] | None = None,
    *,
    eps: float = DEFAULT_EPS,
    activations: str | None = None,
) -> tuple[jax.Array, ...]:
    """`rms_norm(x, norm) @ W.T + bias` for each of one to three weights.

    x: [..., K].  norm: [K].  A bias: [N], or None.  Each result: [..., N] in x's dtype.
    """
    with about("norm_qkv"):
        eps = check_norm(x, norm, eps, "norm")
        if not isinstance(weights, tuple | list) or not 0 < len(weights) <= MAX_PROJECTIONS:
            raise ArgumentError(f"weights must be a tuple of 1 to {MAX_PROJECTIONS} weights")
        biases = [None] * len(weights) if biases is None else biases
        if not isinstance(biases, tuple | list) or len(biases) != len(weights):
            raise ArgumentError(
                f"biases must be a tuple of {len(weights)}, with an array or None for each weight"
            )
        for at, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
            _check_bias(f"biases[{at}]", bias, _check_projection(f"weights[{at}]", x, weight, activations))
    return tuple(NORM_QKV(x, norm, tuple(weights), tuple(biases), eps=eps, activations=activations))


def gated_linear(
    x: Any,
    gate: Any,
    up: Any,
    norm: Any = None,
    *,
    eps: float = DEFAULT_EPS,
    activation: str = "silu",
    activations: str | None = None,
) -> jax.Array:
    """`activation(h @ gate.T) * (h @ up.T)`, where h is x, or with `norm`, `rms_norm(x, norm)`.

    x: [..., K].  gate, up: [N, K].  Result: [..., N] in x's dtype.  activation: "silu" or "gelu_tanh".
    """
    with about("gated_linear"):
        check_choice("activation", activation, ACTIVATIONS)
        eps = 0.0 if norm is None else check_norm(x, norm, eps, "norm")
        widths = [
            _check_projection(name, x, weight, activations) for name, weight in (("gate", gate), ("up", up))
        ]
        if widths[0] != widths[1]:
            raise ArgumentError(f"up has N={widths[1]}; expected {widths[0]}, like gate")
    result: jax.Array = GATED_LINEAR(
        x, gate, up, norm, eps=eps, activation=activation, activations=activations
    )
    return result


def linear_residual(
    x: Any, weight: Any, residual: Any, bias: Any = None, *, activations: str | None = None
) -> jax.Array:
    """`residual + x @ W.T + bias`.

    x: [..., K].  bias: [N], or None.  residual and the result: [..., N] in x's dtype.
    """
    with about("linear_residual"):
        n = _check_projection("weight", x, weight, activations)
        _check_bias("bias", bias, n)
        check_shape("residual", residual, *x.shape[:-1], n, why="like the product")
        check_dtype("residual", residual, check_dtype("x", x, *FLOATS))
    result: jax.Array = LINEAR_RESIDUAL(x, weight, residual, bias, activations=activations)
    return result


def _check_projection(name: str, x: Any, weight: Any, activations: object) -> int:
    """Returns N."""
    check_choice("activations", activations, (None, "int8"))
    if isinstance(weight, AffineWeight):
        check_affine_weight(name, weight)
        check_shape(f"{name}.packed", weight.packed, "N", "words")
        n, k = weight.n, weight.k
    else:
        n, k = check_shape(name, weight, "N", "K")
        check_dtype(name, weight, *FLOATS)
    check_shape("x", x, "...", k, why=f"for {name} with K={k}")
    check_dtype("x", x, *FLOATS)
    return n


def _check_bias(name: str, bias: Any, n: int) -> None:
    if bias is not None:
        check_shape(name, bias, n)
        check_dtype(name, bias, *FLOATS)


def _project(x: jax.Array, weight: Any, activations: str | None, *addends: jax.Array | None) -> jax.Array:
    y = (
        affine_linear(x, weight, activations=activations)
        if isinstance(weight, AffineWeight)
        else linear(x, weight)
    )
    return sum(
        (addend.astype(jnp.float32) for addend in addends if addend is not None), y.astype(jnp.float32)
    )


def _qkv_definition(
    x: jax.Array,
    norm: jax.Array,
    weights: Sequence[Any],
    biases: Sequence[Any],
    *,
    eps: float,
    activations: str | None,
) -> tuple[jax.Array, ...]:
    normed = rms_norm(x, norm, eps=eps)
    return tuple(
        _project(normed, w, activations, bias).astype(x.dtype)
        for w, bias in zip(weights, biases, strict=True)
    )


def _gated_definition(
    x: jax.Array,
    gate: Any,
    up: Any,
    norm: jax.Array | None,
    *,
    eps: float,
    activation: str,
    activations: str | None,
) -> jax.Array:
    h = x if norm is None else rms_norm(x, norm, eps=eps)
    return (activate(_project(h, gate, activations), activation) * _project(h, up, activations)).astype(
        x.dtype
    )


def _residual_definition(
    x: jax.Array, weight: Any, residual: jax.Array, bias: jax.Array | None, *, activations: str | None
) -> jax.Array:
    return _project(x, weight, activations, bias, residual).astype(x.dtype)


def _reference_product(
    x: HostArray, weight: Any, activations: str | None, bias: HostArray | None = None
) -> HostArray:
    quantized = isinstance(weight, AffineWeight)
    y = (
        AFFINE_LINEAR.reference(x, weight, activations=activations)
        if quantized
        else LINEAR.reference(x, weight)
    )
    return np.asarray(y if bias is None else y + bias.astype(np.float64))


def _reference_normed(x: HostArray, norm: HostArray | None, eps: float) -> HostArray:
    """Rounded as `rms_norm` returns it, since int8 activations round it again."""
    return x if norm is None else reference_norm(x, norm, eps=eps).astype(np.float32).astype(x.dtype)


def _qkv_reference(
    x: HostArray,
    norm: HostArray,
    weights: Sequence[Any],
    biases: Sequence[Any] | None = None,
    *,
    eps: float = DEFAULT_EPS,
    activations: str | None = None,
) -> tuple[HostArray, ...]:
    pairs = zip(weights, biases or [None] * len(weights), strict=True)
    return tuple(
        _reference_product(_reference_normed(x, norm, eps), w, activations, bias) for w, bias in pairs
    )


def _gated_reference(
    x: HostArray,
    gate: Any,
    up: Any,
    norm: HostArray | None = None,
    *,
    eps: float = DEFAULT_EPS,
    activation: str = "silu",
    activations: str | None = None,
) -> HostArray:
    gates, ups = (_reference_product(_reference_normed(x, norm, eps), w, activations) for w in (gate, up))
    return reference_activation(gates, activation) * ups


def _residual_reference(
    x: HostArray,
    weight: Any,
    residual: HostArray,
    bias: HostArray | None = None,
    *,
    activations: str | None = None,
) -> HostArray:
    return _reference_product(x, weight, activations, bias) + residual.astype(np.float64)


def _qkv_work(x: Any, norm: Any, weights: Any, *biases: Any, activations: str | None, **options: Any) -> Work:
    return product_work(bytes_of(x, norm, weights, biases), x, weights, x.shape[0], activations)


def _gated_work(x: Any, gate: Any, up: Any, *norm: Any, activations: str | None, **options: Any) -> Work:
    return product_work(bytes_of(x, gate, up, norm), x, [gate, up], x.shape[0], activations)


def _residual_work(x: Any, weight: Any, *addends: Any, activations: str | None) -> Work:
    return product_work(bytes_of(x, weight, addends), x, [weight], x.shape[0], activations)


def _draw_weight(draw: Draw, n: int, k: int, dtype: str, bits: int | None, group_size: int) -> Any:
    """With no `bits`, it is dense."""
    if bits is None:
        return draw.uniform((n, k), dtype, -(max(k, 1) ** -0.5), max(k, 1) ** -0.5)
    return draw.affine((n, k), dtype, bits, group_size)


def _qkv_example(
    draw: Draw,
    *,
    tokens: int = 1,
    k: int,
    q_dim: int,
    kv_dim: int,
    bits: int | None = 4,
    group_size: int = 64,
    bias: bool = False,
    dtype: str = "bf16",
    activations: str | None = None,
) -> Example:
    widths = q_dim, kv_dim, kv_dim
    arrays = {
        "x": draw.activations(tokens, k, dtype, outliers=True),
        "norm": draw.uniform([k], dtype, 0.5, 1.5),
        "weights": tuple(_draw_weight(draw, n, k, dtype, bits, group_size) for n in widths),
    }
    biases = {"biases": tuple(draw.uniform([n], dtype) for n in widths)} if bias else {}
    return Example(arrays | biases, {"activations": activations})


def _gated_example(
    draw: Draw,
    *,
    tokens: int = 1,
    k: int,
    n: int,
    bits: int | None = 4,
    group_size: int = 64,
    norm: bool = True,
    activation: str = "silu",
    dtype: str = "bf16",
    activations: str | None = None,
) -> Example:
    arrays = {"x": draw.activations(tokens, k, dtype)}
    arrays |= {name: _draw_weight(draw, n, k, dtype, bits, group_size) for name in ("gate", "up")}
    arrays |= {"norm": draw.uniform([k], dtype, 0.5, 1.5)} if norm else {}
    return Example(arrays, {"activation": activation, "activations": activations})


def _residual_example(
    draw: Draw,
    *,
    tokens: int = 1,
    k: int,
    n: int,
    bits: int | None = 4,
    group_size: int = 64,
    bias: bool = False,
    dtype: str = "bf16",
    activations: str | None = None,
) -> Example:
    arrays = {
        "x": draw.activations(tokens, k, dtype),
        "weight": _draw_weight(draw, n, k, dtype, bits, group_size),
        "residual": draw.uniform((tokens, n), dtype),
    }
    return Example(
        arrays | ({"bias": draw.uniform([n], dtype)} if bias else {}), {"activations": activations}
    )


NORM_QKV = Op(
    function=norm_qkv,
    work=_qkv_work,
    definition=_qkv_definition,
    reference=_qkv_reference,
    example=_qkv_example,
    rows=(0,),
    cases=[{"tokens": 1, "k": 128, "q_dim": 44, "kv_dim": 12, "bias": True}],
    more_cases=[
        *in_every_dtype({"tokens": 19, "k": 576, "q_dim": 576, "kv_dim": 192}),
        {"tokens": 3, "k": 70, "q_dim": 9, "kv_dim": 5, "bits": None, "bias": True},
        {"tokens": 5, "k": 128, "q_dim": 32, "kv_dim": 16, "activations": "int8"},
    ],
)

GATED_LINEAR = Op(
    function=gated_linear,
    work=_gated_work,
    definition=_gated_definition,
    reference=_gated_reference,
    example=_gated_example,
    rows=(0,),
    cases=[{"tokens": 1, "k": 128, "n": 37}, {"tokens": 19, "k": 128, "n": 37}],
    more_cases=[
        *in_every_dtype({"tokens": 19, "k": 576, "n": 1536}),
        {"tokens": 7, "k": 70, "n": 9, "bits": None, "norm": False, "activation": "gelu_tanh"},
        {"tokens": 5, "k": 128, "n": 32, "bits": 8, "activations": "int8"},
    ],
)

LINEAR_RESIDUAL = Op(
    function=linear_residual,
    work=_residual_work,
    definition=_residual_definition,
    reference=_residual_reference,
    example=_residual_example,
    rows=(0, 2),
    cases=[{"tokens": 1, "k": 64, "n": 21, "bits": None, "bias": True}],
    more_cases=[
        *in_every_dtype({"tokens": 19, "k": 1536, "n": 576}),
        {"tokens": 2, "k": 128, "n": 33, "bits": 3, "activations": "int8", "bias": True},
    ],
)
