"""Quantized LLM inference kernels, written once in JAX and compiled ahead of time by IREE."""

import importlib
from typing import TYPE_CHECKING, Any

from quiree.runtime.arrays import DeviceArray
from quiree.runtime.checkpoint import open_checkpoint
from quiree.runtime.errors import ArgumentError, BundleError, CheckError, CompileError, Error, TargetError
from quiree.runtime.loading import load
from quiree.runtime.module import Module
from quiree.runtime.quantize import quantize_affine
from quiree.runtime.quantized import AffineWeight, QuantizedKV

__all__ = [
    "AffineWeight", "ArgumentError", "BundleError", "CheckError", "CompileError", "DeviceArray", "Error",
    "Module", "QuantizedKV", "TargetError", "compile", "example", "export_tpu", "jit", "load",
    "open_checkpoint", "ops", "quantize_affine",
]  # fmt: skip

if TYPE_CHECKING:
    from quiree import ops
    from quiree.compiler.api import compile, jit
    from quiree.compiler.exporting import export_tpu
    from quiree.compiler.user_files import example
else:

    def __getattr__(name: str) -> Any:
        """These need JAX, which a deployment may lack and which takes a second to import."""
        if name == "ops":
            return importlib.import_module("quiree.ops")
        if name in ("compile", "jit"):
            return getattr(importlib.import_module("quiree.compiler.api"), name)
        if name == "export_tpu":
            return importlib.import_module("quiree.compiler.exporting").export_tpu
        if name == "example":
            return importlib.import_module("quiree.compiler.user_files").example
        raise AttributeError(f"module 'quiree' has no attribute {name!r}")
