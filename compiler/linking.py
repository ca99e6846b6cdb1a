"""Joins functions into one module for IREE, with their kernels and the runtime's calling convention."""

from collections.abc import Sequence
from typing import Any

from iree.compiler import ir

from quiree.compiler.stablehlo import Editor, is_dispatch, producer, replace, tied_operands
from quiree.compiler.windows import keep_apart, may_be_window, may_be_written_unaligned, opaque
from quiree.targets.variant import Variant

CONTROL_FLOW = ("stablehlo.while", "stablehlo.case", "stablehlo.if")
_RENAMING = ("stablehlo.reshape", "stablehlo.bitcast_convert")


class Linker:
    def __init__(self, variant: Variant) -> None:
        self._variant = variant
        self._executables: dict[str, str] = {}
        self._functions: list[str] = []

    def add(self, editor: Editor, symbol: str, aliases: dict[int, int], donated: Sequence[int] = ()) -> None:
        """`aliases` maps results to the arguments whose storage they take."""
        for call in filter(is_dispatch, editor.operations("stablehlo.custom_call")):
            self._dispatch(call)
        _copy_before_overwriting(editor)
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
        count = config["constants"].value + len(operands)
        first_updated = count - config["updated"].value
        tied = [at if at < count else -1 for at in range(first_updated, first_updated + len(types))]
        needs_alignment = self._variant.backend != "cpu"
        with ir.InsertionPoint(call):
            operands = [
                opaque(v) if needs_alignment and may_be_window(v, unaligned=True) else v for v in operands
            ]
            # MLIR's text names an updated operand by its value, so that must be one of a kind.
            for at in range(len(operands) - config["updated"].value, len(operands)):
                operands[at] = opaque(operands[at]) if operands[at] in operands[:at] else operands[at]
            operands[:0] = [_zero() for _ in range(config["constants"].value)]
            results = _flow_dispatch(f"[@{symbol}::@{symbol}]", types, operands, tied)
            pairs = zip(call.results, results, strict=True)
            results = [
                opaque(new) if needs_alignment and may_be_written_unaligned(old) else new
                for old, new in pairs
            ]
        replace(call, results)


def _flow_dispatch(entry_points: str, types: list[Any], operands: list[Any], tied: list[int]) -> list[Any]:
    attributes = {
        "entry_points": entry_points,
        "tied_operands": f"[{', '.join(f'{at} : index' for at in tied)}]",
        "operandSegmentSizes": f"array<i32: 0, {len(operands)}, 0, 0>",
    }
    parsed = {name: ir.Attribute.parse(text) for name, text in attributes.items()}
    return list(ir.Operation.create("flow.dispatch", types, operands, parsed).results)


def _zero() -> Any:
    value = ir.Attribute.parse("0 : i32")
    return ir.Operation.create("arith.constant", [value.type], attributes={"value": value}).result


def _copy_before_overwriting(editor: Editor) -> None:
    """IREE would move one part of an array onto another with no copy between, though they may overlap."""
    for update in editor.operations("stablehlo.dynamic_update_slice"):
        if may_be_window(update.operands[1]):
            keep_apart(update, 1)


def _keep_arguments_intact(editor: Editor, donated: Sequence[int]) -> None:
    """IREE updates an argument in place at its last use. With one more use at the end, it copies first."""
    with ir.InsertionPoint(editor.terminator):
        for position, argument in enumerate(editor.body.arguments):
            if position not in donated:
                opaque(_signless(argument))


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
    is_straight = not editor.operations(*CONTROL_FLOW)
    for result in range(len(editor.terminator.operands)):
        marked = f"{{iree.abi.output = {result} : index}}"
        if result in aliases:
            attributes[aliases[result]] = marked
        else:
            storage = editor.body.add_argument(buffer, ir.Location.unknown())
            attributes.append("{}" if is_straight and _write_once(editor, result, storage) else marked)
    editor.body.add_argument(buffer, ir.Location.unknown())
    # IREE would give an allocation one place for all of a loop's rounds, though the next may still read it.
    attributes.append("{iree.abi.transients}" if is_straight else "{}")
    editor.retype()
    editor.main.attributes["arg_attrs"] = ir.Attribute.parse(f"[{', '.join(attributes)}]")


def _write_once(editor: Editor, result: int, storage: Any) -> bool:
    """Puts a kernel's result in the caller's storage at once, where IREE would copy it there.

    It would if the result is read again, or if the kernel also updates an array in place.
    """
    value, is_read = editor.terminator.operands[result], False
    while maker := producer(value):
        is_read |= len(list(value.uses)) > 1
        if maker.name not in _RENAMING:
            break
        value = maker.operands[0]
    if not (maker and maker.name == "flow.dispatch" and _is_only_read_by_kernels(value)):
        return False
    tied = tied_operands(maker)
    if tied[0] >= 0 and tied[value.result_number - 1] >= 0 > tied[value.result_number]:
        # Operands are bound before the other results, so the first of those keeps its place.
        tied[value.result_number] = len(maker.operands)
        with ir.InsertionPoint(maker):
            operands = [*maker.operands, _imported(storage, value.type)]
            types = [each.type for each in maker.results]
            replace(maker, _flow_dispatch(str(maker.attributes["entry_points"]), types, operands, tied))
        return True
    if not is_read or tied[value.result_number] >= 0:
        return False
    with ir.InsertionPoint.after(maker):
        segments = {"operandSegmentSizes": ir.Attribute.parse("array<i32: 1, 0, 1, 0>")}
        alias = ir.Operation.create("hal.tensor.alias", [value.type], [value, storage], segments)
    value.replace_all_uses_except(alias.result, alias)
    return True


def _is_only_read_by_kernels(value: Any) -> bool:
    """Anything else may update it in place, while IREE returns a copy that the caller never sees."""
    for use in value.uses:
        user = use.owner.operation
        if user.name in _RENAMING:
            # IREE copies for a change of type, but for one of sign.
            types = {str(each.type.element_type).removeprefix("u") for each in (value, user.result)}
            if len(types) > 1 or not _is_only_read_by_kernels(user.result):
                return False
        elif user.name == "flow.dispatch":
            if use.operand_number in tied_operands(user):
                return False
        elif user.name != "func.return":
            return False
    return True


def _imported(storage: Any, tensor: Any) -> Any:
    attributes = {
        "target_encoding": ir.TypeAttr.get(tensor),
        "operandSegmentSizes": ir.Attribute.parse("array<i32: 1, 0, 0, 0>"),
    }
    return ir.Operation.create("hal.tensor.import", [tensor], [storage], attributes).result
