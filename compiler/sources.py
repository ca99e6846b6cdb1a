"""What `quiree compile` takes: an op, a spec file, a function in a file, a checkpoint or a bundle."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quiree.compiler import entries
from quiree.compiler.bundling import ModelParts, model_in, sources_in
from quiree.compiler.entries import Source, parse_list
from quiree.compiler.layers import from_layers
from quiree.compiler.models import from_model
from quiree.compiler.user_files import from_file
from quiree.ops.op import OPS
from quiree.runtime import bundle, files
from quiree.runtime.checkpoint import open_checkpoint
from quiree.runtime.errors import ArgumentError, about, suggestion, unknown_name
from quiree.runtime.files import user_path
from quiree.runtime.limits import MAX_ENTRIES, check_count
from quiree.runtime.parity import Progress

_KINDS = ("op", "function", "model")


@dataclass(frozen=True)
class Job:
    sources: list[Source]
    # Those that the source names itself. The command line's take their place.
    targets: Sequence[str] = field(default_factory=list)
    model: ModelParts | None = None


def read_source(
    source: str, parameters: Mapping[str, Any], layers: Sequence[str], progress: Progress | None = None
) -> Job:
    path = user_path("the source", source)
    if layers:
        return Job(_model(source, {**parameters, "layers": list(layers)}, progress))
    if source in OPS:
        return Job([entries.from_op(OPS[source], dict(parameters))])
    if source.rpartition(":")[0].endswith(".py") or path.suffix == ".py":
        return Job([_function(Path(), source, parameters)])
    is_bundle, is_spec = (path / bundle.MANIFEST).is_file(), path.suffix.lower() == ".toml"
    if (is_bundle or is_spec) and parameters:
        raise ArgumentError(
            f"{source} has its own parameters, so {', '.join(parameters)} can't be given with it"
        )
    if is_bundle:
        old = bundle.Bundle(path, to_rebuild=True)
        return Job(sources_in(old), [build.variant for build in old.manifest.builds], model_in(old))
    if is_spec:
        return _spec_file(path, progress)
    if not path.exists() and "/" not in source:
        raise ArgumentError(
            f"there is no file or folder {source}, and it is an {unknown_name('op', source, sorted(OPS))}"
        )
    if "layers" in parameters:
        return Job(_model(source, parameters, progress))
    sources, model = from_model(source, parameters, progress)
    return Job(sources, model=model)


def _function(folder: Path, text: str, parameters: Mapping[str, Any], name: str | None = None) -> Source:
    file, _, attribute = text.rpartition(":")
    if not file.endswith(".py"):
        raise ArgumentError(f"{text} does not name a function; write FILE.py:FUNCTION")
    return from_file(folder / file, attribute, parameters, name)


def _model(model: str, parameters: Mapping[str, Any], progress: Progress | None) -> list[Source]:
    checkpoint, others = open_checkpoint(model), dict(parameters)
    if "layers" not in others:
        raise ArgumentError(
            f'say which projections of {model} to compile, as in layers = "model.layers.0.*"; '
            "a whole model is a bundle of its own, from `quiree compile MODEL`"
        )
    patterns = [str(pattern) for pattern in parse_list(others.pop("layers"))]
    return from_layers(checkpoint, patterns, others, progress)


def _spec_file(path: Path, progress: Progress | None) -> Job:
    """Paths in it are relative to it."""
    text = files.read_text(path)
    with about(path):
        try:
            spec = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise ArgumentError(f"it is not valid TOML: {error}") from None
        for key in spec:
            if key not in ("targets", "entries"):
                raise unknown_name("key", key, ["targets", "entries"])
        tables = spec.get("entries")
        if (
            not isinstance(tables, dict)
            or not tables
            or not all(isinstance(t, dict) for t in tables.values())
        ):
            raise ArgumentError("expected a table [entries.NAME] for each entry")
        check_count("entries", len(tables), MAX_ENTRIES)
        sources = []
        for done, (name, table) in enumerate(tables.items()):
            if progress:
                progress(name, done, len(tables))
            sources += spec_entry(path.parent, name, table)
        return Job(sources, parse_list(spec.get("targets", [])))


def spec_entry(folder: Path, name: str, table: dict[str, Any]) -> list[Source]:
    kinds = [kind for kind in _KINDS if kind in table]
    if len(kinds) != 1 or not isinstance(table[kinds[0]], str):
        keys = ", ".join(key + ("" if kinds else suggestion(key, _KINDS)) for key in table)
        raise ArgumentError(
            f"entry {name!r} has the keys {keys or 'none'}; it needs op, function or model, "
            'as a string. A name with dots goes in quotes, as in [entries."a.b"]'
        )
    parameters = dict(table)
    value = parameters.pop(kinds[0])
    if kinds == ["op"]:
        return [entries.from_op(entries.find_op(value), parameters, name)]
    if kinds == ["function"]:
        return [_function(folder, value, parameters, name)]
    return _model(str(folder / value) if (folder / value).exists() else value, parameters, None)
