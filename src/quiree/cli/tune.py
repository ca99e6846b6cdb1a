"""`quiree tune`."""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from quiree.cli.options import Json, Layers, Parameters, SourceName, assignments
from quiree.cli.output import print_json, print_table, say, showing_progress
from quiree.runtime import bundle
from quiree.runtime.errors import ArgumentError

if TYPE_CHECKING:
    from quiree.compiler.tuner.outcomes import Outcome


def tune(
    source: SourceName,
    parameters: Parameters = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The tuning file to start from and add to.")
    ] = Path("tuning.json"),
    target: Annotated[
        str | None, typer.Option("--target", "-t", metavar="TARGET", help="One, such as cpu or cuda:sm_90.")
    ] = None,
    layers: Layers = None,
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="How long to search.")] = 60,
    any_facts: Annotated[
        list[str] | None,
        typer.Option("--any", metavar="FACT", help="Find rows for any value of it, such as k."),
    ] = None,
    up_to: Annotated[
        str | None, typer.Option(metavar="FACT", help="Let rows serve the values of it between those timed.")
    ] = None,
    candidates: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write a bundle to time on another machine.")
    ] = None,
    results: Annotated[
        Path | None, typer.Option(metavar="FILE", help="What `quiree bench --json` wrote there for SOURCE.")
    ] = None,
    json: Json = False,
) -> None:
    """Search the kernels' settings for a source's shapes, and keep the fastest for `compile --tuning`."""
    if not 0 < budget < math.inf:
        raise ArgumentError(f"--budget is {budget:g}; expected a positive number of seconds")
    if results and (parameters or target or layers or any_facts or up_to or candidates):
        raise ArgumentError("with --results, the bundle says what was tried, so give only it and -o")
    if candidates:
        bundle.check_destination(candidates)
    notes: list[str] = []
    with showing_progress() as progress:
        from quiree.compiler.sources import read_source
        from quiree.compiler.tuner import elsewhere
        from quiree.compiler.tuner.devices import variant_elsewhere, variant_here
        from quiree.compiler.tuner.search import Reach, Search
        from quiree.compiler.tuning_files import rows_in

        rows_in(output)  # A bad file is refused before the work.
        if results:
            outcomes = elsewhere.take_results(Path(source), results, output)
        else:
            job = read_source(source, assignments(parameters or []), layers or [], progress)
            variant, device = variant_elsewhere(target, job) if candidates else variant_here(target, job)
            search = Search(job.sources, variant, output, Reach(any_facts or (), up_to), budget, progress)
            if candidates:
                count = elsewhere.write_candidates(search, candidates)
            else:
                search.run_here(device)
            outcomes, notes = search.outcomes, list(dict.fromkeys(search.notes))
    if json:
        written = {"bundle": str(candidates), "candidates": count} if candidates else {"file": str(output)}
        print_json(written | {"outcomes": outcomes, "notes": notes})
        return
    _print_outcomes(outcomes, timed=not candidates)
    for note in notes:
        say(f"Note: {note}.")
    file = shlex.quote(str(output))
    if candidates:
        folder = shlex.quote(str(candidates))
        say(f"Wrote {candidates}: {count} candidate{'s' * (count != 1)} for {variant.name}.")
        say(f"On the device: quiree bench {folder} --json > timings.json")
        say(f"Then here: quiree tune {folder} --results timings.json -o {file}")
    else:
        say(f"Wrote {output}. Use it: quiree compile SOURCE --tuning {file} -o FOLDER")


def _print_outcomes(outcomes: Sequence["Outcome"], timed: bool) -> None:
    from quiree.compiler.tuner.outcomes import in_words

    if timed:
        lines = [
            [
                outcome.row.kernel,
                outcome.calls,
                str(outcome.timed),
                in_words(outcome.row.settings) if outcome.changed else "as they were",
                f"{outcome.speedup:.2f}x" if outcome.changed else "",
            ]
            for outcome in outcomes
        ]
        print_table(["kernel", "calls", "candidates timed", "settings", "speedup"], lines)
        say()
    for outcome in outcomes:
        for rejection in outcome.rejected:
            subject = f"{outcome.row.kernel} at {outcome.calls}"
            say(f"Rejected {in_words(rejection.settings)} for {subject}: {rejection.reason}")
