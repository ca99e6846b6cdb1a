"""Compiles many cases into one module, since each run of IREE's compiler has a fixed cost."""

import tempfile

from quiree.compiler import entries
from quiree.compiler.bundling import Compiled
from quiree.runtime.bundle import Bundle
from quiree.runtime.parity import check_bundle
from quiree.targets.catalog import resolve


def op_sources(op, cases):
    return [entries.from_op(op, case, entries.case_name(op, case)) for case in cases]


def assert_parity(sources, target, *, tuned=True):
    """`target` is a name or a variant. With `tuned`, no op may fall back on its portable form."""
    variants = resolve(target) if isinstance(target, str) else [target]
    with tempfile.TemporaryDirectory() as folder:
        bundle = Bundle(Compiled(sources, variants).save(folder))
        report = check_bundle(bundle)
    failures = [row for row in report.rows if row.status == "fail"]
    assert not failures, "\n".join(map(str, failures[:10]))
    assert {row.entry for row in report.rows if row.status == "pass"} == {source.name for source in sources}
    if tuned:
        choices = [item for build in bundle.manifest.builds for item in build.choices.items()]
        assert [(symbol, c.note) for symbol, chosen in choices for c in chosen if not c.kernels] == []
