"""The online softmax: weights are taken relative to the highest score so far."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from quiree.runtime.dtypes import F32, I32
from quiree.targets import builder as b
from quiree.targets.builder.emit import current
from quiree.targets.builder.values import lanewise

# The score of a key that a query does not see. Its weight is exactly 0.
HIDDEN = -math.inf
# The top before any key. It is finite, so that `HIDDEN - top` is not NaN.
NO_TOP = -3e38

# 2**x on [-0.5, 0.5], highest power first, within 2e-7 and exact at 0.
_POWERS_OF_TWO = (0.00132647272, 0.00967151281, 0.0555073374, 0.240222421, 0.693146978, 1.0)
# Adding this leaves the nearest integer in the low bits, as an f32's biased exponent.
_ROUNDER = 1.5 * 2**23 + 127


class Softmax:
    """For each lane, the `top` score so far and the `total` of `exp(score - top)`."""

    def __init__(self, top: b.Operand = NO_TOP, total: b.Operand = 0.0, lanes: int = 1) -> None:
        self.top, self.total = b.Variable(top, F32, lanes), b.Variable(total, F32, lanes)

    def raise_top(self, peak: b.Value) -> b.Value:
        """Prepares for scores up to `peak`. Returns the factor for what was summed with earlier weights."""
        top = b.maximum(peak, self.top)
        shrink = _decay(self.top - top)
        self.top.set(top)
        self.total.set(self.total * shrink)
        return shrink

    def weigh(self, score: b.Value, total: b.Value | None = None) -> b.Value:
        """The weight of one key, or with `total`, of a run of keys whose top is `score`."""
        weight = _decay(score - self.top)
        self.total += weight if total is None else weight * total
        return weight


class Partial(NamedTuple):
    """What some of a query's keys contribute: their softmax, and their values' weighted sums."""

    top: b.Value
    total: b.Value
    sums: b.Value


def merged(partial: Callable[[b.Value], Partial], count: b.Index, lanes: int, at_once: int) -> Partial:
    """`count` partial answers as one. `at_once` of them are loaded together."""
    softmax, sums = Softmax(), b.Variable(0.0, F32, lanes)
    for first in b.loop(0, count, at_once):
        parts = [partial(b.minimum(first + step, count - 1)) for step in range(at_once)]
        tops = [b.where(first + step < count, part.top, HIDDEN) for step, part in enumerate(parts)]
        sums.set(sums * softmax.raise_top(functools.reduce(b.maximum, tops)))
        for top, part in zip(tops, parts, strict=True):
            sums.set(b.fma(softmax.weigh(top, part.total), part.sums, sums))
    return Partial(softmax.top, softmax.total, sums)


def reciprocal(total: b.Value) -> b.Value:
    """What turns weighted sums into the answer. A query that saw no key gives zeros."""
    return b.where(total.equals(0.0), 0.0, 1.0 / total)


def capped(score: b.Value, cap: float | None) -> b.Value:
    if cap is None:
        return score
    # Some GPUs' tanh overflows. In this order the bounds keep a NaN.
    return b.tanh(b.minimum(10.0, b.maximum(-10.0, score * (1 / cap)))) * cap


def _decay(x: b.Value) -> b.Value:
    """`exp(x)` where it can't overflow. IREE's own is a long polynomial, even on a GPU."""
    if current().backend == "spirv":
        return lanewise("spirv.GL.Exp", x)
    if current().backend != "cpu":
        return b.intrinsic("llvm.exp2.f32", [x * math.log2(math.e)], F32, 1)
    x = b.maximum(-88.0, x)
    rounded = b.fma(x, math.log2(math.e), _ROUNDER)
    fraction = b.fma(x, math.log2(math.e), _ROUNDER - rounded)
    power = b.constant(_POWERS_OF_TWO[0], F32)
    for coefficient in _POWERS_OF_TWO[1:]:
        power = b.fma(power, fraction, coefficient)
    return power * (rounded.bitcast(I32) << 23).bitcast(F32)
