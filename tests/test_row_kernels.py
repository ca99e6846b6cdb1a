"""The kernels of the memory-bound ops, on shapes that reach each way of sharing out and sweeping rows."""

import dataclasses

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import quiree
from harness import assert_parity, computed_on_device, op_sources
from quiree import ops
from quiree.ops.op import OPS
from quiree.runtime import trees
from quiree.runtime.compare import Answer, compare
from quiree.runtime.dtypes import BF16, F16, F32, I32
from quiree.targets.catalog import resolve
from quiree.targets.common import rows

# A row of 2 is narrower than a vector, one of 77 has a ragged end and no aligned access, and one of 4104
# takes a GPU's team several steps and two rounds through shared memory. Cores share a row of 20011.
EDGES = {
    "rms_norm": [
        {"tokens": "1,37", "dim": 2},
        {"tokens": 3, "dim": 4104},
        {"tokens": 9, "dim": 77, "dtype": "f16"},
    ],
    "fused_add_rms_norm": [{"tokens": 35, "dim": 136, "dtype": "f32"}],
    "residual_add": [{"tokens": 2, "dim": 20011}],
    "silu_mul": [{"tokens": 1, "dim": 8200, "dtype": "f32"}],
    "split_qkv": [{"tokens": 2, "q_dim": 6, "kv_dim": 8204, "dtype": "f32"}],
    "qk_norm_rope": [
        {"tokens": 3, "heads": 7, "head_dim": 80, "mode": 1, "pos_offset": 2},
        {"tokens": 2, "heads": 3, "head_dim": 144, "mode": 3},
    ],
    "argmax_rows": [{"tokens": 1, "n": 151936, "peak": 151935}, {"tokens": 5, "n": 2049, "peak": 1020}],
    "embedding_lookup": [{"tokens": 4, "vocabulary": 9, "dim": 72, "out_dtype": "f32"}],
    "quantize_kv_int4": [{"tokens": 19, "dim": 128, "group_size": 32}, {"tokens": 3, "dim": 134}],
    "dequantize_kv_int4": [{"tokens": 3, "dim": 134, "group_size": 32, "dtype": "bf16"}],
    "kv_cache_update": [
        {"tokens": 70, "heads": 2, "head_dim": 168, "dtype": "f32"},
        {"tokens": 70, "heads": 9, "head_dim": 64, "kv_format": "int4", "group_size": 32},
    ],
}


def sources_of(cases):
    return [source for name, listed in cases.items() for source in op_sources(OPS[name], listed)]


def assert_matches_reference(op, results, *arguments, **options):
    with np.errstate(all="ignore"):
        references = trees.leaves(OPS[op].reference(*arguments, **options))
    for reference, result in zip(references, trees.leaves(results), strict=True):
        verdict = compare(Answer.of(reference, result.dtype), np.asarray(result))
        assert verdict.problem is None, (op, verdict)


def test_edges_of_sweeps_and_grids(target, monkeypatch):
    monkeypatch.setattr(rows, "_MAX_WORKGROUPS", 2)  # So that a GPU's workgroups go round again.
    assert_parity(sources_of(EDGES), target)


@pytest.mark.parametrize("lanes", [4, 16])
def test_streamed_stores_at_other_vector_widths(lanes, monkeypatch):
    monkeypatch.setattr(rows, "STREAMED_BYTES", 0)
    cases = {
        "rms_norm": [{"tokens": 3, "dim": 176}],
        "residual_add": [{"tokens": 2, "dim": 20016}],
        "qk_norm_rope": [{"tokens": 2, "heads": 3, "head_dim": 80}],
        "quantize_kv_int4": [{"tokens": 3, "dim": 192, "group_size": 128}],
        "dequantize_kv_int4": [{"tokens": 3, "dim": 80, "group_size": 32}],
        "kv_cache_update": [{"tokens": 9, "heads": 2, "head_dim": 96, "kv_format": "fp8"}],
    }
    # The compile cache tells variants apart by name.
    variant = dataclasses.replace(resolve("cpu")[0], name=f"cpu:streamed-{lanes}", lanes=lanes)
    assert_parity(sources_of(cases), variant)


def drawn(**parameters):
    common = {"tokens": st.integers(1, 40), "dtype": st.sampled_from(["bf16", "f16", "f32"])}
    return st.fixed_dictionaries(common | {"seed": st.integers(0, 999)} | parameters)


FEW = st.integers(1, 5)
EVEN = st.integers(1, 150).map(lambda half: 2 * half) | st.integers(1, 40).map(lambda units: 16 * units)
WIDTH = st.integers(1, 300) | EVEN
GROUP = st.sampled_from([32, 64, 128])
BY_HEAD = {"heads": FEW, "head_dim": EVEN}
PAGED = BY_HEAD | {"page_size": st.integers(1, 33), "sequences": FEW}
PLAIN = "rms_norm", "fused_add_rms_norm", "residual_add", "silu_mul", "to_fp8"
DRAWN = {
    **{name: drawn(dim=WIDTH) for name in PLAIN},
    **{
        f"{direction}_kv_{format}": drawn(dim=EVEN, group_size=GROUP)
        if format == "int4"
        else drawn(dim=WIDTH)
        for direction in ("quantize", "dequantize")
        for format in ("int8", "fp8_per_token", "int4")
    },
    "quantize_tensor": drawn(k=WIDTH, q_dtype=st.sampled_from(["int8", "fp8"])),
    "split_qkv": drawn(q_dim=WIDTH, kv_dim=WIDTH),
    "transpose_head_to_token": drawn(heads=FEW, head_dim=WIDTH),
    "qk_norm_rope": drawn(**BY_HEAD, mode=st.integers(0, 3), pos_offset=FEW),
    "argmax_rows": drawn(n=st.integers(1, 9000)),
    "embedding_lookup": drawn(vocabulary=FEW, dim=WIDTH, out_dtype=st.sampled_from([None, "f32"])),
    "kv_cache_append": drawn(kv_heads=FEW, head_dim=WIDTH, capacity=st.integers(45, 50), cache_len=FEW),
    "kv_cache_update": drawn(**PAGED, kv_format=st.sampled_from([None, "int8", "fp8", "int4"])),
}


def test_drawn_shapes_dtypes_and_formats(target):
    cases = {name: [] for name in DRAWN}

    # All the draws go into one module. The first, which is the simplest possible, is left out.
    @settings(max_examples=2, phases=[Phase.generate])
    @given(st.fixed_dictionaries(DRAWN))
    def collect(draws):
        for name, case in draws.items():
            cases[name].append(case)

    collect()
    assert_parity(sources_of({name: listed[1:] for name, listed in cases.items()}), target)


def test_drawn_values_with_ties_and_extremes(target):
    def function(x):
        quantized = ops.quantize_kv_int8(x), ops.quantize_kv_fp8_per_token(x), ops.quantize_kv_int4(x)
        return *quantized, ops.argmax_rows(x)

    compiled = quiree.jit(function, target=target)
    names = "quantize_kv_int8", "quantize_kv_fp8_per_token", "quantize_kv_int4", "argmax_rows"
    extremes = st.sampled_from([np.nan, -np.nan, np.inf, -np.inf, 3e38, -3e38, -0.0])

    @settings(max_examples=15)
    @given(
        seed=st.integers(0, 999),
        scale=st.sampled_from([0, 2.0**-90, 1, 2.0**90]),
        offset=st.sampled_from([-300, 0, 300]),
        marks=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2119), extremes), max_size=4),
    )
    def check(seed, scale, offset, marks):
        x = ((np.random.default_rng(seed).integers(-254, 255, (3, 2120)) + offset) * scale).astype(BF16)
        for row, column, value in marks:
            x[row, column] = value
        for name, results in zip(names, compiled(x), strict=True):
            assert_matches_reference(name, results, x)

    check()


def test_leading_axes_mixed_dtypes_and_any_quantized_axis(target):
    def function(x, weight):
        return ops.rms_norm(x, weight), ops.argmax_rows(weight), ops.quantize_tensor(x, dtype="int8", dim=1)

    random = np.random.default_rng(0)
    x, weight = random.normal(size=(2, 5, 24)).astype(F16), random.normal(size=24).astype(F32)
    normed, column, quantized = quiree.jit(function, target=target)(x, weight)
    assert_matches_reference("rms_norm", normed, x, weight)
    assert_matches_reference("argmax_rows", column, weight)
    assert_matches_reference("quantize_tensor", quantized, x, dtype="int8", dim=1)


def test_wild_slices_from_the_device_are_dropped(target):
    update = quiree.jit(
        lambda *operands: ops.kv_cache_update(*operands, page_size=4), target=target, donate=2
    )
    new_kv = np.random.default_rng(0).normal(size=(12, 2, 8)).astype(F32)
    cache = quiree.QuantizedKV.empty((12, 2, 8), format="int8")
    wild = st.sampled_from([-(2**31), -1, 13, 2**31 - 1])

    @settings(max_examples=25)
    @given(
        st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), wild), max_size=2), st.integers(0, 3) | wild
    )
    def check(faults, count):
        slices = np.array([[8, 1, 4], [0, 4, 7], [4, 3, 1]], I32)
        for field, column, value in faults:
            slices[field, column] = value
        sound = [n for n in range(min(count, 3)) if all(n != column for _, column, _ in faults)]
        table, live = computed_on_device(update, (slices, np.array([count], I32)))
        result = update(new_kv, table, cache, live)
        assert_matches_reference("kv_cache_update", result, new_kv, slices[:, sound], cache, [len(sound)])

    check()
