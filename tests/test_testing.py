"""`quiree.testing`, as another project's tests use it."""

import os
import subprocess
import sys
from importlib import metadata

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import quiree
from quiree.testing import assert_parity


def test_a_right_function_passes_on_the_target_that_is_named(target):
    def scaled(x, norm):
        return quiree.ops.rms_norm(x, norm) * 3

    report = assert_parity(scaled, jax.ShapeDtypeStruct((2, 32), "f4"), np.ones(32, "f4"), targets=target)
    assert {row.target.partition(":")[0] for row in report.rows if row.status == "pass"} == {target}


def test_a_wrong_answer_at_one_of_the_given_values_fails(monkeypatch):
    from quiree.compiler import stablehlo

    lower = stablehlo.lower

    def miscompiled(function, *specs):
        return lower(lambda x: jnp.where(x == 0.375, 9.0, function(x)), *specs)

    monkeypatch.setattr(stablehlo, "lower", miscompiled)
    with pytest.raises(AssertionError, match=r"on cpu.*worst element \[1\]: expected 0.75, got 9"):
        assert_parity(lambda x: 2 * x, np.float32([0.125, 0.375, 1]), targets="cpu")


def test_a_target_that_did_not_run_is_no_pass():
    absent = "cpu:aarch64" if os.uname().machine == "x86_64" else "cpu:x86-64-v2"
    with pytest.raises(quiree.TargetError, match=f"parity was not checked: {absent} needs"):
        assert_parity(lambda x: x + 1, np.ones(2, "f4"), targets=["cpu", absent])


def test_the_fixture_is_there_only_for_those_who_import_it(tmp_path):
    assert not metadata.distribution("quiree").entry_points.select(group="pytest11")
    (tmp_path / "conftest.py").write_text("from quiree.testing import target")
    (tmp_path / "test_theirs.py").write_text(
        "import sys\ndef test_it(target):\n    assert target == 'cpu' and 'jax' not in sys.modules"
    )
    ended = subprocess.run(
        [sys.executable, "-m", "pytest", "-k", "cpu"],
        cwd=tmp_path,
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert "1 passed, 2 deselected" in ended.stdout
