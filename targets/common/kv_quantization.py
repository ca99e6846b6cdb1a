"""The quantizers of rows, and their inverses."""

import functools

import jax

from quiree.ops import kv_quantization as ops
from quiree.ops.w8a8 import QUANTIZE_TENSOR
from quiree.runtime.dtypes import F32, parse_dtype
from quiree.runtime.quantized import KV_FORMATS, kv_shapes
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets.common.kv_formats import KvRows, kv_arrays, quantizing_teams
from quiree.targets.common.rows import Team, Teams, row_count
from quiree.targets.variant import Site, kernel


def quantize(site: Site, x: jax.Array, *, format: str, group_size: int | None = None) -> list[jax.Array]:
    """Codes and scales, and for int4 zeros."""
    codes, scales = kv_shapes(x.shape, group_size)
    outputs = [
        Tensor.of(codes, KV_FORMATS[format].dtype),
        *[Tensor.of(scales, F32)] * (2 if group_size else 1),
    ]
    cache = ops.record_of(format, *outputs, group_size=group_size)

    def body(team: Team, x: b.Buffer, *parts: b.Buffer) -> None:
        rows = KvRows.of(cache, *parts).by_groups()
        rows.quantize(team, team.index, team.row(x, width=rows.dim))

    return quantizing_teams(site, cache, row_count(x), x.dtype).launch(
        f"quantize_{format}", body, [x], outputs
    )


def dequantize(
    site: Site, *arrays: jax.Array, format: str, dtype: str, group_size: int | None = None
) -> jax.Array:
    cache, wanted = ops.record_of(format, *arrays, group_size=group_size), parse_dtype(dtype)

    def body(team: Team, *buffers: b.Buffer) -> None:
        rows, decoded = KvRows.of(cache, *buffers[:3]), team.output(buffers[3])
        for at in team.sweep(prefetch=[decoded]):
            decoded[at] = rows.load(team.index, at.column, at.lanes)

    teams = Teams(site, row_count(cache), cache.shape[-1], wanted, most_lanes=group_size)
    return teams.launch(f"dequantize_{format}", body, kv_arrays(cache), [Tensor.of(cache.shape, wanted)])[0]


@kernel(QUANTIZE_TENSOR)
def quantize_tensor(site: Site, x: jax.Array, *, dtype: str) -> tuple[jax.Array, jax.Array]:
    codes, scales = quantize(site, x, format=dtype)
    return codes, scales[..., None]


for _format, _quantizer, _inverse in (
    ("int8", ops.QUANTIZE_KV_INT8, ops.DEQUANTIZE_KV_INT8),
    ("fp8", ops.QUANTIZE_KV_FP8_PER_TOKEN, ops.DEQUANTIZE_KV_FP8_PER_TOKEN),
    ("int4", ops.QUANTIZE_KV_INT4, ops.DEQUANTIZE_KV_INT4),
):
    kernel(_quantizer)(functools.wraps(quantize)(functools.partial(quantize, format=_format)))
    kernel(_inverse)(functools.wraps(dequantize)(functools.partial(dequantize, format=_format)))
