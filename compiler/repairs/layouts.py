"""Operations that only move elements, in the forms that IREE can't compile."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quiree.compiler.repairs.rewriting import (
    NARROW_FLOATS,
    Repair,
    element,
    named,
    scalar_constant,
    substitute,
)
from quiree.compiler.stablehlo import Editor
from quiree.targets.builder import Backend


def _reverse_signed(axes: tuple[int, ...], values: jax.Array) -> jax.Array:
    return jax.lax.rev(values.astype(f"i{values.dtype.itemsize}"), axes).astype(values.dtype)


def _repair_reverse(editor: Editor, reverse: Any, backend: Backend) -> None:
    """IREE can't reverse unsigned integers."""
    if element(reverse.result).startswith("u"):
        substitute(editor, reverse, _reverse_signed, tuple(reverse.attributes["dimensions"]))


def _pad_then_fill(edges: tuple[tuple[int, int, int], ...], values: jax.Array, fill: jax.Array) -> jax.Array:
    is_given = jax.lax.pad(jnp.ones(values.shape, bool), False, edges)
    return jnp.where(is_given, jax.lax.pad(values, np.zeros((), values.dtype), edges), fill)


def _repair_pad(editor: Editor, pad: Any, backend: Backend) -> None:
    """IREE may read a computed padding value back to the host, whose code has no narrow floats."""
    if element(pad.result) in NARROW_FLOATS and scalar_constant(pad.operands[1]) is None:
        names = ("edge_padding_low", "edge_padding_high", "interior_padding")
        substitute(
            editor, pad, _pad_then_fill, tuple(zip(*(pad.attributes[name] for name in names), strict=True))
        )


REPAIRS: list[Repair] = [(named("reverse"), _repair_reverse), (named("pad"), _repair_pad)]
