"""The known answers, from the JAX definitions and from the references."""

import functools
from operator import attrgetter

import jax
import numpy as np
import pytest

import quiree
from quiree import ops
from quiree.ops.op import OPS
from quiree.runtime import trees
from quiree.runtime.compare import Answer, AnyOf, compare
from quiree.runtime.limits import check_size
from spec_examples import EXAMPLES, QUICK_COMPILE, TOO_LARGE


def over(examples):
    return pytest.mark.parametrize("example", examples, ids=attrgetter("id"))


@functools.cache
def shared_jit(op, **options):
    """Examples that differ only in their values are compiled once."""
    return jax.jit(functools.partial(getattr(ops, op), **options), compiler_options=QUICK_COMPILE)


def test_ids_are_unique():
    assert len({example.id for example in EXAMPLES}) == len(EXAMPLES)


@over([example for example in EXAMPLES if example.has_answer])
def test_definition_gives_the_known_answer(example):
    plain = not (example.then or example.constants)
    function = shared_jit(example.op, **example.options) if plain else jax.jit(example.function)
    example.verify(function(*example.arguments))


@over([example for example in EXAMPLES if example.expected and not (example.raises or example.then)])
def test_reference_gives_the_known_answer(example):
    results = trees.leaves(OPS[example.op].reference(*example.arrays, **example.options))
    for known, result in zip(example.expected, results, strict=True):
        if isinstance(result, AnyOf):
            assert compare(Answer.of(result, known.dtype), known.values[0]).problem is None
        else:
            assert compare(known, np.asarray(result).astype(known.dtype)).problem is None


@over([example for example in EXAMPLES if example.raises])
def test_bad_index_on_the_host_is_refused(example):
    with pytest.raises(quiree.Error) as caught:
        example.function(*example.arguments)
    assert isinstance(caught.value, ValueError)
    for fact in (example.op, *example.raises):
        assert fact in str(caught.value)


@over([example for example in EXAMPLES if not example.raises])
def test_good_indices_pass_the_guards(example):
    # Constants, unlike arguments, go through the guards.
    outputs = trees.leaves(jax.eval_shape(lambda: example.function(*example.arguments)))
    for known, output in zip(example.expected, outputs, strict=False):
        assert output.dtype == known.dtype


@over(TOO_LARGE)
def test_a_cache_past_32_bit_addresses_is_over_the_limit(example):
    jax.eval_shape(example.function, *example.arguments)
    largest = max(trees.tensors(trees.describe(example.arrays)), key=attrgetter("size"))
    with pytest.raises(quiree.Error) as caught:
        check_size("cache", largest)
    assert all(fact in str(caught.value) for fact in example.raises)
