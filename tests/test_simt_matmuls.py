"""The GPU matmul kernels. Up to 16 tokens take the matvec, and more take tiles."""

import dataclasses
import functools

import numpy as np
import pytest

import quiree
from answers import assert_close
from harness import assert_parity, op_sources
from quiree import ops
from quiree.ops.draw import Draw
from quiree.ops.op import OPS
from quiree.runtime.dtypes import BF16, F16, F32, FP8, I8, I32, U8, U32
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets import tuning
from quiree.targets.activations import silu
from quiree.targets.catalog import first_that_runs, resolve
from quiree.targets.simt.matmul import multiply
from quiree.targets.simt.matrices import Affine, Dense, Run
from quiree.targets.simt.product import Epilogue, Product, Prologue
from quiree.targets.simt.workgroups import Job, each_item, launch_jobs
from quiree.targets.variant import Site
from test_ptx import assert_assembles_in_registers, compile_kernels

BANK = {"k": 192, "n": 21, "experts": 5, "top_k": 3}

CASES = {
    "affine_linear": [
        {"tokens": 1, "k": 576, "n": 1536},
        {"tokens": 1, "k": 1536, "n": 576, "dtype": "f32", "outliers": True},
        # Eight rows a thread, and a last pass over K that only some threads make.
        {"tokens": 1, "k": 4224, "n": 4099, "bits": 2, "dtype": "f32", "outliers": True},
        {"tokens": 1, "k": 32, "n": 1, "bits": 5, "group_size": 32, "dtype": "f16"},
        {"tokens": 5, "k": 1152, "n": 17, "bits": 3, "group_size": 128},
        {"tokens": "2,20", "k": 192, "n": 33, "bits": 6, "matrices": 3},
        {"tokens": 17, "k": 1536, "n": 576, "bits": 3},
        # The largest tile.
        {"tokens": 130, "k": 32, "n": 5401, "bits": 5, "group_size": 32},
    ],
    "linear": [
        {"tokens": 1, "k": 1536, "n": 576},
        {"tokens": "7,37", "k": 203, "n": 70, "dtype": "f16", "outliers": True},
        {"tokens": 16, "k": 1030, "n": 9, "dtype": "f32"},
        # The middle tile.
        {"tokens": 170, "k": 40, "n": 1536},
    ],
    "quantized_matmul": [
        {"tokens": "3,19", "k": 203, "n": 70},
        {"tokens": 1, "k": 576, "n": 33, "quantize_activations": False, "outliers": True},
        {"tokens": 21, "k": 72, "n": 9, "quantize_activations": False, "dtype": "f32"},
        {"tokens": 1, "k": 200, "n": 33, "w_dtype": "fp8", "dtype": "f32"},
        {"tokens": 18, "k": 64, "n": 17, "w_dtype": "fp8", "quantize_activations": False, "blocks": "1x1x1"},
        {"tokens": 130, "k": 300, "n": 260, "blocks": "500x300x4096"},
    ],
    "gather_qmm": [
        BANK | {"tokens": "1,6", "top_k": 1},
        BANK | {"tokens": 3, "row_per_choice": True, "bits": 8, "dtype": "f32"},
    ],
    "expert_gate": [
        BANK | {"tokens": 1, "k": 1536},
        BANK | {"tokens": 19, "activation": "gelu_tanh", "dtype": "f32"},
    ],
    "expert_reduce": [BANK | {"tokens": 1, "k": 1536, "dtype": "f32"}, BANK | {"tokens": "6,50", "bits": 6}],
    "embedding_lookup": [
        {"tokens": "2,9", "vocabulary": 50, "dim": 576, "bits": 4},
        {"tokens": 5, "vocabulary": 7, "dim": 96, "bits": 3, "group_size": 32, "out_dtype": "f32"},
    ],
}


@pytest.fixture
def gpu(target):
    if target == "cpu":
        pytest.skip("these kernels are for GPUs")
    return target


def run(gpu, function, *arguments):
    return [np.asarray(result) for result in quiree.jit(function, target=gpu)(*arguments)]


def test_cases_match_their_references(gpu):
    assert_parity([source for name in CASES for source in op_sources(OPS[name], CASES[name])], gpu)


def test_operands_may_differ_in_dtype_and_format(gpu):
    draw = Draw()
    x, dense = draw.uniform((3, 6, 128), F32), draw.uniform((5, 128), BF16)
    gate, up = draw.affine((2, 5, 128), F16, 3, 32), draw.affine((2, 5, 128), F32, 8, 128)
    row, experts = x[0, :1].astype(BF16), np.array([[1, 0]], I32)
    calls = {
        "linear": (x, dense),
        "affine_linear": (x, gate),
        "gather_qmm": (row, gate, experts),
        "expert_gate": (row, gate, up, experts),
    }
    results = run(gpu, lambda given: [OPS[name].function(*given[name]) for name in calls], calls)
    assert [result.dtype for result in results] == [F32, F32, F32, BF16]
    for result, (name, arguments) in zip(results, calls.items(), strict=True):
        assert_close(result, OPS[name].reference(*arguments))


def test_codes_come_out_exactly_and_in_order(gpu):
    words = np.array([[0x76543210, 0xFEDCBA98] * 4, [0] * 8], U32)
    weight = quiree.AffineWeight(words, np.ones((2, 1), F32), np.zeros((2, 1), F32))
    signed, floats = np.arange(256, dtype=U8).view(I8)[:, None], np.arange(256, dtype=U8).view(FP8)[:, None]

    def function(x, few, weight, one, signed, floats, scales):
        bytes_ = [ops.quantized_matmul(one, codes, scales) for codes in (signed, floats)]
        return ops.affine_linear(x, weight), ops.affine_linear(few, weight), *bytes_

    x, ones = np.eye(64, dtype=F32), np.ones(256, F32)
    tiled, matvec, *bytes_ = run(gpu, function, x, x[24:40], weight, ones[:1], signed, floats, ones)
    assert tiled.tolist() == [[k % 16, 0] for k in range(64)]
    assert matvec.tolist() == tiled[24:40].tolist()
    np.testing.assert_array_equal(bytes_, [signed[:, 0], floats[:, 0].astype(F32)])


def test_int8_activations_round_ties_like_the_reference(gpu):
    draw = Draw()
    largest = draw.uniform((40, 4, 1), F32, 0.1, 100)
    x = (np.floor(draw.uniform((40, 4, 32), F32, -127, 127)) + F32.type(0.5)) * (largest / F32.type(127))
    x[..., :1] = largest
    x = x.reshape(40, 128)
    x[0], x[1, 5], x[2, 70] = 0, np.nan, np.inf
    weight = draw.affine((8, 128), F32, 4, 32)
    (result,) = run(gpu, lambda x, weight: [ops.affine_linear(x, weight, activations="int8")], x, weight)
    with np.errstate(invalid="ignore"):
        assert_close(result, OPS["affine_linear"].reference(x, weight, activations="int8"))


def test_int8_sums_are_exact(gpu):
    """The running sums pass 2**24, where an f32 would drop their low bits, and then cancel."""
    half = Draw().uniform((20, 8192), I8, 100, 128)
    x = np.concatenate([half, half], 1).astype(F32)
    x[:, 0] = 127
    w = np.concatenate([half[:3], -half[:3]], 1)
    results = run(
        gpu,
        lambda rows, w, scales: [ops.quantized_matmul(x, w, scales, x_q_dtype="int8") for x in rows],
        [x, x[:1]],
        w,
        np.ones(3, F32),
    )
    for result in results:
        np.testing.assert_array_equal(result, x[: len(result)].astype(np.int64) @ w.T.astype(np.int64))


def test_indices_from_the_device_are_clamped_and_other_experts_are_not_read(gpu):
    draw = Draw()
    x, routes, drawn = (
        draw.uniform((2, 2, 64), F32),
        draw.uniform((2, 2), F32),
        draw.affine((3, 3, 64), F32, 4, 64),
    )
    scales = drawn.scales.copy()
    scales[1] = np.nan
    bank, table = quiree.AffineWeight(drawn.packed, scales, drawn.offsets), draw.affine((3, 64), F32, 4, 64)

    def every_op(call, x, routes, bank, table, indices):
        return [
            call("affine_linear")(x[0], bank, indices[0, 0]),
            call("affine_linear")(x[0], bank, indices[1, 1]),
            call("gather_qmm")(x, bank, indices),
            call("expert_gate")(x[0], bank, bank, indices),
            call("expert_reduce")(x, bank, indices, routes),
            call("embedding_lookup")(table, indices),
        ]

    def on_device(x, routes, bank, table, negated):
        return every_op(lambda name: OPS[name].function, x, routes, bank, table, -negated)

    wild = np.array([[-1, 3], [-(2**31) + 1, 2**31 - 1]], I32)
    results = run(gpu, on_device, x, routes, bank, table, -wild)
    references = every_op(lambda name: OPS[name].reference, x, routes, bank, table, wild.clip(0, 2))
    for result, reference in zip(results, references, strict=True):
        assert np.isfinite(reference).all()
        assert_close(result, reference)


def test_tokens_are_grouped_however_they_choose_their_experts(gpu):
    draw = Draw()
    x, bank = draw.uniform((150, 32), F32), draw.affine((4, 3, 32), F32, 4, 32)
    function = quiree.jit(lambda x, bank, negated: ops.gather_qmm(x, bank, -negated), target=gpu)
    spread = draw.uniform((150, 1), I32, -2, 7)
    for chosen in (spread, spread * 2**28, np.full_like(spread, 0), np.full_like(spread, 3)):
        reference = OPS["gather_qmm"].reference(x, bank, chosen.clip(0, 3))
        assert_close(np.asarray(function(x, bank, -chosen)), reference)


def test_the_grouped_kernels_stay_in_registers(tmp_path):
    case = {"tokens": 40, "k": 64, "n": 8, "experts": 3, "top_k": 2}
    files, kernels = compile_kernels([op_sources(OPS["expert_reduce"], [case])[0].program], tmp_path)
    assert "group_by_expert" in kernels
    assert_assembles_in_registers(files, kernels, "sm_80", tmp_path)


@pytest.mark.parametrize("tokens", [7, 35])
def test_a_row_does_not_depend_on_its_place_or_its_neighbours(gpu, tokens):
    draw = Draw()
    x, weights = (
        draw.uniform((tokens, 192), F32),
        [draw.affine((9, 192), F32, 4, 64), draw.uniform((9, 191), F32)],
    )
    function = quiree.jit(
        lambda x, ragged, affine, dense: [ops.affine_linear(x, affine), ops.linear(ragged, dense)], target=gpu
    )
    moved = np.roll(x, 2, axis=0)
    moved[1] = np.nan
    for before, after in zip(*(function(rows, rows[:, 1:], *weights) for rows in (x, moved)), strict=True):
        expected = np.roll(np.asarray(before), 2, axis=0)
        expected[1] = np.nan
        np.testing.assert_array_equal(np.asarray(after), expected)


def test_more_workgroups_than_one_axis_holds(gpu):
    site, count = Site(resolve(gpu)[-1]), 65539

    def body(number, first, result):
        result[number] = first[0] + number.to(I32)

    def function(first):
        return launch_jobs(site, [Job("number", count, 1, body, [first], Tensor.of([count], I32))])

    assert np.array_equal(run(gpu, function, np.ones(1, I32))[0], 1 + np.arange(count))


def test_decode_attention_takes_any_tuning(gpu):
    variant = first_that_runs(gpu)[0]
    settings = {"short_split": 32, "long_split": 128, "filling": 512, "turns": 1, "crews": 4}
    table = tuning.Table([tuning.Row("attention_splits", variant.name, settings, "a test")])
    case = {"tokens": 2, "sequences": 2, "context": 300, "heads": 2, "kv_heads": 1, "head_dim": 64}
    assert_parity(
        op_sources(OPS["ragged_paged_attention"], [case]), dataclasses.replace(variant, tuning=table)
    )


def gated_block(variant, x, gate, up, residual):
    """`residual + silu(h @ gate.T) * (h @ up.T)`, with h the rows of x over their root mean square."""
    tokens, k = x.shape

    def normalized(read, span):
        factors = b.scratch(span.rows)
        for row in each_item(span.rows, span.threads):
            squares = b.Variable()
            for column in b.loop(k):
                value = read(b.minimum(span.first + row, tokens - 1), 1, column, 1)[0]
                squares += value * value
            factors[row] = 1.0 / b.sqrt(squares / float(k))
        b.barrier()

        def read_normalized(row, rows, first, count):
            values = read(row, rows, first, count)
            factor = b.stack([factors[row + step - span.first] for step in range(rows)])
            return Run([values[column] * factor for column in range(count)])

        return read_normalized

    def finish(sums, row, column, added):
        return added[row * gate.n + column] + silu(sums[0]) * sums[1]

    result = Tensor.of(residual.shape, F32)
    product = Product(
        Dense(x), [Affine(gate), Dense(up)], result, Prologue(normalized), Epilogue(finish, [residual])
    )
    return [multiply(Site(variant), product)]


@pytest.mark.parametrize(
    ("tokens", "kernel", "settings"),
    [
        (5, "matvec", {}),
        (37, "tiled", {"tokens": 100, "columns": 0, "depth": 64}),
        (3, "matvec", {"size": 35, "tokens": 99, "columns": 99}),
    ],
)
def test_both_kernels_take_a_prologue_an_epilogue_and_any_tuning(gpu, monkeypatch, tokens, kernel, settings):
    variant, draw = resolve(gpu)[-1], Draw()
    monkeypatch.setattr(
        tuning, "_rows", lambda package: [tuning.Row(kernel, variant.name, settings, "a test")]
    )
    x, residual = draw.uniform((tokens, 96), F32, -5, 5), draw.uniform((tokens, 21), F32)
    gate, up = draw.affine((21, 96), BF16, 4, 32), draw.uniform((21, 96), BF16)
    (result,) = run(gpu, functools.partial(gated_block, variant), x, gate, up, residual)
    h = x / np.sqrt(np.mean(x.astype(np.float64) ** 2, 1, keepdims=True))
    gates = OPS["affine_linear"].reference(h, gate)
    assert_close(result, residual + gates / (1 + np.exp(-gates)) * OPS["linear"].reference(h, up))
