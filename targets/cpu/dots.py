"""Each CPU's integer dot product: a 32-bit lane of unsigned codes times one of signed activations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from quiree.runtime.dtypes import BF16, F32, I8, I16, I32, DType
from quiree.targets.builder import Value, constant, intrinsic
from quiree.targets.builder.values import pinned

Step = Callable[[Value, Value, Value], Value]


@dataclass(frozen=True)
class Dot:
    """`step(sums, codes, activations)` adds, in each lane, the products of its `width`-bit fields.

    All three are int32 vectors. Codes of 16 bits, and of a `signed` dot, may also be negative.
    """

    width: int
    max_bits: int
    step: Step
    signed: bool = True
    # Each lane holds two int16 sums until `finish`.
    narrow_sums: bool = False
    is_native: bool = True
    # Whether `crossed` is quicker than two steps.
    crosses: bool = False

    @property
    def depth(self) -> int:
        """The products that one step adds to a lane."""
        return 32 // self.width

    def longest_run(self, bits: int) -> int:
        """How many steps the sums can take, with codes of this many bits, before `finish`."""
        return 2 ** (7 - bits) if self.narrow_sums else 128

    def finish(self, sums: Value, factor: int) -> Value:
        """`factor` times the sums, as int32."""
        return (
            _avx2_pair_sums(sums, constant(factor * 0x10001, I32, 8)) if self.narrow_sums else sums * factor
        )


def crossed(dot: Dot, sums: Value, codes: Sequence[Value], activations: Sequence[Value]) -> Value:
    """Two steps with one multiplication, by Winograd's trick: (x0 + w1)(x1 + w0).

    That also adds x0 x1 and w0 w1, which the caller takes off. The sums may wrap, and still end exact.
    """
    pairs = zip(activations, reversed(codes), strict=True)
    return dot.step(sums, *((x.bitcast(I16) + w.bitcast(I16)).bitcast(I32) for x, w in pairs))


def _accumulating(name: str, field: DType) -> Step:
    def step(sums: Value, codes: Value, activations: Value) -> Value:
        return intrinsic(name, [sums, codes.bitcast(field), activations.bitcast(field)], I32, sums.lanes)

    return step


def _avx2_pair_sums(first: Value, second: Value) -> Value:
    return intrinsic("llvm.x86.avx2.pmadd.wd", [first.bitcast(I16), second.bitcast(I16)], I32, 8)


def _avx2_bytes(sums: Value, codes: Value, activations: Value) -> Value:
    pairs = intrinsic("llvm.x86.avx2.pmadd.ub.sw", [codes.bitcast(I8), activations.bitcast(I8)], I16, 16)
    return (sums.bitcast(I16) + pairs).bitcast(I32)


def _plain_pairs(sums: Value, codes: Value, activations: Value) -> Value:
    """Ordinary vector arithmetic, for which LLVM picks the instructions."""
    products = codes.bitcast(I16).to(I32) * activations.bitcast(I16).to(I32)
    even, odd = (products.shuffle(range(start, products.lanes, 2)) for start in range(2))
    return sums + (even + odd)


def _in_order(step: Step) -> Step:
    return lambda *operands: pinned(step(*operands))


VNNI_BYTES = Dot(8, 8, _in_order(_accumulating("llvm.x86.avx512.vpdpbusd.512", I8)), signed=False)
VNNI_PAIRS = Dot(16, 8, _in_order(_accumulating("llvm.x86.avx512.vpdpwssd.512", I16)))
# Wider codes would need their int16 sums emptied too often to gain.
AVX2_BYTES = Dot(8, 5, _in_order(_avx2_bytes), signed=False, narrow_sums=True)
AVX2_PAIRS = Dot(
    16, 8, _in_order(lambda sums, codes, digits: sums + _avx2_pair_sums(codes, digits)), crosses=True
)
ARM_BYTES = Dot(8, 7, _accumulating("llvm.aarch64.neon.sdot.v4i32.v16i8", I8))
PLAIN_PAIRS = Dot(16, 8, _plain_pairs, is_native=False)


def avx512_bf16(sums: Value, first: Value, second: Value) -> Value:
    """Adds to each f32 lane the products of its two pairs of bf16 values."""
    operands = [sums, first.bitcast(BF16), second.bitcast(BF16)]
    return intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", operands, F32, 16)
