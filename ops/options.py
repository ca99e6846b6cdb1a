"""Checks on options and index operands, which return each in the form that an op is given."""

from numbers import Real
from typing import Any

import numpy as np

from quiree.runtime.checks import check_choice, check_dtype, check_positive, check_shape
from quiree.runtime.dtypes import I32, SHORT_NAMES, DType, parse_dtype
from quiree.runtime.errors import ArgumentError, about

_F32_MAX = float(np.finfo(np.float32).max)


def real_option(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not abs(float(value)) <= _F32_MAX:
        raise ArgumentError(f"{name} is {value!r}; expected a static number that is finite in f32")
    return float(value)


def count_option(name: str, value: object) -> int | None:
    """A positive integer, or None."""
    return None if value is None else check_positive(name, value)


def dtype_option(name: str, value: object, *allowed: DType) -> str:
    with about(name):
        short = SHORT_NAMES[parse_dtype(value)]
    check_choice(name, short, [SHORT_NAMES[dtype] for dtype in allowed])
    return short


def scalar_operand(name: str, value: Any) -> Any:
    """A position, length or index that is read at run time. A Python or NumPy integer will do."""
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        if not -(2**31) <= value < 2**31:
            raise ArgumentError(f"{name} is {value}, which does not fit an int32")
        return np.int32(value)
    check_indices(name, value)
    return value


def check_indices(name: str, array: Any, *axes: int | str, why: str = "") -> tuple[int, ...]:
    check_dtype(name, array, I32)
    return check_shape(name, array, *axes, why=why)
