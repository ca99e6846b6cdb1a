import json
import math
import os
import random
import stat

import numpy as np
import pytest
import safetensors

from checkpoints import assert_same_bits
from quiree.runtime.dtypes import SHORT_NAMES
from quiree.runtime.errors import ArgumentError
from quiree.runtime.tensor_files import TensorFile, write_tensors
from quiree.runtime.trees import Tensor


@pytest.fixture
def path(tmp_path):
    return tmp_path / "some weights.safetensors"


def entry(name, dtype, shape, begin, end):
    return f'"{name}": ' + json.dumps({"dtype": dtype, "shape": shape, "data_offsets": [begin, end]})


def framed(header, data=b""):
    return len(header).to_bytes(8, "little") + header + data


def raw(*entries, data):
    return framed(("{" + ",".join(entries) + "}").encode(), data)


@pytest.mark.parametrize("dtype", SHORT_NAMES, ids=SHORT_NAMES.values())
def test_every_dtype_and_shape_comes_back(path, dtype):
    shapes = [(), (0,), (2, 0, 3), (5,), (3, 4)]
    tensors = {str(shape): (np.arange(math.prod(shape)) + 1).reshape(shape).astype(dtype) for shape in shapes}
    grid = tensors["(3, 4)"]
    tensors |= {
        "transposed": grid.T,
        "strided": grid[::-1, ::2],
        "repeated": np.broadcast_to(grid, (2, 3, 4)),
    }
    write_tensors(path, tensors, "np")
    file = TensorFile(path)
    assert file.tensors == {name: Tensor.of(array.shape, dtype) for name, array in tensors.items()}
    for name, array in tensors.items():
        assert_same_bits(file.read(name), array, name)


def test_bytes_depend_only_on_the_input(path):
    tensors = [(name, np.full(3, size, np.int8)) for size, name in enumerate("abcd")]
    contents = set()
    for order in (1, -1, 1, -1):
        write_tensors(path, dict(tensors[::order]), "mlx")
        contents.add(path.read_bytes())
    assert len(contents) == 1
    assert safetensors.safe_open(path, "numpy").metadata() == {"format": "mlx"}


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_permissions_follow_the_umask(path, umask, mode):
    earlier = os.umask(umask)
    try:
        write_tensors(path, {"a": np.zeros(1, np.int8)})
    finally:
        os.umask(earlier)
    assert stat.S_IMODE(path.stat().st_mode) == mode


@pytest.mark.parametrize(
    ("tensors", "message"),
    [({"a": np.zeros(1)}, "'a' has dtype float64"), ({"__metadata__": np.zeros(1, np.int8)}, "reserves")],
)
def test_what_could_not_be_read_back_is_not_written(path, tensors, message):
    with pytest.raises(ArgumentError, match=message):
        write_tensors(path, tensors)
    assert not path.exists()


def test_unaligned_offsets(path):
    words = np.array([0x76543210, 0xFEDCBA98], np.uint32)
    path.write_bytes(
        raw(entry("byte", "U8", [1], 0, 1), entry("words", "U32", [2], 1, 9), data=b"\7" + words.tobytes())
    )
    read = TensorFile(path).read("words")
    assert_same_bits(read, words)
    assert read.flags.aligned


ONE = entry("w", "U8", [1], 0, 1)
DAMAGE = {
    "repeated name": (raw(ONE, ONE, data=b"x"), "'w' is repeated"),
    "repeated name, other data": (raw(ONE, entry("w", "U8", [1], 1, 2), data=b"xy"), "'w' is repeated"),
    "unknown dtype": (raw(entry("w", "Q4_K", [1], 0, 1), data=b"x"), "'w': dtype 'Q4_K' is not supported"),
    "unsupported dtype": (raw(entry("w", "F64", [1], 0, 8), data=bytes(8)), "'w': dtype 'F64' is not"),
    "byte count": (
        raw(entry("w", "BF16", [2, 3], 0, 10), data=bytes(10)),
        "'w': it has 10 bytes; expected 12",
    ),
    "overflow": (raw(entry("w", "F32", [2**32, 2**32], 0, 0), data=b""), "'w': .* overflows"),
    "empty overflow": (raw(entry("w", "F32", [0, 2**62, 4], 0, 0), data=b""), "'w': .* overflows"),
    "negative size": (raw(entry("w", "U8", [-1], 0, 1), data=b"x"), "'w': its header entry is damaged"),
    "overlap": (raw(ONE, entry("v", "U8", [1], 0, 1), data=b"x"), "damaged.*`[vw]`"),
    "trailing bytes": (raw(ONE, data=b"xy"), "damaged"),
    "truncated data": (raw(entry("w", "U8", [4], 0, 4), data=b"xy"), "'w': .* truncated"),
    "truncated header": (raw(ONE, data=b"x")[:20], "truncated at 20 bytes"),
    "empty file": (b"", "truncated at 0 bytes"),
    "not JSON": (framed(b"{w"), "header is damaged"),
    "not an object": (framed(b"[]"), "header is damaged"),
    "deep nesting": (framed(b"[" * 100_000), "header is damaged"),
    "web page": (b"<!DOCTYPE html><html></html>", "not a safetensors file"),
    "LFS pointer": (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
    "GGUF": (b"GGUF\3\0\0\0" + bytes(32), "a GGUF file"),
}


@pytest.mark.parametrize(("content", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_bad_file_is_named_with_its_fault(path, content, message):
    path.write_bytes(content)
    with pytest.raises(ArgumentError, match=message) as caught:
        TensorFile(path)
    assert str(path) in str(caught.value)


def test_missing_file_and_missing_name(path):
    with pytest.raises(ArgumentError, match=r"some weights\.safetensors: No such file"):
        TensorFile(path)
    write_tensors(path, {"scales": np.zeros(1, np.float16)})
    with pytest.raises(ArgumentError, match=r"weights\.safetensors: unknown tensor 'scale' .*'scales'"):
        TensorFile(path).read("scale")


def test_a_file_replaced_after_opening_is_not_misread(path):
    write_tensors(path, {"b": np.ones(4, np.int8)})
    file = TensorFile(path)
    write_tensors(path, {"a": np.zeros(8, np.int8), "b": np.ones(4, np.int8)})
    with pytest.raises(ArgumentError, match="changed before tensor 'b' was read"):
        file.read("b")


def test_random_damage_gives_only_our_errors(path):
    write_tensors(path, {"a": np.ones((2, 3), np.float32), "b": np.ones(5, np.int8)}, "np")
    intact, draw, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(500):
        damaged = bytearray(intact)
        damaged[draw.randrange(len(damaged))] = draw.choice(b'\0\xff019-.e"[]{},: ')
        path.write_bytes(damaged)
        try:
            file = TensorFile(path)
            assert sorted(file.read(name).nbytes for name in file.tensors) == [5, 24]
        except ArgumentError:
            refused += 1
    assert refused > 300
