"""Every command and snippet of the README and the docs runs, and so does every example."""

import functools
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import typer

import snippets
from quiree.cli import app
from requirements import require_oracle
from snippets import CHECKOUT

README, PAGES = CHECKOUT / "README.md", sorted((CHECKOUT / "docs").glob("*.md"))
# test_runtime_only.py and test_sharding.py run these, which need processes of their own.
EXAMPLES = sorted(
    {*(CHECKOUT / "examples").glob("*.py")}
    - {CHECKOUT / "examples" / name for name in ("deploy.py", "two_processes.py")}
)


def file_name(path):
    return path.name


@pytest.fixture(scope="module")
def reader():
    """Calls a function in one other process, since the pages need eight JAX devices and their own folder."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, snippets.ENVIRONMENT):
            pool.submit(os.getpid).result()
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("docs")


@pytest.fixture(scope="module")
def readme(reader, folder):
    return reader(snippets.start, folder)


def test_the_readme_runs(readme):
    assert {step.language for step in readme} == {"sh", "python"}


def has_code(page):
    return any(step.language in ("sh", "python", "pycon") for step in snippets.steps_of(page))


@pytest.mark.parametrize("page", list(filter(has_code, PAGES)), ids=file_name)
def test_the_page_runs(reader, folder, readme, page):
    if not reader(snippets.run_page, folder, page):
        pytest.skip("all its commands need hardware that is not here")


@pytest.mark.parametrize("example", EXAMPLES, ids=file_name)
def test_the_example_finds_its_answer_right(reader, readme, example):
    if "import torch" in example.read_text(encoding="utf-8"):
        require_oracle("torch")
    reader(snippets.run_program, example)


@pytest.mark.parametrize("page", [README, *PAGES], ids=file_name)
def test_commands_in_prose_and_marked_ones_have_real_options(page):
    commands, text = typer.main.get_command(app).commands, page.read_text(encoding="utf-8")
    for name, rest in re.findall(r"(?m)(?:`|^\$ )quiree ([a-z]+)([^`#|\n]*)", text):
        options = {option for p in commands[name].params for option in (*p.opts, *p.secondary_opts)}
        assert set(re.findall(r" (--?[a-z][a-z-]*)", rest)) <= options | {"--help"}, f"quiree {name}{rest}"
    for link in re.findall(r"\]\(([\w./-]+\.md)", text):
        assert (page.parent / link).exists(), link


@pytest.mark.parametrize(
    "block",
    [
        "console\n$ quiree ops\n$ quiree inspect \\\n  nothing",
        "sh\ntrue\nfalse",
        "python\nimport quiree\nquiree.nothing",
        "pycon\n>>> 1 + 1\n3",
    ],
)
def test_a_broken_snippet_fails_unless_its_hardware_is_absent(tmp_path, block):
    run = functools.partial(snippets.run_steps, tmp_path / "page.md", {})
    (tmp_path / "page.md").write_text(f"```{block}\n```\n")
    with pytest.raises(AssertionError, match=r"page\.md:\d"):
        run()
    (tmp_path / "page.md").write_text(f"```{block}  # needs cuda://99\n```\n")
    assert all("#" not in step.text for step in run())
    (tmp_path / "page.md").write_text(f"```{block}  # needs patience\n```\n")
    with pytest.raises(ValueError, match="unknown target"):
        run()
