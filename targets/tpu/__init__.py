"""TPUs: Pallas kernels, exported for the hardware and emulated on the CPU, as IREE has no TPU back end."""

import platform
from dataclasses import dataclass
from typing import Any

from quiree.runtime.hardware import TPU_GENERATIONS
from quiree.targets import cpu
from quiree.targets.variant import Variant


@dataclass(frozen=True, kw_only=True)
class TpuVariant(Variant):
    """Its `requires` and `flags` are those of the emulation."""

    generation: str
    # `pallas_call`'s option: True gives plain StableHLO, and False gives Mosaic.
    interpret: Any = True
    # The JAX platform that the artifact is for.
    platform: str = "tpu"


# The oldest CPU of this machine's kind, so that the emulation runs wherever the bundle is checked.
_BASELINE = "cpu:aarch64" if platform.machine().lower() in ("aarch64", "arm64") else "cpu:x86-64-v2"
_HOST = next(variant for variant in cpu.VARIANTS if variant.name == _BASELINE)

# A TPU runs only its own generation's build. Without one, the first is emulated.
VARIANTS = [
    TpuVariant(
        name=f"tpu:{generation}",
        requires=_HOST.requires,
        flags=_HOST.flags,
        backend="cpu",
        kernel_packages=("tpu",),
        generation=generation,
    )
    for generation in TPU_GENERATIONS
]

# What plain `quiree parity` emulates: one small case for each kind of Pallas kernel.
QUICK_CASES = (
    "affine_linear[tokens=1,k=576,n=33,bits=4]",
    "quantized_matmul[tokens=19,k=203,n=70]",
    "quantize_kv_int4[tokens=7,dim=80,group_size=32,dtype=f16]",
    "kv_cache_update[tokens=21,sequences=3,heads=2,page_size=5,head_dim=128]",
    "ragged_paged_attention[tokens=9,sequences=2,heads=4,kv_heads=2,head_dim=64,context=40]",
)
