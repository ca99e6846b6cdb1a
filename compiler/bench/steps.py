"""The ops that a model's step calls, each as a case of its own."""

import collections
import copy
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from quiree.compiler import entries, stablehlo
from quiree.compiler.entries import Source
from quiree.compiler.fusion import fuse
from quiree.compiler.stablehlo import Use
from quiree.compiler.tracing import Program
from quiree.ops.draw import Draw
from quiree.ops.op import Call, Example, Op
from quiree.runtime import trees
from quiree.runtime.bench.models import why_not
from quiree.runtime.bench.workloads import Workload
from quiree.runtime.dtypes import I32, HostArray
from quiree.runtime.integers import ceil_div
from quiree.runtime.manifest import ModelInfo
from quiree.runtime.parity import Progress
from quiree.runtime.quantized import AffineWeight, QuantizedKV
from quiree.runtime.trees import Tensor

# The ops whose time depends on how long the sequences are.
_BY_LENGTH = ("ragged_paged_attention",)


def step_sources(
    model: Sequence[Source], info: ModelInfo, workloads: Sequence[Workload], progress: Progress
) -> tuple[list[Source], dict[str, dict[str, int]]]:
    """The cases, and how many times a step of each workload calls each.

    A workload whose tokens do not fill whole buckets has none, since its ops would skip rows.
    """
    programs, steps = {source.name: source.program for source in model}, {}
    sources: dict[tuple[str, str, object], Source] = {}
    for done, workload in enumerate(workloads):
        progress(f"the ops of {workload.name}", done, len(workloads))
        rows = min(workload.sequences * workload.chunk, programs["step"].signature.buckets[-1])
        calls, rest = divmod(workload.sequences * workload.chunk, rows)
        bodies = [(programs["step"], rows, calls), (programs["head"], workload.sequences, 1)]
        if rest or why_not(workload, info) or any(n not in p.signature.buckets for p, n, _ in bodies):
            continue
        counts: collections.Counter[str] = collections.Counter()
        for program, tokens, repeats in bodies:
            for op, call, text in _uses(program, tokens):
                key = op.name, text, op.name in _BY_LENGTH and workload.name
                if key not in sources:
                    name = f"{op.name} #{sum(other == op.name for other, _, _ in sources) + 1}"
                    sources[key] = _source(name, op, call, _Batch(workload, rows, info.page_size))
                counts[sources[key].name] += repeats
        steps[workload.name] = dict(counts)
    return list(sources.values()), steps


def _uses(program: Program, tokens: int) -> list[tuple[Op, Call, str]]:
    with stablehlo.editing(program.texts[program.signature.buckets.index(tokens)]) as editor:
        fuse(editor)
        return [(use.op, use.call, use.text) for use in filter(None, map(Use.of, editor.operations()))]


class _Batch:
    """The indices of a call halfway through a workload."""

    def __init__(self, workload: Workload, rows: int, page_size: int) -> None:
        sequences, new = workload.sequences, rows // workload.sequences
        start = workload.depth + (workload.chunk * workload.steps - new) // 2
        positions = np.arange(start, start + new)
        self._pages = np.arange(ceil_div(start + new, page_size) * sequences).reshape(-1, sequences).T
        slots = (self._pages[:, positions // page_size] * page_size + positions % page_size).ravel()
        firsts = np.flatnonzero(np.tile((positions % page_size == 0) | (positions == start), sequences))
        self._known = {
            "positions": np.tile(positions, sequences),
            "slices": np.stack([slots[firsts], firsts, np.diff(firsts, append=rows)]),
            "num_slices": np.array([len(firsts)]),
            "kv_lens": np.full(sequences, start + new),
            "page_indices": self._pages,
            "cu_q_lens": np.arange(sequences + 1) * new,
            "num_seqs": np.array([sequences]),
        }

    def indices(self, name: str, tensor: Tensor, earlier: Sequence[Any], draw: Draw) -> HostArray:
        """`earlier` holds the operands before this one."""
        if name == "experts":
            return draw.shuffled(tensor.shape[0], earlier[1].matrices)[:, : tensor.shape[1]].copy()
        if name == "ids":
            return draw.uniform(tensor.shape, I32, 0, len(trees.leaves(earlier[0])[0]))
        array = np.zeros(tensor.shape, I32)
        if name in self._known:
            array[tuple(map(slice, self._known[name].shape))] = self._known[name]
        return array


def _random(tree: trees.Tree, draw: Draw) -> Any:
    like = trees.build(tree, lambda tensor: tensor)
    if isinstance(like, AffineWeight):
        return draw.affine((*like.packed.shape[:-1], like.k), like.scales.dtype, like.bits, like.group_size)
    if isinstance(like, QuantizedKV):
        return draw.quantized_kv(like.shape, like.format, like.group_size)
    if isinstance(tree, trees.Items):
        return tuple(_random(item, draw) for item in tree.items)
    return like and draw.uniform(like.shape, like.dtype)


def _source(name: str, op: Op, call: Call, batch: _Batch) -> Source:
    def example(draw: Draw) -> Example:
        arrays: dict[str, Any] = {}
        for operand, tree in zip(
            inspect.signature(op.function).parameters, call.operands.items, strict=False
        ):
            if isinstance(tree, Tensor) and tree.dtype == I32:
                arrays[operand] = batch.indices(operand, tree, list(arrays.values()), draw)
            else:
                arrays[operand] = _random(tree, draw)
        return Example(arrays, call.options)

    fixed = copy.copy(op)  # A new `Op` would take the place of the registered one.
    vars(fixed).update(example=example)
    return entries.from_op(fixed, {}, name)
