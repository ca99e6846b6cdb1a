"""Traces a JAX function into a program that names no target."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax

from quiree.compiler import stablehlo
from quiree.compiler.one_device import refuse_sharding
from quiree.compiler.stablehlo import Editor, Use, producer, traced_back
from quiree.runtime import trees
from quiree.runtime.arguments import scalar_array
from quiree.runtime.arrays import PackedWeight
from quiree.runtime.checks import check_positive
from quiree.runtime.errors import ArgumentError, explaining
from quiree.runtime.guards import indices_below
from quiree.runtime.limits import MAX_BUCKETS, check_count, check_size
from quiree.runtime.manifest import Guard, Parameter, Signature
from quiree.runtime.trees import Tensor
from quiree.targets.tuning import Table


@dataclass(frozen=True)
class Program:
    """`texts` holds the StableHLO of each bucket, with every op still marked."""

    signature: Signature
    texts: tuple[str, ...]
    # What errors call it.
    label: str = field(compare=False)
    # In place of the variant's table, so that one module can hold several of the tuner's candidates.
    tuning: Table | None = None


def parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    """The names of the first `count` arguments."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        return [f"arg{position}" for position in range(count)]
    except TypeError:
        raise ArgumentError(f"expected a JAX function, but got a {type(function).__name__}") from None
    try:
        bound = signature.bind(*range(count))
    except TypeError as error:
        raise ArgumentError(f"{count} arguments do not fit the function: {error}") from None
    return [
        name if isinstance(given, int) else f"{name}{position}"
        for name, given in bound.arguments.items()
        for position in range(1 if isinstance(given, int) else len(given))
    ]


def _positions(option: str, given: int | Sequence[int], count: int) -> set[int]:
    positions = set(given) if isinstance(given, Sequence) else {given}
    for position in positions:
        if not isinstance(position, int) or not -count <= position < count:
            raise ArgumentError(
                f"{option} names argument {position!r}; expected positions from 0 to {count - 1}"
            )
    return {position % count for position in positions}


def trace(
    label: str,
    function: Callable[..., Any],
    arguments: dict[str, Any],
    *,
    donate: int | Sequence[int] = (),
    buckets: Sequence[int] = (),
    rows: int | Sequence[int] = 0,
) -> Program:
    """With `buckets`, the first axis of the arguments at `rows`, and of every result, counts tokens."""
    sizes = tuple(sorted({check_positive("a bucket", bucket) for bucket in buckets}))
    check_count("buckets", len(sizes), MAX_BUCKETS)
    donated = _positions("donate", donate, len(arguments))
    in_rows = _positions("rows", rows, len(arguments)) if sizes else set()
    if donated & in_rows:
        raise ArgumentError("an argument whose rows are in buckets can't be donated")

    texts, results = [], []
    for bucket in sizes or (None,):
        specs = [
            _specs(value, name, bucket if at in in_rows else None)
            for at, (name, value) in enumerate(arguments.items())
        ]
        text, result = _lower(function, specs)
        texts.append(text)
        results.append(trees.describe(result, "the result"))

    parameters = tuple(
        Parameter(name, trees.describe(spec), at in donated, at in in_rows)
        for at, (name, spec) in enumerate(zip(arguments, specs, strict=True))
    )
    with stablehlo.editing(texts[-1]) as editor:
        guards, aliases = _find_guards(editor), _find_aliases(editor, parameters)
        if jax.config.values["jax_enable_x64"] and _has_float64_arrays(editor):
            warnings.warn(f"{label} computes in float64, which is compiled as float32", stacklevel=1)
    _check_results(results, sizes, aliases)
    return Program(Signature(parameters, results[-1], sizes, guards, aliases), tuple(texts), label)


def _specs(value: Any, name: str, bucket: int | None) -> Any:
    """Shapes alone: an array would bring its sharding, which IREE can't compile."""
    if isinstance(value, PackedWeight):
        value = trees.stand_in(value.record)
    parts = trees.children(value, name)
    if parts is not None:
        return trees.with_parts(value, [_specs(part, part_name, bucket) for part_name, part in parts])
    tensor = trees.describe(scalar_array(value, name), name)
    assert isinstance(tensor, Tensor)
    if bucket is not None:
        if not tensor.shape:
            raise ArgumentError(f"{name} is a scalar, so it has no rows to put in buckets")
        tensor = tensor.with_rows(bucket)
    check_size(name, tensor)
    return jax.ShapeDtypeStruct(tensor.shape, tensor.dtype, weak_type=type(value) in (int, float))


def _lower(function: Callable[..., Any], specs: list[Any]) -> tuple[str, Any]:
    def main(*arguments: Any) -> Any:
        return function(*arguments)

    with explaining("JAX can't trace the function"):
        text, result = stablehlo.lower(main, *specs)
    return refuse_sharding(text), result


def _has_float64_arrays(editor: Editor) -> bool:
    """Scalars don't count: with x64 on, every Python float is one."""
    return any(str(v.type).endswith("xf64>") for operation in editor.operations() for v in operation.results)


def _check_results(results: Sequence[trees.Tree], buckets: Sequence[int], aliases: dict[int, int]) -> None:
    largest = trees.tensors(results[-1])
    if not largest:
        raise ArgumentError("the function returns no array")
    for tensor in largest:
        check_size("a result", tensor)
    for bucket, result in zip(buckets, results, strict=False):
        if trees.tensors(result) != [
            t if at in aliases else t.with_rows(bucket) for at, t in enumerate(largest)
        ]:
            raise ArgumentError(
                f"the result is {trees.show(result)} in the bucket of {bucket}; each array's first axis, "
                "and no other, must count the tokens, unless it is a donated argument updated in place"
            )


def _find_guards(editor: Editor) -> tuple[Guard, ...]:
    """Those of ops that always run, on indices that come straight from the caller."""
    leaf_of = {argument: leaf for leaf, argument in enumerate(editor.body.arguments)}
    found: list[Guard] = []
    for use in filter(None, (Use.of(operation.operation) for operation in editor.body.operations)):
        stand_ins = list(map(stablehlo.spec_of, use.values))
        values = dict(zip(map(id, stand_ins), use.values, strict=True))
        for guard in use.op.guards(*trees.unflatten(use.call.operands, stand_ins), **use.call.options):
            sources = [values[id(array)] for array in guard.arrays]
            if guard.check is indices_below:  # It alone takes any shape.
                sources = list(map(_before_reshapes, sources))
            read = tuple(leaf_of[source] for source in sources if source in leaf_of)
            record = Guard(guard.check.__name__, read, guard.limits)
            if len(read) == len(guard.arrays) and record not in found:
                found.append(record)
    return tuple(found)


def _before_reshapes(value: Any) -> Any:
    return traced_back(value, ["stablehlo.reshape"])


def _find_aliases(editor: Editor, parameters: Sequence[Parameter]) -> dict[int, int]:
    """Pairs a result with the donated argument that it updates. JAX would pair them by order."""
    # A variant may hold a weight repacked, and then its arrays have no memory of their own to update.
    is_donated = [
        parameter.donated and not trees.is_affine(part)
        for parameter in parameters
        for _, part in trees.records_and_tensors(parameter.tree, parameter.name)
        for _ in trees.tensors(part)
    ]
    donors = {argument: leaf for leaf, argument in enumerate(editor.body.arguments) if is_donated[leaf]}
    aliases = {}
    for index, result in enumerate(editor.terminator.operands):
        origin = _origin(result)
        if origin is not None and origin in donors and origin.type == result.type:
            aliases[index] = donors.pop(origin)
    return aliases


def _origin(value: Any) -> Any | None:
    """The argument that `value` is an update of, if no old state has a reader to race with the write."""
    overwritten = False
    while (operation := producer(value)) is not None:
        if operation.name in ("stablehlo.reshape", "stablehlo.scatter", "stablehlo.dynamic_update_slice"):
            value = operation.operands[value.result_number]
        elif (use := Use.of(operation)) and value.result_number < len(use.leaves_of(use.op.updates)):
            value = use.leaves_of(use.op.updates)[value.result_number]
        else:
            return None
        overwritten |= operation.name != "stablehlo.reshape"
        if overwritten and not _is_read_only_before(value, operation):
            return None
    return value


def _is_read_only_before(value: Any, update: Any) -> bool:
    """Whether all that is computed from `value` goes into `update`, as in `x.at[i].set(x[i] + 1)`."""
    seen, pending = {update}, [value]
    while pending:
        for user in {use.owner.operation for use in pending.pop().uses} - seen:
            if not len(user.results):
                return False
            seen.add(user)
            pending += user.results
    return True
