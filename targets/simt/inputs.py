"""What a GPU does to the rows of x before a matmul, in dispatches of their own."""

from collections.abc import Sequence
from typing import Any

import jax

from quiree.ops.norms import rms_norm
from quiree.runtime.dtypes import F32, I32
from quiree.runtime.limits import check_size
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets.common.kv_formats import step_for
from quiree.targets.simt.workgroups import launch_items
from quiree.targets.variant import DeclinedError, Site

_ROUNDED_AT_ONCE = 8


def rounding_group(weights: Sequence[Any], activations: str | None) -> int | None:
    """How many inputs share a step, or None if they are not rounded."""
    groups = {getattr(weight, "group_size", None) if activations else None for weight in weights}
    if len(groups) > 1:
        raise DeclinedError("its weights round the activations differently")
    return groups.pop()


def prepared(
    site: Site, x: Any, weights: Sequence[Any], activations: str | None, norm: Any = None, eps: float = 0.0
) -> Any:
    group_size = rounding_group(weights, activations)
    normed = x if norm is None else rms_norm(x, norm, eps=eps)
    return round_to_int8(site, normed, group_size) if group_size else normed


def round_to_int8(site: Site, x: Any, group_size: int) -> jax.Array:
    """f32. A dispatch of its own, or every workgroup of the matmul would repeat these divisions."""
    k, lanes, result = x.shape[-1], _ROUNDED_AT_ONCE, Tensor.of(x.shape, F32)
    check_size("the copy of x that int8 activations need", result)

    def body(row: b.Value, item: b.Value, source: b.Buffer, rounded: b.Buffer) -> None:
        at, largest = row * k + item * lanes, b.Variable(0, I32)
        for column in b.loop(0, group_size, lanes):
            magnitudes = b.magnitude_bits(source.load(at - at % group_size + column, lanes))
            largest.set(b.maximum(largest, magnitudes.reduce(b.maximum)))
        step = step_for(largest.bitcast(F32), 127)
        rounded.store(at, b.round_even(b.divide(source.load(at, lanes), step)) * step)

    return launch_items(site, "round_to_int8", x.size // k, k // lanes, body, [x], result)
