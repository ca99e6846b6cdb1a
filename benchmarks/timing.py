"""Times contestants side by side, with the machine's own limits among them."""

import os
import statistics
import time

import numpy as np

import quiree
from quiree.runtime.dtypes import I32, parse_dtype
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets.catalog import resolve
from quiree.targets.cpu import dense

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
    line, streams, page = 16, 8, 1024  # One stream a core leaves bandwidth unused.

    def body(words, folded):
        total = b.Variable(0, I32, line)
        first, last = b.share_bounds(size // (4 * page * streams))
        length = (last - first) * page
        for step in b.loop(0, length, line):
            for stream in range(streams):
                at = first * page * streams + stream * length + step
                words.prefetch(at + 8 * line)
                total += words.load(at, line)
        folded.store(b.workgroup() * line, total)

    return _probe(body, size // 4)


def multiplier(arithmetic):
    """A call that only multiplies and adds, on every core and from cache, and its count of products.

    It uses the CPU's best instructions for "int8" or "int16" activations times 4-bit codes, for
    "w8a8", for "bf16" or for "f32".
    """
    (variant,), steps, rows = resolve("cpu"), 1 << 18, 5
    if arithmetic in ("int8", "int16"):
        dot = variant.dots[0 if arithmetic == "int8" else -1]
        step, kind, depth = dot.step, I32, dot.depth
    else:
        dtype = parse_dtype("int8" if arithmetic == "w8a8" else arithmetic)
        chosen = dense.arithmetic_for(variant, dtype, dtype)
        step, kind, depth = chosen.step, chosen.sums, chosen.depth
    lanes, columns, parts = variant.lanes, variant.registers // 8, 4 * os.cpu_count()

    def body(words, results):
        sums = {(row, column): b.Variable(0, kind, lanes) for row in range(rows) for column in range(columns)}
        for _ in b.loop(steps // 256 * (parts // b.workgroups())):
            for at in b.loop(0, 256 * lanes, lanes):
                vectors = [words.load(at + column * 64, lanes) for column in range(columns)]
                for row in range(rows):
                    scalar = words[at + row * 34].broadcast(lanes)
                    for column, vector in enumerate(vectors):
                        sums[row, column].set(step(sums[row, column], vector, scalar))
        results.store(b.workgroup() * 16, sum(total.bitcast(I32) for total in sums.values()))

    return _probe(body, 8192), parts * steps * rows * columns * lanes * depth


def _probe(body, words):
    results = [Tensor.of([1024 * 16], I32)]
    function = quiree.jit(lambda words: b.launch("probe", "cpu", b.Cores(1024), body, [words], results))
    return function.prepare(function.put(np.full(words, 0x3F803F80, I32)))
