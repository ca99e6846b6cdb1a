"""Has the host wait between a function's submissions to a Vulkan queue.

IREE's driver holds back a submission whose inputs are not ready. When two of its threads release one each
at the same moment, they signal a timeline semaphore out of order, and the device is lost. After a wait,
nothing is held back. Ops and model steps are one submission each, and stay as they are.
"""

from typing import Any

from iree.compiler import ir

from quiree.compiler.stablehlo import operations_in
from quiree.targets.builder.launch import mlir_context

_QUEUE = "hal.device.queue."
_FOREVER = -1


def one_at_a_time(text: str) -> str:
    """Takes and gives a module in IREE's `hal` phase."""
    with mlir_context(), ir.Location.unknown():
        module = ir.Module.parse(text)
        for function in module.body.operations:
            submissions = _submissions(function.operation) if function.operation.name == "util.func" else []
            if len(submissions) > 1:
                for submission in submissions:
                    _wait_for(submission)
        return str(module.operation.get_asm(assume_verified=True))


def _submissions(function: Any) -> list[Any]:
    return [o for o in operations_in(function) if o.name.startswith(_QUEUE) and o.name != f"{_QUEUE}barrier"]


def _wait_for(submission: Any) -> None:
    _, signalled = (operand for operand in submission.operands if str(operand.type) == "!hal.fence")
    if getattr(signalled.owner, "name", None) == "util.null":  # Nothing depends on it, as on a last dealloca.
        return
    i32 = ir.IntegerType.get_signless(32)
    with ir.InsertionPoint.after(submission):
        timeout = ir.Operation.create(
            "arith.constant", [i32], [], {"value": ir.IntegerAttr.get(i32, _FOREVER)}
        )
        no_flags = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), 0)
        status = ir.Operation.create(
            "hal.fence.await", [i32], [timeout.result, signalled], {"flags": no_flags}
        )
        ir.Operation.create("util.status.check_ok", [], [status.result])
