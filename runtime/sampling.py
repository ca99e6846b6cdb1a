"""Chooses the next token from its logits."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np

from quiree.runtime.checks import check_positive
from quiree.runtime.dtypes import HostArray
from quiree.runtime.errors import ArgumentError, Error


def top_logit(logits: HostArray) -> np.float32:
    """Raises where the model has overflowed."""
    top = np.float32(logits.max())
    if not np.isfinite(top):
        raise Error(f"a logit is {top}, so no token can be chosen; compile the model with a wider dtype")
    return top


@dataclass(frozen=True)
class Sampling:
    """A temperature of 0 is greedy. `top_k` applies before `top_p`, and both keep any ties."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, Real) or not 0 <= self.temperature < math.inf:
            raise ArgumentError(f"temperature is {self.temperature!r}; expected a finite number from 0")
        if not isinstance(self.top_p, Real) or not 0 < self.top_p <= 1:
            raise ArgumentError(f"top_p is {self.top_p!r}; expected a number above 0, and at most 1")
        if self.top_k is not None:
            check_positive("top_k", self.top_k)
        if self.seed is not None and (not isinstance(self.seed, int | np.integer) or self.seed < 0):
            raise ArgumentError(f"seed is {self.seed!r}; expected an integer from 0, or None")

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    def choose(self, logits: HostArray, random: np.random.Generator) -> int:
        """Takes one row of logits, at a temperature above 0."""
        top, tokens = top_logit(logits), None
        if self.top_k is not None and self.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
            logits = logits[tokens]
        with np.errstate(over="ignore"):
            odds = np.exp((logits - top) / np.float32(min(max(self.temperature, 1e-30), 1e30)))
        if self.top_p < 1:
            descending = np.sort(odds)[::-1]
            running = descending.cumsum(dtype=np.float64)
            odds[odds < descending[running.searchsorted(self.top_p * running[-1])]] = 0
        running = odds.cumsum(dtype=np.float64)
        drawn = int(running.searchsorted(random.random() * running[-1], side="right"))
        return drawn if tokens is None else int(tokens[drawn])
