"""Removes the steps that IREE schedules and then refuses to run. A function needs none of them."""

import re
from typing import Any

from iree.compiler import ir

from quiree.compiler.stablehlo import operations_in, traced_back
from quiree.targets.builder.launch import mlir_context

_COPY = "stream.cmd.copy"
_PASSING_ON = ("stream.tensor.import", "stream.timepoint.await", "util.optimization_barrier")
_EARLY_FREE = re.compile(r"stream\.resource\.dealloca origin (?:.*\bawait\((%[\w#]+)\))?.*")


def without_failing_steps(text: str) -> str:
    """Takes and gives a module in IREE's `stream` phase."""
    text = _EARLY_FREE.sub(_only_waiting, text)
    return _without_idle_copies(text) if _COPY in text else text


def _only_waiting(free: re.Match[str]) -> str:
    """IREE frees twice what a loop carried under two names. Its last reference frees it anyway."""
    step = f"join max({free[1]})" if free[1] else "immediate"
    return f"stream.timepoint.{step} => !stream.timepoint"


def _without_idle_copies(text: str) -> str:
    """IREE may copy a donated array onto itself."""
    with mlir_context():
        module = ir.Module.parse(text)
        for copy in operations_in(module.operation, _COPY):
            source, _, source_start, target, _, target_start, _ = copy.operands
            if source_start == target_start and _buffer_of(source) == _buffer_of(target):
                copy.erase()
        return str(module.operation.get_asm(assume_verified=True))


def _buffer_of(captured: Any) -> Any:
    return traced_back(captured.owner.owner.operands[captured.arg_number], _PASSING_ON)
