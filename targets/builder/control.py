"""Loops and conditions as Python's `for` and `with`, and the variables that they carry."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from iree.compiler import ir

from quiree.runtime.dtypes import F32, DType
from quiree.targets.builder.emit import INDEX, current, emit, ir_type
from quiree.targets.builder.values import Index, Operand, Value, as_index, constant, unify


class Variable(Value):
    """A value that a loop or a condition may change, with `set` or `+=`."""

    def __init__(self, initial: Operand = 0, dtype: DType = F32, lanes: int = 1) -> None:
        value = initial if isinstance(initial, Value) else constant(initial, dtype, lanes)
        super().__init__(value.parts, value.dtype, value.lanes)
        current().variables.append(self)

    def get(self) -> Value:
        """What it holds now, unaffected by later changes."""
        return Value(self.parts, self.dtype, self.lanes)

    def set(self, value: Operand) -> None:
        new, _ = unify(value, self)
        if (new.dtype, new.lanes) != (self.dtype, self.lanes):
            raise TypeError(
                f"{new.lanes} x {new.dtype} does not fit a variable of {self.lanes} x {self.dtype}"
            )
        self.parts = new.parts

    def __iadd__(self, other: Operand) -> Self:  # type: ignore[misc]
        self.set(self + other)
        return self


def _parts() -> list[Any]:
    return [part for variable in current().variables for part in variable.parts]


def _assign(parts: Sequence[Any]) -> None:
    remaining = iter(parts)
    for variable in current().variables:
        variable.parts = tuple(next(remaining) for _ in variable.parts)


@contextmanager
def _region(block: Any) -> Iterator[None]:
    """Yields every outer variable. MLIR later drops those that did not change."""
    variables = current().variables
    outer = len(variables)
    with ir.InsertionPoint(block):
        yield
        del variables[outer:]
        emit("scf.yield", _parts())


def loop(first: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Value]:
    """Like `range`, at run time. The body is built once, so it must not `break` or `continue`."""
    bounds = [
        as_index(bound).parts[0] for bound in ((0, first, step) if stop is None else (first, stop, step))
    ]
    carried = _parts()
    types = [part.type for part in carried]
    operation = ir.Operation.create("scf.for", types, bounds + carried, regions=1)
    block = operation.regions[0].blocks.append(ir_type(INDEX), *types)
    counter, *arguments = block.arguments
    _assign(arguments)
    with _region(block):
        yield Value([counter], INDEX)
    _assign(operation.results)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    """Runs the block only if the scalar `condition` holds."""
    before = _parts()
    operation = ir.Operation.create(
        "scf.if", [part.type for part in before], list(condition.parts), regions=2
    )
    with _region(operation.regions[0].blocks.append()):
        yield
    with _region(operation.regions[1].blocks.append()):
        _assign(before)
    _assign(operation.results)
