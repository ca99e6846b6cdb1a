"""What the repairs share: ways to change an operation in place."""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
from iree.compiler import ir

from quiree.compiler.stablehlo import Editor, producer, replace, spec_of
from quiree.runtime.dtypes import F32, DType, HostArray
from quiree.targets.builder import Backend

# The names of some operations, and what rewrites one of them.
Repair = tuple[tuple[str, ...], Callable[[Editor, Any, Backend], None]]

FP8_ELEMENT = "f8E4M3FN"
NARROW_FLOATS = ("bf16", "f16", FP8_ELEMENT)
_BUFFER_ELEMENTS = {"f32", *NARROW_FLOATS, "i1", "i8", "i16", "i32", "ui8", "ui16", "ui32"}


def named(names: str) -> tuple[str, ...]:
    return tuple(name if "." in name else f"stablehlo.{name}" for name in names.split())


def element(value: Any) -> str:
    return str(value.type.element_type)


def suit_kernels(values: Iterable[Any]) -> bool:
    """Whether the kernel builder can hold them. IREE itself folds what is empty."""
    return all(element(value) in _BUFFER_ELEMENTS and 0 not in value.type.shape for value in values)


def scalar_constant(value: Any) -> HostArray | None:
    operation = producer(value)
    if operation is None or operation.name != "stablehlo.constant" or value.type.shape:
        return None
    number = ir.DenseElementsAttr(operation.attributes["value"]).get_splat_value().value
    return np.array(number).astype(spec_of(value).dtype)


def substitute(editor: Editor, operation: Any, function: Callable[..., Any], *options: Hashable) -> None:
    """Replaces an operation with the JAX function `function(*options, *operands)`."""
    bound = functools.partial(function, *options)
    replace(operation, editor.call((function, *options), bound, list(operation.operands), operation))


def cast(editor: Editor, value: Any, dtype: DType, before: Any) -> Any:
    return editor.call(("cast", dtype), lambda array: array.astype(dtype), [value], before)[0]


def widen(editor: Editor, operation: Any, elements: Iterable[str] = NARROW_FLOATS) -> None:
    """Has an operation read and compute f32 in place of these elements, and rounds its results after."""
    for position, operand in enumerate(list(operation.operands)):
        if element(operand) in elements:
            operation.operands[position] = cast(editor, operand, F32, operation)
    widen_results(editor, operation, elements)


def widen_results(editor: Editor, operation: Any, elements: Iterable[str] = NARROW_FLOATS) -> None:
    for result in operation.results:
        if element(result) in elements:
            dtype = spec_of(result).dtype
            retype_as_f32(result)
            rounded = cast(editor, result, dtype, operation)
            producer(rounded).move_after(operation)  # type: ignore[union-attr]
            result.replace_all_uses_except(rounded, producer(rounded))


def retype_as_f32(value: Any) -> None:
    value.set_type(ir.RankedTensorType.get(value.type.shape, ir.F32Type.get()))
