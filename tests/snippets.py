"""Runs the fenced blocks of a Markdown page in order, as a reader would. docs/extending.md has the rules."""

import contextlib
import doctest
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from checkpoints import tiny_model
from commands import quiree_command
from quiree.ops.op import OPS
from quiree.runtime.errors import TargetError
from quiree.targets.catalog import first_that_runs
from requirements import FULL

CHECKOUT = Path(__file__).parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

ENVIRONMENT = {
    "JAX_NUM_CPU_DEVICES": "8",
    "HF_HUB_OFFLINE": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    # A reader may have no Vulkan driver, and lavapipe would double the time.
    **({} if FULL else {"VK_ICD_FILENAMES": os.devnull, "VK_DRIVER_FILES": os.devnull}),
}

_BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
_MARKER = re.compile(r"# needs (\S+)")
_FILE_NAME = re.compile(r"# ([\w-]+\.\w+)\n")
_SHELLS = ("console", "sh", "bash")


@dataclass(frozen=True)
class Step:
    """One command, or one block of anything else."""

    page: Path
    line: int
    language: str
    text: str

    @property
    def makes_an_environment(self):
        return "-m venv" in self.text


def steps_of(page):
    content = page.read_text(encoding="utf-8")
    for block in _BLOCK.finditer(content):
        language, line = block[2], content.count("\n", 0, block.start(3)) + 1
        text = re.sub(rf"(?m)^{block[1]}", "", block[3])
        if language not in _SHELLS:
            yield Step(page, line, language, text)
            continue
        prompt = r"\$ " if language == "console" else ""
        for command in re.finditer(rf"(?m)^{prompt}((?:.*\\\n)*.+)", text):
            yield Step(
                page, line + text.count("\n", 0, command.start()), "sh", command[1].replace("\\\n", "")
            )


def _runs_here(target):
    """Only absent hardware is an excuse, so a name that is not a target's raises."""
    with contextlib.suppress(TargetError):
        return bool(first_that_runs(target))
    return False


def _is_left_out(step):
    return step.makes_an_environment or not all(map(_runs_here, _MARKER.findall(step.text)))


def _run_command(command):
    words = shlex.split(command, comments=True)
    output = Path(words[-1]) if words[-2:-1] == [">"] else None
    if words[0] == "quiree" and not re.search(r"[|&;$]", command):
        ended = quiree_command(*words[1 : -2 if output else None])
        assert ended.status == 0, f"exit status {ended.status}\n{ended.out}{ended.err}"
        if output:
            output.write_text(ended.out, encoding="utf-8")
    else:
        ended = subprocess.run(["bash", "-ec", command], capture_output=True, text=True, check=False)
        assert ended.returncode == 0, f"exit status {ended.returncode}\n{ended.stdout}{ended.stderr}"


def _run_step(step, names):
    if named := _FILE_NAME.match(step.text):
        Path(named[1]).write_text(step.text, encoding="utf-8")
    if step.language == "sh":
        _run_command(step.text)
    elif step.language == "python":
        exec(compile("\n" * (step.line - 1) + step.text, step.page, "exec"), names)
    elif step.language == "pycon":
        test, printed = (
            doctest.DocTestParser().get_doctest(step.text, names, "", str(step.page), step.line),
            [],
        )
        assert not doctest.DocTestRunner().run(test, out=printed.append, clear_globs=False).failed, "".join(
            printed
        )
        names.update(test.globs)


def run_steps(page, names):
    """In the current folder. Returns the steps that ran."""
    steps = [step for step in steps_of(page) if not _is_left_out(step)]
    with mock.patch.dict(OPS):  # A page may define an op.
        for step in steps:
            try:
                _run_step(step, names)
            except Exception as error:
                raise AssertionError(f"{page}:{step.line}: {step.text}\n{error}") from error
    return steps


_readme_names = {"__name__": "__main__"}


def start(folder):
    """Runs the README, whose files and names every page starts from."""
    home = folder / "README"
    # A folder comes before the Hub. Its projections all have one shape, and so compile once.
    sizes = {"hidden_size": 576, "intermediate_size": 576, "num_attention_heads": 9, "num_key_value_heads": 9}
    tiny_model(home / MODEL, num_hidden_layers=1, max_position_embeddings=512, **sizes)
    with contextlib.chdir(home):
        return run_steps(CHECKOUT / "README.md", _readme_names)


def run_page(folder, page):
    with contextlib.chdir(shutil.copytree(folder / "README", folder / page.name, symlinks=True)):
        return run_steps(page, dict(_readme_names))


def run_program(path):
    runpy.run_path(str(path), run_name="__main__")
