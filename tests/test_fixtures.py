"""What the first release wrote still opens, passes parity and rebuilds."""

import json

import numpy as np
import pytest

import quiree
from checkpoints import FIXTURES, decode
from commands import quiree_command
from quiree.runtime.bundle import IREE_VERSION
from quiree.runtime.devices import open_device
from quiree.runtime.dtypes import BF16, I32

BUNDLE, CHECKPOINT = FIXTURES / "bundle-1", FIXTURES / "checkpoint-1"
LAYER = "model.layers.0.self_attn.k_proj"


def assert_right(bundle, target):
    report = quiree_command("parity", bundle, "-t", target, "--json")
    assert (report.status, {row["entry"] for row in report.json["rows"]}) == (0, {"project", "write", LAYER})

    module, weight = quiree.load(bundle, target=target), quiree.open_checkpoint(CHECKPOINT).affine(LAYER)
    x = np.eye(64, dtype=BF16)[:3]
    for y in (module[LAYER](x), module.project(x, module.put(weight))):
        np.testing.assert_allclose(np.asarray(y).astype(float), decode(weight).T[:3], atol=2e-3)

    rows, cache, count = np.ones((3, 2, 8), BF16), module.put(np.zeros((8, 2, 8), BF16)), np.array([1], I32)
    assert module.write(rows, np.array([[5, 0], [0, 0], [3, 0]], I32), cache, count) is cache
    assert np.asarray(cache).mean((1, 2)).tolist() == [0] * 5 + [1] * 3
    with pytest.raises(quiree.ArgumentError, match="kv_cache_start=8"):
        module.write(rows, np.array([[8, 0], [0, 0], [3, 0]], I32), cache, count)


def test_the_bundle_runs_as_it_is(target):
    if json.loads((BUNDLE / "manifest.json").read_text())["iree"] != IREE_VERSION:
        with pytest.raises(quiree.BundleError, match="rebuild it"):
            quiree.load(BUNDLE)
    elif target == "vulkan" or (target == "cpu" and "x86_64" in open_device("cpu").features):
        assert_right(BUNDLE, target)
    else:
        pytest.skip("the bundle has builds for x86-64 and Vulkan")


def test_the_bundle_rebuilds(target, tmp_path):
    assert "kv_cache: donated bf16[8,2,8]" in quiree_command("inspect", BUNDLE).out
    assert quiree_command("compile", BUNDLE, "-t", target, "-o", tmp_path).status == 0
    assert_right(tmp_path, target)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    ended = quiree_command("compile", CHECKPOINT, "tokens=1", "sequences=1", "context=16", "-o", folder)
    assert ended.status == 0, ended.err
    return folder


def test_the_checkpoint_compiles_and_passes_parity(model):
    assert quiree_command("parity", model).status == 0


def test_a_prompt_file_gives_what_its_text_does(model, tmp_path, monkeypatch):
    text, file, asked = "w2 w3\ncafé w4", tmp_path / "my prompt.txt", []
    generate = quiree.Model.generate
    monkeypatch.setattr(quiree.Model, "generate", lambda *a, **k: asked.append(a[1]) or generate(*a, **k))
    file.write_text(text + "\n", encoding="utf-8-sig", newline="\r\n")
    ended = quiree_command("generate", model, "-p", text, "--prompt-file", file, "--max-tokens", 4, "--json")
    typed, saved = ended.json["completions"]
    assert (ended.status, asked, saved) == (0, [[text, text]], typed)

    file.write_text(text, encoding="utf-16")
    for words, message in ((["--prompt-file", file], "save it as UTF-8"), ([], "give a prompt")):
        ended = quiree_command("generate", model, *words)
        assert (ended.status, message in ended.err) == (2, True)
