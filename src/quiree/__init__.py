"""Quantized LLM inference kernels, written once in JAX and compiled ahead of time by IREE."""

from quiree.runtime.checkpoint import open_checkpoint
from quiree.runtime.errors import Error
from quiree.runtime.quantize import quantize_affine
from quiree.runtime.quantized import AffineWeight, QuantizedKV

__all__ = ["AffineWeight", "Error", "QuantizedKV", "open_checkpoint", "quantize_affine"]
