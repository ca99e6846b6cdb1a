"""Times contestants side by side, with the machine's own limits among them."""

import statistics
import time

import numpy as np

import quiree
from quiree.runtime.dtypes import I32
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b

# Far more than any cache holds.
COLD_BYTES = 600 << 20


def medians(contestants, rounds=5, burst_seconds=0.05):
    """Each contestant's median seconds a call. They take turns, so that a noisy spell hits all."""
    times = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, call in contestants.items():
            time.sleep(0.03)  # The previous contestant's threads may still be spinning.
            call()
            deadline = time.perf_counter() + burst_seconds
            while True:
                start = time.perf_counter()
                call()
                end = time.perf_counter()
                times[name].append(end - start)
                if end > deadline:
                    break
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def reader(size=COLD_BYTES):
    """A call that reads `size` bytes on every core and does nothing else with them."""
    line, lines_ahead, pages = 16, 64, size // 4096

    def body(words, folded):
        total = b.Variable(0, I32, line)
        first, last = b.share_bounds(pages)
        for at in b.loop(first * 1024, last * 1024, line):
            words.prefetch(at + line * lines_ahead)
            total += words.load(at, line)
        folded.store(b.workgroup() * line, total)

    def read(words):
        return b.launch("read", "cpu", b.Cores(1024), body, [words], [Tensor.of([1024 * line], I32)])

    function = quiree.jit(read)
    return function.prepare(function.put(np.ones(size // 4, I32)))
