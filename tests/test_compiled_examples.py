"""The examples with known answers, through compiled artifacts on each target.

The CPU and Vulkan each take half of the programs, unless QUIREE_TEST_FULL is set.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import harness
import quiree
from quiree import ops
from quiree.ops.op import OPS
from quiree.runtime import trees
from quiree.runtime.dtypes import F16
from requirements import FULL
from spec_examples import EXAMPLES, TOO_LARGE

BY_ID = {example.id: example for example in EXAMPLES}


@pytest.fixture(scope="module")
def entries(target):
    """Examples that differ only in their values share a program."""
    programs, names = [], {}
    for example in EXAMPLES:
        program = harness.traced(
            example.id, example.function, *example.arguments, donate=OPS[example.op].updates
        )
        if program not in programs:
            programs.append(program)
        names[example.id] = programs[programs.index(program)].label
    if not FULL and target != "cuda":
        programs = programs[target == "vulkan" :: 2]
    # IREE's time grows faster than a module's size.
    modules = [harness.load(programs[at : at + 16], target) for at in range(0, len(programs), 16)]
    homes = {label: module for module in modules for label in module}
    return {name: (homes[label], homes[label][label]) for name, label in names.items() if label in homes}


@pytest.mark.parametrize("name", BY_ID)
def test_example(entries, name):
    if name not in entries:
        pytest.skip("another target runs it")
    (module, entry), example = entries[name], BY_ID[name]
    if not example.raises:
        example.verify(entry(*example.arguments))
        return
    resident = module.put(example.arguments)
    for arguments in (example.arguments, resident):
        with pytest.raises(quiree.ArgumentError) as refusal:
            entry(*arguments)
        assert [phrase for phrase in example.raises if phrase not in str(refusal.value)] == []
    for position in OPS[example.op].updates:
        for kept, given in zip(
            trees.leaves(resident[position]), trees.leaves(example.arguments[position]), strict=True
        ):
            assert np.asarray(kept).tobytes() == given.tobytes()
    if example.has_answer:
        example.verify(entry(*harness.computed_on_device(module, example.arguments)))


@pytest.mark.parametrize("example", TOO_LARGE, ids=lambda example: example.id)
def test_a_cache_past_32_bit_addresses_is_refused(example):
    with pytest.raises(quiree.ArgumentError, match=r"under 2\*\*31 elements"):
        quiree.compile(example.function, *example.arguments)


@pytest.mark.parametrize("example", TOO_LARGE, ids=lambda example: example.id)
def test_so_is_one_that_the_function_makes(example):
    def function():
        arrays = (jnp.zeros(array.shape, array.dtype) for array in example.arguments)
        return example.function(*arrays)[0]

    with pytest.raises(quiree.ArgumentError, match=rf"an array of {example.op} is .*under 2\*\*31 elements"):
        harness.load([harness.traced("function", function)], "cpu")


def test_so_is_a_result_that_the_function_keeps_to_itself():
    x, head = (jax.ShapeDtypeStruct((rows, 64), F16) for rows in (32768, 128256))
    program = harness.traced("greedy", lambda x, head: ops.argmax_rows(ops.linear(x, head)), x, head)
    with pytest.raises(quiree.ArgumentError, match=r"an array of linear is f16\[32768,128256\]"):
        harness.load([program], "cpu")
