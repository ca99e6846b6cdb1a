"""A whole decoder as the entries of a bundle, with its check case and its tokenizer."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
import numpy as np

from quiree.compiler.bundling import Compiled, ModelParts
from quiree.compiler.entries import Source, convert_parameter, parse_buckets
from quiree.compiler.tracing import trace
from quiree.compiler.tuning_files import with_tuning
from quiree.ops.kv_cache import DEFAULT_PAGE_SIZE
from quiree.ops.models.config import Config, read_config
from quiree.ops.models.decoder import Decoder
from quiree.ops.models.reference import Reference
from quiree.ops.models.weights import NORM, Weights, layer_path, read_weights
from quiree.ops.options import dtype_option
from quiree.runtime import model_cases, trees
from quiree.runtime.architecture import EMBEDDING, HEAD
from quiree.runtime.checkpoint import Checkpoint, open_checkpoint
from quiree.runtime.checks import check_choice, check_positive
from quiree.runtime.compare import TIERS, nmse
from quiree.runtime.dtypes import F16, F32, FLOATS, I32, DType, HostArray, parse_dtype
from quiree.runtime.errors import ArgumentError, about, unknown_name
from quiree.runtime.files import PathLike
from quiree.runtime.integers import ceil_div
from quiree.runtime.limits import check_parameters, check_size
from quiree.runtime.manifest import ModelCheck, ModelInfo
from quiree.runtime.mlx_config import DEFAULT_GROUP_SIZE
from quiree.runtime.model_folders import CONFIG
from quiree.runtime.outputs import scratch
from quiree.runtime.parity import Progress
from quiree.runtime.quantize import quantize_checkpoint
from quiree.runtime.quantized import KV_FORMATS, AffineWeight, QuantizedKV
from quiree.runtime.tokenizer import read_end_tokens, read_tokenizer
from quiree.runtime.trees import Tensor
from quiree.targets.catalog import resolve

DEFAULT_CONTEXT = 8192
DEFAULT_CACHED_TOKENS = 16384
DEFAULT_CHUNK = 256

# Enough to cross a page. Only the last ones' logits are stored, since a row of those is large.
_CHECK_TOKENS = 40
_CHECK_LOGITS = 16
# How many times the error of plain rounding a target may show. A layer's varies more by chance.
_LOGITS_SLACK = 2
_LAYER_SLACK = 6


class Options(msgspec.Struct, frozen=True):
    bits: int | None = None
    group_size: int | None = None
    kv: str | None = None
    dtype: Any = None
    activations: str | None = None
    context: int | None = None
    sequences: int = 8
    pages: int | None = None
    page_size: int = DEFAULT_PAGE_SIZE
    tokens: Any = None


def compile_model(
    model: PathLike, *, targets: str | Iterable[str] = "cpu", tuning: PathLike | None = None, **options: Any
) -> Compiled:
    """Compiles the whole decoder in a folder, or with a Hugging Face id. `save` writes it for `load_model`.

    bits, group_size: quantize a dense checkpoint first.  kv: "int8", "fp8" or "int4" quantizes the cache.
    dtype: that of the activations and of a plain cache.  activations: "int8", as in `ops.affine_linear`.
    context: the most tokens of a sequence.  pages, page_size: the cache that all sequences share.
    sequences: the most in one call of the program.  tokens: the buckets.
    """
    variants = with_tuning(resolve(targets), tuning)
    sources, parts = from_model(model, options)
    return Compiled(sources, variants, model=parts)


def from_model(
    model: PathLike, parameters: Mapping[str, Any], progress: Progress | None = None
) -> tuple[list[Source], ModelParts]:
    report = progress or (lambda *step: None)
    options, checkpoint = read_options(parameters), open_checkpoint(model)
    with about(checkpoint.folder / CONFIG):
        config = read_config(checkpoint.config)
    context, pages, buckets = sizes_of(options, config)
    end_tokens, (files, template) = read_end_tokens(checkpoint), read_tokenizer(checkpoint.folder)
    weights = _weights(model, checkpoint, config, options, progress)
    dtype = weights.dtype if options.dtype is None else parse_dtype(options.dtype)

    report("tracing the decoder", 0, 1)
    decoder = Decoder(config, dtype, options.page_size, options.activations)
    with about(os.fspath(model)):
        sources = entries_of(decoder, weights, options, context, pages, buckets)
        reference = Reference(config, weights, dtype, options.kv, options.activations)
        check, answers = check_case(reference, min(_CHECK_TOKENS, context), report)
    info = ModelInfo(
        model_type=config.model_type,
        vocabulary=config.vocabulary,
        context=context,
        sequences=options.sequences,
        pages=pages,
        page_size=options.page_size,
        end_tokens=end_tokens,
        chat=template,
        check=check,
    )
    return sources, ModelParts(info, answers, files)


def read_options(parameters: Mapping[str, Any]) -> Options:
    types = {field.name: field.type for field in msgspec.structs.fields(Options)}
    for key in parameters:
        if key not in types:
            raise unknown_name("parameter", key, types)
    options = Options(
        **{
            key: value if types[key] is Any else convert_parameter(key, value, types[key])
            for key, value in parameters.items()
        }
    )
    check_choice("kv", options.kv, (None, *KV_FORMATS))
    check_choice("activations", options.activations, (None, "int8"))
    if options.dtype is not None:
        dtype_option("dtype", options.dtype, *FLOATS)
    for name in ("context", "sequences", "pages", "page_size"):
        if getattr(options, name) is not None:
            check_positive(name, getattr(options, name))
    check_parameters(msgspec.structs.asdict(options))
    if options.group_size is not None and options.bits is None:
        raise ArgumentError("group_size is for quantizing, so give bits too")
    return options


def sizes_of(options: Options, config: Config) -> tuple[int, int, list[int]]:
    """The context, the count of pages and the buckets."""
    size = options.page_size
    cached = options.pages * size if options.pages else DEFAULT_CONTEXT
    context = options.context or min(config.max_positions, DEFAULT_CONTEXT, cached)
    if context > config.max_positions:
        raise ArgumentError(
            f"context is {context}; expected at most the model's {config.max_positions} positions"
        )
    needed = ceil_div(context, size)
    pages = options.pages or max(needed, min(options.sequences * needed, DEFAULT_CACHED_TOKENS // size))
    if pages < needed:
        raise ArgumentError(f"pages is {pages}; a context of {context} needs {needed} pages of {size} tokens")
    # Now, in the cache's narrowest dtype, since reading or quantizing the weights can take minutes.
    for tensor in trees.leaves(_cache((pages * size, 2 * config.kv_heads, config.head_dim), F16, options.kv)):
        check_size("a layer's cache", tensor)
    if options.tokens is None:
        return (
            context,
            pages,
            sorted({min(count, context) for count in (1, options.sequences, DEFAULT_CHUNK)}),
        )
    buckets = sorted(set(parse_buckets(options.tokens)))
    if buckets[-1] > context:
        raise ArgumentError(
            f"tokens has a bucket of {buckets[-1]}; expected at most the context of {context}"
        )
    return context, pages, buckets


def _weights(
    model: PathLike, checkpoint: Checkpoint, config: Config, options: Options, progress: Progress | None
) -> Weights:
    with scratch() as folder:
        if options.bits is not None:
            group_size = DEFAULT_GROUP_SIZE if options.group_size is None else options.group_size
            output = folder / "quantized"
            quantize_checkpoint(
                checkpoint.folder, output, bits=options.bits, group_size=group_size, progress=progress
            )
            checkpoint = open_checkpoint(output)
        with about(os.fspath(model)):
            weights = read_weights(checkpoint, config)
    quantized = any(isinstance(weight, AffineWeight) for layer in weights.layers for weight in layer.values())
    if options.activations and not quantized:
        raise ArgumentError(f"activations={options.activations} needs quantized weights; give bits too")
    return weights


def entries_of(
    decoder: Decoder, weights: Weights, options: Options, context: int, pages: int, buckets: list[int]
) -> list[Source]:
    config, sequences, size = decoder.config, options.sequences, options.page_size
    rows = Tensor.of([1], I32)
    tables = {
        # A sequence's new tokens may begin and end inside a page.
        "slices": (3, min(buckets[-1] // size + 2 * sequences, buckets[-1])),
        "num_slices": (1,),
        "kv_lens": (sequences,),
        "page_indices": (sequences, ceil_div(context, size)),
        "cu_q_lens": (sequences + 1,),
        "num_seqs": (1,),
    }
    cache = _cache((pages * size, 2 * config.kv_heads, config.head_dim), decoder.dtype, options.kv)
    arguments = {
        "tokens": rows,
        "positions": rows,
        "tables": {name: Tensor.of(shape, I32) for name, shape in tables.items()},
        "caches": (cache,) * len(config.layers),
        "rotary": (Tensor.of((context, config.head_dim // 2), F32),) * 2,
        "embedding": weights.embedding,
        "layers": weights.layers,
    }
    step = trace("step", decoder.step, arguments, donate=3, buckets=buckets, rows=(0, 1))
    # One bucket, since each costs as much to compile as one of the step's, and only parity calls it.
    layers = trace("layers", decoder.layers, arguments, donate=3, buckets=buckets[:2][-1:], rows=(0, 1))
    hidden = Tensor.of((buckets[-1], config.hidden), decoder.dtype)
    head_arguments = {"rows": rows, "hidden": hidden, "norm": weights.norm, "weight": weights.head}
    head = trace("head", decoder.head, head_arguments, buckets=[1, sequences])

    cos, sin = (table.astype(F32) for table in config.rotary.tables(context, config.head_dim))
    stored_layers = {
        name: leaf
        for index, layer in enumerate(weights.layers)
        for path in sorted(layer)
        for name, leaf in trees.named_leaves(layer[path], f"{layer_path(index)}.{path}")
    }
    body = [{"rotary.cos": cos, "rotary.sin": sin}, _stored(weights.embedding, EMBEDDING), stored_layers]
    head_path = EMBEDDING if weights.head is weights.embedding else HEAD
    return [
        Source("step", step, None, body),
        Source("head", head, None, [_stored(weights.norm, NORM), _stored(weights.head, head_path)]),
        Source("layers", layers, None, body),
    ]


def _stored(weight: Any, path: str) -> dict[str, HostArray]:
    return dict(trees.named_leaves(weight, path))


def _cache(shape: tuple[int, ...], dtype: DType, kv_format: str | None) -> Any:
    if kv_format is None:
        return Tensor.of(shape, dtype)
    one_row = trees.describe(QuantizedKV.empty((1, *shape[1:]), format=kv_format))
    return trees.build(one_row, lambda tensor: tensor.with_rows(shape[0]))


def check_case(reference: Reference, count: int, report: Progress) -> tuple[ModelCheck, dict[str, HostArray]]:
    config = reference.config
    tokens = (
        np.arange(1, count + 1) * 0x9E3779B1 % config.vocabulary
    )  # A multiplicative hash spreads them out.

    def tier(name: str, runs: HostArray, slack: int) -> float:
        if not np.isfinite(runs).all():
            raise ArgumentError(
                f"{name} gives NaN or infinity in {reference.dtype}; check its weights, or give a wider dtype"
            )
        return max(TIERS[reference.dtype], slack * max(nmse(runs[0], run) for run in runs[1:]))

    outputs, tiers = [], []
    with np.errstate(all="ignore"):
        for index, runs in enumerate(reference.layers(tokens)):
            report("right answers", index, len(config.layers))
            outputs.append(runs[0].astype(F32))
            compared = np.stack([model_cases.comparable(runs[0], run)[1] for run in runs])
            tiers.append(tier(f"layer {index}", compared, _LAYER_SLACK))
        logits = reference.logits(runs[:, -_CHECK_LOGITS:])
        logits_tier = tier("the head", model_cases.centered(logits), _LOGITS_SLACK)
    answers = {model_cases.LAYERS: np.stack(outputs), model_cases.LOGITS: logits[0].astype(F32)}
    return ModelCheck(tuple(tokens.tolist()), tuple(tiers), logits_tier), answers
