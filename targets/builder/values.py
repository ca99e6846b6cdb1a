"""Typed kernel values with Python's operators. Every operation applies lane by lane."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Union

from quiree.runtime.dtypes import BOOL, F32, I32, DType
from quiree.targets.builder.emit import INDEX, current, emit, emit_constant, ir_type, on_cpu

Operand = Union["Value", int, float]
Index = Union["Value", int]

# The numbers of arith's predicates: signed, unsigned, float.
_PREDICATES = {
    "eq": (0, 0, 1), "ne": (1, 1, 13), "lt": (2, 6, 4), "le": (3, 7, 5), "gt": (4, 8, 2), "ge": (5, 9, 3),
}  # fmt: skip


def _kind(dtype: DType) -> int:
    return {"i": 0, "u": 1, "b": 1, "f": 2}[dtype.kind]


def _binary(*names: str, identity: int | None = None, swapped: bool = False) -> Callable[..., "Value"]:
    """An operator from its arith operations for signed, unsigned and float values."""

    def method(self: "Value", other: Operand) -> "Value":
        if isinstance(other, int) and other == identity and self.dtype.kind != "f":
            return Value(self.parts, self.dtype, self.lanes)
        left, right = unify(other, self) if swapped else unify(self, other)
        name = names[_kind(left.dtype)]
        if not name:
            raise TypeError(f"this operator does not take {left.dtype}")
        # Dividing a position never involves a negative number, and unsigned is cheaper.
        return lanewise(f"arith.{names[1] if left.dtype == INDEX else name}", left, right)

    return method


def _comparison(predicate: str) -> Callable[["Value", Operand], "Value"]:
    def method(self: "Value", other: Operand) -> "Value":
        left, right = unify(self, other)
        name = "arith.cmpf" if left.dtype.kind == "f" else "arith.cmpi"
        number = _PREDICATES[predicate][_kind(left.dtype)]
        return lanewise(name, left, right, dtype=BOOL, predicate=f"{number} : i64")

    return method


class Value:
    """`lanes` numbers of one dtype. `parts` is one MLIR vector on the CPU, or a scalar for each lane."""

    def __init__(self, parts: Sequence[Any], dtype: DType, lanes: int = 1) -> None:
        self.parts, self.dtype, self.lanes = tuple(parts), dtype, lanes

    __add__ = __radd__ = _binary("addi", "addi", "addf", identity=0)
    __mul__ = __rmul__ = _binary("muli", "muli", "mulf", identity=1)
    __sub__ = _binary("subi", "subi", "subf", identity=0)
    __rsub__ = _binary("subi", "subi", "subf", swapped=True)
    __truediv__ = _binary("", "", "divf")
    __rtruediv__ = _binary("", "", "divf", swapped=True)
    # For operands that are not negative.
    __floordiv__ = _binary("divsi", "divui", "", identity=1)
    __rfloordiv__ = _binary("divsi", "divui", "", swapped=True)
    __mod__ = _binary("remsi", "remui", "")
    __lshift__ = _binary("shli", "shli", "", identity=0)
    __rlshift__ = _binary("shli", "shli", "", swapped=True)
    __rshift__ = _binary("shrsi", "shrui", "", identity=0)
    __and__ = __rand__ = _binary("andi", "andi", "")
    __or__ = __ror__ = _binary("ori", "ori", "", identity=0)
    __xor__ = _binary("xori", "xori", "", identity=0)
    __lt__, __le__, __gt__, __ge__ = (
        _comparison("lt"),
        _comparison("le"),
        _comparison("gt"),
        _comparison("ge"),
    )
    equals, differs = _comparison("eq"), _comparison("ne")

    def __eq__(self, other: object) -> bool:
        raise TypeError("compare kernel values with .equals() or .differs()")

    def __bool__(self) -> bool:
        raise TypeError("a kernel value is not known while building; use when() or where()")

    def __neg__(self) -> "Value":
        return lanewise("arith.negf", self) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> "Value":
        return self ^ -1

    def __abs__(self) -> "Value":
        return lanewise("math.absf", self) if self.dtype.kind == "f" else maximum(self, -self)

    def __getitem__(self, lane: int) -> "Value":
        if len(self.parts) == self.lanes:
            return Value([self.parts[lane]], self.dtype)
        position = f"array<i64: {range(self.lanes)[lane]}>"
        return Value(
            [emit("vector.extract", self.parts, ir_type(self.dtype), static_position=position)], self.dtype
        )

    def to(self, dtype: DType) -> "Value":
        """The same numbers in another dtype. Floats truncate toward zero and must be in range."""
        source = self.dtype
        if source == dtype:
            return self
        if INDEX in (source, dtype):
            if F32 in (source, dtype):
                return self.to(I32).to(dtype)
            name = "index_cast" if source.kind == "i" else "index_castui"
        elif source.kind == "f":
            name = {"i": "fptosi", "u": "fptoui", "f": "extf" if dtype == F32 else "truncf"}[dtype.kind]
        elif dtype.kind == "f":
            name = "sitofp" if source.kind == "i" else "uitofp"
        elif source == BOOL or dtype.itemsize > source.itemsize:
            name = "extsi" if source.kind == "i" else "extui"
        elif dtype.itemsize < source.itemsize:
            name = "trunci"
        else:
            return self.bitcast(dtype)
        return lanewise(f"arith.{name}", self, dtype=dtype)

    def bitcast(self, dtype: DType) -> "Value":
        """The same bits as another dtype. On the CPU its size may differ, which changes the lane count."""
        if dtype.itemsize != self.dtype.itemsize:
            lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
            return Value([emit("llvm.bitcast", self.parts, ir_type(dtype, lanes))], dtype, lanes)
        if (dtype.kind == "f") == (self.dtype.kind == "f"):
            return Value(self.parts, dtype, self.lanes)
        return lanewise("arith.bitcast", self, dtype=dtype)

    def broadcast(self, lanes: int) -> "Value":
        if self.lanes == lanes:
            return self
        if self.lanes != 1:
            raise TypeError(f"a value of {self.lanes} lanes meets one of {lanes}")
        if not on_cpu():
            return Value(self.parts * lanes, self.dtype, lanes)
        return Value([emit("vector.broadcast", self.parts, ir_type(self.dtype, lanes))], self.dtype, lanes)

    def shuffle(self, order: Sequence[int], other: "Value | None" = None) -> "Value":
        """Picks lanes by number. Those of `other` are numbered after this value's."""
        other = self if other is None else other
        if len(order) == 1 or 1 in (self.lanes, other.lanes) or not on_cpu():
            return stack([self[lane] if lane < self.lanes else other[lane - self.lanes] for lane in order])
        mask = f"array<i64: {', '.join(map(str, order))}>"
        picked = emit("vector.shuffle", self.parts + other.parts, ir_type(self.dtype, len(order)), mask=mask)
        return Value([picked], self.dtype, len(order))

    def reduce(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Folds the lanes into one, by halves, so that the order is the same on every target."""
        half = self.lanes // 2
        if not half:
            return self
        folded = combine(self.shuffle(range(half)), self.shuffle(range(half, 2 * half))).reduce(combine)
        return combine(folded, self[-1]) if self.lanes % 2 else folded

    def sum(self) -> "Value":
        return self.reduce(operator.add)


def constant(number: float | Sequence[float], dtype: DType, lanes: int = 1) -> Value:
    """One number in every lane, or a number for each."""
    numbers = list(number) if isinstance(number, Sequence) else [number] * lanes
    if dtype.kind != "f" and any(isinstance(item, float) for item in numbers):
        raise TypeError(f"a float meets a value of {dtype}; convert that with .to()")
    groups = [numbers] if on_cpu() else [[item] for item in numbers]
    return Value([emit_constant(group, dtype) for group in groups], dtype, len(numbers))


def as_index(position: Index) -> Value:
    return position.to(INDEX) if isinstance(position, Value) else constant(position, INDEX)


def stack(scalars: Sequence[Value]) -> Value:
    parts, dtype, lanes = [scalar.parts[0] for scalar in scalars], scalars[0].dtype, len(scalars)
    if lanes > 1 and on_cpu():
        parts = [emit("vector.from_elements", parts, ir_type(dtype, lanes))]
    return Value(parts, dtype, lanes)


def unify(*operands: Operand, lanes: int = 1) -> list[Value]:
    """Gives Python numbers the values' dtype and scalars their lanes. An int32 may meet a position."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    dtypes = {value.dtype for value in values} or {
        F32 if any(isinstance(o, float) for o in operands) else I32
    }
    lanes = max([lanes, *(value.lanes for value in values)])
    if dtypes == {I32, INDEX}:
        dtypes = {INDEX if lanes == 1 else I32}
    if len(dtypes) > 1:
        raise TypeError(f"values of {' and '.join(map(str, dtypes))} meet; convert one with .to()")
    (dtype,) = dtypes
    return [
        o.to(dtype).broadcast(lanes) if isinstance(o, Value) else constant(o, dtype, lanes) for o in operands
    ]


def lanewise(name: str, *operands: Value, dtype: DType | None = None, **attributes: Any) -> Value:
    """Any MLIR operation that works lane by lane. The result has the last operand's dtype by default."""
    last = operands[-1]
    dtype = last.dtype if dtype is None else dtype
    result = ir_type(dtype, last.lanes // len(last.parts))
    parts = zip(*(operand.parts for operand in operands), strict=True)
    return Value([emit(name, part, result, **attributes) for part in parts], dtype, last.lanes)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    chosen, other = unify(if_true, if_false, lanes=condition.lanes)
    return lanewise("arith.select", condition.broadcast(chosen.lanes), chosen, other)


def maximum(first: Operand, second: Operand) -> Value:
    """Gives `second` where either is NaN, on every target."""
    left, right = unify(first, second)
    return where(left > right, left, right)


def minimum(first: Operand, second: Operand) -> Value:
    """Gives `second` where either is NaN, on every target."""
    left, right = unify(first, second)
    return where(left < right, left, right)


def clamp(value: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(value, low), high)


def fma(first: Operand, second: Operand, addend: Operand) -> Value:
    # IREE would split math.fma on the CPU.
    return lanewise("llvm.intr.fmuladd" if on_cpu() else "math.fma", *unify(first, second, addend))


def divide(dividend: Operand, divisor: Operand) -> Value:
    """A correctly rounded quotient, for where a tie matters. Vulkan's own may be 2.5 ulp off."""
    top, bottom = unify(dividend, divisor)
    quotient = top / bottom
    if current().backend != "spirv":
        return quotient
    # Products of 12-bit halves are exact, whether or not the device fuses them with the sum.
    remainder = top
    for first, second in itertools.product(_halves(quotient), _halves(bottom)):
        remainder = remainder - first * second
    correction = remainder / bottom
    # Not where a part underflowed, or an operand is not finite.
    return where(abs(correction) < abs(quotient) * 2.0**-20, quotient + correction, quotient)


def _halves(value: Value) -> tuple[Value, Value]:
    high = (value.bitcast(I32) & ~0xFFF).bitcast(F32)
    return high, value - high


def round_even(value: Value) -> Value:
    return lanewise("llvm.intr.roundeven" if on_cpu() else "math.roundeven", value)


def sqrt(value: Value) -> Value:
    return lanewise("math.sqrt", value)


def exp(value: Value) -> Value:
    return lanewise("math.exp", value)


def tanh(value: Value) -> Value:
    return lanewise("math.tanh", value)


def intrinsic(name: str, operands: Sequence[Value], dtype: DType, lanes: int) -> Value:
    """Calls one of LLVM's intrinsics, on the CPU."""
    result = emit(
        "llvm.call_intrinsic",
        [operand.parts[0] for operand in operands],
        ir_type(dtype, lanes),
        intrin=f'"{name}"',
        op_bundle_sizes="array<i32>",
        operandSegmentSizes=f"array<i32: {len(operands)}, 0>",
    )
    return Value([result], dtype, lanes)


def pinned(value: Value) -> Value:
    """The same x86 vector, computed at this point. LLVM would finish unrolled sums one by one, and spill."""
    empty = {"asm_string": '""', "constraints": '"=v,0"', "has_side_effects": "unit"}
    hidden = emit("llvm.inline_asm", value.parts, value.parts[0].type, **empty)
    return Value([hidden], value.dtype, value.lanes)
