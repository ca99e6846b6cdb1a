"""One case, ready to time, and what other contestants offer for it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from quiree.runtime import trees
from quiree.runtime.bench.timing import COLD_BYTES, Call, rotating
from quiree.runtime.bundle import Bundle
from quiree.runtime.cases import CheckCase
from quiree.runtime.compare import Verdict, nmse
from quiree.runtime.devices import Device
from quiree.runtime.dtypes import HostArray
from quiree.runtime.manifest import Build, Work
from quiree.runtime.module import Module
from quiree.runtime.tpu import module_on

# Smaller arguments would be in a cache in a real program too, and are not rotated.
_WARM_BYTES = 128 << 10
_MOST_COPIES = 256
# A peer rounds in its own way. Past this NMSE, it did another job.
PEER_TIER = 1e-2


@dataclass(frozen=True)
class Contestant:
    """A call that has given a right answer. It does the case's work `runs` times."""

    call: Call
    runs: int = 1


# Raises a `WrongAnswerError`, or whatever kept it from running.
Maker = Callable[[], Contestant]
# A library's ways to do a trial's work, by name.
Rival = Callable[["Trial"], Mapping[str, Maker]]


class WrongAnswerError(Exception):
    pass


def copies_for(touched: int, size: int) -> int:
    """How many copies of `size` bytes to rotate through, so that the `touched` ones come from memory."""
    if min(touched, size) < _WARM_BYTES:
        return 1
    return max(1, min(-(-COLD_BYTES // min(touched, size)), 2 * COLD_BYTES // size, _MOST_COPIES))


def size_of(value: Any) -> int:
    return sum(leaf.nbytes for leaf in trees.leaves(value))


def unbound_module(bundle: Bundle, build: Build, device: Device) -> Module:
    """Its entries take their weights as arguments, so that copies of those can rotate."""
    entries = {name: msgspec.structs.replace(e, bound=()) for name, e in bundle.manifest.entries.items()}
    return module_on(device, msgspec.structs.replace(bundle.manifest, entries=entries), build, bundle.read)


class Trial:
    """An entry at one token count, on one variant."""

    def __init__(self, case: CheckCase, tokens: int | None, variant: str, device: Device) -> None:
        self.case, self.tokens, self.variant, self.device = case, tokens, variant, device
        origin, buckets = case.entry.origin, case.signature.buckets
        self.op, self.options = (origin.op, origin.options) if origin else (None, {})
        self.arguments = [*case.arguments(tokens), *case.weights]
        parameters = zip(case.signature.parameters, self.arguments, strict=True)
        # The arguments that each call has its own copy of.
        self.rotated = [parameter.donated or size_of(value) >= _WARM_BYTES for parameter, value in parameters]
        results = [t.with_rows(tokens) if tokens else t for t in trees.tensors(case.signature.result)]
        self.work = (
            origin.work[buckets.index(tokens) if tokens else 0]
            if origin
            else Work(size_of(self.arguments) + sum(tensor.nbytes for tensor in results))
        )
        size = sum(size_of(value) for value, own in zip(self.arguments, self.rotated, strict=True) if own)
        self.copies = copies_for(self.work.bytes, size)

    def resident(self, put: Callable[[Any], Any], count: int) -> list[list[Any]]:
        """`count` sets of arguments on the device. They share those that do not rotate."""
        first = [None if own else put(v) for v, own in zip(self.arguments, self.rotated, strict=True)]
        given = list(zip(self.arguments, self.rotated, first, strict=True))
        return [[put(value) if own else held for value, own, held in given] for _ in range(count)]

    def prepared(self, entry: Any, sets: Sequence[Sequence[Any]]) -> Call:
        """Rotates through prepared calls, which all write one result."""
        first = entry.prepare(*sets[0])
        out = None if self.case.signature.aliases else first.result
        return rotating([first, *(entry.prepare(*values, out=out) for values in sets[1:])])

    def verdicts(self, results: Any) -> list[Verdict]:
        return [outcome.verdict for outcome in self.case.judge(self.tokens, results, skip_repeats=True)]

    def checked(self, call: Call, runs: int = 1) -> Contestant:
        """For our own calls, which are held to the case's own tier."""
        for verdict in self.verdicts(call()):
            if verdict.problem:
                raise WrongAnswerError(verdict.problem)
        return Contestant(call, runs)

    def check_peer(self, results: Sequence[HostArray], right: Sequence[HostArray] | None = None) -> None:
        """`right` is for a peer that was given other values. It may hold only the first rows."""
        if right is None:
            pairs = list(self.case.pairs(self.tokens, results))
        else:
            pairs = [(wanted, actual[: len(wanted)]) for wanted, actual in zip(right, results, strict=True)]
        for wanted, actual in pairs:
            if not (error := nmse(wanted, actual)) < PEER_TIER:
                raise WrongAnswerError(f"NMSE {error:.2g} is not below {PEER_TIER:.2g}")

    @functools.cached_property
    def first_rows(self) -> HostArray:
        """Of the first argument, in f32: enough to check a product."""
        return np.asarray(self.arguments[0][:16], np.float32)
