"""Asks Vulkan which cooperative matrices a device multiplies. IREE reports only how many kinds there are."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

_LOADER = {"win32": "vulkan-1.dll", "darwin": "libvulkan.1.dylib"}.get(sys.platform, "libvulkan.so.1")
_VULKAN_1_3 = 1 << 22 | 3 << 12

# VkStructureType.
_APPLICATION, _INSTANCE, _MATRIX = 0, 1, 1000506001
# VkComponentTypeKHR of both factors, the addend and the result.
_FACTORS = {(0, 0, 1, 1): "f16", (3, 3, 5, 5): "int8"}
_SUBGROUP_SCOPE = 3
# VkPhysicalDeviceProperties fits in this, and has the name at this offset.
_PROPERTIES_BYTES, _NAME_AT = 4096, 20

_Word, _Pointer = ctypes.c_uint32, ctypes.c_void_p


class _Application(ctypes.Structure):
    _fields_ = (
        ("type", _Word), ("next", _Pointer), ("name", _Pointer), ("version", _Word),
        ("engine", _Pointer), ("engine_version", _Word), ("api", _Word),
    )  # fmt: skip


class _Instance(ctypes.Structure):
    _fields_ = (
        ("type", _Word), ("next", _Pointer), ("flags", _Word), ("application", _Pointer),
        ("layer_count", _Word), ("layers", _Pointer), ("extension_count", _Word), ("extensions", _Pointer),
    )  # fmt: skip


class _Matrix(ctypes.Structure):
    _fields_ = (
        ("type", _Word), ("next", _Pointer), ("sizes", _Word * 3), ("components", _Word * 4),
        ("saturates", _Word), ("scope", _Word),
    )  # fmt: skip


def _listed(enumerate_: Callable[..., int], owner: Any, blank: Any) -> list[Any]:
    """Vulkan's way with lists: one call for the count, and another for the items."""
    count = _Word()
    if enumerate_(owner, ctypes.byref(count), None):
        return []
    items = (type(blank) * count.value)(*[blank] * count.value)
    return [] if enumerate_(owner, ctypes.byref(count), items) else list(items[: count.value])


def matrix_features(name: str) -> frozenset[str]:
    """Such as `matrix16x16x32_int8`, for the device of this name, which must have the extension."""
    try:
        vulkan = ctypes.CDLL(_LOADER)
    except OSError:  # IREE may have found a loader elsewhere.
        return frozenset()
    application, instance = _Application(type=_APPLICATION, api=_VULKAN_1_3), _Pointer()
    wanted = _Instance(type=_INSTANCE, application=ctypes.addressof(application))
    if vulkan.vkCreateInstance(ctypes.byref(wanted), None, ctypes.byref(instance)):
        return frozenset()
    try:
        vulkan.vkGetInstanceProcAddr.restype = ctypes.CFUNCTYPE(ctypes.c_int, _Pointer, _Pointer, _Pointer)
        matrices_of = vulkan.vkGetInstanceProcAddr(
            instance, b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        )
        for device in map(_Pointer, _listed(vulkan.vkEnumeratePhysicalDevices, instance, _Pointer())):
            properties = ctypes.create_string_buffer(_PROPERTIES_BYTES)
            vulkan.vkGetPhysicalDeviceProperties(device, properties)
            if matrices_of and properties.raw[_NAME_AT:].startswith(name.encode() + b"\0"):
                return frozenset(
                    "matrix{}x{}x{}_{}".format(*matrix.sizes, factors)
                    for matrix in _listed(matrices_of, device, _Matrix(type=_MATRIX))
                    if (factors := _FACTORS.get(tuple(matrix.components)))
                    and (matrix.scope, matrix.saturates) == (_SUBGROUP_SCOPE, 0)
                )
        return frozenset()
    finally:
        vulkan.vkDestroyInstance(instance, None)
