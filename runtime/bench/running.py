"""Runs a bundle or a suite with the peers and ways that were asked for, and joins and compares results."""

import importlib.util
from collections.abc import Mapping, Sequence
from importlib import metadata
from typing import TypeVar

import msgspec

from quiree.runtime.bench.limits import Prober
from quiree.runtime.bench.llama_cpp_peer import LlamaCpp
from quiree.runtime.bench.measuring import Settings, bench_bundle, median_limits
from quiree.runtime.bench.models import bench_model, parts_of
from quiree.runtime.bench.suites import Suite
from quiree.runtime.bench.timing import share_one_heap
from quiree.runtime.bench.trials import Rival, Way
from quiree.runtime.bench_results import KERNEL, Case, Rate, Results, Timing
from quiree.runtime.bundle import Bundle
from quiree.runtime.errors import ArgumentError
from quiree.runtime.parity import Progress

_Row = TypeVar("_Row", Case, Rate)

# The modules that each peer needs.
PEERS = {
    "torch": ("torch",),
    "onnxruntime": ("onnxruntime", "onnx"),
    "xla": ("jax", "iree.compiler"),
    "iree": (),
}


def is_installed(*modules: str) -> bool:
    return all(map(importlib.util.find_spec, modules))


def runtime_rivals(peers: Sequence[str], suite: Suite) -> list[Rival]:
    """Those that need no JAX."""
    rivals: list[Rival] = []
    if peers:
        share_one_heap()
    if "torch" in peers:
        from quiree.runtime.bench.torch_peer import Torch

        rivals.append(Torch())
    if "onnxruntime" in peers:
        from quiree.runtime.bench.onnx_peer import onnxruntime_peers

        rivals.append(onnxruntime_peers)
    return [*rivals, suite.portable] if "iree" in peers else rivals


def run_suite(
    suite: Suite,
    bundle: Bundle | None,
    targets: Sequence[str],
    patterns: Sequence[str],
    progress: Progress,
    *,
    seconds: float,
    ways: Mapping[str, Way],
    rivals: Sequence[Rival],
    llama: LlamaCpp | None,
) -> Results:
    """`bundle` is the one to time, where the suite holds only what helps."""
    index = suite.index
    subject = bundle or suite.bundle(index.model or index.cases or "")
    probes, ways = Prober(list(map(suite.bundle, index.probes))), {**ways, KERNEL: suite.chained}
    if subject.manifest.model is None:
        return bench_bundle(subject, targets, patterns, progress, Settings(seconds, probes, ways, rivals))
    results = bench_model(subject, targets, patterns, progress, seconds, llama)
    timed = [rate for rate in results.rates if rate.timing and rate.name in index.steps]
    if not (timed and index.cases):
        return results
    entries = [entry for rate in timed for entry in index.steps[rate.name]]
    variants = targets or list(dict.fromkeys(rate.variant for rate in timed))
    ops = bench_bundle(
        suite.bundle(index.cases), variants, entries, progress, Settings(seconds, probes, ways)
    )
    return msgspec.structs.replace(joined([results, ops]), parts=parts_of(index.steps, ops.cases, timed))


def versions(peers: Sequence[str]) -> dict[str, str]:
    modules = ["quiree", "iree-base-runtime", *(PEERS[peer][0] for peer in peers if PEERS[peer])]
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in modules}
    return {name: distribution.version for name, distribution in found.items() if distribution}


def joined(runs: Sequence[Results]) -> Results:
    cases, devices = [case for run in runs for case in run.cases], dict[str, str]()
    for label, device in (pair for run in runs for pair in run.devices.items()):
        if devices.setdefault(label, device) != device:
            raise ArgumentError(
                f"results for {label} on {devices[label]} can't be joined with those on {device}; "
                "give one of them as --compare"
            )
    return Results(
        devices=devices,
        limits={label: median_limits([c.limits for c in cases if c.variant == label]) for label in devices},
        cases=cases,
        rates=[rate for run in runs for rate in run.rates],
        parts=[part for run in runs for part in run.parts],
        unavailable={target: why for run in runs for target, why in run.unavailable.items()},
        versions={name: version for run in runs for name, version in run.versions.items()},
    )


def compared(results: Results, earlier: Results) -> Results:
    """Pairs cases of one name and one amount of work, on the same variant or else on the same target."""

    def key(row: Case | Rate) -> tuple[object, ...]:
        work = (row.bytes, row.flops) if isinstance(row, Case) else ()
        return row.name, row.variant.partition(":")[0], *work

    before: dict[tuple[object, ...], dict[str, Case | Rate]] = {}
    for row in earlier.rows:
        if row.timing:
            before.setdefault(key(row), {})[row.variant] = row

    def paired(row: _Row) -> _Row:
        variants = before.get(key(row), {})
        old = variants.get(row.variant) or next(iter(variants.values()), None)
        return msgspec.structs.replace(row, earlier=old and _like_best(row, old))

    return msgspec.structs.replace(
        results, cases=list(map(paired, results.cases)), rates=list(map(paired, results.rates))
    )


def _like_best(now: Case | Rate, old: Case | Rate) -> Timing | None:
    """A kernel's time is never set against a whole call's."""
    if isinstance(now, Case) and isinstance(old, Case) and KERNEL in now.ways:
        return old.ways.get(KERNEL)
    return old.timing
