"""`quiree compile` from each kind of source, and the commands that report."""

import dataclasses
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import checkpoints
import quiree
from commands import quiree_command
from quiree.compiler import entries
from quiree.compiler.bundling import Compiled
from quiree.ops.affine import reference_rows
from quiree.ops.op import OPS
from quiree.runtime.compare import Answer, compare
from quiree.runtime.dtypes import BF16, F32
from quiree.targets.catalog import resolve
from requirements import require, slow

BLOCK = """
import jax, jax.numpy as jnp, quiree
from quiree import ops
from neighbour import SCALE

def mlp(x, up, down):
    return ops.linear(jax.nn.gelu(ops.affine_linear(x, up)) * SCALE, down)

@quiree.example(jax.ShapeDtypeStruct((8, 4), jnp.float32), 3, donate=0)
def mark(cache, at):
    return cache.at[at].set(1.0)

def branch(x):
    return x if x.sum() > 0 else -x

def call_home(x):
    return jax.ffi.ffi_call("elsewhere", x)(x)
"""

SPEC = """
# Résumé
targets = ["CPU"]

[entries."a.b \\"c\\" @d \\u001b[31m"]
op = "linear"
tokens = [1, 4]
k = 16
n = 3
dtype = "bfloat16"

[entries.marked]
function = "my code/block.py:mark"

[entries.layers]
model = "tiny 4bit"
layers = "*.0.self_attn.[qk]_proj"
tokens = 2
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    (folder / "my code").mkdir()
    (folder / "my code/block.py").write_text(BLOCK)
    (folder / "my code/neighbour.py").write_text("SCALE = 0.5")
    (folder / "broken.py").write_text("x = 1\ny = x / 0")
    (folder / "kernels.toml").write_bytes(b"\xef\xbb\xbf" + SPEC.replace("\n", "\r\n").encode())
    specs = {
        "syntax": "[entries.a\n",
        "misspelt": "[entrys.a]",
        "kindless": "[entries.a.b]\nop = 'linear'",
        "untyped": "[entries.a]\nop = 'linear'\nk = 1.5\nn = 1",
    }
    for name, text in specs.items():
        (folder / f"{name}.toml").write_text(text)
    checkpoints.tiny_model(folder / "tiny", "qwen2")
    assert (
        quiree_command("quantize", folder / "tiny", "--bits", 4, "-o", folder / "tiny 4bit", "--json").json[
            "bits"
        ]
        == 4
    )
    return folder


@pytest.fixture(autouse=True)
def _inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


def compile_and_check(output, *words):
    ended = quiree_command("compile", *words, "-o", output)
    assert ended.status == 0, ended.err
    assert quiree_command("parity", output).status == 0
    return quiree.load(output, target="cpu")


def test_an_op_with_parameters_and_its_stages(tmp_path):
    module = compile_and_check(
        tmp_path / "proj",
        "affine_linear",
        "tokens=16,1",
        "k=64",
        "n=5",
        "bits=3",
        "dtype=FP16",
        "--keep-ir",
        tmp_path / "ir",
    )
    assert module.affine_linear.signature.buckets == (1, 16)
    kept = {path.name for path in (tmp_path / "ir").rglob("*")}
    assert {"affine_linear_1.1-traced.mlir", "affine_linear_16.2-kernels.mlir", "3-linked.mlir"} <= kept
    assert {name.rpartition(".")[2] for name in kept} >= {"s", "ll"}


def test_a_function_with_shapes_from_the_command_line(tmp_path):
    shapes = "x=bf16[1, 64]", "up=q4g32.bf16[48,64]", "down=bf16[7,48]", "buckets=1,8"
    compile_and_check(tmp_path / "mlp", "my code/block.py:mlp", *shapes)
    described = quiree_command("inspect", tmp_path / "mlp", "--json").json["entries"]["mlp"]
    assert described["signature"].endswith("down: bf16[7,48]) -> bf16[tokens,7]")
    assert [[bool(op["kernels"]) for op in bucket["ops"]] for bucket in described["kernels"]] == [
        [True, True]
    ] * 2


def test_a_spec_file_as_windows_saves_it(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = compile_and_check("kernels", folder / "kernels.toml")
    odd = 'a.b "c" @d \x1b[31m'
    assert list(module) == [
        odd,
        "marked",
        "model.layers.0.self_attn.k_proj",
        "model.layers.0.self_attn.q_proj",
    ]
    assert np.asarray(module[odd](np.ones((9, 16), BF16), np.ones((3, 16), BF16))).tolist() == [[16] * 3] * 9
    for command in ("inspect", "parity"):
        assert 'a.b "c" @d \\x1b[31m' in quiree_command(command, "kernels").out

    checkpoint, path = quiree.open_checkpoint(folder / "tiny 4bit"), "model.layers.0.self_attn.q_proj"
    x = np.eye(128, dtype=BF16)[:5]
    expected = reference_rows(checkpoint.affine(path), slice(None)).T[:5] + checkpoint.bias(path).astype(F32)
    assert compare(Answer.of(expected, BF16), np.asarray(module[path](x))).problem is None


def test_banks_of_experts_and_dense_layers_survive_a_rebuild(tmp_path):
    model = checkpoints.tiny_model(tmp_path / "moe", "qwen3_moe")
    assert quiree_command("quantize", model, "--group-size", 128, "-o", tmp_path / "quantized").status == 0
    first = compile_and_check(
        tmp_path / "first", tmp_path / "quantized", "--layers", "*.1.mlp.switch_mlp.up_proj", "tokens=1"
    )
    second = compile_and_check(tmp_path / "second", tmp_path / "first")
    (name,), x = first, np.ones((2, 128), BF16)
    assert np.asarray(first[name](x, 1)).tobytes() == np.asarray(second[name](x, matrix_index=1)).tobytes()
    assert np.asarray(first[name](x, 1)).tobytes() != np.asarray(first[name](x, 0)).tobytes()
    compile_and_check(tmp_path / "dense", model, "--layers", "*.0.self_attn.o_proj", "tokens=1")


@slow
def test_a_real_checkpoints_layer_on_every_target(tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        quiree.open_checkpoint(model)
    except quiree.Error as error:
        require("hub", str(error))
    assert quiree_command("quantize", model, "--bits", 4, "-o", tmp_path / "smol-4bit").status == 0
    layer = "--layers", "model.layers.0.*", "-t", "cpu", "-t", "vulkan", "-t", "cuda"
    assert quiree_command("compile", tmp_path / "smol-4bit", *layer, "-o", tmp_path / "layer0").status == 0
    report, runs = (
        quiree_command("parity", tmp_path / "layer0", "--json"),
        quiree_command("targets", "--json").json,
    )
    runnable = {row["target"] for row in runs if row["runs"]}
    assert report.status == 0
    assert len({row["entry"] for row in report.json["rows"]}) == 7
    assert all(
        row["status"] == ("pass" if row["target"] in runnable else "not run") for row in report.json["rows"]
    )
    described = quiree_command("inspect", tmp_path / "layer0", "--json").json["entries"].values()
    assert all(op["kernels"] for entry in described for bucket in entry["kernels"] for op in bucket["ops"])


def test_every_op_is_listed_with_a_kernel_for_each_target():
    listed = quiree_command("ops", "--json").json
    assert {row["op"]: set(row["tuned"]) >= {"cpu", "vulkan", "cuda"} for row in listed} == dict.fromkeys(
        OPS, True
    )
    assert "k n tokens=1 bits=4" in quiree_command("ops").out


def test_a_failure_in_iree_names_the_entry_and_the_target(tmp_path):
    sources = [
        entries.from_function(jnp.negative, [np.ones(size, F32)], name=name)
        for size, name in enumerate(["a", "b", "c"], 1)
    ]
    program = sources[1].program
    unknown = program.texts[0].replace(
        "stablehlo.negate %arg0 : tensor<2xf32>",
        "stablehlo.custom_call @absent(%arg0) : (tensor<2xf32>) -> tensor<2xf32>",
    )
    sources[1] = dataclasses.replace(sources[1], program=dataclasses.replace(program, texts=(unknown,)))
    with pytest.raises(
        quiree.CompileError, match=r"IREE can't compile b for cpu:.*custom_call.*The full log is in"
    ) as refusal:
        Compiled(sources, resolve("cpu"))
    log = Path(str(refusal.value).rpartition(" is in ")[2])
    assert (len(str(refusal.value)) < 400, "@absent" in log.read_text()) == (True, True)
    log.unlink()


LINEAR = ("linear", "k=8", "n=8")
AFFINE = ("affine_linear", "n=8")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["afine_linear"], "did you mean 'affine_linear'"),
        (["linear", "k=8"], "give a value for n"),
        ([*LINEAR, "token=1"], "did you mean 'tokens'"),
        ([*LINEAR, "tokens"], "expected NAME=VALUE"),
        ([*LINEAR, "k=9"], "k was given twice"),
        ([*LINEAR, "tokens=0"], "tokens is 0; expected a positive integer"),
        ([*LINEAR, "tokens=1,x"], "tokens is 'x'"),
        ([*LINEAR, "dtype=f64"], "unknown dtype 'f64'"),
        (["linear", "k=0", "n=8"], "no empty axis"),
        (["linear", "k=-8", "n=8"], "k is -8"),
        (["linear", "k=1000000", "n=1000000"], "under 2**31 elements"),
        ([*AFFINE, "k=64", "bits=0"], "bits is 0; expected 2, 3, 4, 5, 6 or 8"),
        ([*AFFINE, "k=64", "group_size=0"], "group_size is 0; expected 32, 64 or 128"),
        ([*AFFINE, "k=4304"], "K=4304 is not a multiple of group_size=64"),
        ([*AFFINE, "k=0"], "k is 0"),
        ([*AFFINE, "k=64", "matrices=0"], "matrices is 0"),
        ([*AFFINE, "k=64", "activations=int4"], "activations is 'int4'; expected None or 'int8'"),
        ([*LINEAR, "-t", "cuda:sm_999"], "valid: cuda, cuda:sm_90, cuda:sm_89, cuda:sm_80"),
        ([*LINEAR, "-t", "vulcan"], "did you mean 'vulkan'"),
        (["my code/block.py"], "write FILE.py:FUNCTION"),
        (["absent.py:f"], "there is no file absent.py"),
        (["broken.py:f"], "broken.py, line 2: ZeroDivisionError"),
        (["my code/block.py:mpl"], "did you mean 'mlp'"),
        (["my code/block.py:mlp", "x=bf16[1,64]"], "no shape was given for up, down"),
        (["my code/block.py:branch", "x=f32(4)"], "x: 'f32(4)' is not a shape"),
        (
            ["my code/block.py:branch", "x=f32[4]"],
            "branch: JAX can't trace the function: TracerBoolConversionError",
        ),
        (["my code/block.py:call_home", "x=f32[4]"], "call_home: JAX can't run the function"),
        (["absent.toml"], "can't read absent.toml"),
        (["syntax.toml"], "syntax.toml: it is not valid TOML"),
        (["misspelt.toml"], "did you mean 'entries'"),
        (["kindless.toml"], "A name with dots goes in quotes"),
        (["untyped.toml"], "a: k is 1.5"),
        (["kernels.toml", "k=1"], "has its own parameters"),
        (["tiny 4bit", "--layers", "model.layer.0.*"], "model.layer.0.*"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(tmp_path, words, message):
    ended = quiree_command("compile", *words, "-o", tmp_path / "out")
    assert (ended.status, list(tmp_path.iterdir())) == (2, [])
    assert message in ended.err


@pytest.mark.parametrize("command", ["inspect", "parity"])
def test_a_folder_that_is_not_a_bundle(command):
    ended = quiree_command(command, "my code")
    assert (ended.status, "code is not a bundle: it has no manifest.json" in ended.err) == (2, True)
