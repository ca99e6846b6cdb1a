"""The functions of a loaded VMFB: their scratch memory, and how each is called."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from iree import runtime as rt

from quiree.runtime import devices
from quiree.runtime.arrays import DeviceArray
from quiree.runtime.cores import Pacer
from quiree.runtime.devices import Device, Host, reporting
from quiree.runtime.dtypes import I32
from quiree.runtime.recordings import ONLY_KERNELS, RECORD
from quiree.runtime.timelines import Moment
from quiree.runtime.trees import Tensor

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
        self._pacers: dict[str, Pacer] = {}

    @functools.cached_property
    def threaded_context(self) -> Any:
        assert isinstance(self.device, Host)
        return self._context_on(self.device.workers)

    def pacer(self, functions: Sequence["Function"]) -> Pacer:
        """One for all calls of these functions in a row, so that what one learns serves the others."""
        name = " and ".join(function.symbol for function in functions)
        nbytes = sum(function.nbytes for function in functions)
        return self._pacers.setdefault(name, Pacer(self, name, nbytes))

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
            array = self._staging[slot] = DeviceArray.leased(
                self._device, slot.shape, slot.dtype, slot.nbytes
            )
        return array

    def drop_large_staging(self) -> None:
        self._staging = {s: array for s, array in self._staging.items() if s.nbytes <= _KEPT_STAGING_BYTES}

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
        self.has_recorder = executable.module.lookup_function(RECORD + symbol) is not None
        # What it needs of a host array's address, to use that array's own memory.
        self.alignment = 16 if ONLY_KERNELS in self._function.reflection else devices.ALIGNMENT
        self.nbytes = sum(tensor.nbytes for tensor in (*inputs, *outputs))
        self.has_large_arrays = self.nbytes > _KEPT_STAGING_BYTES
        self._pacer = executable.pacer([self])

    def invoke(self, arguments: Any, results: Any) -> None:
        device = self.executable.device
        if device.is_queued:
            with device.together() as batch:
                batch.submit(
                    functools.partial(self._submit, arguments, results), self.symbol, self, arguments
                )
        else:
            self._pacer.run(self._function, (arguments, arguments), results)

    def add_fences(self, arguments: Any) -> None:
        """Each call moves them on, so that a prepared call's list is built only once."""
        for _ in range(2 if self._takes_fences else 0):
            arguments.push_ref(rt.HalFence(1))

    def _submit(self, arguments: Any, results: Any, ready: Moment, done: Moment) -> Callable[[], object]:
        """In a bundle with a loop, a function takes no fences, so the host waits for it."""
        # One with nothing to write would signal at once, ahead of its turn.
        if not (self._takes_fences and any(slot.nbytes for slot in self.outputs)):
            ready.semaphore.wait(ready.value)
        if self._takes_fences:
            for at, moment in enumerate((ready, done), len(arguments) - 2):
                arguments.get_as_object(at, rt.HalFence).insert(*moment)
            return functools.partial(self.executable.context.invoke, self._function, arguments, results)
        self.executable.context.invoke(self._function, arguments, results)
        return functools.partial(done.semaphore.signal, done.value)
