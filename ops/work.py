"""Counts the least that a call of an op must do, for benchmarks."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from quiree.runtime import trees
from quiree.runtime.dtypes import SHORT_NAMES, HostArray
from quiree.runtime.manifest import Work
from quiree.runtime.quantized import AffineWeight


def bytes_of(*values: Any) -> int:
    return sum(leaf.nbytes for leaf in trees.leaves(values))


def part_of(value: Any, rows: int) -> int:
    """The bytes in so many items of the first axis."""
    return sum(leaf.nbytes // int(leaf.shape[0]) for leaf in trees.leaves(value)) * int(rows)


def reads_all(*operands: Any, **options: Any) -> Work:
    return Work(bytes_of(operands))


def product_work(
    read: int, x: Any, weights: Sequence[Any], rows: int, activations: str | None = None
) -> Work:
    """Of `rows` rows of x, each times one matrix of each weight."""
    products = sum(w.n * w.k if isinstance(w, AffineWeight) else w.size for w in weights)
    quantized = isinstance(weights[0], AffineWeight)
    arithmetic = ("affine-int8" if activations else "affine") if quantized else SHORT_NAMES[x.dtype]
    return Work(read, 2 * rows * products, arithmetic)


def keys_seen(ends: HostArray, window: int | None) -> tuple[int, int]:
    """For queries that see the keys before `ends`, ascending: the pairs that count, and the keys in any."""
    starts = np.maximum(ends - window, 0) if window else np.zeros_like(ends)
    return int((ends - starts).sum()), int(ends[-1] - starts[0]) if len(ends) else 0
