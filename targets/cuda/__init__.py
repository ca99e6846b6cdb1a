"""NVIDIA GPUs: Triton kernels for the tensor cores, and the SIMT kernels for all else."""

from quiree.targets.cuda.variant import TRITON, CudaVariant

VARIANTS = [
    CudaVariant(
        name=f"cuda:sm_{capability}",
        # Later GPUs do not have Hopper's matrix instructions, and take another variant.
        requires=("sm_90a",) if TRITON and capability == 90 else (f"sm_{capability}",),
        # IREE rejects sm_90 for its own code. The driver compiles sm_80's PTX for later GPUs.
        flags=("--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80"),
        backend="llvmgpu",
        kernel_packages=("cuda", "simt", "common"),
        tools=TRITON,
        takes_fences=True,
        capability=capability,
        multiprocessors=multiprocessors,
        shared_bytes=shared_kib << 10,
        ptx_version=ptx_version,
    )
    # Triton's default PTX is newer than most drivers. Ada's fp8 instructions came with 8.4.
    for capability, multiprocessors, shared_kib, ptx_version in (
        (90, 132, 227, 83),
        (89, 142, 99, 84),
        (80, 108, 99, 83),
    )
]
