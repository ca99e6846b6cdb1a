"""Reductions and running totals. IREE adds narrow floats in their own type, where a sum soon stalls.

Under SPIR-V it also gives a whole row to one thread, and overruns workgroup memory.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from quiree.compiler.repairs import kernels
from quiree.compiler.repairs.formulas import Body, body_of, evaluate
from quiree.compiler.repairs.kernels import THREADS, Array
from quiree.compiler.repairs.rewriting import (
    FP8_ELEMENT,
    NARROW_FLOATS,
    Repair,
    element,
    named,
    retype_as_f32,
    substitute,
    suit_kernels,
    widen,
)
from quiree.compiler.stablehlo import Editor
from quiree.targets import builder as b

# A thread folds at least this many elements before it meets others.
_SHORTEST_PART = 8


def _fold(
    backend: b.Backend, body: Body, axes: tuple[int, ...], direction: int, *operands: jax.Array
) -> list[jax.Array]:
    """A reduction, or with a `direction` of 1 or -1, the running totals that way.

    `operands` holds the arrays, then their initial values. On a GPU, each of a row's threads folds
    one part of it. Elements meet in their order, as `argmax` needs to find the first NaN.
    """
    count, shape = len(body), operands[0].shape
    length = math.prod(shape[axis] for axis in axes)
    rows = operands[0].size // length
    parts = 1 if backend == "cpu" else min(THREADS, 1 << max(length // _SHORTEST_PART, 1).bit_length() - 1)

    def fold_row(buffers: Sequence[Array], row: b.Value, part: b.Value, is_live: b.Value) -> None:
        sources, initials, results = buffers[:count], buffers[count : 2 * count], buffers[2 * count :]
        origin = sources[0].offset(sources[0].other_axes(*axes), row)
        start, stop = (at * (length // parts) + b.minimum(at, length % parts) for at in (part, part + 1))

        def place(step: b.Value) -> b.Index:
            return origin + sources[0].offset(axes, length - 1 - step if direction < 0 else step)

        def take(totals: Sequence[b.Variable], step: b.Value) -> None:
            _assign(totals, evaluate(body, totals, [source[place(step)] for source in sources]))

        totals = [b.Variable(initial[0]) for initial in initials]
        if parts > 1:
            own = [b.Variable(source[place(start)]) for source in sources]
            for step in b.loop(start + 1, stop):
                take(own, step)
            scratch = _running_totals(body, [source.scratch(THREADS) for source in sources], own, part, parts)
            with b.when(part > 0):
                _assign(totals, evaluate(body, totals, [earlier[b.thread() - 1] for earlier in scratch]))
            if not direction:
                _assign(totals, evaluate(body, totals, own))
        if direction or parts == 1:
            for step in b.loop(start, b.where(is_live, stop, start)):
                take(totals, step)
                for result, total in zip(results, totals if direction else (), strict=False):
                    result[place(step)] = total
        if not direction:
            with b.when(is_live & part.equals(parts - 1)):
                for result, total in zip(results, totals, strict=True):
                    result[row] = total

    def kernel(*buffers: Array) -> None:
        # Every thread must reach the barriers, so those past the end repeat the last row.
        items = kernels.each(rows) if parts == 1 else [kernels.workgroup() * THREADS + b.thread()]
        for item in items:
            fold_row(buffers, b.minimum(item // parts, rows - 1), item % parts, item < rows * parts)

    kept = shape if direction else tuple(size for axis, size in enumerate(shape) if axis not in axes)
    outputs = [jax.ShapeDtypeStruct(kept, operand.dtype) for operand in operands[:count]]
    return kernels.launch("scan" if direction else "reduce", backend, rows * parts, kernel, operands, outputs)


def _assign(variables: Sequence[b.Variable], values: Sequence[b.Value]) -> None:
    for variable, value in zip(variables, [b.Value(v.parts, v.dtype) for v in values], strict=True):
        variable.set(value)


def _running_totals(
    body: Body, scratch: list[Array], own: Sequence[b.Variable], part: b.Value, parts: int
) -> list[Array]:
    """Leaves in each thread's place the fold of its row's parts up to its own."""
    totals, thread = [b.Variable(value) for value in own], b.thread()

    def publish() -> None:
        for shared, total in zip(scratch, totals, strict=True):
            shared[thread] = total
        b.barrier()

    publish()
    for level in b.loop(parts.bit_length() - 1):
        with b.when(part >= 1 << level):
            _assign(totals, evaluate(body, [shared[thread - (1 << level)] for shared in scratch], totals))
        b.barrier()
        publish()
    return scratch


def _accumulate_in_f32(editor: Editor, operation: Any) -> None:
    block = operation.regions[0].blocks[0]
    is_sum = block.operations[0].operation.name in named("add multiply") and len(block.operations) == 2
    if is_sum and element(block.arguments[0]) in NARROW_FLOATS:
        for value in (*block.arguments, block.operations[0].result):
            retype_as_f32(value)
        widen(editor, operation)


def _repair_reduce(editor: Editor, reduce: Any, backend: b.Backend) -> None:
    is_fp8 = FP8_ELEMENT in map(element, reduce.operands)
    needs_kernel = is_fp8 or backend == "spirv" or (backend != "cpu" and len(reduce.results) > 1)
    if needs_kernel and suit_kernels(reduce.operands) and (body := body_of(reduce)):
        substitute(editor, reduce, _fold, backend, body, tuple(sorted(reduce.attributes["dimensions"])), 0)
    else:
        _accumulate_in_f32(editor, reduce)


def _running_direction(window: Any) -> tuple[int, int] | None:
    """The axis and direction of a `reduce_window` that is how JAX writes a running total."""
    shape, attributes = window.operands[0].type.shape, window.attributes
    steps = ("window_strides", "base_dilations", "window_dilations")
    if "padding" not in attributes or any(set(attributes[n]) != {1} for n in steps if n in attributes):
        return None
    given = list(attributes["window_dimensions"]), np.array(attributes["padding"]).tolist()
    for axis, length in enumerate(shape):
        sizes = [length if at == axis else 1 for at in range(len(shape))]
        for direction in (1, -1):
            if given == (sizes, [[size - 1, 0][::direction] for size in sizes]):
                return axis, direction
    return None


def _repair_window(editor: Editor, window: Any, backend: b.Backend) -> None:
    running = _running_direction(window)
    if running and suit_kernels(window.operands) and (body := body_of(window)):
        substitute(editor, window, _fold, backend, body, running[:1], running[1])
    else:
        _accumulate_in_f32(editor, window)


REPAIRS: list[Repair] = [(named("reduce"), _repair_reduce), (named("reduce_window"), _repair_window)]
