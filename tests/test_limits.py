"""Input past a limit is refused before any work, and the docs state each limit."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import quiree
from checkpoints import FIXTURES
from commands import quiree_command
from quiree.compiler import entries, layers, models
from quiree.ops.op import OPS
from quiree.runtime import files, limits, tensor_files


@pytest.fixture
def no_work(monkeypatch):
    for module, name in ((entries, "trace"), (layers, "trace"), (models, "_weights")):
        monkeypatch.setattr(module, name, lambda *_, **__: pytest.fail("the work began"))


def test_the_docs_state_each_limit():
    page = (Path(__file__).parents[1] / "docs/limits.md").read_text()
    values = [f"{value:,}" for name, value in vars(limits).items() if name.startswith("MAX_")]
    values += [f"{files.MAX_TEXT_BYTES >> 20} MiB", f"{tensor_files.MAX_HEADER_BYTES:,} bytes"]
    assert [value for value in values if f"| {value} |" not in page] == []


@pytest.mark.usefixtures("no_work")
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            ["linear", "k=8", "n=8", f"tokens={','.join(map(str, range(1, 34)))}"],
            "33 buckets; the limit is 32",
        ),
        (["linear", "k=32768", "n=32768", "dtype=f32"], "under 4 GiB"),
        (["many.toml"], "10001 entries; the limit is 10000"),
        (["large.toml"], "larger than the limit of 64 MiB"),
        (["model", "context=4194305"], "context is 4194305; the limit is 4194304"),
        (["model", "sequences=4097"], "sequences is 4097; the limit is 4096"),
        (["model", "pages=1048576"], "a layer's cache is"),
    ],
)
def test_compile_refuses_at_once(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    config = Path(shutil.copytree(FIXTURES / "checkpoint-1", "model"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 10**12}))
    Path("many.toml").write_text("".join(f"entries.e{at}.op = 'linear'\n" for at in range(10_001)))
    with Path("large.toml").open("wb") as sparse:
        sparse.truncate(files.MAX_TEXT_BYTES + 1)
    ended = quiree_command("compile", *words, "-o", "out")
    assert (ended.status, message in ended.err) == (2, True), ended.err


@pytest.mark.usefixtures("no_work")
def test_a_model_with_too_many_projections(monkeypatch, tmp_path):
    monkeypatch.setattr(layers, "MAX_ENTRIES", 6)
    ended = quiree_command("compile", FIXTURES / "checkpoint-1", "--layers", "*", "-o", tmp_path)
    assert "7 entries; the limit is 6" in ended.err


def test_a_huge_value_of_any_ops_parameter_is_refused_or_costs_nothing(monkeypatch):
    def stop(*_, **__):
        raise quiree.ArgumentError("it would be traced")

    monkeypatch.setattr(entries, "trace", stop)
    for op in OPS.values():
        for name in entries.op_parameters(op):
            with pytest.raises(quiree.ArgumentError):
                entries.from_op(op, dict(op.cases[0]) | {name: 10**30})


def test_every_builtin_case_is_within_the_limits():
    for _, parameters in entries.builtin_cases(full=True).values():
        limits.check_parameters(parameters)


def test_a_symbolic_shape_is_refused():
    """IREE would not check it, and has given wrong answers with one."""
    example = jax.ShapeDtypeStruct(jax.export.symbolic_shape("tokens, 4"), np.float32)
    with pytest.raises(quiree.ArgumentError, match=r"x has the symbolic shape \(tokens, 4\).*buckets"):
        quiree.compile(lambda x: x + 1, example)
