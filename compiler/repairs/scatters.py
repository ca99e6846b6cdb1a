"""StableHLO skips an update that does not fit. IREE writes wherever it points, so a kernel scatters."""

import functools
import math
import operator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from quiree.compiler.repairs import kernels
from quiree.compiler.repairs.formulas import Formula, body_of
from quiree.compiler.repairs.gathers import as_int32
from quiree.compiler.repairs.kernels import Array
from quiree.compiler.repairs.rewriting import Repair, element, named, substitute, suit_kernels
from quiree.compiler.stablehlo import Editor, dimension_numbers, replace
from quiree.runtime.dtypes import I32
from quiree.runtime.errors import CompileError
from quiree.targets import builder as b

# Mesa's software driver ends a thread's loops after 65535 rounds.
_STEPS_PER_DISPATCH = 32768
_REPLACE = Formula("argument", detail=1)


@dataclass(frozen=True)
class _Geometry:
    """Where each axis of the updates lies in the operand or in the indices."""

    # Pairs of an axis of the updates, and the operand's axis that it runs along.
    windows: tuple[tuple[int, int], ...]
    batches: tuple[tuple[int, int], ...]
    # Pairs of an axis of the updates, and the axis of the indices that it runs along.
    lookups: tuple[tuple[int, int], ...]
    vector_axis: int
    # The operand's axis for each component of an index.
    indexed: tuple[int, ...]
    # Axes of the updates along which two may hit one element, so that they must go in order.
    serial: tuple[int, ...]

    @classmethod
    def of(cls, scatter: Any) -> "_Geometry":
        numbers = dimension_numbers(scatter.attributes["scatter_dimension_numbers"])

        def axes(operand: int, without: list[int]) -> list[int]:
            return [axis for axis in range(scatter.operands[operand].type.rank) if axis not in without]

        in_window, indexed = (
            numbers.get("update_window_dims", []),
            numbers.get("scatter_dims_to_operand_dims", []),
        )
        batched, (vector_axis,) = numbers.get("input_batching_dims", []), numbers.get("index_vector_dim", [0])
        windows = dict(
            zip(in_window, axes(0, numbers.get("inserted_window_dims", []) + batched), strict=True)
        )
        lookups = dict(zip(axes(2, in_window), axes(1, [vector_axis]), strict=True))
        batch_of = dict(zip(numbers.get("scatter_indices_batching_dims", []), batched, strict=True))
        batches = {axis: batch_of[lookup] for axis, lookup in lookups.items() if lookup in batch_of}
        serial = [axis for axis in lookups if axis not in batches]
        if math.prod(scatter.operands[2].type.shape[axis] for axis in serial) > 1:
            serial += [axis for axis, target in windows.items() if target in indexed]
        return cls(
            tuple(windows.items()),
            tuple(batches.items()),
            tuple(lookups.items()),
            vector_axis,
            tuple(indexed),
            tuple(serial),
        )


def _scatter(
    backend: b.Backend,
    geometry: _Geometry,
    combine: Formula,
    operand: jax.Array,
    indices: jax.Array,
    updates: jax.Array,
) -> jax.Array:
    steps = math.prod(updates.shape[axis] for axis in geometry.serial)
    items, per_dispatch = updates.size // steps, _STEPS_PER_DISPATCH if backend == "spirv" else steps
    extents = {target: updates.shape[axis] for axis, target in geometry.windows}

    def update(indices: Array, updates: Array, result: Array, at: dict[int, b.Index]) -> None:
        vector = indices.position({lookup: at[axis] for axis, lookup in geometry.lookups})
        place = result.position({target: at[axis] for axis, target in geometry.windows + geometry.batches})
        fits = [b.constant(0, I32).equals(0)]
        for component, axis in enumerate(geometry.indexed):
            start = indices[vector + component * indices.stride(geometry.vector_axis)]
            fits.append((start >= 0) & (start <= result.shape[axis] - extents.get(axis, 1)))
            place = place + b.as_index(start) * result.stride(axis)
        with b.when(functools.reduce(operator.and_, fits)):
            if combine == _REPLACE:
                result.copy(place, updates, updates.position(at))
            else:
                result[place] = combine(result[place], updates[updates.position(at)])

    def body(indices: Array, updates: Array, *rest: Array) -> None:
        first = b.as_index(rest[0][0] if len(rest) > 1 else 0)
        for step in b.loop(first, b.minimum(first + per_dispatch, steps)):
            for item in kernels.each(items):
                at = updates.coordinates(updates.other_axes(*geometry.serial), item)
                update(indices, updates, rest[-1], at | updates.coordinates(geometry.serial, step))

    # An index with no components is never read, but a buffer can't be empty.
    starts = as_int32(indices) if indices.size else np.zeros(1, I32)
    for first in range(0, steps, per_dispatch):
        inputs = [starts, updates, *([np.array([first], I32)] if steps > per_dispatch else [])]
        (operand,) = kernels.launch("scatter", backend, items, body, inputs, updated=[operand])
    return operand


def _replace_scatter(editor: Editor, scatter: Any, backend: b.Backend) -> None:
    if len(scatter.results) != 1:
        raise CompileError("a scatter into several arrays at once is not supported; update each by itself")
    operand, _, updates = scatter.operands
    if 0 in operand.type.shape + updates.type.shape:
        replace(scatter, [operand])
        return
    if not suit_kernels([operand]):
        raise CompileError(
            f"a scatter into {element(operand)} is not supported; use real numbers of 8 to 32 bits"
        )
    body = body_of(scatter)
    if body is None:
        raise CompileError(
            "a scatter can set, add, subtract, multiply, or take a min or max; "
            "for `.at[i].apply(f)`, write `.at[i].set(f(x[i]))`"
        )
    substitute(editor, scatter, _scatter, backend, _Geometry.of(scatter), body[0])


REPAIRS: list[Repair] = [(named("scatter"), _replace_scatter)]
