"""Compiles a suite: cases, and what `quiree bench` needs to time them with the runtime alone."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from quiree.compiler.bench.chains import chain_sources, one_at_a_time
from quiree.compiler.bench.probes import probe_sources
from quiree.compiler.bench.steps import step_sources
from quiree.compiler.bundling import Compiled, sources_in
from quiree.compiler.entries import Case, Source
from quiree.compiler.sources import Job
from quiree.runtime.bench.measuring import chosen_cases, devices_for
from quiree.runtime.bench.models import chosen_workloads
from quiree.runtime.bench.suites import INDEX, Index, Suite
from quiree.runtime.bench_results import Results
from quiree.runtime.bundle import Bundle
from quiree.runtime.cases import thinned
from quiree.runtime.compare import Answer
from quiree.runtime.errors import CompileError
from quiree.runtime.manifest import ModelInfo, Origin, symbol_from
from quiree.runtime.parity import Progress
from quiree.targets.catalog import VARIANTS
from quiree.targets.cpu import CpuVariant
from quiree.targets.variant import Variant


@dataclass(frozen=True)
class Extras:
    """What a suite holds beside its cases and probes."""

    # Chains are always made for a GPU, and for a model's ops.
    cpu_chains: bool = False
    portable: bool = False
    # Patterns of a model's workloads whose ops get cases. With None, no ops do.
    steps: Sequence[str] | None = ()
    # A larger answer keeps about this many of its values.
    answer_values: int | None = None


def write_suite(
    folder: Path, job: Job, variants: Sequence[Variant], extras: Extras, progress: Progress
) -> Suite:
    """`folder` is a new or an empty one."""
    if job.model is None:
        index = _write_cases(folder, job.sources, variants, extras, progress)
    else:
        Compiled(job.sources, variants, model=job.model, progress=progress).save(folder / "model")
        index = _write_steps(folder, job.sources, job.model.info, variants, extras, progress)
        index = msgspec.structs.replace(index, model="model")
    (folder / INDEX).write_bytes(msgspec.json.format(msgspec.json.encode(index)))
    return Suite(folder)


def write_aids(
    folder: Path,
    bundle: Bundle,
    targets: Sequence[str],
    patterns: Sequence[str],
    extras: Extras,
    progress: Progress,
) -> Suite:
    """For a bundle that exists. Its own cases get no chains, as their kernels might not be the bundle's."""
    builds = devices_for(bundle, targets, Results(devices={}, cases=[]))
    variants = [VARIANTS[build.variant] for _, build, _ in builds if build.variant in VARIANTS]
    if not variants:
        return Suite(folder, Index())
    if bundle.manifest.model is not None:
        sources = [] if extras.steps is None else sources_in(bundle)
        return Suite(folder, _write_steps(folder, sources, bundle.manifest.model, variants, extras, progress))
    chosen = {entry for entry, _ in chosen_cases(bundle.manifest, patterns).values()}
    origins = [origin for name in chosen if (origin := bundle.manifest.entries[name].origin)]
    index = Index(probes=_write_probes(folder, variants, origins))
    if extras.portable:
        sources = [source for source in sources_in(bundle) if source.name in chosen]
        _write_portable(folder, sources, variants, index, progress)
    return Suite(folder, index)


def _write_steps(
    folder: Path,
    sources: Sequence[Source],
    info: ModelInfo,
    variants: Sequence[Variant],
    extras: Extras,
    progress: Progress,
) -> Index:
    workloads = [] if extras.steps is None else chosen_workloads(extras.steps)
    cases, steps = step_sources(sources, info, workloads, progress)
    if not cases:
        return Index()
    index = _write_cases(
        folder, cases, variants, dataclasses.replace(extras, cpu_chains=True, portable=False), progress
    )
    return msgspec.structs.replace(index, steps=steps)


def _write_cases(
    folder: Path, sources: Sequence[Source], variants: Sequence[Variant], extras: Extras, progress: Progress
) -> Index:
    if extras.answer_values:
        sources = [_with_smaller_answers(source, extras.answer_values) for source in sources]
    Compiled(sources, variants, progress=progress).save(folder / "cases")
    chained = [one_at_a_time(v) for v in variants if extras.cpu_chains or not isinstance(v, CpuVariant)]
    chains = []
    for done, source in enumerate(sources if chained else ()):
        progress(f"chains of {source.name}", done, len(sources))
        chains += chain_sources(source)
    if chains:
        Compiled(chains, chained, progress=progress).save(folder / "chains")
    probes = _write_probes(folder, variants, [source.origin for source in sources if source.origin])
    index = Index(cases="cases", probes=probes, chains="chains" if chains else None)
    if extras.portable:
        _write_portable(folder, sources, variants, index, progress)
    return index


def _write_probes(folder: Path, variants: Sequence[Variant], origins: Sequence[Origin]) -> tuple[str, ...]:
    arithmetics = sorted({work.arithmetic for origin in origins for work in origin.work if work.arithmetic})
    return tuple(
        Compiled(probe_sources(variant, arithmetics), [variant])
        .save(folder / f"probes-{symbol_from(variant.name)}")
        .name
        for variant in variants
        if isinstance(variant, CpuVariant)
    )


def _write_portable(
    folder: Path, sources: Sequence[Source], variants: Sequence[Variant], index: Index, progress: Progress
) -> None:
    """A bundle for each, since IREE alone can't compile some."""
    pairs = list(itertools.product(variants, sources))
    for done, (variant, source) in enumerate(pairs):
        progress(f"{source.name} without our kernels", done, len(pairs))
        # The cache of compiled code tells variants apart by their names.
        plain = dataclasses.replace(variant, name=f"{variant.name}:portable", kernel_packages=(), layout=None)
        try:
            saved = Compiled([Source(source.name, source.program, None)], [plain]).save(
                folder / f"portable-{done}"
            )
        except CompileError as error:
            index.not_portable.setdefault(variant.name, {})[source.name] = str(error).partition("\n")[0]
        else:
            index.portable.setdefault(variant.name, {})[source.name] = saved.name


def _with_smaller_answers(source: Source, most: int) -> Source:
    """The stride is a prime that does not divide the size, so it meets every place in a tile."""

    def smaller(answer: Answer) -> Answer:
        kept = (answer.tier is None) + bool(source.program.signature.buckets)
        size = math.prod(answer.values.shape[kept:])
        if answer.values.size <= most or answer.every > 1:
            return answer
        every = next(
            stride
            for stride in itertools.count(max(answer.values.size // most, 3))
            if size % stride and all(stride % factor for factor in range(2, math.isqrt(stride) + 1))
        )
        return dataclasses.replace(answer, values=thinned(answer.values, every, kept).copy(), every=every)

    if source.case is None:
        return source
    return dataclasses.replace(source, case=Case(source.case.inputs, list(map(smaller, source.case.answers))))
