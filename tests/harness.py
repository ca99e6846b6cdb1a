"""Compiles many cases into one module, since each run of IREE's compiler has a fixed cost."""

from quiree import DeviceArray
from quiree.compiler import entries
from quiree.compiler.api import load_programs
from quiree.compiler.bundling import Compiled
from quiree.compiler.tracing import trace
from quiree.runtime import trees
from quiree.runtime.devices import open_device
from quiree.targets.catalog import first_that_runs, resolve
from quiree.testing import assert_compiled_parity


def op_sources(op, cases):
    return [entries.from_op(op, case, entries.case_name(op, case)) for case in cases]


def traced(name, function, *arguments, **options):
    return trace(name, function, {f"arg{at}": value for at, value in enumerate(arguments)}, **options)


def load(programs, target):
    """A module with no check cases. `target` is a name or a variant."""
    if isinstance(target, str):
        return load_programs(programs, *first_that_runs(target))
    return load_programs(programs, target, open_device(target.target))


def computed_on_device(module, value):
    """Puts arrays as if an earlier call had made them, so that no guard on the host sees their values."""
    resident = module.put(value)
    for leaf in trees.leaves(resident):
        if isinstance(leaf, DeviceArray):
            leaf.known = None
    return resident


def assert_parity(sources, target, *, tuned=True):
    """`target` is a name or a variant. With `tuned`, no op may fall back on its portable form."""
    if target == "vulkan":  # Its other variant would be compiled, and not run.
        target = first_that_runs(target)[0]
    variants = resolve(target) if isinstance(target, str) else [target]
    report, manifest = assert_compiled_parity(Compiled(sources, variants))
    assert {row.entry for row in report.rows if row.status == "pass"} == {source.name for source in sources}
    if tuned:
        choices = [item for build in manifest.builds for item in build.choices.items()]
        assert [(symbol, c.note) for symbol, chosen in choices for c in chosen if not c.kernels] == []
