"""Matches a call's arguments with a signature, and says what is wrong where they differ."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from quiree.runtime import dlpack, trees
from quiree.runtime.arrays import DeviceArray, PackedWeight, to_host
from quiree.runtime.checks import check_dtype, check_shape
from quiree.runtime.devices import Device
from quiree.runtime.dtypes import BOOL, F32, I32, HostArray, is_float
from quiree.runtime.errors import ArgumentError, unknown_name
from quiree.runtime.quantized import RECORDS
from quiree.runtime.trees import Record, Tensor, Tree


def in_order(names: Sequence[str], positional: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
    later = names[len(positional) :]
    for name in named:
        if name not in later:
            raise (
                ArgumentError(f"{name} was given twice")
                if name in names
                else unknown_name("argument", name, names)
            )
    if len(positional) + len(named) != len(names):
        raise ArgumentError(
            f"takes {len(names)} arguments ({', '.join(names)}), but got {len(positional) + len(named)}"
        )
    return positional + tuple(named[name] for name in later)


def flatten(tree: Tree, value: Any, name: str, found: list[Any]) -> None:
    """Appends the leaves of `value`, which must have the structure of `tree`.

    A `PackedWeight` stands for each of its leaves.
    """
    if type(tree) is Tensor:
        found.append(value)
        return
    if type(value) is PackedWeight and value.record == tree:
        found += value, value, value
        return
    if isinstance(tree, trees.Items) and isinstance(value, dict) and set(value) == set(tree.keys or ()):
        value = OrderedDict((key, value[key]) for key in tree.keys or ())
    parts = trees.children(value, name)
    if isinstance(tree, Record):
        fits = type(value) is RECORDS[tree.kind] and value.static() == tree.static
    elif isinstance(tree, trees.Items):
        keys = tuple(value) if isinstance(value, dict) else None
        fits = isinstance(value, tuple | list | dict) and len(value) == len(tree.items) and keys == tree.keys
    else:
        fits = value is None
    if not fits or parts is None:
        actual = f"a {type(value).__name__}" if parts is None else trees.show(trees.describe(value, name))
        raise ArgumentError(f"{name} is {actual}; expected {trees.show(tree)}")
    for item, (part_name, part) in zip(getattr(tree, "items", ()), parts, strict=True):
        flatten(item, part, part_name, found)


def scalar_array(value: Any, name: str, dtype: Any = None) -> Any:
    """Python's numbers as arrays, of `dtype` where that suits them. Other values pass through."""
    if isinstance(value, bool):
        return np.array(value, BOOL)
    if isinstance(value, int | float) and dtype is not None and is_float(dtype):
        return np.array(value, dtype)
    if isinstance(value, float):
        return np.array(value, F32)
    if isinstance(value, int) or (isinstance(value, np.integer) and value.itemsize == 8):
        whole = dtype if dtype is not None and dtype.kind in "iu" else I32
        if not np.iinfo(whole).min <= value <= np.iinfo(whole).max:
            raise ArgumentError(
                f"{name} is {value}, which does not fit {'an' if whole.kind == 'i' else 'a'} {whole}"
            )
        return np.array(value, whole)
    return value


def accept(
    value: Any, name: str, tensor: Tensor, rows: int | str | None, device: Device
) -> HostArray | DeviceArray:
    """The array to pass for a leaf. With `rows`, that replaces the tensor's first size."""
    if not isinstance(value, DeviceArray) and dlpack.is_on(value, device):
        value = DeviceArray.borrow(device, value, name)
    elif not isinstance(value, DeviceArray):
        value = to_host(scalar_array(value, name, tensor.dtype), name)
    elif value.device is not device:
        raise ArgumentError(
            f"{name} is on {value.device.target} ({value.device.name}); pass np.asarray of it"
        )
    check_shape(name, value, *(tensor.shape if rows is None else (rows, *tensor.shape[1:])))
    check_dtype(name, value, tensor.dtype)
    return value  # type: ignore[no-any-return]
