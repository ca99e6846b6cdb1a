"""The names and input widths of the layers in Llama-family decoders."""

import re
from collections.abc import Mapping
from typing import Any

from quiree.runtime.checks import check_positive

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
ROUTER = "mlp.gate"

_LAYER = re.compile(r"^model\.layers\.\d+\.")
_ATTENTION_OUTPUT = "self_attn.o_proj"
_WIDTH_KEYS = dict.fromkeys(
    (
        EMBEDDING, HEAD, ROUTER, "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj",
        "mlp.gate_proj", "mlp.up_proj", "mlp.switch_mlp.gate_proj", "mlp.switch_mlp.up_proj",
    ),
    "hidden_size",
) | {"mlp.down_proj": "intermediate_size", "mlp.switch_mlp.down_proj": "moe_intermediate_size"}  # fmt: skip


def role(module_path: str) -> str:
    """The path without its layer, such as `mlp.up_proj`."""
    return _LAYER.sub("", module_path)


def config_size(config: Mapping[str, Any], key: str) -> int | None:
    """None if the key is null or absent."""
    value = config.get(key)
    return None if value is None else check_positive(f"{key} in config.json", value)


def input_width(config: Mapping[str, Any], module_path: str) -> int | None:
    """K, or None where the config does not give it. Other families use these names with other widths."""
    if config.get("model_type") not in MODEL_TYPES:
        return None
    if role(module_path) != _ATTENTION_OUTPUT:
        key = _WIDTH_KEYS.get(role(module_path))
        return config_size(config, key) if key else None
    heads, hidden = config_size(config, "num_attention_heads"), config_size(config, "hidden_size")
    if heads is None or hidden is None:
        return None
    return heads * (config_size(config, "head_dim") or hidden // heads)
