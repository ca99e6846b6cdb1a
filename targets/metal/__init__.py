"""Apple GPUs. The VMFB holds Metal source, which the device's driver compiles as it loads."""

from quiree.targets.variant import Variant

VARIANTS = [
    Variant(
        name="metal",
        requires=(),
        # Apple's offline compiler exists only on macOS.
        flags=("--iree-hal-target-device=metal", "--iree-metal-compile-to-metallib=false"),
        backend="spirv",
        kernel_packages=("simt", "common"),
    )
]
