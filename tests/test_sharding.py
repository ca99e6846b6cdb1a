"""Ops on a mesh. JAX fixes its devices as it starts, so this file runs itself to get eight."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import quiree
from quiree import ops
from quiree.ops.draw import Draw
from quiree.ops.op import OPS
from quiree.runtime import trees
from quiree.runtime.compare import Answer, compare

HEADS, PAGED_HEADS = P(None, "x", None), P(None, None, "x")
SEVEN = {"tokens": 128, "pattern": "seven", "heads": 16, "head_dim": 128}
RAGGED = {"tokens": 9, "sequences": 2, "context": 40, "heads": 16, "kv_heads": 8, "head_dim": 64}
MATRIX = {"tokens": 3, "k": 512, "n": 24}
FLASH = {"tokens": 3, "heads": 8, "kv_heads": 4, "head_dim": 8, "kv_len": 9, "batch": 2}
BOTH = ("x", "y")

# On a mesh of x=4 by y=2: the op, its case, its spec, and the shape of a shard of the first result.
RUNS = [
    ("kv_cache_update", SEVEN, P(None, BOTH, None), (640, 2, 128)),
    ("kv_cache_update", SEVEN | {"heads": 32, "page_size": 33, "kv_format": "int4"}, HEADS, (660, 8, 64)),
    ("ragged_paged_attention", RAGGED | {"kv_format": "int8"}, P(None, None, BOTH), (9, 2, 64)),
    ("flash_attention", FLASH, P("y", "x"), (1, 2, 3, 8)),
    ("linear", MATRIX, P("x", "y"), (3, 6)),
    ("affine_linear", MATRIX | {"bits": 3, "matrices": 2}, P(None, "x", "y"), (3, 6)),
    ("affine_linear", MATRIX | {"activations": "int8", "dtype": "f32"}, P(None, BOTH), (3, 24)),
    ("quantized_matmul", MATRIX, P(BOTH, None), (3, 3)),
    ("quantized_matmul", MATRIX | {"outliers": True, "dtype": "f32"}, P("y", "x"), (3, 12)),
]
SPEC_OPTIONS = {
    "kv_cache_update": "kv_cache_pspec",
    "ragged_paged_attention": "kv_pages_pspec",
    "flash_attention": "kv_pspec",
}


def sharded_case(name, case, mesh, spec):
    """The function, its arguments and its reference."""
    op, example = OPS[name], OPS[name].example(Draw(), **case)
    sharding = {"mesh": mesh, SPEC_OPTIONS.get(name, "weight_pspec"): spec}
    function = functools.partial(op.function, **example.options, **sharding)
    return function, list(example.arrays.values()), functools.partial(op.reference, **example.options)


def run_on_eight_devices():
    for number, (name, case, spec, shard_shape) in enumerate(RUNS):
        # Both kinds of axis, each with both ways of calling.
        kind = (AxisType.Explicit, AxisType.Auto)[number % 2]
        mesh = jax.make_mesh((4, 2), BOTH, (kind, kind))
        function, arguments, reference = sharded_case(name, case, mesh, spec)
        results = trees.leaves((jax.jit(function) if number % 4 < 2 else function)(*arguments))
        assert results[0].addressable_shards[0].data.shape == shard_shape, (name, results[0].sharding)
        assert len(results[0].addressable_shards) == 8
        for expected, result in zip(trees.leaves(reference(*arguments)), results, strict=True):
            problem = compare(Answer.of(expected, result.dtype), np.asarray(result)).problem
            assert problem is None, (name, case, problem)
        print("matched", name)


def run_program(path, **environment):
    ended = subprocess.run(
        [sys.executable, path], env=os.environ | environment, capture_output=True, text=True, timeout=240
    )
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def test_sharded_ops_match_their_references_on_eight_devices():
    assert run_program(__file__, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="8").count("matched") == len(RUNS)


def test_two_processes_update_their_own_heads_and_still_validate():
    printed = run_program(Path(__file__).parents[1] / "examples" / "two_processes.py")
    assert "process 0 updated heads [0, 1, 2, 3]" in printed
    assert "process 1 updated heads [4, 5, 6, 7]" in printed
    assert len(re.findall(r"process \d refused: kv_cache_update: .*?page", printed)) == 2


EIGHT = AbstractMesh((8,), ("x",))


@pytest.mark.parametrize(
    ("name", "case", "mesh", "spec", "message"),
    [
        ("kv_cache_update", SEVEN, EIGHT, None, "mesh is given without kv_cache_pspec"),
        ("kv_cache_update", SEVEN, None, HEADS, "kv_cache_pspec is given without mesh"),
        ("kv_cache_update", SEVEN, EIGHT, P("x"), "shards the token axis; shard only the heads"),
        ("kv_cache_update", SEVEN | {"heads": 12}, EIGHT, HEADS, "12 heads over 8 devices"),
        ("kv_cache_update", SEVEN | {"kv_format": "int8"}, EIGHT, PAGED_HEADS, "shards the values of a head"),
        ("kv_cache_update", SEVEN, EIGHT, P(None, "y"), r"expected the mesh's axes \('x',\)"),
        ("kv_cache_update", SEVEN, EIGHT, (None, "x"), "expected a PartitionSpec"),
        ("kv_cache_update", SEVEN, 8, HEADS, "mesh is a int"),
        # Eight shards divide the keys and values together, but would part each key from its value.
        ("ragged_paged_attention", RAGGED | {"kv_heads": 4}, EIGHT, PAGED_HEADS, "4 KV heads over 8 devices"),
        ("ragged_paged_attention", RAGGED, EIGHT, P(None, "x"), "shards the token axis"),
        ("flash_attention", FLASH, EIGHT, P(None, None, "x"), "shards the token axis"),
        ("linear", MATRIX | {"n": 20}, EIGHT, P("x"), "20 rows over 8 devices"),
        ("affine_linear", MATRIX | {"k": 256}, EIGHT, P(None, "x"), "4 groups of columns over 8 devices"),
    ],
)
def test_a_sharding_that_cannot_work_is_refused(name, case, mesh, spec, message):
    function, arguments, _ = sharded_case(name, case, mesh, spec)
    with pytest.raises(quiree.ArgumentError, match=f"{name}: .*{message}"):
        function(*arguments)


@pytest.mark.parametrize("abstract", [False, True])
def test_a_sharded_function_is_not_compiled_into_a_bundle(abstract):
    mesh = EIGHT if abstract else jax.make_mesh((1,), ("x",))
    function, arguments, _ = sharded_case("linear", MATRIX, mesh, P("x"))
    with pytest.raises(quiree.ArgumentError, match=r"sharded over a mesh.*cuda://1.*export_tpu"):
        quiree.compile(function, *arguments, targets="cpu")


def test_a_tpu_artifact_for_an_abstract_mesh_has_kernels_on_the_shards():
    _, (new_kv, slices, cache, count), _ = sharded_case("kv_cache_update", SEVEN, None, None)
    weight, x = Draw().affine((256, 1024), "bf16", 4, 64), np.zeros((3, 1024), np.float32)

    def step(new_kv, slices, cache, count, x, weight):
        cache = ops.kv_cache_update(new_kv, slices, cache, count, mesh=EIGHT, kv_cache_pspec=HEADS)
        # XLA partitions this one by itself, so it must stay in its JAX form.
        codes = ops.quantize_kv_int8(x)
        return cache, codes, ops.affine_linear(x, weight, mesh=EIGHT, weight_pspec=P(None, "x"))

    by_heads = jax.ShapeDtypeStruct(cache.shape, cache.dtype, sharding=NamedSharding(EIGHT, HEADS))
    exported = quiree.export_tpu(step, new_kv, slices, by_heads, count, x, weight, target="tpu:v5p")
    restored = jax.export.deserialize(exported.serialize())
    text = restored.mlir_module()
    assert (restored.nr_devices, restored.platforms) == (8, ("tpu",))
    assert sorted(re.findall(r'kernel_name = "(\w+)"', text)) == ["affine_linear", "kv_cache_update"]
    assert re.search(r"tpu_custom_call.*-> tensor<640x2x128xbf16>", text)
    assert "all_reduce" in text


if __name__ == "__main__":
    run_on_eight_devices()
