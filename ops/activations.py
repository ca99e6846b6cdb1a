"""The activation functions of the gated ops, and their references."""

import jax
import numpy as np

from quiree.runtime.dtypes import HostArray

ACTIVATIONS = ("silu", "gelu_tanh")


def activate(gates: jax.Array, activation: str) -> jax.Array:
    active: jax.Array = jax.nn.silu(gates) if activation == "silu" else jax.nn.gelu(gates, approximate=True)
    return active


def reference_silu(values: HostArray) -> HostArray:
    return np.asarray(values * np.exp(-np.logaddexp(0, -values)))


def reference_activation(v: HostArray, activation: str) -> HostArray:
    if activation == "silu":
        return reference_silu(v)
    return np.asarray(0.5 * v * (1 + np.tanh(np.sqrt(2 / np.pi) * (v + 0.044715 * v**3))))
