"""The matmuls on cooperative matrices, and how the runtime chooses between them and plain Vulkan."""

import dataclasses
import shutil
import subprocess

import numpy as np
import pytest

import harness
import quiree
from answers import assert_close
from matrix_emulation import EmulatedUnit
from quiree import ops
from quiree.compiler import entries, phases
from quiree.compiler.bundling import Compiled
from quiree.compiler.matrix_shaders import made_valid
from quiree.ops.draw import Draw
from quiree.ops.op import OPS
from quiree.runtime import hardware
from quiree.runtime.devices import open_device
from quiree.runtime.dtypes import BF16, F32, I8
from quiree.targets import vulkan
from quiree.targets.builder.matrices import MatrixUnit
from quiree.targets.catalog import VARIANTS, resolve
from quiree.targets.tuning import Row, Table
from quiree.testing import assert_compiled_parity, require, require_device
from requirements import FULL, slow

COOPMAT = VARIANTS["vulkan:coopmat"]
EMULATED = vulkan.with_matrices("vulkan:emulated", EmulatedUnit(**dataclasses.asdict(COOPMAT.matrices)))


def with_layout(variant, *layout):
    settings = dict(zip(("tokens", "columns", "words", "down", "across"), layout, strict=True))
    return dataclasses.replace(variant, tuning=Table([Row("cooperative", variant.name, settings, "a test")]))


# Recent releases of lavapipe have these matrices. It takes long to compile what few threads must unroll.
LAVAPIPE = with_layout(vulkan.with_matrices("vulkan:lavapipe", MatrixUnit(8, 8, 8, 8)), 32, 32, 16, 2, 2)

CASES = {
    "affine_linear": [{"tokens": 37, "k": 96, "n": 70, "bits": 3, "group_size": 32, "matrices": 3}],
    "gated_linear": [{"tokens": 20, "k": 128, "n": 37, "dtype": "f16"}],
}
MORE_CASES = {
    "affine_linear": [
        {"tokens": 70, "k": 1152, "n": 130, "bits": 8, "group_size": 128, "dtype": "f16", "outliers": True},
        {"tokens": 18, "k": 64, "n": 1, "bits": 5, "activations": "int8"},
    ],
    "linear": [
        {"tokens": 33, "k": 203, "n": 70, "dtype": "f16", "outliers": True},
        {"tokens": 17, "k": 1, "n": 3},
    ],
    "quantized_matmul": [
        {"tokens": 19, "k": 203, "n": 70},
        {"tokens": 21, "k": 72, "n": 9, "quantize_activations": False},
        {"tokens": 18, "k": 200, "n": 33, "w_dtype": "fp8", "blocks": "1x1x1"},
        {"tokens": 130, "k": 300, "n": 260, "blocks": "500x300x4096"},
    ],
    "norm_qkv": [{"tokens": 19, "k": 128, "q_dim": 40, "kv_dim": 8}],
    "linear_residual": [{"tokens": 19, "k": 128, "n": 40}],
}


def sources_of(*tables):
    return [source for cases in tables for op in cases for source in harness.op_sources(OPS[op], cases[op])]


@pytest.fixture(params=["emulated", "real"])
def variant(request):
    require_device("vulkan")
    if request.param == "emulated":
        return EMULATED
    features = open_device("vulkan").features
    usable = [v for v in (*vulkan.VARIANTS, LAVAPIPE) if v.matrices and features.issuperset(v.requires)]
    require("matrices", None if usable else "this Vulkan device has no cooperative matrices")
    return usable[0]


def test_cases_match_their_references(variant):
    compiled = Compiled(sources_of(CASES, *[MORE_CASES] * FULL), [variant])
    _, manifest = assert_compiled_parity(compiled)
    assert all("cooperative" in chosen[0].kernels[-1] for chosen in manifest.builds[0].choices.values())


def test_rows_far_outside_f16_and_exact_int8_sums(variant):
    draw = Draw()
    x_sizes, w_sizes = 2.0 ** np.linspace(-120, 120, 21)[:, None], 2.0 ** np.arange(-110, 111, 20)[:, None]
    x = (draw.uniform((21, 64), F32) * x_sizes).astype(BF16)
    dense, drawn = (draw.uniform((12, 64), F32) * w_sizes).astype(BF16), draw.affine((12, 64), BF16, 4, 32)
    affine = quiree.AffineWeight(
        drawn.packed, *((terms * w_sizes).astype(BF16) for terms in drawn.arrays()[1:]), group_size=32
    )
    # These sums pass 2**24, where an f32 would drop their low bits, and then cancel.
    half = draw.uniform((17, 2048), I8, 100, 128)
    codes, w_q = np.concatenate([half, half], 1).astype(F32), np.concatenate([half[:3], -half[:3]], 1)
    codes[:, 0] = 127

    def both(x, dense, affine):
        return ops.linear(x, dense), ops.affine_linear(x, affine)

    def int8(x, w_q, scales):
        return ops.quantized_matmul(x, w_q, scales, x_q_dtype="int8")

    programs = [
        harness.traced("both", both, x, dense, affine, buckets=(40,)),
        harness.traced("int8", int8, codes, w_q, np.ones(3, F32)),
    ]
    module = harness.load(programs, variant)
    exact = codes.astype(np.int64) @ w_q.T.astype(np.int64)
    np.testing.assert_array_equal(np.asarray(module.int8(codes, w_q, np.ones(3, F32))), exact)

    sizes, results = x_sizes * w_sizes.T, list(map(np.asarray, module.both(x, dense, affine)))
    in_range = abs(np.log2(sizes)) < 112
    for result, (op, weight) in zip(results, {"linear": dense, "affine_linear": affine}.items(), strict=True):
        # Each is judged at its own size, or the largest would hide the rest.
        assert_close(
            (result / sizes).astype(BF16)[in_range], (OPS[op].reference(x, weight) / sizes)[in_range]
        )
        assert np.isinf(result[sizes > 2.0**150]).all()
        assert not result[sizes < 2.0**-150].any()

    spoiled = np.roll(x, 1, axis=0)
    spoiled[9, 5], spoiled[10, 5], spoiled[11] = np.nan, np.inf, 0
    for before, after in zip(results, map(np.asarray, module.both(spoiled, dense, affine)), strict=True):
        assert np.isnan(after[9]).all()
        assert not np.isfinite(after[10]).any()
        assert not after[11].any()
        others = np.delete(after, [9, 10, 11], 0), np.delete(np.roll(before, 1, axis=0), [9, 10, 11], 0)
        assert others[0].tobytes() == others[1].tobytes()


@slow
@pytest.mark.parametrize(
    "layout", [(128, 128, 16, 2, 2), (64, 128, 32, 4, 2), (32, 128, 16, 1, 4), (64, 32, 32, 2, 1)]
)
def test_other_layouts(layout):
    require_device("vulkan")
    cases = {"gated_linear": [{"tokens": 140, "k": 192, "n": 70}]}
    assert_compiled_parity(Compiled(sources_of(cases), [with_layout(EMULATED, *layout)]))


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """A bundle for `-t vulkan`, its stages, and its shaders before and after they were made valid."""
    folder = tmp_path_factory.mktemp("vulkan")
    cases = {
        "linear": [{"tokens": 17, "k": 64, "n": 8}],
        "quantized_matmul": [{"tokens": 17, "k": 256, "n": 8}],
    }
    sources, corrections = sources_of(cases), []

    def recorded(text):
        corrections.append((text, made_valid(text)))
        return corrections[-1][1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(phases, "made_valid", recorded)
        compiled = Compiled(sources, resolve("vulkan"), keep_ir=folder / "ir")
    return compiled.save(folder / "bundle"), folder / "ir", corrections


def test_the_shaders_are_valid(shipped):
    require("spirv-val", None if shutil.which("spirv-val") else "spirv-val is not installed")
    shaders = list(shipped[1].glob("vulkan_coopmat/*cooperative*.spv"))
    assert len(shaders) == 2
    for shader in shaders:
        subprocess.run(["spirv-val", "--target-env", "vulkan1.3", shader], check=True)


def test_iree_alone_still_declares_the_wrong_memory_model_and_unsigned_sums(shipped):
    """When this fails, `compiler.matrix_shaders` may go."""
    ((before, after),) = shipped[2]
    assert [(text in before, text in after) for text in ("Logical Vulkan", "ResultSigned")] == [(0, 1)] * 2


def test_plain_shaders_ask_for_no_matrices(shipped):
    plain = [path.read_bytes() for path in shipped[1].glob("vulkan/*.spv")]
    assert {b"cooperative_matrix" in shader for shader in plain} == {False}


def test_code_without_matrices_is_compiled_and_stored_once(tmp_path, monkeypatch):
    monkeypatch.setenv("QUIREE_CACHE", str(tmp_path / "empty"))
    runs, compile_mlir = [], phases.compile_mlir
    monkeypatch.setattr(phases, "compile_mlir", lambda *given: runs.append(given[1]) or compile_mlir(*given))
    source = entries.from_op(OPS["linear"], {"tokens": 1, "k": 8, "n": 4}, "decode")
    assert len(list(Compiled([source], resolve("vulkan")).save(tmp_path / "bundle").glob("*.vmfb"))) == 1
    assert len(runs) == len({tuple(flags) for flags in runs})


@pytest.fixture
def device(monkeypatch, tmp_path):
    require_device("vulkan")
    monkeypatch.setenv("QUIREE_CACHE", str(tmp_path))
    return open_device("vulkan")


@pytest.mark.parametrize("missing", COOPMAT.matrices.requires)
def test_a_device_that_lacks_anything_gets_plain_vulkan(shipped, device, monkeypatch, missing):
    monkeypatch.setattr(device, "features", device.features.union(COOPMAT.requires) - {missing})
    assert quiree.load(shipped[0], "vulkan").target == "vulkan"
    with pytest.raises(quiree.TargetError, match=f"vulkan:coopmat needs {missing}"):
        quiree.load(shipped[0], "vulkan:coopmat")


def test_a_build_that_the_driver_refuses_gives_way_to_plain_vulkan(shipped, device, monkeypatch):
    if not device.is_software:
        pytest.skip("a GPU may take this build; lavapipe's subgroups are too small")
    monkeypatch.setattr(device, "features", device.features.union(COOPMAT.requires))
    with pytest.warns(UserWarning, match="takes the place of vulkan:coopmat: .*subgroup size 32"):
        assert quiree.load(shipped[0], "vulkan").target == "vulkan"


def test_matrices_are_taken_only_after_a_right_answer(device, monkeypatch, tmp_path):
    class Wrong(EmulatedUnit):
        def multiply_add(self, left, right, sums):
            return sums

    cases = {"linear": [{"tokens": 1, "k": 8, "n": 4}, {"tokens": 17, "k": 8, "n": 4}]}
    wrong = vulkan.with_matrices("vulkan:wrong", Wrong(**dataclasses.asdict(COOPMAT.matrices)))
    right, sources = dataclasses.replace(vulkan.PLAIN, name="vulkan:right"), sources_of(cases)
    bundles = {
        variant: Compiled(sources, [variant, vulkan.PLAIN]).save(tmp_path / str(at))
        for at, variant in enumerate([right, wrong])
    }
    assert quiree.load(bundles[right]).target == right.name
    assert quiree.load(bundles[right], "vulkan:plain").target == "vulkan"
    with pytest.warns(UserWarning, match="plain Vulkan takes the place of vulkan:wrong: .* wrong answer"):
        assert quiree.load(bundles[wrong], "vulkan").target == "vulkan"
    with pytest.raises(quiree.CheckError):
        quiree.load(bundles[wrong], "vulkan:wrong")


def test_features_come_from_the_description(monkeypatch):
    description = (
        "name: A GPU\nfeatures: subgroupSizeControl=yes cooperativeMatrix=yes shaderBFloat16Type=no\n"
        "cooperative_matrix: stages=0x00000020 property_rows=4\n"
        "subgroup: size=64 minSubgroupSize=32 maxSubgroupSize=64 requiredSubgroupSizeStages=0x00000030\n"
    )
    monkeypatch.setattr(hardware, "matrix_features", lambda name: {f"matrices of {name}"})
    always = {"subgroupSizeControl", "cooperativeMatrix"}
    assert hardware.vulkan_features(description) == {*always, "subgroup32", "subgroup64", "matrices of A GPU"}
    assert hardware.vulkan_features(description.replace("0x00000030", "0x00000010")) == always
