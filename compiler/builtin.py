"""Parity of the ops' own cases: compiles them into a bundle, one module a variant, and checks that."""

import re
from collections.abc import Sequence

from quiree.compiler import entries
from quiree.compiler.bundling import Compiled
from quiree.ops.op import OPS, Op, Parameters
from quiree.runtime.bundle import Bundle
from quiree.runtime.devices import DRIVERS
from quiree.runtime.errors import TargetError
from quiree.runtime.outputs import scratch
from quiree.runtime.parity import Progress, Report, Row, check_bundle, select
from quiree.targets import tpu
from quiree.targets.catalog import VARIANTS, first_that_runs, resolve
from quiree.targets.variant import Variant


def _cases(patterns: Sequence[str], full: bool) -> dict[str, tuple[Op, Parameters]]:
    """A pattern may also spell out a case of its own, such as `linear[tokens=3,k=8,n=5]`."""
    known, every = entries.builtin_cases(full), entries.builtin_cases(full=True)
    chosen = {} if patterns else dict(known)
    for pattern in patterns:
        spelled = re.fullmatch(r"(\w+)\[((?:\w+=[^,=]+,?)+)\]", pattern)
        if pattern in every:
            chosen[pattern] = every[pattern]
        elif spelled:
            chosen[pattern] = entries.find_op(spelled[1]), dict(re.findall(r"(\w+)=([^,=]+)", spelled[2]))
        else:
            names = (
                [n for n, (op, _) in known.items() if op.name == pattern]
                if pattern in OPS
                else select(list(known), [pattern])
            )
            chosen |= {name: known[name] for name in names}
    return chosen


def _check(
    cases: dict[str, tuple[Op, Parameters]],
    variants: Sequence[Variant],
    named: Sequence[str],
    progress: Progress,
) -> Report:
    sources = []
    for done, (name, (op, parameters)) in enumerate(cases.items()):
        progress(name, done, len(cases))
        sources.append(entries.from_op(op, parameters, name))
    with scratch() as folder:
        bundle = Bundle(Compiled(sources, variants, progress=progress).save(folder / "bundle"))
        return check_bundle(bundle, named, progress=progress)


def check_builtin(targets: Sequence[str], patterns: Sequence[str], full: bool, progress: Progress) -> Report:
    """A target that can't run here is listed with the reason, and built only if `full`."""
    cases = _cases(patterns, full)
    runnable, absent, sampled = {}, {}, None
    for target in targets or sorted(DRIVERS):
        try:
            runnable[target], device = first_that_runs(target)
        except TargetError as error:
            absent[target] = str(error)
            continue
        if device.emulated and not (targets or patterns or full):
            sampled = runnable.pop(target)
    wanted = {variant.name for variant in (*runnable.values(), *(resolve(absent) if full and absent else ()))}
    variants = [variant for name, variant in VARIANTS.items() if name in wanted]
    report = Report([], {}, {})
    if variants:
        named = [target for target in targets if full or target in runnable]
        report = _check(cases, variants, named, progress)
    if sampled:
        sample = _check(_cases(tpu.QUICK_CASES, full), [sampled], [], progress)
        report.devices.update(sample.devices)
        report.rows.extend(sample.rows)
        reason, ran = (
            "emulation is slow, so only `-t tpu` runs every case",
            {row.entry for row in sample.rows},
        )
        report.rows.extend(Row(name, sampled.name, "not run", reason) for name in cases if name not in ran)
    if not full:
        report.rows.extend(
            Row(name, target, "not run", reason) for target, reason in absent.items() for name in cases
        )
        report.unavailable.update(absent if targets else {})
    return report
