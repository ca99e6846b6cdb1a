"""Checks on options and index operands, which return each in the form that an op is given."""

from numbers import Real
from typing import Any

import numpy as np

from quiree.ops.op import index_operand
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
    """A position or length that is read at run time."""
    operand = index_operand(name, value)
    check_shape(name, operand)
    return operand


def check_indices(name: str, array: Any, *axes: int | str, why: str = "") -> tuple[int, ...]:
    check_dtype(name, array, I32)
    return check_shape(name, array, *axes, why=why)
