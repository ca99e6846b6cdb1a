"""`quiree.jit` and `quiree.compile` treat a user's function as JAX does, and check it fairly."""

from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import harness
import quiree
from quiree import ops
from quiree.compiler import entries
from quiree.compiler.sources import read_source
from quiree.ops.draw import Draw
from quiree.runtime.dtypes import BF16, F16, F32, I32


def shape(*sizes, dtype=BF16):
    return jax.ShapeDtypeStruct(sizes, dtype)


def test_an_ordered_dict_keeps_its_order():
    def function(terms, x):
        for term in terms.values():
            x = x * term + 1
        return OrderedDict(v=x, k=x * 10)

    result = quiree.jit(function)(OrderedDict(z=2, a=5), x=1)
    assert {key: np.asarray(value).item() for key, value in result.items()} == {"v": 16, "k": 160}


def test_a_python_number_takes_the_arrays_dtype():
    assert quiree.jit(jnp.multiply)(np.ones(2, BF16), 0.5).dtype == BF16


def test_caches_of_one_shape_and_two_formats_are_told_apart():
    function = quiree.jit(lambda cache: cache.scales)
    caches = [quiree.QuantizedKV.empty((2, 64), format=format) for format in ("int8", "int4")]
    assert [function(cache).shape for cache in caches] == [(2,), (2, 1)]


def test_an_update_may_read_the_array_that_it_updates(target):
    order, x = np.random.default_rng(0).permutation(64).astype(I32), np.arange(64, dtype=F32)
    slices, count = np.array([[0, 32], [32, 0], [32, 32]], I32), np.array([2], I32)

    def function(x, order, slices, count):
        cache = (x + 1).reshape(64, 1, 1)
        inverse = jnp.arange(64).at[order].set(jnp.arange(64))
        return inverse, x.at[order].add(x), ops.kv_cache_update(cache, slices, cache, count)

    expected = np.argsort(order), x + x[np.argsort(order)], np.roll(x + 1, 32)
    results = quiree.jit(function, target=target, donate=0)(x, order, slices, count)
    assert [np.asarray(result).ravel().tolist() for result in results] == [
        array.tolist() for array in expected
    ]


def test_out_may_not_be_an_argument_under_another_name():
    function = quiree.jit(jnp.flip)
    y = function.put(np.zeros(8, F32))
    for given, out in ((np.from_dlpack(y), y), (y, np.asarray(y.shared))):
        with pytest.raises(quiree.ArgumentError, match="can't share memory"):
            function(given, out=out)


def test_a_guard_follows_a_reshape_and_an_export():
    function, table = (
        quiree.jit(lambda table, ids: ops.embedding_lookup(table, ids.ravel())),
        np.ones((4, 8), F32),
    )
    ids = function.put(np.array([[0, 9]], I32))
    np.from_dlpack(ids)
    with pytest.raises(quiree.ArgumentError, match="ids is 9"):
        function(table, ids)


def test_integers_that_rounding_can_tip_and_logarithms_are_checked_fairly():
    weight = Draw().affine((256, 64), BF16, 4, 64)

    def choose(x, w, residual):
        return ops.argmax_rows(ops.linear(x, w) + residual)

    def requantize(x, norm, weight):
        return ops.quantize_tensor(ops.affine_linear(ops.rms_norm(x, norm), weight), dtype="int8")

    def logarithm(x, w, scale):
        return ops.linear(jnp.log(x) * scale, w)

    sources = [
        entries.from_function(choose, [shape(128, 64), shape(512, 64), shape(128, 512)]),
        entries.from_function(requantize, [shape(16, 64), shape(64), weight], buckets=[1, 16]),
        entries.from_function(logarithm, [shape(2, 8), shape(4, 8), 0.5]),
    ]
    assert np.isfinite(sources[2].case.answers[0].values).all()
    assert sources[0].case.answers[0].may_differ <= 2
    harness.assert_parity(sources, "cpu")


def test_a_check_case_draws_every_valid_index():
    source = entries.from_function(ops.embedding_lookup, [shape(5, 8), shape(99, dtype=I32)])
    assert set(source.case.inputs[1].make().tolist()) == set(range(5))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: jnp.cumsum(x, 0), {"buckets": [1, 4]}, "depends on other rows"),
        (lambda x: x - x.mean(0), {"buckets": np.array([1, 32])}, "depends on other rows"),
        (lambda x: x.sum(0), {"buckets": 16}, "must count the tokens"),
        (lambda x: x, {"buckets": [2], "donate": 0}, "can't be combined"),
        (lambda x: jnp.log(x - 5), {}, "mostly NaN"),
        (lambda x: x, {"name": "put"}, "can't be called 'put'"),
        (lambda x: x, {"name": 3}, "can't be called 3"),
        (lambda x: x, {"donate": 1}, "donate names argument 1"),
        (lambda x: x, {"keep_ir": True}, "keep_ir is True; expected the path"),
        (lambda x: None, {}, "returns no array"),
        (lambda x, y: x, {}, "1 arguments do not fit"),
    ],
)
def test_what_cant_be_compiled_is_refused(function, options, message):
    with pytest.raises(quiree.ArgumentError, match=message):
        quiree.compile(function, shape(4, 3, dtype=F32), **options)


def test_a_resident_weight_is_not_for_plain_jax():
    weight = quiree.jit(ops.affine_linear).put(Draw().affine((8, 64), BF16, 4, 64))
    with pytest.raises(quiree.ArgumentError, match="can only be an argument of a compiled function"):
        ops.affine_linear(np.ones(64, BF16), weight)


def test_a_donated_weight_comes_back_right_however_the_target_holds_it():
    def step(weight):
        return quiree.AffineWeight(weight.packed, weight.scales.at[0].set(0), weight.offsets)

    function, weight = quiree.jit(step, donate=0), Draw().affine((8, 64), BF16, 4, 64)
    for given in (weight, function.put(weight)):
        result = function(given)
        assert np.asarray(result.scales).ravel().tolist() == [0, *weight.scales[1:, 0]]
        assert np.array_equal(np.asarray(result.packed), weight.packed)


def test_a_jitted_function_can_be_part_of_another():
    inner, x = quiree.jit(lambda x: x + 1), np.float32(2)
    assert [np.asarray(f(x)).item() for f in (inner, quiree.jit(lambda x: inner(x=x) * 2))] == [3, 6]


def test_a_check_case_follows_a_value_that_the_function_reads():
    def function(x):
        return jnp.full_like(x, value)

    for value in (2, 3):
        assert entries.from_function(function, [shape(1)]).case.answers[0].values.tolist() == [value]


def test_a_check_case_stays_finite_for_a_mask_of_the_lowest_number():
    source = entries.from_function(jnp.negative, [np.resize(np.array([0, np.finfo(F16).min], F16), 4096)])
    assert np.isfinite(source.case.answers[0].values).all()


@pytest.mark.parametrize("function", [lambda x, *, eps=1: x, lambda x, scale=1, eps=1: x])
def test_an_option_by_name_is_told_where_it_belongs(function):
    with pytest.raises(quiree.ArgumentError, match=r"can't pass eps by name.*functools.partial"):
        quiree.jit(function)(np.float32(1), eps=0.5)


def test_jaxs_strict_modes_do_not_reach_ops_or_kernels():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        source = entries.from_function(ops.rms_norm, [shape(2, 24), shape(24)])
        harness.assert_parity([source], "cpu")


def test_float64_is_not_narrowed_in_silence():
    with jax.enable_x64(True), pytest.warns(UserWarning, match="computes in float64"):
        entries.from_function(lambda x: (x.astype("f8") + 1e9 - 1e9).astype(F32), [shape(2, dtype=F32)])


def test_each_function_of_a_spec_file_imports_from_its_own_folder(tmp_path):
    for value in (2, 3):
        (tmp_path / f"v{value}").mkdir()
        (tmp_path / f"v{value}/block_settings.py").write_text(f"VALUE = {value}")
        (tmp_path / f"v{value}/block.py").write_text(
            "from block_settings import *\nf = lambda x: x * 0 + VALUE"
        )
    spec = tmp_path / "spec.toml"
    spec.write_text(
        "".join(f'entries.v{n} = {{function = "v{n}/block.py:f", x = "f32[1]"}}\n' for n in (2, 3))
    )
    sources = read_source(str(spec), {}, []).sources
    assert [source.case.answers[0].values.tolist() for source in sources] == [[2], [3]]
