"""The greedy choice of a token."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quiree.ops.draw import Draw, in_every_dtype
from quiree.ops.op import Example, Op
from quiree.runtime.checks import check_dtype, check_positive, check_shape
from quiree.runtime.dtypes import FLOATS, HostArray
from quiree.runtime.errors import about


def argmax_rows(x: Any) -> jax.Array:
    """The column of each row's largest value.

    x: [..., N] in bf16, f16 or f32.  Result: int32 [...].
    The lowest column wins a tie. NaN counts as -inf, so a row with nothing above -inf gives 0.
    """
    with about("argmax_rows"):
        check_shape("x", x, "...", "N")
        check_dtype("x", x, *FLOATS)
    result: jax.Array = ARGMAX_ROWS(x)
    return result


def _definition(x: jax.Array) -> jax.Array:
    n = x.shape[-1]
    highest = jnp.where(jnp.isnan(x), -jnp.inf, x).max(-1, keepdims=True)
    # Two plain reductions leave no device a choice between ties. Fused, they overrun a GPU's shared memory.
    highest = jax.lax.optimization_barrier(highest)
    columns = jnp.arange(n, dtype=jnp.int32)
    return jnp.where((x == highest) | (highest == -jnp.inf), columns, n - 1).min(-1)


def _reference(x: HostArray) -> HostArray:
    return np.asarray(np.fmax(x.astype(np.float64), -np.inf).argmax(axis=-1), np.int32)


def _example(draw: Draw, *, tokens: int = 1, n: int, dtype: str = "bf16", peak: int | None = None) -> Example:
    """With `peak`, row r holds 100 in column `(peak + 7 * r) % n`."""
    x = draw.uniform((tokens, check_positive("n", n)), dtype)
    if peak is not None:
        x, rows = x.copy(), np.arange(tokens)
        x[rows, (peak % n + 7 * rows) % n] = 100
    return Example({"x": x})


ARGMAX_ROWS = Op(
    function=argmax_rows,
    definition=_definition,
    reference=_reference,
    example=_example,
    rows=(0,),
    cases=[{"tokens": 3, "n": 5003}],  # bf16 has so few values that each row's largest is tied.
    more_cases=[
        *in_every_dtype({"tokens": 8, "n": 256, "peak": 19, "seed": 19}),
        {"tokens": 2, "n": 151936, "peak": 151935, "dtype": "f32"},
    ],
)
