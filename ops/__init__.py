"""The ops: ordinary JAX functions that quiree's compiler gives tuned kernels."""

from quiree.runtime.errors import needs_extra

with needs_extra("compile", "quiree.ops"):
    from quiree.ops.affine import affine_linear
    from quiree.ops.argmax import argmax_rows
    from quiree.ops.attention_contiguous import flash_attention
    from quiree.ops.attention_paged import ragged_paged_attention
    from quiree.ops.dense import linear
    from quiree.ops.elementwise import residual_add, silu_mul
    from quiree.ops.embedding import embedding_lookup
    from quiree.ops.experts import expert_gate, expert_reduce, gather_qmm
    from quiree.ops.fused import gated_linear, linear_residual, norm_qkv
    from quiree.ops.kv_cache import kv_cache_append, kv_cache_update
    from quiree.ops.kv_quantization import (
        dequantize_kv_fp8_per_token,
        dequantize_kv_int4,
        dequantize_kv_int8,
        quantize_kv_fp8_per_token,
        quantize_kv_int4,
        quantize_kv_int8,
        to_fp8,
    )
    from quiree.ops.layout import split_qkv, transpose_head_to_token
    from quiree.ops.norms import fused_add_rms_norm, rms_norm
    from quiree.ops.rope import qk_norm_rope, rope_qkv
    from quiree.ops.rope_cache import rope_cache_update
    from quiree.ops.w8a8 import quantize_tensor, quantized_matmul

__all__ = [
    "affine_linear",
    "argmax_rows",
    "dequantize_kv_fp8_per_token",
    "dequantize_kv_int4",
    "dequantize_kv_int8",
    "embedding_lookup",
    "expert_gate",
    "expert_reduce",
    "flash_attention",
    "fused_add_rms_norm",
    "gated_linear",
    "gather_qmm",
    "kv_cache_append",
    "kv_cache_update",
    "linear",
    "linear_residual",
    "norm_qkv",
    "qk_norm_rope",
    "quantize_kv_fp8_per_token",
    "quantize_kv_int4",
    "quantize_kv_int8",
    "quantize_tensor",
    "quantized_matmul",
    "ragged_paged_attention",
    "residual_add",
    "rms_norm",
    "rope_cache_update",
    "rope_qkv",
    "silu_mul",
    "split_qkv",
    "to_fp8",
    "transpose_head_to_token",
]
