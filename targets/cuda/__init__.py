"""NVIDIA GPUs."""

from quiree.targets.variant import Variant

VARIANTS = [
    Variant(
        name=f"cuda:{architecture}",
        requires=(architecture,),
        # IREE rejects sm_90 for its own code. The driver compiles sm_80's PTX for later GPUs.
        flags=("--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80"),
        backend="llvmgpu",
        kernel_packages=("simt", "common"),
    )
    for architecture in ("sm_90", "sm_89", "sm_80")
]
