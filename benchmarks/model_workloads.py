"""The work that is timed on a whole model. It needs only NumPy, since a peer's interpreter imports it too.

An engine has `clear()`, and `feed(batch)`, which takes (sequence, start, tokens) for each sequence and
returns each one's likeliest next token.
"""

import time

import numpy as np

SEQUENCES = 8
DEPTH = 4096
GENERATED = 64
CONTEXT = DEPTH + 2 * GENERATED
TOKENS = np.random.default_rng(0).integers(100, 20_000, DEPTH).tolist()


def _prompt(engine, length):
    start = time.perf_counter()
    engine.feed([(0, 0, TOKENS[:length])])
    return length / (time.perf_counter() - start)


def _generate(engine, sequences, depth, steps):
    tokens, start = TOKENS[:sequences], time.perf_counter()
    for position in range(depth, depth + steps):
        tokens = engine.feed([(number, position, [token]) for number, token in enumerate(tokens)])
    return sequences * steps / (time.perf_counter() - start)


def run(engine, workload):
    """Tokens a second, by name."""
    engine.clear()
    if workload == "prompt":
        return {"prompt of 512": _prompt(engine, 512)}
    if workload == "generate":
        return {"generating": _generate(engine, 1, 0, GENERATED)}
    if workload == "batch":
        return {f"{SEQUENCES} sequences": _generate(engine, SEQUENCES, 0, GENERATED // 2)}
    return {
        f"prompt of {DEPTH}": _prompt(engine, DEPTH),
        f"generating after {DEPTH}": _generate(engine, 1, DEPTH, GENERATED // 2),
    }


WORKLOADS = ("prompt", "generate", "batch", "long")
