"""`quiree parity`."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import msgspec
import typer
from rich.text import Text

from quiree.cli.options import Json, Targets
from quiree.cli.output import print_json, print_table, say, showing_progress
from quiree.runtime.bundle import Bundle
from quiree.runtime.errors import ArgumentError
from quiree.runtime.parity import Report, Row, check_bundle


def parity(
    bundle: Annotated[
        Path | None, typer.Argument(help="A bundle's folder. With none, the built-in ops.")
    ] = None,
    targets: Targets = None,
    cases: Annotated[
        list[str] | None, typer.Option("--case", metavar="PATTERN", help="Only these entries, ops or cases.")
    ] = None,
    full: Annotated[
        bool, typer.Option("--full", help="All the built-in cases, and build the targets that can't run.")
    ] = False,
    json: Json = False,
) -> None:
    """Compare every target here with the right answers, and with each other."""
    if bundle and full:
        raise ArgumentError("--full is for the built-in ops; a bundle's cases always all run")
    with showing_progress() as progress:
        if bundle:
            report = check_bundle(Bundle(bundle), targets or (), cases or (), progress)
        else:
            from quiree.compiler.builtin import check_builtin

            report = check_builtin(targets or (), cases or (), full, progress)
    if json:
        rows = [
            msgspec.to_builtins(row) | ({"rerun": _rerun(bundle, row)} if row.status == "fail" else {})
            for row in report.rows
        ]
        print_json(
            {
                "exit_status": report.exit_status,
                "devices": report.devices,
                "unavailable": report.unavailable,
                "rows": rows,
            }
        )
    else:
        _print_matrix(report, by_op=not bundle and not cases)
        _print_logits(report)
        _print_failures(report, bundle)
        _print_summary(report)
    raise typer.Exit(report.exit_status)


def _rerun(bundle: Path | None, row: Row) -> str:
    return shlex.join(
        ["quiree", "parity", *([str(bundle)] if bundle else []), "-t", row.target, "--case", row.entry]
    )


def _print_matrix(report: Report, by_op: bool) -> None:
    cells: dict[str, dict[str, list[Row]]] = {}
    for row in report.rows:
        cells.setdefault(row.entry.partition("[")[0] if by_op else row.entry, {}).setdefault(
            row.target, []
        ).append(row)
    targets = list(dict.fromkeys(row.target for row in report.rows))
    lines: list[list[str | Text]] = [
        [name, *(_cell(line[target]) for target in targets)] for name, line in cells.items()
    ]
    print_table(["op" if by_op else "entry", *targets], lines)


def _cell(rows: Sequence[Row]) -> Text:
    """A pass shows the worst NMSE."""
    statuses, flag = {row.status for row in rows}, " emulated" * any(row.emulated for row in rows)
    if "fail" in statuses:
        return Text(f"FAIL{flag}", "bold red")
    if "pass" not in statuses:
        return Text("not run", "yellow")
    worst = max(row.nmse or 0 for row in rows)
    return Text((f"pass {worst:.0e}" if worst else "pass exact") + flag, "green")


def _print_logits(report: Report) -> None:
    """For a model: the worst figures of each target, and the first of its layers that fails."""
    lines = []
    for target in report.devices:
        rows = [row for row in report.rows if row.target == target]
        judged, layers = [row for row in rows if row.kl is not None], [r for r in rows if r.entry == "layers"]
        if judged:
            between = [row.between_targets for row in judged if row.between_targets is not None]
            failed = (row.output or "unknown" for row in layers if row.status == "fail")
            lines.append(
                [
                    target,
                    f"{max(row.kl or 0 for row in judged):.1e}",
                    f"{min(row.top1 or 0 for row in judged):.0%}",
                    f"{max(between):.0e}" if between else "",
                    next(failed, "none" if layers else "not run"),
                ]
            )
    if lines:
        say()
        print_table(["logits on", "KL", "top-1", "NMSE between targets", "first layer that differs"], lines)


def _print_failures(report: Report, bundle: Path | None) -> None:
    first = {(row.entry, row.target): row for row in reversed(report.rows) if row.status == "fail"}
    for row in reversed(first.values()):
        where = "".join(f", {part}" for part in (row.tokens and f"{row.tokens} tokens", row.output) if part)
        say(f"\nFAIL {row.entry} on {row.target}{where}: {row.reason}")
        if row.worst:
            worst = row.worst
            say(f"  worst element {list(worst.index)}: expected {worst.expected}, got {worst.actual}")
        say(f"  rerun: {_rerun(bundle, row)}")


def _print_summary(report: Report) -> None:
    say()
    for target in dict.fromkeys(row.target for row in report.rows):
        rows = [row for row in report.rows if row.target == target]
        left = [row for row in rows if row.status == "not run"]
        if len(left) == len(rows):
            say(f"{target}: not run; {rows[0].reason}")
        else:
            failed = {row.entry for row in rows if row.status == "fail"}
            passed = {row.entry for row in rows if row.status == "pass"} - failed
            others = f"; {len(left)} not run: {left[0].reason}" if left else ""
            counts = f"{len(passed)} passed and {len(failed)} failed"
            say(f"{target}: {counts}, on {report.devices[target]}{others}")
