"""Compiles programs for several variants at once, through the cache."""

import contextlib
import hashlib
import os
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from quiree.compiler import cache
from quiree.compiler.exporting import export_programs
from quiree.compiler.iree_compile import IreeFailedError
from quiree.compiler.lowering import Lowered, lower
from quiree.compiler.phases import compile_module
from quiree.compiler.tracing import Program
from quiree.runtime.errors import ArgumentError, CompileError
from quiree.runtime.manifest import Build, symbol_from
from quiree.runtime.parity import Progress
from quiree.targets import store
from quiree.targets.cuda.variant import NO_TRITON
from quiree.targets.tpu import TpuVariant
from quiree.targets.tuning import Table
from quiree.targets.variant import Variant


@dataclass(frozen=True)
class Built:
    build: Build
    vmfb: bytes
    # The contents of the build's `exports`, by file.
    artifacts: dict[str, bytes] = field(default_factory=dict)

    @property
    def files(self) -> dict[str, bytes]:
        return {self.build.file: self.vmfb, **self.artifacts}


def build_all(
    programs: Mapping[str, Program],
    variants: Sequence[Variant],
    *,
    keep_ir: Path | None = None,
    progress: Progress | None = None,
) -> list[Built]:
    """Kernels are generated here, one variant after another, while IREE compiles the earlier ones."""
    content = store.key_of(
        cache.source_version(),
        cache.jax_settings(),
        *(
            part
            for name, p in programs.items()
            for part in (name, msgspec.json.encode(p.signature).decode(), _rows_text(p.tuning), *p.texts)
        ),
    )
    keys = {v.name: store.key_of(content, v.name, _rows_text(v.tuning), *v.tools, *v.flags) for v in variants}
    done: dict[str, Built] = {}
    pending: list[tuple[Variant, Lowered, Future[bytes]]] = []
    running: dict[tuple[str, ...], Future[bytes]] = {}
    report = progress or (lambda *step: None)
    with contextlib.ExitStack() as stack:
        pool = ThreadPoolExecutor(os.cpu_count())
        stack.callback(pool.shutdown, cancel_futures=True)  # After a failure or Ctrl-C, start nothing more.
        for variant in variants:
            cached = None if keep_ir else store.get(keys[variant.name])
            if cached is not None:
                done[variant.name] = msgspec.msgpack.decode(cached, type=Built)
                continue
            report(f"kernels for {variant.name}", len(done) + len(pending), 2 * len(variants))
            stages = keep_ir and keep_ir / symbol_from(variant.name)
            lowered = lower(programs, variant, lambda name, text, stages=stages: _keep(stages, name, text))  # type: ignore[misc]
            _keep(stages, "3-linked.mlir", lowered.text.__str__)
            same_work = (lowered.text, *variant.flags)
            if same_work not in running:
                running[same_work] = pool.submit(compile_module, lowered.text, variant, stages)
            pending.append((variant, lowered, running[same_work]))
        for variant, lowered, future in pending:
            report(f"IREE for {variant.name}", len(variants) + len(done), 2 * len(variants))
            exports = export_programs(programs, variant) if isinstance(variant, TpuVariant) else None
            try:
                built = _describe(variant, lowered, future.result())
            except IreeFailedError as error:
                raise _blame(programs, variant, error) from None
            if exports:
                build = msgspec.structs.replace(built.build, choices=exports.choices, exports=exports.files)
                built = Built(build, built.vmfb, exports.contents)
            done[variant.name] = built
            store.put(keys[variant.name], msgspec.msgpack.encode(done[variant.name]))
    choices = (
        choice for built in done.values() for chosen in built.build.choices.values() for choice in chosen
    )
    if any(NO_TRITON in choice.note for choice in choices):
        warnings.warn(f"the CUDA build uses slower kernels: {NO_TRITON}", stacklevel=1)
    return [done[variant.name] for variant in variants]


def _rows_text(table: Table | None) -> str:
    return msgspec.json.encode(table and list(table.rows)).decode()


def _keep(folder: Path | None, name: str, text: Any) -> None:
    if folder:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text(), encoding="utf-8")
        except OSError as error:
            raise ArgumentError(f"can't keep the IR in {folder}: {error.strerror}") from None


def _describe(variant: Variant, lowered: Lowered, vmfb: bytes) -> Built:
    # Variants with the same code share a file.
    file = f"{variant.target}-{hashlib.sha256(vmfb).hexdigest()[:8]}.vmfb"
    layout = variant.layout.name if variant.layout else None
    return Built(Build(variant.name, variant.requires, file, lowered.choices, layout, lowered.packers), vmfb)


def _blame(programs: Mapping[str, Program], variant: Variant, error: IreeFailedError) -> CompileError:
    """IREE's messages rarely say which function failed, so this halves the module until one is left."""
    names = list(programs)
    for half in (names[: len(names) // 2], names[len(names) // 2 :]) if len(names) > 1 else ():
        fewer = {name: programs[name] for name in half}
        try:
            compile_module(lower(fewer, variant, lambda name, text: None).text, variant)
        except IreeFailedError as narrower:
            return _blame(fewer, variant, narrower)
    labels = ", ".join(programs[name].label for name in names)
    return CompileError(f"IREE can't compile {labels} for {variant.name}: {error.with_log_file()}")
