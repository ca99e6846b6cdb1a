"""The kernel under construction, and the one place where its MLIR operations are made."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from iree.compiler import ir

from quiree.runtime.dtypes import BF16, BOOL, F16, F32, DType

# "cpu" has vectors. The others have threads, and each lane of a value is a scalar of its own.
Backend = Literal["cpu", "spirv", "llvmgpu", "rocdl"]

# Positions in buffers and loop counters: MLIR's `index`, which is 32 bits wide under SPIR-V.
INDEX: DType = np.dtype(np.int64)


@dataclass
class Building:
    backend: Backend
    entry: Any
    variables: list[Any] = field(default_factory=list)
    constants: dict[tuple[Any, ...], Any] = field(default_factory=dict)


_current: ContextVar[Building] = ContextVar("kernel")


def current() -> Building:
    return _current.get()


def on_cpu() -> bool:
    return current().backend == "cpu"


@contextmanager
def building(backend: Backend, entry: Any) -> Iterator[None]:
    token = _current.set(Building(backend, entry))
    try:
        with ir.InsertionPoint.at_block_terminator(entry):
            yield
    finally:
        _current.reset(token)


def at_entry() -> Any:
    """Where to put what the whole kernel may use, wherever it was first asked for."""
    return ir.InsertionPoint.at_block_begin(current().entry)


def ir_type(dtype: DType, lanes: int = 1) -> Any:
    if dtype == INDEX:
        element = ir.IndexType.get()
    elif dtype in (F32, F16, BF16):
        element = {F32: ir.F32Type, F16: ir.F16Type, BF16: ir.BF16Type}[dtype].get()
    else:
        element = ir.IntegerType.get_signless(1 if dtype == BOOL else 8 * dtype.itemsize)
    return element if lanes == 1 else ir.VectorType.get([lanes], element)


def emit(name: str, operands: Sequence[Any] = (), result: Any = None, **attributes: Any) -> Any:
    """Appends one operation and returns its result. An attribute given as a string is parsed."""
    parsed = {key: ir.Attribute.parse(a) if isinstance(a, str) else a for key, a in attributes.items()}
    operation = ir.Operation.create(name, [] if result is None else [result], list(operands), parsed)
    return None if result is None else operation.result


def emit_constant(numbers: Sequence[float], dtype: DType) -> Any:
    """A scalar for one number, otherwise a vector. Integers wrap."""
    key = (dtype, *map(repr, numbers))
    constants = current().constants
    if key not in constants:
        element = ir_type(dtype)
        if dtype.kind == "f":
            items = [ir.FloatAttr.get(element, float(number)) for number in numbers]
        else:
            wrapped = np.array(numbers, np.int64).astype(f"i{dtype.itemsize}")
            items = [ir.IntegerAttr.get(element, int(number)) for number in wrapped]
        whole = ir_type(dtype, len(items))
        with at_entry():
            value = items[0] if len(items) == 1 else ir.DenseElementsAttr.get(items, whole)
            constants[key] = emit("arith.constant", result=whole, value=value)
    return constants[key]
