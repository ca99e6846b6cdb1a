"""Names as people spell them are understood, and any name stays text in MLIR, on disk and on a terminal."""

import io
import json
import re
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import quiree
from checkpoints import FIXTURES, tiny_config, tiny_tensors, write_checkpoint
from commands import quiree_command
from quiree.cli.output import print_json, printable, showing_progress
from quiree.compiler import entries
from quiree.compiler.bundling import Compiled
from quiree.ops.op import OPS
from quiree.runtime.dtypes import F32, I8, U8, parse_dtype
from quiree.runtime.target_names import VARIANT_NAMES
from quiree.targets.catalog import VARIANTS, resolve

ODD = '"}) {sdy.x = sdy.y} @a %b \\22 [/red][bold]:smile: \x1b]0;title\x07\x9b\r\u202e é\n../../z'
STEERING = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]")
BUNDLE = FIXTURES / "bundle-1"


def test_any_name_stays_text(tmp_path):
    """Among them are IREE's own symbols, a file of the bundle, and names that differ only in case."""
    names = [ODD, "main", "MAIN", "_pack_0", "__init", "hal", "../manifest", "7", "模型", "x" * 300]
    sources = [
        entries.from_function(lambda d, n=n: {ODD: d[ODD] + n}, [{ODD: np.zeros(2, I8)}], name=name)
        for n, name in enumerate(names, 1)
    ]
    folder = tmp_path / "a [red] é"
    Compiled(sources, resolve("cpu"), keep_ir=tmp_path / "ir").save(folder)
    assert {path.name for path in tmp_path.iterdir()} == {folder.name, "ir"}
    assert all(re.fullmatch(r"[\w-]+\.\w+", path.name, re.ASCII) for path in folder.iterdir())

    module = quiree.load(folder)
    results = [np.asarray(module[name]({ODD: np.zeros(2, I8)})[ODD])[0] for name in names]
    assert results == list(range(1, len(names) + 1))
    with pytest.raises(quiree.ArgumentError, match="has dtype uint8; expected int8"):
        module.main({ODD: np.zeros(2, U8)})  # IREE itself would take it.

    for words in (["inspect"], ["parity"], ["parity", "--case", "absent"]):
        ended = quiree_command(*words, folder)
        assert "[/red][bold]:smile: \\x1b]0;title\\x07" in ended.out + ended.err
        assert not STEERING.search(ended.out + ended.err)
    ended = quiree_command("inspect", folder, "--json")
    assert (list(ended.json["entries"]), ended.out.isascii()) == (names, True)


def test_a_checkpoints_names_stay_text_and_its_code_is_not_run(tmp_path):
    config = tiny_config(num_hidden_layers=1, auto_map={"AutoConfig": "custom.Config"})
    odd = {f"{ODD}.weight": np.ones((2, 64), F32)}
    model = write_checkpoint(tmp_path / "model", config, tiny_tensors(config) | odd)
    (model / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    refused = quiree_command("quantize", model, "-o", tmp_path / "quantized")
    assert (refused.status, STEERING.search(refused.err)) == (2, None)
    assert quiree_command("compile", model, "--layers", "*/z", "tokens=1", "-o", tmp_path / "out").status == 0
    assert np.asarray(quiree.load(tmp_path / "out")[ODD](np.ones((1, 64), F32))).tolist() == [[64, 64]]
    assert {path.name for path in tmp_path.iterdir()} == {"model", "out"}


def test_a_progress_bar_reads_no_markup(monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with showing_progress() as progress:
        progress("[/red] \x1b]0;title", 0, 1)
    assert "[/red] \\x1b]0;title" in capsys.readouterr().err


def test_ordinary_text_is_shown_as_it_is_wherever_the_terminal_can(monkeypatch):
    text = "a\tb\n5\u00a0€ 👩\u200d🔬 日本\u3000語"
    for encoding, shown in (("utf-8", text), ("ascii", text.encode("ascii", "backslashreplace").decode())):
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding))
        assert printable(text) == shown


def test_json_has_no_nan_and_takes_a_path_that_is_not_utf8(capsys):
    print_json({"nmse": float("nan"), "path": "caf\udce9"})
    assert json.loads(capsys.readouterr().out) == {"nmse": None, "path": "caf\udce9"}


def test_the_runtime_knows_the_name_of_every_variant():
    assert set(VARIANT_NAMES) == set(VARIANTS)


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        (" CUDA:SM90 ", "cuda:sm_90"),
        ("cpu:AVX2", "cpu:x86-64-v3"),
        ("llvm-cpu:x86_64_v2", "cpu:x86-64-v2"),
        ("cpu:arm64", "cpu:aarch64"),
        ("hip:gfx942://1", "rocm:gfx942"),
    ],
)
def test_spellings_of_targets(spelling, name):
    assert [variant.name for variant in resolve(spelling)] == [name]


@pytest.mark.parametrize("command", ["parity", "inspect"])
@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("cuda:sm_999", 2, "did you mean 'cuda:sm_90'"),
        ("cuda:1", 2, "write cuda://1"),
        ("VULCAN", 2, "did you mean 'vulkan'"),
        ("cuda:sm_90", 3, "has no build for cuda:sm_90"),
    ],
)
def test_a_misspelt_target_is_not_a_missing_one(command, name, status, message):
    ended = quiree_command(command, BUNDLE, "-t", name)
    assert (ended.status, message in ended.out + ended.err) == (status, True)


def test_spellings_of_dtypes_and_formats():
    spellings = {
        "bf16": "BFloat16",
        "f16": "torch.half",
        "f32": "np.float32",
        "fp8": "FP8_E4M3",
        "uint8": "U8",
    }
    assert all(parse_dtype(spelled) == parse_dtype(name) for name, spelled in spellings.items())
    given = {"heads": 2, "head_dim": 4, "dtype": "Float16", "kv_format": "float8_e4m3fn"}
    cache = entries.from_op(OPS["kv_cache_update"], given).program.signature.parameters[2].tree
    assert cache.static["format"] == "fp8"
    with pytest.raises(quiree.ArgumentError, match="unknown dtype 'float8_e4m3'"):
        parse_dtype(jax.numpy.float8_e4m3)  # Another format, with infinities.


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["compile", "RMS_NORM", "-o", "out"], "did you mean 'rms_norm'"),
        (["compile", "spec.toml", "-o", "out"], "fuction (did you mean 'function'?)"),
        (["compile", "model.gguf", "-o", "out"], "is a GGUF model"),
        (["generate", "model.gguf", "-p", "hello"], "it is a GGUF model"),
        (["parity", "bundel"], "did you mean bundle?"),
        (["parity", "bundle/manifest.json"], "it is a file, and a bundle is a folder"),
        (["compile", "bundle", "-o", "out"], "write.stablehlo is a Git LFS pointer"),
        (["compile", "pointers", "-o", "out"], "tokenizer.json is a Git LFS pointer"),
        (["compile", "pruned", "-o", "out"], "chat_template.jinja: No such file"),
    ],
)
def test_a_wrong_file_or_name_is_called_what_it_is(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    Path("spec.toml").write_text("[entries.a]\nfuction = 'own.py:f'")
    Path("model.gguf").write_bytes(b"GGUF")
    shutil.copytree(BUNDLE, "bundle")
    for name in ("pointers", "pruned"):
        shutil.copytree(FIXTURES / "checkpoint-1", name)
    for name in ("bundle/write.stablehlo", "pointers/tokenizer.json"):
        Path(name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    Path("pruned/chat_template.jinja").unlink()
    Path("pruned/chat_template.jinja").symlink_to("../blobs/gone")
    ended = quiree_command(*words)
    assert (ended.status, message in ended.err) == (2, True), ended.err
