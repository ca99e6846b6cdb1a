"""Checks each case of a bundle, and times those that are right."""

import contextlib
import functools
import platform
import re
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quiree.runtime.bench.timing import SPIN_SECONDS, Call, cores, summary, take_turns
from quiree.runtime.bench.trials import Contestant, Rival, Trial, WrongAnswerError, unbound_module
from quiree.runtime.bench_results import KERNEL, Case, Limits, Peer, Results, Timing
from quiree.runtime.bundle import Bundle
from quiree.runtime.calls import EntryPoint
from quiree.runtime.cases import CheckCase
from quiree.runtime.devices import DRIVERS, Device, Host, Request
from quiree.runtime.errors import TargetError
from quiree.runtime.loading import builds_for, device_for
from quiree.runtime.manifest import Build
from quiree.runtime.module import Module
from quiree.runtime.parity import Progress, select


@dataclass(frozen=True)
class Probe:
    """A call that moves `amount` bytes, or does as many FLOPs, as fast as the device can."""

    call: Call
    amount: float
    method: str


# The probe of a variant's bandwidth, with None, or of its peak in an arithmetic.
Probes = Callable[[str, Device, str | None], Probe | None]
# One of our other ways to run a trial, given its entry and the sets of arguments on the device.
Way = Callable[[Trial, EntryPoint, list[list[Any]]], Contestant | None]


@dataclass(frozen=True)
class Settings:
    """By default, only prepared calls are timed."""

    # For each contestant of each case.
    seconds: float = 0.25
    probes: Probes | None = None
    ways: Mapping[str, Way] = field(default_factory=dict)
    rivals: Sequence[Rival] = ()


def bench_bundle(
    bundle: Bundle,
    targets: Sequence[str] = (),
    patterns: Sequence[str] = (),
    progress: Progress | None = None,
    settings: Settings | None = None,
) -> Results:
    """Each bucket of an entry is a case. With no `targets`, it runs on each that has real hardware here."""
    settings, results = settings or Settings(), Results(devices={}, cases=[])
    manifest = bundle.manifest
    every = {
        case_name(entry, tokens, len(buckets) > 1): (entry, tokens)
        for entry, described in manifest.entries.items()
        for buckets in [manifest.programs[described.program].buckets]
        for tokens in buckets or (None,)
    }
    ops = {entry: described.origin and described.origin.op for entry, described in manifest.entries.items()}
    names = select_cases({name: (entry, ops[entry]) for name, (entry, _) in every.items()}, patterns)
    case_of = functools.lru_cache(1)(functools.partial(CheckCase, bundle))
    for label, build, device in devices_for(bundle, targets, results):
        module = unbound_module(bundle, build, device)
        for done, name in enumerate(names):
            if progress:
                progress(f"{name} on {label}", done, len(names))
            entry, tokens = every[name]
            trial = Trial(case_of(entry), tokens, build.variant, device)
            results.cases.append(_measure(trial, module, name, label, settings))
        results.limits[label] = _median_limits([c.limits for c in results.cases if c.variant == label])
    return results


def case_name(entry: str, tokens: int | None, several: bool = True) -> str:
    return f"{entry}@{tokens}" if tokens and several else entry


def select_cases(aliases: Mapping[str, Sequence[str | None]], patterns: Sequence[str]) -> list[str]:
    """The names that a pattern matches, or matches an alias of."""
    known = dict.fromkeys(word for name, others in aliases.items() for word in (name, *others) if word)
    chosen = set(select(list(known), patterns))
    return [name for name, others in aliases.items() if chosen.intersection((name, *others))]


def devices_for(
    bundle: Bundle, targets: Sequence[str], results: Results
) -> Iterator[tuple[str, Build, Device]]:
    """The build that each target would load, with its label. `results` records each device, or why none."""
    built, reasons = {build.target for build in bundle.manifest.builds}, {}
    for target in targets or [target for target in DRIVERS if target in built]:
        request = Request.parse(target)
        try:
            build, device = _first_that_runs(bundle, request)
            if device.is_software and not targets:
                raise TargetError(f"{device.name} is software; name it with -t to time it all the same")
        except TargetError as error:
            reasons[target] = str(error)
            continue
        label = f"{build.variant}://{request.index}" if request.index else build.variant
        if label not in results.devices:
            results.devices[label] = _cpu_name() if isinstance(device, Host) else device.name
            yield label, build, device
    results.unavailable.update(reasons if targets or not results.devices else {})


def _first_that_runs(bundle: Bundle, request: Request) -> tuple[Build, Device]:
    if request.target == "tpu":
        raise TargetError("timing is not implemented on a TPU, and an emulation's would say nothing")
    *better, last = builds_for(bundle, request)
    for build in better:
        with contextlib.suppress(TargetError):
            return build, device_for(build.variant, build.requires, request.index)
    return last, device_for(last.variant, last.requires, request.index)


def _cpu_name() -> str:
    described = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    model = re.search(r"^model name\s*: (.+)", described, re.MULTILINE)
    return f"{model[1] if model else platform.machine()}, {cores()} cores"


def _measure(trial: Trial, module: Module, name: str, label: str, settings: Settings) -> Case:
    work, entry = trial.work, module[trial.case.name]
    case = functools.partial(
        Case,
        entry=trial.case.name,
        name=name,
        variant=label,
        op=trial.op,
        tokens=trial.tokens,
        bytes=work.bytes,
        flops=work.flops,
        arithmetic=work.arithmetic,
    )
    try:
        sets = trial.resident(module.put, trial.copies)
        prepared = trial.prepared(entry, sets)
        verdicts = trial.verdicts(prepared())
        if problem := next((verdict.problem for verdict in verdicts if verdict.problem), None):
            return case(status="fail", reason=problem)
        ways = {way: made for way, make in settings.ways.items() if (made := make(trial, entry, sets))}
        rivals, absent = _rivals(trial, settings.rivals)
        probes = {
            kind: probe
            for kind in dict.fromkeys((None, work.arithmetic))
            if settings.probes and (probe := settings.probes(trial.variant, trial.device, kind))
        }
        calls: dict[tuple[str, str | None], Call] = {("way", None): prepared}
        calls |= {("way", way): contestant.call for way, contestant in ways.items()}
        calls |= {("peer", peer): contestant.call for peer, contestant in rivals.items()}
        calls |= {("probe", kind): probe.call for kind, probe in probes.items()}
        times = take_turns(calls, settings.seconds, SPIN_SECONDS if rivals else 0)
    except (TargetError, WrongAnswerError) as error:
        return case(status="fail", reason=str(error))
    timing = summary(times["way", None])
    rates = {kind: probe.amount / summary(times["probe", kind]).median for kind, probe in probes.items()}
    timed = [Peer(peer, "pass", None, summary(times["peer", peer], c.runs)) for peer, c in rivals.items()]
    return case(
        status="pass",
        nmse=max(verdict.nmse or 0 for verdict in verdicts),
        timing=timing,
        ways=_way_timings(ways, {way: times["way", way] for way in ways}, timing),
        limits=Limits(
            rates.get(None),
            {kind: rate for kind, rate in rates.items() if kind},
            "; ".join(dict.fromkeys(probe.method for probe in probes.values())),
        ),
        peers=(*timed, *absent),
    )


def _way_timings(
    ways: Mapping[str, Contestant], times: Mapping[str, list[float]], call: Timing
) -> dict[str, Timing]:
    """A chain is one call and its further kernels. Where noise hides those, it gives no time."""
    timings = {
        way: summary(times[way], contestant.runs - 1, call.median) if way == KERNEL else summary(times[way])
        for way, contestant in ways.items()
    }
    return {way: timing for way, timing in timings.items() if timing.median > 0}


def _rivals(trial: Trial, rivals: Sequence[Rival]) -> tuple[dict[str, Contestant], list[Peer]]:
    """Those that gave a right answer, and what became of the others."""
    ready, absent = {}, []
    for name, make in (item for rival in rivals for item in rival(trial).items()):
        try:
            ready[name] = make()
        except WrongAnswerError as error:
            absent.append(Peer(name, "fail", str(error)))
        except Exception as error:  # Each library has its own, for a shape or a device that it lacks.
            cause = str(error).strip().partition("\n")[0]
            absent.append(Peer(name, "not run", f"{type(error).__name__}: {cause}"))
    return ready, absent


def _median_limits(measured: Sequence[Limits]) -> Limits:
    bandwidths = [limits.bandwidth for limits in measured if limits.bandwidth]
    peaks = {
        kind: statistics.median(limits.peaks[kind] for limits in measured if kind in limits.peaks)
        for kind in sorted({kind for limits in measured for kind in limits.peaks})
    }
    methods = dict.fromkeys(part for limits in measured for part in limits.method.split("; ") if part)
    return Limits(statistics.median(bandwidths) if bandwidths else None, peaks, "; ".join(methods))
