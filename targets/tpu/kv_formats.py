"""The KV quantizers, and decoding their formats inside a kernel.

Mosaic can't interleave lanes, so a kernel sees an int4 row as its even values, then its odd ones.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from quiree.ops import kv_quantization as formulas
from quiree.ops.w8a8 import QUANTIZE_TENSOR
from quiree.runtime.dtypes import F32, I8, I32, U8
from quiree.runtime.quantized import QuantizedKV
from quiree.targets.tpu import chips
from quiree.targets.tpu.launch import Window, iota, launch, without_f16
from quiree.targets.variant import Site, kernel

# How many f32 copies of its rows a quantizer holds at once.
QUANTIZER_COPIES = 3


@kernel(formulas.QUANTIZE_KV_INT8)
def quantize_kv_int8(site: Site, x: jax.Array) -> Sequence[jax.Array]:
    return quantize(site, x, "int8")


@kernel(formulas.QUANTIZE_KV_FP8_PER_TOKEN)
def quantize_kv_fp8_per_token(site: Site, x: jax.Array) -> Sequence[jax.Array]:
    return quantize(site, x, "fp8")


@kernel(formulas.QUANTIZE_KV_INT4)
def quantize_kv_int4(site: Site, x: jax.Array, *, group_size: int) -> Sequence[jax.Array]:
    return quantize(site, x, "int4", group_size)


@kernel(QUANTIZE_TENSOR)
def quantize_tensor(site: Site, x: jax.Array, *, dtype: str) -> Sequence[jax.Array]:
    codes, scales = quantize(site, x, dtype)
    return codes, scales[..., None]


def quantize(site: Site, x: jax.Array, format: str, group_size: int | None = None) -> Sequence[jax.Array]:
    """The results of `quantize_rows`."""
    *rows, dim = x.shape
    if group_size is None:
        formula = functools.partial(quantize_block, format=format)
        codes, scales = _by_rows(site, f"quantize_{format}", formula, x.reshape(-1, dim))
        return codes.reshape(x.shape), scales.reshape(rows)
    # Repeating the last value fills a short group and leaves its range as it is.
    filled = jnp.pad(x.reshape(math.prod(rows), dim), [(0, 0), (0, -dim % group_size)], mode="edge")
    parts = _by_rows(site, "quantize_int4", _quantize_groups, evens_first(filled.reshape(-1, group_size)))
    codes, scales, zeros = (part.reshape(*rows, -1) for part in parts)
    return codes[..., : dim // 2], scales, zeros


def quantize_block(x: jax.Array, format: str) -> Sequence[jax.Array]:
    codes, scales = formulas.quantize_rows(x, format)
    return codes, scales[:, None]


def _quantize_groups(x: jax.Array) -> Sequence[jax.Array]:
    """Each row is one group."""
    wide = x.astype(F32)
    low = wide.min(-1, keepdims=True)
    reach = jnp.where(jnp.isfinite(wide), wide - low, jnp.inf).max(-1)
    steps, scales = formulas.in_steps(wide - low, reach, "int4")
    even, odd = jnp.split(jnp.clip(jnp.round(steps), 0, 15).astype(I32), 2, axis=-1)
    return (even + 16 * odd).astype(U8), scales[:, None], jnp.where(jnp.isfinite(reach[:, None]), low, 0)


def _by_rows(
    site: Site, name: str, formula: Callable[[jax.Array], Sequence[jax.Array]], x: jax.Array
) -> list[jax.Array]:
    x = without_f16(x)
    results = jax.eval_shape(formula, x)

    def body(source: Any, *targets: Any) -> None:
        for target, value in zip(targets, formula(source[...]), strict=True):
            target[...] = value

    def in_blocks(rows: int) -> list[jax.Array]:
        source, *targets = (Window(a, (rows, a.shape[1]), lambda step: (step, 0)) for a in (x, *results))
        temporaries = QUANTIZER_COPIES * chips.vmem_bytes((rows, x.shape[1]), F32)
        grid = [pl.cdiv(len(x), rows)]
        return launch(site, name, body, grid, [source], targets, parallel_axes=1, temporaries=temporaries)

    return chips.first_that_fits(in_blocks, chips.row_blocks(len(x), I8))


def evens_first(values: jax.Array) -> jax.Array:
    return values.reshape(*values.shape[:-1], -1, 2).swapaxes(-1, -2).reshape(values.shape)


def interleaved(values: jax.Array) -> jax.Array:
    """Undoes `evens_first`."""
    return values.reshape(*values.shape[:-1], 2, -1).swapaxes(-1, -2).reshape(values.shape)


def decode_block(stored: jax.Array | QuantizedKV) -> jax.Array:
    """The f32 values. Those of int4 come with the evens first."""
    if not isinstance(stored, QuantizedKV):
        return stored.astype(F32)
    if stored.group_size is None:
        return formulas.decode_rows(stored)
    pairs = stored.codes.astype(I32)
    column = iota(pairs.shape, pairs.ndim - 1)
    scales = zeros = jnp.zeros(pairs.shape, F32)
    for group in range(stored.scales.shape[-1]):
        reached = column >= group * stored.group_size // 2
        scales = jnp.where(reached, stored.scales[..., group : group + 1], scales)
        zeros = jnp.where(reached, stored.zeros[..., group : group + 1], zeros)
    return jnp.concatenate([codes.astype(F32) * scales + zeros for codes in (pairs & 15, pairs >> 4)], -1)
