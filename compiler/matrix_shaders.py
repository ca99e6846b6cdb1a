"""Makes IREE's SPIR-V for cooperative matrices valid.

They need Vulkan's memory model, and IREE always declares GLSL's. It also leaves int32 sums unsigned,
which no device offers with int8 factors, and for which lavapipe reads the factors as unsigned too.
"""

import re
from typing import Any

from iree.compiler import ir

from quiree.targets.builder.launch import mlir_context

_MATRIX = "spirv.KHR.CooperativeMatrix"
_SHARED = "#spirv.memory_access<NonPrivatePointer>"
# For each access, its attribute of memory operands. Only workgroup memory is shared within a dispatch.
_ACCESSES = {
    "spirv.Load": "memory_access",
    "spirv.Store": "memory_access",
    f"{_MATRIX}Load": "memory_operand",
    f"{_MATRIX}Store": "memory_operand",
}
_PUBLISHING = "#spirv.memory_semantics<AcquireRelease|WorkgroupMemory|MakeAvailable|MakeVisible>"
_ALL_SIGNED = "#spirv.cooperative_matrix_operands_khr<ASigned|BSigned|CSigned|ResultSigned>"


def uses_matrices(text: str) -> bool:
    return "gpu.subgroup_mma_compute" in text


def made_valid(text: str) -> str:
    """Takes and gives a module in IREE's `executable-targets` phase."""

    def visit(operation: Any) -> Any:
        if operation.name != "spirv.module":
            return ir.WalkResult.ADVANCE
        if "CooperativeMatrixKHR" in str(operation.attributes["vce_triple"]):
            operation.walk(_correct)
        return ir.WalkResult.SKIP

    with mlir_context():
        module = ir.Module.parse(text)
        module.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
        return str(module.operation.get_asm(assume_verified=True))


def _correct(operation: Any) -> Any:
    name, changes = operation.name, {}
    if name == "spirv.module":
        needs = str(operation.attributes["vce_triple"])
        changes["vce_triple"] = re.sub(r"\[(.*?)\], \[", r"[\1, VulkanMemoryModel], [", needs, count=1)
        changes["memory_model"] = "#spirv.memory_model<Vulkan>"
    elif name == "spirv.ControlBarrier":
        changes["memory_semantics"] = _PUBLISHING
    elif name in _ACCESSES and str(operation.operands[0].type).endswith("Workgroup>"):
        changes[_ACCESSES[name]] = _SHARED
    elif name == f"{_MATRIX}MulAdd" and "xsi8" in str(operation.operands[0].type):
        changes["matrix_operands"] = _ALL_SIGNED
    for key, value in changes.items():
        operation.attributes[key] = ir.Attribute.parse(value)
    return ir.WalkResult.ADVANCE
