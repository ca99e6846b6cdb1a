"""Quantized tensors: a few arrays and the format that they share."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Self

from quiree.runtime.checks import check_array, check_choice, check_dtype, check_shape
from quiree.runtime.dtypes import FLOATS, U32
from quiree.runtime.errors import ArgumentError, about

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


RECORDS: dict[str, type[Quantized]] = {record.__name__: record for record in (AffineWeight,)}
