"""What Triton makes of the tensor-core kernels, and how that gets into a bundle."""

import dataclasses
import functools
import itertools
import re
import subprocess
import sys

import jax
import pytest

import quiree
from quiree import ops
from quiree.compiler import entries
from quiree.compiler.building import build_all
from quiree.ops.draw import Draw
from quiree.ops.op import OPS, Op
from quiree.runtime.dtypes import BF16, F32, FP8, I8, I32, U8, U32
from quiree.targets.catalog import VARIANTS
from quiree.targets.cuda import launch
from quiree.targets.cuda.variant import NO_TRITON
from quiree.targets.variant import DeclinedError, Site
from requirements import FULL, require, slow
from test_ptx import assemble

require("triton", None if VARIANTS["cuda:sm_80"].tools else "Triton is missing; install quiree[cuda]")

ALL = 80, 89, 90
# In bytes a thread. Heads of 256 and a few ragged shapes fill all the registers.
SMALL_SPILL = 160
shaped = jax.ShapeDtypeStruct


def affine(*shape, bits=4):
    terms = shaped((*shape[:-1], shape[-1] // 64), BF16)
    return quiree.AffineWeight(shaped((*shape[:-1], shape[-1] * bits // 32), U32), terms, terms, bits=bits)


def rows(tokens, k=4096):
    return shaped((tokens, k), BF16)


def w8a8(tokens, dtype):
    matmul = functools.partial(ops.quantized_matmul, x_q_dtype=dtype)
    return "quantized_matmul", matmul, rows(tokens), shaped((14336, 4096), dtype), shaped((14336,), F32)


def paged(tokens, format=None, dim=128):
    pages = shaped((1024, 16, 16, dim), {None: BF16, "int8": I8, "fp8": FP8, "int4": U8}[format])
    if format == "int4":
        terms = shaped((*pages.shape[:-1], dim // 64), F32)
        pages = quiree.QuantizedKV(pages.update(shape=(1024, 16, 16, dim // 2)), terms, terms, format=format)
    elif format:
        pages = quiree.QuantizedKV(pages, shaped(pages.shape[:-1], F32), format=format)
    indices = [shaped(shape, I32) for shape in ((32,), (32, 256), (33,), (1,))]
    return call(ops.ragged_paged_attention, shaped((tokens, 32, dim), BF16), pages, *indices)


def call(function, *arguments):
    return function.__name__, function, *arguments


QKV = affine(4096, 4096), affine(1024, 4096), affine(1024, 4096)
BANK, CACHE = affine(128, 768, 2048), shaped((1, 8, 4096, 128), BF16)

# Llama 3 8B's and Qwen3 30B's shapes, each with the architectures that are checked by default.
LARGE = {
    "qkv_16": (ALL, call(ops.norm_qkv, rows(16), shaped((4096,), BF16), QKV)),
    "experts": (ALL, call(ops.expert_gate, rows(512, 2048), BANK, BANK, shaped((512, 8), I32))),
    "fp8": (ALL, w8a8(2048, FP8)),
    "paged": (ALL, paged(2048)),
    "gated": ([90], call(ops.gated_linear, rows(2048), affine(14336, 4096), affine(14336, 4096))),
    "int8": ([90], w8a8(2048, I8)),
    "dense": ([80], call(ops.linear, rows(2048), rows(14336))),
    "down": ([80], call(ops.linear_residual, rows(2048, 14336), affine(4096, 14336), rows(2048))),
    "head": ([90], call(ops.affine_linear, shaped((32, 4096), F32), affine(128256, 4096))),
    "contiguous": ([], call(ops.flash_attention, shaped((1, 32, 2048, 128), BF16), CACHE, CACHE)),
    **{
        f"affine{bits}_{tokens}": ([], call(ops.affine_linear, rows(tokens), affine(14336, 4096, bits=bits)))
        for bits, tokens in itertools.product((2, 3, 6, 8), (32, 64, 2048))
    },
    **{f"paged_{format}": ([], paged(2048, format)) for format in ("int8", "fp8", "int4")},
    **{f"paged_{dim}": ([], paged(2048, dim=dim)) for dim in (64, 256)},
    "paged_256_int4": ([], paged(2048, "int4", 256)),
}


def launches_of(variant, name, function, *arguments):
    """Those that the op's tensor-core kernel makes, with nothing compiled."""
    launches, original = [], Op.__call__

    def run(variant, one):
        launches.append(one)
        leaves = jax.tree.leaves(one.arguments)
        return [jax.numpy.zeros(leaf.shape, leaf.dtype) for leaf in leaves if isinstance(leaf, launch.Tensor)]

    def through_kernel(op, *operands, **options):
        if op.name != name:
            return original(op, *operands, **options)
        site = Site(variant, jax.numpy.zeros(1, I32), len(operands[0]))
        return variant.kernels(name)[0](site, *operands, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "run", run)
        patch.setattr(Op, "__call__", through_kernel)
        jax.eval_shape(lambda *arrays: function(*arrays), *arguments)
    return launches


def assembled(variant, one, folder, spilled=0):
    """The PTX, once NVIDIA's assembler has taken it with no complaint, and at most so many bytes spilled."""
    ptx, file = launch.compiled(variant, one), folder / "kernel.ptx"
    file.write_text(ptx.text)
    report = assemble(file, re.search(r"\.target (\w+)", ptx.text)[1], folder)
    assert int(re.search(r"(\d+) bytes stack frame", report)[1]) <= spilled
    assert "Potential Performance Loss" not in report
    assert f".reqntid {32 * one.warps}\n" in ptx.text
    if one.name.startswith("tensor_core"):
        assert ("wgmma.mma_async" if variant.is_hopper else "mma.sync") in ptx.text
    return ptx.text


@pytest.mark.parametrize(
    ("name", "capability"),
    [(name, capability) for name, (usual, _) in LARGE.items() for capability in (ALL if FULL else usual)],
)
def test_large_shapes_stay_in_registers_and_fetch_ahead(name, capability, tmp_path):
    variant = VARIANTS[f"cuda:sm_{capability}"]
    launches = launches_of(variant, *LARGE[name][1])
    spilled = SMALL_SPILL if name.startswith("paged_256") else 0
    texts = {one.name: assembled(variant, one, tmp_path, spilled) for one in launches}
    text = texts.get("tensor_core_matmul") or texts["tensor_core_attention"]
    # A tile of int4 pages has only 8 bytes for each thread.
    assert re.search(rf"cp\.async\.c.\.shared\.global.*, {'0x(8|10)' if 'int4' in name else '0x10'},", text)
    assert not re.search(r"\b(atom|red)\.", "".join(texts.values()))
    if name == "fp8":
        assert bool(re.search(r"mma\S*e4m3\.e4m3", text)) == (capability >= 89)
        # The short sums are added outside the tensor cores.
        assert capability < 89 or re.search(r"add\.(rn\.)?f32", text)
    if name == "qkv_16":
        assert list(texts) == ["tensor_core_matmul", "sum_parts"]


def builtin_launches(variant, op, cases):
    for case in cases:
        example = op.example(Draw(), **{name: value for name, value in case.items() if name != "seed"})
        function = functools.partial(op.function, **example.options)
        try:
            yield launches_of(variant, op.name, function, *example.arrays.values())
        except DeclinedError:
            continue


def tensor_core_ops():
    variant = VARIANTS["cuda:sm_90"]
    return [name for name in OPS if any(".cuda." in kernel.__module__ for kernel in variant.kernels(name))]


@pytest.mark.parametrize("name", tensor_core_ops())
def test_parity_reaches_the_kernel(name):
    op = OPS[name]
    assert next(builtin_launches(VARIANTS["cuda:sm_90"], op, [*op.cases, *op.more_cases]))


@slow
@pytest.mark.parametrize("capability", ALL)
@pytest.mark.parametrize("name", tensor_core_ops())
def test_every_builtin_case_spills_little(name, capability, tmp_path):
    variant, op = VARIANTS[f"cuda:sm_{capability}"], OPS[name]
    for launches in builtin_launches(variant, op, [*op.cases, *op.more_cases]):
        for one in launches:
            assembled(variant, one, tmp_path, SMALL_SPILL)


@pytest.fixture(scope="module")
def programs():
    return {"linear": entries.from_op(OPS["affine_linear"], {"tokens": 19, "k": 256, "n": 70}).program}


def choices_of(built):
    return [(choice.kernels, choice.note) for chosen in built.build.choices.values() for choice in chosen]


def test_the_vmfb_launches_the_ptx_as_triton_would(programs, tmp_path):
    (built,) = build_all(programs, [VARIANTS["cuda:sm_90"]], keep_ir=tmp_path)
    assert choices_of(built) == [(("tensor_core_matmul",), "")]
    assert built.build.requires == ("sm_90a",)
    (file,), (stage,) = tmp_path.rglob("*.ptx"), tmp_path.rglob("*.hal.mlir")
    ptx, hal = file.read_text(), stage.read_text()
    assert ptx.encode() in built.vmfb
    assert ".version 8.3\n" in ptx
    assert ".file" not in ptx
    # The export's name is the one that the driver looks up.
    symbol = re.search(r"\.entry (\w+)\(", ptx)[1]
    assert f"hal.executable.export public @{symbol} " in next(tmp_path.rglob("3-linked.mlir")).read_text()
    constants, bindings = re.search(
        r"dispatch<.*constants\(\[(.*?)\]\) bindings\(\[([\s\S]*?)\]\) ", hal
    ).groups()
    # The live rows, x, the weight's three arrays and the result.
    assert (bindings.count("!hal.buffer"), constants.count("%")) == (6, 2)
    assert len(re.findall(r"\.param \.u64", ptx)) == 8
    assert not re.search(rf"\[{symbol}_param_[67]\]", ptx)


def test_without_triton_the_compile_says_so_and_is_cached_apart(programs):
    variant = VARIANTS["cuda:sm_90"]
    (fast,) = build_all(programs, [variant])
    for _ in "compiled", "cached":
        with pytest.warns(UserWarning, match=re.escape("pip install '.[cuda]'")) as said:
            (slow,) = build_all(programs, [dataclasses.replace(variant, tools=())])
        assert len(said) == 1
        assert choices_of(slow) == [(("tiled_matmul",), NO_TRITON)]
    assert build_all(programs, [variant]) == [fast]


def test_a_cached_kernel_needs_no_import_of_triton(programs):
    build_all(programs, [VARIANTS["cuda:sm_90"]])
    script = """
import sys
from quiree.compiler import entries, lowering
from quiree.ops.op import OPS
from quiree.targets.catalog import VARIANTS
program = entries.from_op(OPS["affine_linear"], {"tokens": 19, "k": 256, "n": 70}).program
assert "wgmma" in lowering.lower({"other": program}, VARIANTS["cuda:sm_90"], lambda *stage: None).text
assert "triton" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_stages_are_dropped_until_they_fit_shared_memory():
    variant = VARIANTS["cuda:sm_80"]
    one, _ = launches_of(variant, *LARGE["qkv_16"][1])
    usual = launch.compiled(variant, one).shared_bytes
    smaller = dataclasses.replace(variant, shared_bytes=usual - 1)
    assert 0 < launch.compiled(smaller, one).shared_bytes < usual
