"""A CUDA device's context. IREE sets it only on the thread that opens the device, and hides its stream."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from quiree.runtime.errors import TargetError
from quiree.runtime.hardware import cuda_driver


def _call(name: str, *operands: Any) -> None:
    if status := getattr(cuda_driver(), name)(*operands):
        raise TargetError(f"can't use the cuda device: {name} gave error {status}")


@functools.cache
def _primary_context(index: int) -> ctypes.c_void_p:
    """IREE, PyTorch and JAX all work in it."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(device), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


@contextmanager
def current(index: int) -> Iterator[None]:
    """A thread that had no context keeps this one, so that it can also free what it allocated."""
    own, before = _primary_context(index), ctypes.c_void_p()
    _call("cuCtxGetCurrent", ctypes.byref(before))
    if before.value != own.value:
        _call("cuCtxSetCurrent", own)
    try:
        yield
    finally:
        if before.value not in (None, own.value):
            _call("cuCtxSetCurrent", before)


def synchronize(index: int) -> None:
    """Waits for every library's work."""
    with current(index):
        _call("cuCtxSynchronize")
