"""Finds and opens devices. One stays open for the life of the process: its arrays can't outlive it."""

import ctypes
import functools
import mmap
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from iree import runtime as rt

from quiree.runtime import cuda_context, exits, hardware, queues
from quiree.runtime.batches import Copy
from quiree.runtime.dtypes import U8, HostArray
from quiree.runtime.errors import ArgumentError, TargetError, unknown_name
from quiree.runtime.spares import Spares
from quiree.runtime.target_names import PLAIN_VULKAN, usual_name
from quiree.runtime.timelines import Moment, Submit, Timeline

# Each target's IREE driver, best target first. IREE has none for TPUs, so it emulates one on the CPU.
DRIVERS = {
    "tpu": "local-sync",
    "cuda": "cuda",
    "rocm": "hip",
    "metal": "metal",
    "vulkan": "vulkan",
    "cpu": "local-sync",
}

_ADVICE = {
    "cuda": "it needs an NVIDIA GPU and its driver",
    "rocm": "it needs an AMD GPU and ROCm",
    "metal": "it needs a Mac",
    "vulkan": "install a Vulkan driver (on Debian and Ubuntu: mesa-vulkan-drivers and libvulkan1)",
}
# What IREE's code assumes of every buffer.
ALIGNMENT = 64
_STAGING_BYTES = 16 << 20
_HUGE_PAGE = 2 << 20
_SPINNING_NICENESS = 15

DLPACK_NONE, DLPACK_HOST, DLPACK_CUDA = (0, 0), (1, 0), 2

# Objects that are alive at exit are meant to be.
rt._binding.disable_leak_checker()

# Worker threads and GPU drivers do not survive a fork.
forked = False
_opening = threading.Lock()
_devices: "weakref.WeakSet[Device]" = weakref.WeakSet()


def _after_fork() -> None:
    global forked, _opening
    forked, _opening = forked or _open.cache_info().currsize > 0, threading.Lock()
    # The child must never close one, even at exit: that waits for the parent's threads.
    for device in _devices:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(device))


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)


@dataclass(frozen=True)
class Request:
    """A target as users name it: `cpu`, `cpu:avx512` for one variant, `cuda://1` for one device."""

    target: str
    variant: str | None
    index: int

    @classmethod
    def parse(cls, text: str) -> "Request":
        if not isinstance(text, str):
            raise ArgumentError(f"a target is a name such as 'cpu', not {text!r}")
        name, index = re.fullmatch(r"(.*?)(?:://([0-9]{1,4}))?", text.strip(), re.DOTALL).groups()  # type: ignore[union-attr]
        name = usual_name(name)
        target = name.partition(":")[0]
        if target == "gpu":
            raise ArgumentError("the target 'gpu' could be several; name cuda, rocm, metal or vulkan")
        if target not in DRIVERS:
            raise unknown_name("target", text, sorted(DRIVERS))
        variant = target if name == PLAIN_VULKAN else name if ":" in name else None
        return cls(target, variant, int(index or 0))


@contextmanager
def reporting(action: str) -> Iterator[None]:
    """Surrounds calls into IREE, which raises several of Python's own errors."""
    exits.enter()
    try:
        yield
    except (RuntimeError, ValueError, IndexError, MemoryError) as error:
        raise failure(action, error) from None
    finally:
        exits.leave()


def failure(action: str, error: Exception) -> TargetError:
    cause = re.sub(r"\S+\.(c|cc|h):\d+: ", "", str(error).partition("\n")[0])
    return TargetError(f"{action}: {cause}")


class Device:
    """A GPU. It does its work in the order of submission, whichever thread that came from."""

    shares_host_memory = False
    is_queued = True
    # DLPack's type and number for it, where other libraries can share its memory, and whether any has.
    dlpack: tuple[int, int] = DLPACK_NONE
    has_borrowers = False
    emulated = False
    # A smaller buffer is as quick to allocate as to reuse.
    least_spare_bytes: float = 0
    _memory = int(rt.MemoryType.DEVICE_LOCAL)
    _usage = int(rt.BufferUsage.DEFAULT)

    def __init__(
        self,
        target: str,
        name: str,
        create: Callable[[], Any],
        features: frozenset[str],
        description: str = "",
    ) -> None:
        self.target, self.name, self.features, self._create = target, name, features, create
        # Changes with the hardware or its driver.
        self.identity = "\n".join([name, description, *sorted(features)])
        self.is_software, self.spares = "\ntype: cpu" in description, Spares()
        _devices.add(self)

    @functools.cached_property
    def hal(self) -> Any:
        """Made at its first use: under lavapipe, a device keeps a core busy even while it is idle."""
        with _opening, reporting(f"can't open the {self.target} device"), self.current():
            return vars(self).get("hal") or vars(self).setdefault("hal", self._create_politely())

    def _create_politely(self) -> Any:
        """The threads that spin take their priority from the one that starts them."""
        if not (self.is_software and sys.platform == "linux"):
            return self._create()
        with ThreadPoolExecutor(1, initializer=os.nice, initargs=(_SPINNING_NICENESS,)) as thread:
            return thread.submit(self._create).result()

    @functools.cached_property
    def _allocator(self) -> Any:
        return self.hal.allocator

    def check_usable(self) -> None:
        if forked and not self.shares_host_memory:
            raise TargetError(f"{self.target} can't be used after fork(); start the process with 'spawn'")

    def current(self) -> AbstractContextManager[Any]:
        """CUDA allocates memory and loads code on whichever GPU is the calling thread's current one."""
        return cuda_context.current(self.dlpack[1]) if self.target == "cuda" else nullcontext()

    def allocate(self, size: int) -> Any:
        self.check_usable()
        try:
            with self.current():
                # GPU kernels read whole 16-byte units, and no buffer may be empty.
                return self._allocator.allocate_buffer(self._memory, self._usage, size + 16 - size % 16)
        except (RuntimeError, ValueError, MemoryError) as error:
            if self.spares.free():
                return self.allocate(size)
            raise failure(f"can't allocate {size} bytes on {self.target}", error) from None

    def together(self) -> AbstractContextManager[Any]:
        """The copies and calls in this block are waited for once: at its end, or by the caller's queue."""
        return queues.batch_on(self) if self.is_queued else nullcontext()

    def upload(self, array: HostArray, buffer: Any) -> None:
        with self.together() as batch:
            batch.upload(array, buffer)

    def download(self, buffer: Any, array: HostArray) -> None:
        """Inside `together`, the array is filled only by the wait."""
        with self.together() as batch:
            batch.download(buffer, array)

    def copy(self, source: Any, source_start: int, target: Any, target_start: int, size: int) -> None:
        with self.together() as batch:
            batch.copy((source, source_start, target, target_start, size))

    def finish(self) -> None:
        """Waits for all the work so far, even inside a queue."""
        if self.is_queued:
            with self.together() as batch:
                batch.wait()
            self.wait(self.latest)

    @property
    def latest(self) -> Moment:
        """When all the work so far is done."""
        return self._staging.latest

    def copying(self, copies: Sequence[Copy]) -> Submit:
        def submit(ready: Moment, done: Moment) -> Callable[[], object]:
            commands = rt.HalCommandBuffer(self.hal)
            for source, source_start, target, target_start, size in copies:
                commands.copy(source, target, source_start, target_start, size)
            commands.end()
            return functools.partial(self.hal.queue_execute, commands, [ready], [done])

        return submit

    def submit(self, submit: Submit, name: str) -> Moment:
        self.check_usable()
        with reporting(f"{name} failed on {self.target}"), self.current():
            return self._staging.submit(submit)

    def wait(self, moment: Moment) -> None:
        self.check_usable()
        with reporting(f"a call or a copy failed on {self.target}"):
            moment.semaphore.wait(moment.value)

    def await_borrowers(self) -> None:
        """Waits for other libraries' work on memory that they share with quiree."""
        if self.has_borrowers and self.target == "cuda":
            cuda_context.synchronize(self.dlpack[1])

    def take_staging(self) -> tuple[Any, HostArray]:
        """A buffer that both sides can reach, and the host's view of it."""
        self.check_usable()
        with suppress(IndexError):
            return self._staging.idle.pop()
        memory = rt.MemoryType.HOST_LOCAL | rt.MemoryType.DEVICE_VISIBLE
        if self.target in ("cuda", "rocm"):  # It would be write-combined, which the host reads uncached.
            memory |= int(rt.MemoryType.HOST_CACHED)
        with reporting(f"can't allocate a staging buffer on {self.target}"), self.current():
            buffer = self._allocator.allocate_buffer(
                memory, rt.BufferUsage.TRANSFER | rt.BufferUsage.MAPPING, _STAGING_BYTES
            )
            return buffer, buffer.map().asarray((_STAGING_BYTES,), U8)

    def release_staging(self, staging: tuple[Any, HostArray]) -> None:
        self._staging.idle.append(staging)

    @functools.cached_property
    def _staging(self) -> Timeline:
        """One for all threads, even if they first ask together."""
        with reporting(f"can't open the {self.target} device"):
            timeline: Timeline = vars(self).setdefault("_staging", Timeline(self.hal))
        return timeline


class Host(Device):
    """The CPU. `hal` runs on the calling thread, `workers` on every core, over the same buffers."""

    shares_host_memory = True
    is_queued = False
    dlpack = DLPACK_HOST
    least_spare_bytes = 128 << 10
    _memory = int(rt.MemoryType.DEVICE_LOCAL | rt.MemoryType.HOST_VISIBLE)
    _usage = int(rt.BufferUsage.DEFAULT | rt.BufferUsage.MAPPING)

    @functools.cached_property
    def workers(self) -> Any:
        with reporting("can't start the CPU's worker threads"):
            return rt.get_device("local-task")

    def allocate(self, size: int) -> Any:
        buffer = super().allocate(size)
        if size >= 2 * _HUGE_PAGE and sys.platform == "linux":
            # Streaming weights through 4 KiB pages spends its time on TLB misses.
            address = buffer.map().asarray((1,), U8).ctypes.data
            start = ctypes.c_void_p(address - address % mmap.PAGESIZE)
            ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        return buffer

    def borrow(self, array: HostArray, alignment: int = ALIGNMENT) -> Any | None:
        """A buffer over the array's own memory, if IREE can use that. Keep the buffer while it is in use."""
        address = array.ctypes.data
        if not (array.flags.c_contiguous and array.size) or address % alignment:
            return None
        # IREE asks for writable memory even where it only reads, and JAX's is not.
        described = {"version": 3, "typestr": "|u1", "shape": (array.nbytes,), "data": (address, False)}
        content = np.asarray(SimpleNamespace(__array_interface__=described, owner=array))
        return self._allocator.import_host_allocation(content, self._memory, self._usage)

    def copy(self, source: Any, source_start: int, target: Any, target_start: int, size: int) -> None:
        content = source.map().asarray((source_start + size,), U8)[source_start:]
        target.map().asarray((target_start + size,), U8)[target_start:] = content


class Emulator(Host):
    """The CPU, standing in for a TPU. On worker threads, IREE frees what a kernel's loops still carry."""

    emulated = True

    @property
    def workers(self) -> Any:
        return self.hal


def open_device(target: str, index: int = 0) -> Device:
    """Raises a `TargetError` that says why, where there is no such device."""
    if forked and target != "cpu":
        raise TargetError(f"{target} can't be used after fork(); start the process with 'spawn'")
    with _opening:
        return _open(target, index)


@functools.cache
def _open(target: str, index: int) -> Device:
    try:
        driver = rt.get_driver(DRIVERS[target])
        found = driver.query_available_devices()
    except (RuntimeError, ValueError):
        found = []
    if not found:
        raise TargetError(f"no {target} driver or device was found; {_ADVICE[target]}")
    if index >= len(found):
        raise TargetError(f"there is no {target}://{index}; this machine has {len(found)}, numbered from 0")
    if target == "cpu":
        return Host(target, "CPU", driver.create_default_device, hardware.cpu_features())
    if target == "tpu":
        name = "CPU (emulated; not run on TPU hardware)"
        return Emulator(target, name, driver.create_default_device, hardware.cpu_features())
    with reporting(f"can't open the {target} device"):
        described = [(driver.dump_device_info(info["device_id"]), info) for info in found]
        # A machine with a GPU often has a software Vulkan driver too.
        description, info = sorted(described, key=lambda pair: "\ntype: cpu" in pair[0])[index]
        read_features = hardware.rocm_features if target == "rocm" else hardware.vulkan_features
        features = hardware.cuda_features(index) if target == "cuda" else read_features(description)
        device = Device(
            target, info["name"], functools.partial(driver.create_device, info), features, description
        )
    if target == "cuda":
        device.dlpack = DLPACK_CUDA, index
    return device
