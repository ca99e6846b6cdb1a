"""The linear layer on affine-quantized weights."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quiree.ops.dense import REFERENCE_ROWS, times_transposed
from quiree.ops.draw import Draw
from quiree.ops.kv_quantization import divide, scale_for
from quiree.ops.op import Example, Guard, Op
from quiree.ops.options import scalar_operand
from quiree.ops.sharding import Axis, check_spec, sharded_linear
from quiree.ops.work import bytes_of, product_work
from quiree.runtime.checks import check_choice, check_dtype, check_positive, check_shape
from quiree.runtime.dtypes import FLOATS, HostArray
from quiree.runtime.errors import ArgumentError, about
from quiree.runtime.guards import indices_below
from quiree.runtime.manifest import Work
from quiree.runtime.quantized import BITS, GROUP_SIZES, AffineWeight


def affine_linear(
    x: Any,
    weight: AffineWeight,
    matrix_index: Any = 0,
    *,
    activations: str | None = None,
    mesh: Any = None,
    weight_pspec: Any = None,
) -> jax.Array:
    """`x @ W[matrix_index].T`, summed in f32 and rounded once to x's dtype.

    x: [..., K] in bf16, f16 or f32.  weight: [N, K], or [E, N, K].  Result: [..., N].
    matrix_index: an int32 scalar, read at run time. One computed on the device is clamped to [0, E).
    activations: "int8" first rounds each run of `weight.group_size` inputs to steps of its largest
    magnitude / 127, which is faster and coarser.
    mesh, weight_pspec: shard the weight by rows, as `P("x", None)` does, by columns, or by both.
    """
    with about("affine_linear"):
        check_affine_weight("weight", weight)
        check_choice("activations", activations, (None, "int8"))
        matrix_index = scalar_operand("matrix_index", matrix_index)
        check_shape("x", x, "...", weight.k, why=f"for a weight with K={weight.k}")
        check_dtype("x", x, *FLOATS)
        axes = Axis("matrices"), Axis("rows", weight.n), Axis("groups of columns", weight.scales.shape[-1])
        spec = check_spec(mesh, "weight_pspec", weight_pspec, *axes[-len(weight.packed.shape) :])
    product = functools.partial(AFFINE_LINEAR, activations=activations)
    return sharded_linear(product, mesh, spec, x, [weight, matrix_index], [spec, None])


def check_affine_weight(name: str, weight: object) -> None:
    if not isinstance(weight, AffineWeight):
        raise ArgumentError(f"{name} is a {type(weight).__name__}; expected a quiree.AffineWeight")
    with about(name):
        weight.check()


def dequantize(weight: AffineWeight) -> jax.Array:
    """The f32 matrix, with any leading axes that the weight's arrays have."""
    bits, rows = weight.bits, weight.packed.shape[:-1]
    words = weight.packed.reshape(*rows, -1, 1, bits)  # 32 codes fill `bits` words.
    start = jnp.arange(32, dtype=jnp.uint32) * bits
    codes = jnp.zeros((), jnp.uint32)
    for index in range(bits):
        word = words[..., index]
        codes |= jnp.where(start // 32 == index, word >> start % 32, 0)
        if 32 % bits:
            codes |= jnp.where(start // 32 == index - 1, word << 1 << 31 - start % 32, 0)
    groups = (codes & (2**bits - 1)).astype(jnp.float32).reshape(*rows, -1, weight.group_size)
    scales, offsets = (part.astype(jnp.float32)[..., None] for part in (weight.scales, weight.offsets))
    matrix: jax.Array = (groups * scales + offsets).reshape(*rows, -1)
    return matrix


def round_to_int8(x: jax.Array, group_size: int) -> jax.Array:
    groups = x.astype(jnp.float32).reshape(*x.shape[:-1], -1, group_size)
    step = scale_for(jnp.abs(groups).max(-1, keepdims=True), "int8")
    return jnp.reshape(jnp.round(divide(groups, step)) * step, x.shape)


def _definition(
    x: jax.Array, weight: AffineWeight, matrix_index: jax.Array, *, activations: str | None
) -> jax.Array:
    if weight.packed.ndim == 3:
        chosen = jnp.clip(matrix_index, 0, weight.matrices - 1)
        weight = jax.tree.map(lambda bank: bank[chosen], weight)
    inputs = round_to_int8(x, weight.group_size) if activations else x
    return times_transposed(inputs, dequantize(weight)).astype(x.dtype)


def _guards(x: Any, weight: AffineWeight, matrix_index: Any, **options: Any) -> list[Guard]:
    limits = {"name": "matrix_index", "count": weight.matrices, "of": "matrices"}
    return [Guard(indices_below, (matrix_index,), limits)]  # type: ignore[arg-type]


def reference_rows(weight: AffineWeight, rows: Any) -> HostArray:
    """The float64 values of `W[rows]`, read from the stream of bytes."""
    stream = np.ascontiguousarray(weight.packed[rows]).view(np.uint8)
    eights = np.zeros((*stream.shape[:-1], weight.k // 8, 8), np.uint8)
    eights[..., : weight.bits] = stream.reshape(*eights.shape[:-1], weight.bits)
    shifts = np.arange(8, dtype=np.uint64) * np.uint64(weight.bits)
    codes = (eights.view("<u8") >> shifts).astype(np.uint8) & (2**weight.bits - 1)
    values: HostArray = codes.reshape(*stream.shape[:-1], -1, weight.group_size).astype(np.float64)
    values *= weight.scales[rows].astype(np.float64)[..., None]
    values += weight.offsets[rows].astype(np.float64)[..., None]
    return values.reshape(*stream.shape[:-1], weight.k)


def _reference(
    x: HostArray, weight: AffineWeight, matrix_index: Any = 0, *, activations: str | None = None
) -> HostArray:
    inputs = x.astype(np.float64)
    if activations:  # The rounding is defined in f32.
        groups = x.astype(np.float32).reshape(-1, weight.group_size)
        step = np.abs(groups).max(axis=1, keepdims=True) / np.float32(127)
        step[step < np.finfo(np.float32).tiny] = 1
        inputs = (np.rint(groups / step) * step.astype(np.float64)).reshape(x.shape)
    bank = (int(matrix_index),) if weight.packed.ndim == 3 else ()
    blocks = (slice(start, start + REFERENCE_ROWS) for start in range(0, weight.n, REFERENCE_ROWS))
    return np.concatenate([inputs @ reference_rows(weight, (*bank, rows)).T for rows in blocks], axis=-1)


def _work(x: Any, weight: AffineWeight, matrix_index: Any = 0, *, activations: str | None = None) -> Work:
    return product_work(
        bytes_of(x) + bytes_of(weight) // weight.matrices, x, [weight], x.shape[0], activations
    )


def _example(
    draw: Draw,
    *,
    tokens: int = 1,
    k: int,
    n: int,
    bits: int = 4,
    group_size: int = 64,
    matrices: int = 1,
    dtype: str = "bf16",
    activations: str | None = None,
    outliers: bool = False,
) -> Example:
    arrays = {
        "x": draw.activations(tokens, k, dtype, outliers),
        "weight": draw.affine(
            (matrices, n, k) if check_positive("matrices", matrices) > 1 else (n, k), dtype, bits, group_size
        ),
    }
    index = {"matrix_index": np.int32(matrices - 1)} if matrices > 1 else {}
    return Example(arrays | index, {"activations": activations})


AFFINE_LINEAR = Op(
    function=affine_linear,
    work=_work,
    definition=_definition,
    reference=_reference,
    example=_example,
    guards=_guards,
    rows=(0,),
    cases=[
        {"tokens": 1, "k": 576, "n": 33, "bits": 4},
        {"tokens": 19, "k": 256, "n": 70, "bits": 4, "dtype": "f32", "outliers": True},
        {"tokens": 1, "k": 96, "n": 20, "bits": 2, "group_size": 32, "dtype": "f16"},
        {"tokens": 2, "k": 256, "n": 17, "bits": 3, "group_size": 128},
        {"tokens": 1, "k": 128, "n": 40, "bits": 5, "dtype": "f32"},
        {"tokens": 1, "k": 192, "n": 9, "bits": 6, "dtype": "f16"},
        {"tokens": 1, "k": 128, "n": 24, "bits": 8, "matrices": 3},
        {"tokens": 9, "k": 128, "n": 48, "bits": 4, "activations": "int8"},
    ],
    more_cases=[
        *(
            {"tokens": tokens, "k": 384, "n": 50, "bits": bits, "group_size": group_size, "dtype": dtype}
            | {"outliers": tokens > 1}
            for bits, (group_size, dtype), tokens in itertools.product(
                BITS, zip(GROUP_SIZES, ("f32", "bf16", "f16"), strict=True), (1, 21)
            )
        ),
        *({"tokens": 5, "k": 256, "n": 33, "bits": bits, "activations": "int8"} for bits in BITS),
        {"tokens": 1, "k": 4096, "n": 4096},
        {"tokens": 130, "k": 576, "n": 1536},
        {"tokens": 16, "k": 4096, "n": 520},
        {"tokens": 512, "k": 384, "n": 8192},
    ],
)
