"""`quiree bench`."""

import contextlib
import importlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from quiree.cli.options import Json, Targets, Tuning, assignments
from quiree.cli.output import complain, print_json, showing_progress
from quiree.runtime import outputs
from quiree.runtime.bundle import MANIFEST, Bundle
from quiree.runtime.errors import ArgumentError, Error, TargetError, needs_extra, unknown_name
from quiree.runtime.parity import Progress

if TYPE_CHECKING:
    from quiree.compiler.bench.suites import Extras
    from quiree.runtime.bench.suites import Suite
    from quiree.runtime.bench_results import Results

_WAYS = ("loaded", "jit", "kernel")
_MOST_SECONDS = 600


class _Asked(msgspec.Struct, kw_only=True):
    source: str | None
    parameters: dict[str, str]
    targets: Sequence[str]
    patterns: Sequence[str]
    peers: Sequence[str]
    ways: Sequence[str]
    by_op: bool
    tuning: Path | None


def bench(
    source: Annotated[
        str | None,
        typer.Argument(
            help="A bundle, anything that `quiree compile` takes, or a model's config.json for random "
            "weights. With none, the built-in ops."
        ),
    ] = None,
    parameters: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME=VALUE]...", help="As in `quiree compile`.")
    ] = None,
    targets: Targets = None,
    cases: Annotated[
        list[str] | None,
        typer.Option("--case", metavar="PATTERN", help="Only these entries, ops, ENTRY@TOKENS or workloads."),
    ] = None,
    all_peers: Annotated[bool, typer.Option("--peers", help="Time every installed peer too.")] = False,
    peers: Annotated[
        list[str] | None,
        typer.Option("--peer", metavar="NAME", help="Only these peers: torch, onnxruntime, xla or iree."),
    ] = None,
    ways: Annotated[
        list[str] | None,
        typer.Option("--way", metavar="WAY", help="Beside a prepared call: loaded, jit or kernel."),
    ] = None,
    seconds: Annotated[float, typer.Option(help="For each contestant of each case.")] = 0.25,
    no_ops: Annotated[bool, typer.Option("--no-by-op", help="Do not time a model's ops one by one.")] = False,
    gguf: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The model for llama.cpp, as a peer.")
    ] = None,
    llama_python: Annotated[
        Path | None, typer.Option(metavar="PYTHON", help="One that has llama-cpp-python, if this does not.")
    ] = None,
    tuning: Tuning = None,
    saved: Annotated[
        list[Path] | None,
        typer.Option("--from", metavar="FILE", help="Time nothing, and report what --json wrote."),
    ] = None,
    compare: Annotated[Path | None, typer.Option(metavar="FILE", help="What --json wrote earlier.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a self-contained page.")] = None,
    svg: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Write the page's plots there.")] = None,
    json: Json = False,
) -> None:
    """Check each case, then time it against this machine's limits and against peers."""
    from quiree.cli.bench_tables import print_results
    from quiree.runtime.bench import running
    from quiree.runtime.bench_results import read_results

    if not 0 < seconds <= _MOST_SECONDS:
        raise ArgumentError(f"--seconds is {seconds}; expected more than 0 and at most {_MOST_SECONDS}")
    if saved and (source or targets or cases or all_peers or peers or ways or gguf or tuning):
        raise ArgumentError("--from times nothing, so it goes only with --compare, --html, --svg and --json")
    if llama_python and not gguf:
        raise ArgumentError("--llama-python needs the model that it is to run, as --gguf FILE")
    for way in set(ways or ()).difference(_WAYS):
        raise unknown_name("way", way, _WAYS)
    earlier = read_results(compare) if compare else None
    if html or svg:  # Before the work, which a missing library or a wrong path would waste.
        with needs_extra("report", "a page or a plot"):
            from quiree.cli import bench_page
        bench_page.check_destinations(html, svg)
    if saved:
        results = running.joined(list(map(read_results, saved)))
    else:
        asked = _Asked(
            source=source,
            parameters=assignments(parameters or []),
            targets=targets or (),
            patterns=cases or (),
            peers=_chosen_peers(peers or (), all_peers),
            ways=ways or (),
            by_op=not no_ops,
            tuning=tuning,
        )
        results = _measure(asked, seconds, gguf, llama_python or Path(sys.executable))
        if (all_peers or peers) and not any(row.peers for row in results.rows):
            hint = "; a model's is llama.cpp, with --gguf" if results.rates else ""
            complain(f"No peer was timed, since none here does these cases{hint}.")
    if earlier:
        results = running.compared(results, earlier)
        if not any(row.earlier for row in results.rows):
            complain(f"Nothing was compared: {compare} has no time for the same case, work and target.")
    if json:
        print_json(results)
    else:
        print_results(results)
    if html or svg:
        written = ", ".join(map(str, bench_page.write(results, html, svg)))
        complain(f"Wrote {written}." if written else "No case multiplies or has a peer, so there is no plot.")
    raise typer.Exit(results.exit_status)


def _chosen_peers(named: Sequence[str], every: bool) -> list[str]:
    from quiree.runtime.bench.running import PEERS, is_installed

    for peer in named:
        if peer not in PEERS:
            raise unknown_name("peer", peer, PEERS)
        if not is_installed(*PEERS[peer]):
            raise ArgumentError(f"the peer {peer} needs {' and '.join(PEERS[peer])}; install what is missing")
    missing = [peer for peer in PEERS if every and not named and not is_installed(*PEERS[peer])]
    if missing:
        complain(f"Not installed, so not timed: {', '.join(missing)}.")
    return [peer for peer in PEERS if (peer in named if named else every) and peer not in missing]


def _measure(asked: _Asked, seconds: float, gguf: Path | None, python: Path) -> "Results":
    from quiree.runtime.bench import running, suites
    from quiree.runtime.bench.llama_cpp_peer import llama_cpp
    from quiree.runtime.bench.trials import Way

    with contextlib.ExitStack() as stack:
        progress = stack.enter_context(showing_progress())
        llama = stack.enter_context(llama_cpp(python, gguf)) if gguf else None
        suite, bundle, targets = _open(asked, stack.enter_context(outputs.scratch()), progress)
        if gguf and not (bundle.manifest.model if bundle else suite.index.model):
            raise ArgumentError("--gguf is for a whole model, and these cases are ops")
        rivals = running.runtime_rivals(asked.peers, suite)
        ways: dict[str, Way] = {"loaded": suites.loaded} if "loaded" in asked.ways else {}
        if "jit" in asked.ways or "xla" in asked.peers:
            from quiree.compiler.bench.with_jax import Xla, jitted

            ways |= {"jit": jitted} if "jit" in asked.ways else {}
            rivals += [Xla()] if "xla" in asked.peers else []
        results = running.run_suite(
            suite,
            bundle,
            targets,
            asked.patterns,
            progress,
            seconds=seconds,
            ways=ways,
            rivals=rivals,
            llama=llama,
        )
    results.versions.update(
        running.versions(asked.peers), **({"llama-cpp-python": llama.version} if llama else {})
    )
    return results


def _open(asked: _Asked, scratch: Path, progress: Progress) -> tuple["Suite", Bundle | None, Sequence[str]]:
    """The suite, the bundle to time if that is not in it, and the targets."""
    from quiree.runtime.bench.running import is_installed
    from quiree.runtime.bench.suites import INDEX, Index, Suite

    path = Path(asked.source or "")
    is_suite, is_bundle = (bool(asked.source) and (path / name).is_file() for name in (INDEX, MANIFEST))
    if not (is_suite or is_bundle):
        try:
            importlib.import_module("quiree.compiler")
        except Error as error:  # With the base install, the source is likelier a misspelt bundle.
            raise Error(f"{path} is not a bundle, and {error}" if asked.source else error) from None
        suite, targets = _compile(asked, scratch, progress)
        return suite, None, targets
    if asked.parameters or asked.tuning or "kernel" in asked.ways:
        raise ArgumentError(
            f"{path} is compiled already; parameters, --tuning and --way kernel need its source"
        )
    if is_suite:
        return Suite(path), None, asked.targets
    bundle = Bundle(path)
    if not is_installed("jax", "iree.compiler"):
        return Suite(scratch, Index()), bundle, asked.targets
    from quiree.compiler.bench.suites import write_aids

    suite = write_aids(scratch, bundle, asked.targets, asked.patterns, _extras(asked), progress)
    return suite, bundle, asked.targets


def _extras(asked: _Asked) -> "Extras":
    from quiree.compiler.bench.suites import Extras

    return Extras("kernel" in asked.ways, "iree" in asked.peers, asked.patterns if asked.by_op else None)


def _compile(asked: _Asked, scratch: Path, progress: Progress) -> tuple["Suite", Sequence[str]]:
    from quiree.compiler.bench.jobs import read_job
    from quiree.compiler.bench.suites import write_suite
    from quiree.compiler.tuning_files import read_table, with_table
    from quiree.runtime.bench.measuring import check_can_time
    from quiree.runtime.bench.models import chosen_workloads
    from quiree.targets.catalog import first_that_runs, resolve

    def runnable(targets: Sequence[str]) -> list[str]:
        for target in targets:
            check_can_time(target)
        return [first_that_runs(target)[0].name for target in targets]

    runnable(asked.targets)
    table = read_table(asked.tuning) if asked.tuning else None
    job = read_job(asked.source, asked.parameters, asked.patterns, progress)
    chosen_workloads(asked.patterns if job.model else ())  # A misspelt one is refused before compiling.
    variants = with_table(resolve(runnable(asked.targets or _targets_here())), table)
    return write_suite(scratch, job, variants, _extras(asked), progress), asked.targets


def _targets_here() -> list[str]:
    from quiree.runtime.devices import DRIVERS
    from quiree.targets.catalog import first_that_runs

    found = []
    for target in DRIVERS.keys() - {"tpu"}:
        with contextlib.suppress(TargetError):
            found += [] if first_that_runs(target)[1].is_software else [target]
    return found
