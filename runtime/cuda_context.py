"""Waits for other libraries' work on a CUDA device. IREE does not tell which stream is its own."""

import ctypes
import functools
from typing import Any

from quiree.runtime.errors import TargetError
from quiree.runtime.hardware import cuda_driver


def _call(name: str, *operands: Any) -> None:
    if status := getattr(cuda_driver(), name)(*operands):
        raise TargetError(f"can't wait for other libraries' work on cuda: {name} gave error {status}")


@functools.cache
def _primary_context(index: int) -> ctypes.c_void_p:
    """IREE, PyTorch and JAX all work in it."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(device), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


def synchronize(index: int) -> None:
    _call("cuCtxPushCurrent_v2", _primary_context(index))
    try:
        _call("cuCtxSynchronize")
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))
