"""A checkpoint's projections as entries, each bound to its weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from quiree.compiler import answers
from quiree.compiler.bench.projections import projection_origin
from quiree.compiler.entries import Source, case_of, convert_parameter, parse_buckets
from quiree.compiler.tracing import Program, trace
from quiree.ops.affine import AFFINE_LINEAR
from quiree.ops.dense import LINEAR
from quiree.ops.draw import Draw
from quiree.runtime import trees
from quiree.runtime.checkpoint import Checkpoint
from quiree.runtime.compare import Answer
from quiree.runtime.dtypes import HostArray, parse_dtype
from quiree.runtime.errors import ArgumentError, about, unknown_name
from quiree.runtime.limits import MAX_ENTRIES, check_count
from quiree.runtime.parity import Progress
from quiree.runtime.quantized import AffineWeight

_DEFAULTS: dict[str, Any] = {"tokens": [1, 16, 128], "dtype": None, "activations": None}


def from_layers(
    checkpoint: Checkpoint,
    patterns: Sequence[str],
    parameters: Mapping[str, Any],
    progress: Progress | None = None,
) -> list[Source]:
    """An entry takes x, by default in the weights' float dtype, and for a bank of experts, an index."""
    for key in parameters:
        if key not in _DEFAULTS:
            raise unknown_name("parameter", key, _DEFAULTS)
    given = _DEFAULTS | dict(parameters)
    buckets, activations = (
        parse_buckets(given["tokens"]),
        convert_parameter("activations", given["activations"], str | None),
    )
    paths, sources = checkpoint.linears(*patterns), []
    check_count("entries", len(paths), MAX_ENTRIES)
    programs: dict[str, Program] = {}
    for done, path in enumerate(paths):
        if progress:
            progress(path, done, len(paths))
        with about(path):
            weight, bias = checkpoint.weight(path), checkpoint.bias(path)
            sources.append(_projection(path, weight, bias, buckets, given["dtype"], activations, programs))
    return sources


def _projection(
    path: str,
    weight: AffineWeight | HostArray,
    bias: HostArray | None,
    buckets: Sequence[int],
    dtype: object,
    activations: str | None,
    programs: dict[str, Program],
) -> Source:
    if isinstance(weight, AffineWeight):
        op, options, floats, k, bank = (
            AFFINE_LINEAR,
            {"activations": activations},
            weight.scales,
            weight.k,
            weight.packed.ndim > 2,
        )
    elif weight.ndim > 2:
        raise ArgumentError("a bank of experts must be quantized first, with `quiree quantize`")
    else:
        op, options, floats, k, bank = LINEAR, {}, weight, weight.shape[-1], False
    draw = Draw()
    x = draw.activations(answers.check_rows(buckets), k, parse_dtype(dtype or floats.dtype), outliers=True)
    inputs = {"x": x} | ({"matrix_index": np.array(len(floats) - 1, np.int32)} if bank else {})
    stored = {"weight": weight} | ({} if bias is None else {"bias": bias})

    def project(x: Any, *others: Any) -> Any:
        index, (matrix, *biases) = others[:bank], others[bank:]
        y = op.function(x, matrix, *index, **options)
        return (
            (y.astype(jnp.float32) + (biases[0][index] if bank else biases[0])).astype(y.dtype)
            if biases
            else y
        )

    kind = trees.show(trees.describe(inputs | stored))
    if kind not in programs:
        programs[kind] = trace(path, project, inputs | stored, buckets=buckets)
    _, *index = inputs.values()
    reference = op.reference(x, weight, *index, **options)
    if bias is not None:
        reference += bias[tuple(index)].astype(np.float64)
    weights = [dict(trees.named_leaves(value, f"{path}.{name}")) for name, value in stored.items()]
    return Source(
        path,
        programs[kind],
        case_of(list(inputs.values()), [Answer.of(reference, x.dtype)], draw),
        weights,
        projection_origin(op, options, inputs | stored, programs[kind].signature),
    )
