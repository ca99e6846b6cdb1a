"""Mixture-of-experts projections, on banks of affine-quantized matrices."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quiree.ops.activations import ACTIVATIONS, activate, reference_activation
from quiree.ops.affine import check_affine_weight, dequantize, reference_rows
from quiree.ops.dense import REFERENCE_ROWS
from quiree.ops.draw import Draw
from quiree.ops.op import Example, Guard, Op
from quiree.ops.options import check_indices
from quiree.ops.work import bytes_of, part_of, product_work
from quiree.runtime.checks import check_array, check_choice, check_dtype, check_shape
from quiree.runtime.dtypes import F32, FLOATS, HostArray
from quiree.runtime.errors import ArgumentError, about
from quiree.runtime.guards import indices_below
from quiree.runtime.manifest import Work
from quiree.runtime.quantized import BITS, AffineWeight


def gather_qmm(x: Any, weight: AffineWeight, experts: Any) -> jax.Array:
    """`result[t, j] = x[t] @ W[experts[t, j]].T`, summed in f32 and rounded once.

    x: [T, K], or [T, k, K] to give each choice its own row; bf16, f16 or f32.  weight: [E, N, K].
    experts: int32 [T, k] in [0, E), repeats allowed. One computed on the device is clamped to that.
    Result: [T, k, N] in the dtype that x and the scales share, or in f32 if they differ.
    """
    with about("gather_qmm"):
        _check_bank("weight", weight)
        tokens, chosen = check_indices("experts", experts, "T", "k")
        check_array("x", x)
        _check_inputs("x", x, (tokens, chosen) if len(x.shape) > 2 else (tokens,), weight, experts)
    result: jax.Array = GATHER_QMM(x, weight, experts)
    return result


def expert_gate(
    x: Any, gate: AffineWeight, up: AffineWeight, experts: Any, *, activation: str = "silu"
) -> jax.Array:
    """`activation(gather_qmm(x, gate, experts)) * gather_qmm(x, up, experts)`, in f32 and rounded once.

    x: [T, K] in bf16, f16 or f32.  gate, up: [E, I, K].  Result: [T, k, I] in x's dtype.
    experts: int32 [T, k] in [0, E), with k <= E. One computed on the device is clamped to [0, E).
    activation: "silu", or "gelu_tanh" for GELU in its tanh form.
    """
    with about("expert_gate"):
        check_choice("activation", activation, ACTIVATIONS)
        gate_shape, up_shape = _check_bank("gate", gate), _check_bank("up", up)
        if up_shape != gate_shape:
            raise ArgumentError(f"up has shape {up_shape}; expected {gate_shape}, like gate")
        tokens, _ = _check_selection(experts, gate)
        _check_inputs("x", x, (tokens,), gate, experts)
    result: jax.Array = EXPERT_GATE(x, gate, up, experts, activation=activation)
    return result


def expert_reduce(h: Any, down: AffineWeight, experts: Any, routes: Any) -> jax.Array:
    """`result[t] = sum(routes[t, j] * h[t, j] @ W[experts[t, j]].T for j)`, in f32 and rounded once.

    h: [T, k, I] and routes: [T, k], each bf16, f16 or f32.  down: [E, N, I].  Result: [T, N] in h's dtype.
    experts: int32 [T, k] in [0, E), with k <= E. One computed on the device is clamped to [0, E).
    """
    with about("expert_reduce"):
        _check_bank("down", down)
        selection = _check_selection(experts, down)
        _check_inputs("h", h, selection, down, experts)
        check_shape("routes", routes, *selection, why="like experts")
        check_dtype("routes", routes, *FLOATS)
    result: jax.Array = EXPERT_REDUCE(h, down, experts, routes)
    return result


def _check_bank(name: str, weight: AffineWeight) -> tuple[int, int, int]:
    check_affine_weight(name, weight)
    check_shape(f"{name}.packed", weight.packed, "E", "N", "words")
    return weight.matrices, weight.n, weight.k


def _check_selection(experts: Any, weight: AffineWeight) -> tuple[int, int]:
    tokens, chosen = check_indices("experts", experts, "T", "k")
    if chosen > weight.matrices:
        raise ArgumentError(f"experts has k={chosen} choices a token; expected at most E={weight.matrices}")
    return tokens, chosen


def _check_inputs(name: str, x: Any, rows: tuple[int, ...], weight: AffineWeight, experts: Any) -> None:
    check_shape(name, x, *rows, weight.k, why=f"for experts of shape {experts.shape} and K={weight.k}")
    check_dtype(name, x, *FLOATS)


def _project(x: jax.Array, weight: AffineWeight, experts: jax.Array) -> jax.Array:
    """f32 [T, k, N]. It decodes the chosen matrices, or the whole bank if that is fewer."""
    chosen, wide = jnp.clip(experts, 0, weight.matrices - 1), x.astype(jnp.float32)
    inputs = wide.reshape(len(x), -1, weight.k)
    if experts.size <= weight.matrices:
        matrices = dequantize(jax.tree.map(lambda bank: bank[chosen], weight))
        inputs = jnp.broadcast_to(inputs, (*experts.shape, weight.k))
        return jnp.einsum("tjk,tjnk->tjn", inputs, matrices, precision="highest")
    every = jnp.einsum("tjk,enk->tjen", inputs, dequantize(weight), precision="highest")
    return every[jnp.arange(len(x))[:, None], jnp.arange(inputs.shape[1]), chosen]


def _gather_definition(x: jax.Array, weight: AffineWeight, experts: jax.Array) -> jax.Array:
    return _project(x, weight, experts).astype(jnp.promote_types(x.dtype, weight.scales.dtype))


def _gate_definition(
    x: jax.Array, gate: AffineWeight, up: AffineWeight, experts: jax.Array, *, activation: str
) -> jax.Array:
    return (activate(_project(x, gate, experts), activation) * _project(x, up, experts)).astype(x.dtype)


def _reduce_definition(h: jax.Array, down: AffineWeight, experts: jax.Array, routes: jax.Array) -> jax.Array:
    return (routes.astype(jnp.float32)[..., None] * _project(h, down, experts)).sum(1).astype(h.dtype)


def _guards(x: Any, weight: AffineWeight, experts: Any, *routes: Any) -> list[Guard]:
    return [Guard(indices_below, (experts,), {"name": "experts", "count": weight.matrices, "of": "experts"})]


def _gate_guards(x: Any, gate: AffineWeight, up: AffineWeight, experts: Any, **options: Any) -> list[Guard]:
    return _guards(x, gate, experts)


def _gather_reference(x: HostArray, weight: AffineWeight, experts: HostArray) -> HostArray:
    result = np.empty((*experts.shape, weight.n))
    for expert in np.unique(experts):
        token, choice = np.nonzero(experts == expert)
        inputs = (x[token] if x.ndim == 2 else x[token, choice]).astype(np.float64)
        for start in range(0, weight.n, REFERENCE_ROWS):
            rows = slice(start, start + REFERENCE_ROWS)
            result[token, choice, rows] = inputs @ reference_rows(weight, (expert, rows)).T
    return result


def _gate_reference(
    x: HostArray, gate: AffineWeight, up: AffineWeight, experts: HostArray, *, activation: str = "silu"
) -> HostArray:
    gates, ups = (_gather_reference(x, weight, experts) for weight in (gate, up))
    return np.asarray(reference_activation(gates, activation) * ups)


def _reduce_reference(h: HostArray, down: AffineWeight, experts: HostArray, routes: HostArray) -> HostArray:
    return np.asarray(np.einsum("tj,tjn->tn", routes.astype(np.float64), _gather_reference(h, down, experts)))


def _work(x: Any, *operands: Any, **options: Any) -> Work:
    """Only the experts that some token chose are read."""
    banks = [operand for operand in operands if isinstance(operand, AffineWeight)]
    experts, *routes = operands[len(banks) :]
    read = bytes_of(x, experts, routes) + sum(part_of(bank, len(np.unique(experts))) for bank in banks)
    return product_work(read, x, banks, experts.size)


def _selection(draw: Draw, tokens: int, experts: int, top_k: int) -> HostArray:
    """Different experts for each token's choices, as a router picks them, until there are no more."""
    return draw.shuffled(tokens, experts).take(np.arange(top_k), axis=1, mode="wrap")


def _gather_example(
    draw: Draw,
    *,
    tokens: int = 1,
    k: int,
    n: int,
    experts: int,
    top_k: int,
    bits: int = 4,
    group_size: int = 64,
    dtype: str = "bf16",
    row_per_choice: bool = False,
) -> Example:
    x = draw.uniform((tokens, top_k, k) if row_per_choice else (tokens, k), dtype)
    weight = draw.affine((experts, n, k), dtype, bits, group_size)
    return Example({"x": x, "weight": weight, "experts": _selection(draw, tokens, experts, top_k)})


def _gate_example(
    draw: Draw,
    *,
    tokens: int = 1,
    k: int,
    n: int,
    experts: int,
    top_k: int,
    bits: int = 4,
    group_size: int = 64,
    dtype: str = "bf16",
    activation: str = "silu",
) -> Example:
    x = draw.uniform((tokens, k), dtype, -3, 3)
    banks = {name: draw.affine((experts, n, k), dtype, bits, group_size) for name in ("gate", "up")}
    arrays = {"x": x, **banks, "experts": _selection(draw, tokens, experts, top_k)}
    return Example(arrays, {"activation": activation})


def _reduce_example(
    draw: Draw,
    *,
    tokens: int = 1,
    k: int,
    n: int,
    experts: int,
    top_k: int,
    bits: int = 4,
    group_size: int = 64,
    dtype: str = "bf16",
) -> Example:
    arrays = {
        "h": draw.uniform((tokens, top_k, k), dtype),
        "down": draw.affine((experts, n, k), dtype, bits, group_size),
        "experts": _selection(draw, tokens, experts, top_k),
        "routes": draw.uniform((tokens, top_k), F32, 0, 1),
    }
    return Example(arrays)


_ONE_TOKEN = {"tokens": 1, "k": 192, "n": 33, "experts": 5, "top_k": 3}
_MANY_TOKENS = {"tokens": 11, "k": 128, "n": 21, "experts": 4, "top_k": 2}

GATHER_QMM = Op(
    function=gather_qmm,
    work=_work,
    definition=_gather_definition,
    reference=_gather_reference,
    example=_gather_example,
    guards=_guards,
    rows=(0, 2),
    cases=[_MANY_TOKENS | {"dtype": "f32"}],
    more_cases=[
        *(_ONE_TOKEN | {"bits": bits, "group_size": 32} for bits in BITS),
        _MANY_TOKENS | {"top_k": 6, "row_per_choice": True, "group_size": 128, "dtype": "f16"},
        {"tokens": 2, "k": 2048, "n": 768, "experts": 32, "top_k": 8},
    ],
)

EXPERT_GATE = Op(
    function=expert_gate,
    work=_work,
    definition=_gate_definition,
    reference=_gate_reference,
    example=_gate_example,
    guards=_gate_guards,
    rows=(0, 3),
    cases=[_ONE_TOKEN],
    more_cases=[
        _MANY_TOKENS | {"activation": "gelu_tanh", "bits": 8, "dtype": "f32"},
        _MANY_TOKENS | {"bits": 3, "dtype": "f16"},
        {"tokens": 1, "k": 2048, "n": 768, "experts": 32, "top_k": 8},
    ],
)

EXPERT_REDUCE = Op(
    function=expert_reduce,
    work=_work,
    definition=_reduce_definition,
    reference=_reduce_reference,
    example=_reduce_example,
    guards=_guards,
    rows=(0, 2, 3),
    cases=[_MANY_TOKENS | {"bits": 8, "dtype": "f16"}],
    more_cases=[
        _ONE_TOKEN | {"dtype": "f32"},
        _MANY_TOKENS | {"top_k": 4, "bits": 6},
        {"tokens": 1, "k": 768, "n": 2048, "experts": 32, "top_k": 8},
    ],
)
