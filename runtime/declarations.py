"""Compares a manifest with what its VMFB declares. IREE does not check the shape or type of a result."""

import re

from quiree.runtime.calls import Program
from quiree.runtime.errors import BundleError
from quiree.runtime.functions import Executable
from quiree.runtime.manifest import Build
from quiree.runtime.trees import Tensor

# MLIR's names, where they differ. Its integers have no sign.
_ELEMENTS = {"bool": "i1", "fp8": "f8E4M3FN"}
_TENSOR = re.compile(r"%(input|output)[0-9]+: (tensor<\w+>)([^%]*)")
_UPDATED = re.compile(r"iree\.abi\.output = ([0-9]+)")


def _disagreement(build: Build, problem: str) -> BundleError:
    return BundleError(f"the manifest does not describe {build.file}: {problem}; compile the bundle again")


def _in_mlir(tensor: Tensor) -> str:
    element = _ELEMENTS.get(tensor.element) or re.sub("u?int", "i", tensor.element)
    return f"tensor<{'x'.join(map(str, (*tensor.shape, element)))}>"


def check_symbols(executable: Executable, build: Build) -> None:
    exported = set(executable.module.function_names)
    for symbol in (*build.choices, *(packer.symbol for packer in build.packers)):
        if symbol not in exported:
            raise _disagreement(build, f"there is no function {symbol!r}")


def check_program(program: Program, build: Build) -> None:
    """IREE itself counts the arguments, at each call."""
    aliases = program.signature.aliases
    updates = {
        at: result
        for at, (leaf, _) in enumerate(program.sources)
        for result in aliases
        if aliases[result] == leaf
    }
    for function in program.functions:
        reflection = function.executable.module.lookup_function(function.symbol).reflection
        declared = _TENSOR.findall(reflection["iree.abi.declaration"])
        inputs = [tensor for kind, tensor, _ in declared if kind == "input"][: len(function.inputs)]
        outputs = [tensor for kind, tensor, _ in declared if kind == "output"]
        for kind, tensors, slots in (
            ("input", inputs, function.inputs),
            ("result", outputs, function.outputs),
        ):
            if len(tensors) != len(slots):
                raise _disagreement(build, f"{function.symbol} has {len(tensors)} {kind}s, not {len(slots)}")
            for at, (tensor, slot) in enumerate(zip(tensors, slots, strict=True)):
                if tensor != _in_mlir(slot.tensor):
                    raise _disagreement(
                        build, f"{kind} {at} of {function.symbol} is {tensor}, not {slot.tensor}"
                    )
        marks = (_UPDATED.search(attributes) for _, _, attributes in declared)
        if {at: int(mark[1]) for at, mark in enumerate(marks) if mark} != updates:
            raise _disagreement(build, f"{function.symbol} updates other arguments in place")
    for _, packer in program.sources:
        if packer:
            check_program(packer, build)
