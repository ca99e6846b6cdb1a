"""Saving, loading and rebuilding bundles, and refusing damaged ones."""

import json
import os
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import quiree
from checkpoints import folder_bytes, reseal
from commands import python, quiree_command
from quiree import ops
from quiree.compiler import iree_compile
from quiree.ops.draw import Draw
from quiree.runtime import bundle as bundles
from quiree.runtime import loading
from quiree.runtime.devices import open_device
from quiree.runtime.dtypes import BF16, F32
from quiree.targets import store

DRAW = Draw(5)
X, NORM, WEIGHT = DRAW.uniform((3, 64), BF16), DRAW.uniform([64], BF16), DRAW.affine((24, 64), BF16, 4, 64)


def block(x, norm, weight):
    return jax.nn.relu(ops.affine_linear(x * norm, weight))


def compile_block(**options):
    return quiree.compile(block, X, NORM, WEIGHT, buckets=[1, 8], **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return compile_block(targets=["cpu", "vulkan", "cuda"]).save(
        tmp_path_factory.mktemp("saved") / "my block"
    )


@pytest.fixture
def copy(saved, tmp_path):
    return Path(shutil.copytree(saved, tmp_path / "copy"))


def assert_right(module):
    np.testing.assert_allclose(
        np.asarray(module.block(X, NORM, WEIGHT)).astype(F32), block(X, NORM, WEIGHT).astype(F32), atol=0.02
    )


def test_a_saved_function_runs_on_each_target(saved, target):
    module = quiree.load(saved, target=target.upper())
    assert (module.target.partition(":")[0], list(module)) == (target, ["block"])
    assert_right(module)


def test_with_no_target_a_software_vulkan_driver_is_the_last_choice(saved, target):
    chosen = quiree.load(saved).target.partition(":")[0]
    assert not open_device(chosen).is_software
    assert chosen != "cpu" or target == "cpu" or open_device(target).is_software


def test_the_same_inputs_give_the_same_bytes(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("QUIREE_CACHE", str(tmp_path / "empty"))
    assert folder_bytes(
        compile_block(targets=["cuda", "cpu", "vulkan"]).save(tmp_path / "again")
    ) == folder_bytes(saved)


def test_a_bundle_holds_neither_its_examples_nor_this_machines_paths(saved):
    secrets = [
        X.tobytes()[:32],
        WEIGHT.packed.tobytes()[:32],
        os.fsencode(Path(__file__).parent),
        os.fsencode(saved.parent),
    ]
    assert [
        name for name, content in folder_bytes(saved).items() for secret in secrets if secret in content
    ] == []


def test_plain_vulkan_shaders_assume_no_subgroup_size(tmp_path):
    """One device can't show this, as a wrong size corrupts reductions only on the others."""
    reduce = quiree.compile(
        lambda x: (jax.nn.softmax(x), x.argmax(-1)), np.ones((4, 512), F32), targets="vulkan"
    )
    (build,) = (b for b in bundles.Bundle(reduce.save(tmp_path)).manifest.builds if b.variant == "vulkan")
    # SPIR-V's magic number, the rest of its header, then each OpCapability.
    declared = re.findall(
        rb"\x03\x02\x23\x07.{16}((?:\x11\0\x02\0.{4})+)", (tmp_path / build.file).read_bytes(), re.S
    )
    capabilities = set(np.frombuffer(b"".join(declared), "<u4")[1::2].tolist())
    shader, subgroup_operations = 1, range(61, 69)
    assert (shader in capabilities, capabilities.intersection(subgroup_operations)) == (True, set())


def test_a_cache_hit_does_not_run_iree_and_a_damaged_entry_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("QUIREE_CACHE", str(tmp_path))
    runs, run = [], iree_compile.subprocess.run
    monkeypatch.setattr(iree_compile.subprocess, "run", lambda *a, **k: runs.append(a) or run(*a, **k))

    def runs_iree():
        runs.clear()
        assert np.asarray(quiree.jit(lambda x: x + 1)(np.float32(2))).item() == 3
        return bool(runs)

    assert (runs_iree(), runs_iree()) == (True, False)
    for entry in (tmp_path / "compiled").iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert runs_iree()


def test_the_cache_drops_only_its_own_least_used_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("QUIREE_CACHE", str(tmp_path))
    monkeypatch.setattr(store, "MAX_BYTES", 2500)
    folder, noise = tmp_path / "compiled", np.random.default_rng(0).bytes
    used, unused, new, too_large = (letter * 64 for letter in "abcd")
    store.put(used, noise(1000))
    store.put(unused, noise(1000))
    (folder / "mine.vmfb").write_bytes(bytes(3000))
    for age, name in enumerate(("mine.vmfb", used, unused)):
        os.utime(folder / name, (age, age))
    store.get(used)
    store.put(new, noise(1000))
    store.put(too_large, noise(3000))
    assert {path.name for path in folder.iterdir()} == {used, new, "mine.vmfb"}


def test_another_iree_compiler_in_the_environment_is_not_used(tmp_path, monkeypatch):
    (tmp_path / "iree-compile").write_text("#!/bin/sh\necho another version")
    (tmp_path / "iree-compile").chmod(0o700)
    monkeypatch.setenv("IREE_TOOL_PATH", str(tmp_path))
    monkeypatch.setenv("QUIREE_CACHE", str(tmp_path))
    assert np.asarray(quiree.jit(lambda x: x + 1)(np.float32(2))).item() == 3


def test_a_cache_that_cant_be_written_costs_only_time(saved, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("QUIREE_CACHE", str(tmp_path / "file"))
    assert_right(quiree.load(saved, target="cpu"))


def test_saving_replaces_only_a_bundle(copy, tmp_path):
    compiled = compile_block()
    compiled.save(copy)
    assert len(list(copy.glob("*.vmfb"))) == 1
    (copy / "notes.txt").write_text("mine")
    before = folder_bytes(copy)
    for destination in (copy, copy / "notes.txt", tmp_path):
        with pytest.raises(quiree.ArgumentError, match="exists and holds more than a quiree bundle"):
            compiled.save(destination)
    assert folder_bytes(copy) == before


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_earlier_bundle_whole(copy, monkeypatch, failure):
    compiled, before = compile_block(), folder_bytes(copy)

    def fail(*_):
        raise failure

    monkeypatch.setattr(bundles, "_digest", fail)
    with pytest.raises((quiree.Error, KeyboardInterrupt)):
        compiled.save(copy)
    assert (folder_bytes(copy), list(copy.parent.iterdir())) == (before, [copy])


def test_a_damaged_vmfb_is_never_loaded(copy):
    (vmfb,) = copy.glob("cpu*.vmfb")
    vmfb.write_bytes(vmfb.read_bytes()[:-100])
    with pytest.raises(quiree.BundleError, match=f"{vmfb.name} is damaged.*compile it again"):
        quiree.load(copy, target="cpu")


def test_a_manifest_saved_by_windows_still_loads(copy):
    path = copy / "manifest.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert_right(quiree.load(copy, target="cpu"))


def test_a_manifest_cant_name_a_file_outside_its_folder(copy):
    builds = json.loads((copy / "manifest.json").read_text())["builds"]
    reseal(copy, builds=[build | {"file": "../elsewhere.vmfb"} for build in builds])
    with pytest.raises(quiree.ArgumentError, match="not the name of a file directly inside"):
        quiree.load(copy, target="cpu")


def test_a_later_format_asks_for_an_upgrade(copy):
    reseal(copy, format=2)
    with pytest.raises(quiree.BundleError, match=r"format 2.*upgrade"):
        quiree.load(copy)


def test_a_bundle_from_another_iree_is_refused_then_rebuilt(copy, tmp_path):
    reseal(copy, iree="3.9.0")
    with pytest.raises(
        quiree.BundleError, match=r"manifest.json was built for IREE 3.9.0.*quiree compile .*copy"
    ):
        quiree.load(copy)
    assert quiree_command("compile", copy, "-t", "cpu", "-o", copy).status == 0
    assert_right(quiree.load(copy))
    assert quiree_command("parity", copy).status == 0


def test_a_cpu_that_lacks_a_feature_gets_another_build_or_its_name(saved, tmp_path, monkeypatch):
    if "x86_64" not in open_device("cpu").features:
        pytest.skip("these are x86 builds")
    monkeypatch.setattr(open_device("cpu"), "features", frozenset(["x86_64", "sse4.2"]))
    assert (
        quiree_command(
            "compile", saved, "-t", "cpu:x86-64-v2", "-t", "cpu:avx512", "-o", tmp_path / "two"
        ).status
        == 0
    )
    module = quiree.load(tmp_path / "two")
    assert module.target == "cpu:x86-64-v2"
    assert_right(module)
    with pytest.raises(quiree.TargetError, match=r"cpu:avx512 needs .*avx512vnni, which this CPU lacks"):
        quiree.load(tmp_path / "two", target="cpu:avx512")
    with pytest.raises(quiree.TargetError, match=r"has no build for vulkan.*quiree compile .* -t vulkan"):
        quiree.load(tmp_path / "two", target="vulkan")


def test_the_first_load_checks_an_answer_and_later_ones_do_not(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("QUIREE_CACHE", str(tmp_path))
    checks, run_check = [], loading.run_check
    monkeypatch.setattr(loading, "run_check", lambda *a, **k: checks.append(a) or run_check(*a, **k))
    for _ in range(2):
        quiree.load(saved, target="cpu")
    assert len(checks) == 1
    monkeypatch.setattr(open_device("cpu"), "identity", "another driver")
    quiree.load(saved, target="cpu")
    assert len(checks) == 2


PRELUDE = """
    import sys, numpy as np, ml_dtypes, quiree
    bundle, target = sys.argv[1:]
    module, bf16 = quiree.load(bundle, target=target), ml_dtypes.bfloat16
    x, norm = np.ones((3, 64), bf16), np.ones(64, bf16)
    terms = np.ones((24, 1), bf16)
    weight = quiree.AffineWeight(np.full((24, 8), 0x11111111, np.uint32), terms, terms)

    def is_right(module, scale=1):
        return (np.asarray(module.block(x * bf16(scale), norm, weight)) == 128 * scale).all()

    def memory(field):
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if line.startswith(field))
"""


def run(program, saved, target):
    ended = python(PRELUDE + program, saved, target)
    assert (ended.status, ended.err) == (0, "")
    return ended.out


def test_threads_share_a_module_or_have_their_own(saved, target):
    program = """
    from concurrent.futures import ThreadPoolExecutor
    def work(number):
        own = quiree.load(bundle, target=target) if number < 3 else module
        return all(is_right(own, number + 1) for _ in range(200 if target == "cpu" else 25))
    print(list(ThreadPoolExecutor(8).map(work, range(8))))
    """
    assert run(program, saved, target).strip() == str([True] * 8)


def test_a_forked_child_answers_or_recommends_spawn(saved, target):
    program = """
    import os, warnings
    warnings.simplefilter("ignore")
    assert all(is_right(module) for _ in range(100))
    if not os.fork():
        try:
            print(all(is_right(module) for _ in range(100)), flush=True)
        except quiree.TargetError as error:
            print(error, flush=True)
        os._exit(0)
    assert os.wait()[1] == 0
    """
    assert ("True" if target == "cpu" else "'spawn'") in run(program, saved, target)


def test_results_outlive_their_modules_and_memory_stays_flat(saved, target):
    """The peak that `getrusage` gives would be this process's own, which a child inherits."""
    program = """
    def growth(action, count):
        sizes = []
        for rounds in (count // 5, count):
            for _ in range(rounds):
                action()
            sizes.append(memory("VmRSS"))
        return sizes[1] - sizes[0]

    def reload():
        global module
        module = quiree.load(bundle, target=target)
        assert is_right(module)

    kept, resident = module.block(x, norm, weight), module.put(weight)
    module.block.prepare(x, norm, resident)  # Starts the workers, as any slow call may.
    calls, loads, allowed = (100_000, 500, 1 << 20) if target == "cpu" else (200, 25, 16 << 20)
    grown = growth(lambda: module.block(x, norm, resident), calls), growth(reload, loads)
    del module
    print((np.asarray(kept) == 128).all(), max(grown) < allowed or grown)
    """
    assert run(program, saved, target).split() == ["True", "True"]


def test_running_out_of_memory_is_an_error_that_the_process_survives(saved, target):
    if target != "cpu" and not open_device(target).is_software:
        pytest.skip("a limit on the address space does not bound a GPU's memory")
    program = """
    import resource
    assert is_right(module)
    resource.setrlimit(resource.RLIMIT_AS, (memory("VmSize") + (1 << 30), resource.RLIM_INFINITY))
    huge = np.broadcast_to(x[0], (1 << 25, 64))
    for attempt in (module.put, lambda x: module.block(x, norm, weight)) * 2:
        try:
            attempt(huge)
        except quiree.TargetError as error:
            print(str(error).partition(" bytes")[0], is_right(module))
    """
    assert (
        run(program, saved, target).splitlines()
        == [f"can't allocate {size << 25} True" for size in (128, 48)] * 2
    )


def test_a_bundle_that_changes_after_loading_does_not_reach_the_module(copy, target):
    """IREE would map the VMFB, and then die of SIGBUS."""
    program = """
    import pathlib
    for path in pathlib.Path(bundle).iterdir():
        path.write_bytes(b"")
    print(is_right(module))
    """
    assert run(program, copy, target) == "True\n"


def test_a_daemon_thread_may_still_be_calling_at_exit(saved, target):
    program = """
    import threading, time
    def forever():
        while is_right(module):
            pass
    threading.Thread(target=forever, daemon=True).start()
    time.sleep(0.3)
    """
    run(program, saved, target)


def test_a_call_leaves_its_threads_scheduling_as_it_was():
    function, policy = quiree.jit(lambda x: x + 1), os.sched_getscheduler(0)
    assert np.asarray(function(np.zeros(1 << 20, F32))).all()
    assert os.sched_getscheduler(0) == policy


def test_a_device_is_chosen_by_its_number(saved, target):
    assert_right(quiree.load(saved, target=f"{target}://0"))
    with pytest.raises(quiree.TargetError, match=f"there is no {target}://99"):
        quiree.load(saved, target=f"{target}://99")


def test_the_current_folder_is_never_replaced(copy, monkeypatch):
    monkeypatch.chdir(copy)
    with pytest.raises(quiree.ArgumentError, match="holds the current folder"):
        compile_block().save(".")
