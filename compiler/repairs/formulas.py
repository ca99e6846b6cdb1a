"""Carries the body of a scatter, sort or reduction into a kernel."""

import functools
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from quiree.compiler.repairs.rewriting import scalar_constant, suit_kernels
from quiree.compiler.stablehlo import producer, terminator_of
from quiree.runtime.dtypes import BOOL, F32, I32, U32, DType, HostArray, is_float
from quiree.targets import builder as b


def total_order(value: b.Value) -> b.Value:
    """An integer that sorts as the value does, with -0 below 0 and NaN beyond infinity."""
    if value.dtype != F32:
        return value
    bits = value.bitcast(I32)
    return bits ^ bits >> 31 & 0x7FFFFFFF


def _extreme(beats: Callable[[b.Value, b.Value], b.Value], left: b.Value, right: b.Value) -> b.Value:
    wins = beats(left, right)
    return b.where(wins | b.is_nan(left) if left.dtype == F32 else wins, left, right)


_OPERATIONS: dict[str, Callable[..., b.Value]] = {
    "add": lambda left, right: left | right if left.dtype == BOOL else left + right,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negate": operator.neg,
    "abs": abs,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "maximum": functools.partial(_extreme, operator.gt),
    "minimum": functools.partial(_extreme, operator.lt),
    "select": b.where,
}
_COMPARISONS: dict[str, Callable[[b.Value, b.Value], b.Value]] = {
    "EQ": b.Value.equals, "NE": b.Value.differs,
    "LT": operator.lt, "LE": operator.le, "GT": operator.gt, "GE": operator.ge,
}  # fmt: skip


@dataclass(frozen=True)
class Formula:
    """One scalar of a body. Narrow numbers are held in 32 bits, and rounded only when they are stored."""

    name: str
    operands: tuple["Formula", ...] = ()
    detail: Any = None

    def __call__(self, *arguments: b.Value) -> b.Value:
        if self.name == "argument":
            value: b.Value = arguments[self.detail]
            return value
        if self.name == "constant":
            bits, dtype = self.detail
            number = b.constant(bits, U32)
            return number.differs(0) if dtype == BOOL else number.bitcast(dtype)
        operands = [operand(*arguments) for operand in self.operands]
        if self.name != "compare":
            return _OPERATIONS[self.name](*operands)
        direction, is_total = self.detail
        if is_total:
            operands = list(map(total_order, operands))
        elif direction == "NE" and operands[0].dtype == F32 and self.operands[0] == self.operands[1]:
            return b.is_nan(operands[0])  # A Vulkan driver may take `x != x` for false.
        return _COMPARISONS[direction](*operands)


Body = tuple[Formula, ...]


def evaluate(body: Body, left: Sequence[b.Value], right: Sequence[b.Value]) -> list[b.Value]:
    return [formula(*left, *right) for formula in body]


def body_of(operation: Any) -> Body | None:
    """A formula for each result of the operation's region, if a kernel can compute them all."""
    block = operation.regions[0].blocks[0]
    try:
        return tuple(_formula(value, block) for value in terminator_of(block).operands)
    except NotImplementedError:
        return None


def _formula(value: Any, block: Any) -> Formula:
    operation = producer(value)
    if not suit_kernels([value]) or value.type.shape or (operation is None and value.owner != block):
        raise NotImplementedError
    if operation is None:
        return Formula("argument", detail=value.arg_number)
    name, attributes = operation.name.removeprefix("stablehlo."), operation.attributes
    if (number := scalar_constant(value)) is not None:
        return Formula(name, detail=_constant(number))
    operands = tuple(_formula(operand, block) for operand in operation.operands)
    if name == "compare":
        (direction,) = re.findall("|".join(_COMPARISONS), str(attributes["comparison_direction"]))
        is_total = "compare_type" in attributes and "TOTALORDER" in str(attributes["compare_type"])
        return Formula(name, operands, (direction, is_total))
    if name not in _OPERATIONS:
        raise NotImplementedError
    return Formula(name, operands)


def _constant(number: HostArray) -> tuple[int, DType]:
    """The number's 32 bits, which unlike a NaN equal themselves, and what to read them as."""
    if is_float(number.dtype):
        return int(number.astype(F32).view(U32)), F32
    return int(number), BOOL if number.dtype == BOOL else I32 if number.dtype.kind == "i" else U32
