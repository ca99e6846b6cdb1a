"""Prefill attention on the tensor cores. Sequences with few queries stay with the SIMT kernels."""

from typing import Any

import jax
import msgspec

from quiree.ops.attention_contiguous import FLASH_ATTENTION
from quiree.ops.attention_paged import RAGGED_PAGED_ATTENTION
from quiree.runtime.dtypes import BF16, F16, FP8, I8, SHORT_NAMES
from quiree.runtime.integers import ceil_div, next_power_of_two
from quiree.runtime.quantized import QuantizedKV
from quiree.targets.common.attention_batch import Batch, Contiguous, Paged
from quiree.targets.common.kv_formats import kv_arrays
from quiree.targets.cuda import launch
from quiree.targets.cuda.arguments import AttentionConstants, Cache, Lengths
from quiree.targets.cuda.launch import Launch
from quiree.targets.cuda.variant import CudaVariant, with_triton
from quiree.targets.simt import attention as simt
from quiree.targets.tuning import candidates, tuned
from quiree.targets.variant import DeclinedError, Site, SlowerError, kernel

_KERNEL = "attention.tensor_core_attention"
_LARGEST_HEAD = 256
# Every program reads all the sequences' bounds at once.
_MOST_SEQUENCES = 4096
_MOST_SUMS_A_THREAD = 192

candidates("tensor_core_attention", rows=(64, 128), keys=(16, 32, 64, 128), warps=(4, 8), stages=(1, 2, 3))


class Tile(msgspec.Struct, frozen=True):
    """Queries of one KV head, and the keys that they meet at each step."""

    rows: int
    keys: int
    warps: int
    stages: int


def _checked(site: Site, batch: Batch, stored: Any, converts: bool = False) -> CudaVariant:
    """`converts` says that the op itself takes the cache's values to q's dtype, or that they are codes."""
    dtype = batch.result.dtype
    if batch.token_counts[-1] <= simt.FEW_TOKENS:
        raise DeclinedError("its queries are too few for the tensor cores")
    if dtype not in (BF16, F16):
        raise SlowerError("tensor cores take bf16 or f16, and q is f32")
    if not converts and stored.dtype not in (dtype, I8, FP8):
        names = SHORT_NAMES[dtype], SHORT_NAMES[stored.dtype]
        raise SlowerError("tensor cores take one dtype, and q is {} and the cache {}".format(*names))
    if batch.dim % 8 or batch.dim > _LARGEST_HEAD:
        raise SlowerError(f"tensor cores take a D that is a multiple of 8 up to {_LARGEST_HEAD}")
    return with_triton(site)


def _tile(variant: CudaVariant, batch: Batch, format: str) -> Tile:
    width = next_power_of_two(batch.dim)
    # Before Hopper, the warps of a tile that is wider than it is tall exchange their scores.
    tall = batch.tokens * batch.heads >= 128 * variant.multiprocessors or (
        width == 128 and not variant.is_hopper
    )
    rows = 128 if tall and width <= 128 else 64
    # Decoding and capping both take registers.
    is_plain = format == SHORT_NAMES[batch.result.dtype] and batch.soft_cap is None
    keys = 64 if width <= (128 if is_plain else 64) else 32
    warps = rows // 16 if variant.is_hopper or width <= 128 else 8
    if width > 128 and not (is_plain or variant.is_hopper):
        rows = 32
    if width > 128 and format == "int4":
        keys, warps = 16, 8
    default = Tile(rows, keys, warps, 3 if variant.is_hopper else 2)

    def fits(tile: Tile) -> bool:
        return tile.rows * (width + tile.keys) <= _MOST_SUMS_A_THREAD * 32 * tile.warps

    facts = {"tokens": batch.tokens, "heads": batch.heads, "kv_heads": batch.kv_heads, "head_dim": batch.dim}
    paged = isinstance(batch, Paged)
    return tuned(variant, "tensor_core_attention", default, fits=fits, **facts, format=format, paged=paged)


def _constants(
    variant: CudaVariant, batch: Batch, tile: Tile, tokens: int, **others: Any
) -> AttentionConstants:
    sizes = batch.room, batch.capacity, batch.kv_heads, batch.group, batch.dim
    return AttentionConstants(
        tokens,
        simt.FEW_TOKENS,
        *sizes,
        batch.scale,
        batch.window,
        tile.rows,
        tile.keys,
        not variant.is_hopper,
        **others,
    )


@kernel(FLASH_ATTENTION)
def flash_attention(site: Site, q: Any, k: Any, v: Any, pos_offset: Any, kv_len: Any, **options: Any) -> Any:
    batch = Contiguous(q, k, v, pos_offset, kv_len, **options)
    variant, tokens = _checked(site, batch, k), q.shape[2]
    tile = _tile(variant, batch, SHORT_NAMES[k.dtype])
    grid = batch.room * ceil_div(tokens * batch.group, tile.rows) * batch.kv_heads, 1, 1
    lengths = Lengths(pos_offset=pos_offset.reshape(1), kv_len=kv_len.reshape(1))
    arguments = q, Cache(k, v), lengths, None, batch.result
    constants = _constants(variant, batch, tile, tokens, causal=options["causal"])
    return launch.run(variant, Launch(_KERNEL, grid, arguments, constants, tile.warps, tile.stages))[0]


def attend_with_few_queries(site: Site, *operands: Any, **options: Any) -> jax.Array:
    """The rows of the sequences with few queries, and of no sequence. The others are left unwritten."""
    batch = Paged(*operands, **options)
    batch.token_counts = range(1, simt.FEW_TOKENS + 1)
    result: jax.Array = simt.attend(batch, site.variant)
    return result


@kernel(RAGGED_PAGED_ATTENTION)
def ragged_paged_attention(site: Site, q: Any, kv_pages: Any, *indices: Any, **options: Any) -> Any:
    batch = Paged(q, kv_pages, *indices, **options)
    stored, scales, zeros = kv_arrays(kv_pages)
    static_scales = {name: options[name] for name in ("k_scale", "v_scale")}
    variant = _checked(site, batch, stored, scales is not None or None not in static_scales.values())
    if batch.room > _MOST_SEQUENCES:
        raise SlowerError(f"tensor cores take a table of up to {_MOST_SEQUENCES} sequences")
    format = kv_pages.static() if isinstance(kv_pages, QuantizedKV) else {}
    tile = _tile(variant, batch, str(format.get("format", SHORT_NAMES[stored.dtype])))
    pages, page_size = kv_pages.shape[:2]
    constants = _constants(
        variant,
        batch,
        tile,
        batch.tokens,
        soft_cap=batch.soft_cap,
        pages=pages,
        page_size=page_size,
        **static_scales,
        **format,
    )
    # Each long sequence may leave one tile partly filled.
    tiles = batch.tokens * batch.group // tile.rows + min(batch.room, batch.tokens // (simt.FEW_TOKENS + 1))
    codes = jax.lax.bitcast_convert_type(stored, FP8) if constants.format == "fp8" else stored
    others = attend_with_few_queries(site, q, kv_pages, *indices, **options)
    arguments = q, Cache(codes, None, scales, zeros), Lengths(*indices), others, batch.result
    # Triton shares the stages between reading the table and reading the pages.
    stages = 2 * tile.stages - 1
    grid = tiles * batch.kv_heads, 1, 1
    decodes = stored.dtype != q.dtype
    return launch.run(variant, Launch(_KERNEL, grid, arguments, constants, tile.warps, stages, decodes))[0]
