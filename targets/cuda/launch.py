"""Compiles a Triton kernel ahead of time, through the disk cache, and calls it from a JAX function."""

import functools
from dataclasses import dataclass, replace
from importlib import resources
from typing import Any

import jax
import msgspec
from iree.compiler import ir

from quiree.runtime.trees import Tensor
from quiree.targets import store
from quiree.targets.builder.launch import MAX_BINDINGS, UNNAMED, dispatch, mlir_context
from quiree.targets.cuda.variant import CudaVariant
from quiree.targets.variant import SlowerError

_MAX_GRID = (2**31 - 1, 65535, 65535)
# IREE passes the bindings and then the constants. Two of those stand in for Triton's two scratch pointers.
_UNUSED_CONSTANTS = 2


@dataclass(frozen=True)
class Launch:
    """`kernel(*arguments, constants)`, where `kernel` is a module under `device` and a function in it.

    Arguments are arrays, None, and tuples of those. At their end, a `Tensor` stands for each output.
    """

    kernel: str
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]
    constants: Any
    warps: int = 4
    # The tiles that a loop has in flight.
    stages: int = 1
    # Otherwise NVIDIA's assembler may spill a few, to fit one more workgroup on a multiprocessor.
    all_registers: bool = False

    @property
    def name(self) -> str:
        return self.kernel.partition(".")[2]


class Ptx(msgspec.Struct, frozen=True):
    text: str
    shared_bytes: int


def run(variant: CudaVariant, launch: Launch) -> list[jax.Array]:
    if any(count > most for count, most in zip(launch.grid, _MAX_GRID, strict=True)):
        raise SlowerError(f"a grid of {launch.grid} tiles is more than CUDA launches")
    leaves = jax.tree.leaves(launch.arguments)
    assert len(leaves) <= MAX_BINDINGS
    outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    arrays = leaves[: len(leaves) - len(outputs)]
    source = _executable(launch, compiled(variant, launch), len(arrays), len(leaves))
    return dispatch(launch.name, source, arrays, outputs, updated=0, constants=_UNUSED_CONSTANTS)


def compiled(variant: CudaVariant, launch: Launch) -> Ptx:
    """With fewer stages, if that is what fits shared memory."""
    types = jax.tree.map(lambda array: Tensor.of((), array.dtype), launch.arguments)
    options = {
        "num_warps": launch.warps,
        "num_stages": launch.stages,
        "ptx_version": variant.ptx_version,
        "enable_fp_fusion": False,
        "maxnreg": 255 if launch.all_registers else None,
    }
    request = launch.kernel, types, launch.constants, variant.capability, options
    key = store.key_of(*variant.tools, _device_code(), repr(request))
    if (kept := store.get(key)) is None:
        from quiree.targets.cuda.device.compiling import compile_to_ptx

        kept = msgspec.msgpack.encode(Ptx(*compile_to_ptx(*request)))
        store.put(key, kept)
    ptx = msgspec.msgpack.decode(kept, type=Ptx)
    if ptx.shared_bytes <= variant.shared_bytes:
        return ptx
    if launch.stages == 1:
        raise SlowerError(f"its tiles need {ptx.shared_bytes} bytes of shared memory")
    return compiled(variant, replace(launch, stages=launch.stages - 1))


@functools.cache
def _device_code() -> str:
    files = sorted((resources.files(__package__) / "device").iterdir(), key=lambda file: file.name)
    return store.key_of(*(file.read_text(encoding="utf-8") for file in files if file.name.endswith(".py")))


def _executable(launch: Launch, ptx: Ptx, read_only: int, bindings: int) -> str:
    access = [", ReadOnly"] * read_only + [""] * (bindings - read_only)
    listed = ", ".join(f"#hal.pipeline.binding<storage_buffer{flags}>" for flags in access)
    text = ir.StringAttr.get(ptx.text.replace(launch.name, UNNAMED), mlir_context())
    counts = "\n".join(
        f"%{axis} = arith.constant {count} : index" for axis, count in zip("xyz", launch.grid, strict=True)
    )
    return f"""
      hal.executable.source private @{UNNAMED} <objects = <{{
        #hal.executable.target<"cuda", "cuda-nvptx-fb"> = [
          #hal.executable.object<{{path = "{UNNAMED}.ptx", data = {text}}}>]}}>> {{
        hal.executable.export public @{UNNAMED} ordinal(0)
            layout(#hal.pipeline.layout<constants = {_UNUSED_CONSTANTS}, bindings = [{listed}]>)
            count(%device: !hal.device) -> (index, index, index) {{
          {counts}
          hal.return %x, %y, %z : index, index, index
        }} <workgroup_size = [{32 * launch.warps} : index, 1 : index, 1 : index],
            workgroup_local_memory = {ptx.shared_bytes}>
      }}"""
