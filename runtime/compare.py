"""Decides whether one output is the right answer."""

import math
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from quiree.runtime.dtypes import BF16, F16, F32, FP8, DType, HostArray, is_float

# The NMSE that one op must stay below. Each mantissa bit fewer allows 4 times the squared error.
TIERS = {F32: 1e-7, F16: 1e-6, BF16: 6.4e-5, FP8: 1.6e-2}


@dataclass(frozen=True)
class AnyOf:
    """An exact answer with slack: each element must equal its place in one of `choices[0], ...`."""

    choices: HostArray


@dataclass(frozen=True)
class Answer:
    """The right value of one output.

    With a `tier`, `values` has the output's shape. With none, the match is bit for bit, and
    `values` has a further leading axis of choices, of which `may_differ` elements may match none.
    """

    values: HostArray
    dtype: DType
    tier: float | None
    may_differ: int = 0
    # As in a manifest's `Expected`.
    every: int = 1

    @classmethod
    def of(cls, reference: Any, dtype: DType) -> "Answer":
        """A float64 reference is held to the tier of `dtype`; any other must match exactly."""
        if isinstance(reference, AnyOf):
            return cls(reference.choices, dtype, None)
        values = np.asarray(reference)
        if values.dtype == np.float64:
            return cls(values, dtype, TIERS[dtype])
        return cls(values[None], dtype, None)


class Element(msgspec.Struct, frozen=True):
    index: tuple[int, ...]
    expected: str
    actual: str


class Verdict(msgspec.Struct, frozen=True):
    """`problem` is None exactly when the output is right."""

    problem: str | None
    tier: float | None = None
    nmse: float | None = None
    max_error: float | None = None
    worst: Element | None = None


def nmse(reference: HostArray, actual: HostArray) -> float:
    wanted = reference.astype(np.float64)
    power, error = np.mean(wanted**2), np.mean((wanted - actual.astype(np.float64)) ** 2)
    return float(error if power < 1e-30 else error / power)


def compare(answer: Answer, actual: HostArray) -> Verdict:
    """Compares shape, then dtype, then the places of NaN and infinity, then values."""
    expected = answer.values[0] if answer.tier is None else answer.values
    if actual.shape != expected.shape:
        return Verdict(f"shape is {actual.shape}; expected {expected.shape}", answer.tier)
    if actual.dtype != answer.dtype:
        return Verdict(f"dtype is {actual.dtype}; expected {answer.dtype}", answer.tier)
    if actual.size == 0:
        return Verdict("the output is empty, so nothing was compared", answer.tier)
    if answer.tier is None:
        return _compare_bits(answer.values, actual, answer.may_differ)
    return _compare_values(expected.astype(np.float64), actual, answer.tier)


def _element(badness: HostArray, expected: HostArray, actual: HostArray) -> Element:
    index = tuple(map(int, np.unravel_index(np.argmax(badness), badness.shape)))
    return Element(index, f"{expected[index].item():.9g}", f"{actual[index].item():.9g}")


def _compare_bits(choices: HostArray, actual: HostArray, may_differ: int) -> Verdict:
    if choices.dtype != actual.dtype:
        return Verdict(f"dtype is {actual.dtype}; expected {choices.dtype}")
    bits = f"u{actual.itemsize}"
    same = choices.view(bits) == actual.view(bits)
    if is_float(actual.dtype):  # Devices differ in the sign and payload of a NaN that they make.
        same |= np.isnan(choices) & np.isnan(actual)
    wrong = ~same.any(axis=0)
    if not wrong.any():
        return Verdict(None, nmse=0.0, max_error=0.0)
    if np.count_nonzero(wrong) <= may_differ:
        return Verdict(None, nmse=nmse(choices[0], actual))
    problem = f"{np.count_nonzero(wrong)} of {wrong.size} elements differ; expected the same bits"
    return Verdict(problem, worst=_element(np.asarray(wrong), choices[0], actual))


def _compare_values(expected: HostArray, output: HostArray, tier: float) -> Verdict:
    with np.errstate(over="ignore", invalid="ignore"):
        actual, stored = output.astype(np.float64), expected.astype(output.dtype).astype(np.float64)
    finite = np.isfinite(stored)
    misplaced = np.where(
        finite, ~np.isfinite(actual), (stored != actual) & ~(np.isnan(stored) & np.isnan(actual))
    )
    if misplaced.any():
        problem = (
            f"NaN or infinity is out of place in {np.count_nonzero(misplaced)} of {finite.size} elements"
        )
        return Verdict(problem, tier, worst=_element(misplaced, expected, actual))
    expected, actual = np.where(finite, expected, 0), np.where(finite, actual, 0)
    score, error = nmse(expected, actual), np.abs(expected - actual)
    rms = math.sqrt(np.mean(expected**2))
    # One bad element must not hide in the mean.
    excess = np.asarray(
        error / (8 * math.sqrt(tier) * np.maximum(np.abs(expected), rms if rms >= 1e-15 else 1))
    )
    problem = ""
    if not score < tier:
        problem = f"NMSE {score:.2g} is not below {tier:.2g}"
    elif excess.max() > 1:
        problem = f"one element is off by {excess.max():.3g} times its allowance"
    return Verdict(problem or None, tier, score, float(error.max()), _element(excess, expected, actual))
