"""Predicts where IREE makes an array a window on another one's buffer, instead of a copy."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from iree.compiler import ir

from quiree.compiler.stablehlo import producer
from quiree.runtime.integers import ceil_div

# The least that IREE assumes of a binding's offset, and so what a Vulkan device may ask for.
ALIGNMENT = 64

_REARRANGING = {
    f"stablehlo.{name}"
    for name in (
        "bitcast_convert", "broadcast_in_dim", "concatenate", "convert", "pad", "reduce", "reshape",
        "reverse", "select", "transpose",
    )
}  # fmt: skip
_WITH_AN_IDENTITY = {
    f"stablehlo.{name}"
    for name in (
        "add", "and", "divide", "maximum", "minimum", "multiply", "or", "power", "shift_left",
        "shift_right_arithmetic", "shift_right_logical", "subtract", "xor",
    )
}  # fmt: skip


def may_be_window(value: Any, *, unaligned: bool = False) -> bool:
    """Whether `value` may be read from within another array, or only whether at an `unaligned` place."""

    def earlier(value: Any) -> Iterator[Any]:
        if (operation := producer(value)) is not None:
            is_slice = operation.name == "stablehlo.slice"
            yield from (o for o in operation.operands if is_slice or _may_vanish(operation, o))

    for operation in filter(None, map(producer, reachable(value, earlier))):
        # A gather of one slice may become a plain slice.
        is_one_slice = (
            operation.name == "stablehlo.gather" and math.prod(operation.operands[1].type.shape[:-1]) == 1
        )
        if is_one_slice or operation.name == "stablehlo.dynamic_slice":
            return True
        if operation.name == "stablehlo.slice":
            offset = _offset(operation.operands[0], operation.attributes["start_indices"])
            if not unaligned or offset % ALIGNMENT:
                return True
    return False


def may_be_written_unaligned(value: Any) -> bool:
    """Whether what makes `value` may be told to put it at an unaligned place in a larger array."""

    def later(value: Any) -> Iterator[Any]:
        for user in (use.owner.operation for use in value.uses):
            if user.name in ("stablehlo.concatenate", "stablehlo.pad") or _may_vanish(user, value):
                yield from user.results

    return any(_lands_unaligned(use) for found in reachable(value, later) for use in found.uses)


def keep_apart(operation: Any, *positions: int) -> None:
    """Has IREE finish these operands first, and fold nothing of them into the operation."""
    operands = [operation.operands[at] for at in positions]
    with ir.InsertionPoint(operation):
        barrier = ir.Operation.create("stablehlo.optimization_barrier", [v.type for v in operands], operands)
    for at, result in zip(positions, barrier.results, strict=True):
        operation.operands[at] = result


def opaque(value: Any) -> Any:
    """IREE can't see through this, so it finishes the value, in a whole buffer. It makes no copy."""
    return ir.Operation.create("util.optimization_barrier", [value.type], [value]).result


def _lands_unaligned(use: Any) -> bool:
    user, position = use.owner.operation, use.operand_number
    if user.name == "stablehlo.concatenate":
        axis = user.attributes["dimension"].value
        before = sum(operand.type.shape[axis] for operand in list(user.operands)[:position])
        return _offset(user.result, [0] * axis + [before]) % ALIGNMENT != 0
    if user.name == "stablehlo.pad":
        return _offset(user.result, user.attributes["edge_padding_low"]) % ALIGNMENT != 0
    return bool(user.name == "stablehlo.dynamic_update_slice" and position == 1)


def _offset(array: Any, start: Iterable[int]) -> int:
    shape, itemsize = array.type.shape, ceil_div(getattr(array.type.element_type, "width", 8), 8)
    return int(itemsize * sum(at * math.prod(shape[axis + 1 :]) for axis, at in enumerate(start)))


def reachable(start: Any, neighbours: Callable[[Any], Iterable[Any]]) -> set[Any]:
    found, pending = {start}, [start]
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += new
    return found


def _may_vanish(operation: Any, operand: Any) -> bool:
    """Whether IREE may fold the operation away, and leave this operand's buffer as its result."""
    if operation.name in _WITH_AN_IDENTITY:
        left, right = operation.operands
        return left == right or is_constant(right if left == operand else left)
    return operation.name in ("stablehlo.bitcast_convert", "stablehlo.convert") or (
        operation.name in _REARRANGING
        and operation.results[0].type.element_type == operand.type.element_type
        and math.prod(operation.results[0].type.shape) == math.prod(operand.type.shape)
    )


def is_constant(value: Any) -> bool:
    operation = producer(value)
    if operation is not None and operation.name in _REARRANGING:
        return all(map(is_constant, operation.operands))
    return operation is not None and operation.name == "stablehlo.constant"
