"""Real installs outside the checkout, from a package index. They need uv, and QUIREE_TEST_FULL."""

import os
import shutil
import subprocess
import sys

import pytest

from checkpoints import tiny_model
from requirements import require, slow
from snippets import CHECKOUT, steps_of

INSTALL, TEST = (step.text for step in steps_of(CHECKOUT / "README.md") if step.makes_an_environment)


def run(*words, cwd):
    environment = os.environ | {"QUIREE_CACHE": str(cwd / "cache")}
    ended = subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, f"{words}\n{ended.stdout}{ended.stderr}"
    return ended.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A wheel, an sdist, and a bundle from this environment's compiler."""
    require("uv", None if shutil.which("uv") else "uv is not installed")
    folder = tmp_path_factory.mktemp("built")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-d", folder], cwd=CHECKOUT, check=True)
    shapes = ["tokens=1,4", "k=128", "n=9", "dtype=f32"]
    run(sys.executable, "-m", "quiree.cli", "compile", "affine_linear", *shapes, "-o", "bundle", cwd=folder)
    return folder


@slow
@pytest.mark.parametrize(("form", "python"), [("*.whl", "3.13"), ("*.tar.gz", "3.12"), ("git", "3.11")])
def test_the_base_install_runs_a_bundle_and_the_extras_do_the_main_job(built, tmp_path, form, python):
    url = f"git+{CHECKOUT.as_uri()}" if form == "git" else next(built.glob(form)).as_uri()
    run("uv", "venv", "--python", python, "env", cwd=tmp_path)
    quiree = tmp_path / "env/bin/quiree"

    run("uv", "pip", "install", "--python", "env", f"quiree @ {url}", cwd=tmp_path)
    assert "jax" not in run("uv", "pip", "freeze", "--python", "env", cwd=tmp_path)
    assert "1 passed and 0 failed" in run(quiree, "parity", built / "bundle", cwd=tmp_path)
    run("env/bin/python", CHECKOUT / "examples/deploy.py", built / "bundle", cwd=tmp_path)

    run("uv", "pip", "install", "--python", "env", f"quiree[compile,models] @ {url}", cwd=tmp_path)
    run(quiree, "quantize", tiny_model(tmp_path / "dense", num_hidden_layers=1), "-o", "4bit", cwd=tmp_path)
    run(quiree, "compile", "4bit", "tokens=4", "sequences=1", "-o", "model", cwd=tmp_path)
    assert "3 passed and 0 failed" in run(quiree, "parity", "model", cwd=tmp_path)
    assert "w" in run(quiree, "generate", "model", "--prompt", "w2 w3", "--max-tokens", "4", cwd=tmp_path)


@slow
def test_the_readmes_first_command_works_in_a_fresh_clone(tmp_path):
    run("git", "clone", "-q", CHECKOUT, "clone", cwd=tmp_path)
    assert " 0 failed" in run("bash", "-c", INSTALL, cwd=tmp_path / "clone")


def test_ci_runs_the_readmes_test_command():
    assert TEST in (CHECKOUT / ".ci/run").read_text(encoding="utf-8").splitlines()
