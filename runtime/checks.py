"""Checks on shapes, dtypes and options, whose errors say what came and what would work."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from quiree.runtime.dtypes import SHORT_NAMES, DType, parse_dtype
from quiree.runtime.errors import ArgumentError


def _either(choices: Sequence[object]) -> str:
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last


def check_array(name: str, array: Any) -> None:
    if not (hasattr(array, "shape") and hasattr(array, "dtype")):
        raise ArgumentError(f"{name} is a {type(array).__name__}; expected an array")


def check_dtype(name: str, array: Any, *allowed: DType) -> DType:
    """Returns the array's dtype, which must be one of `allowed`."""
    check_array(name, array)
    try:
        dtype = parse_dtype(array.dtype)
    except ArgumentError:
        dtype = None
    if dtype is None or dtype not in allowed:
        expected = _either([SHORT_NAMES[choice] for choice in allowed])
        actual = array.dtype if dtype is None else SHORT_NAMES[dtype]
        raise ArgumentError(f"{name} has dtype {actual}; expected {expected}")
    return dtype


def check_static(name: str, array: Any) -> tuple[int, ...]:
    """Returns the array's shape. IREE's symbolic shapes are not checked, and can give wrong answers."""
    check_array(name, array)
    shape = tuple(array.shape)
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
        raise ArgumentError(f"{name} has the symbolic shape {shape}; give static sizes, or token buckets")
    return shape


def check_shape(name: str, array: Any, *expected: int | str, why: str = "") -> tuple[int, ...]:
    """Returns the array's shape. A letter matches any positive size, and a first "..." any leading axes."""
    shape = check_static(name, array)
    pattern = expected
    if expected[:1] == ("...",):
        pattern = ("any",) * (len(shape) - len(expected) + 1) + expected[1:]
    if len(shape) != len(pattern) or any(
        size < 1 if isinstance(wanted, str) else size != wanted
        for size, wanted in zip(shape, pattern, strict=True)
    ):
        written = ", ".join(map(str, expected)) + ("," if len(expected) == 1 else "")
        notes = (f" {why}" if why else "") + (", with no empty axis" if 0 in shape else "")
        raise ArgumentError(f"{name} has shape {shape}; expected ({written}){notes}")
    return shape


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    # 4.0 and True equal integers, but would be kept as they came.
    if (
        isinstance(value, bool | float | np.floating)
        or not isinstance(value, Hashable)
        or value not in choices
    ):
        raise ArgumentError(f"{name} is {value!r}; expected {_either([repr(c) for c in choices])}")


def check_positive(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ArgumentError(f"{name} is {value!r}; expected a positive integer")
    return int(value)
