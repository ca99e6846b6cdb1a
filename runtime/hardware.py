"""What this machine's processors can do. IREE does not check that before it runs code on them."""

import ctypes
import functools
import platform
import re
import subprocess
import sys
from pathlib import Path

from iree._runtime import libs

from quiree.runtime.errors import TargetError
from quiree.runtime.vulkan_matrices import matrix_features

_COMPUTE_STAGE = 0x20

# The device kinds that JAX reports for each generation.
TPU_GENERATIONS = {
    "v6e": ("TPU v6 lite", "TPU v6e"),
    "v5e": ("TPU v5 lite", "TPU v5e"),
    "v5p": ("TPU v5", "TPU v5p"),
    "v7": ("TPU7x", "TPU7"),
}


@functools.cache
def cpu_features() -> frozenset[str]:
    """The architecture, and its extensions under LLVM's names."""
    program = Path(libs.library_path, "iree-cpuinfo")
    try:
        report = subprocess.run([program], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:  # Zipping an install loses its permissions.
        raise TargetError(
            f"can't learn what the CPU supports: {error}; {program} must be able to run"
        ) from None
    machine = platform.machine().lower()
    architecture = {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)
    return frozenset([architecture, *re.findall(r"^(\S+)\s+1$", report.stdout, re.MULTILINE)])


def vulkan_features(description: str) -> frozenset[str]:
    """Those that IREE's description of a device marks as present, and what its matrices can do."""
    features = frozenset(re.findall(r"(\w+)=yes", description))
    if not features >= {"cooperativeMatrix", "subgroupSizeControl"}:
        return features
    facts = dict(re.findall(r"(\w+)=(\w+)", description))
    # A compute shader must be able both to use matrices and to ask for a subgroup size.
    if not int(facts["stages"], 0) & int(facts["requiredSubgroupSizeStages"], 0) & _COMPUTE_STAGE:
        return features
    least, most = int(facts["minSubgroupSize"]), int(facts["maxSubgroupSize"])
    sizes = {f"subgroup{size}" for size in range(least, most + 1) if size.bit_count() == 1}
    return features | sizes | matrix_features(description.splitlines()[0].removeprefix("name: "))


def rocm_features(description: str) -> frozenset[str]:
    """The architecture, such as `gfx942`."""
    return frozenset(re.findall(r"gpu-arch-name: (\w+)", description))


@functools.cache
def cuda_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def cuda_features(index: int) -> frozenset[str]:
    """`sm_N` for the device's compute capability and each earlier one, whose PTX it also runs.

    `sm_Na` stands for the instructions that only this very capability has.
    """
    driver = cuda_driver()
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(device), index)
    # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR.
    driver.cuDeviceGetAttribute(ctypes.byref(major), 75, device)
    driver.cuDeviceGetAttribute(ctypes.byref(minor), 76, device)
    own = 10 * major.value + minor.value
    return frozenset([*(f"sm_{level}" for level in range(own + 1)), f"sm_{own}a"])
