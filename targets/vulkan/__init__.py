"""Any Vulkan 1.3 device with 8-bit and 16-bit storage, and those that also have cooperative matrices."""

from dataclasses import replace

from quiree.targets.builder.matrices import MatrixUnit
from quiree.targets.variant import Variant

# IREE's default description lacks narrow storage, which corrupts bf16, f16 and int8 results. Its
# named ones each assume a subgroup size, which corrupts reductions on other devices.
# A shader declares only what it uses, so the variants share this, and equal code is compiled once.
_DESCRIPTION = (
    '#iree_gpu.target<arch = "", '
    'features = "spirv:v1.6,cap:Shader,cap:CooperativeMatrixKHR,ext:SPV_KHR_cooperative_matrix", wgp = <'
    "compute = fp32|fp16|int32|int16|int8, storage = b32|b16|b8, subgroup = none, "
    "subgroup_size_choices = [64], max_workgroup_sizes = [256, 256, 64], "
    "max_thread_count_per_workgroup = 256, max_workgroup_memory_bytes = 32768, "
    "max_workgroup_counts = [65535, 65535, 65535]>>"
)
_DEVICE = (
    '#hal.device.target<"vulkan", [#hal.executable.target<"vulkan-spirv", "vulkan-spirv-fb", '
    f"{{iree_codegen.target_info = {_DESCRIPTION}}}>]>"
)

# When a kept command buffer holds only copies, the driver replays it on its first call's buffers.
_RECORD_EVERY_CALL = "--iree-hal-memoization=false"

PLAIN = Variant(
    name="vulkan",
    requires=("storageBuffer8BitAccess", "storageBuffer16BitAccess", "shaderInt8", "shaderFloat16"),
    flags=(f"--iree-hal-target-device=gpu={_DEVICE}", _RECORD_EVERY_CALL),
    backend="spirv",
    kernel_packages=("simt", "common"),
    takes_fences=True,
)


def with_matrices(name: str, unit: MatrixUnit) -> Variant:
    return replace(PLAIN, name=name, requires=PLAIN.requires + unit.requires, matrices=unit)


VARIANTS = [
    with_matrices("vulkan:coopmat", MatrixUnit(subgroup_size=32, side=16, f16_depth=16, int8_depth=32)),
    with_matrices("vulkan:coopmat-amd", MatrixUnit(subgroup_size=32, side=16, f16_depth=16, int8_depth=16)),
    PLAIN,
]
