"""The typed layer over MLIR in which kernels are written."""

from quiree.targets.builder.control import Variable, loop, when
from quiree.targets.builder.emit import INDEX, Backend
from quiree.targets.builder.floats import is_finite, is_nan, magnitude_bits, narrow, rounded, widen
from quiree.targets.builder.grid import barrier, share, share_bounds, thread, workgroup, workgroups
from quiree.targets.builder.launch import Blocks, Cores, launch
from quiree.targets.builder.memory import Buffer, end_streams, scratch
from quiree.targets.builder.values import (
    Index,
    Operand,
    Value,
    as_index,
    clamp,
    constant,
    divide,
    exp,
    fma,
    intrinsic,
    maximum,
    minimum,
    round_even,
    sqrt,
    stack,
    tanh,
    where,
)

__all__ = [
    "INDEX", "Backend", "Blocks", "Buffer", "Cores", "Index", "Operand", "Value", "Variable", "as_index",
    "barrier", "clamp", "constant", "divide", "end_streams",
    "exp", "fma", "intrinsic", "is_finite", "is_nan", "launch",
    "loop", "magnitude_bits", "maximum", "minimum", "narrow", "round_even", "rounded", "scratch", "share",
    "share_bounds", "sqrt", "stack", "tanh", "thread", "when", "where", "widen", "workgroup", "workgroups",
]  # fmt: skip
