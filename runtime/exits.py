"""Holds the process's exit until calls into IREE are over. One that returned later would abort it."""

import atexit
import os
import sys
import threading
import time

# The thread of each call. A list, since `append` and `remove` need no lock.
_in_flight: list[int] = []
_exiting_thread: int | None = None


def enter() -> None:
    """Precedes a call that releases the GIL, and `leave` follows it. At exit, a daemon thread stops here."""
    thread = threading.get_ident()
    _in_flight.append(thread)
    if _exiting_thread not in (None, thread):
        while thread in _in_flight:
            leave()
        threading.Event().wait()


def leave() -> None:
    _in_flight.remove(threading.get_ident())


@atexit.register
def _wait_for_calls() -> None:
    global _exiting_thread
    _exiting_thread = threading.get_ident()
    # This thread is in no call, though Ctrl-C may have parted an `enter` from its `leave`.
    while set(_in_flight) - {_exiting_thread}:
        time.sleep(0.001)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_in_flight.clear)
