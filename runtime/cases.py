"""Runs an entry's stored check case on a loaded module."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quiree.runtime import trees
from quiree.runtime.bundle import Bundle
from quiree.runtime.compare import Answer, Verdict, compare
from quiree.runtime.dtypes import HostArray
from quiree.runtime.errors import BundleError
from quiree.runtime.integers import ceil_div
from quiree.runtime.manifest import Signature
from quiree.runtime.module import Module
from quiree.runtime.samples import Sample


@dataclass(frozen=True)
class Outcome:
    """One output of one run. `tokens` is None where shapes are exact."""

    tokens: int | None
    output: str
    actual: HostArray
    verdict: Verdict
    # Of a model's logits: the KL divergence from the right ones, and the share of rows with the same best.
    kl: float | None = None
    top1: float | None = None


def token_counts(signature: Signature, quick: bool) -> list[int | None]:
    """Every bucket full, then a count that is split and leaves the largest partly filled."""
    if not signature.buckets:
        return [None]
    *smaller, largest = signature.buckets
    if quick:
        return [1, *(bucket + 1 for bucket in smaller)]
    return [*signature.buckets, largest + (max(smaller, default=0) + largest + 1) // 2]


def with_rows(array: HostArray, tokens: int | None, axis: int = 0) -> HostArray:
    return array if tokens is None else array.take(np.arange(tokens), axis, mode="wrap")


def thinned(array: HostArray, every: int, kept_axes: int) -> HostArray:
    return array if every == 1 else array.reshape(*array.shape[:kept_axes], -1)[..., ::every]


def _repeats(array: HostArray, period: int) -> bool:
    bits = array.view(f"u{array.itemsize}")
    return np.array_equal(bits[period:], bits[: max(len(bits) - period, 0)])


class CheckCase:
    """An entry's stored arguments and right results, at any token count."""

    def __init__(self, bundle: Bundle, name: str) -> None:
        self.name, self.entry, self._bundle = name, bundle.manifest.entries[name], bundle
        self.signature, check = bundle.manifest.programs[self.entry.program], self.entry.check
        if check is None:
            raise BundleError(f"{bundle.folder} has no check case for {name}")
        inputs = (
            given.make() if isinstance(given, Sample) else bundle.checks.read(given.name)
            for given in check.inputs
        )
        parameters = self.signature.parameters[: len(self.signature.parameters) - len(self.entry.bound)]
        self._inputs = [(p, [next(inputs) for _ in trees.tensors(p.tree)]) for p in parameters]
        self._answers = [(bundle.checks.read(expected.name), expected) for expected in check.outputs]

    def arguments(self, tokens: int | None) -> list[Any]:
        return [
            trees.unflatten(
                parameter.tree, [with_rows(a, tokens if parameter.rows else None) for a in arrays]
            )
            for parameter, arrays in self._inputs
        ]

    @functools.cached_property
    def weights(self) -> list[Any]:
        """The arguments that the bundle supplies."""
        stored, bound = self._bundle.weights, self.signature.parameters[len(self._inputs) :]
        pairs = zip(bound, self.entry.bound, strict=True)
        return [
            trees.unflatten(parameter.tree, map(stored.read, names)) for parameter, names in pairs if stored
        ]

    def judge(self, tokens: int | None, result: Any, *, skip_repeats: bool = False) -> Iterator[Outcome]:
        """With `skip_repeats`, rows that have the bits of an earlier one with their input are passed over."""
        outputs = trees.named_leaves(trees.stand_in(self.signature.result), "result")
        for (output, tensor), (stored, rule), leaf in zip(
            outputs, self._answers, trees.leaves(result), strict=True
        ):
            if not tensor.size and any(other.size for other, _ in self._answers):
                continue  # It has nothing to be wrong in.
            axis, rows = int(rule.tier is None), tokens
            actual = thinned(np.asarray(leaf), rule.every, bool(tokens))
            if skip_repeats and tokens and _repeats(actual, stored.shape[axis]):
                rows = min(tokens, stored.shape[axis])
                actual = actual[:rows]
            right = with_rows(stored, rows, axis)
            # A row that differs does so each time that it is repeated.
            may_differ = rule.may_differ * ceil_div(right.size, max(1, stored.size))
            answer = Answer(right, tensor.dtype, rule.tier, may_differ)
            yield Outcome(tokens, output, actual, compare(answer, actual))

    def pairs(
        self, tokens: int | None, results: Sequence[HostArray]
    ) -> Iterator[tuple[HostArray, HostArray]]:
        """The right and the actual values of the distinct rows, or of what an update in place changes."""
        inputs = [array for _, arrays in self._inputs for array in arrays]
        for at, ((stored, rule), result) in enumerate(zip(self._answers, results, strict=True)):
            right = (stored[0] if rule.tier is None else stored)[:tokens]
            actual = thinned(result, rule.every, bool(tokens))
            actual = (actual[: len(right)] if tokens else actual).reshape(right.shape)
            if at in self.signature.aliases:
                changed = right != thinned(inputs[self.signature.aliases[at]], rule.every, 0)
                right, actual = right[changed], actual[changed]
            yield right, actual


def run_check(bundle: Bundle, name: str, module: Module, *, quick: bool = False) -> Iterator[Outcome]:
    case = CheckCase(bundle, name)
    for tokens in token_counts(case.signature, quick):
        yield from case.judge(tokens, module[name](*case.arguments(tokens)))
