"""Rewrites simple neighbours in a user's function as fused ops, since each dispatch costs microseconds."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from iree.compiler import ir

from quiree import ops
from quiree.compiler.stablehlo import Editor, Use, producer
from quiree.ops.fused import MAX_PROJECTIONS
from quiree.runtime import trees


@dataclass(frozen=True)
class _Linear:
    """A call of `linear`, or of `affine_linear` on one matrix."""

    operation: Any
    x: Any
    weight: Any
    tree: trees.Tree
    activations: str | None

    @staticmethod
    def of(operation: Any | None) -> "_Linear | None":
        use = Use.of(operation) if operation is not None else None
        if use is None or use.op.name not in ("linear", "affine_linear"):
            return None
        weight, tree = use.leaves_of([1]), use.call.operands.items[1]
        if weight[0].type.rank != 2:
            return None
        return _Linear(operation, use.values[0], weight, tree, use.call.options.get("activations"))


def fuse(editor: Editor) -> None:
    # A gate takes its norm with it, so norms come last.
    for rewrite in (_fuse_gate, _fuse_residual, _fuse_norm):
        for operation in editor.operations("stablehlo.composite", "stablehlo.multiply", "stablehlo.add"):
            rewrite(editor, operation)
        editor.drop_unused()
    editor.inline()


def _is(value: Any, name: str) -> list[Any]:
    """The operands of the `name` operation or op that makes `value` for one user alone, or else none."""
    operation = producer(value)
    if operation is None or len(list(value.uses)) != 1:
        return []
    use = Use.of(operation)
    return (
        (use.values if use else list(operation.operands))
        if name in (operation.name, use and use.op.name)
        else []
    )


def _is_one(value: Any) -> bool:
    operation = producer(value)
    if operation is not None and operation.name == "stablehlo.broadcast_in_dim":
        return _is_one(operation.operands[0])
    is_constant = operation is not None and operation.name == "stablehlo.constant"
    number = operation.attributes["value"] if is_constant else None  # type: ignore[union-attr]
    return (
        isinstance(number, ir.DenseFPElementsAttr) and number.is_splat and number.get_splat_value().value == 1
    )


def _silu_input(value: Any) -> Any | None:
    """The x of JAX's `x * (1 / (1 + exp(-x)))`."""
    match _is(value, "stablehlo.multiply"):
        case [x, sigmoid]:
            match _is(sigmoid, "stablehlo.divide"):
                case [top, bottom] if _is_one(top):
                    match _is(bottom, "stablehlo.add"):
                        case [one, power] if _is_one(one):
                            negated = [
                                _is(inner, "stablehlo.negate")
                                for inner in _is(power, "stablehlo.exponential")
                            ]
                            return x if negated == [[x]] and len(list(x.uses)) == 2 else None
    return None


def _only_for(value: Any, uses: int = 1) -> _Linear | None:
    return _Linear.of(producer(value)) if value is not None and len(list(value.uses)) == uses else None


def _gate_and_up(operation: Any) -> tuple[_Linear | None, _Linear | None]:
    if operation.name == "stablehlo.multiply":
        for gated, up in (list(operation.operands), list(operation.operands)[::-1]):
            if gate := _only_for(_silu_input(gated), uses=2):
                return gate, _only_for(up)
    elif (use := Use.of(operation)) and use.op.name == "silu_mul":
        halves = _is(use.values[0], "stablehlo.concatenate")
        # Two halves with the result's shape can only have been joined along the last axis.
        if [half.type for half in halves] == [operation.result.type] * 2:
            return _only_for(halves[0]), _only_for(halves[1])
    return None, None


def _fuse_gate(editor: Editor, operation: Any) -> None:
    gate, up = _gate_and_up(operation)
    if not (gate and up and gate.x == up.x and gate.activations == up.activations):
        return
    norm = _norm_of(gate.x) if len(list(gate.x.uses)) == 2 else None
    x, *weight = norm.values if norm else [gate.x]
    options: dict[str, Any] = {"activations": gate.activations} | (norm.call.options if norm else {})

    def gated(x: Any, weights: list[Any], *norm: Any) -> Any:
        return ops.gated_linear(x, *weights, *norm, **options)

    _rewrite(editor, ("gate", str(options)), gated, x, [gate, up], weight, operation, [operation.result])


def _fuse_residual(editor: Editor, operation: Any) -> None:
    use = Use.of(operation)
    terms = (
        list(operation.operands)
        if operation.name == "stablehlo.add"
        else use.values
        if use and use.op.name == "residual_add"
        else []
    )
    for product, residual in (terms, terms[::-1]) if terms else ():
        # A broadcast bias would have to be written out in full to serve as a residual.
        is_broadcast = (
            source := producer(residual)
        ) is not None and source.name == "stablehlo.broadcast_in_dim"
        if (linear := _only_for(product)) and not is_broadcast:
            function = functools.partial(_residual, activations=linear.activations)
            _rewrite(
                editor,
                ("residual", linear.activations),
                function,
                linear.x,
                [linear],
                [residual],
                operation,
                [operation.result],
            )
            return


def _residual(x: Any, weights: list[Any], residual: Any, activations: str | None) -> Any:
    return ops.linear_residual(x, weights[0], residual, activations=activations)


def _norm_of(value: Any) -> Use | None:
    operation = producer(value)
    use = Use.of(operation) if operation is not None else None
    return use if use and use.op.name == "rms_norm" else None


def _fuse_norm(editor: Editor, operation: Any) -> None:
    norm = _norm_of(operation.results[0])
    users = [_Linear.of(use.owner.operation) for use in operation.results[0].uses] if norm else []
    # The fused op takes the norm's place, where only weights that are arguments are sure to exist.
    linears = [
        user
        for user in users
        if user
        and user.x == operation.result
        and all(producer(leaf) is None for leaf in user.weight)
        and user.operation.parent == operation.parent
    ]
    if (
        not norm
        or not 0 < len(linears) == len(users) <= MAX_PROJECTIONS
        or len({item.activations for item in linears}) > 1
    ):
        return
    options: dict[str, Any] = norm.call.options | {"activations": linears[0].activations}

    def projected(x: Any, weights: list[Any], norm: Any) -> Any:
        return ops.norm_qkv(x, norm, weights, **options)

    results = [linear.operation.result for linear in linears]
    _rewrite(
        editor,
        ("norm", str(options)),
        projected,
        norm.values[0],
        linears,
        norm.values[1:],
        operation,
        results,
    )


def _rewrite(
    editor: Editor,
    key: Any,
    function: Callable[..., Any],
    x: Any,
    linears: Sequence[_Linear],
    others: Sequence[Any],
    before: Any,
    replaced: Sequence[Any],
) -> None:
    """Puts the results of `function(x, weights, *others)` in the place of `replaced`."""

    def on_leaves(x: Any, *leaves: Any) -> Any:
        remaining = iter(leaves)
        weights = [trees.unflatten(linear.tree, remaining) for linear in linears]
        return function(x, weights, *remaining)

    operands = [x, *(leaf for linear in linears for leaf in linear.weight), *others]
    results = editor.call(
        (key, *(trees.show(linear.tree) for linear in linears)), on_leaves, operands, before
    )
    for old, new in zip(replaced, results, strict=True):
        old.replace_all_uses_with(new)
