"""Quantizing matrices and whole checkpoints to MLX's affine format."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from quiree.runtime.architecture import EMBEDDING, HEAD, MODEL_TYPES, ROUTER, input_width, role
from quiree.runtime.arrays import to_host
from quiree.runtime.checkpoint import Checkpoint, affine_names, open_checkpoint
from quiree.runtime.checkpoint_writer import ShardWriter, is_written_checkpoint, write_json
from quiree.runtime.checks import check_choice, check_dtype, check_shape
from quiree.runtime.dtypes import F32, FLOATS, U8, U32, HostArray
from quiree.runtime.errors import ArgumentError, about
from quiree.runtime.files import PathLike, read_bytes, read_text, user_path
from quiree.runtime.model_folders import COMPANIONS, CONFIG, list_folder
from quiree.runtime.outputs import check_replaceable, replacing
from quiree.runtime.quantized import BITS, GROUP_SIZES, AffineWeight, check_affine_format

_BLOCK_ELEMENTS = 1 << 17  # A block's f32 copy stays in the L2 cache.
_SMALLEST_STEP = np.float32(1e-7)
_LARGEST_WEIGHT = 1e30  # Divided by the smallest step, it still fits f32.
_ROUTER_FORMAT = {"bits": 8, "group_size": 64}  # As in mlx-lm: a small error here picks other experts.
_OUTPUT_KIND = "an earlier output of `quiree quantize`"


def quantize_affine(matrix: Any, *, bits: int = 4, group_size: int = 64) -> AffineWeight:
    """Gives the same bits as `mlx.core.quantize` on the CPU.

    matrix: [N, K] or [E, N, K] in bf16, f16 or f32, which the scales and offsets keep.
    Scales may be negative, and a value may be off by a whole step at one end of its group's range.
    """
    with about("quantize_affine"):
        return _quantize("matrix", matrix, bits, group_size)


def _quantize(name: str, matrix: Any, bits: int, group_size: int) -> AffineWeight:
    dtype = check_dtype(name, matrix, *FLOATS)
    *bank, n, k = check_shape(name, matrix, *(("E", "N", "K") if len(matrix.shape) > 2 else ("N", "K")))
    check_choice("group_size", group_size, GROUP_SIZES)
    check_affine_format(bits, int(group_size), k)
    bits, group_size = int(bits), int(group_size)
    matrix = to_host(matrix, name)
    packed = np.empty((*bank, n, k * bits // 32), U32)
    scales, offsets = (np.empty((*bank, n, k // group_size), dtype) for _ in range(2))
    rows = max(1, _BLOCK_ELEMENTS // k)
    for expert in np.ndindex(*bank):
        for start in range(0, n, rows):
            block = (*expert, slice(start, start + rows))
            groups = matrix[block].astype(F32, order="C").reshape(-1, k // group_size, group_size)
            low, high = groups.min(axis=-1), groups.max(axis=-1)
            if not (_in_range(low).all() and _in_range(high).all()):
                _check_values(name, matrix)
            scale, offset = _fit_groups(low, high, bits)
            # Codes come from the f32 scale and offset, before these are rounded to the weight's dtype.
            groups -= offset[..., None]
            groups /= scale[..., None]
            codes = np.rint(groups, out=groups).clip(0, 2**bits - 1, out=groups).astype(U8)
            packed[block], scales[block], offsets[block] = _pack(codes.reshape(-1, k), bits), scale, offset
    return AffineWeight(packed, scales, offsets, bits=bits, group_size=group_size)


def _in_range(values: HostArray) -> HostArray:
    return np.asarray(np.abs(values.astype(F32, copy=False)) <= _LARGEST_WEIGHT)


def _check_values(name: str, array: HostArray) -> None:
    values = array.reshape(-1)
    for start in range(0, values.size, _BLOCK_ELEMENTS):
        fine = _in_range(values[start : start + _BLOCK_ELEMENTS])
        if not fine.all():
            where = [int(index) for index in np.unravel_index(start + fine.argmin(), array.shape)]
            raise ArgumentError(
                f"{name} holds {array[tuple(where)]} at {where}; "
                f"expected finite values of magnitude up to {_LARGEST_WEIGHT:g}"
            )


def _fit_groups(low: HostArray, high: HostArray, bits: int) -> tuple[HostArray, HostArray]:
    """Scales and offsets, in f32, that make both zero and the end of larger magnitude exact."""
    step = np.maximum((high - low) / np.float32(2**bits - 1), _SMALLEST_STEP)
    from_low = np.abs(low) > np.abs(high)
    edge, scale = np.where(from_low, low, high), np.where(from_low, step, -step)
    steps_to_zero = np.rint(edge / scale)
    np.divide(edge, steps_to_zero, out=scale, where=steps_to_zero != 0)
    return scale, np.where(steps_to_zero != 0, edge, 0)


def _pack(codes: HostArray, bits: int) -> HostArray:
    """Turns uint8 [N, K] into the bit streams uint32 [N, K * bits / 32]."""
    # Closes the gap in each pair of lanes, until 8 codes fill the low `bits` bytes of a 64-bit lane.
    lanes = codes
    for size in (1, 2, 4):
        pairs = lanes.view(f"<u{2 * size}")
        lanes = pairs & (256**size - 1) | pairs >> 8 * size << bits * size
    streams = lanes.view(U8).reshape(len(codes), -1, 8)[..., :bits]
    return np.ascontiguousarray(streams).reshape(len(codes), -1).view(U32)


class QuantizeSummary(msgspec.Struct, frozen=True):
    """What `quantize_checkpoint` did. Norms and bias vectors are always dense, and are not listed."""

    output: str
    bits: int
    group_size: int
    quantized: list[str]  # Module paths.
    overrides: dict[str, dict[str, int]]  # Those of them that have another format.
    dense: dict[str, str]  # The matrices left dense, each with the reason.
    bytes_before: int  # Of tensor data.
    bytes_after: int


def quantize_checkpoint(
    model: PathLike,
    output: PathLike,
    *,
    bits: int = 4,
    group_size: int = 64,
    progress: Callable[[str, int, int], None] | None = None,
) -> QuantizeSummary:
    """Writes a folder that `open_checkpoint` and mlx-lm load, whole or not at all.

    model: a folder or a Hugging Face id.  output: a new or empty folder, or an earlier output.
    progress: called after each tensor with its name, the number done and the number in all.
    """
    check_choice("bits", bits, BITS)
    check_choice("group_size", group_size, GROUP_SIZES)
    default = {"bits": int(bits), "group_size": int(group_size)}
    destination = user_path("output", output)
    with suppress(OSError):
        if isinstance(model, str | os.PathLike) and Path(model).exists() and destination.samefile(model):
            raise ArgumentError(f"the output {destination} is the model itself; choose another output")
    check_replaceable(destination, is_written_checkpoint, _OUTPUT_KIND)  # Before any download.

    source = open_checkpoint(model)
    with about(os.fspath(model)):
        formats, dense = _plan(source, default)
    overrides = {path: static for path, static in formats.items() if static != default}
    block = default | {"mode": "affine"} | overrides
    # Libraries disagree on whether a config that is silent about it has a tied head.
    config = source.config | {"tie_word_embeddings": source.tied}
    companions = _read_companions(source.folder)

    with replacing(destination, is_written_checkpoint, _OUTPUT_KIND) as draft:
        write_json(draft / CONFIG, config | {"quantization": block, "quantization_config": block})
        for name, content in companions.items():
            (draft / name).write_bytes(content)
        writer = ShardWriter(draft)
        for done, name in enumerate(source.names, 1):
            writer.add(_convert(source, name, formats))
            if progress is not None:
                progress(name, done, len(source.names))
        writer.finish()
    return QuantizeSummary(
        output=str(destination),
        bits=default["bits"],
        group_size=default["group_size"],
        quantized=list(formats),
        overrides=overrides,
        dense=dense,
        bytes_before=sum(source.spec(name).nbytes for name in source.names),
        bytes_after=writer.total_bytes,
    )


def _plan(source: Checkpoint, default: dict[str, int]) -> tuple[dict[str, dict[str, int]], dict[str, str]]:
    """The format of each module to quantize, and why each other matrix stays dense."""
    # Elsewhere a matrix may be transposed, or renamed by mlx-lm, and the output would not load.
    check_choice("model_type", source.config.get("model_type"), MODEL_TYPES)
    if any(name.endswith(".scales") for name in source.names):
        raise ArgumentError("the model is already quantized; give the unquantized one that it was made from")
    for name in (f"{EMBEDDING}.weight", f"{EMBEDDING if source.tied else HEAD}.weight"):
        if name not in source.names:
            raise ArgumentError(f"tensor {name!r} is missing; expected a whole causal language model")
    formats, dense = {}, {}
    for name in source.names:
        if len(source.spec(name).shape) < 2:
            continue
        path = name.removesuffix(".weight")
        k = input_width(source.config, path)
        if k is None or path == name:
            raise ArgumentError(f"tensor {name!r} is not a layer of the model that {CONFIG} describes")
        static = _ROUTER_FORMAT if role(path) == ROUTER else default
        group_size = max(static["group_size"], default["group_size"])
        if k % group_size:
            dense[path] = f"K={k} is not a multiple of group_size={group_size}"
        else:
            formats[path] = dict(static)
    if not formats:
        raise ArgumentError(f"no layer's K is a multiple of group_size={default['group_size']}")
    return formats, dense


def _convert(source: Checkpoint, name: str, formats: dict[str, dict[str, int]]) -> dict[str, HostArray]:
    tensor, path = source.tensor(name), name.removesuffix(".weight")
    with about(source.folder):
        if path in formats:
            weight = _quantize(f"tensor {name!r}", tensor, **formats[path])
            return dict(zip(affine_names(path), weight.arrays(), strict=True))
        _check_values(f"tensor {name!r}", tensor)
    return {name: tensor}


def _read_companions(folder: Path) -> dict[str, bytes]:
    """Text loses any byte-order mark, on which tokenizer libraries fail."""
    paths = [folder / name for name in sorted(set(COMPANIONS).intersection(list_folder(folder)))]
    return {p.name: read_bytes(p) if p.suffix == ".model" else read_text(p).encode() for p in paths}
