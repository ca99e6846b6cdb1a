"""Calls on the CPU whose commands are recorded once, with their buffers, and then replayed."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from iree import runtime as rt

from quiree.runtime import devices

if TYPE_CHECKING:
    from quiree.runtime.functions import Executable, Function

# A VMFB's functions on a command buffer. The symbol of a function's recorder is RECORD and then its own.
BEGIN, RECORD, FINISH, REPLAY = "_begin", "_record_", "_finish", "_replay"
# Marks a function with none of IREE's own code, which needs its buffers aligned to 64 bytes.
ONLY_KERNELS = "quiree.only_kernels"


class Recording:
    """Consecutive calls as one submission. It is recorded for this thread, and again for the workers."""

    def __init__(self, executable: "Executable") -> None:
        self.executable, self._functions = executable, list["Function"]()
        self._contexts = [executable.context, *([] if devices.forked else [executable.threaded_context])]
        self._commands = [self._call(context, BEGIN, rt.VmVariantList(0)) for context in self._contexts]

    def add(self, function: "Function", arguments: Any) -> None:
        self._functions.append(function)
        for context, commands in zip(self._contexts, self._commands, strict=True):
            extended = rt.VmVariantList(len(arguments) + 1)
            for at in range(len(arguments)):
                extended.push_ref(arguments.get_as_ref(at))
            extended.push_ref(commands.get_as_ref(0))
            self._call(context, RECORD + function.symbol, extended)

    def finish(self) -> Callable[[], None]:
        """Returns what replays it."""
        for context, commands in zip(self._contexts, self._commands, strict=True):
            self._call(context, FINISH, commands)
        pacer, replay = self.executable.pacer(self._functions), self.executable.module.lookup_function(REPLAY)
        return functools.partial(pacer.run, replay, self._commands, rt.VmVariantList(0))

    def _call(self, context: Any, symbol: str, arguments: Any) -> Any:
        results = rt.VmVariantList(1)
        with devices.reporting(f"{symbol.removeprefix(RECORD)} failed on cpu"):
            context.invoke(self.executable.module.lookup_function(symbol), arguments, results)
        return results
