"""Arrays on a device, and host arrays from the libraries that users have."""

import contextlib
import mmap
import sys
from typing import Any

import numpy as np
from iree import runtime as rt

from quiree.runtime import dlpack, queues
from quiree.runtime.checks import check_array, check_dtype, check_shape
from quiree.runtime.devices import DLPACK_HOST, DLPACK_NONE, Device, Host, open_device, reporting
from quiree.runtime.dtypes import (
    BF16,
    BOOL,
    F16,
    F32,
    FP8,
    I8,
    I16,
    I32,
    SHORT_NAMES,
    U8,
    U16,
    U32,
    DType,
    HostArray,
)
from quiree.runtime.errors import ArgumentError
from quiree.runtime.quantized import AffineWeight
from quiree.runtime.spares import Lease
from quiree.runtime.trees import Record, Tensor

_ELEMENT_TYPES = {
    dtype: int(getattr(rt.HalElementType, name))
    for dtype, name in {
        BF16: "BFLOAT_16", F16: "FLOAT_16", F32: "FLOAT_32", FP8: "FLOAT_8_E4M3_FN", BOOL: "BOOL_8",
        I8: "SINT_8", I16: "SINT_16", I32: "SINT_32", U8: "UINT_8", U16: "UINT_16", U32: "UINT_32",
    }.items()
}  # fmt: skip


class DeviceArray:
    """An array in a device's memory. `np.asarray` copies its present contents to the host."""

    __slots__ = (
        "_host",
        "_lease",
        "_view",
        "buffer",
        "capacity",
        "device",
        "dtype",
        "known",
        "shape",
        "shared",
        "span",
    )

    def __init__(
        self, device: Device, shape: tuple[int, ...], dtype: DType, capacity: int, buffer: Any = None
    ) -> None:
        """`capacity`, in bytes, may exceed what the shape needs, to hold the rest of a token bucket."""
        self.device, self.shape, self.dtype, self.capacity = device, shape, dtype, capacity
        self.buffer = device.allocate(capacity) if buffer is None else buffer
        # The host's copy of indices that came from it, so that guards can read them.
        self.known: HostArray | None = None
        # Once another library has it through DLPack: its addresses, and on the CPU its memory.
        self.span: range | None = None
        self.shared: HostArray | None = None
        self._view: Any = None
        self._host: HostArray | None = None
        self._lease: Lease | None = None

    @classmethod
    def leased(cls, device: Device, shape: tuple[int, ...], dtype: DType, capacity: int) -> "DeviceArray":
        """Its buffer may have been a dropped array's, and passes to another once this one is dropped."""
        if capacity < device.least_spare_bytes:
            return cls(device, shape, dtype, capacity)
        array = cls(device, shape, dtype, capacity, device.spares.take(capacity))
        array._lease = Lease(device.spares, capacity, array.buffer)
        return array

    @classmethod
    def empty(cls, device: Device, tensor: Tensor) -> "DeviceArray":
        return cls(device, tensor.shape, tensor.dtype, tensor.nbytes)

    @classmethod
    def reserve(cls, device: Device, tensor: Tensor) -> "DeviceArray":
        """Like `empty`, but on the CPU it takes memory only as it is written, a small page at a time."""
        if not isinstance(device, Host) or sys.platform != "linux":
            return cls.empty(device, tensor)
        with reporting(f"can't reserve {tensor.nbytes} bytes on {device.target}"):
            try:
                memory = mmap.mmap(-1, max(tensor.nbytes, 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            except OSError as error:
                raise MemoryError(error.strerror) from None
        with contextlib.suppress(OSError):  # Linux may be built without huge pages.
            memory.madvise(mmap.MADV_NOHUGEPAGE)
        content = np.frombuffer(memory, U8)
        array = cls(device, tensor.shape, tensor.dtype, tensor.nbytes, device.borrow(content))
        array._host = content[: tensor.nbytes].view(tensor.dtype).reshape(tensor.shape)
        return array

    @classmethod
    def borrow(cls, device: Device, value: Any, name: str) -> "DeviceArray":
        """Over the memory of another library's array, for which `dlpack.is_on` holds."""
        tensor = Tensor.of(getattr(value, "shape", ()), check_dtype(name, value, *SHORT_NAMES))
        if not tensor.nbytes:
            return cls.empty(device, tensor)
        buffer, span = dlpack.borrow(value, name, tensor.nbytes, device)
        array = cls(device, tensor.shape, tensor.dtype, tensor.nbytes, buffer)
        array._share(span)
        device.await_borrowers()
        return array

    def first_rows(self, rows: int) -> "DeviceArray":
        """An array over the same memory, which is valid while this one lives."""
        part = DeviceArray(self.device, (rows, *self.shape[1:]), self.dtype, self.capacity, self.buffer)
        part._lease = self._lease
        return part

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return Tensor.of(self.shape, self.dtype).nbytes

    def __repr__(self) -> str:
        return f"DeviceArray({Tensor.of(self.shape, self.dtype)} on {self.device.target})"

    def view(self, shape: tuple[int, ...]) -> Any:
        """IREE's handle on this buffer as an array of `shape`."""
        if shape != self.shape:
            return rt.HalBufferView(self.buffer, shape, _ELEMENT_TYPES[self.dtype])
        if self._view is None:
            self._view = rt.HalBufferView(self.buffer, shape, _ELEMENT_TYPES[self.dtype])
        return self._view

    def write(self, values: Any) -> None:
        """Replaces the contents with a host array's, of the same shape and dtype."""
        array = to_host(values, "values")
        check_shape("values", array, *self.shape)
        check_dtype("values", array, self.dtype)
        self._end_lease()  # In a queue, the copy may be put off until after the array is dropped.
        self.fill_from(array)
        if self.dtype == I32:
            self.known = array.copy() if self.span is None else self.shared

    def fill_from(self, array: HostArray) -> None:
        """Overwrites the first rows, unchecked."""
        if not self.device.shares_host_memory:
            queues.settle(array)
            self.device.upload(array, self.buffer)
        elif array.shape == self.shape:
            self._mapped()[...] = array
        else:
            self._mapped()[: len(array)] = array

    def read_into(self, array: HostArray) -> None:
        """Copies the first rows out, unchecked. In a queue, a GPU's arrive at the wait."""
        if not self.device.shares_host_memory:
            self.device.download(self.buffer, array)
        else:
            array[...] = self._mapped() if array.shape == self.shape else self._mapped()[: len(array)]

    def _mapped(self) -> HostArray:
        if self._host is None:
            self._host = self.buffer.map().asarray(self.shape, self.dtype)
        return self._host

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        if copy is False:
            raise ArgumentError("a DeviceArray converts by copying; DLPack shares its memory on the CPU")
        array = np.empty(self.shape, self.dtype)
        self.read_into(array)
        queues.settle(array)
        return array if dtype is None else array.astype(dtype, copy=False)

    def copy(self) -> "DeviceArray":
        """Another array on the same device."""
        other = DeviceArray(self.device, self.shape, self.dtype, self.nbytes)
        if self.nbytes:
            self.device.copy(self.buffer, 0, other.buffer, 0, self.nbytes)
        return other

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_HOST if self.device.dlpack == DLPACK_NONE else self.device.dlpack

    def __dlpack__(self, *, copy: bool | None = None, dl_device: Any = None, **options: Any) -> Any:
        """Shares the memory on the CPU and on CUDA. Other devices give a copy on the host."""
        device, wanted = self.device, tuple(dl_device or self.__dlpack_device__())
        if wanted == device.dlpack:
            source = self.copy() if copy else self
            device.finish()
        elif wanted != DLPACK_HOST:
            raise BufferError(f"an array on {device.target} can't move to DLPack's device {wanted}")
        elif copy is False:
            raise BufferError(f"an array on {device.target} reaches the host only as a copy")
        else:
            source = DeviceArray(open_device("cpu"), self.shape, self.dtype, self.nbytes)
            self.read_into(source._mapped())
            queues.settle(source._mapped())
        try:
            capsule = source.device.hal.create_dlpack_capsule(source.view(self.shape), *wanted)
        except ValueError:
            raise BufferError(f"DLPack can't carry {SHORT_NAMES[self.dtype]} here; use np.asarray") from None
        source._share(dlpack.addresses(capsule, self.nbytes))
        return capsule

    def _end_lease(self) -> None:
        if self._lease:
            self._lease.spares = None

    def _share(self, span: range) -> None:
        self._end_lease()
        self.span, self.device.has_borrowers = span, True
        self.shared = self._mapped() if self.device.shares_host_memory else None
        self.known = None if self.known is None else self.shared


class PackedWeight(AffineWeight):
    """An `AffineWeight` in the layout of one variant's kernels. Its three arrays are shapes only."""

    data: Any
    layout: str
    record: Record

    @classmethod
    def of(cls, record: Record, layout: str, data: Any) -> "PackedWeight":
        weight = cls.unchecked(record.items, record.static)
        vars(weight).update(data=data, layout=layout, record=record)
        return weight


def to_host(value: Any, name: str) -> HostArray:
    """A NumPy array over a NumPy, JAX or PyTorch one."""
    check_array(name, value)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        if value.device.type != "cpu":
            raise ArgumentError(f"{name} is on {value.device}; expected it on the host or the call's device")
        dtype = check_dtype(name, value, *SHORT_NAMES)
        same_size = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[dtype.itemsize]
        array: HostArray = value.detach().view(same_size).numpy().view(dtype)
        return array
    if not hasattr(value, "__array__"):
        raise ArgumentError(f"{name} is a {type(value).__name__}, which holds no values; expected an array")
    try:
        return np.asarray(value)
    except RuntimeError as error:  # JAX deletes an array that was donated to it.
        raise ArgumentError(f"{name} can't be read: {error}") from None
