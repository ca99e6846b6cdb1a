"""Reads a decoder's `config.json`. What the decoder does not implement is refused by name."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from quiree.ops.models.rotary import Real, Rotary, read_rotary
from quiree.runtime.architecture import MODEL_TYPES
from quiree.runtime.checks import check_choice
from quiree.runtime.errors import ArgumentError, converted
from quiree.runtime.limits import MAX_LAYERS
from quiree.runtime.manifest import Count

# Options of related models, each with the values that leave this decoder as it is.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
} | dict.fromkeys(
    (
        "add_cross_attention", "alibi", "attention_chunk_size", "attn_logit_softcapping", "clip_qkv",
        "dual_chunk_attention_config", "final_logit_softcapping", "rope_interleaved", "rope_traditional",
        "shared_expert_intermediate_size", "use_bidirectional_attention",
    ),
    (False,),
)  # fmt: skip

# What transformers takes for an absent key, where that is not as for Llama. A null window is still none.
_QWEN_DEFAULTS = {"sliding_window": 4096, "max_position_embeddings": 32768}
_DEFAULTS = {
    "mistral": {"sliding_window": 4096, "max_position_embeddings": 131072},
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), _QWEN_DEFAULTS),
}


class _Fields(msgspec.Struct, frozen=True):
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=MAX_LAYERS)]
    num_attention_heads: Count
    vocab_size: Count
    architectures: tuple[str, ...] = ()
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: Real = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: Count | None = None
    use_sliding_window: bool = False
    max_window_layers: int = 28
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None
    num_experts: Annotated[int, msgspec.Meta(ge=0)] | None = None
    num_local_experts: Annotated[int, msgspec.Meta(ge=0)] = 128
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] = ()


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    width: int
    normalize: bool


@dataclass(frozen=True)
class Layer:
    """What may differ from one layer to the next."""

    window: int | None
    experts: Experts | None


@dataclass(frozen=True)
class Config:
    model_type: str
    vocabulary: int
    hidden: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    rotary: Rotary
    max_positions: int
    layers: tuple[Layer, ...]


def read_config(content: Mapping[str, Any]) -> Config:
    family = content.get("model_type")
    check_choice("model_type", family, MODEL_TYPES)
    stated = {**_DEFAULTS.get(str(family), {}), **content}
    given = {key: value for key, value in stated.items() if value is not None}
    for key, neutral in _NEUTRAL.items():
        if key in given and given[key] not in neutral:
            raise ArgumentError(f"{key} is {given[key]!r}, which is not implemented; expected {neutral[0]!r}")
    _check_spelling(content)
    fields = converted(given, _Fields)
    for name in fields.architectures:
        if not name.endswith("ForCausalLM"):
            raise ArgumentError(f"the architecture {name} is not implemented; expected a ...ForCausalLM")

    heads = fields.num_attention_heads
    kv_heads, head_dim = fields.num_key_value_heads or heads, fields.head_dim or fields.hidden_size // heads
    if heads % kv_heads:
        raise ArgumentError(f"num_attention_heads is {heads}; expected a multiple of the {kv_heads} KV heads")
    if head_dim % 2 or not head_dim:
        raise ArgumentError(f"head_dim is {head_dim}; expected an even size, since pairs are rotated")
    rotary = read_rotary(given, fields.max_position_embeddings)
    return Config(
        model_type=str(family),
        vocabulary=fields.vocab_size,
        hidden=fields.hidden_size,
        mlp_width=fields.intermediate_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        eps=fields.rms_norm_eps,
        qkv_bias=fields.attention_bias or family == "qwen2",
        output_bias=fields.attention_bias and family != "qwen2",
        mlp_bias=fields.mlp_bias,
        qk_norm=family in ("qwen3", "qwen3_moe"),
        rotary=rotary,
        max_positions=max(fields.max_position_embeddings, rotary.stretched_positions),
        layers=tuple(
            Layer(window, _experts(fields, index) if family == "qwen3_moe" else None)
            for index, window in enumerate(_windows(fields, str(family)))
        ),
    )


def _check_spelling(content: Mapping[str, Any]) -> None:
    """Configs have many keys that mean nothing here, but a misspelt one would silently give its default."""
    read = {*_Fields.__struct_fields__, "rope_theta", "rope_scaling", "rope_parameters"}
    absent = sorted(read - {*content, "architectures"})
    for key in content:
        if key not in read and not key.startswith("_"):
            for nearest in difflib.get_close_matches(key, absent, n=1, cutoff=0.9):
                raise ArgumentError(f"unknown key {key!r} (did you mean {nearest!r}?); correct or remove it")


def _windows(fields: _Fields, family: str) -> list[int | None]:
    count, window, kinds = fields.num_hidden_layers, fields.sliding_window, fields.layer_types
    if family.startswith("qwen") and not fields.use_sliding_window:
        window = None
    if kinds is not None:
        if len(kinds) != count:
            raise ArgumentError(
                f"layer_types has {len(kinds)} items; expected one for each of {count} layers"
            )
        if window is None and "sliding_attention" in kinds:
            raise ArgumentError("layer_types has sliding_attention, but no sliding_window is in use")
        return [window if kind == "sliding_attention" else None for kind in kinds]
    if family == "llama" and window is not None and window < fields.max_position_embeddings:
        raise ArgumentError(
            f"sliding_window is {window}, which a llama model does not define; "
            "add layer_types to say which layers use it, or set it to null"
        )
    first = fields.max_window_layers if family in ("qwen2", "qwen3") else 0
    return [window if index >= first else None for index in range(count)]


def _experts(fields: _Fields, index: int) -> Experts | None:
    # Newer releases of transformers write the second name.
    count = fields.num_local_experts if fields.num_experts is None else fields.num_experts
    if not count or index in fields.mlp_only_layers or (index + 1) % fields.decoder_sparse_step:
        return None
    if fields.num_experts_per_tok > count:
        raise ArgumentError(
            f"num_experts_per_tok is {fields.num_experts_per_tok}; expected at most the {count} experts"
        )
    return Experts(count, fields.num_experts_per_tok, fields.moe_intermediate_size, fields.norm_topk_prob)
