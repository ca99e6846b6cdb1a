"""The base install, from a wheel, in an environment that has neither JAX nor IREE's compiler."""

import contextlib
import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from commands import python, quiree_command

CHECKOUT = Path(__file__).parents[1]
DEPLOY = CHECKOUT / "examples" / "deploy.py"


def base_distributions(distribution):
    for requirement in map(Requirement, distribution.requires or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            yield (needed := metadata.distribution(requirement.name))
            yield from base_distributions(needed)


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
    for distribution in base_distributions(metadata.Distribution.at(*packages.glob("*.dist-info"))):
        for file in distribution.files:
            link = packages / file
            if file.parts[0] != ".." and file.locate().exists() and not link.is_symlink():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file.locate())
    (command,) = re.findall(r"quiree (compile .*)", DEPLOY.read_text(encoding="utf-8"))
    with contextlib.chdir(root):
        assert quiree_command(*command.split()).status == 0
    return lambda program, *words: python(program, *words, executable=root / "env/bin/python", cwd=root)


COMMAND = "from quiree.cli import main; main()"


def test_it_lacks_jax_and_the_compiler(environment):
    for name in ("jax", "iree.compiler"):
        assert "ModuleNotFoundError" in environment(f"import {name}").err


def test_the_wheel_holds_every_source_and_data_file_and_no_other(environment):
    program = """
    import importlib.metadata, quiree.testing
    print(*(file for file in importlib.metadata.files("quiree") if file.parts[0] == "quiree"))
    """
    source = CHECKOUT / "src"
    expected = {
        str(Path(folder, name).relative_to(source))
        for folder, _, names in os.walk(source, followlinks=True)
        for name in names
        if not name.endswith(".pyc")
    }
    assert set(environment(program).out.split()) == expected


def test_a_bundle_loads_and_answers(environment, target):
    ended = environment(DEPLOY.read_text(encoding="utf-8"), "projection", target)
    assert ended.out.startswith(f"5 runs on {target}"), ended.err
    assert environment(COMMAND, "parity", "projection", "-t", target).status == 0


def test_the_commands_that_only_report_work(environment):
    assert "tuned kernel" in environment(COMMAND, "inspect", "projection").out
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
