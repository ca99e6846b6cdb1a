"""Compares every build of a bundle with the right answers, and with the first build that was right."""

import fnmatch
from collections.abc import Callable, Sequence
from typing import Literal

import msgspec
import numpy as np

from quiree.runtime.bundle import Bundle
from quiree.runtime.cases import Outcome, run_check
from quiree.runtime.compare import Element, nmse
from quiree.runtime.devices import Request
from quiree.runtime.errors import TargetError, unknown_name
from quiree.runtime.loading import builds_for, device_for, open_build
from quiree.runtime.model_cases import run_model_check
from quiree.runtime.module import Module

Status = Literal["pass", "fail", "not run"]
Progress = Callable[[str, int, int], None]


class Row(msgspec.Struct, frozen=True):
    """One output of one entry at one token count on one variant, or why the entry gave none."""

    entry: str
    target: str
    status: Status
    reason: str | None = None
    tokens: int | None = None
    output: str | None = None
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    # None where the match must be bit for bit.
    tier: float | None = None
    nmse: float | None = None
    max_error: float | None = None
    worst: Element | None = None
    # The NMSE from the first target that passed.
    between_targets: float | None = None
    # The CPU stood in for the target's hardware.
    emulated: bool = False
    # Of a model's logits: the KL divergence from the right ones, and the share of rows with the same best.
    kl: float | None = None
    top1: float | None = None


class Report(msgspec.Struct, frozen=True):
    rows: list[Row]
    # The device that each variant ran on.
    devices: dict[str, str]
    # Targets that were asked for by name and could not run, with the reason.
    unavailable: dict[str, str]

    @property
    def exit_status(self) -> int:
        statuses = {row.status for row in self.rows}
        return 1 if "fail" in statuses else 3 if self.unavailable or "pass" not in statuses else 0


def select(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    """The names that equal or match any pattern. With no pattern, all."""
    chosen: set[str] = set()
    for pattern in patterns:
        matched = [pattern] if pattern in names else [n for n in names if fnmatch.fnmatchcase(n, pattern)]
        if not matched:
            raise unknown_name("case", pattern, names)
        chosen.update(matched)
    return [name for name in names if name in chosen or not patterns]


def check_bundle(
    bundle: Bundle,
    targets: Sequence[str] = (),
    patterns: Sequence[str] = (),
    progress: Progress | None = None,
) -> Report:
    """With no `targets`, runs every build that can run here and lists the others."""
    names = select(list(bundle.manifest.entries), patterns)
    report, emulated = Report([], {}, {}), set[str]()
    opened = _open_builds(bundle, targets, report, emulated)
    for done, name in enumerate(names):
        if progress:
            progress(name, done, len(names))
        baselines: dict[tuple[int | None, str], tuple[str, Outcome]] = {}
        for variant, module in opened.items():
            if not isinstance(module, Module):
                report.rows.append(Row(name, variant, *module))
                continue
            try:
                for outcome in (run_model_check if bundle.manifest.model else run_check)(
                    bundle, name, module
                ):
                    report.rows.append(_judge(name, variant, outcome, baselines))
            except TargetError as error:
                report.rows.append(Row(name, variant, "fail", str(error)))
    report.rows[:] = [msgspec.structs.replace(row, emulated=row.target in emulated) for row in report.rows]
    return report


def _open_builds(
    bundle: Bundle, targets: Sequence[str], report: Report, emulated: set[str]
) -> dict[str, Module | tuple[Status, str]]:
    opened: dict[str, Module | tuple[Status, str]] = {}
    for target in list[str | None](targets) or [None]:
        request = None if target is None else Request.parse(target)
        try:
            builds = builds_for(bundle, request) if request else bundle.manifest.builds
        except TargetError as error:
            assert target is not None
            opened[target], report.unavailable[target] = ("not run", str(error)), str(error)
            continue
        reasons = []
        for build in builds:
            label = f"{build.variant}://{request.index}" if request and request.index else build.variant
            for file in (build.file, *build.exports.values()):
                bundle.verified(file)
            try:
                device = device_for(build.variant, build.requires, request.index if request else 0)
            except TargetError as error:
                # Only its driver compiles the source in a Metal build.
                stage = "source generated" if build.target == "metal" else "compiled only"
                opened[label] = "not run", f"{stage}: {error}"
                reasons.append(str(error))
                continue
            report.devices[label] = device.name
            emulated.update([label] if device.emulated else [])
            try:
                opened[label] = open_build(bundle, build, device)
            except TargetError as error:
                opened[label] = "fail", str(error)
        if target is not None and len(reasons) == len(builds):
            report.unavailable[target] = reasons[-1]
    return opened


def _judge(
    name: str, variant: str, outcome: Outcome, baselines: dict[tuple[int | None, str], tuple[str, Outcome]]
) -> Row:
    verdict, problem, between = outcome.verdict, outcome.verdict.problem, None
    if problem is None:
        first_variant, first = baselines.setdefault((outcome.tokens, outcome.output), (variant, outcome))
        if first is not outcome and verdict.tier is not None:
            between = nmse(
                *(np.nan_to_num(o.actual.astype(np.float64), posinf=0, neginf=0) for o in (first, outcome))
            )
            # Two targets' rounding errors are independent, so they add.
            if not between < 2 * verdict.tier:
                problem = (
                    f"NMSE from {first_variant} is {between:.2g}, which is not below {2 * verdict.tier:.2g}"
                )
    return Row(
        name,
        variant,
        "fail" if problem else "pass",
        problem,
        tokens=outcome.tokens,
        output=outcome.output,
        shape=outcome.actual.shape,
        dtype=outcome.actual.dtype.name,
        tier=verdict.tier,
        nmse=verdict.nmse,
        max_error=verdict.max_error,
        worst=verdict.worst,
        between_targets=between,
        kl=outcome.kl,
        top1=outcome.top1,
    )
