"""Joins functions into one module for IREE, with their kernels and the runtime's calling convention."""

from collections.abc import Sequence
from typing import Any

from iree.compiler import ir

from quiree.compiler.stablehlo import Editor, is_dispatch, producer, replace
from quiree.targets.variant import Variant

_CONTROL_FLOW = ("stablehlo.while", "stablehlo.case", "stablehlo.if")

# IREE makes these a window on another buffer, at an offset that need not be aligned.
_READS_A_WINDOW = {f"stablehlo.{name}" for name in ("slice", "dynamic_slice", "gather")}
_WRITES_A_WINDOW = {f"stablehlo.{name}" for name in ("concatenate", "dynamic_update_slice", "pad")}
# It may fold these away, as it does arithmetic with a constant.
_MAY_VANISH = {
    f"stablehlo.{name}"
    for name in (
        "reshape",
        "bitcast_convert",
        "convert",
        "transpose",
        "broadcast_in_dim",
        "select",
        "reverse",
    )
}


class Linker:
    def __init__(self, variant: Variant) -> None:
        self._variant = variant
        self._executables: dict[str, str] = {}
        self._functions: list[str] = []

    def add(self, editor: Editor, symbol: str, aliases: dict[int, int], donated: Sequence[int] = ()) -> None:
        """`aliases` maps results to the arguments whose storage they take."""
        for call in filter(is_dispatch, editor.operations("stablehlo.custom_call")):
            self._dispatch(call)
        _keep_arguments_intact(editor, donated)
        _pass_storage(editor, aliases)
        main = editor.main
        ir.SymbolTable.set_symbol_name(main, symbol)
        self._functions.append(main.get_asm(use_local_scope=True, assume_verified=True))

    def text(self) -> str:
        return "\n".join([*self._executables.values(), *self._functions])

    def _dispatch(self, call: Any) -> None:
        config = call.attributes["mhlo.backend_config"]
        symbol, operands, types = config["symbol"].value, list(call.operands), [r.type for r in call.results]
        self._executables.setdefault(symbol, config["source"].value)
        first_updated = len(operands) - config["updated"].value
        tied = [at if at < len(operands) else -1 for at in range(first_updated, first_updated + len(types))]
        needs_alignment = self._variant.backend != "cpu"
        with ir.InsertionPoint(call):
            operands = [_opaque(v) if needs_alignment and _may_read_window(v) else v for v in operands]
            attributes = {
                "entry_points": f"[@{symbol}::@{symbol}]",
                "tied_operands": f"[{', '.join(f'{at} : index' for at in tied)}]",
                "operandSegmentSizes": f"array<i32: 0, {len(operands)}, 0, 0>",
            }
            parsed = {name: ir.Attribute.parse(text) for name, text in attributes.items()}
            results = ir.Operation.create("flow.dispatch", types, operands, parsed).results
            pairs = zip(call.results, results, strict=True)
            results = [
                _opaque(new) if needs_alignment and _may_write_window(old) else new for old, new in pairs
            ]
        replace(call, results)


def _opaque(value: Any) -> Any:
    return ir.Operation.create("util.optimization_barrier", [value.type], [value]).result


def _is_constant(value: Any) -> bool:
    operation = producer(value)
    if operation is not None and operation.name in _MAY_VANISH:
        return all(map(_is_constant, operation.operands))
    return operation is not None and operation.name == "stablehlo.constant"


def _may_vanish(operation: Any) -> bool:
    is_arithmetic = (
        operation.name.startswith("stablehlo.")
        and len(operation.operands) == 2
        and not is_dispatch(operation)
    )
    return operation.name in _MAY_VANISH or (is_arithmetic and any(map(_is_constant, operation.operands)))


def _may_read_window(value: Any) -> bool:
    operation = producer(value)
    return operation is not None and (
        operation.name in _READS_A_WINDOW
        or (_may_vanish(operation) and any(map(_may_read_window, operation.operands)))
    )


def _may_write_window(value: Any) -> bool:
    return any(
        user.name in _WRITES_A_WINDOW or (_may_vanish(user) and any(map(_may_write_window, user.results)))
        for user in (use.owner.operation for use in value.uses)
    )


def _keep_arguments_intact(editor: Editor, donated: Sequence[int]) -> None:
    """IREE updates an argument in place at its last use. With one more use at the end, it copies first."""
    with ir.InsertionPoint(editor.terminator):
        for position, argument in enumerate(editor.body.arguments):
            if position not in donated:
                _opaque(_signless(argument))


def _signless(value: Any) -> Any:
    """IREE's own operations take no unsigned integers."""
    element = value.type.element_type
    if not (isinstance(element, ir.IntegerType) and element.is_unsigned):
        return value
    same_bits = ir.RankedTensorType.get(value.type.shape, ir.IntegerType.get_signless(element.width))
    return ir.Operation.create("stablehlo.bitcast_convert", [same_bits], [value]).result


def _pass_storage(editor: Editor, aliases: dict[int, int]) -> None:
    """The caller owns the outputs and the scratch memory, so that a call allocates nothing."""
    buffer, attributes = ir.Type.parse("!hal.buffer"), ["{}"] * len(editor.body.arguments)
    for result in range(len(editor.terminator.operands)):
        marked = f"{{iree.abi.output = {result} : index}}"
        if result in aliases:
            attributes[aliases[result]] = marked
        else:
            editor.body.add_argument(buffer, ir.Location.unknown())
            attributes.append(marked)
    editor.body.add_argument(buffer, ir.Location.unknown())
    # IREE gives each allocation one place in the scratch, which is wrong for a value that a loop carries.
    attributes.append("{}" if editor.operations(*_CONTROL_FLOW) else "{iree.abi.transients}")
    editor.retype()
    editor.main.attributes["arg_attrs"] = ir.Attribute.parse(f"[{', '.join(attributes)}]")
