"""Lets a function that takes fences return while the work before it is still running."""

from iree.compiler import ir

from quiree.compiler.linking import CONTROL_FLOW
from quiree.compiler.stablehlo import operations_in
from quiree.targets.builder.launch import mlir_context

# Gives each function two more arguments: the fence that it waits for, and the one that it signals.
TAKE_FENCES = "--iree-execution-model=async-external"


def is_straight(text: str) -> bool:
    """With a loop or a branch, the host waits for the device anyway. The flag is for a whole module."""
    return not any(operation in text for operation in CONTROL_FLOW)


def without_last_uses(text: str) -> str:
    """Takes and gives a module in IREE's `stream` phase.

    The linker's last use of each argument has done its job by then, and would have the host wait for it.
    """
    with mlir_context():
        module = ir.Module.parse(text)
        for barrier in operations_in(module.operation, "util.optimization_barrier"):
            if not any(list(result.uses) for result in barrier.results):
                barrier.erase()
        return str(module.operation.get_asm(assume_verified=True))
