"""Quantized LLM inference kernels, written once in JAX and compiled ahead of time by IREE."""

import importlib
from typing import TYPE_CHECKING, Any

from quiree.runtime.arrays import DeviceArray
from quiree.runtime.checkpoint import open_checkpoint
from quiree.runtime.errors import (
    ArgumentError,
    BundleError,
    CheckError,
    CompileError,
    Error,
    OutOfContextError,
    OutOfPagesError,
    TargetError,
)
from quiree.runtime.loading import load
from quiree.runtime.model import Completion, Model, load_model
from quiree.runtime.module import Module
from quiree.runtime.quantize import quantize_affine
from quiree.runtime.quantized import AffineWeight, QuantizedKV
from quiree.runtime.queues import Queue
from quiree.runtime.steps import Chunk

__all__ = [
    "AffineWeight", "ArgumentError", "BundleError", "CheckError", "Chunk", "CompileError", "Completion",
    "DeviceArray", "Error", "Model", "Module", "OutOfContextError", "OutOfPagesError", "QuantizedKV",
    "Queue", "TargetError", "compile", "compile_model", "example", "export_tpu", "jit", "load", "load_model",
    "open_checkpoint", "ops", "quantize_affine",
]  # fmt: skip

if TYPE_CHECKING:
    from quiree import ops
    from quiree.compiler.api import compile, jit
    from quiree.compiler.exporting import export_tpu
    from quiree.compiler.models import compile_model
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
        if name == "compile_model":
            return importlib.import_module("quiree.compiler.models").compile_model
        if name == "example":
            return importlib.import_module("quiree.compiler.user_files").example
        raise AttributeError(f"module 'quiree' has no attribute {name!r}")
