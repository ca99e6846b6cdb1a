"""AMD GPUs. Each runs only the code of its own architecture."""

from quiree.targets.variant import Variant

VARIANTS = [
    Variant(
        name=f"rocm:{architecture}",
        requires=(architecture,),
        flags=("--iree-hal-target-device=hip", f"--iree-rocm-target={architecture}"),
        backend="rocdl",
        kernel_packages=("simt", "common"),
    )
    for architecture in ("gfx950", "gfx942", "gfx90a", "gfx1201", "gfx1100")
]
