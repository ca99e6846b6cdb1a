"""Work for one GPU that the host submits without waiting, and then waits for once."""

from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from quiree.runtime.dtypes import U8, HostArray
from quiree.runtime.timelines import Moment, Submit

if TYPE_CHECKING:
    from quiree.runtime.devices import Device

# `(source, source_start, target, target_start, size)`.
Copy = tuple[Any, int, Any, int, int]

_ALIGNMENT = 64


class Batch:
    """Data passes through one staging buffer. Consecutive uploads, or downloads, are one submission."""

    def __init__(self, device: "Device") -> None:
        self._device = device
        self._staging: tuple[Any, HostArray] | None = None
        self._staged_bytes = 0
        self._copies: list[Copy] = []
        self._direction: Literal["up", "down"] | None = None
        # The host arrays to fill at the wait, each with its place in the staging buffer.
        self._arrivals: list[tuple[HostArray, HostArray]] = []
        self._held: list[Any] = []
        self._done: Moment | None = None

    def upload(self, array: HostArray, buffer: Any) -> None:
        """The array is read now."""
        content, start = np.ascontiguousarray(array).reshape(-1).view(U8), 0
        # Nothing orders the copies of one submission.
        if any(copy[2] is buffer for copy in self._copies):
            self.flush()
        while start < content.size:
            staging, at, window = self._reserve("up", content.size - start)
            window[:] = content[start : start + window.size]
            self._copies.append((staging, at, buffer, start, window.size))
            start += window.size

    def download(self, buffer: Any, array: HostArray) -> None:
        """The array is filled by the next `wait`."""
        whole = np.ascontiguousarray(array)
        content, start = whole.reshape(-1).view(U8), 0
        while start < content.size:
            staging, at, window = self._reserve("down", content.size - start)
            self._copies.append((buffer, start, staging, at, window.size))
            self._arrivals.append((content[start : start + window.size], window))
            start += window.size
        if not array.flags.c_contiguous:
            self._arrivals.append((array, whole))

    def copy(self, copy: Copy) -> None:
        self.flush()
        self._copies.append(copy)
        self.flush()

    def settle(self, array: HostArray) -> None:
        """Waits if the array is still to be filled."""
        if any(np.may_share_memory(array, arriving) for arriving, _ in self._arrivals):
            self.wait()

    def submit(self, submit: Submit, name: str, *held: Any) -> None:
        """`held` stays alive until the wait."""
        self.flush()
        if self._done is None:
            self._device.await_borrowers()
        self._held += held
        try:
            self._done = self._device.submit(submit, name)
        except KeyboardInterrupt:  # It may have been submitted, and be using the staging buffer.
            self._done = self._device.latest
            raise

    def flush(self) -> None:
        if self._copies:
            copies, self._copies, self._direction = self._copies, [], None
            self.submit(self._device.copying(copies), "a copy", copies)

    def wait(self) -> None:
        try:
            self.flush()
            if self._done is not None:
                self._device.wait(self._done)
            for array, content in self._arrivals:
                array[...] = content
            if self._staging:
                self._device.release_staging(self._staging)
        finally:
            self._staging, self._staged_bytes, self._done = None, 0, None
            self._arrivals, self._held = [], []

    def _reserve(self, direction: Literal["up", "down"], size: int) -> tuple[Any, int, HostArray]:
        """The staging buffer, and the start and host's view of up to `size` free bytes of it."""
        if self._staging and self._staged_bytes >= self._staging[1].size:
            self.wait()
        if direction != self._direction:
            self.flush()
        self._staging, self._direction = self._staging or self._device.take_staging(), direction
        (buffer, memory), at = self._staging, self._staged_bytes
        self._staged_bytes += size + -size % _ALIGNMENT
        return buffer, at, memory[at : at + size]
