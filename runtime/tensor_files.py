"""Safetensors files.

The library writes them and checks their layout. Their headers are also read here, because it can't
give fp8 to NumPy, lets a repeated name pass, and does not say which tensor is at fault.
"""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec
import numpy as np
import safetensors
import safetensors.numpy

from quiree.runtime import dtypes
from quiree.runtime.checks import check_dtype
from quiree.runtime.dtypes import HostArray
from quiree.runtime.errors import ArgumentError, about, unknown_name
from quiree.runtime.files import IN_LFS, LFS_POINTER, PathLike
from quiree.runtime.trees import Tensor

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_MAX_AXES = 64  # NumPy's.
_LENGTH_BYTES = 8
_METADATA = "__metadata__"
_DTYPES = {
    "BF16": dtypes.BF16, "F16": dtypes.F16, "F32": dtypes.F32, "F8_E4M3": dtypes.FP8, "BOOL": dtypes.BOOL,
    "I8": dtypes.I8, "I16": dtypes.I16, "I32": dtypes.I32,
    "U8": dtypes.U8, "U16": dtypes.U16, "U32": dtypes.U32,
}  # fmt: skip
_OTHER_FORMATS = {
    LFS_POINTER: IN_LFS,
    b"GGUF": "a GGUF file, not a safetensors file",
    b"PK\x03\x04": "a zip archive, such as a PyTorch pickle, not a safetensors file",
}

_Size = Annotated[int, msgspec.Meta(ge=0)]


class _Entry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=_MAX_AXES)]
    data_offsets: tuple[_Size, _Size]

    def tensor(self) -> Tensor:
        if self.dtype not in _DTYPES:
            raise ArgumentError(f"dtype {self.dtype!r} is not supported; supported: {', '.join(_DTYPES)}")
        tensor = Tensor.of(self.shape, _DTYPES[self.dtype])
        # NumPy refuses huge axes even beside an empty one.
        if Tensor(tuple(filter(None, self.shape)), tensor.element).nbytes > sys.maxsize:
            raise ArgumentError(f"the size of {tensor} overflows 64 bits")
        begin, end = self.data_offsets
        if end - begin != tensor.nbytes:
            raise ArgumentError(f"it has {end - begin} bytes; expected {tensor.nbytes} for {tensor}")
        return tensor


class TensorFile:
    """A checked safetensors file, whose tensors are read one at a time. It holds nothing open."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).absolute()
        self.tensors: dict[str, Tensor] = {}
        self._starts: dict[str, int] = {}
        with self._open() as file:
            self._version = _version(file)
            size = os.fstat(file.fileno()).st_size
            for name, fields in sorted(_read_header(file, size).items()):
                if name != _METADATA:
                    with about(f"tensor {name!r}"):
                        self._add(name, fields, data_start=file.tell(), file_size=size)
            try:
                safetensors.safe_open(self.path, "numpy", backend="pread")  # Finds gaps and overlaps.
            except safetensors.SafetensorError as error:
                raise ArgumentError(f"the file is damaged: {error}") from None

    def read(self, name: str) -> HostArray:
        """A new array, aligned whatever the tensor's offset in the file."""
        with self._open() as file:
            if name not in self.tensors:
                raise unknown_name("tensor", name, self.tensors)
            tensor = self.tensors[name]
            array = np.empty(tensor.shape, tensor.dtype)
            file.seek(self._starts[name])
            count = file.readinto(array.reshape(-1).view(np.uint8).data)  # type: ignore[attr-defined]
            if count != tensor.nbytes or _version(file) != self._version:
                raise ArgumentError(f"the file changed before tensor {name!r} was read; open it again")
        return array

    def _add(self, name: str, fields: object, data_start: int, file_size: int) -> None:
        try:
            entry = msgspec.convert(fields, _Entry)
        except msgspec.ValidationError as error:
            raise ArgumentError(f"its header entry is damaged: {error}") from None
        self.tensors[name] = entry.tensor()
        self._starts[name], end = (data_start + offset for offset in entry.data_offsets)
        if end > file_size:
            raise ArgumentError(
                f"it ends at byte {end}, but the file is truncated at {file_size}; copy or download it again"
            )

    @contextmanager
    def _open(self) -> Iterator[BinaryIO]:
        try:
            with self.path.open("rb") as file, about(self.path):
                yield file
        except OSError as error:
            raise ArgumentError(f"can't read {self.path}: {error.strerror or error}") from None


def _version(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    unique = dict(pairs)
    if len(unique) < len(pairs):
        [(name, count)] = Counter(name for name, _ in pairs).most_common(1)
        raise ArgumentError(f"the name {name!r} is repeated: the header has it {count} times")
    return unique


def _read_header(file: BinaryIO, file_size: int) -> dict[str, Any]:
    """Leaves the file at the start of the data."""
    opening = file.read(32)
    for magic, what in _OTHER_FORMATS.items():
        if opening.startswith(magic):
            raise ArgumentError(f"this is {what}")
    length = int.from_bytes(opening[:_LENGTH_BYTES], "little")
    if length > MAX_HEADER_BYTES:
        raise ArgumentError(
            f"this is not a safetensors file: its header length is {length}; the limit is {MAX_HEADER_BYTES}"
        )
    if _LENGTH_BYTES + length > file_size:
        raise ArgumentError(
            f"the file is truncated at {file_size} bytes, inside its header; copy or download it again"
        )
    file.seek(_LENGTH_BYTES)
    try:
        header = json.loads(file.read(length).decode(), object_pairs_hook=_without_repeats)
    except ArgumentError:
        raise
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"the header is damaged: {error}") from None
    if not isinstance(header, dict):
        raise ArgumentError("the header is damaged: it is not a JSON object")
    return header


def write_tensors(path: PathLike, tensors: Mapping[str, HostArray], framework: str | None = None) -> None:
    """The same tensors, in any order, give the same bytes. Loaders read `framework` from the metadata.

    Raises OSError if the file can't be written, which `outputs.replacing` reports with the folder's name.
    """
    path = Path(path)
    if _METADATA in tensors:
        raise ArgumentError(f"a tensor can't be named {_METADATA!r}, which the format reserves")
    for name, array in tensors.items():
        check_dtype(f"tensor {name!r}", array, *_DTYPES.values())
    # The library takes an array's memory as it lies, whatever its strides.
    contiguous = {name: np.asarray(array, order="C") for name, array in tensors.items()}

    # It also makes its file private, so an empty one shows which permissions the umask gives.
    existed = path.exists()
    with path.open("ab") as probe:
        mode = os.fstat(probe.fileno()).st_mode
    if not existed:
        path.unlink()
    try:
        safetensors.numpy.save_file(contiguous, path, {"format": framework} if framework else None)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    path.chmod(mode)
