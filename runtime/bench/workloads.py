"""The work that is timed on a whole model. A peer's Python runs it too, so it needs no quiree."""

import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

# A sequence's number, the count of its tokens that are in the cache, and its next ones.
Piece = tuple[int, int, Sequence[int]]


class Engine(Protocol):
    def feed(self, pieces: Sequence[Piece]) -> list[int]:
        """Returns the likeliest next token of each."""

    def rewind(self, length: int) -> None:
        """Forgets every sequence's tokens from this position on."""


class Workload(NamedTuple):
    """Each of `steps` gives `chunk` tokens to each of `sequences`, after the `depth` in its cache."""

    name: str
    sequences: int = 1
    depth: int = 0
    chunk: int = 1
    steps: int = 1

    @property
    def length(self) -> int:
        return self.depth + self.chunk * self.steps


GENERATING = Workload("generating", steps=64)
PROMPT = Workload("prompt of 512", chunk=512)
BATCH = Workload("8 sequences", sequences=8, steps=32)
LONG = Workload("generating after 4096", depth=4096, steps=32)
WORKLOADS = GENERATING, PROMPT, BATCH, LONG


def some_tokens(count: int, vocabulary: int) -> list[int]:
    return [(at + 1) * 0x9E3779B1 % vocabulary for at in range(count)]  # A hash spreads them out.


def prime(engine: Engine, workload: Workload, vocabulary: int) -> None:
    engine.rewind(0)
    for sequence in range(workload.sequences if workload.depth else 0):
        engine.feed([(sequence, 0, some_tokens(workload.depth, vocabulary))])


def run(engine: Engine, workload: Workload, vocabulary: int) -> float:
    """The seconds for each token, on an engine that was primed."""
    engine.rewind(workload.depth)
    tokens = some_tokens(workload.sequences * workload.chunk, vocabulary)
    chunks = [tokens[sequence :: workload.sequences] for sequence in range(workload.sequences)]
    began = time.perf_counter()
    for start in range(workload.depth, workload.length, workload.chunk):
        chunks = [[token] for token in engine.feed([(at, start, new) for at, new in enumerate(chunks)])]
    return (time.perf_counter() - began) / (len(tokens) * workload.steps)
