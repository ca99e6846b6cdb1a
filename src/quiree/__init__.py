"""Quantized LLM inference kernels, written once in JAX and compiled ahead of time by IREE."""

from quiree.runtime.errors import Error
from quiree.runtime.quantized import AffineWeight, QuantizedKV

__all__ = ["AffineWeight", "Error", "QuantizedKV"]
