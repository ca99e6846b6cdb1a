"""What a generation of TPU allows. JAX exports kernels that break these limits, and only a TPU objects."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from jax.experimental.pallas import tpu as pltpu

from quiree.runtime.integers import next_power_of_two, round_up
from quiree.targets.tpu import TpuVariant
from quiree.targets.variant import DeclinedError, Site

LANES = 128

_Choice = TypeVar("_Choice")
_Result = TypeVar("_Result")


def tpu_variant(site: Site) -> TpuVariant:
    assert isinstance(site.variant, TpuVariant)
    return site.variant


def chip(site: Site) -> Any:
    """JAX's description of one of its cores."""
    generation = tpu_variant(site).generation
    return pltpu.get_tpu_info_for_chip(pltpu.ChipVersion("7x" if generation == "v7" else generation), 1)


def vmem_budget(site: Site) -> int:
    """The last quarter is left for the registers that Mosaic spills."""
    return int(chip(site).vmem_capacity_bytes) * 3 // 4


def packing(dtype: Any) -> int:
    """How many rows share the 32 bits of a sublane."""
    return 4 // int(np.dtype(dtype).itemsize)


def tile_rows(dtype: Any) -> int:
    return 8 * packing(dtype)


def vmem_bytes(shape: Sequence[int], dtype: Any) -> int:
    """The last two axes take whole tiles."""
    *outer, rows, columns = (1, *shape)
    elements = math.prod(outer) * round_up(rows, tile_rows(dtype)) * round_up(columns, LANES)
    return elements * 4 // packing(dtype)


def check_block(block: Sequence[int], shape: Sequence[int], dtype: Any) -> None:
    """Each of the last two axes of a block is whole tiles, or the whole of the array's."""
    tile = (tile_rows(dtype), LANES)
    if any(
        size % multiple and size != whole
        for size, whole, multiple in zip(block[-2:], shape[-2:], tile, strict=True)
    ):
        raise DeclinedError(f"a {np.dtype(dtype)} block of {tuple(block)} is not whole tiles of {tile}")


def check_dma(shape: Sequence[int], dtype: Any) -> None:
    """A DMA that a kernel starts itself moves whole tiles. In HBM, a short axis gets a shorter tile."""
    rows, columns = shape[-2:]
    tile = min(tile_rows(dtype), max(packing(dtype), next_power_of_two(rows))), LANES
    if rows % tile[0] or columns % LANES:
        raise DeclinedError(f"a DMA can't move {np.dtype(dtype)} {(rows, columns)}: its tiles are {tile}")


def check_memory(site: Site, vmem: int, smem: int) -> None:
    limits = {"VMEM": (vmem, vmem_budget(site)), "SMEM": (smem, chip(site).smem_capacity_bytes * 3 // 4)}
    for memory, (needed, budget) in limits.items():
        if needed > budget:
            raise DeclinedError(
                f"it needs {needed / 2**20:.2f} MiB of {memory}, "
                f"and the budget of {site.variant.name} is {budget / 2**20:g} MiB"
            )


def row_blocks(rows: int, dtype: Any, most: int = 512) -> list[int]:
    """Heights for a block, from the most that is of use down to one tile."""
    halvings = range((most // tile_rows(dtype)).bit_length())
    return [min(most >> times, round_up(rows, tile_rows(dtype))) for times in halvings]


def first_that_fits(attempt: Callable[[_Choice], _Result], choices: Iterable[_Choice]) -> _Result:
    """The result with the first block size that the chip allows."""
    *larger, smallest = dict.fromkeys(choices)
    for choice in larger:
        try:
            return attempt(choice)
        except DeclinedError:
            continue
    return attempt(smallest)
