"""Makes the check case of a user's own function, whose reference is JAX on the CPU."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from quiree.compiler.stablehlo import usual_promotion
from quiree.ops.draw import Draw
from quiree.runtime import trees
from quiree.runtime.arguments import scalar_array
from quiree.runtime.arrays import PackedWeight, to_host
from quiree.runtime.compare import TIERS, Answer, nmse
from quiree.runtime.dtypes import BF16, BOOL, F16, F32, FLOATS, I32, U32, HostArray, is_float
from quiree.runtime.errors import ArgumentError, explaining
from quiree.runtime.guards import GUARDS, indices_below
from quiree.runtime.manifest import Signature
from quiree.runtime.trees import Tensor

# A check case repeats this many rows to fill a bucket. No tile size shares a factor with it.
DISTINCT_ROWS = 17
# For floats of which only the shape is known. The second suits a logarithm or a root.
_UNKNOWN_RANGES = ((-1, 1), (0.25, 0.75))
_NUDGED_RUNS = 8

_Run = Callable[[Sequence[HostArray]], list[HostArray]]


def check_rows(buckets: Sequence[int]) -> int:
    return min(max(buckets), DISTINCT_ROWS)


def check_case(
    function: Callable[..., Any],
    signature: Signature,
    examples: Sequence[Any],
    draw: Draw,
    keep_values: bool = False,
) -> tuple[list[HostArray], list[Answer]]:
    """The leaves of some arguments, and the right results for them. They may keep the examples' values."""
    # JAX may remember `function` itself from before a value that it reads was changed.
    jitted = jax.jit(lambda *arguments: function(*arguments))

    def run(leaves: Sequence[HostArray]) -> list[HostArray]:
        arguments = _fill(examples, leaves)
        with jax.default_device(jax.devices("cpu")[0]), usual_promotion():
            return [np.asarray(leaf) for leaf in trees.leaves(jitted(*arguments))]

    for unknown_range in _UNKNOWN_RANGES:
        inputs = _draw_inputs(signature, examples, draw, unknown_range)
        for at, array in enumerate(_given_arrays(examples) if keep_values else ()):
            inputs[at] = inputs[at] if array is None else to_host(array, "an argument")
        with explaining("JAX can't run the function on the CPU, for its check case"):
            plain = run(inputs)
        if not any(is_float(y.dtype) and y.size and np.isnan(y.astype(F32)).mean() > 0.25 for y in plain):
            break
    else:
        raise ArgumentError(
            "its results are mostly NaN on random inputs, so nothing could be checked; "
            "give example arrays in a range that suits it"
        )
    if signature.buckets:
        _check_rows_are_independent(run, signature, inputs, plain)
    return inputs, _answers(run, inputs, plain)


def _given_arrays(examples: Sequence[Any]) -> list[Any]:
    """Each leaf, or None where only its shape is known."""
    arrays = [scalar_array(leaf, "an example") for leaf in trees.leaves(list(examples))]
    return [array if hasattr(array, "__array__") else None for array in arrays]


def _draw_inputs(
    signature: Signature, examples: Sequence[Any], draw: Draw, unknown_range: tuple[float, float]
) -> list[HostArray]:
    """Random leaves in the examples' ranges, so that a bundle does not carry its author's data.

    Only indices whose structure a guard insists on are kept as they were given.
    """
    drawn: list[HostArray] = []
    given = _given_arrays(examples)
    bounded = [guard for guard in signature.guards if guard.check == indices_below.__name__]
    for parameter, name, part in signature.parts():
        if trees.is_affine(part) and given[len(drawn)] is None:
            like = trees.stand_in(part)
            shape = (*like.packed.shape[:-1], like.k)
            drawn += draw.affine(shape, like.scales.dtype, like.bits, like.group_size).arrays()
            continue
        for tensor in trees.tensors(part):
            sized = tensor.with_rows(check_rows(signature.buckets)) if parameter.rows else tensor
            example = given[len(drawn)]
            low, high = _range(tensor, None if example is None else to_host(example, name), unknown_range)
            if counts := [int(guard.limits["count"]) for guard in bounded if guard.leaves == (len(drawn),)]:
                low, high = 0, min(counts)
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


def _range(tensor: Tensor, example: HostArray | None, unknown: tuple[float, float]) -> tuple[float, float]:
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
        return unknown
    low, high = float(finite.min()), float(finite.max())
    # A constant example, such as ones, would check little. Two digits tell nothing of the data.
    low, high = sorted((low / 2, high)) if low == high else (low, high)
    largest = float(jax.numpy.finfo(dtype).max)
    return max(float(f"{low:.2g}"), -largest), min(float(f"{high:.2g}"), largest)


def _check_rows_are_independent(
    run: _Run, signature: Signature, inputs: list[HostArray], results: list[HostArray]
) -> None:
    """Reordering and repeating rows of the inputs must do the same to the results."""
    order = np.arange(check_rows(signature.buckets))[::-1] // 2
    is_rows = [parameter.rows for parameter, _ in signature.leaves()]
    moved = run([leaf[order] if flag else leaf for leaf, flag in zip(inputs, is_rows, strict=True)])
    for result, actual in zip(results, moved, strict=True):
        expected, actual = (
            np.nan_to_num(y.astype(np.float64), posinf=0, neginf=0) for y in (result[order], actual)
        )
        if expected.size and nmse(expected, actual) > TIERS[BF16]:
            raise ArgumentError(
                "a row of its result depends on other rows, so it can't have buckets; use exact shapes"
            )


def _answers(run: _Run, inputs: list[HostArray], plain: list[HostArray]) -> list[Answer]:
    """A float may be twice as far as plain JAX is from the result for inputs widened to f32."""
    precise = plain
    if any(leaf.dtype in (BF16, F16) for leaf in inputs):
        with contextlib.suppress(TypeError, ValueError):  # The function may insist on its dtypes.
            precise = run([leaf.astype(F32) if leaf.dtype in (BF16, F16) else leaf for leaf in inputs])
    random = np.random.default_rng(0)
    nearby = [
        run([_nudged(leaf, random) for leaf in inputs])
        for _ in range(_NUDGED_RUNS * any(not is_float(y.dtype) for y in plain))
    ]
    return [
        _float_answer(y, precise[at])
        if is_float(y.dtype) and y.size
        else _integer_answer(y, [results[at] for results in nearby])
        for at, y in enumerate(plain)
    ]


def _nudged(leaf: HostArray, random: np.random.Generator) -> HostArray:
    """Moved by about the error that one op is allowed."""
    if leaf.dtype not in FLOATS:
        return leaf
    noise = random.standard_normal(leaf.shape, F32) * TIERS[leaf.dtype] ** 0.5
    return np.asarray(leaf.astype(F32) * (1 + noise)).astype(leaf.dtype)


def _integer_answer(plain: HostArray, nearby: list[HostArray]) -> Answer:
    """Rounding can tip an argmax or a quantizer. Where nudged inputs show that, their results count too."""
    others = [other for other in nearby if not np.array_equal(other, plain)]
    return Answer(np.stack([plain, *others]), plain.dtype, None, plain.size // 50 if others else 0)


def _fill(examples: Sequence[Any], leaves: Sequence[HostArray]) -> Any:
    remaining = iter(leaves)

    def fill(example: Any, _: str) -> Any:
        if isinstance(example, PackedWeight):
            return trees.unflatten(example.record, remaining)
        # A Python number must stay weakly typed.
        return next(remaining).item() if type(example) in (int, float) else next(remaining)

    return trees.map_leaves(fill, list(examples), "", whole=PackedWeight)


def _float_answer(plain: HostArray, precise: HostArray) -> Answer:
    tier, wanted = TIERS[plain.dtype], plain.astype(np.float64)
    if precise.shape == plain.shape and is_float(precise.dtype):
        finite = np.isfinite(wanted) & np.isfinite(precise.astype(np.float64))
        error = nmse(np.where(finite, precise.astype(np.float64), 0), np.where(finite, wanted, 0))
        # Past this, widening changed what the function means, as where it reads bits or compares.
        if error < 1e-2:
            tier, wanted = max(tier, 2 * error), np.where(finite, precise.astype(np.float64), wanted)
    return Answer(wanted, plain.dtype, tier)
