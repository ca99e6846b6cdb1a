"""`kv_cache_update`: a block of slices goes by DMA into VMEM, and from there into the cache in place."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from quiree.ops.kv_cache import KV_CACHE_UPDATE
from quiree.runtime.errors import CompileError
from quiree.runtime.quantized import QuantizedKV
from quiree.targets.tpu import chips
from quiree.targets.tpu.kv_formats import quantize
from quiree.targets.tpu.launch import Window, launch
from quiree.targets.variant import DeclinedError, Site, kernel

_SLICES_PER_BLOCK = (64, 32, 16, 8, 4, 2, 1)


@kernel(KV_CACHE_UPDATE)
def kv_cache_update(
    site: Site,
    new_kv: jax.Array,
    slices: jax.Array,
    kv_cache: Any,
    num_slices: jax.Array,
    *,
    page_size: int,
    num_slices_per_block: int | None,
) -> Any:
    def by_dma(new: jax.Array, cache: jax.Array) -> jax.Array:
        attempt = functools.partial(_in_blocks, site, new, slices, cache, num_slices, page_size)
        if num_slices_per_block is None:
            return chips.first_that_fits(attempt, (min(size, slices.shape[1]) for size in _SLICES_PER_BLOCK))
        Window(cache).checked_bytes()
        try:
            return attempt(min(num_slices_per_block, slices.shape[1]))
        except DeclinedError as reason:
            raise CompileError(
                f"kv_cache_update: num_slices_per_block is {num_slices_per_block}, but {reason}. "
                "Leave it out, or give fewer"
            ) from None

    def by_scatter(new: jax.Array, cache: jax.Array) -> Any:
        return KV_CACHE_UPDATE.definition(new, slices, cache, num_slices, page_size=page_size)

    if not isinstance(kv_cache, QuantizedKV):
        return by_dma(new_kv, kv_cache)
    new_codes, *new_rest = quantize(site, new_kv, kv_cache.format, kv_cache.group_size)
    (codes, *rest), structure = jax.tree.flatten(kv_cache)
    try:
        codes = by_dma(new_codes.view(codes.dtype), codes)
    except DeclinedError:
        codes = by_scatter(new_codes, codes)
    # A token's scales are less than a tile, which no DMA moves.
    return jax.tree.unflatten(structure, [codes, *map(by_scatter, new_rest, rest)])


def _in_blocks(
    site: Site,
    new_kv: jax.Array,
    slices: jax.Array,
    cache: jax.Array,
    num_slices: jax.Array,
    page_size: int,
    per_block: int,
) -> jax.Array:
    width = slices.shape[1]
    # Plain StableHLO has no copy whose size is known only at run time.
    row_by_row = chips.tpu_variant(site).interpret is True

    def body(table: Any, count: Any, new: Any, _: Any, updated: Any, staged: Any, semaphore: Any) -> None:
        first = pl.program_id(0) * per_block

        def for_each_slice(act: Callable[[Any], None], inward: bool) -> None:
            @pl.loop(first, jnp.minimum(first + per_block, jnp.minimum(count[0], width)))
            def one_slice(column: jax.Array) -> None:
                to, source, length = (table[field * width + column] for field in range(3))
                valid = (length > 0) & (length <= page_size) & (to >= 0) & (source >= 0)
                valid &= (to <= len(cache) - length) & (source <= len(new_kv) - length)

                def move(start: Any, rows: Any) -> None:
                    held = staged.at[column - first, pl.ds(start, rows)]
                    if inward:
                        act(pltpu.make_async_copy(new.at[pl.ds(source + start, rows)], held, semaphore))
                    else:
                        act(pltpu.make_async_copy(held, updated.at[pl.ds(to + start, rows)], semaphore))

                if row_by_row:
                    pl.loop(0, jnp.where(valid, length, 0))(lambda row: move(row, 1))
                else:
                    pl.when(valid)(lambda: move(0, length))

        for inward in (True, False):
            for_each_slice(lambda copy: copy.start(), inward)
            if not row_by_row:  # There, a copy is over once it has started.
                for_each_slice(lambda copy: copy.wait(), inward)

    return launch(
        site,
        "kv_cache_update",
        body,
        [pl.cdiv(width, per_block)],
        [Window(new_kv), Window(cache)],
        [Window(cache)],
        scalars=[slices.reshape(-1), num_slices],
        scratch=[pltpu.VMEM((per_block, page_size, *cache.shape[1:]), cache.dtype), pltpu.SemaphoreType.DMA],
        updates=1,
    )[0]
