"""What `quiree bench` takes: all that `quiree compile` does, a model's config, or nothing."""

import contextlib
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quiree.compiler import sources
from quiree.compiler.bench.random_models import from_config
from quiree.compiler.sources import Job, read_source
from quiree.ops.op import OPS
from quiree.runtime import files
from quiree.runtime.bench.measuring import select_cases
from quiree.runtime.errors import about
from quiree.runtime.parity import Progress

WORKLOADS = Path(__file__).with_name("workloads")


def read_job(
    source: str | None, parameters: Mapping[str, Any], patterns: Sequence[str], progress: Progress
) -> Job:
    """Of a file's entries, it works out the right answers only for those that `patterns` may pick."""
    if source is None:
        tables = tomllib.loads(files.read_text(WORKLOADS / "ops.toml"))["entries"]
        listed = {table["op"] for table in tables.values()}
        tables |= {name: {"op": name, **op.cases[0]} for name, op in OPS.items() if name not in listed}
        return _from_tables(WORKLOADS / "ops.toml", {"entries": tables}, patterns, progress)
    path = Path(source)
    if path.suffix.lower() == ".json":
        return from_config(path, parameters, progress)
    if patterns and not parameters and (spec := _spec_of_ops(path)):
        return _from_tables(path, spec, patterns, progress)
    return read_source(source, parameters, [], progress)


def _spec_of_ops(path: Path) -> dict[str, Any] | None:
    """None for any other file. `read_source` then reads it, or says what is wrong with it."""
    with contextlib.suppress(ValueError, RecursionError, KeyError, TypeError, AttributeError):
        spec = tomllib.loads(files.read_text(path)) if path.suffix.lower() == ".toml" else {}
        if set(spec) <= {"entries", "targets"} and all(t["op"] in OPS for t in spec["entries"].values()):
            return spec
    return None


def _from_tables(path: Path, spec: dict[str, Any], patterns: Sequence[str], progress: Progress) -> Job:
    tables, found = spec["entries"], []
    wanted = [pattern if pattern in tables else pattern.partition("@")[0] for pattern in patterns]
    names = select_cases({name: [table["op"]] for name, table in tables.items()}, wanted)
    with about(path):
        for done, name in enumerate(names):
            progress(name, done, len(names))
            found += sources.spec_entry(path.parent, name, tables[name])
        return Job(found)
