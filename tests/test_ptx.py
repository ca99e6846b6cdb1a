"""What can be known of the SIMT kernels without a GPU: that NVIDIA's assembler takes them, and how well."""

import dataclasses
import re
import subprocess
from importlib import metadata

import jax
import pytest

import quiree
from quiree import ops
from quiree.compiler import entries
from quiree.compiler.building import build_all
from quiree.compiler.lowering import lower
from quiree.compiler.tracing import trace
from quiree.ops.draw import Draw
from quiree.ops.op import OPS
from quiree.runtime.dtypes import BF16, F32, I8, U32
from quiree.targets.catalog import VARIANTS
from requirements import require

SIMT = dataclasses.replace(VARIANTS["cuda:sm_80"], kernel_packages=("simt", "common"))
CLEAN = "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"
ARCHITECTURES = "sm_80", "sm_90"
# The up and down projections of Llama 3 8B, as (N, K).
UP, DOWN = (14336, 4096), (4096, 14336)


def find_ptxas():
    try:
        return metadata.distribution("nvidia-cuda-nvcc-cu12").locate_file("nvidia/cuda_nvcc/bin/ptxas")
    except metadata.PackageNotFoundError:
        require("ptxas", "NVIDIA's assembler is missing; install quiree[ptx]")


def assemble(file, architecture, folder):
    """The assembler's report."""
    command = [find_ptxas(), "--verbose", f"--gpu-name={architecture}", file, "-o", folder / "out.cubin"]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
    return finished.stderr


def compile_kernels(programs, folder):
    """The PTX files, and the names of the tuned kernels that were chosen."""
    numbered = {f"entry{number}": program for number, program in enumerate(programs)}
    (built,) = build_all(numbered, [SIMT], keep_ir=folder)
    choices = [choice for chosen in built.build.choices.values() for choice in chosen]
    return sorted(folder.rglob("*.ptx")), {name for choice in choices for name in choice.kernels}


def assert_assembles_in_registers(files, kernels, architecture, folder):
    reports = {}
    for file in files:
        reports.update(
            re.findall(r"Function properties for (\w+)\s+(.*)", assemble(file, architecture, folder))
        )
    # A tuned kernel's symbol is its name and a hash. The others are IREE's own.
    ours = {symbol: report for symbol, report in reports.items() if symbol.rpartition("_")[0] in kernels}
    assert {symbol.rpartition("_")[0] for symbol in ours} == kernels
    assert {symbol: report for symbol, report in ours.items() if report != CLEAN} == {}


@pytest.fixture(scope="module")
def builtin_kernels(tmp_path_factory):
    find_ptxas()
    cases = entries.builtin_cases(False).values()
    programs = [entries.from_op(op, case).program for op, case in cases if SIMT.kernels(op.name)]
    return compile_kernels(programs, tmp_path_factory.mktemp("builtin"))


@pytest.fixture(scope="module")
def large_kernels(tmp_path_factory):
    shaped = jax.ShapeDtypeStruct

    def affine(n, k):
        terms = shaped((n, k // 64), BF16)
        return quiree.AffineWeight(shaped((n, k // 8), U32), terms, terms)

    def w8a8(x, weight):
        return ops.quantized_matmul(x, *weight, x_q_dtype="int8")

    calls = [(ops.affine_linear, 1, DOWN[1], affine(*DOWN)), (ops.affine_linear, 16, UP[1], affine(*UP))]
    for tokens in (1, 2048):
        calls += [
            (ops.affine_linear, tokens, UP[1], affine(*UP)),
            (ops.linear, tokens, UP[1], shaped(UP, BF16)),
            (w8a8, tokens, DOWN[1], (shaped(DOWN, I8), shaped(DOWN[:1], F32))),
        ]
    programs = [
        trace("linear", function, {"x": shaped((tokens, k), BF16), "weight": weight})
        for function, tokens, k, weight in calls
    ]
    return compile_kernels(programs, tmp_path_factory.mktemp("large"))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_builtin_cases_assemble_without_spills(builtin_kernels, architecture, tmp_path):
    files, kernels = builtin_kernels
    assert {"matvec", "tiled_matmul"} <= kernels
    assert_assembles_in_registers(files, kernels, architecture, tmp_path)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_large_linears_assemble_without_spills(large_kernels, architecture, tmp_path):
    assert_assembles_in_registers(*large_kernels, architecture, tmp_path)


def test_large_linears_load_16_bytes_and_never_divide(large_kernels):
    texts = [body for file in large_kernels[0] for body in file.read_text().split(".entry ")[1:]]
    matmuls = [text for text in texts if text.startswith(("matvec", "tiled_matmul"))]
    assert len(matmuls) == 8
    for text in matmuls:
        assert re.search(r"ld\.global\.nc\.(v4\.b32|v2\.b64)", text)
        assert not re.search(r"\b(div|rem)\.", text)
        # Only finished int32 sums are converted, as conversions are slow.
        assert "dp4a" in text or not re.search(r"cvt\.rn\.f32\.[su]", text)


@pytest.mark.parametrize("variant", [SIMT, VARIANTS["metal"]], ids=["cuda", "metal"])
@pytest.mark.parametrize("bias", [False, True])
def test_no_dispatch_has_more_bindings_than_the_driver_loads(bias, variant):
    case = {"tokens": 1, "k": 64, "q_dim": 8, "kv_dim": 4, "bias": bias}
    lowered = lower({"qkv": entries.from_op(OPS["norm_qkv"], case).program}, variant, lambda *stage: None)
    layouts = re.findall(r"export .*bindings = \[(.*?)\]", lowered.text)
    assert 0 < max(layout.count("storage_buffer") for layout in layouts) <= 16
    ((choice,),) = lowered.choices.values()
    assert (choice.op, choice.kernels) == ("norm_qkv", ("matvec",) * (3 if bias else 1))


def test_rounded_activations_are_refused_where_they_outgrow_a_binding():
    arguments = {"x": jax.ShapeDtypeStruct((2**24, 64), BF16), "weight": Draw().affine((8, 64), BF16, 4, 64)}
    program = trace("f", lambda x, weight: ops.affine_linear(x, weight, activations="int8"), arguments)
    with pytest.raises(quiree.ArgumentError, match=r"copy of x .* under 4 GiB"):
        lower({"f": program}, SIMT, lambda *stage: None)
