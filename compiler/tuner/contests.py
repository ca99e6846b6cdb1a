"""Judges candidates against the settings in force, from what `quiree bench` measured."""

import math
import statistics
from collections.abc import Iterator

from msgspec import Struct

from quiree.runtime.bench_results import Case, Results
from quiree.runtime.errors import CheckError
from quiree.targets.tuning import Row, Setting

# No smaller gain is taken, however quiet the machine.
LEAST_GAIN = 0.03


class Candidate(Struct, frozen=True):
    settings: dict[str, Setting]
    # For each workload whose code it changes, its entry in the bundle.
    entries: dict[str, str]


class Contest(Struct, frozen=True):
    """`row` has the settings in force. They are timed before the candidates and after, which shows drift."""

    row: Row
    controls: dict[str, tuple[str, str]]
    candidates: list[Candidate]


class Score(Struct, frozen=True):
    candidate: Candidate
    speedup: float = 1
    wins: bool = False
    # What was wrong with its answer.
    problem: str | None = None


def scores(contest: Contest, results: Results) -> Iterator[Score]:
    """Of the candidates that were run. A winner gains more than the noise, and nowhere loses more."""
    cases = {c.entry: c for c in results.cases if c.variant.partition("://")[0] == contest.row.variant}
    for candidate in contest.candidates:
        names = [(entry, *contest.controls[workload]) for workload, entry in candidate.entries.items()]
        runs = [[cases[name] for name in three if name in cases] for three in names]
        if any(len(run) < 3 or any(case.status == "not run" for case in run) for run in runs):
            continue
        for control in (case for run in runs for case in run[1:] if case.status == "fail"):
            raise CheckError(f"{control.entry} fails before any tuning: {control.reason}")
        if failed := [run[0] for run in runs if run[0].status == "fail"]:
            yield Score(candidate, problem=failed[0].reason or "it failed")
            continue
        gains, noises = zip(*(_gain_and_noise(*run) for run in runs), strict=True)
        gain = statistics.mean(gains)
        wins = gain > statistics.mean(noises) and all(
            g > -noise for g, noise in zip(gains, noises, strict=True)
        )
        yield Score(candidate, math.exp(gain), wins)


def _gain_and_noise(*cases: Case) -> tuple[float, float]:
    """As logarithms of ratios. The gain is over the faster of the two controls."""
    timings = [case.timing for case in cases if case.timing and case.timing.median > 0]
    if len(timings) < len(cases):
        return 0, math.inf
    own, (fast, slow) = timings[0], sorted(timings[1:], key=lambda timing: timing.median)
    spread = (own.spread / own.median + fast.spread / fast.median) / 2
    noise = max(LEAST_GAIN, spread, slow.median / fast.median - 1)
    return math.log(fast.median / own.median), math.log1p(noise)


def winner(found: list[Score]) -> Score | None:
    return max((score for score in found if score.wins), key=lambda score: score.speedup, default=None)
