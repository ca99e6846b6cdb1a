"""Entries ready to compile: a traced program, its check case, and any weights that it is bound to."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from quiree.compiler import answers
from quiree.compiler.origins import origin_of
from quiree.compiler.tracing import Program, parameter_names, trace
from quiree.ops.draw import Draw
from quiree.ops.op import OPS, Op, Parameters
from quiree.runtime import trees
from quiree.runtime.checks import check_positive
from quiree.runtime.compare import Answer
from quiree.runtime.dtypes import HostArray, usual_spelling
from quiree.runtime.errors import ArgumentError, about, unknown_name
from quiree.runtime.limits import MAX_BUCKETS, check_count, check_parameters
from quiree.runtime.manifest import Origin
from quiree.runtime.module import Module
from quiree.runtime.samples import Sample


@dataclass(frozen=True)
class Case:
    inputs: Sequence[Sample | HostArray]
    answers: Sequence[Answer]


@dataclass(frozen=True)
class Source:
    """`weights` holds the last parameters: for each, its leaves by the names to store them under."""

    name: str
    program: Program
    # A model's entries have none of their own.
    case: Case | None
    weights: Sequence[Mapping[str, HostArray | Sample]] = field(default_factory=tuple)
    origin: Origin | None = None


def case_of(inputs: Sequence[HostArray], results: Sequence[Answer], draw: Draw) -> Case:
    return Case([draw.sample_of(array) or np.asarray(array) for array in inputs], results)


def from_function(
    function: Callable[..., Any],
    examples: Sequence[Any],
    *,
    name: str | None = None,
    donate: int | Sequence[int] = (),
    buckets: Sequence[int] = (),
    rows: int | Sequence[int] = 0,
    keep_values: bool = False,
) -> Source:
    name = function_name(function) if name is None else name
    if not isinstance(name, str) or not name or hasattr(Module, name):
        raise ArgumentError(
            f"an entry can't be called {name!r}; give `name` as text that is not a method of a module"
        )
    with about(name):
        sizes = np.ravel(np.asarray(buckets, object)).tolist()
        if sizes and donate not in ((), []):
            raise ArgumentError(
                "donate and buckets can't be combined: the rows that pad a bucket would be written too"
            )
        named = dict(zip(parameter_names(function, len(examples)), examples, strict=True))
        program, draw = trace(name, function, named, donate=donate, buckets=sizes, rows=rows), Draw()
        inputs, results = answers.check_case(function, program.signature, examples, draw, keep_values)
        return Source(name, program, case_of(inputs, results, draw))


def function_name(function: Callable[..., Any]) -> str:
    name = getattr(getattr(function, "func", function), "__name__", "")
    return name if name.isidentifier() else "main"


def find_op(name: str) -> Op:
    if name not in OPS:
        raise unknown_name("op", name, sorted(OPS))
    return OPS[name]


def op_parameters(op: Op) -> dict[str, inspect.Parameter]:
    """What can be set on the command line or in a spec file, beside `seed`."""
    return dict(list(inspect.signature(op.example).parameters.items())[1:])


def from_op(op: Op, given: Parameters, name: str | None = None) -> Source:
    """Values may be text. Where the op's rows are independent, `tokens` lists its buckets."""
    with about(name or op.name):
        values = dict(given)
        draw = Draw(convert_parameter("seed", values.pop("seed", 0), int))
        buckets: list[int] = []
        if op.rows and "tokens" in op_parameters(op):
            buckets = parse_buckets(values.pop("tokens", op_parameters(op)["tokens"].default))
            values["tokens"] = answers.check_rows(buckets)
        example = op.example(draw, **_typed(op, values))
        function = functools.partial(op.function, **example.options)
        rows = [position for position in op.rows if position < len(example.arrays)]
        program = trace(
            name or op.name, function, example.arrays, donate=op.updates, buckets=buckets, rows=rows
        )
        with np.errstate(all="ignore"):
            reference = op.reference(*example.arrays.values(), **example.options)
        results = zip(trees.leaves(reference), trees.tensors(program.signature.result), strict=True)
        case = case_of(
            trees.leaves(list(example.arrays.values())), [Answer.of(r, t.dtype) for r, t in results], draw
        )
        return Source(name or op.name, program, case, origin=origin_of(op, example, program.signature))


def parse_list(value: Any) -> list[Any]:
    """A list, one value, or values with commas between them."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return list(value) if isinstance(value, list | tuple) else [value]


def parse_buckets(tokens: Any) -> list[int]:
    listed = parse_list(tokens)
    if not listed or tokens is inspect.Parameter.empty:
        raise ArgumentError("tokens is missing; give one count or several, such as tokens=1,16")
    check_count("buckets", len(set(map(str, listed))), MAX_BUCKETS)
    return [check_positive("tokens", convert_parameter("tokens", count, int)) for count in listed]


def _typed(op: Op, values: Parameters) -> Parameters:
    known = op_parameters(op)
    for key in values:
        if key not in known:
            raise unknown_name("parameter", key, [*known, "seed"])
    missing = [
        key for key, parameter in known.items() if parameter.default is parameter.empty and key not in values
    ]
    if missing:
        raise ArgumentError(f"give a value for {', '.join(missing)}; the parameters are {', '.join(known)}")
    typed = {key: convert_parameter(key, value, known[key].annotation) for key, value in values.items()}
    check_parameters(typed)
    return typed


def convert_parameter(name: str, value: Any, annotation: Any) -> Any:
    if isinstance(value, str):
        value = None if usual_spelling(value) == "none" else usual_spelling(value)
    try:
        converted = msgspec.convert(value, annotation, strict=not isinstance(value, str))
    except msgspec.ValidationError as error:
        raise ArgumentError(
            f"{name} is {value!r}: {error}".replace("Expected", "expected").replace("`", "")
        ) from None
    if isinstance(converted, int) and converted < 0:
        raise ArgumentError(f"{name} is {converted}; expected no negative number")
    return converted


def case_name(op: Op, parameters: Parameters) -> str:
    """Such as `linear[tokens=4,k=128,n=128]`."""
    return f"{op.name}[{','.join(f'{key}={value}' for key, value in parameters.items())}]"


def builtin_cases(full: bool) -> dict[str, tuple[Op, Parameters]]:
    return {
        case_name(op, parameters): (op, parameters)
        for op in OPS.values()
        for parameters in (*op.cases, *(op.more_cases if full else ()))
    }
