"""The dense linear layer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quiree.ops.draw import Draw
from quiree.ops.op import Example, Op
from quiree.ops.sharding import Axis, check_spec, sharded_linear
from quiree.ops.work import bytes_of, product_work
from quiree.runtime.checks import check_dtype, check_shape
from quiree.runtime.dtypes import FLOATS, HostArray
from quiree.runtime.errors import about
from quiree.runtime.manifest import Work

# A reference widens so many rows of a weight to float64 at a time.
REFERENCE_ROWS = 256


def linear(x: Any, weight: Any, *, mesh: Any = None, weight_pspec: Any = None) -> jax.Array:
    """`x @ weight.T`, summed in f32 and rounded once to x's dtype.

    x: [..., K].  weight: [N, K].  Result: [..., N].  Each is bf16, f16 or f32.
    mesh, weight_pspec: shard the weight by rows, as `P("x", None)` does, by columns, or by both.
    """
    with about("linear"):
        n, k = check_shape("weight", weight, "N", "K")
        check_dtype("weight", weight, *FLOATS)
        check_shape("x", x, "...", k, why=f"for a weight of shape {weight.shape}")
        check_dtype("x", x, *FLOATS)
        spec = check_spec(mesh, "weight_pspec", weight_pspec, Axis("rows", n), Axis("columns", k))
    return sharded_linear(LINEAR, mesh, spec, x, [weight], [spec])


def times_transposed(x: jax.Array, weight: jax.Array) -> jax.Array:
    """`x @ weight.T` in f32 throughout, also on devices whose default precision is lower."""
    return jnp.matmul(x.astype(jnp.float32), weight.astype(jnp.float32).T, precision="highest")


def _definition(x: jax.Array, weight: jax.Array) -> jax.Array:
    return times_transposed(x, weight).astype(x.dtype)


def _reference(x: HostArray, weight: HostArray) -> HostArray:
    return x.astype(np.float64) @ weight.astype(np.float64).T


def _work(x: Any, weight: Any) -> Work:
    return product_work(bytes_of(x, weight), x, [weight], x.shape[0])


def _example(
    draw: Draw, *, tokens: int = 1, k: int, n: int, dtype: str = "bf16", outliers: bool = False
) -> Example:
    return Example({"x": draw.activations(tokens, k, dtype, outliers), "weight": draw.uniform((n, k), dtype)})


LINEAR = Op(
    function=linear,
    work=_work,
    definition=_definition,
    reference=_reference,
    example=_example,
    rows=(0,),
    cases=[
        {"tokens": 4, "k": 128, "n": 128, "dtype": "f32", "seed": 17},
        {"tokens": 1, "k": 576, "n": 33, "dtype": "bf16"},
        {"tokens": 37, "k": 203, "n": 70, "dtype": "f16", "outliers": True},
    ],
    more_cases=[
        *(
            {"tokens": 2, "k": 4096, "n": 4096, "dtype": dtype, "seed": 31}
            for dtype in ("bf16", "f16", "f32")
        ),
        *({"tokens": 130, "k": 576, "n": 1536, "dtype": dtype} for dtype in ("bf16", "f16", "f32")),
        {"tokens": 2, "k": 3, "n": 1, "dtype": "bf16"},
    ],
)
