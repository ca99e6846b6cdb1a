"""Metal and ROCm builds, which need no device to compile."""

import re
from unittest import mock

import pytest

import harness
import quiree
from commands import quiree_command
from quiree.compiler.bundling import Compiled
from quiree.ops.op import OPS
from quiree.runtime import devices, hardware, loading
from quiree.runtime.bundle import Bundle
from quiree.targets import catalog
from quiree.targets.catalog import VARIANTS, resolve

# The kernels that differ most between back ends. `quiree parity --full` builds them all.
SAMPLE = ("affine_linear", "quantized_matmul", "ragged_paged_attention", "kv_cache_update")


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    sources = [source for name in SAMPLE for source in harness.op_sources(OPS[name], OPS[name].cases[:1])]
    return Compiled(sources, resolve(["metal", "rocm:gfx942"])).save(tmp_path_factory.mktemp("gpus"))


@pytest.mark.parametrize("target", ["metal", "rocm:gfx942"])
def test_every_op_with_a_simt_kernel_has_it(target):
    assert [
        name for name in OPS if VARIANTS["vulkan"].kernels(name) and not VARIANTS[target].kernels(name)
    ] == []


def test_builds_hold_metal_source_and_amd_code(bundle):
    opened = Bundle(bundle)
    metal, rocm = opened.manifest.builds
    assert b"#include <metal_stdlib>" in opened.read(metal.file)
    assert re.search(rb"\x7fELF.*amdhsa\.kernels.*amdhsa[\w-]*gfx942", opened.read(rocm.file), re.DOTALL)
    for build in (metal, rocm):
        assert all(choice.kernels for choices in build.choices.values() for choice in choices)


def test_without_a_device_they_are_reported_as_not_run(bundle):
    absent = quiree.TargetError("no device")
    with mock.patch.object(loading, "open_device", side_effect=absent):
        finished = quiree_command("parity", bundle)
    assert finished.status == 3
    assert "metal: not run; source generated: no device" in finished.out
    assert "rocm:gfx942: not run; compiled only: no device" in finished.out


def amd_gpu(architecture):
    """As IREE's HIP driver describes one."""
    features = hardware.rocm_features(
        f"- gpu-compute-capability: 9.4\n- gpu-arch-name: {architecture}:xnack-"
    )
    return devices.Device("rocm", "Radeon", mock.Mock(), features)


def test_an_amd_gpu_gets_only_its_own_architecture(bundle):
    with mock.patch.object(catalog, "open_device", return_value=amd_gpu("gfx90a")):
        assert [variant.name for variant in resolve("rocm")] == ["rocm:gfx90a"]
    with (
        mock.patch.object(loading, "open_device", return_value=amd_gpu("gfx90a")),
        pytest.raises(quiree.TargetError, match="rocm:gfx942 needs gfx942, which this Radeon lacks"),
    ):
        quiree.load(bundle, target="rocm")
