"""A decoder of any size from its config alone. Its weights are random, and made where it is loaded."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from quiree.compiler import models
from quiree.compiler.bundling import ModelParts
from quiree.compiler.entries import Source
from quiree.compiler.sources import Job
from quiree.ops.draw import Draw
from quiree.ops.models.config import read_config
from quiree.ops.models.decoder import Decoder
from quiree.ops.models.reference import Reference
from quiree.ops.models.weights import Weights, layer_shapes
from quiree.runtime import files
from quiree.runtime.dtypes import parse_dtype
from quiree.runtime.errors import ArgumentError, about
from quiree.runtime.manifest import ModelInfo
from quiree.runtime.mlx_config import DEFAULT_GROUP_SIZE
from quiree.runtime.parity import Progress

_DEFAULT_BITS = 4
# Each one stores a row of logits, and one of each layer's output.
_CHECK_TOKENS = 6


def from_config(path: Path, parameters: Mapping[str, Any], progress: Progress) -> Job:
    """Layers that are alike have the same values, each in memory of its own."""
    options, draw = models.read_options({"bits": _DEFAULT_BITS, **parameters}), Draw()
    with about(path):
        try:
            content = msgspec.json.decode(files.read_text(path), type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            raise ArgumentError(f"it is not a model's config: {error}") from None
        config = read_config(content)
    (context, pages, buckets), dtype = models.sizes_of(options, config), parse_dtype(options.dtype or "bf16")

    @functools.cache
    def weight(name: str, shape: tuple[int, ...]) -> Any:
        if len(shape) == 1:
            return draw.uniform(shape, dtype, *((-0.1, 0.1) if name.endswith(".bias") else (0.5, 1.5)))
        if options.bits is None:
            raise ArgumentError("bits is none, but a model with random weights is always quantized")
        return draw.affine(shape, dtype, options.bits, options.group_size or DEFAULT_GROUP_SIZE)

    table = config.vocabulary, config.hidden
    weights = Weights(
        weight("embedding", table),
        tuple(
            {name: weight(name, shape) for name, shape in layer_shapes(config, layer).items()}
            for layer in config.layers
        ),
        weight("norm", (config.hidden,)),
        weight("embedding" if content.get("tie_word_embeddings") else "head", table),
    )
    progress("tracing the decoder", 0, 1)
    decoder = Decoder(config, dtype, options.page_size, options.activations)
    sources = [
        _with_recipes(s, draw) for s in models.entries_of(decoder, weights, options, context, pages, buckets)
    ]
    reference = Reference(config, weights, dtype, options.kv, options.activations)
    check, answers = models.check_case(reference, min(_CHECK_TOKENS, context), progress)
    info = ModelInfo(
        config.model_type,
        config.vocabulary,
        context,
        options.sequences,
        pages,
        options.page_size,
        (),
        None,
        check,
    )
    return Job(sources, model=ModelParts(info, answers, {}))


def _with_recipes(source: Source, draw: Draw) -> Source:
    def recipe(leaf: Any) -> Any:
        return draw.sample_of(leaf) or leaf

    weights = [{name: recipe(leaf) for name, leaf in leaves.items()} for leaves in source.weights]
    return dataclasses.replace(source, weights=weights)
