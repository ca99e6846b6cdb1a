"""Bundles for TPUs: the emulation, and the artifacts, which run here as exports for the CPU."""

import dataclasses
import shutil
from unittest import mock

import jax
import numpy as np
import pytest

import quiree
from commands import quiree_command
from quiree import ops
from quiree.compiler import builtin, entries
from quiree.compiler.bundling import Compiled
from quiree.ops.op import OPS
from quiree.runtime import tpu
from quiree.runtime.bundle import Bundle
from quiree.targets.catalog import VARIANTS
from quiree.targets.tpu import QUICK_CASES

X = np.random.default_rng(0).standard_normal((11, 8), np.float32)


def test_plain_parity_emulates_each_kind_of_kernel_and_says_so():
    few = {"argmax_rows[few]": (OPS["argmax_rows"], {})}
    with (
        mock.patch.object(builtin, "DRIVERS", {"tpu": ""}),
        mock.patch.object(entries, "builtin_cases", return_value=few),
    ):
        rows = quiree_command("parity", "--json").json["rows"]
        printed = quiree_command("parity").out
    assert {(row["entry"], row["status"], row["emulated"]) for row in rows} == {
        *((name, "pass", True) for name in QUICK_CASES),
        ("argmax_rows[few]", "not run", False),
    }
    assert "pass exact emulated" in printed
    assert "5 passed and 0 failed, on CPU (emulated; not run on TPU hardware); 1 not run" in printed


@pytest.fixture(scope="module")
def rebuilt(tmp_path_factory):
    """From a bundle for the CPU, so from StableHLO alone."""

    def scaled_codes(x):
        return ops.quantize_kv_int8(2 * x)

    folder = tmp_path_factory.mktemp("tpu")
    quiree.compile(scaled_codes, X).save(folder / "old")
    assert (
        quiree_command("compile", folder / "old", "-t", "tpu", "-t", "cpu", "-o", folder / "new").status == 0
    )
    return folder / "new"


def test_a_rebuild_has_an_artifact_with_mosaic_kernels_for_each_generation(rebuilt):
    builds = [build for build in Bundle(rebuilt).manifest.builds if build.target == "tpu"]
    assert sorted(build.variant for build in builds) == ["tpu:v5e", "tpu:v5p", "tpu:v6e", "tpu:v7"]
    for build in builds:
        exported = jax.export.deserialize(bytearray((rebuilt / build.exports["scaled_codes"]).read_bytes()))
        assert exported.platforms == ("tpu",)
        assert "tpu_custom_call" in exported.mlir_module()
    printed = quiree_command("inspect", rebuilt, "-t", "tpu:v7").out
    assert "quantize_kv_int8: tuned kernel quantize_int8" in printed
    assert "not run on TPU hardware" in printed


def test_the_emulation_is_loaded_only_on_request_and_with_a_warning(rebuilt):
    real = quiree.load(rebuilt)
    assert real.target.startswith("cpu")
    with pytest.warns(UserWarning, match="emulated on the CPU"):
        emulated = quiree.load(rebuilt, target="tpu")
    np.testing.assert_array_equal(emulated.scaled_codes(X)[0], real.scaled_codes(X)[0])


def test_parity_finds_a_damaged_artifact(rebuilt, tmp_path):
    copy = shutil.copytree(rebuilt, tmp_path / "copy")
    next(copy.glob("*.jaxexport")).write_bytes(b"")
    assert "jaxexport is damaged" in quiree_command("parity", copy).err


@pytest.fixture(scope="module")
def for_the_cpu(tmp_path_factory):
    """A TPU's bundle whose artifacts JAX's CPU can run."""

    def append(x, cache, at):
        return 2 * x, jax.lax.dynamic_update_slice(cache, x[:1], (at, 0))

    sources = [
        entries.from_op(OPS["quantize_kv_int8"], {"tokens": [2, 4], "dim": 8, "dtype": "f32"}),
        entries.from_function(append, (X, np.zeros((4, 8), np.float32), 0), donate=1),
    ]
    variant = dataclasses.replace(VARIANTS["tpu:v6e"], platform="cpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUIREE_CACHE", str(tmp_path_factory.mktemp("cache")))  # Its name is a real variant's.
        return Compiled(sources, [variant]).save(tmp_path_factory.mktemp("exported"))


def pretend_tpu(monkeypatch, kind):
    devices = [tpu.Tpu(jax.devices("cpu")[0], kind)]
    monkeypatch.setattr(tpu, "attached", lambda: devices)


def test_where_jax_sees_a_tpu_parity_checks_the_artifacts(for_the_cpu, monkeypatch):
    pretend_tpu(monkeypatch, "TPU v6 lite")
    with mock.patch("quiree.runtime.module.Executable", side_effect=AssertionError("the VMFB was loaded")):
        report = quiree_command("parity", for_the_cpu, "-t", "tpu", "--json").json
    assert {(row["status"], row["emulated"], row["reason"]) for row in report["rows"]} == {
        ("pass", False, None)
    }
    assert report["devices"] == {"tpu:v6e": "TPU v6 lite"}


def test_a_module_on_a_tpu_takes_the_usual_calls(for_the_cpu, monkeypatch):
    pretend_tpu(monkeypatch, "TPU v6 lite")
    module = quiree.load(for_the_cpu)
    x, cache, out = X.copy(), module.put(np.zeros((4, 8), np.float32)), np.empty_like(X)
    run = module.append.prepare(x, cache, 2, out=(out, cache))
    x += 1
    assert run()[1] is cache
    np.testing.assert_array_equal(out, 2 * x)
    np.testing.assert_array_equal(cache, [[0] * 8, [0] * 8, x[0], [0] * 8])

    doubled, _ = module.append(X, cache, 0)
    np.testing.assert_allclose(module.quantize_kv_int8(doubled)[1], np.abs(2 * X).max(1) / 127, rtol=1e-6)
    with pytest.raises(quiree.ArgumentError, match="x has shape"):
        module.quantize_kv_int8(X[:, :5])
    with pytest.raises(quiree.TargetError, match="no tpu://1"):
        quiree.load(for_the_cpu, target="tpu://1")


def test_a_tpu_of_another_generation_is_refused_and_not_emulated(for_the_cpu, monkeypatch):
    pretend_tpu(monkeypatch, "TPU v5 lite")
    with pytest.raises(quiree.TargetError, match="tpu:v6e is for another generation than this TPU v5 lite"):
        quiree.load(for_the_cpu, target="tpu")


@pytest.mark.parametrize("target", ["tpu", "cpu"])
def test_an_export_is_for_one_generation(target):
    with pytest.raises(quiree.ArgumentError, match="expected one of tpu:v6e"):
        quiree.export_tpu(ops.to_fp8, X, target=target)
