"""One case, ready to time, and the forms in which other contestants enter."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec

from quiree.runtime import trees
from quiree.runtime.arrays import PackedWeight
from quiree.runtime.bench.timing import COLD_BYTES, Call, Contestant, rotating
from quiree.runtime.bundle import Bundle
from quiree.runtime.calls import EntryPoint
from quiree.runtime.cases import CheckCase
from quiree.runtime.compare import nmse
from quiree.runtime.devices import Device
from quiree.runtime.dtypes import HostArray
from quiree.runtime.errors import CheckError
from quiree.runtime.integers import ceil_div
from quiree.runtime.manifest import Build, Work
from quiree.runtime.module import Module

# A smaller argument would be in a cache in a real program too, and does not rotate.
WARM_BYTES = 128 << 10
_MOST_COPIES = 256
# With more FLOPs a byte, a CPU hardly waits for memory, and fewer copies save the time of making them.
_CPU_BOUND_FLOPS = 200
# A peer rounds in its own way. Past this NMSE, it did another job.
_PEER_TIER = 1e-2

# Sets of arguments on the device.
Sets = list[list[Any]]
# Another of our ways to run a trial, given its entry. None where it does not apply.
Way = Callable[["Trial", EntryPoint, Sets], Contestant | None]
# What a library offers for a trial, by name. Making one raises a `CheckError` if its answer is wrong.
Rival = Callable[["Trial"], Mapping[str, Callable[[], Contestant]]]


def size_of(value: Any) -> int:
    return sum(leaf.nbytes for leaf in trees.leaves(value))


def _copy_of(value: Any) -> Any:
    if isinstance(value, PackedWeight):
        return PackedWeight.of(value.record, value.layout, _copy_of(value.data))
    if (parts := trees.children(value, "")) is not None:
        return trees.with_parts(value, [_copy_of(part) for _, part in parts])
    copy = value.copy()
    copy.known = value.known
    return copy


def unbound_module(bundle: Bundle, build: Build, device: Device) -> Module:
    """Its entries take their weights as arguments, so that copies of those can rotate."""
    entries = {name: msgspec.structs.replace(e, bound=()) for name, e in bundle.manifest.entries.items()}
    return Module(
        msgspec.structs.replace(bundle.manifest, entries=entries), build, bundle.read(build.file), device
    )


class Trial:
    """An entry at one token count, on one variant."""

    def __init__(self, case: CheckCase, tokens: int | None, variant: str, device: Device) -> None:
        self.case, self.tokens, self.variant, self.device = case, tokens, variant, device
        origin, signature = case.entry.origin, case.signature
        self.op = origin.op if origin else None
        self.options = origin.options if origin else {}
        self.arguments = [*case.arguments(tokens), *case.weights]
        self.donated = [at for at, parameter in enumerate(signature.parameters) if parameter.donated]
        results = [t.with_rows(tokens) if tokens else t for t in trees.tensors(signature.result)]
        self.work = (
            origin.work[signature.buckets.index(tokens) if tokens else 0]
            if origin
            else Work(size_of([self.arguments, results]))
        )

    def copies(self, size: int) -> int:
        """How many arguments of `size` bytes to rotate through, so that what is read comes from memory."""
        touched = min(size, size * self.work.bytes // max(size_of(self.arguments), 1))
        if touched < WARM_BYTES:
            return 1
        computes = self.device.shares_host_memory and self.work.flops > _CPU_BOUND_FLOPS * self.work.bytes
        cold = COLD_BYTES // 4 if computes else COLD_BYTES
        return max(1, min(ceil_div(cold, touched), 2 * cold // size, _MOST_COPIES))

    def sets(self, put: Callable[[Any], Any], arguments: Sequence[Any], fewest: int = 1) -> Sets:
        """Copies of the large arguments and of those that are written, around one of each of the others."""
        large = {at: size for at, value in enumerate(arguments) if (size := size_of(value)) >= WARM_BYTES}
        shared = {at: put(v) for at, v in enumerate(arguments) if at not in large and at not in self.donated}
        return [
            [shared[at] if at in shared else put(value) for at, value in enumerate(arguments)]
            for _ in range(max(self.copies(sum(large.values())), fewest))
        ]

    def resident(self, module: Module, fewest: int = 1) -> Sets:
        """Our own `sets`. An argument is uploaded and packed once, and copied on the device."""
        firsts: dict[int, Any] = {}

        def put(value: Any) -> Any:
            if id(value) in firsts:
                return _copy_of(firsts[id(value)])
            return firsts.setdefault(id(value), module.put(value))

        return self.sets(put, self.arguments, fewest)

    @staticmethod
    def prepared(entry: EntryPoint, sets: Sets) -> Call:
        """Rotates through prepared calls, which all write one result."""
        first = entry.prepare(*sets[0])
        out = None if entry.signature.aliases else first.result
        return rotating([first, *(entry.prepare(*values, out=out) for values in sets[1:])])

    def check(self, result: Any) -> float:
        """Holds one of our own results to the case's tier, and returns its NMSE."""
        verdicts = [outcome.verdict for outcome in self.case.judge(self.tokens, result, skip_repeats=True)]
        for verdict in verdicts:
            if verdict.problem:
                raise CheckError(verdict.problem)
        return max(verdict.nmse or 0.0 for verdict in verdicts)

    def check_peer(self, results: Sequence[HostArray], right: HostArray | None = None) -> None:
        """`right` is for a peer that was given other values. It may hold only the first rows."""
        pairs: Iterable[tuple[HostArray, HostArray]] = (
            self.case.pairs(self.tokens, results) if right is None else [(right, results[0][: len(right)])]
        )
        for wanted, actual in pairs:
            if wanted.size and not (error := nmse(wanted, actual)) < _PEER_TIER:
                raise CheckError(f"NMSE {error:.2g} is not below {_PEER_TIER:.2g}")
