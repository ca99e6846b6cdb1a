"""Activation functions of f32 values, for every target's kernels."""

import math

from quiree.targets import builder as b


def _times_sigmoid(value: b.Value, argument: b.Value) -> b.Value:
    return value / (1.0 + b.exp(-argument))


def silu(value: b.Value) -> b.Value:
    return _times_sigmoid(value, value)


def gelu(value: b.Value) -> b.Value:
    """The tanh form. `(1 + tanh(u)) / 2` is `sigmoid(2u)`, which does not cancel for negative u."""
    factor = 2 * math.sqrt(2 / math.pi)
    return _times_sigmoid(value, value * b.fma(value * value, 0.044715 * factor, factor))


# By the names that the ops' `activation` option takes.
ACTIVATIONS = {"silu": silu, "gelu_tanh": gelu}
