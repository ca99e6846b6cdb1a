"""Shares a device's memory with other libraries, through DLPack's capsules."""

import ctypes
import sys
from typing import Any

from quiree.runtime.devices import ALIGNMENT, DLPACK_HOST, Device, failure
from quiree.runtime.errors import ArgumentError

# DLPack's number for CUDA's default stream.
_DEFAULT_STREAM = 1

_contents = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def addresses(capsule: Any, nbytes: int) -> range:
    """Those of a tensor that has no offset and no gaps. Its pointer is the capsule's first field."""
    start = _contents(capsule, b"dltensor")[0]
    return range(start, start + nbytes)


def is_on(value: Any, device: Device) -> bool:
    """Whether it is another library's array in the device's memory. NumPy reads most of those on the host."""
    if not hasattr(value, "__dlpack_device__") or (
        device.dlpack == DLPACK_HOST and hasattr(value, "__array__")
    ):
        return False
    try:
        return tuple(value.__dlpack_device__()) == device.dlpack
    except (BufferError, ValueError):  # It is on several devices, or on one that DLPack does not know.
        return False


def borrow(value: Any, name: str, nbytes: int, device: Device) -> tuple[Any, range]:
    """A buffer over the array's own memory, which it keeps alive, and its addresses."""
    torch = sys.modules.get("torch")
    value = value.detach() if torch is not None and isinstance(value, torch.Tensor) else value
    try:
        with device.current():  # PyTorch shares only the current GPU's tensors.
            capsule = value.__dlpack__(stream=None if device.dlpack == DLPACK_HOST else _DEFAULT_STREAM)
        span = addresses(capsule, nbytes)
        if span.start % ALIGNMENT:
            raise ValueError(f"it starts {span.start % ALIGNMENT} bytes past a multiple of {ALIGNMENT}")
        buffer = device.hal.from_dlpack_capsule(capsule).get_buffer()
    except (BufferError, RuntimeError, ValueError) as error:
        cause = failure(f"{name} can't be shared through DLPack", error)
        raise ArgumentError(f"{cause}; expected a whole, contiguous array of any dtype but fp8") from None
    return buffer, span
