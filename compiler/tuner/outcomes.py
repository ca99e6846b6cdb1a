"""What became of each row: for the report, and for the tuning file."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from quiree.compiler.tuner.contests import Score
from quiree.compiler.tuning_files import merge_into
from quiree.runtime.bench_results import Results
from quiree.runtime.bundle import IREE_VERSION
from quiree.targets.tuning import Row, Setting


class Rejection(msgspec.Struct, frozen=True):
    settings: dict[str, Setting]
    reason: str


class Outcome(msgspec.Struct):
    row: Row
    changed: bool = False
    # Over the settings that were in force at the start.
    speedup: float = 1
    timed: int = 0
    rejected: list[Rejection] = []

    @property
    def calls(self) -> str:
        """Those that the row serves."""
        bounds = (f"{name}<={bound}" for name, bound in self.row.up_to.items())
        return ",".join(filter(None, (*bounds, in_words(self.row.where)))) or "any"

    def reject(self, settings: dict[str, Setting], reason: str) -> None:
        self.rejected.append(Rejection(settings, reason))

    def count(self, found: Sequence[Score]) -> None:
        for score in found:
            if score.problem:
                self.reject(score.candidate.settings, f"its answer is wrong: {score.problem}")
            else:
                self.timed += 1

    def adopt(self, score: Score) -> None:
        self.row = msgspec.structs.replace(self.row, settings=score.candidate.settings)
        self.changed, self.speedup = True, self.speedup * score.speedup


def new_rows(outcomes: Sequence[Outcome]) -> list[Row]:
    """Among bounded rows, an unchanged one keeps its calls from falling to a changed one."""

    def family(outcome: Outcome) -> object:
        return outcome.row.kernel, outcome.row.where

    changed = [family(outcome) for outcome in outcomes if outcome.changed]
    return [outcome.row for outcome in outcomes if family(outcome) in changed]


def save(outcomes: Sequence[Outcome], results: Results, file: Path) -> None:
    devices = {label.partition("://")[0]: name for label, name in results.devices.items()}
    for outcome in outcomes:
        device = devices.get(outcome.row.variant, "an unnamed device")
        outcome.row = msgspec.structs.replace(outcome.row, measured_on=f"{device}, IREE {IREE_VERSION}")
    merge_into(file, new_rows(outcomes))


def in_words(values: Mapping[str, object]) -> str:
    return ",".join(f"{name}={value}" for name, value in values.items())
