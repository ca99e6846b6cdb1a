"""Every op's cases under plain `jax.jit`, and what the compiler expects of every op."""

import dataclasses
import functools
import inspect
import math
import re

import jax
import msgspec
import numpy as np
import pytest

from quiree import ops
from quiree.ops.draw import Draw
from quiree.ops.op import COMPOSITE_PREFIX, OPS, Call
from quiree.runtime import trees
from quiree.runtime.compare import Answer, compare
from quiree.runtime.guards import GUARDS
from requirements import slow
from spec_examples import QUICK_COMPILE


class TooLargeError(Exception):
    pass


class SmallDraw(Draw):
    def uniform(self, shape, *args):
        if math.prod(shape) > 50_000:
            raise TooLargeError
        return super().uniform(shape, *args)


@dataclasses.dataclass
class Case:
    op: object
    arrays: list
    options: dict

    @property
    def function(self):
        return functools.partial(self.op.function, **self.options)


def make(op, parameters, draw=Draw):
    parameters = dict(parameters)
    example = op.example(draw(parameters.pop("seed", 0)), **parameters)
    case = Case(op, list(example.arrays.values()), example.options)
    return pytest.param(case, id=f"{op.name}[{','.join(f'{k}={v}' for k, v in parameters.items())}]")


def small_extra_cases():
    for op in OPS.values():
        for parameters in op.more_cases:
            try:
                yield make(op, parameters, SmallDraw)
            except TooLargeError:
                continue


CASES = [make(op, parameters) for op in OPS.values() for parameters in op.cases]


def assert_right(case, **jit_options):
    # Constants, unlike arguments, go through the guards.
    jax.eval_shape(lambda: case.function(*case.arrays))
    outputs = trees.leaves(jax.jit(case.function, **jit_options)(*case.arrays))
    references = trees.leaves(case.op.reference(*case.arrays, **case.options))
    for reference, output in zip(references, outputs, strict=True):
        verdict = compare(Answer.of(reference, output.dtype), np.asarray(output))
        assert verdict.problem is None, verdict


def test_every_public_function_is_a_registered_op():
    assert all(OPS[name].function is getattr(ops, name) for name in ops.__all__)


@pytest.mark.parametrize("case", CASES)
def test_case_matches_its_reference(case):
    assert_right(case)


@pytest.mark.parametrize("case", CASES)
def test_the_callers_jax_settings_change_no_float(case):
    with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        jaxpr = jax.make_jaxpr(case.function)(*case.arrays)
    assert not re.search(r"f64\[\d", str(jaxpr))
    assert all(result.dtype.itemsize <= 4 for result in jaxpr.out_avals)


EXTRA_CASES = list(small_extra_cases())


def test_the_work_of_every_extra_case_can_be_counted():
    for (case,) in (extra.values for extra in EXTRA_CASES):
        assert case.op.work(*case.arrays, **case.options).bytes >= 0


@slow
@pytest.mark.parametrize("case", EXTRA_CASES)
def test_small_extra_case_matches_its_reference(case):
    assert_right(case, compiler_options=QUICK_COMPILE)


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_parameters_can_be_parsed_from_a_command_line(op):
    plain = [int, float, str, bool]
    signature = inspect.signature(op.example)
    _, *parameters = signature.parameters.values()
    for parameter in parameters:
        assert parameter.kind is parameter.KEYWORD_ONLY
        assert parameter.annotation in plain + [kind | None for kind in plain]
    assert "tokens" in signature.parameters or not op.rows
    for case in op.more_cases:
        signature.bind(None, **{name: value for name, value in case.items() if name != "seed"})


def composites(jaxpr, sources):
    """Each outermost composite, with what each of its operands is in the outermost program."""
    for equation in jaxpr.eqns:
        operands = [sources.get(id(variable)) for variable in equation.invars]
        if equation.primitive.name == "composite":
            yield equation, operands
        elif equation.primitive.name == "custom_vmap_call":
            inner = equation.params["call"].jaxpr
            yield from composites(inner, dict(zip(map(id, inner.invars), operands, strict=True)))


@pytest.mark.parametrize("case", CASES)
def test_guards_rows_and_updates_refer_to_arguments(case):
    jaxpr = jax.make_jaxpr(case.function)(*case.arrays).jaxpr
    [(equation, sources)] = composites(jaxpr, {id(variable): at for at, variable in enumerate(jaxpr.invars)})
    assert equation.params["name"] == COMPOSITE_PREFIX + case.op.name
    attributes = {name: tree.unflatten(leaves) for name, leaves, tree in equation.params["attributes"]}
    call = msgspec.json.decode(attributes["call"], type=Call)
    # No constant has been put in front of the operands, and no argument was changed on its way.
    assert len(sources) == len(trees.tensors(call.operands))
    assert sources[: len(jaxpr.invars)] == list(range(len(jaxpr.invars)))

    stand_ins = trees.build(call.operands, lambda tensor: jax.ShapeDtypeStruct(tensor.shape, tensor.dtype))
    for guard in case.op.guards(*stand_ins, **call.options):
        assert GUARDS[guard.check.__name__] is guard.check
        assert all(any(array is operand for operand in stand_ins) for array in guard.arrays)
        assert all(type(limit) in (int, str) for limit in guard.limits.values())

    result = jax.eval_shape(case.function, *case.arrays)
    for at, part in zip(case.op.updates, result if isinstance(result, tuple) else [result], strict=False):
        assert trees.describe(part) == call.operands.items[at]
    if case.op.rows:
        with_rows = [case.arrays[at] for at in case.op.rows] + trees.leaves(result)
        assert len({array.shape[0] for array in with_rows}) == 1
