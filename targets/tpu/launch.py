"""Calls a Pallas kernel, once its blocks are known to suit the chip."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.pallas.mosaic.lowering import register_lowering_rule
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from quiree.runtime.dtypes import F16, F32
from quiree.runtime.integers import round_up
from quiree.targets.tpu import chips
from quiree.targets.variant import DeclinedError, Site

# The ops' formulas use barriers against rewrites that Mosaic does not make, and it has no rule for them.
register_lowering_rule(jax.lax.optimization_barrier_p)(lambda context, *values: values)


@dataclass(frozen=True)
class Window:
    """The block of an array, or of a result of that shape, that a step of the grid has in VMEM.

    `place(*step, *scalars)` numbers the block. An axis whose size is None is indexed and dropped.
    With no `block`, the array stays in HBM and the kernel moves it by DMA.
    """

    array: Any
    block: tuple[int | None, ...] | None = None
    place: Callable[..., tuple[Any, ...]] | None = None

    def checked_bytes(self) -> int:
        shape, dtype = self.array.shape, self.array.dtype
        if dtype == F16:
            raise DeclinedError("Mosaic has no f16")
        if self.block is None:
            chips.check_dma(shape, dtype)
            return 0
        sizes = [size or 1 for size in self.block]
        chips.check_block(sizes, shape, dtype)
        return 2 * chips.vmem_bytes(sizes, dtype)  # The next block arrives while this one is in use.

    @property
    def spec(self) -> pl.BlockSpec:
        return pl.BlockSpec(self.block, self.place) if self.block else pl.BlockSpec(memory_space=pl.ANY)


def launch(
    site: Site,
    name: str,
    body: Callable[..., None],
    grid: Sequence[Any],
    inputs: Sequence[Window],
    outputs: Sequence[Window],
    *,
    parallel_axes: int = 0,
    scalars: Sequence[jax.Array] = (),
    scratch: Sequence[Any] = (),
    temporaries: int = 0,
    updates: int | None = None,
) -> list[jax.Array]:
    """Runs `body(*scalars, *inputs, *outputs, *scratch)` on references, at each step of the grid.

    parallel_axes: how many of the grid's first axes may be shared between cores.
    scalars: int32 vectors, prefetched into SMEM.  temporaries: the bytes of the body's own values.
    updates: the input that the first output replaces in place.
    """
    buffers = [item for item in scratch if getattr(item, "memory_space", None) == pltpu.VMEM]
    vmem = sum(window.checked_bytes() for window in (*inputs, *outputs))
    vmem += temporaries + sum(chips.vmem_bytes(buffer.shape, buffer.dtype) for buffer in buffers)
    chips.check_memory(site, vmem, sum(4 * round_up(vector.size, chips.LANES) for vector in scalars))
    call = pl.pallas_call(
        body,
        [jax.ShapeDtypeStruct(window.array.shape, window.array.dtype) for window in outputs],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(scalars),
            grid=tuple(grid),
            in_specs=[window.spec for window in inputs],
            out_specs=[window.spec for window in outputs],
            scratch_shapes=list(scratch),
        ),
        input_output_aliases={} if updates is None else {len(scalars) + updates: 0},
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=[
                pltpu.PARALLEL if axis < parallel_axes else pltpu.ARBITRARY for axis in range(len(grid))
            ],
            vmem_limit_bytes=chips.chip(site).vmem_capacity_bytes * 15 // 16,
        ),
        interpret=chips.tpu_variant(site).interpret,
        name=name,
    )
    return list(call(*scalars, *(window.array for window in inputs)))


def without_f16(array: jax.Array) -> jax.Array:
    return array.astype(F32) if array.dtype == F16 else array


def pad_columns(array: jax.Array, multiple: int) -> jax.Array:
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % multiple)])


def iota(shape: Sequence[int], axis: int) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, shape, axis)


def contract(subscripts: str, first: jax.Array, second: jax.Array) -> jax.Array:
    """A product on the MXU, summed in 32 bits. By default, it would round f32 inputs to bf16."""
    return jnp.einsum(
        subscripts,
        first,
        second,
        precision="highest" if first.dtype == F32 else "default",
        preferred_element_type=jnp.int32 if first.dtype == jnp.int8 else F32,
    )
