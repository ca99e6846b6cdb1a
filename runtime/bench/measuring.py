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

from quiree.runtime.bench.timing import SPIN_SECONDS, Contestant, cores, keeping_freed_memory, race
from quiree.runtime.bench.trials import Rival, Trial, Way, unbound_module
from quiree.runtime.bench_results import Case, Limits, Peer, Results
from quiree.runtime.bundle import Bundle
from quiree.runtime.cases import CheckCase
from quiree.runtime.devices import DRIVERS, Device, Host, Request
from quiree.runtime.errors import CheckError, TargetError
from quiree.runtime.loading import builds_for, device_for
from quiree.runtime.manifest import Build, Manifest
from quiree.runtime.module import Module
from quiree.runtime.parity import Progress, select

# The probe of a device's bandwidth, or with an arithmetic, of its peak. Its units are bytes or FLOPs.
Probes = Callable[[Trial, str | None], tuple[str, Contestant] | None]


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
    chosen = chosen_cases(bundle.manifest, patterns)
    case_of = functools.lru_cache(1)(functools.partial(CheckCase, bundle))
    for label, build, device in devices_for(bundle, targets, results):
        # It loads within a case, so that a driver that refuses it loses no other device's results.
        load = functools.cache(functools.partial(unbound_module, bundle, build, device))
        for done, (name, (entry, tokens)) in enumerate(chosen.items()):
            if progress:
                progress(f"{name} on {label}", done, len(chosen))
            trial = Trial(case_of(entry), tokens, build.variant, device)
            results.cases.append(_measure(trial, load, name, label, settings))
        results.limits[label] = median_limits([c.limits for c in results.cases if c.variant == label])
    return results


def chosen_cases(manifest: Manifest, patterns: Sequence[str]) -> dict[str, tuple[str, int | None]]:
    """The entry and the token count of each, by its name."""
    every = {
        case_name(entry, tokens, len(buckets) > 1): (entry, tokens)
        for entry, described in manifest.entries.items()
        for buckets in [manifest.programs[described.program].buckets]
        for tokens in buckets or (None,)
    }
    ops = {name: entry.origin.op for name, entry in manifest.entries.items() if entry.origin}
    names = select_cases(
        {name: (entry, case_name(entry, tokens), ops.get(entry)) for name, (entry, tokens) in every.items()},
        patterns,
    )
    return {name: every[name] for name in names}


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


def check_can_time(target: str) -> None:
    if Request.parse(target).target == "tpu":
        raise TargetError("timing is not implemented on a TPU, and an emulation's would say nothing")


def _first_that_runs(bundle: Bundle, request: Request) -> tuple[Build, Device]:
    check_can_time(request.target)
    *better, last = builds_for(bundle, request)
    for build in better:
        with contextlib.suppress(TargetError):
            return build, device_for(build.variant, build.requires, request.index)
    return last, device_for(last.variant, last.requires, request.index)


def _cpu_name() -> str:
    described = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    model = re.search(r"^model name\s*: (.+)", described, re.MULTILINE)
    return f"{model[1] if model else platform.machine()}, {cores()} cores"


def _measure(trial: Trial, load: Callable[[], Module], name: str, label: str, settings: Settings) -> Case:
    work = trial.work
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
        entry, sets = load()[trial.case.name], trial.resident(load())
        prepared = trial.prepared(entry, sets)
        error = trial.check(prepared())
        ways = {way: made for way, make in settings.ways.items() if (made := make(trial, entry, sets))}
        rivals, absent = _rivals(trial, settings.rivals)
        probes = {
            kind: probe
            for kind in dict.fromkeys((None, work.arithmetic))
            if settings.probes and (probe := settings.probes(trial, kind))
        }
        contestants: dict[tuple[str, str | None], Contestant] = {("way", None): Contestant(prepared)}
        contestants |= {("way", way): contestant for way, contestant in ways.items()}
        contestants |= {("peer", peer): contestant for peer, contestant in rivals.items()}
        contestants |= {("probe", kind): contestant for kind, (_, contestant) in probes.items()}
        allocating = [rival.call for rival in rivals.values()]
        with keeping_freed_memory(allocating) if rivals else contextlib.nullcontext():
            timings = race(contestants, settings.seconds, SPIN_SECONDS if rivals else 0)
    except (CheckError, TargetError) as problem:
        return case(status="fail", reason=str(problem))
    rates = {kind: 1 / timing.median for (role, kind), timing in timings.items() if role == "probe"}
    methods = "; ".join(dict.fromkeys(method for method, _ in probes.values()))
    return case(
        status="pass",
        nmse=error,
        timing=timings["way", None],
        ways={way: timing for (role, way), timing in timings.items() if role == "way" and way},
        limits=Limits(rates.get(None), {kind: rate for kind, rate in rates.items() if kind}, methods),
        peers=(*(Peer(peer, "pass", None, timings.get(("peer", peer))) for peer in rivals), *absent),
    )


def _rivals(trial: Trial, rivals: Sequence[Rival]) -> tuple[dict[str, Contestant], list[Peer]]:
    """Those that gave a right answer, and what became of the others."""
    ready, absent = {}, []
    for name, make in (item for rival in rivals for item in rival(trial).items()):
        try:
            ready[name] = make()
        except CheckError as error:
            absent.append(Peer(name, "fail", str(error)))
        except Exception as error:  # Each library has its own, for a shape or a device that it lacks.
            cause = str(error).strip().partition("\n")[0]
            absent.append(Peer(name, "not run", f"{type(error).__name__}: {cause}"))
    return ready, absent


def median_limits(measured: Sequence[Limits]) -> Limits:
    bandwidths = [limits.bandwidth for limits in measured if limits.bandwidth]
    peaks = {
        kind: statistics.median(limits.peaks[kind] for limits in measured if kind in limits.peaks)
        for kind in sorted({kind for limits in measured for kind in limits.peaks})
    }
    methods = dict.fromkeys(part for limits in measured for part in limits.method.split("; ") if part)
    return Limits(statistics.median(bandwidths) if bandwidths else None, peaks, "; ".join(methods))
