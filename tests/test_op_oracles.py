"""The references against other libraries and stated bounds, and the ops working together."""

import jax
import numpy as np
import pytest

from quiree import QuantizedKV, ops
from quiree.ops.draw import Draw
from quiree.ops.kv_quantization import reference_codes, reference_decode, reference_quantize, reference_steps
from quiree.ops.op import OPS
from quiree.runtime.compare import Answer, compare
from quiree.runtime.dtypes import F32, FP8
from quiree.runtime.quantized import BITS, KV_FORMATS
from requirements import require_oracle
from spec_examples import QUICK_COMPILE


@pytest.fixture(scope="module")
def mx():
    require_oracle("mlx")
    import mlx.core

    return mlx.core


def example(op, **parameters):
    """The arrays of an f32 example, and its reference's answer."""
    made = OPS[op].example(Draw(1), dtype="f32", **parameters)
    return *made.arrays.values(), OPS[op].reference(*made.arrays.values(), **made.options)


def assert_near(reference, actual):
    verdict = compare(Answer.of(reference, F32), np.array(actual))
    assert verdict.problem is None, verdict


def test_fp8_rounding_is_that_of_ml_dtypes():
    values = np.arange(0x7F, dtype=np.uint8).view(FP8).astype(F32)
    ties = (values[1:] + values[:-1]) / 2
    x = np.concatenate([values, ties, np.nextafter(ties, F32.type(0)), np.nextafter(ties, F32.type(448))])
    x = np.concatenate([x, -x])
    assert reference_codes(x, "fp8").tobytes() == x.astype(FP8).tobytes()


@pytest.mark.parametrize("format", KV_FORMATS)
def test_round_trip_error_is_within_half_a_step(format):
    x = Draw().uniform((200, 32), F32) * np.logspace(-20, 20, 200, dtype=F32)[:, None]
    parts = reference_quantize(x, format, 64 if format == "int4" else None)
    cache = QuantizedKV(*(part.choices[0] for part in parts), format=format)
    scales = cache.scales.reshape(-1, 1)
    bound = np.maximum(np.abs(x) / 16, scales * 2**-10) if format == "fp8" else scales / 2
    assert (np.abs(reference_decode(cache) - x) <= bound + 2e-4 * scales).all()


def test_slack_is_two_ulps_of_a_scale_and_one_step_at_a_tie():
    codes, scales = reference_quantize(np.float32([[127, 2.5, 2.49995, 2.4995, -3]]), "int8")
    assert [sorted(set(column)) for column in codes.choices[:, 0].T] == [[127], [2, 3], [2, 3], [2], [-3]]
    assert sorted(scales.choices[:, 0]) == [1 - 2**-23, 1 - 2**-24, 1, 1 + 2**-23, 1 + 2**-22]


@pytest.mark.parametrize("format", ["int8", "fp8"])
def test_division_is_not_a_product_with_a_reciprocal(format):
    x = Draw().uniform((2000, 64), "bf16")
    codes, scales = jax.jit(lambda x: ops.quantize_tensor(x, dtype=format))(x)
    steps, true_scales, _ = reference_steps(x, format)
    assert np.array_equal(scales, true_scales)
    assert np.asarray(codes).tobytes() == reference_codes(steps.astype(F32), format).tobytes()


@pytest.mark.parametrize("bits", BITS)
def test_gather_qmm_and_embedding_are_those_of_mlx(mx, bits):
    x, weight, experts, answer = example("gather_qmm", tokens=5, k=128, n=8, experts=4, top_k=3, bits=bits)
    arrays = map(mx.array, (x[:, None, None], *weight.arrays()))
    assert_near(
        answer, mx.gather_qmm(*arrays, rhs_indices=mx.array(experts), group_size=64, bits=bits)[:, :, 0]
    )
    table, ids, answer = example("embedding_lookup", tokens=5, vocabulary=9, dim=128, bits=bits)
    assert_near(
        answer, mx.dequantize(*map(mx.array, table.arrays()), group_size=64, bits=bits)[mx.array(ids)]
    )


@pytest.mark.parametrize("mode", [1, 2, 3])
def test_norm_and_rope_are_those_of_mlx(mx, mode):
    x, weight, *_, answer = example("qk_norm_rope", tokens=3, heads=2, head_dim=16, mode=mode, pos_offset=5)
    heads = mx.array(x).swapaxes(0, 1)[None]
    heads = mx.fast.rms_norm(heads, mx.array(weight), 1e-5) if mode == 1 else heads
    assert_near(answer, mx.fast.rope(heads, 16, traditional=mode == 3, base=10000.0, scale=1.0, offset=5)[0])


@pytest.mark.parametrize("window", [None, 5])
def test_attention_is_that_of_jax(window):
    *arrays, _, _, answer = example(
        "flash_attention", tokens=70, heads=6, kv_heads=2, head_dim=8, sliding_window=window
    )

    def attend(q, k, v):
        return jax.nn.dot_product_attention(
            q, k, v, is_causal=True, local_window_size=window and (window - 1, 0)
        )

    result = jax.jit(attend, compiler_options=QUICK_COMPILE)(*(array.swapaxes(1, 2) for array in arrays))
    assert_near(answer, np.asarray(result).swapaxes(1, 2))


@pytest.mark.parametrize("format", KV_FORMATS)
def test_attention_reads_what_an_update_wrote_in_place(format):
    draw, empty = Draw(), QuantizedKV.empty((12, 4, 32), format=format)
    q, new_kv = draw.uniform((6, 4, 32), F32), draw.uniform((6, 4, 32), F32)
    assert not reference_decode(empty).any()

    def step(cache):
        slices = np.int32([[8, 0], [0, 4], [4, 2]])
        cache = ops.kv_cache_update(new_kv, slices, cache, np.int32([2]), page_size=4)
        indices = map(np.int32, ([6], [[2, 0]], [0, 6], [1]))
        return cache, ops.ragged_paged_attention(q, cache.reshape(3, 4, 4, 32), *indices)

    before = jax.tree.map(jax.numpy.array, empty)
    after, result = jax.jit(step, donate_argnums=0, compiler_options=QUICK_COMPILE)(before)
    assert before.codes.is_deleted()
    stored = reference_decode(jax.tree.map(np.asarray, after))[[8, 9, 10, 11, 0, 1]]
    assert np.abs(stored - new_kv).max() < 1 / 15
    heads = (array.swapaxes(0, 1)[None] for array in (q, stored[:, 0::2], stored[:, 1::2]))
    assert_near(OPS["flash_attention"].reference(*heads)[0].swapaxes(0, 1), result)
