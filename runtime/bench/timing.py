"""Times calls side by side. They take turns, so that a noisy spell hits all."""

import itertools
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from quiree.runtime.bench_results import Timing

Call = Callable[[], Any]
Key = TypeVar("Key")

# Far more than any cache holds.
COLD_BYTES = 600 << 20
ROUNDS = 5
# How long another library's idle threads may go on spinning.
SPIN_SECONDS = 0.03
# A call that has used this many times its allowance sits out the later rounds.
_PATIENCE = 4


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def rotating(calls: Iterable[Call]) -> Call:
    following = itertools.cycle(calls)
    return lambda: next(following)()


def take_turns(calls: Mapping[Key, Call], seconds: float, pause: float = 0) -> dict[Key, list[float]]:
    """The time of each run of each call. A call gets about `seconds` in all, and has already run once."""
    times: dict[Key, list[float]] = {key: [] for key in calls}
    for _, (key, call) in itertools.product(range(ROUNDS), calls.items()):
        taken = times[key]
        if len(taken) > 2 and sum(taken) > _PATIENCE * seconds:
            continue
        time.sleep(pause)
        if not taken or taken[-1] < seconds / ROUNDS:  # Wakes its threads, and brings its code back.
            first = _seconds_of(call)
            if first > seconds:
                taken.append(first)
                continue
        deadline = time.perf_counter() + seconds / ROUNDS
        taken.append(_seconds_of(call))
        while time.perf_counter() < deadline:
            taken.append(_seconds_of(call))
    return times


def _seconds_of(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def summary(times: Sequence[float], runs: int = 1, fixed: float = 0) -> Timing:
    """Of one run, where each time is that of `runs` and a `fixed` cost."""
    low, median, high = (np.quantile(times, [0.25, 0.5, 0.75]) - fixed) / runs
    return Timing(float(median), float(high - low), len(times))
