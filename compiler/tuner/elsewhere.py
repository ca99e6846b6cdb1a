"""Tuning for another machine: the candidates go there as a bundle, and their timings come back."""

import shlex
from pathlib import Path

import msgspec

from quiree.compiler.tuner.contests import Contest, scores, winner
from quiree.compiler.tuner.outcomes import Outcome, save
from quiree.compiler.tuner.search import Search
from quiree.runtime.bench_results import read_results
from quiree.runtime.bundle import Bundle
from quiree.runtime.errors import ArgumentError, BundleError

PLAN = "candidates.json"


def write_candidates(search: Search, folder: Path) -> int:
    """Returns how many there are."""
    contests, compiled = search.for_elsewhere()
    compiled.save(folder, {PLAN: msgspec.json.encode(contests)})
    return sum(len(contest.candidates) for contest in contests)


def take_results(folder: Path, timings: Path, file: Path) -> list[Outcome]:
    bundle, results = Bundle(folder), read_results(timings)
    if PLAN not in bundle.manifest.files:
        raise ArgumentError(
            f"{folder} holds no candidates; give the bundle that `quiree tune --candidates` wrote"
        )
    try:
        contests = msgspec.json.decode(bundle.read(PLAN), type=list[Contest])
    except msgspec.DecodeError as error:
        raise BundleError(f"{folder / PLAN} can't be read ({error}); write the candidates again") from None
    outcomes = []
    for contest in contests:
        outcome, found = Outcome(contest.row), list(scores(contest, results))
        outcome.count(found)
        if best := winner(found):
            outcome.adopt(best)
        outcomes.append(outcome)
    if not any(outcome.timed or outcome.rejected for outcome in outcomes):
        command = shlex.join(["quiree", "bench", str(folder), "--json"])
        raise ArgumentError(
            f"{timings} has no timings of the candidates in {folder}; on the device, run {command}"
        )
    save(outcomes, results, file)
    return outcomes
