"""Picks the one variant to tune, and the name by which `bench` finds its device."""

import contextlib

from quiree.compiler.sources import Job
from quiree.runtime.devices import Request
from quiree.runtime.errors import ArgumentError, TargetError
from quiree.targets.catalog import VARIANTS, first_that_runs, resolve
from quiree.targets.variant import Variant

_HINT = "for a device on another machine, add --candidates FOLDER"


def variant_here(target: str | None, job: Job) -> tuple[Variant, str]:
    """With no `target`, the first of the source's own that has real hardware here."""
    if target:
        try:
            return first_that_runs(target)[0], target
        except TargetError as error:
            raise TargetError(f"{error}; {_HINT}") from None
    for name in job.targets or ["cpu"]:
        with contextlib.suppress(TargetError):
            variant, device = first_that_runs(name)
            if not (device.is_software or device.emulated):
                return variant, name
    raise TargetError(
        f"there is no hardware here for {', '.join(job.targets)}; name a target with -t, or {_HINT}"
    )


def variant_elsewhere(target: str | None, job: Job) -> tuple[Variant, str]:
    variants = resolve([target] if target else job.targets or ["cpu"])
    if target and (request := Request.parse(target)).variant is None and request.target in VARIANTS:
        variants = [VARIANTS[request.target]]
    if len(variants) > 1:
        raise ArgumentError(
            f"candidates are for one variant; name one of {', '.join(v.name for v in variants)} with -t"
        )
    return variants[0], variants[0].name
