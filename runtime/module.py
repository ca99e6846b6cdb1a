"""A build loaded on a device."""

import functools
from collections.abc import Iterator
from typing import Any

from quiree.runtime import arguments, declarations, dlpack, trees
from quiree.runtime.arrays import DeviceArray, PackedWeight, to_host
from quiree.runtime.calls import EntryPoint, Program, packing_program
from quiree.runtime.devices import Device
from quiree.runtime.errors import ArgumentError, about, unknown_name
from quiree.runtime.functions import Executable
from quiree.runtime.manifest import Build, Manifest
from quiree.runtime.quantized import AffineWeight, Quantized
from quiree.runtime.tensor_files import TensorFile


class UnknownEntryError(ArgumentError, AttributeError):
    """So that `hasattr` works on a module."""


class Module:
    """Its entries are attributes, and items for names that are not identifiers."""

    def __init__(
        self, manifest: Manifest, build: Build, vmfb: bytes, device: Device, weights: TensorFile | None = None
    ) -> None:
        self._manifest, self._build, self._weights = manifest, build, weights
        self._executable = Executable(vmfb, device)
        declarations.check_symbols(self._executable, build)
        self._programs: dict[str, Program] = {}
        self._entries: dict[str, EntryPoint] = {}

    @property
    def target(self) -> str:
        """The variant that was loaded, such as `cpu:avx512`."""
        return self._build.variant

    def __iter__(self) -> Iterator[str]:
        return iter(self._manifest.entries)

    def __getitem__(self, name: str) -> EntryPoint:
        if name not in self._entries:
            self._entries[name] = self._open(name)
        return self._entries[name]

    def __getattr__(self, name: str) -> EntryPoint:
        if name.startswith("__"):
            raise AttributeError(name)
        entry = vars(self)[name] = self[name]
        return entry

    def put(self, value: Any) -> Any:
        """Copies arrays to the device, in the same structure, and repacks weights for its kernels."""
        with about("put"):
            return self._put(value, "value")

    def _put(self, value: Any, name: str) -> Any:
        device = self._executable.device
        if isinstance(value, PackedWeight):
            if value.data.device is not device or value.layout != self._build.layout:
                raise ArgumentError(
                    f"{name} was repacked for another target or variant; put the weight that it came from"
                )
            return value
        if isinstance(value, DeviceArray) and value.device is device:
            return value
        if isinstance(value, AffineWeight) and self._build.layout:
            return self._pack(value, name, self._build.layout)
        parts = trees.children(value, name)
        if parts is not None:
            return trees.with_parts(value, [self._put(part, part_name) for part_name, part in parts])
        if not isinstance(value, DeviceArray) and dlpack.is_on(value, device):
            return DeviceArray.borrow(device, value, name).copy()
        array = to_host(arguments.scalar_array(value, name), name)
        tensor = trees.describe(array, name)
        assert isinstance(tensor, trees.Tensor)
        placed = DeviceArray.empty(device, tensor)
        placed.write(array)
        return placed

    def _pack(self, weight: AffineWeight, name: str, layout: str) -> PackedWeight:
        record = trees.describe(weight, name)
        packer = next((packer for packer in self._build.packers if packer.weight == record), None)
        if packer is None:
            taken = " or ".join(trees.show(packer.weight) for packer in self._build.packers) or "none"
            raise ArgumentError(
                f"{name} is {trees.show(record)}; the weights that this module takes are {taken}"
            )
        program = packing_program(self._executable, self._build, packer)
        declarations.check_program(program, self._build)
        return PackedWeight.of(packer.weight, layout, EntryPoint(name, program)(*weight.arrays()))

    def _open(self, name: str) -> EntryPoint:
        entry = self._manifest.entries.get(name)
        if entry is None:
            raise UnknownEntryError(str(unknown_name("entry", name, self)))
        signature = self._manifest.programs[entry.program]
        if entry.program not in self._programs:
            program = Program(self._executable, self._build, entry.program, signature)
            declarations.check_program(program, self._build)
            self._programs[entry.program] = program
        bound = []
        for parameter, leaves in zip(signature.parameters[-len(entry.bound) :], entry.bound, strict=False):
            bound.append(self._held(trees.unflatten(parameter.tree, leaves)))
        return EntryPoint(name, self._programs[entry.program], bound)

    def _held(self, names: Any) -> Any:
        """The bundle's weights, in the structure of their names. Entries share one copy of each."""
        if not isinstance(names, str | Quantized):
            parts = trees.children(names, "weights") or ()
            return trees.with_parts(names, [self._held(part) for _, part in parts])
        key = tuple(trees.leaves(names))
        if key not in self._resident:
            assert self._weights is not None
            arrays = [self._weights.read(name) for name in key]
            self._resident[key] = self.put(
                arrays[0] if isinstance(names, str) else trees.with_parts(names, arrays)
            )
        return self._resident[key]

    @functools.cached_property
    def _resident(self) -> dict[tuple[str, ...], Any]:
        return {}
