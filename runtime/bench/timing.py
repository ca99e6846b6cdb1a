"""Times calls side by side. They take turns, so that a noisy spell hits all."""

import ctypes
import itertools
import os
import platform
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from quiree.runtime.bench_results import Timing

Call = Callable[[], Any]
Key = TypeVar("Key")

# Far more than any cache holds.
COLD_BYTES = 600 << 20
# How long another library's idle threads may go on spinning.
SPIN_SECONDS = 0.03

_ROUNDS = 5
# A call that has used its allowance this many times over sits out the later rounds.
_PATIENCE = 4
_FEWEST_SAMPLES = 3
_CALLS_THAT_GROW_THE_HEAP = 3
_TOO_SLOW_FOR_FAULTS_TO_SHOW = 1.0
# glibc's names for `mallopt`, and its defaults.
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
_MALLOC_DEFAULTS = {_TRIM_THRESHOLD: 128 << 10, _MMAP_MAX: 65536}


@dataclass(frozen=True)
class Contestant:
    """`call` does `units` of work more than `baseline`, whose time is taken off its own."""

    call: Call
    units: float = 1
    baseline: Call | None = None


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def rotating(calls: Iterable[Call]) -> Call:
    following = itertools.cycle(list(calls))
    return lambda: next(following)()


def race(contestants: Mapping[Key, Contestant], seconds: float, pause: float = 0) -> dict[Key, Timing]:
    """The time of one unit, after about `seconds` each. One that noise hid in its baseline is left out."""
    times: dict[Call, list[float]] = {
        call: [] for each in contestants.values() for call in (each.call, each.baseline) if call
    }
    for _, (call, taken) in itertools.product(range(_ROUNDS), times.items()):
        if len(taken) < _FEWEST_SAMPLES or sum(taken) < _PATIENCE * seconds:
            time.sleep(pause)
            taken += _turn(call, seconds / _ROUNDS)
    timings = {
        key: summary(
            times[each.call], each.units, summary(times[each.baseline]).median if each.baseline else 0
        )
        for key, each in contestants.items()
    }
    return {key: timing for key, timing in timings.items() if timing.median > 0}


def _turn(call: Call, seconds: float) -> list[float]:
    """The first run wakes threads and brings code back. It counts only if it is too long for that to show."""
    if (first := _seconds_of(call)) > max(seconds, 0.01):
        return [first]
    deadline, taken = time.perf_counter() + seconds, [_seconds_of(call)]
    while time.perf_counter() < deadline:
        taken.append(_seconds_of(call))
    return taken


def _seconds_of(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def summary(times: Sequence[float], units: float = 1, fixed: float = 0) -> Timing:
    low, median, high = (np.quantile(times, [0.25, 0.5, 0.75]) - fixed) / units
    return Timing(float(median), float(high - low), len(times))


def _set_malloc(settings: Mapping[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for setting, value in settings.items():
            ctypes.CDLL(None).mallopt(setting, value)


def share_one_heap() -> None:
    """For threads that start later. A thread's own heap can't keep a large block."""
    _set_malloc({_ARENA_MAX: 1})


@contextmanager
def keeping_freed_memory(allocating: Iterable[Call]) -> Iterator[None]:
    """Otherwise the peers, which allocate their results, would mostly be timed on page faults."""
    _set_malloc({_TRIM_THRESHOLD: -1, _MMAP_MAX: 0})
    try:
        for call in allocating:
            for _ in range(_CALLS_THAT_GROW_THE_HEAP):
                if _seconds_of(call) > _TOO_SLOW_FOR_FAULTS_TO_SHOW:
                    break
        yield
    finally:
        _set_malloc(_MALLOC_DEFAULTS)
