"""Lets a caller start several calls and wait once."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, ParamSpec, Self, TypeVar

from quiree.runtime.batches import Batch
from quiree.runtime.dtypes import HostArray
from quiree.runtime.errors import ArgumentError

if TYPE_CHECKING:
    from quiree.runtime.devices import Device

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Batches = dict["Device", Batch]


class _Thread(threading.local):
    # Those of the queue whose call this thread is in.
    batches: _Batches | None = None


_thread = _Thread()


class Queue:
    """Calls that a GPU runs in order while the host goes on. Use it from one thread at a time.

    Leaving a `with` block waits. The CPU and a TPU finish each call before it returns.
    """

    def __init__(self) -> None:
        self._batches: _Batches = {}
        # A device must not be left working on memory that is being freed.
        weakref.finalize(self, _wait, self._batches)

    def call(
        self, function: Callable[_Arguments, _Result], /, *values: _Arguments.args, **named: _Arguments.kwargs
    ) -> _Result:
        """Calls an entry, a prepared call or any function of them, and returns without waiting for a GPU."""
        if not callable(function):
            raise ArgumentError(
                f"a queue's call takes a function and then its arguments, not a {type(function).__name__}"
            )
        with _using(self._batches):
            return function(*values, **named)

    def wait(self) -> None:
        """Returns when every call is done and its host `out` is filled. Raises if a device failed."""
        _wait(self._batches)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.wait()


def _wait(batches: _Batches) -> None:
    """For all, even if one fails."""
    with ExitStack() as waits:
        for batch in batches.values():
            waits.callback(batch.wait)


def flush() -> None:
    """Submits the copies that this thread has put off."""
    for batch in (_thread.batches or {}).values():
        batch.flush()


@contextmanager
def _using(batches: _Batches) -> Iterator[None]:
    flush()
    outer, _thread.batches = _thread.batches, batches
    try:
        yield
    finally:
        try:
            flush()
        finally:
            _thread.batches = outer


@contextmanager
def batch_on(device: "Device") -> Iterator[Batch]:
    """That of this thread's queue. Outside any, the block has a queue of its own, and ends with a wait."""
    batches = _thread.batches
    if batches is not None:
        yield batches.get(device) or batches.setdefault(device, Batch(device))
        return
    batch = Batch(device)
    try:
        with _using({device: batch}):
            yield batch
    finally:
        batch.wait()


def settle(array: HostArray) -> None:
    """Waits if a call in this thread's queue has yet to fill the array."""
    for batch in (_thread.batches or {}).values():
        batch.settle(array)
