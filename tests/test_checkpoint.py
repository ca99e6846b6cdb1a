import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import filter_repo_objects

import quiree
from checkpoints import (
    INDEX,
    assert_same_bits,
    decode,
    tiny_config,
    tiny_model,
    tiny_tensors,
    write_checkpoint,
    write_json,
)
from quiree import AffineWeight, open_checkpoint
from quiree.runtime.dtypes import BF16
from quiree.runtime.errors import ArgumentError
from quiree.runtime.tensor_files import write_tensors
from quiree.runtime.trees import Tensor
from requirements import require

UP = "model.layers.0.mlp.up_proj"  # K=128 in the tiny config.
OTHER = "adapter.proj"  # The architecture does not give its K.
MOE = "model.layers.1.mlp"
FOUR_BIT = {"bits": 4, "group_size": 64}


def packed(path, bits=4, group_size=64, k=128, rows=(2,)):
    return {
        f"{path}.weight": np.full((*rows, k * bits // 32), 0x01010101, np.uint32),
        f"{path}.scales": np.ones((*rows, k // group_size), BF16),
        f"{path}.biases": np.zeros((*rows, k // group_size), BF16),
    }


def without(tensors, *endings):
    return {name: tensor for name, tensor in tensors.items() if not name.endswith(endings)}


@pytest.fixture
def opened(tmp_path):
    def write_and_open(tensors, model_type="llama", shards=1, **changes):
        return open_checkpoint(
            write_checkpoint(tmp_path, tiny_config(model_type, **changes), tensors, shards)
        )

    return write_and_open


@pytest.mark.parametrize("shards", [1, 3])
def test_dense_tensors(opened, tmp_path, shards):
    tensors = tiny_tensors(tiny_config("qwen2"))
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(16, np.float32)}
    checkpoint = opened(tensors | stale, "qwen2", shards)
    assert (checkpoint.folder, checkpoint.config) == (tmp_path, tiny_config("qwen2"))
    assert sorted(checkpoint.names) == sorted(tensors)
    for name, tensor in tensors.items():
        assert checkpoint.spec(name) == Tensor(tensor.shape, "bf16")
        assert_same_bits(checkpoint.tensor(name), tensor)
    query = "model.layers.1.self_attn.q_proj"
    assert_same_bits(checkpoint.weight(query), tensors[f"{query}.weight"])
    assert_same_bits(checkpoint.bias(query), tensors[f"{query}.bias"])
    assert checkpoint.bias(UP) is None
    with pytest.raises(ArgumentError, match="is stored dense"):
        checkpoint.affine(UP)


@pytest.mark.parametrize("method", ["weight", "affine", "bias", "tensor", "spec"])
def test_a_misspelt_name_gets_the_nearest(opened, method):
    with pytest.raises(ArgumentError, match=f"unknown .*did you mean '{UP}"):
        getattr(opened(packed(UP)), method)("model.layer.0.mlp.up_proj")


@pytest.mark.parametrize("index", [True, False])
def test_one_module_across_three_shards(opened, tmp_path, index):
    tensors = packed(UP)
    opened(tensors, shards=3, quantization=FOUR_BIT)
    if not index:
        (tmp_path / INDEX).unlink()
    checkpoint = open_checkpoint(tmp_path)
    for actual, expected in zip(checkpoint.affine(UP).arrays(), tensors.values(), strict=True):
        assert_same_bits(actual, expected)
    assert checkpoint.bias(UP) is None  # `biases` is not `bias`.

    (tmp_path / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(ArgumentError, match=r"shard 'model-00002-of-00003\.safetensors' is missing"):
        open_checkpoint(tmp_path)


def test_an_index_stays_inside_its_folder(tmp_path):
    outside = write_checkpoint(tmp_path / "outside", tiny_config(), packed(UP)) / "model.safetensors"
    folder = write_checkpoint(tmp_path / "model", tiny_config(), packed(UP))
    for file in ("../outside/model.safetensors", str(outside), "..\\outside\\model.safetensors", "..", ""):
        write_json(folder / INDEX, {"weight_map": dict.fromkeys(packed(UP), file)})
        with pytest.raises(ArgumentError, match="not the name of a file directly inside"):
            open_checkpoint(folder)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ({}, "no weight_map"),
        ({"weight_map": {"a": 1}}, "no weight_map"),
        ({"weight_map": {"a": "model.safetensors"}}, r"model\.safetensors: tensor 'a' is missing"),
    ],
)
def test_a_bad_index(opened, tmp_path, index, message):
    write_json(tmp_path / INDEX, index)
    with pytest.raises(ArgumentError, match=message):
        opened(packed(UP))


def test_the_index_of_an_earlier_split_is_passed_over(opened, tmp_path):
    opened(packed(OTHER), shards=2, quantization=FOUR_BIT)
    for shard in tmp_path.glob("model-*"):
        shard.unlink()
    assert opened(packed(UP)).linears() == [UP]


def test_a_tensor_in_two_shards(opened, tmp_path):
    opened(packed(UP), shards=3)
    write_tensors(tmp_path / "model-00003-of-00003.safetensors", without(packed(UP), "weight"))
    with pytest.raises(ArgumentError, match=rf"'{UP}\.scales' is repeated: .*00002.*00003"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("path", [UP, OTHER])
def test_an_override_decides_where_the_shapes_fit_two_formats(opened, path):
    tensors = packed(path, bits=8, group_size=32)
    assert [tensor.shape for tensor in tensors.values()] == [(2, 32), (2, 4), (2, 4)]
    weight = opened(tensors, quantization=FOUR_BIT | {path: {"bits": 8, "group_size": 32}}).affine(path)
    assert weight.k == 128
    assert (np.ones((1, 128)) @ decode(weight).T).tolist() == [[128, 128]]


@pytest.mark.parametrize("path", [UP, OTHER])
@pytest.mark.parametrize(
    ("override", "bits", "group_size"),
    [
        ("absent", 3, 32),
        (True, 3, 32),
        ({"bits": 6, "group_size": 128, "mode": "affine"}, 6, 128),
        ({"bits": 6, "group_size": None}, 6, 64),
        ({"group_size": 128, "mode": None}, 4, 128),
        ({}, 4, 64),
    ],
)
def test_overrides_and_their_null_fields(opened, path, override, bits, group_size):
    block = {"bits": 3, "group_size": 32} | ({} if override == "absent" else {path: override})
    weight = opened(packed(path, bits, group_size), quantization=block).weight(path)
    assert (weight.bits, weight.group_size, weight.k) == (bits, group_size, 128)


@pytest.mark.parametrize("block", [None, FOUR_BIT | {UP: {"bits": None, "group_size": None}}])
def test_the_architecture_fills_in_what_the_config_leaves_open(opened, block):
    weight = opened(packed(UP, 8, 32), quantization=block).affine(UP)
    assert (weight.bits, weight.group_size) == (8, 32)


@pytest.mark.parametrize(
    ("path", "changes", "k"),
    [
        ("model.layers.0.self_attn.o_proj", {"head_dim": None}, 128),
        ("model.layers.0.self_attn.o_proj", {"head_dim": 64}, 256),
        ("model.layers.0.self_attn.k_proj", {"head_dim": 64}, 128),
        ("model.layers.0.mlp.down_proj", {}, 192),
        (f"{MOE}.switch_mlp.down_proj", {}, 64),
        (f"{MOE}.gate", {}, 128),
        ("model.embed_tokens", {}, 128),
    ],
)
def test_k_comes_from_the_architecture(opened, path, changes, k):
    assert opened(packed(path, 8, 32, k), "qwen3_moe", **changes).affine(path).k == k


def test_another_family_gives_no_k(opened):
    assert opened(packed(UP, k=256), "deepseek_v3", quantization=FOUR_BIT).affine(UP).k == 256


def test_the_duplicate_block_alone_is_read(opened):
    assert (
        opened(packed(OTHER, 8, 32), quantization_config={"bits": 8, "group_size": 32}).affine(OTHER).k == 128
    )


@pytest.mark.parametrize("override", [{}, {UP: False}])
def test_a_module_without_scales_is_dense(opened, override):
    checkpoint = opened({f"{UP}.weight": np.ones((2, 128), BF16)}, quantization=FOUR_BIT | override)
    assert_same_bits(checkpoint.weight(UP), np.ones((2, 128), BF16))


DENSE = {f"{UP}.weight": np.ones((2, 128), BF16)}
CONTRADICTIONS = {
    "fits another K": (packed(UP, 8, 32), FOUR_BIT, "K=128.*give bits=8, but config.json says bits=4"),
    "group size": (packed(UP, 4, 32), FOUR_BIT, "give group_size=32, but config.json says group_size=64"),
    "override": (packed(UP), FOUR_BIT | {UP: {"bits": 8}}, "give bits=4, but config.json says bits=8"),
    "odd widths": (packed(UP, k=192), FOUR_BIT, "no whole number"),
    "derived bits": (packed(UP, 7), None, "bits is 7; expected 2, 3"),
    "false with scales": (packed(UP), FOUR_BIT | {UP: False}, "says that it is dense"),
    "true without scales": (DENSE, FOUR_BIT | {UP: True}, "has no scales"),
    "no scales": (without(packed(UP), "scales", "biases"), FOUR_BIT, rf"{UP}\.scales is missing"),
    "no biases": (without(packed(UP), "biases"), FOUR_BIT, rf"{UP}\.biases is missing"),
    "float weight with scales": (packed(UP) | DENSE, FOUR_BIT, "weight has dtype bf16; expected uint32"),
    "biases' shape": (packed(UP) | {f"{UP}.biases": np.ones((3, 2), BF16)}, FOUR_BIT, r"shape \(3, 2\)"),
    "biases' dtype": (packed(UP) | {f"{UP}.biases": np.ones((2, 2), np.float16)}, FOUR_BIT, "dtype f16"),
    "dense width": ({f"{UP}.weight": np.ones((2, 64), BF16)}, None, r"shape \(2, 64\); expected .*128"),
    "dense integers": ({f"{UP}.weight": np.ones((2, 128), np.int8)}, None, "dtype int8"),
    "format unknown": (packed(OTHER), None, "no quantization block"),
    "format does not fit": (packed(OTHER, 4, 32), FOUR_BIT, r"scales has shape \(2, 4\); expected \(2, 2\)"),
}


@pytest.mark.parametrize(("tensors", "block", "message"), CONTRADICTIONS.values(), ids=CONTRADICTIONS)
def test_tensors_that_contradict_the_config(opened, tensors, block, message):
    with pytest.raises(ArgumentError, match=f"module '({UP}|{OTHER})': .*{message}"):
        opened(tensors, quantization=block)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({"quantization": {"mode": mode}}, f"mode '{mode}'") for mode in ("mxfp4", "nvfp4", "mxfp8")),
        ({"quantization": FOUR_BIT | {UP: {"mode": "mxfp4"}}}, f"{UP}.*mode 'mxfp4'"),
        ({"quantization_config": FOUR_BIT | {"quant_method": "gptq"}}, "quantized with GPTQ"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized with AWQ"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantized with 'bitsandbytes'"),
        ({"quantization": {"bits": 0}}, "bits is 0; expected 2, 3, 4, 5, 6 or 8"),
        ({"quantization": {"group_size": 0}}, "group_size is 0; expected 32, 64 or 128"),
        ({"quantization": FOUR_BIT | {UP: 8}}, "override is 8"),
        ({"quantization": {"bits": 4, "groupsize": 64}}, "did you mean 'group_size'"),
        ({"quantization": FOUR_BIT | {OTHER: {"bit": 8}}}, "did you mean 'bits'"),
        ({"quantization": 4}, "quantization is 4"),
        ({"hidden_size": "128"}, "hidden_size in config.json is '128'"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings in config.json is 'false'"),
    ],
)
def test_a_config_that_is_refused(opened, changes, message):
    with pytest.raises(ArgumentError, match=message):
        opened(packed(UP), **changes)


def test_any_value_anywhere_in_the_config_gives_only_our_errors(tmp_path):
    tensors = packed(UP) | packed("model.layers.0.self_attn.o_proj") | packed(f"{MOE}.experts.0.up_proj")
    config = tiny_config("qwen3_moe", num_experts=1, quantization=FOUR_BIT)
    for value in (None, True, -1, 0, 1.5, 10**30, "x", [], [1], {}, {"bits": []}):
        inner = [{"quantization": FOUR_BIT | {key: value}} for key in ("bits", "group_size", "mode", UP)]
        for change in [{key: value} for key in config] + inner:
            try:
                weight = open_checkpoint(write_checkpoint(tmp_path, config | change, tensors)).affine(UP)
            except ArgumentError:
                continue
            assert (weight.k, weight.bits, weight.group_size) == (128, 4, 64)


def test_gptq_tensors_without_a_config_block(opened):
    with pytest.raises(ArgumentError, match="GPTQ or AWQ"):
        opened({f"{UP}.qweight": np.zeros((16, 2), np.int32)})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["model.Q4_K_M.gguf", "README.md"], "a GGUF model"),
        (["config.json", "pytorch_model.bin"], r"only in a pickle \('pytorch_model\.bin'\)"),
        (["params.json", "consolidated.00.pth"], "only in a pickle"),
        (["config.json", "quantize_config.json", "gptq_model-4bit-128g.safetensors"], "GPTQ"),
        (["config.json", "quant_config.json", "pytorch_model.bin"], "AWQ"),
        (["model.safetensors"], "config.json is missing"),
        (["config.json", "model.safetensors"], r"config\.json is not valid JSON"),
        (["adapter_config.json", "adapter_model.safetensors"], "an adapter"),
        (["blobs", "refs", "snapshots"], "a folder inside snapshots"),
        ([], "not a model"),
    ],
)
def test_other_folders_are_called_what_they_are(tmp_path, files, message):
    for name in files:
        (tmp_path / name).touch()
    with pytest.raises(ArgumentError, match=message):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("flag", "stored", "tied"),
    [(True, False, True), (True, True, True), (None, False, True), (None, True, False), (False, True, False)],
)
def test_the_tied_head(opened, flag, stored, tied):
    tensors = packed("model.embed_tokens", rows=(96,)) | (packed("lm_head", 8, rows=(96,)) if stored else {})
    checkpoint = opened(tensors, tie_word_embeddings=flag)
    assert checkpoint.tied is tied
    assert checkpoint.affine("lm_head").bits == (4 if tied else 8)
    assert checkpoint.linears() == ([] if tied else ["lm_head"])


def test_an_untied_head_must_be_stored(opened):
    with pytest.raises(ArgumentError, match=r"lm_head\.weight is missing"):
        opened(packed("model.embed_tokens"), tie_word_embeddings=False).weight("lm_head")


def test_experts_are_stacked_in_numeric_order(opened):
    tensors = tiny_tensors(tiny_config("qwen3_moe"))
    checkpoint = opened(tensors, "qwen3_moe", shards=5)
    banks = [f"{MOE}.switch_mlp.{name}_proj" for name in ("down", "gate", "up")]
    assert checkpoint.linears(f"{MOE}.*") == [f"{MOE}.gate", *banks]
    for bank in banks:
        experts = [tensors[bank.replace("switch_mlp", f"experts.{e}") + ".weight"] for e in range(12)]
        assert_same_bits(checkpoint.weight(bank), np.stack(experts))


def test_quantized_experts_one_by_one(opened):
    paths = [f"{MOE}.experts.{expert}.up_proj" for expert in range(12)]
    tensors = {}
    for expert, path in enumerate(paths):
        tensors |= packed(path, 8) | {f"{path}.scales": np.full((2, 2), expert, BF16)}
    block = FOUR_BIT | {path: {"bits": 8} for path in paths}
    bank = opened(tensors, "qwen3_moe", quantization=block).affine(f"{MOE}.switch_mlp.up_proj")
    assert decode(bank)[:, 0, 0].tolist() == list(range(12))
    with pytest.raises(ArgumentError, match="differs from that of the experts stacked with it"):
        opened(tensors, "qwen3_moe", quantization=block | {paths[3]: True})


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("experts.4", None, r"experts\.4\.up_proj\.weight' is missing"),
        ("experts.11", None, r"experts\.11\.up_proj\.weight' is missing"),
        ("experts.12", (64, 128), "beyond num_experts=12"),
        ("experts.7", (1, 128), r"experts\.7\.up_proj\.weight' is bf16\[1,128\]; expected bf16\[64,128\]"),
        ("switch_mlp", (12, 64, 128), "stacked and expert by expert"),
    ],
)
def test_experts_that_do_not_stack(opened, name, shape, message):
    name = f"{MOE}.{name}.up_proj.weight"
    tensors = without(tiny_tensors(tiny_config("qwen3_moe")), name)
    with pytest.raises(ArgumentError, match=message):
        opened(tensors | ({name: np.ones(shape, BF16)} if shape else {}), "qwen3_moe")


def test_a_stacked_bank_gives_the_reference_products(opened):
    path = f"{MOE}.switch_mlp.down_proj"
    words = np.repeat(np.array([[0, 0], [0x11111111, 0x22222222]], np.uint32)[..., None], 8, axis=-1)
    tensors = {
        f"{path}.weight": words,
        f"{path}.scales": np.array([[[1], [1]], [[0.5], [0.25]]], BF16),
        f"{path}.biases": np.array([[[0], [0]], [[-1], [0.5]]], BF16),
    }
    bank = opened(tensors, "qwen3_moe", quantization=FOUR_BIT).weight(path)
    assert isinstance(bank, AffineWeight)
    assert (decode(bank) @ np.ones(64)).tolist() == [[0, 0], [-32, 64]]


def test_linears(tmp_path):
    checkpoint = open_checkpoint(tiny_model(tmp_path, "qwen3", num_hidden_layers=11))
    assert checkpoint.linears("*.up_proj") == [f"model.layers.{layer}.mlp.up_proj" for layer in range(11)]
    assert len(checkpoint.linears("model.layers.1.*")) == 7
    assert len(checkpoint.linears("*")) == len(checkpoint.linears()) == 11 * 7 + 1
    assert checkpoint.linears(UP, "lm_head", "*.0.mlp.up*") == ["lm_head", UP]
    with pytest.raises(ArgumentError, match=f"'model.layers.0.mlp.upproj' matches none.*nearest is '{UP}'"):
        checkpoint.linears("lm_head", "model.layers.0.mlp.upproj")
    for pattern in ("*norm", "model.embed_tokens"):
        with pytest.raises(ArgumentError, match="matches none"):
            checkpoint.linears(pattern)


def test_files_as_people_have_them(tmp_path):
    config = tiny_config(quantization=FOUR_BIT)
    blobs, snapshot = write_checkpoint(tmp_path / "blobs", config, packed(UP), 2), tmp_path / "mon modèle"
    for name in ("config.json", INDEX):
        text = (blobs / name).read_text().replace("{", '{"auteur": "Zoë",', 1)
        (blobs / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    snapshot.mkdir()
    for blob in blobs.iterdir():
        blob.chmod(0o444)
        (snapshot / blob.name).symlink_to(f"../blobs/{blob.name}")
    snapshot.chmod(0o555)
    checkpoint = open_checkpoint(str(snapshot))
    assert checkpoint.config == config | {"auteur": "Zoë"}
    assert_same_bits(checkpoint.affine(UP).packed, packed(UP)[f"{UP}.weight"])


def test_reading_and_quantizing_import_neither_jax_nor_the_hub(tmp_path):
    script = (
        "import sys; from quiree.runtime.quantize import quantize_checkpoint as run; run(*sys.argv[1:]);"
        "assert not {'jax', 'huggingface_hub'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tiny_model(tmp_path / "in"), tmp_path / "out"], check=True)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Stands in for the Hub's client, serving the folder `hub.remote` or raising `hub.failure`."""
    hub = SimpleNamespace(
        remote=tiny_model(tmp_path / "remote", shards=2), asked=[], fetched=set(), failure=None
    )
    cache = tmp_path / "cache"
    cache.mkdir()

    def list_repo_files(model_id):
        hub.asked.append(model_id)
        if hub.failure:
            raise hub.failure
        return [path.name for path in hub.remote.iterdir()]

    def snapshot_download(model_id, allow_patterns):
        for name in filter_repo_objects(list_repo_files(model_id), allow_patterns=allow_patterns):
            hub.fetched.add(name)
            (cache / name).write_bytes((hub.remote / name).read_bytes())
        return str(cache)

    def hf_hub_download(model_id, name):
        snapshot_download(model_id, [name])
        if name not in hub.fetched:
            raise http_error(hub_errors.RemoteEntryNotFoundError)
        return str(cache / name)

    for function in (list_repo_files, snapshot_download, hf_hub_download):
        monkeypatch.setattr(huggingface_hub, function.__name__, function)
    monkeypatch.chdir(tmp_path)
    return hub


def http_error(kind):
    return kind("404 Client Error\nand many lines more", response=SimpleNamespace(headers={}, request=None))


@pytest.mark.parametrize("model", ["owner/tiny", "hf://owner/tiny"])
def test_only_what_is_needed_is_downloaded(hub, model):
    needed = {path.name for path in hub.remote.iterdir()}
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling.py", "model.onnx"):
        (hub.remote / name).touch()
    assert UP in open_checkpoint(model).linears()
    assert (set(hub.asked), hub.fetched) == ({"owner/tiny"}, needed)


def test_shards_are_downloaded_whatever_the_index_calls_them(hub):
    for shard in list(hub.remote.glob("model-*")):
        shard.rename(hub.remote / shard.name.replace("model-", "part[1]-"))
    (hub.remote / INDEX).write_text((hub.remote / INDEX).read_text().replace("model-", "part[1]-"))
    assert UP in open_checkpoint("owner/tiny").linears()


def test_another_format_on_the_hub_is_refused_before_its_weights_come(hub):
    write_json(hub.remote / "config.json", {"quantization_config": {"quant_method": "awq"}})
    with pytest.raises(ArgumentError, match=r"owner/tiny: .*AWQ"):
        open_checkpoint("owner/tiny")
    assert hub.fetched == {"config.json"}


def test_a_gguf_repository_is_called_so(hub, tmp_path):
    hub.remote = tmp_path / "gguf"
    hub.remote.mkdir()
    (hub.remote / "tiny-q4.gguf").touch()
    with pytest.raises(ArgumentError, match="owner/tiny: this is a GGUF model"):
        open_checkpoint("owner/tiny")
    assert not hub.fetched


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (
            http_error(hub_errors.RepositoryNotFoundError),
            "the folder is missing, and Hugging Face has no model",
        ),
        (http_error(hub_errors.GatedRepoError), "gated"),
        (http_error(hub_errors.HfHubHTTPError), "failed: 404 Client Error$"),
        (ConnectionError("no route"), "the folder is missing, and downloading .* failed: no route"),
    ],
)
def test_hub_failures_are_one_line(hub, failure, message):
    hub.failure = failure
    with pytest.raises(ArgumentError, match=f"^owner/tiny: .*{message}") as caught:
        open_checkpoint("owner/tiny")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("remot", r"the folder remot is missing \(did you mean remote\?\)"),
        ("./owner/tiny", r"the folder \./owner/tiny is missing$"),
        ("a/b/c", "the folder a/b/c is missing$"),
        ("remote/tiny", "the folder remote/tiny is missing; .*write hf://remote/tiny"),
        ("remote/config.json", "is a file; expected a folder"),
        ("https://huggingface.co/owner/tiny/tree/main", "write hf://owner/tiny$"),
        ("", "expected a folder or a Hugging Face id"),
        (None, "expected a folder or a Hugging Face id"),
    ],
)
def test_a_mistyped_folder_does_not_go_to_the_hub(hub, model, message):
    with pytest.raises(ArgumentError, match=message):
        open_checkpoint(model)
    assert not hub.asked


def test_without_the_models_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(quiree.Error, match=r"no folder owner/tiny.*\[models\]"):
        open_checkpoint("owner/tiny")


def test_a_real_model_from_the_hub():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        huggingface_hub.hf_hub_download(model, "config.json")
    except OSError as error:
        require("hub", f"{model} can't be downloaded ({type(error).__name__})")
    checkpoint = open_checkpoint(model)
    assert checkpoint.tied
    assert len(checkpoint.linears()) == 30 * 7
    assert checkpoint.weight("model.layers.29.mlp.down_proj").shape == (576, 1536)
