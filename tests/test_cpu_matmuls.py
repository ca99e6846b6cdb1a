"""The CPU's matmul kernels, on every instruction set that can be run or emulated here."""

import dataclasses
import functools
import os
import shutil
import subprocess
from pathlib import Path

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from iree._runtime import libs

import harness
import quiree
from answers import assert_close
from quiree import ops
from quiree.compiler.building import build_all
from quiree.compiler.bundling import Compiled
from quiree.ops.draw import Draw
from quiree.ops.op import OPS
from quiree.runtime import trees
from quiree.runtime.bundle import Bundle
from quiree.runtime.compare import compare
from quiree.runtime.dtypes import BF16, F32, I8, I32, U8
from quiree.runtime.hardware import cpu_features
from quiree.runtime.quantized import BITS, GROUP_SIZES
from quiree.targets import builder as b
from quiree.targets.catalog import VARIANTS, resolve
from quiree.targets.cpu import dots
from requirements import require, slow

AFFINE, LINEAR, W8 = OPS["affine_linear"], OPS["linear"], OPS["quantized_matmul"]


def sources():
    """Each kind of kernel, with one row and with many, and with ragged edges."""
    cases = {
        AFFINE: [
            {"tokens": "1,9", "k": 256, "n": 70, "bits": 4, "dtype": "f32", "outliers": True},
            {"tokens": "7,9", "k": 128, "n": 17, "bits": 8, "group_size": 128, "matrices": 2},
            {"tokens": "1,10", "k": 96, "n": 33, "bits": 3, "group_size": 32, "activations": "int8"},
        ],
        LINEAR: [{"tokens": "5,7", "k": 2300, "n": 13}],
        W8: [{"tokens": "1,7", "k": 203, "n": 30}],
        OPS["expert_gate"]: OPS["expert_gate"].cases[:1],
    }
    return [source for op, listed in cases.items() for source in harness.op_sources(op, listed)]


def runnable(name):
    missing = set(VARIANTS[name].requires) - cpu_features()
    if missing:
        pytest.skip(f"this CPU lacks {', '.join(sorted(missing))}")
    return VARIANTS[name]


@pytest.mark.parametrize("name", [name for name in VARIANTS if name.startswith("cpu:")])
def test_each_variant_that_this_cpu_runs(name):
    harness.assert_parity(sources(), runnable(name))


def _vpdpbusd(sums, codes, activations):
    products = codes.bitcast(U8).to(I32) * activations.bitcast(I8).to(I32)
    return sums + sum(products.shuffle(range(start, 64, 4)) for start in range(4))


def _vdpbf16ps(sums, first, second):
    for part in (lambda words: words & ~0xFFFF, lambda words: words << 16):
        sums = b.fma(part(first).bitcast(F32), part(second).bitcast(F32), sums)
    return sums


def test_avx512_kernels_with_their_three_instructions_spelled_out():
    """The same source, lanes and tiles, for a CPU that has AVX2 alone."""
    host = runnable("cpu:x86-64-v3")
    steps = {dots.VNNI_BYTES: _vpdpbusd, dots.VNNI_PAIRS: dots.PLAIN_PAIRS.step}
    emulated = dataclasses.replace(
        VARIANTS["cpu:avx512-bf16"],
        flags=host.flags,
        requires=host.requires,
        dots=tuple(dataclasses.replace(dot, step=step) for dot, step in steps.items()),
        bf16_dot=_vdpbf16ps,
    )
    harness.assert_parity(sources(), emulated)


def test_avx512_builds_use_the_dot_instructions_on_whole_registers(tmp_path):
    programs = {f"f{at}": source.program for at, source in enumerate(sources()[:5:3])}
    build_all(programs, [VARIANTS["cpu:avx512-bf16"]], keep_ir=tmp_path)
    lines = [line for path in tmp_path.rglob("*.s") for line in path.read_text().splitlines()]
    for instruction in ("vpdpbusd", "vpdpwssd", "vdpbf16ps"):
        used = [line for line in lines if instruction in line]
        assert used, instruction
        assert all("zmm" in line for line in used)


def run_with_tool(command, folder, symbol, inputs, result, tmp_path):
    """Calls a function of a bundle's VMFB through `iree-run-module`."""
    spelled = {"uint32": "ui32", "int32": "si32", "int8": "si8"}
    arguments = []
    for at, array in enumerate(inputs):
        tensor = trees.describe(array)
        array.tofile(tmp_path / f"{at}.bin")
        shape = "".join(f"{size}x" for size in tensor.shape)
        arguments.append(f"--input={shape}{spelled.get(tensor.element, tensor.element)}=@{tmp_path}/{at}.bin")
    storage = [f"--input=&{result.nbytes}xi8", "--input=&1000000xi8", f"--output=@{tmp_path}/result.bin"]
    (vmfb,) = folder.glob("*.vmfb")
    subprocess.run(
        [*command, "--device=local-task", f"--module={vmfb}", f"--function={symbol}", *arguments, *storage],
        check=True,
        capture_output=True,
    )
    return np.fromfile(tmp_path / "result.bin", result.dtype).reshape(result.shape)


def check_with_tool(command, variant, listed, tmp_path, *tool_options):
    bundle = Bundle(Compiled(listed, [variant]).save(tmp_path / "bundle"))
    call = functools.partial(run_with_tool, [*command, *tool_options], bundle.folder, tmp_path=tmp_path)
    results = []
    for source in listed:
        signature, program = source.program.signature, bundle.manifest.entries[source.name].program
        leaves = iter(
            given if isinstance(given, np.ndarray) else given.make() for given in source.case.inputs
        )
        inputs = []
        for parameter in signature.parameters:
            arrays = [next(leaves) for _ in trees.tensors(parameter.tree)]
            packer = next((p for p in bundle.manifest.builds[0].packers if p.weight == parameter.tree), None)
            inputs.append(call(packer.symbol, arrays, packer.packed) if packer else arrays[0])
        for symbol, tokens in zip(signature.symbols(program), signature.buckets, strict=True):
            rows = np.arange(tokens)
            given = [
                a.take(rows, 0, mode="wrap") if p.rows else a
                for a, p in zip(inputs, signature.parameters, strict=True)
            ]
            results.append(
                call(symbol, [*given, np.array([tokens], I32)], signature.result.with_rows(tokens))
            )
            (answer,) = source.case.answers
            expected = dataclasses.replace(answer, values=answer.values.take(rows, 0, mode="wrap"))
            assert compare(expected, results[-1]).problem is None, (source.name, tokens)
    return results


@pytest.mark.parametrize("name", [pytest.param("cpu:aarch64", marks=slow), "cpu:aarch64-dotprod"])
def test_arm_builds_under_qemu(name, tmp_path):
    tool = os.environ.get("QUIREE_TEST_ARM_RUNNER")
    ready = tool and shutil.which("qemu-aarch64")
    require(
        "arm",
        None if ready else "it needs qemu-aarch64, and an Arm iree-run-module in QUIREE_TEST_ARM_RUNNER",
    )
    processor = "neoverse-n1" if name.endswith("dotprod") else "cortex-a53"
    command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", processor, tool]
    check_with_tool(command, VARIANTS[name], sources(), tmp_path)


def test_any_number_of_cores_gives_the_same_bits(tmp_path):
    (host,) = resolve("cpu")
    tool = [Path(libs.library_path, "iree-run-module")]
    results = [
        check_with_tool(tool, host, sources(), tmp_path, f"--task_topology_group_count={cores}")
        for cores in (1, 7, 32)
    ]
    assert len({b"".join(array.tobytes() for array in arrays) for arrays in results}) == 1


def test_a_row_has_the_same_bits_in_every_bucket_and_beside_any_rows():
    draw, buckets = Draw(), (1, 3, 5, 8, 24, 300)
    x = draw.activations(300, 1280, F32, outliers=True)
    weights = {
        "affine": (ops.affine_linear, draw.affine((37, 1280), BF16, 4, 64)),
        "dense": (ops.linear, draw.uniform((37, 1280), BF16)),
    }
    module = harness.load(
        [harness.traced(name, op, x, w, buckets=buckets) for name, (op, w) in weights.items()], "cpu"
    )
    for name, (_, weight) in weights.items():
        together = np.asarray(module[name](x, weight))
        for tokens in (1, 2, 3, 4, 5, 7, 8, 9, 24, 25):
            others = x[-tokens:].copy()
            others[1:] = np.nan
            alone = np.asarray(module[name](others, weight))
            assert alone[0].tobytes() == together[-tokens].tobytes(), (name, tokens)
            assert np.isnan(alone[1:]).all()


def test_the_largest_codes_and_activations_overflow_nothing():
    """Integer sums are kept as narrow as their width allows."""
    listed = []
    for bits in (2, 5, 8):
        terms = np.ones((8, 1), F32)
        weight = quiree.AffineWeight(
            np.full((8, 4 * bits), 2**32 - 1, np.uint32), terms, terms * 0, bits=bits, group_size=128
        )
        for activations in (None, "int8"):
            function = functools.partial(ops.affine_linear, activations=activations)
            listed.append(
                (
                    harness.traced(
                        f"{bits}{activations}", function, np.ones((1, 128), F32), weight, buckets=(1, 9)
                    ),
                    weight,
                )
            )
    module = harness.load([program for program, _ in listed], "cpu")
    # Its low digit is -128.
    lowest = np.concatenate([[1], np.full(127, -(126 * 256 + 128) / (127 * 256))])
    for program, weight in listed:
        for row in (np.ones(128), -np.ones(128), *([lowest] if "None" in program.label else [])):
            for tokens in (1, 9):
                y = np.asarray(module[program.label](np.tile(row.astype(F32), (tokens, 1)), weight))
                np.testing.assert_allclose(y, row.sum() * (2**weight.bits - 1), rtol=1e-6)


def test_rows_too_wide_for_the_stack_and_sizes_of_real_models():
    listed = [{"tokens": "3", "k": 28672, "n": 9}, {"tokens": "1,130", "k": 576, "n": 1536}]
    harness.assert_parity(harness.op_sources(AFFINE, listed) + harness.op_sources(LINEAR, listed), "cpu")


def test_blocks_override_the_tile():
    listed = harness.op_sources(W8, [{"tokens": 20, "k": 300, "n": 50}])
    x, w_q, w_scale = (
        given if isinstance(given, np.ndarray) else given.make() for given in listed[0].case.inputs
    )
    for blocks in ((1, 1, 1), (8, 16, 64), (10**6,) * 3):
        y = np.asarray(
            quiree.jit(functools.partial(ops.quantized_matmul, x_q_dtype="int8", blocks=blocks))(
                x, w_q, w_scale
            )
        )
        assert_close(y, W8.reference(x, w_q, w_scale, x_q_dtype="int8"))


affine_cases = st.builds(
    lambda groups, **case: case | {"k": groups * case["group_size"]},
    groups=st.integers(1, 5),
    tokens=st.integers(1, 40),
    n=st.integers(1, 150),
    bits=st.sampled_from(BITS),
    group_size=st.sampled_from(GROUP_SIZES),
    matrices=st.integers(1, 3),
    dtype=st.sampled_from(["bf16", "f16", "f32"]),
    activations=st.sampled_from([None, "int8"]),
    outliers=st.booleans(),
)
dense_cases = st.fixed_dictionaries(
    {
        "tokens": st.integers(1, 40),
        "k": st.integers(1, 1200),
        "n": st.integers(2, 90),
        "dtype": st.sampled_from(["bf16", "f16", "f32"]),
    }
)


@hypothesis.settings(max_examples=2, phases=[hypothesis.Phase.generate])
@hypothesis.given(
    st.lists(affine_cases, min_size=4, max_size=4, unique_by=str),
    st.lists(dense_cases, min_size=2, max_size=2, unique_by=str),
)
def test_drawn_shapes(target, affine, dense):
    harness.assert_parity(harness.op_sources(AFFINE, affine) + harness.op_sources(LINEAR, dense), target)
