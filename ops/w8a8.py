"""The linear layer on int8 or fp8 weights, with one scale for each output."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quiree.ops.dense import REFERENCE_ROWS, times_transposed
from quiree.ops.draw import Draw
from quiree.ops.kv_quantization import quantize_rows, reference_codes, reference_quantize, reference_steps
from quiree.ops.op import Example, Op
from quiree.ops.options import dtype_option
from quiree.ops.sharding import Axis, check_spec, on_shards, sharded_linear
from quiree.ops.work import bytes_of
from quiree.runtime.checks import check_choice, check_dtype, check_positive, check_shape
from quiree.runtime.compare import AnyOf
from quiree.runtime.dtypes import FLOATS, FP8, I8, SHORT_NAMES, HostArray, parse_dtype
from quiree.runtime.errors import ArgumentError, about
from quiree.runtime.manifest import Work

# From here on, a sum of int8 products could overflow an int32.
INT8_K_LIMIT = 131072


def quantize_tensor(x: Any, *, dtype: object, dim: int = -1) -> tuple[jax.Array, jax.Array]:
    """`(codes, scales)`: `quantize_kv_int8` or `quantize_kv_fp8_per_token` along axis `dim`.

    x: any shape, in bf16, f16 or f32.  dtype: "int8" or "fp8".
    codes: x's shape, in `dtype`.  scales: f32, x's shape with `dim` of length 1.
    """
    with about("quantize_tensor"):
        rank = len(check_shape("x", x, "...", "D"))
        check_dtype("x", x, *FLOATS)
        check_choice("dim", dim, range(-rank, rank))
        dtype = dtype_option("dtype", dtype, I8, FP8)
    # The op itself works on rows, so that they stay independent of each other.
    codes, scales = QUANTIZE_TENSOR(x if dim % rank == rank - 1 else jnp.moveaxis(x, dim, -1), dtype=dtype)
    return jnp.moveaxis(codes, -1, dim), jnp.moveaxis(scales, -1, dim)


def quantized_matmul(
    x: Any,
    w_q: Any,
    w_scale: Any,
    *,
    x_q_dtype: object = None,
    blocks: Sequence[int] | None = None,
    mesh: Any = None,
    weight_pspec: Any = None,
) -> jax.Array:
    """`(x @ w_q.T) * w_scale`, summed in f32 and rounded once to x's dtype.

    x: [..., K] and w_scale: [N], each bf16, f16 or f32.  w_q: [N, K] in int8 or e4m3fn.  Result: [..., N].
    x_q_dtype: w_q's dtype first quantizes each row of x, as `quantize_tensor` does, and multiplies codes.
    int8 products are then summed exactly in int32, so K must be below 131072. A row with NaN or
    infinity then gives NaN. None, or x's own dtype, leaves x as it is.
    blocks: (rows of x, rows of w_q, K) for a kernel's tiles, in place of its tuned ones. They can
    change only the order of a float sum.
    mesh, weight_pspec: shard the weight by rows, as `P("x", None)` does, by columns, or by both.
    By columns, a row of x still has one scale, but products of codes are summed in f32.
    """
    with about("quantized_matmul"):
        n, k = check_shape("w_q", w_q, "N", "K")
        check_shape("x", x, "...", k, why=f"for w_q of shape {w_q.shape}")
        check_shape("w_scale", w_scale, n, why=f"for w_q of shape {w_q.shape}")
        x_dtype, w_dtype = check_dtype("x", x, *FLOATS), check_dtype("w_q", w_q, I8, FP8)
        check_dtype("w_scale", w_scale, *FLOATS)
        codes = None if x_q_dtype is None else dtype_option("x_q_dtype", x_q_dtype, I8, FP8, x_dtype)
        codes = None if codes == SHORT_NAMES[x_dtype] else codes
        if codes not in (None, SHORT_NAMES[w_dtype]):
            raise ArgumentError(
                f"x_q_dtype is {codes} and w_q has dtype {SHORT_NAMES[w_dtype]}; expected them to match"
            )
        if codes == "int8" and k >= INT8_K_LIMIT:
            raise ArgumentError(f"K is {k}; expected under {INT8_K_LIMIT}, so that int8 sums fit an int32")
        if blocks is not None:
            if not isinstance(blocks, Sequence) or len(blocks) != 3:
                raise ArgumentError(f"blocks is {blocks!r}; expected three sizes: rows of x, rows of w_q, K")
            blocks = [check_positive("a size in blocks", size) for size in blocks]
        spec = check_spec(mesh, "weight_pspec", weight_pspec, Axis("rows", n), Axis("columns", k))
    product = functools.partial(QUANTIZED_MATMUL, x_q_dtype=None if spec[1] else codes, blocks=blocks)
    if not (codes and spec[1]):
        return sharded_linear(product, mesh, spec, x, [w_q, w_scale], [spec, spec[:1]])
    x_q, scales = on_shards(functools.partial(QUANTIZE_TENSOR, dtype=codes), mesh, [x], [()], ())
    sums = sharded_linear(product, mesh, spec, x_q.astype(jnp.float32), [w_q, w_scale], [spec, spec[:1]])
    return jnp.asarray(sums * scales).astype(x_dtype)


def _quantize_definition(x: jax.Array, *, dtype: str) -> tuple[jax.Array, jax.Array]:
    codes, scales = quantize_rows(x, dtype)
    return codes, scales[..., None]


def _matmul_definition(
    x: jax.Array, w_q: jax.Array, w_scale: jax.Array, *, x_q_dtype: str | None, **hints: Any
) -> jax.Array:
    if x_q_dtype is None:
        sums = times_transposed(x, w_q)
    else:
        codes, scales = _quantize_definition(x, dtype=x_q_dtype)
        if x_q_dtype == "int8":
            sums = jnp.matmul(codes, w_q.T, preferred_element_type=jnp.int32).astype(jnp.float32) * scales
        else:
            sums = times_transposed(jax.lax.optimization_barrier(codes), w_q) * scales
    return (sums * w_scale.astype(jnp.float32)).astype(x.dtype)


def _quantize_reference(x: HostArray, *, dtype: object, dim: int = -1) -> tuple[AnyOf, AnyOf]:
    codes, scales = reference_quantize(np.moveaxis(x, dim, -1), SHORT_NAMES[parse_dtype(dtype)])
    axis = dim % x.ndim + 1  # After the axis of choices.
    return AnyOf(np.moveaxis(codes.choices, -1, axis).copy()), AnyOf(np.expand_dims(scales.choices, axis))


def _matmul_reference(
    x: HostArray, w_q: HostArray, w_scale: HostArray, *, x_q_dtype: object = None, **hints: Any
) -> HostArray:
    inputs = x.astype(np.float64)
    if x_q_dtype is not None and parse_dtype(x_q_dtype) != x.dtype:
        format = SHORT_NAMES[parse_dtype(x_q_dtype)]
        steps, scales, _ = reference_steps(x, format)
        # The division is defined in f32, where a quotient can round onto a tie.
        inputs = reference_codes(steps.astype(np.float32), format).astype(np.float64) * scales
    blocks = (w_q[start : start + REFERENCE_ROWS] for start in range(0, len(w_q), REFERENCE_ROWS))
    sums = np.concatenate([inputs @ block.astype(np.float64).T for block in blocks], axis=-1)
    return np.asarray(sums * w_scale.astype(np.float64))


def _matmul_work(x: Any, w_q: Any, w_scale: Any, *, x_q_dtype: object = None, **hints: Any) -> Work:
    arithmetic = SHORT_NAMES[parse_dtype(x_q_dtype or x.dtype)]
    return Work(bytes_of(x, w_q, w_scale), 2 * x.shape[0] * w_q.size, arithmetic)


def _quantize_example(
    draw: Draw, *, tokens: int = 1, k: int, dtype: str = "bf16", q_dtype: str = "int8"
) -> Example:
    return Example({"x": draw.uniform((tokens, k), dtype, -2, 2)}, {"dtype": q_dtype})


def _matmul_example(
    draw: Draw,
    *,
    tokens: int = 1,
    k: int,
    n: int,
    dtype: str = "bf16",
    w_dtype: str = "int8",
    quantize_activations: bool = True,
    blocks: str | None = None,
    outliers: bool = False,
    signed: bool = True,
) -> Example:
    """`blocks` is written like 128x512x256. x lies in [-1, 1), or if not `signed` in [0, 1)."""
    if blocks is not None and not all(size.isdecimal() for size in blocks.split("x")):
        raise ArgumentError(f"blocks is {blocks!r}; expected three sizes, like 128x512x256")
    top = 128 if dtype_option("w_dtype", w_dtype, I8, FP8) == "int8" else 448
    arrays = {
        "x": draw.activations(tokens, k, dtype, outliers)
        if signed
        else draw.uniform((tokens, k), dtype, 0, 1),
        "w_q": draw.uniform((n, k), w_dtype, -top, top),
        "w_scale": draw.uniform((n,), "f32", 0.5 / top, 1.5 / top),
    }
    sizes = None if blocks is None else [int(size) for size in blocks.split("x")]
    return Example(arrays, {"x_q_dtype": w_dtype if quantize_activations else None, "blocks": sizes})


QUANTIZE_TENSOR = Op(
    function=quantize_tensor,
    definition=_quantize_definition,
    reference=_quantize_reference,
    example=_quantize_example,
    rows=(0,),
    cases=[{"tokens": 3, "k": 331}],
    more_cases=[
        {"tokens": 64, "k": 192, "dtype": dtype, "q_dtype": q_dtype}
        for dtype in ("bf16", "f16", "f32")
        for q_dtype in ("int8", "fp8")
    ],
)

# (tokens, K, N). Each axis takes each size once, beside different sizes on the others.
_TILED_SHAPES = ((128, 256, 512), (256, 512, 128), (512, 128, 256), (64, 192, 64), (192, 64, 192))
# (K, N) of the projections of common models.
_LARGE_SHAPES = (
    (1280, 8192), (28672, 4096), (4096, 14336), (4096, 4096),
    (6144, 4096), (7168, 8192), (8192, 1024), (8192, 3584),
)  # fmt: skip

QUANTIZED_MATMUL = Op(
    function=quantized_matmul,
    work=_matmul_work,
    definition=_matmul_definition,
    reference=_matmul_reference,
    example=_matmul_example,
    rows=(0,),
    cases=[
        {"tokens": 19, "k": 203, "n": 70},
        {"tokens": 5, "k": 192, "n": 33, "w_dtype": "fp8", "dtype": "f32"},
        {"tokens": 1, "k": 576, "n": 33, "quantize_activations": False, "outliers": True},
    ],
    more_cases=[
        *(
            {
                "tokens": tokens,
                "k": k,
                "n": n,
                "dtype": dtype,
                "w_dtype": w_dtype,
                "signed": False,
                "seed": 1234,
            }
            for tokens, k, n in _TILED_SHAPES
            for dtype in ("bf16", "f32")
            for w_dtype in ("int8", "fp8")
        ),
        {"tokens": 1, "k": 1000, "n": 50, "dtype": "f32", "outliers": True},
        {"tokens": 21, "k": 203, "n": 70, "dtype": "f16", "w_dtype": "fp8", "quantize_activations": False},
        {"tokens": 21, "k": 203, "n": 70, "dtype": "f32", "quantize_activations": False, "outliers": True},
        {"tokens": 128, "k": 4096, "n": 260, "w_dtype": "fp8"},
        {"tokens": 130, "k": 300, "n": 260, "blocks": "128x256x128"},
        *({"tokens": 128, "k": k, "n": n, "seed": 1234} for k, n in _LARGE_SHAPES),
    ],
)
