"""A benchmark's results as tables of text, for the terminal and for the page."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from quiree.cli.output import print_table, say
from quiree.runtime.bench_results import KERNEL, PORTABLE, Case, Part, Rate, Results, Timing


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[str]]


class Ranked(NamedTuple):
    # Its time over ours.
    ratio: float
    name: str
    seconds: float


def ranked_peers(row: Case | Rate) -> list[Ranked]:
    """Only a GPU library's time leaves out the call, so only that is set against our kernel's."""
    ranked = []
    for peer in row.peers:
        ours = row.timing if peer.name == PORTABLE or row.variant.startswith("cpu") else row.best
        if peer.timing and ours and ours.median:
            ranked.append(Ranked(peer.timing.median / ours.median, peer.name, peer.timing.median))
    return sorted(ranked)


def _scaled(value: float, units: Sequence[tuple[float, str]]) -> str:
    size, unit = next((pair for pair in units if abs(value) >= pair[0]), units[-1])
    return f"{value / size:.0f} {unit}" if abs(value) >= 99.5 * size else f"{value / size:#.3g} {unit}"


def duration(seconds: float) -> str:
    return _scaled(seconds, [(1, "s"), (1e-3, "ms"), (1e-6, "us")])


def rate_of(amount: float, unit: str) -> str:
    return _scaled(amount, [(1e12, f"T{unit}/s"), (1e9, f"G{unit}/s")])


def _median(timing: Timing | None) -> str:
    return duration(timing.median) if timing else ""


def _spread(row: Case | Rate) -> str:
    return f"{row.best.spread / row.best.median:.0%}" if row.best else ""


def _failed(row: Case | Rate) -> str:
    return "FAIL" if row.status == "fail" else row.status


def _achieved(case: Case) -> str:
    """In the unit of the limit that binds it."""
    if not case.seconds:
        return ""
    floors = case.floors
    in_bytes, in_flops = rate_of(case.bytes / case.seconds, "B"), rate_of(case.flops / case.seconds, "FLOP")
    if "peak" in floors:
        return in_flops if floors["peak"] >= floors.get("bandwidth", 0) else in_bytes
    return f"{in_bytes}, {in_flops}" if case.flops else in_bytes


def _share(case: Case) -> str:
    if case.share is None:
        return ""
    floors = case.floors
    if max(floors, key=floors.__getitem__) == "peak":
        return f"{case.share:.0%} of {rate_of(case.limits.peaks[case.arithmetic or ''], 'FLOP')}"
    return f"{case.share:.0%} of {rate_of(case.limits.bandwidth or 0, 'B')}"


def _peers(row: Case | Rate, show: Callable[[float], str]) -> str:
    return "\n".join(f"{name} {show(seconds)} ({ratio:.2f}x)" for ratio, name, seconds in ranked_peers(row))


def _change(row: Case | Rate) -> str:
    now, before = row.best, row.earlier
    if not (now and before and before.median > 0):
        return ""
    if abs(now.median - before.median) <= max(now.spread, before.spread):
        return "within the spread"
    ratio = before.median / now.median
    return f"{ratio:.2f}x faster" if ratio > 1 else f"{1 / ratio:.2f}x slower"


def _table(rows: Sequence[Any], columns: dict[str, Callable[[Any], str]]) -> Table:
    """A column with nothing in it is left out."""
    cells = {heading: list(map(cell, rows)) for heading, cell in columns.items()}
    kept = {heading: column for heading, column in cells.items() if any(column)}
    return Table(list(kept), [list(row) for row in zip(*kept.values(), strict=True)])


def _cases_table(cases: Sequence[Case]) -> Table:
    return _table(
        cases,
        {
            "case": lambda case: case.name,
            "prepared call": lambda case: _median(case.timing) or _failed(case),
            "loaded call": lambda case: _median(case.ways.get("loaded")),
            "jit call": lambda case: _median(case.ways.get("jit")),
            "kernel": lambda case: _median(case.ways.get(KERNEL)),
            "spread": _spread,
            "rate": _achieved,
            "share of the limit": _share,
            "against earlier": _change,
            "peers (their time over ours)": lambda case: _peers(case, duration),
        },
    )


def _rates_table(rates: Sequence[Rate]) -> Table:
    def tokens(seconds: float) -> str:
        return f"{1 / seconds:.1f}"

    return _table(
        rates,
        {
            "workload": lambda rate: rate.name,
            "tokens/s": lambda rate: tokens(rate.seconds) if rate.seconds else _failed(rate),
            "spread": _spread,
            "against earlier": _change,
            "peers (their time over ours)": lambda rate: _peers(rate, tokens),
        },
    )


def _parts_table(parts: Sequence[Part]) -> Table:
    """Ops are timed apart from the model, so the rest may be below zero."""
    whole, ranked = parts[0].step_seconds, sorted(parts, key=lambda part: -part.seconds)
    lines = [(part.op, str(part.calls), part.seconds) for part in ranked]
    if whole:
        lines += [
            ("the rest", "", whole - sum(part.seconds for part in parts)),
            ("the whole step", "", whole),
        ]
    rows = [
        [op, calls, duration(seconds), f"{seconds / whole:.0%}" if whole else ""]
        for op, calls, seconds in lines
    ]
    return Table([f"a step of '{parts[0].step}'", "calls", "time", "share"], rows)


def tables(results: Results, variant: str) -> Iterator[Table]:
    if rates := [rate for rate in results.rates if rate.variant == variant]:
        yield _rates_table(rates)
    own = (part for part in results.parts if part.variant == variant)
    # Joined runs may each have a step of one name.
    for _, parts in itertools.groupby(own, lambda part: (part.step, part.step_seconds)):
        yield _parts_table(list(parts))
    if cases := [case for case in results.cases if case.variant == variant]:
        yield _cases_table(cases)


def notes(results: Results, variant: str) -> Iterator[str]:
    """The limits, and each reason why something has no time."""
    if (limits := results.limits.get(variant)) and limits.method:
        figures = [rate_of(limits.bandwidth, "B")] if limits.bandwidth else []
        figures += [f"{rate_of(peak, 'FLOP')} in {arithmetic}" for arithmetic, peak in limits.peaks.items()]
        yield f"Limits, from {limits.method}: {', '.join(figures)}."
    absent: dict[tuple[str, str, str | None], list[str]] = {}
    for row in (row for row in results.rows if row.variant == variant):
        if row.status != "pass":
            yield f"{_failed(row)} {row.name}: {row.reason}"
        for peer in (peer for peer in row.peers if peer.status != "pass"):
            absent.setdefault((peer.name, peer.status, peer.reason), []).append(row.name)
    for (name, status, reason), (first, *others) in absent.items():
        outcome = "gave a wrong answer to" if status == "fail" else "did not run"
        yield f"{name} {outcome} {first}{f' and {len(others)} more' if others else ''}: {reason}"


def print_results(results: Results) -> None:
    for variant, device in results.devices.items():
        say(f"{variant} on {device}\n")
        for table in tables(results, variant):
            print_table(*table)
            say()
        for note in notes(results, variant):
            say(note)
    for target, reason in results.unavailable.items():
        say(f"{target}: not run; {reason}")
