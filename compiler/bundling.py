"""Compiles entries into a bundle, and reads them back out of one to compile again."""

import functools
import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jax.extend.mlir import ir as jax_ir
from jax.extend.mlir import passmanager
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir as jax_mlir

from quiree.compiler.building import Built, build_all
from quiree.compiler.entries import Case, Source
from quiree.compiler.tracing import Program
from quiree.runtime import bundle, trees
from quiree.runtime.compare import Answer
from quiree.runtime.dtypes import F32, HostArray
from quiree.runtime.errors import ArgumentError
from quiree.runtime.files import PathLike, user_path
from quiree.runtime.limits import MAX_ENTRIES
from quiree.runtime.manifest import (
    FORMAT,
    Check,
    Entry,
    Expected,
    Manifest,
    ModelInfo,
    Signature,
    Stored,
    symbol_from,
)
from quiree.runtime.parity import Progress
from quiree.runtime.samples import Sample
from quiree.runtime.tensor_files import write_tensors
from quiree.runtime.tokenizer import TOKENIZER
from quiree.targets.variant import Variant


@dataclass(frozen=True)
class ModelParts:
    """What the bundle of a whole model holds beside its entries."""

    info: ModelInfo
    answers: Mapping[str, HostArray]
    files: Mapping[str, bytes]


class Compiled:
    """Entries compiled for their targets. `save` writes them as a bundle."""

    def __init__(
        self,
        sources: Sequence[Source],
        variants: Sequence[Variant],
        *,
        model: ModelParts | None = None,
        keep_ir: PathLike | None = None,
        progress: Progress | None = None,
    ) -> None:
        if not 0 < len(sources) <= MAX_ENTRIES:
            raise ArgumentError(f"there are {len(sources)} entries; a bundle holds 1 to {MAX_ENTRIES}")
        if not isinstance(keep_ir, str | os.PathLike | None):
            raise ArgumentError(f"keep_ir is {keep_ir!r}; expected the path of a folder for the IR")
        self._programs: dict[str, Program] = {}
        # In lower case, since symbols name files too, and some file systems ignore case.
        self._symbols: set[str] = set()
        self._entries: dict[str, Entry] = {}
        self._model = model
        self._checks: dict[str, HostArray] = dict(model.answers) if model else {}
        self._weights: dict[str, HostArray | Sample] = {}
        for source in sources:
            if source.name in self._entries:
                raise ArgumentError(f"two entries are named {source.name!r}; give each its own name")
            bound = tuple(tuple(leaves) for leaves in source.weights)
            check = self._check(source.case) if source.case else None
            self._entries[source.name] = Entry(self._program_name(source), check, bound, source.origin)
            for leaves in source.weights:
                self._weights.update(leaves)
        stages = None if keep_ir is None else Path(keep_ir)
        self._built: list[Built] = build_all(self._programs, variants, keep_ir=stages, progress=progress)

    def _program_name(self, source: Source) -> str:
        for name, program in self._programs.items():
            if program == source.program:
                return name

        def symbols(name: str) -> set[str]:
            return {symbol.lower() for symbol in (name, *source.program.signature.symbols(name))}

        name = symbol_from(source.name)
        while self._symbols & symbols(name):
            name += "x"
        self._symbols |= symbols(name)
        self._programs[name] = source.program
        return name

    def _check(self, case: Case) -> Check:
        inputs = tuple(
            given if isinstance(given, Sample) else Stored(self._store(given)) for given in case.inputs
        )
        with np.errstate(over="ignore"):
            values = [
                answer.values if answer.tier is None else answer.values.astype(F32) for answer in case.answers
            ]
        outputs = zip(values, case.answers, strict=True)
        return Check(
            inputs,
            tuple(Expected(self._store(array), a.tier, a.may_differ, a.every) for array, a in outputs),
        )

    def _store(self, array: HostArray) -> str:
        name = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()[:16]
        self._checks[name] = array
        return name

    def save(self, path: PathLike, other_files: Mapping[str, bytes] | None = None) -> Path:
        """Writes the whole bundle or nothing. It replaces an earlier bundle there, and no other folder."""
        signatures = {name: program.signature for name, program in self._programs.items()}
        builds = tuple(built.build for built in self._built)
        info, companions = (self._model.info, self._model.files) if self._model else (None, {})
        drawn = {name: weight for name, weight in self._weights.items() if isinstance(weight, Sample)}
        stored = {name: weight for name, weight in self._weights.items() if not isinstance(weight, Sample)}
        manifest = Manifest(FORMAT, bundle.IREE_VERSION, signatures, self._entries, builds, info, drawn=drawn)
        with bundle.writing(path, manifest) as folder:
            for file, content in {**companions, **(other_files or {})}.items():
                (folder / file).write_bytes(content)
            for built in self._built:
                for file, content in built.files.items():
                    (folder / file).write_bytes(content)
            for name, program in self._programs.items():
                for symbol, text in zip(program.signature.symbols(name), program.texts, strict=True):
                    (folder / bundle.program_file(symbol)).write_bytes(_serialize(text))
            write_tensors(folder / bundle.CHECKS, self._checks)
            if self._weights:
                write_tensors(folder / bundle.WEIGHTS, stored)
        return user_path("path", path)


def _serialize(text: str) -> bytes:
    """StableHLO's portable form, which later releases of it promise to read. Its text has no such promise."""
    with jax_mlir.make_ir_context():
        module = jax_ir.Module.parse(text)
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        artifact: bytes = stablehlo.serialize_portable_artifact(module, stablehlo.get_current_version(), True)
    return artifact


def _deserialize(artifact: bytes) -> str:
    with jax_mlir.make_ir_context() as context:
        return str(stablehlo.deserialize_portable_artifact(context, artifact))


def sources_in(old: bundle.Bundle) -> list[Source]:
    """Everything in a bundle but its compiled code."""
    manifest, sources = old.manifest, []
    texts = {
        name: tuple(_deserialize(old.read(bundle.program_file(symbol))) for symbol in signature.symbols(name))
        for name, signature in manifest.programs.items()
    }
    read = functools.cache(old.weights.read) if old.weights else None  # Entries may share weights.
    for name, entry in manifest.entries.items():
        signature = manifest.programs[entry.program]
        case = _case_in(old, entry.check, signature) if entry.check else None
        weights = [{leaf: read(leaf) for leaf in leaves} for leaves in entry.bound if read]
        sources.append(
            Source(name, Program(signature, texts[entry.program], name), case, weights, entry.origin)
        )
    return sources


def _case_in(old: bundle.Bundle, check: Check, signature: Signature) -> Case:
    inputs = [given if isinstance(given, Sample) else old.checks.read(given.name) for given in check.inputs]
    outputs = zip(check.outputs, trees.tensors(signature.result), strict=True)
    answers = [
        Answer(
            old.checks.read(expected.name), tensor.dtype, expected.tier, expected.may_differ, expected.every
        )
        for expected, tensor in outputs
    ]
    return Case(inputs, answers)


def model_in(old: bundle.Bundle) -> ModelParts | None:
    if old.manifest.model is None:
        return None
    answers = {name: old.checks.read(name) for name in old.checks.tensors}
    files = {TOKENIZER: old.read(TOKENIZER)} if TOKENIZER in old.manifest.files else {}
    return ModelParts(old.manifest.model, answers, files)
