"""Tiny random checkpoints, written as real files."""

import json
from pathlib import Path

import numpy as np

from quiree.runtime import bundle
from quiree.runtime.dtypes import parse_dtype
from quiree.runtime.tensor_files import write_tensors

# Written by release 0.1.0, and never to be written again: every later release must open them.
FIXTURES = Path(__file__).parent / "fixtures"
INDEX = "model.safetensors.index.json"
CHAT_TEMPLATE = "{% for message in messages %}{{ message['content'] }} {% endfor %}"

_FAMILIES = {
    "qwen3": {"head_dim": 48},  # Heads times head_dim is not hidden_size.
    "qwen3_moe": {
        "head_dim": 32,
        "num_experts": 12,  # Past 10, where numeric and alphabetical order part.
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [0],
        "norm_topk_prob": True,
    },
}


def tiny_config(model_type="llama", **changes):
    config = {
        "model_type": model_type,
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 96,
        "max_position_embeddings": 256,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "eos_token_id": 1,
    }
    return config | _FAMILIES.get(model_type, {}) | changes


def _shapes(config):
    hidden, heads, family = config["hidden_size"], config["num_attention_heads"], config["model_type"]
    head_dim = config.get("head_dim") or hidden // heads
    q, kv = heads * head_dim, config["num_key_value_heads"] * head_dim

    def mlp(prefix, width):
        return {
            f"{prefix}.gate_proj.weight": (width, hidden),
            f"{prefix}.up_proj.weight": (width, hidden),
            f"{prefix}.down_proj.weight": (hidden, width),
        }

    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
        layer["self_attn.o_proj.weight"] = (hidden, q)
        for name, width in (("q", q), ("k", kv), ("v", kv)):
            layer[f"self_attn.{name}_proj.weight"] = (width, hidden)
            if family == "qwen2":
                layer[f"self_attn.{name}_proj.bias"] = (width,)
        if family.startswith("qwen3"):
            layer |= {"self_attn.q_norm.weight": (head_dim,), "self_attn.k_norm.weight": (head_dim,)}
        if family == "qwen3_moe" and index not in config["mlp_only_layers"]:
            layer["mlp.gate.weight"] = (config["num_experts"], hidden)
            for expert in range(config["num_experts"]):
                layer |= mlp(f"mlp.experts.{expert}", config["moe_intermediate_size"])
        else:
            layer |= mlp("mlp", config["intermediate_size"])
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def tiny_tensors(config, dtype="bf16", seed=0):
    """Dense weights under Hugging Face's names, scaled so that activations stay near 1."""
    random = np.random.default_rng(seed)
    tensors = {}
    for name, shape in _shapes(config).items():
        values = random.normal(scale=shape[-1] ** -0.5, size=shape) + name.endswith("norm.weight")
        tensors[name] = values.astype(parse_dtype(dtype))
    return tensors


def write_checkpoint(folder, config, tensors, shards=1):
    """Several shards get an index, and are dealt the tensors in turn, which splits every module."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    if shards == 1:
        write_tensors(folder / "model.safetensors", tensors)
        return folder
    weight_map = {}
    for shard in range(shards):
        file, names = f"model-{shard + 1:05}-of-{shards:05}.safetensors", list(tensors)[shard::shards]
        write_tensors(folder / file, {name: tensors[name] for name in names})
        weight_map |= dict.fromkeys(names, file)
    write_json(folder / INDEX, {"weight_map": weight_map})
    return folder


def write_tokenizer(folder, vocab_size):
    """A tokenizer whose words are w0, <end>, w2 and so on, with a chat template."""
    words = {"<end>" if index == 1 else f"w{index}": index for index in range(vocab_size)}
    model = {"type": "WordLevel", "vocab": words, "unk_token": "w0"}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": model,
    }
    write_json(folder / "tokenizer.json", tokenizer)
    write_json(
        folder / "tokenizer_config.json", {"tokenizer_class": "TokenizersBackend", "eos_token": "<end>"}
    )
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)


def tiny_model(folder, model_type="llama", *, dtype="bf16", shards=1, seed=0, **changes):
    """Writes a whole dense model, with `changes` to its config. `quantize_checkpoint` takes it."""
    config = tiny_config(model_type, **changes)
    folder = write_checkpoint(folder, config, tiny_tensors(config, dtype, seed), shards)
    write_tokenizer(folder, config["vocab_size"])
    return folder


def write_json(path, content):
    path.write_text(json.dumps(content, indent=2))


def reseal(folder, **changes):
    """Changes a bundle's manifest, and gives it the checksum that then suits it."""
    path = folder / "manifest.json"
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps(fields | {"checksum": bundle._seal(fields)}))


def folder_bytes(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def codes_of(weight):
    """An `AffineWeight`'s codes, read one bit at a time."""
    stream = np.unpackbits(weight.packed.view(np.uint8), axis=-1, bitorder="little")
    return stream.reshape(*stream.shape[:-1], -1, weight.bits) @ (1 << np.arange(weight.bits))


def decode(weight):
    """An `AffineWeight`'s values in float64."""
    scales, offsets = (part.astype(np.float64).repeat(weight.group_size, -1) for part in weight.arrays()[1:])
    return scales * codes_of(weight) + offsets


def assert_same_bits(actual, expected, what=""):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), what
    assert actual.tobytes() == expected.tobytes(), what
