"""Runs a build's `jax.export` artifacts on a TPU. This is the runtime's only use of JAX, and it is lazy."""

import bisect
import functools
import importlib.util
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quiree.runtime import trees
from quiree.runtime.arrays import DeviceArray
from quiree.runtime.calls import EntryPoint, Program
from quiree.runtime.devices import Device, reporting
from quiree.runtime.dtypes import U8, HostArray
from quiree.runtime.errors import TargetError
from quiree.runtime.functions import Slot
from quiree.runtime.hardware import TPU_GENERATIONS
from quiree.runtime.manifest import Build, Manifest, Signature
from quiree.runtime.module import Module
from quiree.runtime.plans import Plan
from quiree.runtime.tensor_files import TensorFile

# Gives the content of one of a build's files.
Read = Callable[[str], bytes]


@dataclass
class _Held:
    """A `DeviceArray`'s buffer. JAX's arrays never change, so a write puts another here.

    It is empty before the first write, and has fewer rows after one through `first_rows`.
    """

    array: Any = None


class Tpu(Device):
    """A device of JAX's."""

    is_queued = False
    least_spare_bytes = math.inf

    def __init__(self, device: Any, kind: str) -> None:
        self.target, self.name, self.features, self.is_software = "tpu", kind, frozenset(), False
        self.identity, self.jax_device = f"{kind}\n{device.client.platform_version}", device

    def allocate(self, size: int) -> _Held:
        return _Held()

    def place(self, array: HostArray) -> Any:
        import jax

        # JAX would go on reading the caller's memory after it returns.
        return jax.device_put(array.copy(), self.jax_device)

    def upload(self, array: HostArray, buffer: _Held) -> None:
        with reporting("a copy failed on tpu"):
            buffer.array = self.place(array)

    def download(self, buffer: _Held, array: HostArray) -> None:
        with reporting("a copy failed on tpu"):
            held = np.ascontiguousarray(() if buffer.array is None else buffer.array).reshape(-1).view(U8)
        content = np.pad(held[: array.nbytes], (0, max(array.nbytes - held.size, 0)))
        array[...] = content.view(array.dtype).reshape(array.shape)

    def values(self, array: DeviceArray) -> Any:
        import jax.numpy as jnp

        if array.buffer.array is None:
            return jnp.zeros(array.shape, array.dtype, device=self.jax_device)
        return _with_rows(array.buffer.array, array.shape[0]) if array.shape else array.buffer.array


def _with_rows(array: Any, rows: int) -> Any:
    """Cut, or padded with zeros."""
    import jax.numpy as jnp

    if len(array) < rows:
        return jnp.pad(array, [(0, rows - len(array))] + [(0, 0)] * (array.ndim - 1))
    return array if len(array) == rows else array[:rows]


@functools.cache
def attached() -> Sequence[Tpu]:
    """This process's TPUs. JAX reaches them through libtpu, so without that it is not even imported."""
    if not all(map(importlib.util.find_spec, ("jax", "libtpu"))):
        return ()
    import jax

    try:
        return [Tpu(device, device.device_kind) for device in jax.local_devices(backend="tpu")]
    except RuntimeError:
        return ()


def tpu_for(variant: str, index: int) -> Tpu | None:
    """None where JAX sees no TPU. Raises a `TargetError` where it sees some, but not this one."""
    found = attached()
    if not found:
        return None
    if index >= len(found):
        raise TargetError(f"there is no tpu://{index}; this machine has {len(found)}, numbered from 0")
    generation = variant.partition(":")[2]
    if generation and found[index].name not in TPU_GENERATIONS.get(generation, ()):
        raise TargetError(f"{variant} is for another generation than this {found[index].name}")
    return found[index]


class _ExportedProgram(Program):
    """A `Program` whose functions are artifacts. It checks its arguments like any other."""

    device: Tpu

    def __init__(self, device: Tpu, artifacts: Sequence[bytes], signature: Signature) -> None:
        import jax

        self.device, self.signature, self.layout = device, signature, None
        leaves = [
            (parameter, name, tensor)
            for parameter in signature.parameters
            for name, tensor in trees.named_leaves(trees.stand_in(parameter.tree), parameter.name)
        ]
        self.names, self.leaves = [name for _, name, _ in leaves], [Slot(tensor) for *_, tensor in leaves]
        self.is_rows = [parameter.rows for parameter, *_ in leaves]
        self.donated = [at for at, (parameter, *_) in enumerate(leaves) if parameter.donated]
        self.results = list(map(Slot, trees.tensors(signature.result)))
        donated, here = (
            tuple(signature.aliases.values()),
            jax.sharding.SingleDeviceSharding(device.jax_device),
        )
        with reporting("can't load the program on tpu"):
            self._calls = [
                jax.jit(jax.export.deserialize(bytearray(a)).call, donate_argnums=donated, out_shardings=here)
                for a in artifacts
            ]

    def run(self, plan: Plan, leaves: list[Any], rows: int, outs: Sequence[Any] | None) -> list[Any]:
        results = []
        for index, slot in enumerate(self.results):
            leaf = self.signature.aliases.get(index)
            if leaf is not None:
                leaves[leaf] = self._donated(plan, leaves[leaf], self.leaves[leaf])
                results.append(leaves[leaf])
            else:
                tensor = slot.tensor.with_rows(rows) if self.signature.buckets else slot.tensor
                results.append(DeviceArray.empty(self.device, tensor) if outs is None else outs[index])
        plan.do(self._fill, results, leaves, rows)
        return results

    def _fill(self, results: Sequence[Any], leaves: Sequence[Any], rows: int) -> None:
        import jax

        with reporting("a call failed on tpu"):
            arrays = [
                self.device.values(v) if type(v) is DeviceArray else self.device.place(v) for v in leaves
            ]
            values = self._in_buckets(arrays, rows) if self.signature.buckets else self._calls[0](*arrays)
            for result, value in zip(results, jax.block_until_ready(values), strict=True):
                if type(result) is DeviceArray:
                    result.buffer.array = value
                else:
                    result[...] = value

    def _in_buckets(self, arrays: Sequence[Any], rows: int) -> list[Any]:
        import jax.numpy as jnp

        buckets, aliases, parts = self.signature.buckets, self.signature.aliases, []
        for start in range(0, rows, buckets[-1]):
            count = min(rows - start, buckets[-1])
            at = bisect.bisect_left(buckets, count)
            inputs = [
                _with_rows(array[start : start + count], buckets[at]) if cut else array
                for array, cut in zip(arrays, self.is_rows, strict=True)
            ]
            parts.append(
                [r if leaf in aliases else r[:count] for leaf, r in enumerate(self._calls[at](*inputs))]
            )
        return parts[0] if len(parts) == 1 else [jnp.concatenate(p) for p in zip(*parts, strict=True)]


@dataclass(frozen=True)
class _Artifacts:
    device: Tpu
    read: Read


class _ExportedModule(Module):
    def __init__(self, manifest: Manifest, build: Build, artifacts: _Artifacts, weights: Any) -> None:
        self._manifest, self._build, self._weights, self._artifacts = manifest, build, weights, artifacts
        self._executable = artifacts  # type: ignore[assignment]  # `put` reads only its device.
        self._programs, self._entries = {}, {}

    def _open(self, name: str) -> EntryPoint:
        entry = self._manifest.entries.get(name)
        if entry is not None and entry.program not in self._programs:
            signature = self._manifest.programs[entry.program]
            files = [self._build.exports[symbol] for symbol in signature.symbols(entry.program)]
            contents = list(map(self._artifacts.read, files))
            self._programs[entry.program] = _ExportedProgram(self._artifacts.device, contents, signature)
        return super()._open(name)


def module_on(
    device: Device, manifest: Manifest, build: Build, read: Read, weights: TensorFile | None = None
) -> Module:
    """A TPU runs the build's artifacts, and any other device its VMFB."""
    if isinstance(device, Tpu):
        return _ExportedModule(manifest, build, _Artifacts(device, read), weights)
    return Module(manifest, build, read(build.file), device, weights)
