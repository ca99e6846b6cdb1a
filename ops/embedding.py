"""Looking up token embeddings in a dense or an affine-quantized table."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quiree.ops.affine import check_affine_weight, dequantize, reference_rows
from quiree.ops.draw import Draw, in_every_dtype
from quiree.ops.op import Example, Guard, Op
from quiree.ops.options import check_indices, dtype_option
from quiree.ops.work import bytes_of, part_of
from quiree.runtime.checks import check_dtype, check_positive, check_shape
from quiree.runtime.dtypes import FLOATS, HostArray, parse_dtype
from quiree.runtime.errors import about
from quiree.runtime.guards import indices_below
from quiree.runtime.manifest import Work
from quiree.runtime.quantized import BITS, AffineWeight


def embedding_lookup(table: Any, ids: Any, *, dtype: object = None) -> jax.Array:
    """`table[ids]`. Of a quantized table, only those rows are decoded, in f32.

    table: [V, D], an array in bf16, f16 or f32, or an `AffineWeight`.  ids: int32 [..., T].
    Result: [..., T, D] in `dtype`; by default that of the array, whose bits are copied, or of the scales.
    An id must be in [0, V). One computed on the device is clamped to that.
    """
    with about("embedding_lookup"):
        if isinstance(table, AffineWeight):
            check_affine_weight("table", table)
            check_shape("table.packed", table.packed, "V", "words")
            stored = table.scales.dtype
        else:
            check_shape("table", table, "V", "D")
            stored = check_dtype("table", table, *FLOATS)
        check_indices("ids", ids, "...", "T")
        dtype = dtype_option("dtype", stored if dtype is None else dtype, *FLOATS)
    result: jax.Array = EMBEDDING_LOOKUP(table, ids, dtype=dtype)
    return result


def _vocabulary(table: Any) -> int:
    return table.n if isinstance(table, AffineWeight) else int(table.shape[0])


def _definition(table: Any, ids: jax.Array, *, dtype: str) -> jax.Array:
    bounded = jnp.clip(ids, 0, _vocabulary(table) - 1)
    rows = jax.tree.map(lambda part: part[bounded], table)
    values: jax.Array = dequantize(rows) if isinstance(rows, AffineWeight) else rows
    return values.astype(parse_dtype(dtype))


def _guards(table: Any, ids: Any, **options: Any) -> list[Guard]:
    return [Guard(indices_below, (ids,), {"name": "ids", "count": _vocabulary(table), "of": "rows in table"})]


def _reference(table: Any, ids: HostArray, *, dtype: object = None) -> HostArray:
    if isinstance(table, AffineWeight):
        return reference_rows(table, ids)
    rows: HostArray = np.take(table, ids, axis=0)
    return rows if dtype is None or parse_dtype(dtype) == rows.dtype else rows.astype(np.float64)


def _work(table: Any, ids: HostArray, **options: Any) -> Work:
    return Work(bytes_of(ids) + part_of(table, len(np.unique(ids))))


def _example(
    draw: Draw,
    *,
    tokens: int = 1,
    vocabulary: int,
    dim: int,
    bits: int | None = None,
    group_size: int = 64,
    dtype: str = "bf16",
    out_dtype: str | None = None,
) -> Example:
    """With `bits`, the table is quantized."""
    shape = check_positive("vocabulary", vocabulary), dim
    table = draw.uniform(shape, dtype) if bits is None else draw.affine(shape, dtype, bits, group_size)
    ids = np.arange(5, 5 + tokens) * 0x9E3779B1 % vocabulary  # A multiplicative hash spreads them out.
    return Example({"table": table, "ids": ids.astype(np.int32)}, {"dtype": out_dtype})


EMBEDDING_LOOKUP = Op(
    function=embedding_lookup,
    work=_work,
    definition=_definition,
    reference=_reference,
    example=_example,
    guards=_guards,
    rows=(1,),
    cases=[
        {"tokens": 9, "vocabulary": 7, "dim": 83},
        {"tokens": 5, "vocabulary": 50, "dim": 192, "bits": 4, "out_dtype": "f32"},
    ],
    more_cases=[
        *in_every_dtype({"tokens": 8, "vocabulary": 64, "dim": 128, "seed": 5}),
        {"tokens": 3, "vocabulary": 64, "dim": 83, "dtype": "f32", "out_dtype": "f16"},
        *({"tokens": 19, "vocabulary": 19, "dim": 96, "bits": bits, "group_size": 32} for bits in BITS),
    ],
)
