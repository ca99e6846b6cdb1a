"""What both attention ops share: the formula, its reference, and checks on heads and windows."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quiree.ops.options import count_option
from quiree.runtime.dtypes import HostArray, is_float
from quiree.runtime.errors import ArgumentError

_REFERENCE_QUERIES = 64


def check_heads(heads: int, kv_heads: int) -> None:
    if heads % kv_heads:
        raise ArgumentError(f"q has H={heads} heads; expected a multiple of the Hkv={kv_heads} KV heads")


def window_option(sliding_window: object, capacity: int) -> int | None:
    """A window that spans the whole cache hides nothing, and need not fit an int32."""
    window = count_option("sliding_window", sliding_window)
    return window if window is not None and window < capacity else None


def keys_before(end: jax.Array, capacity: int, window: int | None) -> jax.Array:
    """Bool [..., capacity]: the last `window` keys before each `end`."""
    keys, end = jnp.arange(capacity, dtype=jnp.int32), end[..., None]
    return keys < end if window is None else (keys < end) & (keys >= end - window)


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array, scale: float, soft_cap: float | None = None
) -> jax.Array:
    """q: [B, H, T, D].  k, v: [B, Hkv, C, D].  visible: bool [B or 1, T, C].  Result: f32, like q."""
    q, k, v = (array.astype(jnp.float32) for array in (q, k, v))
    grouped = q.reshape(*k.shape[:2], -1, *q.shape[2:])
    scores = scale * jnp.einsum("bhgtd,bhcd->bhgtc", grouped, k, precision="highest")
    if soft_cap is not None:
        scores = soft_cap * jnp.tanh(scores / soft_cap)
    # Fused into a reduction, the mask's index arithmetic does not compile to SPIR-V.
    visible = jax.lax.optimization_barrier(visible)
    shown = visible[:, None, None]
    highest = jnp.where(shown, scores, -jnp.inf).max(-1, keepdims=True)
    weights = jnp.where(shown, jnp.exp(scores - highest), 0)
    # A weight of 0 would not cancel a NaN.
    v = jnp.where(visible.any(1)[:, None, :, None], v, 0)
    summed = jnp.einsum("bhgtc,bhcd->bhgtd", weights, v, precision="highest")
    total = weights.sum(-1, keepdims=True)
    return jnp.where(total == 0, 0, summed / total).reshape(q.shape)


def reference_sequence(
    q: HostArray,
    k: HostArray,
    v: HostArray,
    ends: HostArray,
    scale: float | None,
    window: int | None,
    soft_cap: float | None = None,
) -> HostArray:
    """q: [H, T, D].  k, v: [Hkv, C, D].  Query t sees keys before `ends[t]`, which is above 0."""
    result, group = np.empty(q.shape), len(q) // len(k)
    starts = np.maximum(ends - min(window, k.shape[1]), 0) if window else np.zeros_like(ends)
    for kv_head, first in itertools.product(range(len(k)), range(0, len(ends), _REFERENCE_QUERIES)):
        rows, heads = slice(first, first + _REFERENCE_QUERIES), slice(kv_head * group, (kv_head + 1) * group)
        span = np.arange(starts[rows].min(), ends[rows].max())
        scores = q[heads, rows].astype(np.float64) @ k[kv_head, span].astype(np.float64).T
        scores *= 1 / np.sqrt(q.shape[-1]) if scale is None else scale
        if soft_cap is not None:
            scores = np.tanh(scores / soft_cap) * soft_cap
        scores[:, (span < starts[rows, None]) | (span >= ends[rows, None])] = -np.inf
        odds = np.exp(scores - scores.max(axis=-1, keepdims=True))
        result[heads, rows] = odds / odds.sum(axis=-1, keepdims=True) @ v[kv_head, span].astype(np.float64)
    return result


def with_nan(array: Any, unused: Any) -> Any:
    """A copy with NaN at `unused`. What is not an array of floats stays as it is."""
    if array is None or not is_float(array.dtype):
        return array
    spoiled = array.copy()
    spoiled[unused] = np.nan
    return spoiled
