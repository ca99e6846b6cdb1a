"""A bad shape, dtype or option is refused before compiling, with what came and what would work."""

import types

import jax
import numpy as np
import pytest

import quiree
from quiree import AffineWeight, QuantizedKV, ops
from quiree.ops.draw import Draw
from quiree.ops.op import OPS
from quiree.runtime.dtypes import parse_dtype


def of(dtype, *shape):
    return np.zeros(shape, parse_dtype(dtype))


def f32(*shape):
    return of("f32", *shape)


def i32(*shape):
    return of("int32", *shape)


def packed(*shape):
    return Draw().affine(shape, "f32", 4, 64)


def empty(format, *shape):
    return QuantizedKV.empty(shape, format=format)


NORM = {"x": f32(2, 8), "weight": f32(8)}
BANK = {"experts": i32(2, 2)}
HEADS = {"q": f32(2, 4, 8), "k": f32(2, 2, 8), "v": f32(2, 2, 8), "q_norm": f32(8), "k_norm": f32(8)}
ROPE = HEADS | {"cos": f32(5, 4), "sin": f32(5, 4), "positions": i32(2)}
# For each op, a call that works.
GOOD = {
    "norm_qkv": {"x": f32(2, 8), "norm": f32(8), "weights": (f32(4, 8),)},
    "gated_linear": {"x": f32(2, 8), "gate": f32(4, 8), "up": f32(4, 8), "norm": f32(8)},
    "linear_residual": {"x": f32(2, 8), "weight": f32(4, 8), "residual": f32(2, 4), "bias": f32(4)},
    "rope_qkv": ROPE,
    "rope_cache_update": ROPE | {"slices": i32(3, 4), "kv_cache": f32(64, 4, 8), "num_slices": i32(1)},
    "linear": {"x": f32(2, 3), "weight": f32(4, 3)},
    "affine_linear": {"x": f32(2, 64), "weight": packed(4, 64)},
    "rms_norm": NORM,
    "fused_add_rms_norm": NORM | {"residual": f32(2, 8)},
    "residual_add": {"residual": f32(2, 8), "x": f32(2, 8)},
    "silu_mul": {"gate_up": f32(2, 8)},
    "split_qkv": {"x": f32(2, 8), "q_dim": 4, "kv_dim": 2},
    "transpose_head_to_token": {"x": f32(2, 3, 4)},
    "argmax_rows": {"x": f32(2, 8)},
    "qk_norm_rope": {"x": f32(2, 3, 8), "weight": f32(8), "cos": f32(5, 4), "sin": f32(5, 4), "mode": 1},
    "embedding_lookup": {"table": f32(5, 8), "ids": i32(3)},
    "to_fp8": {"x": f32(2, 8)},
    "quantize_kv_int8": {"x": f32(2, 8)},
    "quantize_kv_fp8_per_token": {"x": f32(2, 8)},
    "quantize_kv_int4": {"x": f32(2, 8)},
    "dequantize_kv_int8": {"codes": of("int8", 2, 8), "scales": f32(2)},
    "dequantize_kv_fp8_per_token": {"codes": of("fp8", 2, 8), "scales": f32(2)},
    "dequantize_kv_int4": {"codes": of("uint8", 2, 40), "scales": f32(2, 2), "zeros": f32(2, 2)},
    "quantize_tensor": {"x": f32(2, 8), "dtype": "int8"},
    "quantized_matmul": {"x": f32(2, 8), "w_q": of("int8", 4, 8), "w_scale": f32(4)},
    "gather_qmm": BANK | {"x": f32(2, 64), "weight": packed(3, 4, 64)},
    "expert_gate": BANK | {"x": f32(2, 64), "gate": packed(3, 4, 64), "up": packed(3, 4, 64)},
    "expert_reduce": BANK | {"h": f32(2, 2, 64), "down": packed(3, 4, 64), "routes": f32(2, 2)},
    "kv_cache_update": {
        "new_kv": f32(3, 2, 8),
        "slices": i32(3, 4),
        "kv_cache": f32(64, 2, 8),
        "num_slices": i32(1),
    },
    "kv_cache_append": {"cache_k": f32(2, 6, 8), "cache_v": f32(2, 6, 8), "cache_len": 0}
    | {"new_k": f32(2, 3, 8), "new_v": f32(2, 3, 8)},
    "flash_attention": {"q": f32(1, 4, 3, 8), "k": f32(1, 2, 6, 8), "v": f32(1, 2, 6, 8)},
    "ragged_paged_attention": {"q": f32(3, 4, 8), "kv_pages": f32(5, 16, 4, 8), "kv_lens": i32(2)}
    | {"page_indices": i32(2, 3), "cu_q_lens": i32(3), "num_seqs": i32(1)},
}

# For each op, changes to that call, each followed by what its error must say.
BAD = {
    "norm_qkv": [({"norm": f32(7)}, "norm has shape (7,)", "(8,)")],
    "rope_qkv": [({name: f32(2, 2, 7) for name in "qkv"}, "q has D=7", "even")],
    "rope_cache_update": [
        ({"kv_cache": f32(64, 2, 8)}, "kv_cache has shape (64, 2, 8)", "(rows, 4, 8)"),
        ({"kv_cache": of("bf16", 64, 4, 8)}, "kv_cache has dtype bf16; expected f32"),
    ],
    "linear": [({"x": f32(2, 5)}, "x has shape (2, 5)", "(..., 3)")],
    "affine_linear": [({"x": f32(2, 65)}, "x has shape (2, 65)", "K=64")],
    "rms_norm": [
        ({"weight": f32(7)}, "weight has shape (7,)", "expected (8,)"),
        ({"x": f32(0, 8)}, "no empty axis"),
        ({"eps": -1}, "eps is -1", "0 or more"),
        *(({"eps": eps}, f"eps is {eps!r}", "finite") for eps in (np.nan, 1e39, "1e-5", True)),
    ],
    "fused_add_rms_norm": [
        ({"residual": f32(1, 8)}, "residual has shape (1, 8)", "(2, 8)"),
        ({"residual": of("bf16", 2, 8)}, "residual has dtype bf16; expected f32"),
    ],
    "residual_add": [
        ({"x": f32(8)}, "x has shape (8,)", "(2, 8)"),
        ({"x": of("f16", 2, 8)}, "f16; expected f32"),
    ],
    "silu_mul": [({"gate_up": f32(2, 7)}, "7 columns", "even")],
    "split_qkv": [
        ({"kv_dim": 3}, "(2, 8)", "(..., 10)", "kv_dim=3"),
        ({"q_dim": 0}, "q_dim is 0", "positive"),
    ],
    "transpose_head_to_token": [({"x": f32(2, 3)}, "(2, 3)", "(H, T, D)")],
    "qk_norm_rope": [
        ({"mode": 4}, "mode is 4", "0, 1, 2 or 3"),
        ({"x": f32(2, 3, 7), "mode": 2}, "D=7", "even"),
        ({"weight": None}, "weight is a NoneType"),
        ({"cos": f32(5, 8)}, "cos has shape (5, 8)", "(P, 4)"),
        ({"sin": f32(4, 4)}, "sin has shape (4, 4)", "(5, 4)"),
        ({"x": f32(6, 3, 8)}, "5 rows", "6 tokens"),
        ({"pos_offset": 4}, "pos_offset is 4", "0 to 3"),
        ({"pos_offset": 2**32}, "pos_offset is 4294967296", "int32"),
        ({"pos_offset": i32(1)}, "pos_offset has shape (1,)"),
    ],
    "embedding_lookup": [
        ({"table": packed(3, 4, 64)}, "table.packed has shape (3, 4, 8)"),
        ({"dtype": "int8"}, "dtype is 'int8'", "'bf16'"),
        ({"ids": np.arange(100, dtype=np.int32)}, "ids is 5 at position 5", "0 to 4"),
    ],
    "quantize_kv_int8": [({"x": f32(2, 0)}, "(2, 0)", "no empty axis"), ({"x": i32(2, 8)}, "int32", "f32")],
    "quantize_kv_int4": [
        ({"x": f32(2, 7)}, "D=7", "even"),
        *(({"group_size": size}, f"group_size is {size}", "32, 64 or 128") for size in (0, 16, 64.0, None)),
    ],
    "dequantize_kv_int8": [
        ({"scales": f32(2, 1)}, "scales has shape (2, 1)", "expected (2,)"),
        ({"codes": of("uint8", 2, 8)}, "codes has dtype uint8; expected int8"),
        ({"dtype": "float64"}, "unknown dtype 'float64'"),
    ],
    "dequantize_kv_fp8_per_token": [({"scales": of("f16", 2)}, "scales has dtype f16; expected f32")],
    "dequantize_kv_int4": [
        ({"group_size": 32}, "scales has shape (2, 2)", "(2, 3)", "group_size=32"),
        ({"zeros": f32(2, 1)}, "zeros has shape (2, 1)", "(2, 2)"),
    ],
    "quantize_tensor": [
        ({"dtype": "f16"}, "'f16'", "'int8' or 'fp8'"),
        ({"dim": 2}, "dim is 2", "-2, -1, 0 or 1"),
    ],
    "quantized_matmul": [
        ({"x": f32(2, 9)}, "x has shape (2, 9)", "(4, 8)"),
        ({"w_scale": f32(4, 1)}, "w_scale has shape (4, 1)", "expected (4,)"),
        ({"w_q": of("uint8", 4, 8)}, "w_q has dtype uint8; expected int8 or fp8"),
        ({"x_q_dtype": "fp8"}, "x_q_dtype is fp8", "w_q has dtype int8"),
        ({"x_q_dtype": np.int8, "w_q": of("fp8", 4, 8)}, "x_q_dtype is int8", "w_q has dtype fp8"),
        ({"x_q_dtype": "bf16"}, "x_q_dtype is 'bf16'", "'int8'"),
        ({"x": f32(1, 2**17), "w_q": of("int8", 4, 2**17), "x_q_dtype": "int8"}, "K is 131072", "int32"),
        ({"blocks": (128, 128)}, "blocks is (128, 128)", "three"),
        ({"blocks": (128, 0, 128)}, "blocks is 0", "positive"),
    ],
    "gather_qmm": [
        ({"weight": packed(4, 64)}, "weight.packed has shape (4, 8)", "(E, N, words)"),
        ({"x": f32(3, 64)}, "x has shape (3, 64)", "(2, 64)"),
        ({"x": f32(2, 3, 64)}, "x has shape (2, 3, 64)", "(2, 2, 64)"),
    ],
    "expert_gate": [
        ({"up": packed(3, 5, 64)}, "up has shape (3, 5, 64)", "(3, 4, 64)"),
        ({"experts": i32(2, 4)}, "k=4", "E=3"),
        ({"activation": "relu"}, "'relu'", "'silu' or 'gelu_tanh'"),
    ],
    "expert_reduce": [
        ({"routes": f32(2)}, "routes has shape (2,)", "(2, 2)"),
        ({"h": f32(2, 64)}, "(2, 2, 64)"),
    ],
    "kv_cache_update": [
        ({"new_kv": f32(3, 4, 8)}, "new_kv has shape (3, 4, 8)", "(T, 2, 8)"),
        ({"new_kv": of("bf16", 3, 2, 8)}, "new_kv has dtype bf16; expected f32"),
        ({"kv_cache": empty("int4", 64, 2, 16)}, "new_kv has shape (3, 2, 8)", "(T, 2, 16)"),
        ({"kv_cache": empty("int8", 64, 2, 8), "new_kv": of("int8", 3, 2, 8)}, "int8; expected bf16"),
        ({"slices": i32(4, 3)}, "slices has shape (4, 3)", "(3, S)"),
        ({"num_slices": i32()}, "num_slices has shape ()", "(1,)"),
        ({"page_size": 33}, "64 rows", "page_size=33"),
        ({"page_size": 0}, "page_size is 0"),
        ({"num_slices_per_block": 0}, "num_slices_per_block is 0"),
    ],
    "kv_cache_append": [
        ({"cache_v": f32(2, 5, 8)}, "cache_v has shape (2, 5, 8)", "(2, 6, 8)"),
        ({"new_v": f32(2, 2, 8)}, "new_v has shape (2, 2, 8)", "(2, 3, 8)"),
        ({"new_v": of("f16", 2, 3, 8)}, "new_v has dtype f16; expected f32"),
        ({"new_k": f32(2, 7, 8), "new_v": f32(2, 7, 8)}, "7 positions", "6"),
        ({"cache_len": 1.0}, "cache_len is a float"),
    ],
    "flash_attention": [
        ({"q": f32(1, 3, 3, 8)}, "H=3", "Hkv=2"),
        ({"q": f32(1, 4, 3, 16)}, "k has shape (1, 2, 6, 8)", "(1, Hkv, C, 16)"),
        ({"v": f32(1, 2, 5, 8)}, "v has shape (1, 2, 5, 8)"),
        ({"sliding_window": -1}, "sliding_window is -1"),
        ({"sliding_window": i32(2)}, "sliding_window is array"),
        ({"causal": "no"}, "causal is 'no'"),
        ({"scale": np.inf}, "scale is inf"),
    ],
    "ragged_paged_attention": [
        ({"kv_pages": f32(5, 16, 3, 8)}, "3 heads", "even"),
        ({"kv_pages": f32(5, 16, 4, 16)}, "D=16", "D=8"),
        ({"kv_pages": f32(5, 16, 6, 8)}, "H=4", "Hkv=3"),
        ({"kv_pages": empty("int8", 80, 4, 8)}, "kv_pages has shape (80, 4, 8)", "page_size"),
        ({"kv_pages": empty("fp8", 5, 16, 4, 8), "v_scale": 2.0}, "v_scale", "its own scales"),
        ({"num_seqs": i32(2)}, "num_seqs has shape (2,)", "(1,)"),
        ({"kv_lens": i32(3)}, "kv_lens has shape (3,)", "S=2"),
        ({"cu_q_lens": i32(2)}, "cu_q_lens has shape (2,)", "(3,)"),
        ({"sliding_window": 0}, "sliding_window is 0", "positive"),
        ({"soft_cap": 0}, "soft_cap is 0", "positive"),
        ({"k_scale": f32(2)}, "k_scale is array", "static number"),
    ],
}


def assert_refused(function, arguments, *facts):
    with pytest.raises(quiree.Error) as caught:
        # JAX's own tracing keeps a good call from being compiled.
        jax.eval_shape(lambda: function(**arguments))
    assert isinstance(caught.value, ValueError)
    for fact in facts:
        assert fact in str(caught.value)


@pytest.mark.parametrize("op", ops.__all__)
def test_each_array_is_checked(op):
    function, good = getattr(ops, op), GOOD[op]
    jax.eval_shape(lambda: function(**good))
    for name, array in good.items():
        if isinstance(array, np.ndarray):
            wide = array.astype(np.int64 if array.dtype.kind in "iu" else np.float64)
            assert_refused(function, good | {name: wide}, f"{op}: {name} has dtype {wide.dtype}")
        if isinstance(array, np.ndarray | AffineWeight):
            assert_refused(function, good | {name: [1.0]}, f"{op}: {name} is a list")


@pytest.mark.parametrize(
    ("op", "changes", "facts"),
    [pytest.param(op, changes, facts, id=f"{op}: {facts[0]}") for op in BAD for changes, *facts in BAD[op]],
)
def test_bad_argument_is_named(op, changes, facts):
    assert_refused(getattr(ops, op), GOOD[op] | changes, f"{op}: ", *facts)


@pytest.mark.parametrize(
    ("changes", "facts"),
    [
        ({"bits": 0}, ["bits is 0", "2, 3, 4, 5, 6 or 8"]),
        ({"group_size": 0}, ["group_size is 0", "32, 64 or 128"]),
        ({"packed": of("uint32", 8, 538)}, ["K=4304", "group_size=64"]),
        ({"scales": f32(8, 3)}, ["scales has shape (8, 3)", "(8, 2)", "K=128"]),
    ],
)
def test_bad_affine_format(changes, facts):
    good = {"packed": of("uint32", 8, 16), "scales": f32(8, 2), "offsets": f32(8, 2)}
    assert_refused(AffineWeight, good | changes, *facts)


@pytest.mark.parametrize(
    ("changes", "facts"),
    [
        ({"format": "int2"}, ["format is 'int2'", "'int8', 'fp8' or 'int4'"]),
        ({"format": "fp8"}, ["codes has dtype int8; expected fp8 or uint8"]),
        ({"group_size": 64}, ["group_size is 64", "one scale a row"]),
        ({"zeros": f32(3)}, ["zeros is given", "None"]),
        ({"format": "int4", "codes": of("uint8", 3, 8), "scales": f32(3, 1)}, ["zeros is a NoneType"]),
    ],
)
def test_bad_quantized_kv(changes, facts):
    good = {"codes": of("int8", 3, 8), "scales": f32(3), "format": "int8"}
    assert_refused(QuantizedKV, good | changes, "QuantizedKV: ", *facts)


@pytest.mark.parametrize(
    ("shape", "fact"), [((4, 7), "D=7"), ((0, 8), "is 0"), (8, "shape is 8"), ((), "()")]
)
def test_bad_shape_for_an_empty_cache(shape, fact):
    assert_refused(QuantizedKV.empty, {"shape": shape, "format": "int4"}, fact)


def test_an_array_of_another_library_is_refused():
    foreign = types.SimpleNamespace(shape=(2, 8), dtype=np.dtype("float32"))
    assert_refused(ops.silu_mul, {"gate_up": foreign}, "silu_mul: ", "SimpleNamespace", "quiree.jit")


def test_reshape_keeps_rows_whole():
    assert_refused(lambda: empty("int8", 4, 8).reshape(8, 4), {}, "(8, 4)", "(..., 8)")


@pytest.mark.parametrize(
    ("op", "changes", "fact"),
    [
        ("ragged_paged_attention", {"lengths": "3"}, "like 5/40+1/17"),
        ("ragged_paged_attention", {"lengths": "1/99"}, "kv_len <= 80"),
        ("kv_cache_update", {"pattern": "sequences", "pages": 1}, "pages is 1"),
        ("kv_cache_update", {"slices": 6}, "need 7"),
        ("quantized_matmul", {"blocks": "big"}, "like 128x512x256"),
    ],
)
def test_bad_parameter_of_an_example(op, changes, fact):
    assert_refused(OPS[op].example, {"draw": Draw()} | OPS[op].cases[0] | changes, fact)
