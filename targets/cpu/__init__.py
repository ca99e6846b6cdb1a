"""CPUs: vector kernels on every core."""

from dataclasses import dataclass

from quiree.targets.cpu import dots
from quiree.targets.cpu.dots import Dot, Step
from quiree.targets.cpu.panels import Panels
from quiree.targets.variant import Site, Variant

# Half of the stack that IREE gives a worker thread.
STACK_BYTES = 64 << 10


@dataclass(frozen=True, kw_only=True)
class CpuVariant(Variant):
    # The 32-bit lanes of a vector register, and how many such registers there are.
    lanes: int
    registers: int
    # Integer dot products, best first.
    dots: tuple[Dot, ...]
    bf16_dot: Step | None


def cpu_variant(site: Site) -> CpuVariant:
    assert isinstance(site.variant, CpuVariant)
    return site.variant


def _variant(
    name: str, cpu: str, requires: str, lanes: int, registers: int, *integer_dots: Dot
) -> CpuVariant:
    architecture, *features = requires.split()
    return CpuVariant(
        name=f"cpu:{name}",
        requires=(architecture, *features),
        flags=(
            "--iree-hal-target-device=local",
            "--iree-hal-local-target-device-backends=llvm-cpu",
            f"--iree-llvmcpu-target-triple={architecture}-unknown-linux-gnu",
            f"--iree-llvmcpu-target-cpu={cpu}",
            f"--iree-llvmcpu-target-cpu-features={','.join(f'+{feature}' for feature in features)}",
            f"--iree-llvmcpu-stack-allocation-limit={STACK_BYTES}",
            "--iree-llvmcpu-debug-symbols=false",
        ),
        backend="cpu",
        kernel_packages=("cpu", "common"),
        layout=Panels(lanes),
        lanes=lanes,
        registers=registers,
        dots=integer_dots,
        bf16_dot=dots.avx512_bf16 if "avx512bf16" in features else None,
    )


_AVX2 = "x86_64 avx2 fma f16c"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512cd avx512dq avx512vl avx512vnni"

VARIANTS = [
    _variant("avx512-bf16", "x86-64-v4", f"{_AVX512} avx512bf16", 16, 32, dots.VNNI_BYTES, dots.VNNI_PAIRS),
    _variant("avx512", "x86-64-v4", _AVX512, 16, 32, dots.VNNI_BYTES, dots.VNNI_PAIRS),
    _variant("x86-64-v3", "x86-64-v3", _AVX2, 8, 16, dots.AVX2_BYTES, dots.AVX2_PAIRS),
    _variant("x86-64-v2", "x86-64-v2", "x86_64 sse4.2", 4, 16, dots.PLAIN_PAIRS),
    _variant("aarch64-dotprod", "generic", "aarch64 dotprod", 4, 32, dots.ARM_BYTES, dots.PLAIN_PAIRS),
    _variant("aarch64", "generic", "aarch64", 4, 32, dots.PLAIN_PAIRS),
]
