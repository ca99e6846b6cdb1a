"""Builds a kernel's executable, and calls it from a JAX function."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from iree.compiler import ir

from quiree.runtime.trees import Tensor
from quiree.targets.builder.emit import Backend, at_entry, building, emit
from quiree.targets.builder.memory import Buffer, unit_type

# The custom call that the compiler turns into a dispatch, and the stand-in for its symbol.
DISPATCH = "quiree.dispatch"
UNNAMED = "unnamed_kernel"
_MAX_WORKGROUPS = 65535
# IREE's CUDA, ROCm and Metal drivers refuse to load an executable with more.
MAX_BINDINGS = 16
# IREE wants to be told of one shape, and makes no use of this one. The runtime checks the real ones.
_USES_MATRICES = """attributes {
    iree.spirv.coopmatrix.type = [f16, f32], iree.spirv.coopmatrix.shape = array<i64: 16, 16, 16>}"""


class TooManyBindingsError(Exception):
    """The compiler takes this as a kernel's refusal of the call."""


@dataclass(frozen=True)
class Cores:
    """A CPU grid: `per_core` workgroups for each core of the running machine, and at most `items`."""

    items: int
    per_core: int = 1

    def count_region(self) -> str:
        return f"""
          %known, %cores = hal.device.query<%device : !hal.device> key("hal.dispatch" :: "concurrency")
              : i1, i32 = 1 : i32
          %count = arith.index_cast %cores : i32 to index
          %per_core = arith.constant {self.per_core} : index
          %items = arith.constant {self.items} : index
          %wanted = arith.muli %count, %per_core : index
          %x = arith.minui %wanted, %items : index
          %y = arith.constant 1 : index
          %z = arith.constant 1 : index"""

    @property
    def threads(self) -> int:
        return 1


@dataclass(frozen=True)
class Blocks:
    """A GPU grid: up to three counts of workgroups, each of `threads` threads."""

    counts: tuple[int, ...]
    threads: int
    # Otherwise NVIDIA's assembler may spill a few, to fit one more workgroup on a multiprocessor.
    all_registers: bool = False
    # For a kernel with cooperative matrices, the threads that Vulkan must put in a subgroup.
    subgroup_size: int | None = None

    def count_region(self) -> str:
        if max(self.counts) > _MAX_WORKGROUPS:
            raise ValueError(f"a grid of {self.counts} exceeds Vulkan's {_MAX_WORKGROUPS} on one axis")
        counts = zip("xyz", (*self.counts, 1, 1), strict=False)
        return "\n".join(f"%{axis} = arith.constant {count} : index" for axis, count in counts)


def launch(
    name: str,
    backend: Backend,
    grid: Cores | Blocks,
    body: Callable[..., None],
    inputs: Sequence[Any],
    outputs: Sequence[Tensor] = (),
    updated: Sequence[Any] = (),
) -> list[jax.Array]:
    """Runs `body(*inputs, *updated, *outputs)` on buffers, and returns `updated`, then `outputs`.

    An input may be None, and the body then gets None. `updated` arrays are changed in place.
    """
    distinct = {id(array): array for array in inputs if array is not None}
    arrays = [*distinct.values(), *updated]
    bindings = [Tensor.of(array.shape, array.dtype) for array in arrays] + list(outputs)
    read_only = len(distinct)
    if backend in ("llvmgpu", "rocdl") and len(bindings) > MAX_BINDINGS:
        raise TooManyBindingsError(
            f"{name} takes {len(bindings)} arrays, and the driver passes {MAX_BINDINGS}"
        )

    def fill(buffers: list[Buffer]) -> None:
        bound = dict(zip(distinct, buffers, strict=False))
        body(*(bound.get(id(array)) for array in inputs), *buffers[read_only:])

    source = _executable(backend, grid, bindings, read_only, fill)
    return dispatch(name, source, arrays, outputs, len(updated))


def dispatch(
    name: str, source: str, arrays: Sequence[Any], outputs: Sequence[Tensor], updated: int, constants: int = 0
) -> list[jax.Array]:
    """Calls the executable `UNNAMED` in `source`, which changes the last `updated` of `arrays` in place.

    It also gets so many `constants`, all zero.
    """
    symbol = f"{name}_{hashlib.sha256(source.encode()).hexdigest()[:10]}"
    read_only = len(arrays) - updated
    results = [*arrays[read_only:], *outputs]
    call = jax.ffi.ffi_call(
        DISPATCH,
        [jax.ShapeDtypeStruct(result.shape, _signed(result.dtype)) for result in results],
        input_output_aliases={read_only + index: index for index in range(updated)},
    )
    signed = [jax.lax.bitcast_convert_type(array, _signed(array.dtype)) for array in arrays]
    source = source.replace(UNNAMED, symbol)
    raw = call(*signed, name=name, symbol=symbol, source=source, updated=updated, constants=constants)
    return [
        jax.lax.bitcast_convert_type(array, result.dtype) for array, result in zip(raw, results, strict=True)
    ]


def _signed(dtype: Any) -> Any:
    """IREE can't dispatch on a tensor of unsigned integers."""
    return np.dtype(f"i{dtype.itemsize}") if dtype.kind == "u" else dtype


@functools.cache
def mlir_context() -> Any:
    context = ir.Context()
    context.load_all_available_dialects()
    return context


def _executable(
    backend: Backend,
    grid: Cores | Blocks,
    bindings: Sequence[Tensor],
    read_only: int,
    fill: Callable[[list[Buffer]], None],
) -> str:
    """A `hal.executable.source`: chained dispatches of a `stream.executable` fail under SPIR-V."""
    access = ["ReadOnly|Indirect"] * read_only + ["Indirect"] * (len(bindings) - read_only)
    listed = ", ".join(f'#hal.pipeline.binding<storage_buffer, "{flags}">' for flags in access)
    layout = f"#hal.pipeline.layout<bindings = [{listed}], flags = Indirect>"
    unspilled = backend == "llvmgpu" and isinstance(grid, Blocks) and grid.all_registers
    hint = "nvvm.minctasm = 1 : i32," if unspilled else ""
    size = grid.subgroup_size if isinstance(grid, Blocks) else None
    subgroups, matrices = (f" subgroup_size = {size}", _USES_MATRICES) if size else ("", "")
    with mlir_context(), ir.Location.unknown():
        module = ir.Module.parse(f"""
          hal.executable.source private @{UNNAMED} {{
            hal.executable.export public @{UNNAMED} ordinal(0) layout({layout})
                count(%device: !hal.device) -> (index, index, index) {{
              {grid.count_region()}
              hal.return %x, %y, %z : index, index, index
            }} {matrices}
            builtin.module {{
              func.func @{UNNAMED}() attributes {{{hint} translation_info = #iree_codegen.translation_info<
                  pipeline = #iree_codegen.no_pipeline
                  workgroup_size = [{grid.threads}, 1, 1]{subgroups}>}} {{ return }}
            }}
          }}""")
        function = (
            module.body.operations[0].regions[0].blocks[0].operations[1].regions[0].blocks[0].operations[0]
        )
        with building(backend, function.regions[0].blocks[0]):
            fill([_bind(layout, number, tensor, backend) for number, tensor in enumerate(bindings)])
        module.operation.verify()
        return str(module.body.operations[0].get_asm(use_local_scope=True, assume_verified=True))


def _bind(layout: str, number: int, tensor: Tensor, backend: Backend) -> Buffer:
    @functools.cache
    def memref(unit: int) -> Any:
        shape = f"{max(tensor.nbytes // unit, 1)}x{unit_type(unit)}"
        with at_entry():
            return emit(
                "hal.interface.binding.subspan",
                result=ir.Type.parse(f"memref<{shape}, #hal.descriptor_type<storage_buffer>>"),
                layout=layout,
                binding=f"{number} : index",
                alignment=f"{tensor.dtype.itemsize if backend == 'cpu' else 16} : index",
                operandSegmentSizes="array<i32: 0, 0>",
            )

    return Buffer(memref, tensor.size, tensor.dtype)
