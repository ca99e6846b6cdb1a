"""Keeps the buffers of dropped results for later ones. IREE zeroes a new one, and a GPU's driver is slow."""

import contextlib
from collections import deque
from typing import Any

_MOST_BUFFERS = 64
_MOST_BYTES = 256 << 20


class Spares:
    """It takes no lock, since the garbage collector may return a buffer on any thread, at any moment."""

    def __init__(self) -> None:
        self._idle: deque[tuple[int, Any]] = deque(maxlen=_MOST_BUFFERS)

    def take(self, size: int) -> Any | None:
        for spare in reversed(self._idle.copy()):
            if spare[0] == size:
                with contextlib.suppress(ValueError):  # Another thread took it.
                    self._idle.remove(spare)
                    return spare[1]
        return None

    def give(self, size: int, buffer: Any) -> None:
        if size > _MOST_BYTES:
            return
        self._idle.append((size, buffer))
        with contextlib.suppress(IndexError):
            while sum(size for size, _ in self._idle.copy()) > _MOST_BYTES:
                self._idle.popleft()

    def free(self) -> bool:
        """Returns whether there were any."""
        had_any = bool(self._idle)
        self._idle.clear()
        return had_any


class Lease:
    """Gives a buffer to the spares when the last array over it is dropped, unless `spares` is then None."""

    __slots__ = ("_buffer", "_size", "spares")

    def __init__(self, spares: Spares, size: int, buffer: Any) -> None:
        self.spares: Spares | None = spares
        self._size, self._buffer = size, buffer

    def __del__(self) -> None:
        if self.spares is not None:
            self.spares.give(self._size, self._buffer)
