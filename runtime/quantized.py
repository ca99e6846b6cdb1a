"""Quantized tensors: a few arrays and the format that they share."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from quiree.runtime.checks import check_array, check_choice, check_dtype, check_positive, check_shape
from quiree.runtime.dtypes import F32, FLOATS, FP8, I8, U8, U32, DType
from quiree.runtime.errors import ArgumentError, about
from quiree.runtime.integers import ceil_div

BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)

Format = dict[str, int | str | None]


class Quantized:
    """A frozen record whose `ARRAYS` fields hold data and whose `FORMAT` fields are static."""

    ARRAYS: ClassVar[tuple[str, ...]]
    FORMAT: ClassVar[tuple[str, ...]]

    def arrays(self) -> list[Any]:
        return [getattr(self, name) for name in self.ARRAYS]

    def static(self) -> Format:
        return {name: getattr(self, name) for name in self.FORMAT}

    @classmethod
    def unchecked(cls, arrays: Iterable[Any], static: Format) -> Self:
        """Builds one around stand-ins for its arrays, as JAX does while it transforms a function."""
        record = object.__new__(cls)
        vars(record).update(zip(cls.ARRAYS, arrays, strict=True), **static)
        return record


def check_affine_format(bits: object, group_size: object, k: int) -> None:
    check_choice("bits", bits, BITS)
    if isinstance(group_size, int) and group_size > 0 and k % group_size:
        raise ArgumentError(f"K={k} is not a multiple of group_size={group_size}; it must be")
    check_choice("group_size", group_size, GROUP_SIZES)


@dataclass(frozen=True, eq=False)
class AffineWeight(Quantized):
    """A matrix `W[n, k] = scales[n, k // group_size] * code[n, k] + offsets[n, k // group_size]`.

    packed: uint32 [N, K * bits / 32], each row one little-endian stream of unsigned codes.
    scales, offsets: [N, K / group_size], both bf16, f16 or f32.
    A bank of experts adds a leading axis E to all three.
    """

    ARRAYS = ("packed", "scales", "offsets")
    FORMAT = ("bits", "group_size")

    packed: Any
    scales: Any
    offsets: Any
    _: KW_ONLY
    bits: int = 4
    group_size: int = 64

    def __post_init__(self) -> None:
        with about("AffineWeight"):
            self.check()
        vars(self).update(bits=int(self.bits), group_size=int(self.group_size))

    def check(self) -> None:
        check_choice("bits", self.bits, BITS)
        check_array("packed", self.packed)
        axes = ("E", "N", "words") if len(self.packed.shape) > 2 else ("N", "words")
        *rows, words = check_shape("packed", self.packed, *axes)
        if words * 32 % self.bits:
            raise ArgumentError(f"packed has {words} words a row, which {self.bits}-bit codes do not fill")
        check_affine_format(self.bits, self.group_size, self.k)
        why = f"for K={self.k}, group_size={self.group_size}"
        check_shape("scales", self.scales, *rows, self.k // self.group_size, why=why)
        check_shape("offsets", self.offsets, *rows, self.k // self.group_size, why=why)
        check_dtype("packed", self.packed, U32)
        check_dtype("offsets", self.offsets, check_dtype("scales", self.scales, *FLOATS))

    @property
    def k(self) -> int:
        """The input width."""
        return int(self.packed.shape[-1] * 32 // self.bits)

    @property
    def n(self) -> int:
        """The output width."""
        return int(self.packed.shape[-2])

    @property
    def matrices(self) -> int:
        return int(self.packed.shape[0]) if len(self.packed.shape) == 3 else 1


class KVFormat(NamedTuple):
    dtype: DType
    largest_code: int


KV_FORMATS = {"int8": KVFormat(I8, 127), "fp8": KVFormat(FP8, 448), "int4": KVFormat(U8, 15)}
DEFAULT_KV_GROUP_SIZE = 64


def check_kv_format(format: object, group_size: int | None) -> int | None:
    """Returns the group size, which is None for the formats with one scale a row."""
    check_choice("format", format, tuple(KV_FORMATS))
    if group_size is None:
        return DEFAULT_KV_GROUP_SIZE if format == "int4" else None
    if format != "int4":
        raise ArgumentError(f"group_size is {group_size!r}; expected None: {format} has one scale a row")
    check_choice("group_size", group_size, GROUP_SIZES)
    return int(group_size)


def kv_shapes(shape: Sequence[int], group_size: int | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the codes and the scales of values [..., D]. Only int4 has a group size."""
    *rows, dim = shape
    if group_size is None:
        return (*rows, dim), tuple(rows)
    if dim % 2:
        raise ArgumentError(f"a row has D={dim} values; expected an even number, since int4 packs two a byte")
    return (*rows, dim // 2), (*rows, ceil_div(dim, group_size))


@dataclass(frozen=True, eq=False)
class QuantizedKV(Quantized):
    """A cache of logical shape [..., D], quantized one row (a token of a head) at a time.

    "int8", "fp8": a value is `code * scale`.
        codes: [..., D] in int8, or in e4m3fn or its bits as uint8.  scales: f32 [...].  zeros: None.
    "int4": a value is `code * scale + zero`, for groups of 32, 64 (the default) or 128 along a row.
        codes: uint8 [..., D / 2], the even element in the low four bits.
        scales, zeros: f32 [..., ceil(D / group_size)].
    """

    ARRAYS = ("codes", "scales", "zeros")
    FORMAT = ("format", "group_size")

    codes: Any
    scales: Any
    zeros: Any = None
    _: KW_ONLY
    format: str
    group_size: int | None = None

    def __post_init__(self) -> None:
        with about("QuantizedKV"):
            vars(self).update(group_size=check_kv_format(self.format, self.group_size))
            self.check()

    @classmethod
    def empty(cls, shape: Sequence[int], *, format: str, group_size: int | None = None) -> Self:
        """A cache on the host whose values, of `shape`, are all 0."""
        with about("QuantizedKV.empty"):
            group_size = check_kv_format(format, group_size)
            if not isinstance(shape, Sequence) or not shape:
                raise ArgumentError(f"shape is {shape!r}; expected a tuple that ends with the head size")
            codes, scales = kv_shapes([check_positive("a size in shape", size) for size in shape], group_size)
        return cls(
            np.zeros(codes, KV_FORMATS[format].dtype),
            np.ones(scales, F32),
            np.zeros(scales, F32) if format == "int4" else None,
            format=format,
            group_size=group_size,
        )

    def check(self) -> None:
        group_size = check_kv_format(self.format, self.group_size)
        check_shape("codes", self.codes, "...", "D / 2" if self.format == "int4" else "D")
        bytes_too = [U8] if self.format == "fp8" else []
        check_dtype("codes", self.codes, KV_FORMATS[self.format].dtype, *bytes_too)
        why = f"for codes of shape {tuple(self.codes.shape)}"
        why += f", group_size={group_size}" if group_size else ""
        for name in ("scales", "zeros") if self.format == "int4" else ("scales",):
            check_shape(name, getattr(self, name), *kv_shapes(self.shape, group_size)[1], why=why)
            check_dtype(name, getattr(self, name), F32)
        if self.format != "int4" and self.zeros is not None:
            raise ArgumentError(f"zeros is given; expected None: {self.format} has only scales")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values that it stands for."""
        *rows, width = self.codes.shape
        return (*rows, width * 2 if self.format == "int4" else width)

    def reshape(self, *shape: int) -> Self:
        """Regroups the leading axes, as between pages and rows. The last axis stays D."""
        if shape[-1:] != self.shape[-1:]:
            raise ArgumentError(f"QuantizedKV.reshape: shape is {shape}; expected (..., {self.shape[-1]})")
        leading = len(self.shape) - 1
        parts = [
            None if part is None else part.reshape((*shape[:-1], *part.shape[leading:]))
            for part in self.arrays()
        ]
        return self.unchecked(parts, self.static())


RECORDS: dict[str, type[Quantized]] = {record.__name__: record for record in (AffineWeight, QuantizedKV)}
