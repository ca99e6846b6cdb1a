"""Runs a function on the CPU: on the calling thread or on IREE's workers, whichever has proved faster."""

import os
import sys
import time
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from quiree.runtime import devices, exits

if TYPE_CHECKING:
    from quiree.runtime.functions import Executable

# Waking the workers costs tens of microseconds. Between these times, both ways are tried.
_ALWAYS_INLINE = 40e-6
_ALWAYS_THREADED = 600e-6
_CALLS_BETWEEN_TRIALS = 128
# Several in a row, since the first finds the workers asleep and their caches cold.
_TRIAL_CALLS = range(2, 6)
_LARGE_BYTES = 1 << 20


class Pacer:
    """Times the calls of one function, whose arrays come to `nbytes`. Both ways give the same bits."""

    def __init__(self, executable: "Executable", name: str, nbytes: int) -> None:
        self._executable, self._name, self._calls = weakref.proxy(executable), name, 0
        # The recent time of a call on this thread, and on the workers.
        self._seconds = [1.0, 0.0] if nbytes > _LARGE_BYTES else [0.0, 0.0]

    def run(self, function: Any, arguments: Sequence[Any], results: Any) -> None:
        """`arguments` has the list for this thread, then that for the workers."""
        executable = self._executable
        exits.enter()
        try:
            threaded = self._seconds[0] >= _ALWAYS_INLINE and not devices.forked and self._prefers_workers()
            context = executable.threaded_context if threaded else executable.context
            start = time.perf_counter()
            if threaded:
                _invoke_on_workers(context, function, arguments[1], results)
            else:
                context.invoke(function, arguments[0], results)
            taken, usual = time.perf_counter() - start, self._seconds[threaded]
            # One slow call is more often noise than news.
            self._seconds[threaded] = taken if taken < 1.1 * usual else max(1.1 * usual, taken / 2)
        except (RuntimeError, ValueError, IndexError, MemoryError) as error:
            raise devices.failure(f"{self._name} failed on {executable.device.target}", error) from None
        finally:
            exits.leave()

    def _prefers_workers(self) -> bool:
        inline, threaded = self._seconds
        if threaded > _ALWAYS_THREADED and inline > _ALWAYS_THREADED:
            return True
        self._calls += 1
        return (threaded < inline) != (self._calls % _CALLS_BETWEEN_TRIALS in _TRIAL_CALLS)


def _invoke_on_workers(context: Any, function: Any, arguments: Any, results: Any) -> None:
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        context.invoke(function, arguments, results)
        return
    # Otherwise this thread, once woken, often displaces a worker for a whole scheduler tick.
    priority = os.sched_param(0)
    os.sched_setscheduler(0, os.SCHED_BATCH, priority)
    try:
        context.invoke(function, arguments, results)
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, priority)
