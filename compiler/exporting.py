"""Makes `jax.export` artifacts for TPUs: StableHLO in which each marked op calls its Pallas kernel."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from jax._src import config
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from quiree.compiler.selection import specs_of
from quiree.compiler.stablehlo import Use, replace, spec_of, terminator_of, usual_promotion
from quiree.compiler.tracing import Program
from quiree.runtime.errors import ArgumentError, about, explaining
from quiree.runtime.hardware import TPU_GENERATIONS
from quiree.runtime.manifest import Choice
from quiree.targets.catalog import resolve
from quiree.targets.tpu import TpuVariant
from quiree.targets.variant import DeclinedError, Site


@dataclasses.dataclass
class Exports:
    """By function: its artifact's file and its kernels. By file: the artifact."""

    files: dict[str, str] = dataclasses.field(default_factory=dict)
    choices: dict[str, tuple[Choice, ...]] = dataclasses.field(default_factory=dict)
    contents: dict[str, bytes] = dataclasses.field(default_factory=dict)


def export_programs(programs: Mapping[str, Program], variant: TpuVariant) -> Exports:
    """An artifact takes the leaves of its arguments, and returns those of its result."""
    exports = Exports()
    for name, program in programs.items():
        for symbol, text in zip(program.signature.symbols(name), program.texts, strict=True):
            with _lowering():
                module = ir.Module.parse(text)
                exported, exports.choices[symbol] = _with_kernels(_stand_in(module, variant), module, variant)
            content = bytes(exported.serialize())
            exports.files[symbol] = f"tpu-{hashlib.sha256(content).hexdigest()[:16]}.jaxexport"
            exports.contents[exports.files[symbol]] = content
    return exports


def export_tpu(function: Callable[..., Any], *examples: Any, target: str) -> jax.export.Exported:
    """The function with its Pallas kernels, for one generation such as "tpu:v6e". It needs no TPU.

    examples: arrays or `jax.ShapeDtypeStruct`s, whose shardings may be on an `AbstractMesh`.
    Over several devices, an op gets its kernel where it has a `mesh` or stands inside a `shard_map`.
    """
    with about("export_tpu"):
        variant, *others = resolve([target])
        if others or not isinstance(variant, TpuVariant):
            names = ", ".join(f"tpu:{generation}" for generation in TPU_GENERATIONS)
            raise ArgumentError(f"target is {target!r}; expected one of {names}")
        return export_function(function, examples, variant)


def export_function(
    function: Callable[..., Any], examples: Sequence[Any], variant: TpuVariant
) -> jax.export.Exported:
    with explaining("JAX can't export the function"), usual_promotion():
        jitted = function if isinstance(function, jax.stages.Wrapped) else jax.jit(function)
        portable = jax.export.export(jitted, platforms=[variant.platform])(*examples)
    with _lowering():
        return _with_kernels(portable, portable.mlir_module(serialized=False), variant)[0]


@contextmanager
def _lowering() -> Iterator[None]:
    """Mosaic would keep this machine's paths in each kernel, as source locations."""
    with (
        config.traceback_in_locations_limit(0),
        mlir.make_ir_context(),
        ir.Location.unknown(),
        usual_promotion(),
    ):
        yield


def _stand_in(module: Any, variant: TpuVariant) -> jax.export.Exported:
    """An artifact with the signature of the module's `main`, since JAX can't export StableHLO itself."""
    body = ir.SymbolTable(module.operation)["main"].regions[0].blocks[0]
    results = list(map(spec_of, terminator_of(body).operands))

    def main(*leaves: Any) -> list[jax.Array]:
        return [jnp.zeros(result.shape, result.dtype) for result in results]

    export = jax.export.export(jax.jit(main, keep_unused=True), platforms=[variant.platform])
    return export(*map(spec_of, body.arguments))


def _with_kernels(
    like: jax.export.Exported, module: Any, variant: TpuVariant
) -> tuple[jax.export.Exported, tuple[Choice, ...]]:
    splicer = _Splicer(module, variant)
    splicer.visit(splicer.symbols["main"], on_one_device=like.nr_devices == 1)
    passmanager.PassManager.parse("builtin.module(symbol-dce,strip-debuginfo)").run(module.operation)
    # As JAX does, so that a TPU runtime that is a few weeks older reads it.
    version = stablehlo.get_version_from_compatibility_requirement(
        stablehlo.StablehloCompatibilityRequirement.WEEK_4
    )
    serialized = stablehlo.serialize_portable_artifact(module, version, True)
    return dataclasses.replace(like, mlir_module_serialized=serialized), tuple(dict.fromkeys(splicer.choices))


class _Splicer:
    """Replaces the marked ops that `main` reaches. XLA itself expands those that are left."""

    def __init__(self, module: Any, variant: TpuVariant) -> None:
        self.symbols, self.choices = ir.SymbolTable(module.operation), list[Choice]()
        self._module, self._variant = (
            module,
            dataclasses.replace(variant, interpret=variant.platform != "tpu"),
        )
        self._visited: set[str] = set()
        self._kernels: dict[tuple[str, str], tuple[str | None, Choice]] = {}

    def visit(self, operation: Any, on_one_device: bool) -> None:
        """XLA can't partition a kernel, so one goes only where the code is that of a single device."""
        operation = operation.operation
        use = Use.of(operation)
        if use and on_one_device and self._splice(use):
            return
        for name in ("callee", "decomposition"):
            if name in operation.attributes and operation.attributes[name].value not in self._visited:
                self._visited.add(operation.attributes[name].value)
                self.visit(self.symbols[operation.attributes[name].value], on_one_device)
        for block in (block for region in operation.regions for block in region.blocks):
            for inner in list(block.operations):
                self.visit(inner, on_one_device or operation.name == "sdy.manual_computation")

    def _splice(self, use: Use) -> bool:
        key = use.op.name, use.text
        if key not in self._kernels:
            self._kernels[key] = self._add_kernel(use)
        symbol, choice = self._kernels[key]
        self.choices.append(choice)
        if symbol is not None:
            types, callee = [value.type for value in use.operation.results], ir.FlatSymbolRefAttr.get(symbol)
            with ir.InsertionPoint(use.operation):
                call = ir.Operation.create("func.call", types, use.values, {"callee": callee})
            replace(use.operation, list(call.results))
        return symbol is not None

    def _add_kernel(self, use: Use) -> tuple[str | None, Choice]:
        name, variant, note = use.op.name, self._variant, "this target has no kernel for it"
        device = jax.sharding.AbstractDevice(TPU_GENERATIONS[variant.generation][0], 1, "tpu")
        for kernel in variant.kernels(name):
            function = jax.jit(functools.partial(kernel, Site(variant), **use.call.options), keep_unused=True)
            try:
                with jax.sharding.use_abstract_mesh(
                    jax.sharding.AbstractMesh((), (), abstract_device=device)
                ):
                    export = jax.export.export(function, platforms=[variant.platform])
                    lowered = export(*specs_of(use.call.operands)).mlir_module(serialized=False)
            except DeclinedError as reason:
                note = str(reason)
                continue
            names = tuple(re.findall(r'kernel_name = "(\w+)"', str(lowered)))
            return mlir.merge_mlir_modules(self._module, name, lowered, self.symbols), Choice(name, names)
        return None, Choice(name, (), note)
