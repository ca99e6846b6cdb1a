"""The Pallas kernels as a TPU would get them, under the interpreter that models its memories and DMA."""

import base64
import dataclasses
import functools
import re
from unittest import mock

import jax
import msgspec
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import quiree
from answers import assert_close
from quiree.ops.draw import Draw
from quiree.ops.op import OPS, Op
from quiree.runtime import trees
from quiree.targets import tpu
from quiree.targets.catalog import VARIANTS
from quiree.targets.variant import DeclinedError, Site

# A DMA lands only when it is waited for, and fresh memory holds NaN.
# With few clocks, DMAs would seem to take turns.
CHECKED = pltpu.InterpretParams(
    detect_races=True,
    out_of_bounds_reads="raise",
    dma_execution_mode="on_wait",
    vector_clock_size=1024,
)
ON_TWO_CORES = dataclasses.replace(CHECKED, num_cores_or_threads=2)


def through_kernel(name, options, target, interpret):
    """The op's public function, with the TPU's kernel in place of its JAX form."""
    variant = dataclasses.replace(VARIANTS[target], interpret=interpret)

    def call_kernel(op, encoded_options, *operands):
        return variant.kernels(op.name)[0](Site(variant), *operands, **msgspec.json.decode(encoded_options))

    def function(*arguments):
        with mock.patch.object(Op, "_marked", call_kernel):
            return OPS[name].function(*arguments, **options)

    return function


def interpreted(name, example, target="tpu:v6e", interpret=CHECKED):
    function = through_kernel(name, example.options, target, interpret)
    return list(map(np.asarray, trees.leaves(jax.jit(function)(*example.arrays.values()))))


def assert_matches(results, expected):
    for result, wanted in zip(results, trees.leaves(expected), strict=True):
        assert_close(result, wanted)
    assert not interpret_pallas_call.races.races_found


SLICES = {"tokens": 21, "sequences": 3, "heads": 4, "head_dim": 128, "page_size": 5}
BATCH = {"lengths": "9/9+1/20+0/3+5/17", "tokens": 17, "sequences": 5, "context": 24, "page_size": 8}
BATCH |= {"heads": 32, "kv_heads": 2, "nan_padding": True}
TILED = {"tokens": 33, "k": 203, "n": 130, "blocks": "32x128x128"}

CASES = [
    ("quantized_matmul", "tpu:v6e", TILED),
    ("quantized_matmul", "tpu:v7", {"tokens": 2, "k": 1200, "n": 5, "dtype": "f32", "signed": False}),
    ("quantized_matmul", "tpu:v5e", TILED | {"w_dtype": "fp8", "quantize_activations": False}),
    ("quantized_matmul", "tpu:v7", {"tokens": 5, "k": 192, "n": 33, "w_dtype": "fp8", "dtype": "f16"}),
    ("affine_linear", "tpu:v6e", {"tokens": 9, "k": 1152, "n": 20, "matrices": 3, "dtype": "f32"}),
    ("affine_linear", "tpu:v5p", {"tokens": 1, "k": 4224, "n": 9, "bits": 3, "group_size": 32}),
    ("quantize_kv_int8", "tpu:v5e", {"tokens": 520, "dim": 83}),
    ("quantize_kv_fp8_per_token", "tpu:v7", {"tokens": 7, "dim": 83, "dtype": "f32"}),
    ("kv_cache_update", "tpu:v5p", SLICES | {"num_slices_per_block": 3, "kv_format": "int8"}),
    ("ragged_paged_attention", "tpu:v6e", BATCH | {"head_dim": 32, "soft_cap": 2.0, "kv_format": "fp8"}),
    (
        "ragged_paged_attention",
        "tpu:v5e",
        BATCH | {"head_dim": 80, "kv_format": "int4", "group_size": 32, "sliding_window": 7, "dtype": "f32"},
    ),
    ("quantize_kv_int4", "tpu:v6e", {"tokens": 7, "dim": 80, "group_size": 32}),
]


@pytest.mark.parametrize(("name", "target", "case"), CASES)
def test_kernel_matches_its_reference_in_bounds_and_without_races(name, target, case):
    example = OPS[name].example(Draw(), **case)
    results = interpreted(name, example, target, ON_TWO_CORES)
    assert_matches(results, OPS[name].reference(*example.arrays.values(), **example.options))


def test_slices_from_the_device_are_dropped_whole_and_overlapping_ones_race():
    example = OPS["kv_cache_update"].example(Draw(), **SLICES, slices=8, pages=8)
    function = jax.jit(through_kernel("kv_cache_update", example.options, "tpu:v6e", CHECKED))
    new_kv, _, cache, _ = example.arrays.values()
    wild = [(-1, 0, 2), (38, 0, 3), (0, 20, 2), (0, -3, 2), (0, 0, 6), (2**31 - 1, 0, 5), (0, 0, -(2**31))]
    slices = np.array([*wild, (11, 4, 3)], np.int32).T
    expected = cache.copy()
    expected[11:14] = new_kv[4:7]
    assert_matches([np.asarray(function(new_kv, slices, cache, np.array([99], np.int32)))], expected)

    slices[:, 0] = 12, 0, 3
    np.random.seed(0)  # The interpreter draws each DMA's clock from NumPy.
    np.asarray(function(new_kv, slices, cache, np.array([8], np.int32)))
    assert interpret_pallas_call.races.races_found


def test_wild_page_tables_are_bounded_as_the_jax_form_bounds_them():
    case = BATCH | {"heads": 2, "kv_heads": 1, "head_dim": 16, "nan_padding": False, "kv_dtype": "int8"}
    example = OPS["ragged_paged_attention"].example(Draw(), **case, k_scale=0.01, v_scale=0.03)
    example.arrays.update(
        kv_lens=np.array([5, 2**31 - 1, -4, 1, 9], np.int32),
        cu_q_lens=np.array([14, 2, 6, 9, 12, 2**30], np.int32),
        num_seqs=np.array([77], np.int32),
    )
    portable = jax.jit(functools.partial(quiree.ops.ragged_paged_attention, **example.options))
    expected = np.asarray(portable(*example.arrays.values())).astype(np.float64)
    assert_matches(interpreted("ragged_paged_attention", example), expected)


def test_every_kernel_lowers_to_mosaic_and_carries_no_path():
    last_of_each = {case[0]: case for case in CASES}.values()
    examples = [(OPS[name], OPS[name].example(Draw(), **case)) for name, _, case in last_of_each]

    def everything(*arguments):
        return [op.function(*given, **e.options) for (op, e), given in zip(examples, arguments, strict=True)]

    exported = quiree.export_tpu(everything, *(list(e.arrays.values()) for _, e in examples), target="tpu:v7")
    assert set(re.findall(r'kernel_name = "(\w+)"', exported.mlir_module())) == {
        *("quantized_matmul", "affine_linear", "kv_cache_update", "ragged_paged_attention"),
        *("quantize_int8", "quantize_fp8", "quantize_int4"),
    }
    assert "stablehlo.composite" not in exported.mlir_module()
    bodies = re.findall(r"body\\22: \\22([A-Za-z0-9+/=]+)", exported.mlir_module())
    assert bodies
    assert not any(b".py" in content for content in [exported.serialize(), *map(base64.b64decode, bodies)])


def shaped(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


def grid_of(name, target, *arguments, **options):
    with mock.patch.object(pl, "pallas_call", wraps=pl.pallas_call) as call:
        jax.eval_shape(through_kernel(name, options, target, False), *arguments)
    return call.call_args.kwargs["grid_spec"].grid


def matmul(m, k, n):
    return shaped("bfloat16", m, k), shaped("int8", n, k), shaped("float32", n)


def update(heads, dim, page_size, dtype="bfloat16"):
    new_kv, cache = shaped(dtype, 512, heads, dim), shaped(dtype, 64 * page_size, heads, dim)
    return new_kv, shaped("int32", 3, 256), cache, shaped("int32", 1)


def test_default_blocks_follow_each_generations_vmem():
    """v5e and v6e have 128 MiB, and v5p and v7 have 64. A page here takes 2 MiB."""
    steps = {
        v.name: grid_of("kv_cache_update", v.name, *update(16, 256, 256), page_size=256) for v in tpu.VARIANTS
    }
    assert steps == {"tpu:v5e": (8,), "tpu:v6e": (8,), "tpu:v5p": (16,), "tpu:v7": (16,)}
    large, small = (
        grid_of("quantized_matmul", target, *matmul(512, 28672, 4096), x_q_dtype="int8")[0]
        for target in ("tpu:v6e", "tpu:v7")
    )
    assert large < small


@pytest.mark.parametrize(
    ("target", "blocks", "message"),
    [
        # JAX's export accepts eight rows of int8.
        ("tpu:v6e", (8, 128, 128), r"int8 block of \(8, 128\) is not whole tiles of \(32, 128\)"),
        ("tpu:v6e", (32, 128, 100), "not whole tiles"),
        ("tpu:v5p", (512, 2048, 4096), "MiB of VMEM, and the budget of tpu:v5p is 48 MiB"),
    ],
)
def test_blocks_that_a_tpu_would_reject_are_refused(target, blocks, message):
    with pytest.raises(quiree.CompileError, match=f"blocks is .*{message}"):
        grid_of("quantized_matmul", target, *matmul(512, 4096, 4096), x_q_dtype="int8", blocks=blocks)


def test_too_many_slices_in_a_block_are_refused():
    with pytest.raises(quiree.CompileError, match=r"num_slices_per_block is 64, but it needs 128\.00 MiB"):
        grid_of("kv_cache_update", "tpu:v6e", *update(16, 256, 256), page_size=256, num_slices_per_block=64)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (update(2, 64, 32), r"tiles are \(2, 128\)"),
        (update(2, 128, 32, "int8"), r"tiles are \(4, 128\)"),
        (update(2, 128, 32, "float16"), "no f16"),
    ],
)
def test_a_cache_that_dma_cannot_move_is_left_to_the_jax_form(arguments, reason):
    with pytest.raises(DeclinedError, match=reason):
        grid_of("kv_cache_update", "tpu:v6e", *arguments, num_slices_per_block=2)
