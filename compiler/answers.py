"""Makes the check case of a user's own function, whose reference is JAX on the CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from quiree.ops.draw import Draw
from quiree.runtime import trees
from quiree.runtime.arrays import PackedWeight, to_host
from quiree.runtime.compare import TIERS, Answer, nmse
from quiree.runtime.dtypes import BF16, BOOL, F16, F32, I32, U32, HostArray, is_float
from quiree.runtime.errors import ArgumentError, explaining
from quiree.runtime.guards import GUARDS
from quiree.runtime.manifest import Signature
from quiree.runtime.quantized import AffineWeight
from quiree.runtime.trees import Record, Tensor

# A check case repeats this many rows to fill a bucket. No tile size shares a factor with it.
DISTINCT_ROWS = 17


def check_rows(buckets: Sequence[int]) -> int:
    return min(max(buckets), DISTINCT_ROWS)


def draw_inputs(signature: Signature, examples: Sequence[Any], draw: Draw) -> list[HostArray]:
    """Random leaves in the examples' ranges, so that a bundle does not carry its author's data.

    Only indices whose structure a guard insists on are kept as they were given.
    """
    drawn: list[HostArray] = []
    given = [leaf if hasattr(leaf, "__array__") else None for leaf in trees.leaves(list(examples))]
    for parameter in signature.parameters:
        for name, part in trees.records_and_tensors(parameter.tree, parameter.name):
            if isinstance(part, Record) and part.kind == AffineWeight.__name__ and given[len(drawn)] is None:
                like = trees.build(part, lambda tensor: tensor)
                shape = (*like.packed.shape[:-1], like.k)
                drawn += draw.affine(shape, like.scales.dtype, like.bits, like.group_size).arrays()
                continue
            for tensor in trees.tensors(part):
                sized = tensor.with_rows(check_rows(signature.buckets)) if parameter.rows else tensor
                example = given[len(drawn)]
                low, high = _range(tensor, None if example is None else to_host(example, name))
                drawn.append(draw.uniform(sized.shape, sized.dtype, low, high))
    for guard in signature.guards:
        try:
            GUARDS[guard.check](*(drawn[leaf] for leaf in guard.leaves), **guard.limits)
        except ArgumentError as error:
            if any(given[leaf] is None for leaf in guard.leaves):
                raise ArgumentError(
                    f"give real arrays for the indices, as random ones make no valid check case: {error}"
                ) from None
            for leaf in guard.leaves:
                drawn[leaf] = np.resize(to_host(given[leaf], "an index"), drawn[leaf].shape)
            GUARDS[guard.check](*(drawn[leaf] for leaf in guard.leaves), **guard.limits)
    return drawn


def _range(tensor: Tensor, example: HostArray | None) -> tuple[float, float]:
    dtype = tensor.dtype
    if dtype == BOOL:
        return 0, 2
    if not is_float(dtype):
        if example is None or not example.size or dtype == U32:
            # An int32 is most likely an index, and 0 is always one.
            return (0, 1) if dtype == I32 else (np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
        return int(example.min()), int(example.max()) + 1
    values = np.empty(0) if example is None else example.astype(F32)
    finite = values[np.isfinite(values)]
    if not finite.any():
        return -1, 1
    low, high = float(finite.min()), float(finite.max())
    # A constant example, such as ones, would check little. Two digits tell nothing of the data.
    low, high = sorted((low / 2, high)) if low == high else (low, high)
    return float(f"{low:.2g}"), float(f"{high:.2g}")


def jax_answers(
    function: Callable[..., Any], examples: Sequence[Any], inputs: Sequence[HostArray]
) -> list[Answer]:
    """The function's results with 16-bit inputs widened to f32. It may err by twice what plain JAX does."""

    def run(leaves: Sequence[HostArray]) -> list[HostArray]:
        remaining = iter(leaves)
        arguments = _fill(list(examples), lambda: next(remaining))
        with jax.default_device(jax.devices("cpu")[0]):
            return [np.asarray(leaf) for leaf in trees.leaves(jax.jit(function)(*arguments))]

    with explaining("JAX can't run the function on the CPU, for its check case"):
        plain = precise = run(inputs)
    if any(leaf.dtype in (BF16, F16) for leaf in inputs):
        try:
            precise = run([leaf.astype(F32) if leaf.dtype in (BF16, F16) else leaf for leaf in inputs])
        except (TypeError, ValueError):
            precise = plain  # The function insists on its dtypes.
    return [_answer(*pair) for pair in zip(plain, precise, strict=True)]


def _fill(value: Any, next_leaf: Callable[[], Any]) -> Any:
    if isinstance(value, PackedWeight):
        return trees.build(value.record, lambda _: next_leaf())
    parts = trees.children(value, "")
    return (
        next_leaf()
        if parts is None
        else trees.with_parts(value, [_fill(part, next_leaf) for _, part in parts])
    )


def _answer(plain: HostArray, precise: HostArray) -> Answer:
    if not is_float(plain.dtype) or not plain.size:
        return Answer.of(plain, plain.dtype)
    tier, wanted = TIERS[plain.dtype], plain.astype(np.float64)
    if precise.shape == plain.shape and is_float(precise.dtype):
        finite = np.isfinite(wanted) & np.isfinite(precise.astype(np.float64))
        error = nmse(np.where(finite, precise.astype(np.float64), 0), np.where(finite, wanted, 0))
        # Past this, widening changed what the function means, as where it reads bits or compares.
        if error < 1e-2:
            tier, wanted = max(tier, 2 * error), np.where(finite, precise.astype(np.float64), wanted)
    return Answer(wanted, plain.dtype, tier)
