"""IREE sorts by bubbling, which takes minutes for a vocabulary, and its top-k skips NaN and -inf."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from quiree.compiler.repairs import kernels
from quiree.compiler.repairs.formulas import Formula, body_of, total_order
from quiree.compiler.repairs.kernels import Array
from quiree.compiler.repairs.rewriting import Repair, named, substitute, suit_kernels
from quiree.compiler.stablehlo import Editor
from quiree.runtime.dtypes import I32
from quiree.targets import builder as b

_MERGED_RUNS_LOG2 = 2
# Up to this length, one pass compares each element with every other.
_SHORT = 64
# Up to this many, keeping the best by insertion is quick even for a row in the worst order.
_FEW = 256


def _merge_sort(
    backend: b.Backend, precedes: Callable[..., b.Value], axis: int, kept: int, arrays: Sequence[jax.Array]
) -> list[jax.Array]:
    """The first `kept` places of a stable sort. `precedes` takes each array's left and right element.

    A pass merges sorted runs: each element finds its rank among the other runs by bisection.
    """
    length, size = arrays[0].shape[axis], arrays[0].size
    ways = length if length <= _SHORT else 1 << _MERGED_RUNS_LOG2

    def merge(level: Array, *buffers: Array) -> None:
        sources, targets = buffers[: len(arrays)], buffers[len(arrays) :]
        shift, stride = level[0], sources[0].stride(axis)

        def goes_before(row: b.Value, other: b.Value, own: b.Value) -> b.Value:
            """Of two equal elements, the one that is earlier now stays so."""
            places = b.maximum(other, own), b.minimum(other, own)
            is_swapped = precedes(*(source[row + at * stride] for source in sources for at in places))
            return is_swapped ^ (other < own)

        for item in kernels.each(size):
            place = (item // stride % length).to(I32)
            row, run = item - place * stride, place >> shift
            first_run, rank = run // ways * ways, b.Variable(place - (run << shift))

            for way in b.loop(ways):
                other_run = first_run + way.to(I32)
                start = other_run << shift
                filled = b.minimum(b.minimum(length - start, 1 << shift), kept)
                with b.when(other_run.differs(run) & (filled > 0) & (rank < kept)):
                    ahead, top_bit = b.Variable(0, I32), b.minimum(shift, kept.bit_length() - 1)
                    for step in b.loop(top_bit + 1):
                        probe = b.minimum(ahead + (1 << top_bit - step.to(I32)), filled)
                        ahead.set(b.where(goes_before(row, start + probe - 1, place), probe, ahead))
                    rank += ahead
            with b.when(rank < kept):
                # An order that is not strict and weak could otherwise send an element past the end.
                to = b.minimum((first_run << shift) + rank, length - 1)
                for source, target in zip(sources, targets, strict=True):
                    target.copy(row + to * stride, source, item)

    shifts = [0] if length <= _SHORT else range(0, (length - 1).bit_length(), _MERGED_RUNS_LOG2)
    for shift in shifts:
        arrays = kernels.launch("sort", backend, size, merge, [np.array([shift], I32), *arrays], arrays)
    return [jax.lax.slice_in_dim(array, 0, kept, axis=axis) for array in arrays]


def _keep_best(precedes: Callable[[b.Value, b.Value], b.Value], k: int, values: jax.Array) -> list[jax.Array]:
    """On the CPU, one pass over each row, in which few elements beat the last of the best so far."""
    length, shape = values.shape[-1], (*values.shape[:-1], k)

    def select(source: Array, best: Array, places: Array) -> None:
        for row in kernels.each(values.size // length):
            first = row * k
            for place in b.loop(length):
                at, held = row * length + place, b.minimum(place, k)
                with b.when((held < k) | precedes(source[at], best[first + k - 1])):
                    free = b.Variable(b.minimum(held, k - 1))
                    for _ in b.loop(free.get()):
                        with b.when(precedes(source[at], best[first + free - 1])):
                            for array in (best, places):
                                array.copy(first + free, array, first + free - 1)
                            free.set(free - 1)
                    best.copy(first + free, source, at)
                    places[first + free] = place.to(I32)

    outputs = [jax.ShapeDtypeStruct(shape, dtype) for dtype in (values.dtype, I32)]
    return kernels.launch("top_k", "cpu", values.size // length, select, [values], outputs)


def _sort(backend: b.Backend, precedes: Formula, axis: int, *arrays: jax.Array) -> list[jax.Array]:
    return _merge_sort(backend, precedes, axis, arrays[0].shape[axis], arrays)


def _top_k(
    backend: b.Backend,
    beats: Callable[..., b.Value],
    axis: int,
    k: int,
    values: jax.Array,
    *unused: jax.Array,
) -> list[jax.Array]:
    def precedes(left: b.Value, right: b.Value, *places: b.Value) -> b.Value:
        return beats(total_order(left), total_order(right))

    if backend == "cpu" and k <= _FEW and axis == values.ndim - 1:
        return _keep_best(precedes, k, values)
    return _merge_sort(
        backend, precedes, axis, k, [values, jax.lax.broadcasted_iota(I32, values.shape, axis)]
    )


def _replace_sort(editor: Editor, sort: Any, backend: b.Backend) -> None:
    if suit_kernels(sort.operands) and (body := body_of(sort)):
        axis = sort.attributes["dimension"].value % sort.operands[0].type.rank
        substitute(editor, sort, _sort, backend, body[0], axis)


def _replace_top_k(editor: Editor, top_k: Any, backend: b.Backend) -> None:
    if suit_kernels(top_k.results):
        substitute(
            editor,
            top_k,
            _top_k,
            backend,
            operator.gt,
            top_k.operands[0].type.rank - 1,
            top_k.attributes["k"].value,
        )


def _replace_approximate_top_k(editor: Editor, call: Any, backend: b.Backend) -> None:
    """As for JAX on the CPU, the answer is exact."""
    if call.attributes["call_target_name"].value == "ApproxTopK" and suit_kernels(call.results):
        axis = call.attributes["mhlo.backend_config"]["reduction_dim"].value
        beats = operator.gt if "top_k_gt" in str(call.attributes["called_computations"]) else operator.lt
        substitute(editor, call, _top_k, backend, beats, axis, call.results[0].type.shape[axis])


REPAIRS: list[Repair] = [
    (named("sort"), _replace_sort),
    (named("chlo.top_k"), _replace_top_k),
    (named("custom_call"), _replace_approximate_top_k),
]
