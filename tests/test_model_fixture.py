"""A whole model that the first release compiled still loads, gives the same tokens and rebuilds."""

import json

import pytest

import quiree
from checkpoints import FIXTURES
from commands import quiree_command
from quiree.runtime.bundle import IREE_VERSION
from quiree.runtime.devices import open_device

# Two layers in 4 bits, with buckets of 1 and 4 tokens and pages of 8.
MODEL = FIXTURES / "model-1"
# As that release answered. Each token leads the next likeliest by far more than rounding.
PROMPTS = ["w26 w14 w25 w11 w9 w25", [9, 22, 12]]
ANSWERS = [[31, 29, 15, 31, 2, 14], [14, 16, 15, 2, 19, 0]]


def assert_right(folder):
    model = quiree.load_model(folder, target="cpu")
    assert [answer.tokens for answer in model.generate(PROMPTS, max_tokens=6)] == ANSWERS
    assert "".join(model.stream(PROMPTS[0], max_tokens=3)) == "w31 w29 w15"
    report = quiree_command("parity", folder, "-t", "cpu", "--json")
    assert (report.status, {row["entry"] for row in report.json["rows"]}) == (0, {"step", "head", "layers"})


def test_the_model_runs_as_it_is():
    if json.loads((MODEL / "manifest.json").read_text())["iree"] != IREE_VERSION:
        with pytest.raises(quiree.BundleError, match="rebuild it"):
            quiree.load_model(MODEL)
    elif "x86_64" in open_device("cpu").features:
        assert_right(MODEL)
    else:
        pytest.skip("the bundle has a build for x86-64")


def test_the_model_rebuilds(tmp_path):
    ended = quiree_command("compile", MODEL, "-t", "cpu", "-o", tmp_path)
    assert ended.status == 0, ended.err
    assert_right(tmp_path)
