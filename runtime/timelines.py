"""Orders all of a GPU's work by one semaphore, which counts the submissions that are done."""

import functools
import operator
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from quiree.runtime.dtypes import HostArray


class Moment(NamedTuple):
    semaphore: Any
    value: int


# Readies work that starts at the first moment and brings about the second. Returns the one call into C
# that submits it.
Submit = Callable[[Moment, Moment], Callable[[], object]]


class Timeline:
    def __init__(self, hal: Any) -> None:
        self._hal, self._submitting = hal, threading.Lock()
        self.latest = Moment(hal.create_semaphore(0), 0)
        # Staging buffers that no unfinished work uses, each with the host's view of it.
        self.idle: list[tuple[Any, HostArray]] = []

    def submit(self, submit: Submit) -> Moment:
        with self._submitting:
            try:
                self.latest.semaphore.query()
            except RuntimeError:  # It stays failed. Those who wait for it are told; later work needs another.
                self.latest = Moment(self._hal.create_semaphore(0), 0)
            done = Moment(self.latest.semaphore, self.latest.value + 1)
            steps = submit(self.latest, done), functools.partial(setattr, self, "latest", done)
            # With no Python between the two, Ctrl-C can't leave work submitted and not counted.
            list(map(operator.methodcaller("__call__"), steps))
        return done
