"""Replaces each marked op with a variant's kernel, or with its portable form where none takes it."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from iree.compiler import ir

from quiree.compiler.stablehlo import Editor, Use, is_dispatch, producer, replace, spec_of, terminator_of
from quiree.runtime import trees
from quiree.runtime.arrays import PackedWeight
from quiree.runtime.limits import check_size
from quiree.runtime.manifest import Choice, Signature
from quiree.runtime.trees import Record, Tensor
from quiree.targets.builder.launch import TooManyBindingsError
from quiree.targets.variant import DeclinedError, Kernel, Layout, Site, SlowerError, Variant

_ELEMENTWISE = {
    f"stablehlo.{name}"
    for name in (
        "abs", "add", "convert", "divide", "exponential", "logistic", "maximum", "minimum", "multiply",
        "negate", "rsqrt", "select", "subtract", "tanh",
    )
}  # fmt: skip


def specs_of(tree: trees.Tree) -> Any:
    return trees.build(tree, lambda tensor: jax.ShapeDtypeStruct(tensor.shape, tensor.dtype))


def packed_tensor(layout: Layout, weight: Record) -> Tensor:
    return layout.tensor(specs_of(weight))


class Selection:
    """Gives `main` the arguments that the runtime passes, then kernels for its ops."""

    def __init__(self, editor: Editor, variant: Variant, signature: Signature, bucket: int | None) -> None:
        self.choices: list[Choice] = []
        self._editor, self._variant, self._bucket = editor, variant, bucket or 1
        # The packed argument behind each unpacked weight, and the values whose rows are the tokens.
        self._packed: dict[tuple[Any, ...], Any] = {}
        self._token_rows: set[Any] = set()
        self._reasons: dict[tuple[Any, ...], Exception] = {}
        self._take_arguments(signature)
        self._live = editor.add_argument(Tensor((1,), "int32")) if bucket else None
        editor.retype()

    def _take_arguments(self, signature: Signature) -> None:
        editor, layout = self._editor, self._variant.layout
        old, first = list(editor.body.arguments), editor.body.operations[0]
        remaining = iter(old)
        for parameter, _, part in signature.parts():
            leaves = [next(remaining) for _ in trees.tensors(part)]
            if layout and trees.is_affine(part):
                packed = editor.add_argument(packed_tensor(layout, part))
                unpack = functools.partial(layout.unpack, like=specs_of(part))
                new = editor.call(("unpack", trees.show(part)), unpack, [packed], first)
                self._packed[tuple(new)] = packed
            else:
                new = [editor.body.add_argument(leaf.type, ir.Location.unknown()) for leaf in leaves]
                self._token_rows.update(new if parameter.rows else ())
            for leaf, value in zip(leaves, new, strict=True):
                leaf.replace_all_uses_with(value)
        for _ in old:
            editor.body.erase_argument(0)

    def choose(self) -> None:
        """A fused op's portable form holds other ops, so this repeats until none is left."""
        while self._editor.operations("stablehlo.composite"):
            for operation in self._editor.operations():
                if operation.name == "stablehlo.composite":
                    self._replace(operation)
                elif operation.name in _ELEMENTWISE and self._token_rows.intersection(operation.operands):
                    self._token_rows.add(operation.result)
                elif operation.name == "stablehlo.reshape" and operation.operands[0] in self._token_rows:
                    self._token_rows.update(
                        v for v in operation.results if v.type.shape[:1] == [self._bucket]
                    )
            # Inlining replaces the results of calls, so what was known of them goes.
            self._token_rows.intersection_update(self._editor.body.arguments)
            self._packed.clear()
            self._editor.inline()

    def _replace(self, operation: Any) -> None:
        use = Use.of(operation)
        if use:  # The function may have made them, so that no check of its arguments saw them.
            for spec in map(spec_of, (*use.values, *operation.results)):
                check_size(f"an array of {use.op.name}", Tensor.of(spec.shape, spec.dtype))
        in_rows = (
            use is not None and bool(use.op.rows) and self._token_rows.issuperset(use.leaves_of(use.op.rows))
        )
        in_rows |= use is not None and use.op.first_operand_has_rows and use.values[0] in self._token_rows
        results = self._try_kernels(use, in_rows) if use else None
        if results is None:
            with ir.InsertionPoint(operation):
                types, callee = (
                    [value.type for value in operation.results],
                    operation.attributes["decomposition"],
                )
                results = list(
                    ir.Operation.create(
                        "func.call", types, list(operation.operands), {"callee": callee}
                    ).results
                )
        self._token_rows.update(results[len(use.op.updates) :] if use and in_rows else ())
        replace(operation, results)

    def _try_kernels(self, use: Use, in_rows: bool) -> list[Any] | None:
        live = [self._live] if in_rows and self._bucket > 1 else []
        operands, prepacked = self._operands(use)
        reasons: list[Exception] = []
        for kernel in self._variant.kernels(use.op.name):
            key = (kernel, use.text, prepacked, bool(live))
            if key not in self._reasons:
                function = functools.partial(self._run_kernel, kernel, use, prepacked, bool(live))
                try:
                    results = self._editor.call(key, function, live + operands, use.operation)
                except (DeclinedError, TooManyBindingsError) as reason:
                    self._reasons[key] = reason.with_traceback(None)
                else:
                    notes = [str(reason) for reason in reasons if isinstance(reason, SlowerError)]
                    notes += [] if all(prepacked) else ["the weight is repacked on each call"]
                    self.choices.append(Choice(use.op.name, self._dispatched_by(results), "; ".join(notes)))
                    return results
            reasons.append(self._reasons[key])
        note = "; ".join(map(str, reasons)) or "this target has no kernel for it"
        self.choices.append(Choice(use.op.name, (), note))
        return None

    def _operands(self, use: Use) -> tuple[list[Any], tuple[bool, ...]]:
        """The values to pass to a kernel, and for each weight in a layout, whether it comes packed."""
        values, operands, prepacked = iter(use.values), [], []
        for _, part in trees.records_and_tensors(use.call.operands, ""):
            leaves = [next(values) for _ in trees.tensors(part)]
            if self._variant.layout and trees.is_affine(part):
                packed = self._packed.get(tuple(map(_outside_loops, leaves)))
                prepacked.append(packed is not None)
                leaves = leaves if packed is None else [packed]
            operands += leaves
        return operands, tuple(prepacked)

    def _run_kernel(
        self, kernel: Kernel, use: Use, prepacked: Sequence[bool], has_live: bool, *arrays: Any
    ) -> Any:
        layout, remaining, comes_packed = self._variant.layout, iter(arrays), iter(prepacked)
        site = Site(self._variant, next(remaining), self._bucket) if has_live else Site(self._variant)

        def operand(tree: trees.Tree) -> Any:
            if isinstance(tree, trees.Items):
                return tuple(map(operand, tree.items))
            if layout and trees.is_affine(tree):
                data = (
                    next(remaining) if next(comes_packed) else layout.pack(trees.unflatten(tree, remaining))
                )
                return PackedWeight.of(tree, layout.name, data)
            return trees.unflatten(tree, remaining)

        return trees.leaves(kernel(site, *operand(use.call.operands), **use.call.options))

    def _dispatched_by(self, results: list[Any]) -> tuple[str, ...]:
        callee = producer(results[0]).attributes["callee"].value  # type: ignore[union-attr]
        calls = self._editor.operations("stablehlo.custom_call", within=callee)
        return tuple(
            call.attributes["mhlo.backend_config"]["name"].value for call in calls if is_dispatch(call)
        )


def _outside_loops(value: Any) -> Any:
    """JAX passes what a loop only reads as one more carried value."""
    if producer(value) is None and (loop := value.owner.owner.operation).name == "stablehlo.while":
        body, position = loop.regions[1].blocks[0], value.arg_number
        if terminator_of(body).operands[position] == body.arguments[position]:
            return _outside_loops(loop.operands[position])
    return value
