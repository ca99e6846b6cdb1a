"""Each CPU's integer dot product: a 32-bit lane of unsigned codes times one of signed activations."""

from collections.abc import Callable
from dataclasses import dataclass

from quiree.runtime.dtypes import I8, I16, I32, DType
from quiree.targets.builder import Value, intrinsic


@dataclass(frozen=True)
class Dot:
    """`step(sums, codes, activations)` adds, in each lane, the products of its `width`-bit fields.

    All three are int32 vectors. With `narrow_sums`, each lane holds two int16 sums, which wrap.
    """

    width: int
    max_bits: int
    step: Callable[[Value, Value, Value], Value]
    narrow_sums: bool = False

    @property
    def depth(self) -> int:
        """The products in one lane."""
        return 32 // self.width


def _accumulating(name: str, field: DType) -> Callable[[Value, Value, Value], Value]:
    def step(sums: Value, codes: Value, activations: Value) -> Value:
        return intrinsic(name, [sums, codes.bitcast(field), activations.bitcast(field)], I32, sums.lanes)

    return step


def avx2_pair_sums(first: Value, second: Value) -> Value:
    return intrinsic("llvm.x86.avx2.pmadd.wd", [first.bitcast(I16), second.bitcast(I16)], I32, 8)


def _avx2_bytes(sums: Value, codes: Value, activations: Value) -> Value:
    pairs = intrinsic("llvm.x86.avx2.pmadd.ub.sw", [codes.bitcast(I8), activations.bitcast(I8)], I16, 16)
    return (sums.bitcast(I16) + pairs).bitcast(I32)


def plain(field: DType) -> Callable[[Value, Value, Value], Value]:
    """A step in ordinary vector arithmetic, for which LLVM picks the instructions."""

    def step(sums: Value, codes: Value, activations: Value) -> Value:
        unsigned = codes.bitcast(field).to(I32) & 255 if field == I8 else codes.bitcast(field).to(I32)
        products, depth = unsigned * activations.bitcast(field).to(I32), 4 // field.itemsize
        first, *others = (products.shuffle(range(start, products.lanes, depth)) for start in range(depth))
        return sums + sum(others, first)

    return step


VNNI_BYTES = Dot(8, 8, _accumulating("llvm.x86.avx512.vpdpbusd.512", I8))
VNNI_PAIRS = Dot(16, 8, _accumulating("llvm.x86.avx512.vpdpwssd.512", I16))
# Wider codes would need their int16 sums emptied too often to gain.
AVX2_BYTES = Dot(8, 5, _avx2_bytes, narrow_sums=True)
AVX2_PAIRS = Dot(16, 8, lambda sums, codes, activations: sums + avx2_pair_sums(codes, activations))
# Both of its operands are signed, so a code must stay below 128.
ARM_BYTES = Dot(8, 7, _accumulating("llvm.aarch64.neon.sdot.v4i32.v16i8", I8))
PLAIN_PAIRS = Dot(16, 8, plain(I16))
