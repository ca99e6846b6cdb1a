"""Launches the plain kernels that stand in for IREE's own code, on any backend and for any shape."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from quiree.runtime.dtypes import BOOL, U8, U32
from quiree.runtime.integers import ceil_div
from quiree.runtime.limits import check_size
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets.builder.emit import on_cpu

THREADS = 256
_ROW_OF_WORKGROUPS = 32768
# Less than this is not worth another core.
_ITEMS_PER_CORE = 64


def launch(
    name: str,
    backend: b.Backend,
    items: int,
    body: Callable[..., None],
    inputs: Sequence[Any],
    outputs: Sequence[Any] = (),
    updated: Sequence[Any] = (),
) -> list[jax.Array]:
    """As the builder's `launch`, with a GPU thread for each of `items`. Its arrays may be bool."""
    groups = ceil_div(items, THREADS)
    grid: b.Cores | b.Blocks = (
        b.Cores(ceil_div(items, _ITEMS_PER_CORE))
        if backend == "cpu"
        else b.Blocks((min(groups, _ROW_OF_WORKGROUPS), ceil_div(groups, _ROW_OF_WORKGROUPS)), THREADS)
    )
    arrays = [*inputs, *updated, *outputs]
    for array in arrays:
        check_size(f"an array of a {name}", Tensor.of(array.shape, array.dtype))

    def on_arrays(*buffers: b.Buffer) -> None:
        body(*(Array(buffer, a.shape, a.dtype == BOOL) for buffer, a in zip(buffers, arrays, strict=True)))

    results = b.launch(
        name,
        backend,
        grid,
        on_arrays,
        [array.astype(_stored(array)) for array in inputs],
        [Tensor.of(array.shape, _stored(array)) for array in outputs],
        [array.astype(_stored(array)) for array in updated],
    )
    return [result.astype(a.dtype) for result, a in zip(results, arrays[len(inputs) :], strict=True)]


def _stored(array: Any) -> Any:
    return U8 if array.dtype == BOOL else array.dtype


class Array:
    """A buffer with its shape."""

    def __init__(self, buffer: b.Buffer, shape: Sequence[int], is_bool: bool = False) -> None:
        self.buffer, self.shape, self._is_bool = buffer, tuple(shape), is_bool

    def __getitem__(self, at: b.Index) -> b.Value:
        return self.buffer[at].differs(0) if self._is_bool else self.buffer[at]

    def __setitem__(self, at: b.Index, value: b.Value) -> None:
        self.buffer[at] = value.to(U32) if self._is_bool else value

    def copy(self, at: b.Index, source: "Array", source_at: b.Index) -> None:
        """Moves one element's bits, with no rounding to pay for."""
        bits = jax.numpy.dtype(f"u{self.buffer.dtype.itemsize}")
        self.buffer.view(bits)[at] = source.buffer.view(bits)[source_at]

    def scratch(self, size: int) -> "Array":
        """Workgroup memory for values as this array loads them."""
        return Array(b.scratch(size, self.buffer.loaded_dtype), (size,), self._is_bool)

    def count(self, axes: Sequence[int]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def stride(self, axis: int) -> int:
        return math.prod(self.shape[axis + 1 :])

    def coordinates(self, axes: Sequence[int], number: b.Index) -> dict[int, b.Index]:
        """Of the element that is `number`-th when only these axes are counted through."""
        return {
            axis: number // self.count(axes[at + 1 :]) % self.shape[axis]
            if at
            else number // self.count(axes[1:])
            for at, axis in enumerate(axes)
        }

    def position(self, coordinates: dict[int, b.Index]) -> b.Index:
        return sum(coordinate * self.stride(axis) for axis, coordinate in coordinates.items())

    def offset(self, axes: Sequence[int], number: b.Index) -> b.Index:
        if axes and list(axes) == list(range(axes[0], axes[0] + len(axes))):
            return number * self.stride(axes[-1])
        return self.position(self.coordinates(axes, number))

    def other_axes(self, *axes: int) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in axes]


def workgroup() -> b.Value:
    return b.workgroup(1) * _ROW_OF_WORKGROUPS + b.workgroup(0)


def each(items: int) -> Iterator[b.Value]:
    """The items of a launch that fall to this core or thread."""
    if on_cpu():
        yield from b.share(items)
        return
    item = workgroup() * THREADS + b.thread()
    with b.when(item < items):
        yield item
