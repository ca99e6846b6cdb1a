"""Runs an entry's stored check case on a loaded module."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from quiree.runtime import trees
from quiree.runtime.bundle import Bundle
from quiree.runtime.compare import Answer, Verdict, compare
from quiree.runtime.dtypes import HostArray
from quiree.runtime.errors import BundleError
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


def _with_rows(array: HostArray, tokens: int | None, axis: int = 0) -> HostArray:
    return array if tokens is None else array.take(np.arange(tokens), axis, mode="wrap")


def run_check(bundle: Bundle, name: str, module: Module, *, quick: bool = False) -> Iterator[Outcome]:
    entry = bundle.manifest.entries[name]
    signature, check = bundle.manifest.programs[entry.program], entry.check
    if check is None:
        raise BundleError(f"{bundle.folder} has no check case for {name}")
    inputs = (
        given.make() if isinstance(given, Sample) else bundle.checks.read(given.name)
        for given in check.inputs
    )
    parameters = signature.parameters[: len(signature.parameters) - len(entry.bound)]
    leaves = [[next(inputs) for _ in trees.tensors(parameter.tree)] for parameter in parameters]
    answers = [(bundle.checks.read(expected.name), expected) for expected in check.outputs]
    outputs = list(trees.named_leaves(trees.build(signature.result, lambda tensor: tensor), "result"))
    for tokens in token_counts(signature, quick):
        values = [
            trees.unflatten(
                parameter.tree, [_with_rows(a, tokens if parameter.rows else None) for a in arrays]
            )
            for parameter, arrays in zip(parameters, leaves, strict=True)
        ]
        results = trees.leaves(module[name](*values))
        for (output, tensor), (stored, rule), result in zip(outputs, answers, results, strict=True):
            right = _with_rows(stored, tokens, axis=1 if rule.tier is None else 0)
            # A row that differs does so each time that it is repeated.
            may_differ = rule.may_differ * -(-right.size // max(1, stored.size))
            answer = Answer(right, tensor.dtype, rule.tier, may_differ)
            actual = np.asarray(result)
            yield Outcome(tokens, output, actual, compare(answer, actual))
