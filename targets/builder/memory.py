"""Flat buffers. Loads widen to 32 bits, and stores round or truncate to the buffer's dtype."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from iree.compiler import ir

from quiree.runtime.dtypes import F32, I32, U32, DType, is_float
from quiree.runtime.integers import ceil_div
from quiree.targets.builder.control import when
from quiree.targets.builder.emit import INDEX, at_entry, emit, ir_type, on_cpu
from quiree.targets.builder.floats import narrow, widen
from quiree.targets.builder.values import Index, Operand, Value, as_index, constant, stack

# The widest access that a GPU thread can make.
_WIDEST_BYTES = 16
_LINE_BYTES = 64


def _unsigned(itemsize: int) -> DType:
    return np.dtype(f"u{itemsize}")


def unit_type(unit_bytes: int) -> Any:
    """The element of a memref that is accessed `unit_bytes` at a time."""
    return ir_type(_unsigned(min(unit_bytes, 4)), max(unit_bytes // 4, 1))


class Buffer:
    """`size` elements of `dtype`. On a GPU, an access of several lanes must start at a multiple of them."""

    def __init__(
        self, memref: Callable[[int], Any], size: int, dtype: DType, unit: int | None = None
    ) -> None:
        self._memref, self.size, self.dtype, self._fixed_unit = memref, size, dtype, unit

    def view(self, dtype: DType) -> "Buffer":
        """The same bytes as another dtype. Scratch can be viewed only at its own element size."""
        return Buffer(
            self._memref, self.size * self.dtype.itemsize // dtype.itemsize, dtype, self._fixed_unit
        )

    def __getitem__(self, at: Index) -> Value:
        return self.load(at)

    def __setitem__(self, at: Index, value: Operand) -> None:
        self.store(at, value)

    @property
    def loaded_dtype(self) -> DType:
        return F32 if is_float(self.dtype) else I32 if self.dtype.kind == "i" else U32

    def load(self, at: Index, lanes: int = 1, *, count: Index | None = None, offset: int = 0) -> Value:
        """With `count`, on the CPU only, later lanes are not read and come back as zero.

        It reads at `at + offset`. On a GPU, loads that differ only in `offset` share one address.
        """
        bits = (
            self._load_vector(at + offset, lanes, count) if on_cpu() else self._load_units(at, lanes, offset)
        )
        if is_float(self.dtype):
            return widen(bits.to(U32), self.dtype)
        if self.dtype.kind != "i" or bits.dtype.itemsize == self.dtype.itemsize:
            return (bits.bitcast(self.dtype) if self.dtype.kind == "i" else bits).to(self.loaded_dtype)
        spare = 32 - 8 * self.dtype.itemsize
        return bits.bitcast(I32) << spare >> spare

    def store(self, at: Index, value: Operand, *, count: Index | None = None) -> None:
        """With `count`, on the CPU only, later lanes are not written."""
        bits = self._bits_of(value)
        if on_cpu():
            self._store_vector(at, bits.to(_unsigned(self.dtype.itemsize)), count)
        else:
            self._store_units(at, bits.to(U32))

    def stream(self, at: Index, value: Value) -> None:
        """On x86, a store that passes the caches by where its address allows. `end_streams` must follow.

        It saves reading each line before it is overwritten, and pays only for whole lines.
        """
        bits = self._bits_of(value).to(_unsigned(self.dtype.itemsize))
        alignment = math.gcd(bits.lanes * self.dtype.itemsize, 32)
        if alignment < 16:
            return self._store_vector(at, bits, None)
        address = self._address(at, self.dtype.itemsize)
        base = Value([emit("memref.extract_aligned_pointer_as_index", address[:1], ir_type(INDEX))], INDEX)
        aligned = ((base + at * self.dtype.itemsize) % alignment).equals(0)
        with when(aligned):
            emit("vector.store", [*bits.parts, *address], nontemporal="true", alignment=f"{alignment} : i64")
        with when(~aligned):
            self._store_vector(at, bits, None)

    def prefetch(self, at: Index, count: int = 1, *, level: int = 1) -> None:
        """Asks the CPU to bring elements into that level of cache. They may lie outside the buffer."""
        flags = {"isWrite": "false", "isDataCache": "true", "localityHint": f"{4 - level} : i32"}
        for line in range(0, count, _LINE_BYTES // self.dtype.itemsize):
            emit("memref.prefetch", self._address(at + line, self.dtype.itemsize), **flags)

    def _bits_of(self, value: Operand) -> Value:
        if not isinstance(value, Value):
            value = constant(value, self.loaded_dtype)
        if is_float(self.dtype) != (value.dtype == F32):
            raise TypeError(
                f"a value of {value.dtype} can't be stored as {self.dtype}; convert it with .to()"
            )
        return narrow(value, self.dtype) if is_float(self.dtype) else value

    def _address(self, at: Index, unit: int) -> list[Any]:
        return [self._memref(unit), as_index(at).parts[0]]

    def _load_vector(self, at: Index, lanes: int, count: Index | None) -> Value:
        raw, address = _unsigned(self.dtype.itemsize), self._address(at, self.dtype.itemsize)
        name = "memref.load" if lanes == 1 else "vector.load"
        if count is not None:
            name = "vector.maskedload"
            address += _first_lanes(count, lanes).parts + constant(0, raw, lanes).parts
        return Value([emit(name, address, ir_type(raw, lanes))], raw, lanes)

    def _store_vector(self, at: Index, bits: Value, count: Index | None) -> None:
        address = self._address(at, self.dtype.itemsize)
        if count is None:
            emit("memref.store" if bits.lanes == 1 else "vector.store", [*bits.parts, *address])
        else:
            emit("vector.maskedstore", [*address, *_first_lanes(count, bits.lanes).parts, *bits.parts])

    def _units(self, at: Index, lanes: int, offset: int = 0) -> tuple[int, list[list[Any]]]:
        """The bytes of each access that a GPU thread makes for these lanes, and their addresses."""
        itemsize = self.dtype.itemsize
        unit = self._fixed_unit or math.gcd(lanes * itemsize, _WIDEST_BYTES)
        if lanes * itemsize % unit:
            raise TypeError(f"this scratch is accessed {unit // itemsize} lanes at a time, not {lanes}")
        first = as_index(at) // (unit // itemsize) + offset // (unit // itemsize)
        return unit, [self._address(first + step, unit) for step in range(lanes * itemsize // unit)]

    def _load_units(self, at: Index, lanes: int, offset: int) -> Value:
        (unit, addresses), width = self._units(at, lanes, offset), 8 * self.dtype.itemsize
        words = []
        for address in addresses:
            loaded = Value(
                [emit("memref.load", address, unit_type(unit))], _unsigned(min(unit, 4)), max(unit // 4, 1)
            )
            words += [loaded[word].to(U32) for word in range(loaded.lanes)]
        shifts = range(0, 8 * min(unit, 4), width)
        return stack(
            [word >> shift & 2**width - 1 if len(shifts) > 1 else word for word in words for shift in shifts]
        )

    def _store_units(self, at: Index, bits: Value) -> None:
        (unit, addresses), width = self._units(at, bits.lanes), 8 * self.dtype.itemsize
        fields = iter([bits[lane] & 2**width - 1 if width < 32 else bits[lane] for lane in range(bits.lanes)])
        for address in addresses:
            words = [
                functools.reduce(
                    operator.or_, [next(fields) << shift for shift in range(0, 8 * min(unit, 4), width)]
                )
                for _ in range(max(unit // 4, 1))
            ]
            parts = [word.to(_unsigned(min(unit, 4))).parts[0] for word in words]
            whole = emit("vector.from_elements", parts, unit_type(unit)) if unit > 4 else parts[0]
            emit("memref.store", [whole, *address])


def _first_lanes(count: Index, lanes: int) -> Value:
    return constant(range(lanes), I32) < count


def end_streams() -> None:
    """Makes what `Buffer.stream` wrote visible to other cores before anything that is written later."""
    sizes = {"op_bundle_sizes": "array<i32>", "operandSegmentSizes": "array<i32: 0, 0>"}
    emit("llvm.call_intrinsic", intrin='"llvm.x86.sse.sfence"', **sizes)


def scratch(size: int, dtype: DType = F32, *, lanes: int = 1) -> Buffer:
    """Uninitialised memory for one workgroup: the stack on a CPU, shared memory on a GPU.

    A GPU accesses it `lanes` elements at a time, or a multiple of that.
    """
    unit = dtype.itemsize * (1 if on_cpu() else lanes)
    space = "" if on_cpu() else ", #gpu.address_space<workgroup>"
    memref_type = ir.Type.parse(f"memref<{ceil_div(size * dtype.itemsize, unit)}x{unit_type(unit)}{space}>")
    with at_entry():
        name, alignment = ("memref.alloca", 64) if on_cpu() else ("memref.alloc", _WIDEST_BYTES)
        memref = emit(
            name, (), memref_type, alignment=f"{alignment} : i64", operandSegmentSizes="array<i32: 0, 0>"
        )
    return Buffer(lambda _: memref, size, dtype, unit)
