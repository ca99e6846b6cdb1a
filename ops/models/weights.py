"""Reads a decoder's weights from a checkpoint, which must hold exactly those that its config describes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from quiree.ops.models.config import Config, Layer
from quiree.runtime.architecture import EMBEDDING, HEAD
from quiree.runtime.checkpoint import Checkpoint, affine_names
from quiree.runtime.checks import check_dtype, check_shape
from quiree.runtime.dtypes import FLOATS, DType, parse_dtype
from quiree.runtime.errors import ArgumentError
from quiree.runtime.model_folders import CONFIG
from quiree.runtime.quantized import AffineWeight
from quiree.runtime.trees import Tensor

NORM = "model.norm"
GATES, UPS, DOWNS = (f"mlp.switch_mlp.{name}_proj" for name in ("gate", "up", "down"))

# By module path within the layer, with ".bias" after that of a bias.
LayerWeights = dict[str, Any]


@dataclass(frozen=True)
class Weights:
    """A matrix is an `AffineWeight` or an array. A tied head is the embedding itself."""

    embedding: Any
    layers: tuple[LayerWeights, ...]
    norm: Any
    head: Any

    @property
    def dtype(self) -> DType:
        floats = self.embedding.scales if isinstance(self.embedding, AffineWeight) else self.embedding
        return parse_dtype(floats.dtype)


def layer_path(index: int) -> str:
    return f"model.layers.{index}"


def layer_shapes(config: Config, layer: Layer) -> dict[str, tuple[int, ...]]:
    hidden, q, kv = config.hidden, config.heads * config.head_dim, config.kv_heads * config.head_dim
    shapes: dict[str, tuple[int, ...]] = {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}

    def projection(path: str, n: int, k: int, biased: bool) -> None:
        shapes.update({path: (n, k)} | ({f"{path}.bias": (n,)} if biased else {}))

    for name, width in ("q", q), ("k", kv), ("v", kv):
        projection(f"self_attn.{name}_proj", width, hidden, config.qkv_bias)
    projection("self_attn.o_proj", hidden, q, config.output_bias)
    if config.qk_norm:
        shapes["self_attn.q_norm"] = shapes["self_attn.k_norm"] = (config.head_dim,)
    if layer.experts:
        count, width = layer.experts.count, layer.experts.width
        shapes["mlp.gate"], shapes[DOWNS] = (count, hidden), (count, hidden, width)
        shapes[GATES] = shapes[UPS] = (count, width, hidden)
    else:
        projection("mlp.gate_proj", config.mlp_width, hidden, config.mlp_bias)
        projection("mlp.up_proj", config.mlp_width, hidden, config.mlp_bias)
        projection("mlp.down_proj", hidden, config.mlp_width, config.mlp_bias)
    return shapes


def read_weights(checkpoint: Checkpoint, config: Config) -> Weights:
    unread = set(checkpoint.names)

    def read(path: str, shape: tuple[int, ...]) -> Any:
        names = [path] if path.endswith(".bias") else affine_names(path)
        if names[0] not in unread:
            raise ArgumentError(f"tensor {names[0]!r} is missing, though {CONFIG} describes it")
        unread.difference_update(names)
        value = checkpoint.weight(path) if len(shape) > 1 else checkpoint.tensor(names[0])
        logical: Any = value
        if isinstance(value, AffineWeight):
            logical = Tensor.of((*value.packed.shape[:-1], value.k), value.scales.dtype)
        check_shape(f"tensor {names[0]!r}", logical, *shape, why=f"by the sizes in {CONFIG}")
        check_dtype(f"tensor {names[0]!r}", logical, *FLOATS)
        return value

    def read_layer(path: str, layer: Layer) -> LayerWeights:
        weights = {name: read(f"{path}.{name}", shape) for name, shape in layer_shapes(config, layer).items()}
        dense = [name for name in (GATES, UPS, DOWNS) if isinstance(weights.get(name), np.ndarray)]
        if len(dense) == 3:  # As [hidden, E, I], it is one matrix over the outputs of all the experts.
            weights[DOWNS] = np.ascontiguousarray(weights[DOWNS].swapaxes(0, 1))
        elif dense:
            raise ArgumentError(
                f"{path}.{dense[0]} is dense beside quantized experts, which is not implemented; "
                "quantize with a group size that divides both widths"
            )
        return weights

    table = (config.vocabulary, config.hidden)
    embedding = read(EMBEDDING, table)
    layers = tuple(read_layer(layer_path(index), layer) for index, layer in enumerate(config.layers))
    norm, head = read(NORM, (config.hidden,)), embedding if checkpoint.tied else read(HEAD, table)
    if unread:
        raise ArgumentError(
            f"tensor {min(unread)!r} has no place in the {config.model_type} decoder that {CONFIG} describes"
        )
    return Weights(embedding, layers, norm, head)
