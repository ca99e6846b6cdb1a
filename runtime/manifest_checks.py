"""Checks that a manifest's parts agree. Its checksum shows only that they are as they were written."""

from collections.abc import Iterable

from quiree.runtime import trees
from quiree.runtime.devices import DRIVERS
from quiree.runtime.errors import ArgumentError, about, unknown_name
from quiree.runtime.guards import paged_sequences
from quiree.runtime.integers import ceil_div
from quiree.runtime.limits import MAX_BUCKETS, MAX_ENTRIES, check_count, check_size
from quiree.runtime.manifest import Build, Entry, Manifest, ModelInfo, Signature
from quiree.runtime.quantized import RECORDS
from quiree.runtime.samples import Sample
from quiree.runtime.trees import Record, Tensor, Tree


def check_manifest(manifest: Manifest) -> None:
    _require(bool(manifest.entries and manifest.builds), "it has no entries or no builds")
    check_count("entries", len(manifest.entries), MAX_ENTRIES)
    for name, signature in manifest.programs.items():
        with about(f"program {name!r}"):
            # A rebuild puts it into MLIR and file names.
            _require(name.isascii() and name.isidentifier(), "its name is not a symbol")
            _check_signature(signature)
    for name, entry in manifest.entries.items():
        with about(f"entry {name!r}"):
            _check_known("program", entry.program, manifest.programs)
            _check_entry(entry, manifest.programs[entry.program])
    if manifest.model:
        _check_model(manifest.model, manifest.programs.values())
    symbols = {symbol for name, signature in manifest.programs.items() for symbol in signature.symbols(name)}
    for build in manifest.builds:
        with about(f"build {build.variant!r}"):
            _check_build(build, symbols)


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ArgumentError(problem)


def _check_known(kind: str, name: str, valid: Iterable[str]) -> None:
    if name not in valid:
        raise unknown_name(kind, name, valid)


def _check_tree(tree: Tree) -> None:
    if tree is None:
        return
    if isinstance(tree, Tensor):
        check_size("a tensor", tree)
        return
    if isinstance(tree, Record):
        _check_known("record", tree.kind, RECORDS)
        record = RECORDS[tree.kind]
        fits = len(tree.items) == len(record.ARRAYS) and set(tree.static) == set(record.FORMAT)
        _require(fits, f"the fields of a record are not those of {tree.kind}")
    elif tree.keys is not None:
        _require(len(set(tree.keys)) == len(tree.keys) == len(tree.items), "a dict lacks a key for each item")
    for item in tree.items:
        _check_tree(item)


def _check_signature(signature: Signature) -> None:
    buckets, parameters = signature.buckets, signature.parameters
    check_count("buckets", len(buckets), MAX_BUCKETS)
    _require(list(buckets) == sorted(set(buckets)), "its buckets do not ascend")
    _require(bool(buckets) == any(p.rows for p in parameters), "it has only one of rows and buckets")
    for tree in (signature.result, *(parameter.tree for parameter in parameters)):
        _check_tree(tree)
    leaves = range(len(signature.leaves()))
    named = [*signature.aliases.values(), *(leaf for guard in signature.guards for leaf in guard.leaves)]
    results = range(len(trees.tensors(signature.result)))
    _require(
        all(leaf in leaves for leaf in named) and all(leaf in results for leaf in signature.aliases),
        "a guard or an alias names a leaf that it lacks",
    )
    donated = [parameter.donated for parameter, _ in signature.leaves()]
    _require(
        all(donated[leaf] for leaf in signature.aliases.values()), "an alias names a leaf that is not donated"
    )


def _check_entry(entry: Entry, signature: Signature) -> None:
    counts = [len(trees.tensors(parameter.tree)) for parameter in signature.parameters]
    given = len(counts) - len(entry.bound)
    _require(given >= 0 and list(map(len, entry.bound)) == counts[given:], "its weights do not fit it")
    if entry.check is not None:
        wanted = sum(counts[:given]), len(trees.tensors(signature.result))
        _require((len(entry.check.inputs), len(entry.check.outputs)) == wanted, "its check does not fit it")
        for sample in entry.check.inputs:
            if isinstance(sample, Sample):
                _check_tree(sample.tensor)


def _check_model(info: ModelInfo, signatures: Iterable[Signature]) -> None:
    """The guard on the page tables records the sizes that were compiled."""
    for signature in signatures:
        for guard in signature.guards:
            if guard.check == paged_sequences.__name__:
                leaves, table = signature.leaves(), (info.sequences, ceil_div(info.context, info.page_size))
                _require(
                    (guard.limits.get("pages"), guard.limits.get("page_size")) == (info.pages, info.page_size)
                    and any(leaves[at][1].shape == table for at in guard.leaves),
                    "its model's context, sequences or pages are not those of its programs",
                )


def _check_build(build: Build, symbols: set[str]) -> None:
    _check_known("target", build.target, DRIVERS)
    _require(set(build.choices) == symbols, "its functions are not those of the programs")
    for packer in build.packers:
        _check_tree(packer.weight)
        _check_tree(packer.packed)
