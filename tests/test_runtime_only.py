"""The base install, from a wheel, in an environment that has neither JAX nor IREE's compiler."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from commands import python, quiree_command

CHECKOUT = Path(__file__).parents[1]


def base_distributions(name):
    for requirement in map(Requirement, metadata.requires(name) or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            yield metadata.distribution(requirement.name)
            yield from base_distributions(requirement.name)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Its dependencies are links to the files of those installed here, so that no network is needed."""
    root = tmp_path_factory.mktemp("deployment")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root / "env"], check=True)
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", root], cwd=CHECKOUT, check=True
    )
    (packages,) = (root / "env").glob("lib/python*/site-packages")
    subprocess.run([sys.executable, "-m", "zipfile", "-e", *root.glob("*.whl"), packages], check=True)
    for distribution in base_distributions("quiree"):
        for file in distribution.files:
            link = packages / file
            if file.parts[0] != ".." and file.locate().exists() and not link.is_symlink():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file.locate())
    assert (
        quiree_command(
            "compile",
            "affine_linear",
            "tokens=1,4",
            "k=64",
            "n=9",
            "-t",
            "cpu",
            "-t",
            "vulkan",
            "-t",
            "cuda",
            "-o",
            root / "bundle",
        ).status
        == 0
    )
    return lambda program, *words: python(program, *words, executable=root / "env/bin/python", cwd=root)


COMMAND = "from quiree.cli import main; main()"


def test_it_lacks_jax_and_the_compiler(environment):
    for name in ("jax", "iree.compiler"):
        assert "ModuleNotFoundError" in environment(f"import {name}").err


def test_a_bundle_loads_and_answers(environment, target):
    program = """
    import sys, numpy as np, ml_dtypes, quiree
    module, terms = quiree.load("bundle", target=sys.argv[1]), np.ones((9, 1), ml_dtypes.bfloat16)
    weight = module.put(quiree.AffineWeight(np.full((9, 8), 0x22222222, np.uint32), terms, terms))
    run = module.affine_linear.prepare(np.ones((3, 64), ml_dtypes.bfloat16), weight)
    print(np.asarray(run()).astype(float).mean())
    """
    assert environment(program, target).out.strip() == "192.0"
    assert environment(COMMAND, "parity", "bundle", "-t", target).status == 0


def test_the_commands_that_only_report_work(environment):
    assert "tuned kernel" in environment(COMMAND, "inspect", "bundle").out
    (cpu,) = (row for row in environment(COMMAND, "targets", "--json").json if row["target"] == "cpu")
    assert (cpu["compiles"], cpu["runs"]) == (False, True)


def test_compiling_gives_the_install_command(environment):
    for words in (["parity"], ["ops"], ["compile", "linear", "k=1", "n=1", "-o", "other"]):
        ended = environment(COMMAND, *words)
        assert (ended.status, "pip install '.[compile]'" in ended.err, "Traceback" in ended.err) == (
            2,
            True,
            False,
        )
    assert "pip install '.[compile]'" in environment("import quiree; quiree.jit").err
