"""Lets IREE write an array in place only where nothing else can see the write.

IREE writes in place at an array's last use, and then reorders work by what each step is computed from, so
an earlier read may come after the write. It also overlooks that two values can be one buffer. This runs
once IREE has merged equal values, which makes more of both.
"""

from collections.abc import Iterator
from typing import Any

from iree.compiler import ir

from quiree.compiler.stablehlo import operations_in, producer, terminator_of, tied_operands, traced_back
from quiree.compiler.windows import opaque, reachable
from quiree.targets.builder.launch import mlir_context

# The usual text does not say which of two equal operands is the one that is updated.
EXACT_TEXT = "--mlir-print-op-generic"

_TARGETS = {"flow.tensor.update": [0], "flow.tensor.store": [1]}
# Their results may be their operands' own buffers.
_RENAMING = ("flow.tensor.reshape", "flow.tensor.bitcast", "util.optimization_barrier")
_SHARING = (*_RENAMING, "flow.tensor.clone", "flow.tensor.slice")
# IREE makes or copies these anew for each step that writes one.
_REMADE = ("flow.tensor.splat", "flow.tensor.empty", "arith.constant", "util.global.load")
_OWNING = ("flow.dispatch", "hal.tensor.import", *_TARGETS, *_REMADE)
# Any other step, such as a loop or a `select`, may pass an operand's buffer on to later ones.
_READING = ("flow.dispatch", "flow.tensor.load", *_TARGETS, *_SHARING)


def made_safe(text: str) -> str:
    """Takes and gives a module in IREE's `flow` phase."""
    with mlir_context(), ir.Location.unknown():
        module = ir.Module.parse(text)
        for function in operations_in(module.operation, "util.func", "util.initializer"):
            for update in operations_in(function, "flow.tensor.update"):
                _guard_piece(update)
            for writer in operations_in(function, "flow.dispatch", *_TARGETS):
                _guard_writes(writer)
            for loop in operations_in(function, "scf.while", "scf.for"):
                for handover in (loop, *(terminator_of(region.blocks[0]) for region in loop.regions)):
                    _finish_carried(handover)
        return str(module.operation.get_asm(assume_verified=True))


def _written(operation: Any) -> list[int]:
    """The positions of the operands that it updates."""
    if operation.name in _TARGETS:
        return _TARGETS[operation.name]
    if "tied_operands" not in operation.attributes:
        return []
    workload = operation.attributes["operandSegmentSizes"][0]
    return [workload + at for at in tied_operands(operation) if at >= 0]


def _guard_writes(writer: Any) -> None:
    for at in _written(writer):
        value = writer.operands[at]
        is_remade = _maker(value) in _REMADE and _block_of(value) == writer.block
        if _is_given_twice(writer, at):
            writer.operands[at] = _copy(value, writer)
        elif not (is_remade or _is_returned(value) or _is_private(value, writer)):
            _outlive(value)


def _guard_piece(update: Any) -> None:
    """IREE has the step that makes the piece write it into the array, even as it reads the array."""
    array, piece = (traced_back(update.operands[at], _SHARING) for at in (0, -1))
    if _maker(piece) == "flow.dispatch" and array in [traced_back(v, _SHARING) for v in piece.owner.operands]:
        _outlive(piece)


def _finish_carried(handover: Any) -> None:
    """Where a barrier or a `select` takes a carried array, IREE does not wait for the step that makes it."""
    with ir.InsertionPoint(handover):
        for at, value in enumerate(list(handover.operands)):
            if isinstance(value.type, ir.RankedTensorType):
                handover.operands[at] = opaque(value)


def _is_given_twice(operation: Any, at: int) -> bool:
    origins = [traced_back(operand, _RENAMING) for operand in operation.operands]
    return origins.count(origins[at]) > 1


def _is_returned(value: Any) -> bool:
    """Then it outlives its updates already."""
    return any(use.owner.operation.name == "hal.tensor.alias" for use in value.uses)


def _is_private(value: Any, writer: Any) -> bool:
    """Whether the writer is computed from every other step that reads the value's buffer."""
    origin = traced_back(value, _SHARING)
    if _block_of(origin) != writer.block or _maker(origin) not in _OWNING:
        return False

    def shared(value: Any) -> Iterator[Any]:
        return (r for use in value.uses if use.owner.operation.name in _SHARING for r in use.owner.results)

    readers = {use.owner.operation for same in reachable(origin, shared) for use in same.uses} - {writer}
    if any(reader.name not in _READING for reader in readers):
        return False
    return not readers or readers <= reachable(writer, lambda o: filter(None, map(producer, o.operands)))


def _maker(value: Any) -> str | None:
    operation = producer(value)
    return None if operation is None else operation.name


def _block_of(value: Any) -> Any:
    operation = producer(value)
    return value.owner if operation is None else operation.block


def _outlive(value: Any) -> None:
    """With one more use at the end, IREE copies the value before any step writes it."""
    with ir.InsertionPoint(terminator_of(_block_of(value))):
        opaque(value)


def _copy(value: Any, before: Any) -> Any:
    """One that IREE merges with no other, and keeps if anything writes it."""
    with ir.InsertionPoint(before):
        source = opaque(value)
        copy = ir.Operation.create("flow.tensor.clone", [value.type], [source]).result
    _outlive(source)
    return copy
