"""Reads and edits a StableHLO program. New code for it is written in JAX, and spliced in as calls."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import msgspec
import numpy as np
from iree.compiler import ir, passmanager

from quiree.ops.op import COMPOSITE_PREFIX, OPS, Call, Op
from quiree.runtime import trees
from quiree.runtime.dtypes import BF16, BOOL, F16, F32, FP8, DType
from quiree.runtime.errors import unknown_name
from quiree.targets.builder.launch import DISPATCH, mlir_context

_NAMED_ELEMENTS = {"bf16": BF16, "f16": F16, "f32": F32, "f8E4M3FN": FP8, "i1": BOOL}


@contextmanager
def usual_promotion() -> Iterator[None]:
    """Ops and kernels rest on JAX's default rules. A user's stricter ones would add errors, and no more."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def lower(function: Callable[..., Any], *arguments: Any) -> tuple[str, Any]:
    """StableHLO text that takes every leaf of the arguments, and the shapes of the result."""
    with usual_promotion():
        # For a platform that it does not know, JAX emits plain StableHLO and none of XLA's own calls.
        lowered = jax.jit(function, keep_unused=True).trace(*arguments).lower(lowering_platforms=("iree",))
    return lowered.as_text(), lowered.out_info


def spec_of(value: Any) -> jax.ShapeDtypeStruct:
    element = str(value.type.element_type)
    integer = re.fullmatch(r"(u?)i(\d+)", element)
    dtype: DType = _NAMED_ELEMENTS.get(element) or np.dtype(
        f"{integer[1]}int{integer[2]}" if integer else element
    )
    return jax.ShapeDtypeStruct(tuple(value.type.shape), dtype)


def type_of(tensor: trees.Tensor) -> Any:
    named = {dtype: name for name, dtype in _NAMED_ELEMENTS.items()}
    element = named.get(tensor.dtype) or f"{'u' * (tensor.dtype.kind == 'u')}i{8 * tensor.dtype.itemsize}"
    return ir.RankedTensorType.get(tensor.shape, ir.Type.parse(element))


def producer(value: Any) -> Any | None:
    """The operation that makes a value. A block's argument has none."""
    return None if isinstance(value.owner, ir.Block) else value.owner.operation


def traced_back(value: Any, through: Sequence[str]) -> Any:
    """Follows a value back through these operations, each of whose results stands for one operand."""
    while (operation := producer(value)) is not None and operation.name in through:
        value = operation.operands[value.result_number]
    return value


def tied_operands(dispatch: Any) -> list[int]:
    """For each result, the argument whose buffer it takes, or -1."""
    return [at.value for at in dispatch.attributes["tied_operands"]]


def terminator_of(block: Any) -> Any:
    return block.operations[len(block.operations) - 1].operation


def operations_in(root: Any, *names: str) -> list[Any]:
    """`root` and the operations inside it with any of these names, or all of them, in order."""
    found: list[Any] = []

    def visit(operation: Any) -> Any:
        if not names or operation.name in names:
            found.append(operation)
        return ir.WalkResult.ADVANCE

    root.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def dimension_numbers(attribute: Any) -> dict[str, list[int]]:
    """The fields of a gather's or scatter's attribute, for which IREE's bindings have no class."""
    fields = re.findall(r"(\w+) = (\[[^\]]*\]|\d+)", str(attribute))
    return {name: list(map(int, re.findall(r"\d+", numbers))) for name, numbers in fields}


def is_dispatch(operation: Any) -> bool:
    return bool(
        operation.name == "stablehlo.custom_call"
        and operation.attributes["call_target_name"].value == DISPATCH
    )


class Use:
    """One call of a quiree op in a program."""

    def __init__(self, operation: Any) -> None:
        self.operation = operation
        name = operation.attributes["name"].value.removeprefix(COMPOSITE_PREFIX)
        if name not in OPS:
            raise unknown_name("op", name, sorted(OPS))
        self.op: Op = OPS[name]
        self.text: str = operation.attributes["composite_attributes"]["call"].value
        self.call = msgspec.json.decode(self.text, type=Call)
        # JAX puts the definition's own constants in front.
        self.values: list[Any] = list(operation.operands)[-len(trees.tensors(self.call.operands)) :]

    @staticmethod
    def of(operation: Any) -> "Use | None":
        is_composite = operation.name == "stablehlo.composite"
        ours = is_composite and operation.attributes["name"].value.startswith(COMPOSITE_PREFIX)
        return Use(operation) if ours else None

    def leaves_of(self, positions: Iterable[int]) -> list[Any]:
        """The values that make up these operands."""
        numbered = trees.unflatten(self.call.operands, range(len(self.values)))
        return [self.values[leaf] for position in positions for leaf in trees.leaves(numbered[position])]


class Editor:
    """A module whose `main` has every call inlined."""

    def __init__(self, text: str) -> None:
        self.module = ir.Module.parse(text)
        self._spliced: dict[Hashable, tuple[str, list[Any]]] = {}
        self._splices = 0
        self.inline()

    @property
    def main(self) -> Any:
        return ir.SymbolTable(self.module.operation)["main"].operation

    @property
    def body(self) -> Any:
        return self.main.regions[0].blocks[0]

    @property
    def terminator(self) -> Any:
        return terminator_of(self.body)

    def inline(self) -> None:
        pipeline = "builtin.module(inline{default-pipeline=},symbol-dce)"
        passmanager.PassManager.parse(pipeline).run(self.module.operation)
        self._spliced.clear()

    def drop_unused(self) -> None:
        """MLIR would keep an op or a kernel, not knowing that it has no other effect."""
        for operation in reversed(self.operations()):
            is_foreign = operation.name == "stablehlo.custom_call" and not is_dispatch(operation)
            is_pure = operation.name.startswith("stablehlo.") and not is_foreign
            if is_pure and operation.results and not any(list(result.uses) for result in operation.results):
                operation.erase()

    def operations(self, *names: str, within: str = "main") -> list[Any]:
        """The operations of a function with any of these names, or all of them, in order."""
        return operations_in(ir.SymbolTable(self.module.operation)[within].operation, *names)

    def call(
        self, key: Hashable, function: Callable[..., Any], operands: Sequence[Any], before: Any
    ) -> list[Any]:
        """Inserts `function(*operands)` and returns its leaves. Calls with equal keys share one tracing."""
        specs = tuple(map(spec_of, operands))
        if (key, specs) not in self._spliced:
            self._spliced[key, specs] = self._adopt(lower(function, *specs)[0])
        symbol, types = self._spliced[key, specs]
        with ir.InsertionPoint(before):
            call = ir.Operation.create(
                "func.call", types, list(operands), {"callee": ir.FlatSymbolRefAttr.get(symbol)}
            )
        return list(call.results)

    def _adopt(self, text: str) -> tuple[str, list[Any]]:
        self._splices += 1
        prefix, other = f"spliced{self._splices}.", ir.Module.parse(text)
        functions = [function.operation for function in other.body.operations]
        types = ir.SymbolTable(other.operation)["main"].attributes["function_type"].value.results
        for function in functions:
            name = function.attributes["sym_name"].value
            for user in functions:
                ir.SymbolTable.replace_all_symbol_uses(name, prefix + name, user)
            ir.SymbolTable.set_symbol_name(function, prefix + name)
            ir.SymbolTable.set_visibility(function, "private")
        for function in functions:
            self.module.body.append(function)
        return prefix + "main", list(types)

    def add_argument(self, tensor: trees.Tensor) -> Any:
        """The function's type is brought up to date by `retype`."""
        return self.body.add_argument(type_of(tensor), ir.Location.unknown())

    def retype(self) -> None:
        inputs = [argument.type for argument in self.body.arguments]
        results = [value.type for value in self.terminator.operands]
        self.main.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, results))
        for name in ("arg_attrs", "res_attrs"):
            if name in self.main.attributes:
                del self.main.attributes[name]


@contextmanager
def editing(text: str) -> Iterator[Editor]:
    with mlir_context(), ir.Location.unknown():
        yield Editor(text)


def replace(operation: Any, values: Sequence[Any]) -> None:
    for old, new in zip(operation.results, values, strict=True):
        old.replace_all_uses_with(new)
    operation.erase()
