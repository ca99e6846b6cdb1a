"""The attention kernels. A few compiled shapes reach every path, and lengths and tables are drawn."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import harness
from answers import assert_close
from quiree.compiler import entries
from quiree.ops.attention_contiguous import FLASH_ATTENTION as FLASH
from quiree.ops.attention_paged import RAGGED_PAGED_ATTENTION as PAGED
from quiree.ops.draw import Draw
from quiree.runtime.dtypes import I32
from quiree.targets import builder as b
from quiree.targets.catalog import resolve
from spec_examples import FAR, HIGHEST, LOWEST, QUICK_COMPILE

ROOM = {"tokens": 90, "sequences": 4, "context": 600, "pages": 230, "nan_padding": True}
SHAPES = {
    "bf16": ROOM | {"heads": 6, "kv_heads": 2, "head_dim": 64, "sm_scale": 2.0},
    # Squads of heads that overlap, a short last vector and group, and pages that fit no block.
    "int4": ROOM
    | {"heads": 11, "kv_heads": 1, "head_dim": 40, "kv_format": "int4", "group_size": 32, "dtype": "f32"}
    | {"page_size": 11, "sliding_window": 150, "soft_cap": 2.0},
}
MIXED = "1/590+70/200+3/77"

# One token compiles the decoding path alone.
DECODE = {"tokens": 1, "context": 300, "lengths": "1/277", "nan_padding": True}
SOURCES = {
    "many heads": (PAGED, DECODE | {"heads": 30, "head_dim": 256, "kv_format": "int8", "dtype": "f16"}),
    "static scales": (
        PAGED,
        DECODE | {"heads": 2, "head_dim": 32, "kv_dtype": "int8", "k_scale": 0.01, "v_scale": 0.03},
    ),
    "fp8": (
        PAGED,
        ROOM | {"heads": 2, "head_dim": 80, "kv_format": "fp8", "lengths": MIXED, "sm_scale": 1.0},
    ),
    "flash splits": (
        FLASH,
        {"tokens": 2, "heads": 4, "kv_heads": 2, "head_dim": 96, "kv_len": 290, "capacity": 300, "batch": 2}
        | {"causal": False, "dtype": "f16", "nan_padding": True},
    ),
    "flash tiles": (
        FLASH,
        {"tokens": 75, "heads": 2, "kv_heads": 1, "head_dim": 36, "kv_len": 100, "capacity": 140, "batch": 2}
        | {"pos_offset": 40, "sliding_window": 33, "dtype": "f32", "nan_padding": True},
    ),
}

LENGTHS = st.lists(
    st.tuples(st.sampled_from([0, 1, 1, 2, 4, 5, 8, 17, 22]), st.integers(0, 570)), min_size=1, max_size=4
).map(lambda pairs: "+".join(f"{queries}/{queries + earlier}" for queries, earlier in pairs))


def drawn(shape, lengths, seed=0):
    """The arrays and the options."""
    made = PAGED.example(Draw(seed), **shape, lengths=lengths)
    return list(made.arrays.values()), made.options


def program(name, shape):
    arrays, options = drawn(shape, "1/1")
    return harness.traced(name, functools.partial(PAGED.function, **options), *arrays)


@functools.cache
def compiled(target):
    return harness.load([program(*item) for item in SHAPES.items()], target)


@pytest.fixture(scope="module", autouse=True)
def _lets_the_device_close():
    yield
    compiled.cache_clear()


def alone(arrays, index, tokens=None):
    """The arrays with only that sequence in use, and its rows of the original."""
    q, pages, kv_lens, table, bounds, _ = arrays
    rows = slice(*bounds[index : index + 2])
    moved = [np.roll(array, -index, axis=0) for array in (kv_lens, table)]
    own = np.full_like(bounds, rows.stop - rows.start)
    own[0] = 0
    return [np.roll(q, -rows.start, axis=0)[:tokens], pages, *moved, own, np.ones(1, I32)], rows


def assert_same_bits(result, expected):
    assert np.asarray(result)[: len(expected)].tobytes() == expected.tobytes()


def test_formats_and_layouts_match_the_reference(target):
    harness.assert_parity([entries.from_op(op, case, name) for name, (op, case) in SOURCES.items()], target)


@pytest.mark.parametrize("name", SHAPES)
@settings(max_examples=8)
@given(lengths=LENGTHS, seed=st.integers(0, 1000))
@example(lengths=MIXED, seed=0)
@example(lengths="90/90", seed=0)
def test_any_lengths_and_tables_match_the_reference(target, name, lengths, seed):
    arrays, options = drawn(SHAPES[name], lengths, seed)
    assert_close(compiled(target)[name](*arrays), PAGED.reference(*arrays, **options))


@pytest.mark.parametrize("name", SHAPES)
def test_a_sequence_does_not_depend_on_its_batch(target, name):
    attend, (arrays, _) = compiled(target)[name], drawn(SHAPES[name], MIXED)
    together = np.asarray(attend(*arrays))
    for index in range(3):
        single, rows = alone(arrays, index)
        assert_same_bits(attend(*single), together[rows])


@pytest.mark.parametrize("name", SHAPES)
def test_a_nan_reaches_only_the_sequences_that_see_it(target, name):
    arrays, options = drawn(SHAPES[name], "1/590+20/590+1/590")
    pages = arrays[1] = jax.tree.map(np.copy, arrays[1])
    spoiled, table = getattr(pages, "scales", pages), arrays[3]
    for sequence, key in ((0, 410), (1, 410), (2, 500)):
        spoiled[table[sequence, key // pages.shape[1]], key % pages.shape[1]] = np.nan
    with np.errstate(invalid="ignore"):
        expected = PAGED.reference(*arrays, **options)
    assert np.isnan(expected[21]).all()
    assert np.isnan(expected[:21]).all() == (options["sliding_window"] is None)
    assert_close(compiled(target)[name](*arrays), expected)


@pytest.mark.parametrize(
    ("kv_lens", "bounds", "count"),
    [
        ([HIGHEST, 3, LOWEST, 601], [LOWEST, 1, 20, 22, HIGHEST], FAR),
        ([0, 300, 2, 70], [40, 50, 0, 4, 12], 4),
        ([9, 9, 9, 9], [0, 1, 2, 3, 4], -1),
    ],
)
def test_indices_from_the_device_are_bounded_as_the_definition_says(target, kv_lens, bounds, count):
    (q, pages, _, table, *_), options = drawn(SHAPES["bf16"] | {"nan_padding": False}, "1/100+1/100")
    indices = [np.array(values, I32) for values in (kv_lens, table, bounds, [count])]
    module = compiled(target)
    stale = module.put(np.full_like(q, 7))
    result = module["bf16"](q, pages, *harness.computed_on_device(module, indices), out=stale)
    assert_close(result, np.asarray(definition(**options)(q, pages, *indices), np.float64))


@functools.cache
def definition(**options):
    return jax.jit(functools.partial(PAGED.function, **options), compiler_options=QUICK_COMPILE)


def test_the_cpu_gives_the_same_bits_for_any_padding_and_any_number_of_cores(monkeypatch):
    arrays, _ = drawn(SHAPES["bf16"], MIXED)
    together = np.asarray(compiled("cpu")["bf16"](*arrays))
    monkeypatch.setattr(b, "Cores", functools.partial(b.Cores, per_core=23))
    # Under its own name, the variant shares no compiled code with the plain one.
    variant = dataclasses.replace(resolve("cpu")[0], name="cpu:many-cores")
    module = harness.load([program(f"rows{n}", SHAPES["bf16"] | {"tokens": n}) for n in (1, 71)], variant)
    for index, tokens in ((0, 1), (1, 71), (2, 71)):
        single, rows = alone(arrays, index, tokens)
        assert_same_bits(module[f"rows{tokens}"](*single), together[rows])


@pytest.mark.parametrize(("lanes", "registers"), [(16, 32), (4, 16)])
def test_other_cpus_tilings_match_the_reference(lanes, registers):
    variant = dataclasses.replace(resolve("cpu")[0], name=f"cpu:{lanes}", lanes=lanes, registers=registers)
    harness.assert_parity(
        harness.op_sources(PAGED, [shape | {"lengths": MIXED} for shape in SHAPES.values()]), variant
    )
