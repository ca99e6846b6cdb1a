"""`quiree.compile` and `quiree.jit`."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from quiree.compiler import entries
from quiree.compiler.building import build_all
from quiree.compiler.bundling import Compiled
from quiree.compiler.tracing import Program, parameter_names, trace
from quiree.compiler.tuning_files import with_tuning
from quiree.runtime import arguments, trees
from quiree.runtime.arrays import DeviceArray, PackedWeight
from quiree.runtime.bundle import IREE_VERSION
from quiree.runtime.calls import EntryPoint
from quiree.runtime.devices import Device
from quiree.runtime.errors import ArgumentError, about
from quiree.runtime.files import PathLike
from quiree.runtime.manifest import FORMAT, Entry, Manifest, symbol_from
from quiree.runtime.module import Module
from quiree.runtime.quantized import AffineWeight, Quantized
from quiree.runtime.tpu import module_on
from quiree.targets.catalog import first_that_runs, resolve
from quiree.targets.variant import Variant

Positions = int | Sequence[int]


def compile(
    function: Callable[..., Any],
    *examples: Any,
    targets: str | Iterable[str] = "cpu",
    name: str | None = None,
    donate: Positions = (),
    buckets: Sequence[int] = (),
    rows: Positions = 0,
    keep_ir: PathLike | None = None,
    tuning: PathLike | None = None,
) -> Compiled:
    """Compiles a JAX function ahead of time, for arguments like `examples`: arrays or their shapes.

    donate: the positions of arguments that the function may update in place.
    buckets: token counts to compile. With them, the entry takes any count. The function must treat
    the rows of the arguments at `rows` independently, and give each result that same first axis.
    keep_ir: a folder for the IR of every stage.
    tuning: a file that `quiree tune` wrote.
    """
    variants = with_tuning(resolve(targets), tuning)
    source = entries.from_function(function, examples, name=name, donate=donate, buckets=buckets, rows=rows)
    return Compiled([source], variants, keep_ir=keep_ir)


class Jitted:
    """A function that compiles itself once for each structure and shape of its arguments."""

    def __init__(
        self, function: Callable[..., Any], target: str, tuning: PathLike | None = None, **options: Any
    ) -> None:
        functools.update_wrapper(self, function)
        self._function, self._options, self._name = function, options, entries.function_name(function)
        variant, self._device = first_that_runs(target)
        (self._variant,) = with_tuning([variant], tuning)
        self._entries: dict[Any, EntryPoint] = {}
        self._putters: dict[Any, Module] = {}
        self._compiling = threading.Lock()

    def __call__(self, /, *values: Any, out: Any = None, **named: Any) -> Any:
        values = self._in_order(values, named) if named else values
        entry = self._entries.get(tuple(map(_shape_key, values)))
        if entry is None and out is None and any(isinstance(v, Tracer) for v in jax.tree.leaves(values)):
            return self._function(*values)
        return (entry or self._entry(values))(*values, out=out)

    def prepare(self, /, *values: Any, out: Any = None, **named: Any) -> Callable[[], Any]:
        values = self._in_order(values, named)
        return self._entry(values).prepare(*values, out=out)

    def _in_order(self, values: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        with about(self._name):
            if unplaced := _without_position(self._function, values, named):
                raise ArgumentError(
                    f"can't pass {', '.join(unplaced)} by name, as an option or after an argument that is "
                    "left out; fix such values with functools.partial before compiling"
                )
            names = parameter_names(self._function, len(values) + len(named))
            return arguments.in_order(names, values, named)

    def put(self, value: Any) -> Any:
        """Like a module's `put`. The result suits every function on the same variant."""
        with about("put"):
            arrays = trees.map_leaves(arguments.scalar_array, value, "value", whole=AffineWeight)
            weights = {
                trees.show(part): trees.stand_in(part)
                for _, part in trees.records_and_tensors(trees.describe(arrays), "value")
                if trees.is_affine(part)
            }
        key = tuple(weights)
        if key not in self._putters:
            takes_weights = {"flag": trees.Tensor((), "int32"), "weights": list(weights.values())}
            self._putters[key] = self._module("put", lambda flag, weights: flag, takes_weights)
        return self._putters[key].put(value)

    def _entry(self, values: tuple[Any, ...]) -> EntryPoint:
        key = tuple(map(_shape_key, values))
        if key not in self._entries:
            with self._compiling, about(self._name):
                if key not in self._entries:
                    self._entries[key] = self._compile(values)
        return self._entries[key]

    def _compile(self, values: tuple[Any, ...]) -> EntryPoint:
        names = parameter_names(self._function, len(values))
        examples = dict(zip(names, values, strict=True))
        return self._module(self._name, self._function, examples, **self._options)[self._name]

    def _module(
        self, name: str, function: Callable[..., Any], examples: dict[str, Any], **options: Any
    ) -> Module:
        return load_programs([trace(name, function, examples, **options)], self._variant, self._device)


def load_programs(programs: Sequence[Program], variant: Variant, device: Device) -> Module:
    """Compiles and loads, with no bundle in between. Each entry has its program's label for a name."""
    symbols = {f"{symbol_from(program.label)}_{number}": program for number, program in enumerate(programs)}
    (built,) = build_all(symbols, [variant])
    signatures = {symbol: program.signature for symbol, program in symbols.items()}
    named = {program.label: Entry(symbol) for symbol, program in symbols.items()}
    manifest = Manifest(FORMAT, IREE_VERSION, signatures, named, (built.build,))
    return module_on(device, manifest, built.build, built.files.__getitem__)


def jit(
    function: Callable[..., Any],
    *,
    target: str = "cpu",
    donate: Positions = (),
    tuning: PathLike | None = None,
) -> Jitted:
    """Compiles `function` for `target` at its first call with each shape, through a cache on disk.

    donate: the positions of arguments that the function may update in place.
    tuning: a file that `quiree tune` wrote.
    """
    return Jitted(function, target, tuning, donate=donate)


def _without_position(
    function: Callable[..., Any], values: Sequence[Any], named: dict[str, Any]
) -> list[str]:
    with contextlib.suppress(TypeError, ValueError):  # Other mistakes have messages of their own.
        return list(inspect.signature(function).bind(*values, **named).kwargs)
    return []


def _shape_key(value: Any) -> Any:
    if type(value) is DeviceArray or type(value) is np.ndarray:  # The usual ones, first for speed.
        return value.shape, value.dtype, False
    if type(value) is PackedWeight:
        return value.record.items, value.bits, value.group_size
    if isinstance(value, Quantized):
        return *value.static().values(), *map(_shape_key, value.arrays())
    if hasattr(value, "shape"):
        return value.shape, getattr(value, "dtype", None), isinstance(value, Tracer)
    if isinstance(value, tuple | list):
        return type(value), *map(_shape_key, value)
    if isinstance(value, dict):
        return type(value), *((key, _shape_key(item)) for key, item in value.items())
    return type(value)
