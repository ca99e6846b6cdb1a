"""Parity passes the built-in ops, and fails what is wrong."""

import os
import shlex

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quiree
from commands import python, quiree_command
from quiree import ops
from quiree.ops.op import OPS
from quiree.runtime import parity
from quiree.runtime.cases import Outcome
from quiree.runtime.compare import Answer, AnyOf, compare, nmse
from quiree.runtime.dtypes import BF16, F16, F32, I32
from quiree.targets.variant import Variant

CASE = "linear[tokens=8,k=16,n=2048,dtype=bf16]"


def test_every_builtin_case_passes(target):
    ended = quiree_command("parity", "-t", target, "--json")
    assert [row for row in ended.json["rows"] if row["status"] != "pass"] == []
    assert {row["entry"].partition("[")[0] for row in ended.json["rows"]} == set(OPS)
    assert ended.status == 0


@pytest.fixture
def plant(monkeypatch, tmp_path):
    """Gives `linear` a kernel whose f32 result goes through `fault`."""

    def plant(fault):
        def kernel(site, x, weight):
            return fault(x.astype(F32) @ weight.astype(F32).T).astype(x.dtype)

        monkeypatch.setenv("QUIREE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(Variant, "kernels", lambda variant, op: [kernel])

    return plant


def at_one_element(value):
    return lambda y: jnp.where((jnp.arange(8)[:, None] == 5) & (jnp.arange(2048) == 77), value(y), y)


@pytest.mark.parametrize(
    ("fault", "reason", "worst"),
    [
        (lambda y: y * 1.02, "NMSE 0.0004 is not below 6.4e-05", ""),
        (at_one_element(lambda y: jnp.nan), "NaN or infinity is out of place in 1 of", "[5, 77]"),
        (at_one_element(lambda y: y + 0.5), "one element is off", "[5, 77]"),
    ],
    ids=["a wrong kernel", "a NaN", "one bad element"],
)
def test_a_planted_fault_fails_and_its_command_reruns_it(plant, fault, reason, worst):
    plant(fault)
    ended = quiree_command("parity", "-t", "cpu", "--case", CASE)
    assert (
        ended.status,
        "FAIL" in ended.out,
        reason in ended.out,
        f"worst element {worst}" in ended.out,
    ) == (1, True, True, True)
    rerun = quiree_command(*shlex.split(ended.out.partition("rerun: quiree")[2].partition("\n")[0]), "--json")
    assert (rerun.status, {row["entry"] for row in rerun.json["rows"]}) == (1, {CASE})


def test_a_planted_kernel_with_no_fault_passes(plant):
    plant(lambda y: y)
    assert quiree_command("parity", "-t", "cpu", "--case", CASE).status == 0


def test_a_users_function_on_a_wrong_kernel_fails_parity_and_does_not_load(plant, tmp_path):
    plant(lambda y: y[:, ::-1])
    x = jax.ShapeDtypeStruct((4, 8), BF16)
    folder = quiree.compile(lambda x, w: jnp.tanh(ops.linear(x, w)), x, x).save(tmp_path / "wrong")
    ended = quiree_command("parity", folder, "--json")
    assert (ended.status, ended.json["rows"][0]["rerun"].startswith(f"quiree parity {folder} -t cpu:")) == (
        1,
        True,
    )
    for _ in range(2):
        with pytest.raises(quiree.CheckError, match="gives a wrong answer on cpu"):
            quiree.load(folder)


def test_an_empty_result_beside_a_right_one_is_not_a_wrong_answer(tmp_path):
    quiree.compile(lambda x: (x + 1, x[:0]), np.ones((2, 4), F32)).save(tmp_path)
    report = quiree_command("parity", tmp_path, "--json")
    assert (report.status, [row["output"] for row in report.json["rows"]]) == (0, ["result[0]"])


def test_a_target_that_is_missing_never_passes(tmp_path):
    """Both GPU drivers are hidden from these processes."""
    hidden = {"VK_DRIVER_FILES": "/none", "VK_ICD_FILENAMES": "/none", "CUDA_VISIBLE_DEVICES": ""}
    folder, gpu_only = tmp_path / "both", tmp_path / "gpu"
    assert (
        quiree_command("compile", "linear", "k=8", "n=4", "-t", "cpu", "-t", "cuda", "-o", folder).status == 0
    )
    assert quiree_command("compile", folder, "-t", "cuda", "-o", gpu_only).status == 0

    def parity_of(*words):
        return python("from quiree.cli import main; main()", "parity", *words, env=os.environ | hidden)

    listed = parity_of(folder)
    assert (listed.status, "cuda:sm_80: not run; compiled only: no cuda driver" in listed.out) == (0, True)
    assert [
        parity_of(*words).status
        for words in ([folder, "-t", "cuda"], [folder, "-t", "cpu", "-t", "vulkan"], [gpu_only])
    ] == [3, 3, 3]
    builtin = parity_of("--case", "linear[k=8,n=4]")
    assert (builtin.status, "vulkan: not run; no vulkan driver" in builtin.out) == (0, True)
    assert parity_of("-t", "vulkan").status == 3


def test_two_targets_that_are_each_near_the_answer_must_also_be_near_each_other():
    answer, baselines, rows = Answer.of(np.ones(64), F32), {}, []
    for variant, error in (("first", 2.9e-4), ("same side", 2e-4), ("other side", -2.9e-4)):
        actual = np.full(64, 1 + error, F32)
        rows.append(
            parity._judge(
                "entry", variant, Outcome(None, "result", actual, compare(answer, actual)), baselines
            )
        )
    assert [row.status for row in rows] == ["pass", "pass", "fail"]
    assert "from first" in rows[-1].reason


def test_nmse_known_values():
    reference = np.array([1.0, -2, 3])
    assert [
        nmse(reference, reference),
        nmse(reference, 1.01 * reference),
        nmse(np.zeros(3), np.full(3, 0.1)),
    ] == pytest.approx([0, 1e-4, 0.01])


@pytest.mark.parametrize(
    ("reference", "dtype", "actual", "problem"),
    [
        (np.ones(2), F32, np.ones(3, F32), "shape is (3,)"),
        (np.ones(2), F32, np.ones(2, F16), "dtype is float16"),
        (np.ones(0), F32, np.ones(0, F32), "empty"),
        (np.array([np.nan, 1]), F32, np.ones(2, F32), "out of place"),
        (np.array([np.inf, 1]), F32, np.array([-np.inf, 1], F32), "out of place"),
        (np.array([np.nan, np.inf, 1]), F32, np.array([np.nan, np.inf, 1], F32), None),
        (np.array([1e6, 1]), F16, np.array([np.inf, 1], F16), None),
        (np.zeros(2), F32, np.full(2, 0.1, F32), "NMSE 0.01"),
        (np.array([1, 2], I32), I32, np.array([1, 3], I32), "1 of 2 elements differ"),
        (np.array([0.0], F32), F32, np.array([-0.0], F32), "the same bits"),
        (AnyOf(np.array([[1, 2], [1, 3]], I32)), I32, np.array([1, 3], I32), None),
    ],
)
def test_comparison(reference, dtype, actual, problem):
    found = compare(Answer.of(reference, dtype), actual).problem
    assert found is None if problem is None else problem in found


def test_full_adds_cases_and_builds_what_cant_run():
    ended = quiree_command("parity", "--full", "--case", "residual_add", "-t", "cpu", "-t", "metal", "--json")
    statuses = {(row["entry"], row["target"][:3]): row["status"] for row in ended.json["rows"]}
    cases = len(OPS["residual_add"].cases) + len(OPS["residual_add"].more_cases)
    assert list(statuses.values()) == ["pass", "not run"] * cases
