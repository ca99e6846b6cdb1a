"""StableHLO clamps the start of a slice so that it fits. IREE's gather reads wherever it points."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from quiree.compiler.repairs.rewriting import Repair, element, named
from quiree.compiler.stablehlo import Editor, dimension_numbers
from quiree.compiler.windows import keep_apart, may_be_window
from quiree.runtime.dtypes import I32
from quiree.targets.builder import Backend


def as_int32(indices: jax.Array) -> jax.Array:
    """An index that is too large for an int32 stays too large."""
    if indices.dtype.itemsize >= 4 and indices.dtype != I32:
        indices = jnp.clip(indices, -1 if indices.dtype.kind == "i" else 0, 2**31 - 1)
    return indices.astype(I32)


def _clamp(axis: int, highest: tuple[int, ...], indices: jax.Array) -> jax.Array:
    bounds = jnp.full(indices.shape, highest[0], I32)
    for component, bound in enumerate(highest):
        if bound != highest[0]:
            bounds = jnp.where(jax.lax.broadcasted_iota(I32, indices.shape, axis) == component, bound, bounds)
    return jnp.clip(as_int32(indices), 0, bounds)


def _clamp_gather(editor: Editor, gather: Any, backend: Backend) -> None:
    numbers = dimension_numbers(gather.attributes["dimension_numbers"])
    shape, sizes = gather.operands[0].type.shape, list(gather.attributes["slice_sizes"])
    (axis,) = numbers.get("index_vector_dim", [0])
    highest = tuple(shape[dim] - sizes[dim] for dim in numbers.get("start_index_map", []))
    if highest:
        clamp = functools.partial(_clamp, axis, highest)
        (gather.operands[1],) = editor.call((_clamp, axis, highest), clamp, [gather.operands[1]], gather)


def _widen_starts(editor: Editor, operation: Any, backend: Backend) -> None:
    """IREE reads a negative start of under 32 bits as a large one."""
    rank = len(operation.operands[0].type.shape)
    for position in range(len(operation.operands) - rank, len(operation.operands)):
        start = operation.operands[position]
        if element(start) != "i32":
            (operation.operands[position],) = editor.call(as_int32, as_int32, [start], operation)


def _copy_window(editor: Editor, operation: Any, backend: Backend) -> None:
    """IREE's LLVM back ends can't look elements up in a slice that has gaps between them."""
    if backend != "spirv" and may_be_window(operation.operands[0]):
        keep_apart(operation, 0)


REPAIRS: list[Repair] = [
    (named("gather reverse"), _copy_window),
    (named("gather"), _clamp_gather),
    (named("dynamic_slice dynamic_update_slice"), _widen_starts),
]
