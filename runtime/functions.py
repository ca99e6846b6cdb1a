"""The functions of a loaded VMFB: their scratch memory, and which threads run them."""

import functools
import os
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from iree import runtime as rt

from quiree.runtime import devices, exits
from quiree.runtime.arrays import DeviceArray
from quiree.runtime.devices import Device, Host, failure, reporting
from quiree.runtime.dtypes import I32
from quiree.runtime.timelines import Moment
from quiree.runtime.trees import Tensor

# Waking the workers costs tens of microseconds. Between these times, both ways are tried.
_ALWAYS_INLINE = 40e-6
_ALWAYS_THREADED = 600e-6
_CALLS_BETWEEN_TRIALS = 64
_LARGE_BYTES = 1 << 20

_KEPT_STAGING_BYTES = 16 << 20


@functools.cache
def _instance() -> Any:
    return rt.VmInstance()


class Executable:
    """A VMFB loaded on a device."""

    def __init__(self, vmfb: bytes, device: Device) -> None:
        self.device = device
        with reporting(f"can't load the program on {device.target}"):
            self.module = rt.VmModule.copy_buffer(_instance(), vmfb)
        self.context = self._context_on(device.hal)

    @functools.cached_property
    def threaded_context(self) -> Any:
        assert isinstance(self.device, Host)
        return self._context_on(self.device.workers)

    def start_workers(self) -> None:
        """Does now what the first call on several cores would."""
        if self.device.shares_host_memory and not devices.forked:
            _ = self.threaded_context

    def _context_on(self, hal: Any) -> Any:
        with reporting(f"can't load the program on {self.device.target}"), self.device.current():
            return rt.VmContext(_instance(), [rt.create_hal_module(_instance(), hal), self.module])


class Slot:
    """One array that a function takes or fills. Plain attributes keep a call's checks quick."""

    __slots__ = ("dtype", "nbytes", "shape", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.shape, self.dtype, self.nbytes = tensor, tensor.shape, tensor.dtype, tensor.nbytes


class Workspace:
    """The memory that one call at a time needs beside its arguments."""

    def __init__(self, function: "Function") -> None:
        self._device = function.executable.device
        self.transients = self._device.allocate(function.transient_bytes)
        self.results = rt.VmVariantList(len(function.outputs))
        self._staging: dict[Slot, DeviceArray] = {}
        self._row_counts: dict[int, Any] = {}

    def staging(self, slot: Slot) -> DeviceArray:
        array = self._staging.get(slot)
        if array is None:
            array = DeviceArray(self._device, slot.shape, slot.dtype, slot.nbytes)
            if slot.nbytes <= _KEPT_STAGING_BYTES:
                self._staging[slot] = array
        return array

    def row_count(self, rows: int) -> Any:
        if rows not in self._row_counts:
            array = DeviceArray(self._device, (1,), I32, 4)
            array.fill_from(np.array([rows], I32))
            self._row_counts[rows] = array.view((1,))
        return self._row_counts[rows]


class Function:
    """Takes its inputs, then the live row count if it has a bucket, storage for each output, and scratch."""

    def __init__(
        self, executable: Executable, symbol: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        self.executable, self.symbol = executable, symbol
        self.inputs, self.outputs = list(map(Slot, inputs)), list(map(Slot, outputs))
        self._function = executable.module.lookup_function(symbol)
        self.transient_bytes = int(self._function.reflection.get("iree.abi.transients.size.constant", 0))
        self._takes_fences = self._function.reflection.get("iree.abi.model") == "coarse-fences"
        self.idle_workspaces: list[Workspace] = []
        large = sum(tensor.nbytes for tensor in (*inputs, *outputs)) > _LARGE_BYTES
        # The latest time of a call on this thread, and on the workers.
        self._seconds = [1.0, 0.0] if large else [0.0, 0.0]
        self._calls = 0

    def invoke(self, arguments: Any, results: Any) -> None:
        device = self.executable.device
        if device.is_queued:
            with device.together() as batch:
                batch.submit(
                    functools.partial(self._submit, arguments, results), self.symbol, self, arguments
                )
            return
        exits.enter()
        try:
            if devices.forked:
                self.executable.context.invoke(self._function, arguments, results)
                return
            threaded = self._prefers_workers()
            context = self.executable.threaded_context if threaded else self.executable.context
            start = time.perf_counter()
            if threaded:
                _invoke_on_workers(context, self._function, arguments, results)
            else:
                context.invoke(self._function, arguments, results)
            self._seconds[threaded] = time.perf_counter() - start
        except (RuntimeError, ValueError, IndexError, MemoryError) as error:
            raise failure(f"{self.symbol} failed on {device.target}", error) from None
        finally:
            exits.leave()

    def add_fences(self, arguments: Any) -> None:
        """Each call moves them on, so that a prepared call's list is built only once."""
        for _ in range(2 if self._takes_fences else 0):
            arguments.push_ref(rt.HalFence(1))

    def _submit(self, arguments: Any, results: Any, ready: Moment, done: Moment) -> None:
        """In a bundle with a loop, a function takes no fences, so the host waits for it."""
        # One with nothing to write would signal at once, ahead of its turn.
        if not (self._takes_fences and any(slot.nbytes for slot in self.outputs)):
            ready.semaphore.wait(ready.value)
        if self._takes_fences:
            for at, moment in enumerate((ready, done), len(arguments) - 2):
                arguments.get_as_object(at, rt.HalFence).insert(*moment)
        self.executable.context.invoke(self._function, arguments, results)
        if not self._takes_fences:
            done.semaphore.signal(done.value)

    def _prefers_workers(self) -> bool:
        """Both ways give the same bits, so the one that was last faster is taken."""
        inline, threaded = self._seconds
        if inline < _ALWAYS_INLINE:
            return False
        if threaded > _ALWAYS_THREADED and inline > _ALWAYS_THREADED:
            return True
        self._calls += 1
        return (threaded < inline) != (self._calls % _CALLS_BETWEEN_TRIALS == 2)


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
