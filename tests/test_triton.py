"""The tensor-core kernels' answers, from Triton's interpreter and their PTX, through real launches."""

import dataclasses
import functools
import itertools

import jax
import msgspec
import numpy as np
import pytest

import quiree
from answers import assert_close
from quiree.ops.affine import round_to_int8
from quiree.ops.draw import Draw
from quiree.ops.op import OPS, Op
from quiree.runtime.compare import Answer, compare
from quiree.runtime.dtypes import BF16, F16, F32, FP8, I32, U8
from quiree.runtime.quantized import BITS, GROUP_SIZES
from quiree.targets.catalog import VARIANTS
from quiree.targets.cuda import attention, launch
from quiree.targets.simt import inputs
from quiree.targets.tuning import CANDIDATES, Row, Table
from quiree.targets.variant import DeclinedError, Site, SlowerError
from requirements import FULL, require, slow

require("triton", None if VARIANTS["cuda:sm_80"].tools else "Triton is missing; install quiree[cuda]")

import ptx_emulator  # noqa: E402
import triton_interpreter  # noqa: E402

HOPPER, ADA, AMPERE = (VARIANTS[f"cuda:sm_{capability}"] for capability in (90, 89, 80))
WILD = np.array([-1, 2**31 - 1, -(2**31), 1000], I32)


def example_of(name, **case):
    example = OPS[name].example(Draw(), **case)
    return list(example.arrays.values()), example.options


def with_settings(variant, kernel, **settings):
    return dataclasses.replace(variant, tuning=Table([Row(kernel, variant.name, settings, "nothing")]))


def short_sequences_only(answers, site, q, kv_pages, kv_lens, table, bounds, count, **options):
    """What the SIMT kernels leave."""
    left = answers.astype(q.dtype)
    for first, stop in itertools.pairwise(np.clip(bounds[: max(int(count[0]), 0) + 1], 0, len(q))):
        if stop - first > attention.simt.FEW_TOKENS:
            left[first:stop] = np.nan
    return left


def interpret(name, arguments, options, site, answers=None, runner=triton_interpreter.run):
    """The op's results, and the launches that made them. No guard on the host sees the indices."""
    op, launches, original = OPS[name], [], Op.__call__
    site = site if isinstance(site, Site) else Site(site)

    def run(variant, one):
        launches.append(one)
        assert len(jax.tree.leaves(one.arguments)) <= launch.MAX_BINDINGS
        return runner(variant, one)

    def call(called, *operands, **given):
        if called is not op:
            return jax.jit(functools.partial(original, called, **given))(*operands)
        given = msgspec.json.decode(msgspec.json.encode(given))
        return site.variant.kernels(name)[0](site, *operands, **given)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Op, "__call__", call)
        patch.setattr(launch, "run", run)
        patch.setattr(
            inputs, "round_to_int8", lambda site, x, size: jax.jit(round_to_int8, static_argnums=1)(x, size)
        )
        patch.setattr(attention, "attend_with_few_queries", functools.partial(short_sequences_only, answers))
        return jax.tree.leaves(op.function(*arguments, **options)), launches


def check(name, arguments, options, site, *, like=None, rows=slice(None), **others):
    """`like` has the arguments for the reference, where they differ."""
    with np.errstate(all="ignore"):
        answers = jax.tree.leaves(OPS[name].reference(*(like or arguments), **options))
    results, launches = interpret(name, arguments, options, site, answers[0], **others)
    for answer, result in zip(answers, results, strict=True):
        assert_close(result[rows], answer[rows])
    return launches


def label(value):
    if isinstance(value, dict):
        return ",".join(f"{name}={setting}" for name, setting in value.items())
    return getattr(value, "name", None)


EXPERTS = {"tokens": 23, "k": 128, "n": 70, "experts": 5, "top_k": 2}
CHUNKS = {
    "lengths": "29/29+1/70+0/3+6/137",
    "tokens": 39,
    "sequences": 5,
    "context": 140,
    "nan_padding": True,
}
CHUNKS |= {"heads": 6, "kv_heads": 2, "sm_scale": 0.5}
PREFILL = {"tokens": 27, "heads": 6, "kv_heads": 2, "capacity": 150, "nan_padding": True}

CASES = [
    *(
        ("affine_linear", {"tokens": 21, "k": 384, "n": 70, "bits": bits, "group_size": size, "dtype": dtype})
        for number, (bits, dtype) in enumerate(itertools.product(BITS, ("bf16", "f16")))
        for size in (GROUP_SIZES if FULL else [GROUP_SIZES[number % 3]])
    ),
    ("affine_linear", {"tokens": 5, "k": 96, "n": 7, "bits": 3, "group_size": 32, "matrices": 3}),
    ("affine_linear", {"tokens": 140, "k": 192, "n": 33, "bits": 5, "group_size": 64, "outliers": True}),
    ("affine_linear", {"tokens": 70, "k": 256, "n": 66, "group_size": 128, "dtype": "f16", "outliers": True}),
    ("affine_linear", {"tokens": 9, "k": 128, "n": 48, "activations": "int8"}),
    ("affine_linear", {"tokens": 9, "k": 2112, "n": 40}),
    ("linear", {"tokens": 37, "k": 203, "n": 70, "dtype": "f16", "outliers": True}),
    ("linear", {"tokens": 600, "k": 3, "n": 1}),
    ("affine_linear", {"tokens": 19, "k": 192, "n": 70, "dtype": "f32", "outliers": True}),
    ("linear", {"tokens": 37, "k": 72, "n": 9, "dtype": "f32"}),
    ("linear", {"tokens": 5, "k": 72, "n": 130}),
    ("quantized_matmul", {"tokens": 19, "k": 2064, "n": 70, "dtype": "f32"}),
    ("quantized_matmul", {"tokens": 19, "k": 203, "n": 70, "blocks": "100x256x1"}),
    ("quantized_matmul", {"tokens": 19, "k": 272, "n": 70, "w_dtype": "fp8"}),
    ("quantized_matmul", {"tokens": 19, "k": 272, "n": 70, "w_dtype": "fp8", "dtype": "f32"}),
    ("quantized_matmul", {"tokens": 7, "k": 80, "n": 9, "quantize_activations": False}),
    ("quantized_matmul", {"tokens": 7, "k": 80, "n": 9, "w_dtype": "fp8", "quantize_activations": False}),
    ("norm_qkv", {"tokens": 19, "k": 128, "q_dim": 132, "kv_dim": 12, "bias": True}),
    ("norm_qkv", {"tokens": 6, "k": 2048, "q_dim": 66, "kv_dim": 5, "bits": None, "bias": True}),
    ("gated_linear", {"tokens": 19, "k": 192, "n": 70, "norm": False, "dtype": "f16"}),
    ("gated_linear", {"tokens": 7, "k": 2048, "n": 9, "norm": False, "activation": "gelu_tanh"}),
    ("linear_residual", {"tokens": 19, "k": 128, "n": 70, "bias": True}),
    ("linear_residual", {"tokens": 19, "k": 2048, "n": 21, "bits": 8}),
    ("gather_qmm", EXPERTS),
    ("gather_qmm", EXPERTS | {"top_k": 6, "row_per_choice": True, "bits": 3, "dtype": "f16"}),
    ("gather_qmm", {"tokens": 530, "k": 32, "group_size": 32, "n": 3, "experts": 3, "top_k": 2}),
    ("expert_gate", EXPERTS),
    ("expert_reduce", EXPERTS | {"top_k": 3, "dtype": "f16"}),
    ("flash_attention", PREFILL | {"head_dim": 64, "kv_len": 140, "batch": 2}),
    ("flash_attention", PREFILL | {"head_dim": 40, "kv_len": 140, "sliding_window": 23, "dtype": "f16"}),
    ("flash_attention", PREFILL | {"head_dim": 8, "kv_len": 70, "causal": False, "scale": -0.5}),
    ("flash_attention", PREFILL | {"head_dim": 32, "kv_len": 20, "pos_offset": 15, "sliding_window": 3}),
    ("flash_attention", PREFILL | {"head_dim": 32, "kv_len": 0}),
    *(
        ("ragged_paged_attention", CHUNKS | case)
        for case in (
            {"head_dim": 64},
            {"head_dim": 32, "kv_format": "fp8", "page_size": 11, "soft_cap": 2.0, "dtype": "f16"},
            {"head_dim": 128, "kv_format": "int8", "sm_scale": 1.0, "sliding_window": 70},
            {
                "head_dim": 80,
                "kv_format": "int4",
                "group_size": 32,
                "sm_scale": 2.0,
                "soft_cap": 1e4,
                "dtype": "f16",
            },
            {
                "head_dim": 32,
                "kv_dtype": "int8",
                "k_scale": 0.011,
                "v_scale": 0.03,
                "heads": 7,
                "kv_heads": 1,
            },
        )
    ),
]


def variants_for(number, case):
    """The architectures differ in their tiles, and in how they take fp8."""
    return (
        (HOPPER, ADA, AMPERE)
        if FULL
        else (HOPPER, AMPERE)
        if "fp8" in case.values()
        else [(HOPPER, AMPERE)[number // 2 % 2]]
    )


@pytest.mark.parametrize(
    ("name", "case", "variant"),
    [(name, case, v) for number, (name, case) in enumerate(CASES) for v in variants_for(number, case)],
    ids=label,
)
def test_it_matches_the_reference(name, case, variant):
    check(name, *example_of(name, **case), variant)


@slow
@pytest.mark.parametrize("variant", [HOPPER, ADA, AMPERE], ids=label)
@pytest.mark.parametrize(("name", "case"), CASES, ids=label)
def test_the_ptx_of_every_case_matches_the_reference(name, case, variant):
    check(name, *example_of(name, **case), variant, runner=ptx_emulator.run)


WIDE = {"tokens": 128, "columns": 128, "warps": 8}


@slow
@pytest.mark.parametrize(
    ("name", "case", "variant", "settings"),
    [
        ("gated_linear", {"norm": False}, HOPPER, WIDE | {"tokens": 256}),
        ("linear_residual", {"bias": True, "bits": 6}, HOPPER, WIDE | {"tokens": 256}),
        ("quantized_matmul", {}, HOPPER, WIDE | {"tokens": 256}),
        ("quantized_matmul", {"w_dtype": "fp8"}, HOPPER, WIDE),
        ("quantized_matmul", {"w_dtype": "fp8"}, ADA, WIDE),
        ("gated_linear", {"norm": False}, AMPERE, WIDE),
        ("gated_linear", {"norm": False, "bits": None}, AMPERE, WIDE | {"columns": 256}),
        ("quantized_matmul", {}, AMPERE, WIDE | {"columns": 256}),
        ("ragged_paged_attention", {"head_dim": 128}, HOPPER, {"rows": 128, "warps": 8}),
        ("ragged_paged_attention", {"head_dim": 256, "kv_format": "int4"}, HOPPER, {}),
        ("ragged_paged_attention", {"head_dim": 256}, AMPERE, {}),
    ],
    ids=label,
)
def test_the_ptx_of_large_tiles_matches_the_reference(name, case, variant, settings):
    kernel, sizes = (
        ("attention", CHUNKS) if "head_dim" in case else ("matmul", {"tokens": 270, "k": 704, "n": 144})
    )
    variant = with_settings(variant, f"tensor_core_{kernel}", **settings)
    (used,) = check(name, *example_of(name, **sizes | case), variant, runner=ptx_emulator.run)
    assert used.warps == settings.get("warps", used.warps)


@pytest.mark.parametrize("variant", [HOPPER, AMPERE], ids=label)
@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("gated_linear", {"tokens": 40, "k": 320, "n": 37, "norm": False}),
        ("ragged_paged_attention", CHUNKS | {"head_dim": 64}),
    ],
    ids=label,
)
def test_the_ptx_matches_the_reference(name, case, variant):
    check(name, *example_of(name, **case), variant, runner=ptx_emulator.run)


@pytest.mark.parametrize(("right", "wrong"), [("cp.async.wait_group", "fence.ignored"), ("0xEA", "0xE8")])
def test_the_emulator_sees_wrong_ptx(right, wrong, monkeypatch):
    parse, case = ptx_emulator.parse, {"tokens": 40, "k": 320, "n": 37, "norm": False}
    monkeypatch.setattr(ptx_emulator, "parse", lambda text: parse(text.replace(right, wrong)))
    with pytest.raises(AssertionError, match=r"NMSE|NaN"):
        check("gated_linear", *example_of("gated_linear", **case), HOPPER, runner=ptx_emulator.run)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("bits", BITS)
def test_every_code_in_every_place_is_rounded_once(bits, dtype):
    """An identity matrix as x reads the decoded weights back."""
    codes = (np.arange(2**bits)[:, None] + np.arange(32) * 5) % 2**bits
    stream = np.packbits((codes[..., None] >> np.arange(bits) & 1).reshape(len(codes), -1), 1, "little")
    scales, offsets = (Draw(seed).uniform((len(codes), 1), dtype) for seed in (0, 1))
    weight = quiree.AffineWeight(stream.view(np.uint32), scales, offsets, bits=bits, group_size=32)
    (decoded,), _ = interpret("affine_linear", [np.eye(32, dtype=dtype), weight], {}, HOPPER)
    exact = codes * scales.astype(np.float64) + offsets.astype(np.float64)
    assert np.array_equal(decoded.T, exact.astype(dtype))


def test_sm_80_decodes_every_fp8():
    weights = np.arange(256, dtype=U8).view(FP8)[:, None]
    (decoded,), _ = interpret(
        "quantized_matmul", [np.ones((5, 1), F16), weights, np.ones(256, F32)], {}, AMPERE
    )
    np.testing.assert_array_equal(decoded[0], weights[:, 0].astype(F16))


def test_weights_may_differ_in_format():
    draw = Draw()
    x, norm, bias = draw.uniform((19, 128), BF16), np.ones(128, BF16), draw.uniform([20], F32)
    weights = (
        draw.affine((20, 128), F32, 6, 32),
        draw.affine((20, 128), F16, 2, 64),
        draw.uniform((20, 128), BF16),
    )
    check("norm_qkv", [x, norm, weights, (bias, None, bias)], {}, HOPPER)
    check("norm_qkv", [x.astype(F16), norm, weights], {}, AMPERE)
    check("gather_qmm", [x, draw.affine((2, 20, 128), F16, 4, 64), np.ones((19, 1), I32)], {}, HOPPER)
    with pytest.raises(SlowerError, match="stored alike"):
        interpret("gated_linear", [x, *weights[:2]], {}, AMPERE)


@pytest.mark.parametrize(("bias", "dispatches"), [(False, 1), (True, 2)])
def test_projections_share_a_dispatch_while_the_driver_has_bindings(bias, dispatches):
    arguments, options = example_of("norm_qkv", tokens=19, k=128, q_dim=132, kv_dim=12, bias=bias)
    site = Site(HOPPER, np.array([19], I32), 19)
    assert len(check("norm_qkv", arguments, options, site)) == dispatches


@pytest.mark.parametrize("live", [-5, 0, 18, 2**31 - 1])
@pytest.mark.parametrize("name", ["linear_residual", "expert_reduce"])
def test_only_live_rows_are_computed(name, live):
    case = EXPERTS if name == "expert_reduce" else {"tokens": 23, "k": 128, "n": 9}
    arguments, options = example_of(name, **case)
    variant = with_settings(AMPERE, "tensor_core_matmul", tokens=16, depth=64, splits=2)
    site, count = Site(variant, np.array([live], I32), 23), np.clip(live, 0, 23)
    (result,), _ = interpret(name, arguments, options, site)
    assert np.isnan(result[count:].astype(F32)).all()
    answer = OPS[name].reference(*arguments, **options)
    assert not count or compare(Answer.of(answer[:count], BF16), result[:count]).problem is None


@pytest.mark.parametrize("index", WILD[:2])
def test_a_matrix_index_is_clamped(index):
    (x, weight, _), options = example_of("affine_linear", tokens=5, k=64, n=7, matrices=3)
    check("affine_linear", [x, weight, index], options, HOPPER, like=[x, weight, np.clip(index, 0, 2)])


@pytest.mark.parametrize("choices", [[*WILD, 1], [3], [0, 4]])
def test_experts_are_clamped_and_only_the_chosen_are_read(choices, monkeypatch):
    (x, weight, experts), options = example_of("gather_qmm", **EXPERTS)
    experts, read, load = (
        np.resize(np.array(choices, I32), experts.shape),
        set(),
        triton_interpreter.Memory.load,
    )

    def watched(memory, pointers, mask, *rest):
        first = int(pointers.data.flat[0])
        if memory.arrays[first >> memory.APART].size == weight.packed.nbytes:
            read.update(np.unique(pointers.data % 2**memory.APART // weight.packed[0].nbytes).tolist())
        return load(memory, pointers, mask, *rest)

    monkeypatch.setattr(triton_interpreter.Memory, "load", watched)
    check("gather_qmm", [x, weight, experts], options, AMPERE, like=[x, weight, experts.clip(0, 4)])
    assert read == set(experts.clip(0, 4).flat)


@pytest.mark.parametrize(("pos_offset", "kv_len"), [(-7, 2**31 - 1), (2**31 - 1, 30), (3, -(2**31))])
def test_positions_are_clamped(pos_offset, kv_len):
    (q, k, v, _, _), options = example_of("flash_attention", tokens=9, heads=2, head_dim=16, capacity=40)
    like = [q, k, v, *np.clip([pos_offset, kv_len], 0, 40)]
    check("flash_attention", [q, k, v, pos_offset, kv_len], options, HOPPER, like=like)


SMALL_PAGES = {"tokens": 24, "sequences": 3, "context": 48, "heads": 8, "kv_heads": 1, "head_dim": 16}


def test_pages_and_lengths_are_clamped():
    (q, pages, _, table, _, _), options = example_of("ragged_paged_attention", **SMALL_PAGES)
    table, lens, bounds = (
        np.resize(WILD, table.shape),
        np.array([999, 20, 2**31 - 1], I32),
        np.array([-4, 7, 9, 99], I32),
    )
    like = [q, pages, lens.clip(0, 48), table.clip(0, len(pages) - 1), bounds.clip(0, 24), [3]]
    check("ragged_paged_attention", [q, pages, lens, table, bounds, WILD[1:2]], options, HOPPER, like=like)


def test_a_row_with_one_owner_is_right_though_bounds_decrease():
    """There are then more tiles than programs."""
    case = SMALL_PAGES | {"heads": 32}
    (q, pages, lens, table, _, count), options = example_of("ragged_paged_attention", **case)
    like = [q, pages, lens, table, np.array([0, 24]), [1]]
    arguments = [q, pages, lens, table, np.array([0, 24, 0, 20], I32), count]
    check(
        "ragged_paged_attention",
        arguments,
        options,
        AMPERE,
        like=like,
        rows=slice(20, 24),
        runner=functools.partial(triton_interpreter.run, may_overlap=True),
    )


def test_a_query_that_sees_no_key_gives_zeros():
    (q, pages, _, table, bounds, count), options = example_of("ragged_paged_attention", **SMALL_PAGES)
    arguments = [q, pages, np.array([-1, 0, 3], I32), table, bounds, count]
    (result,), _ = interpret("ragged_paged_attention", arguments, options, HOPPER, q)
    assert result.astype(F32).any(axis=(1, 2)).tolist() == [False] * 21 + [True] * 3


def test_pages_that_the_window_has_left_may_hold_nan():
    case = {"lengths": "6/90", "tokens": 6, "context": 90, "heads": 2, "head_dim": 16, "sliding_window": 20}
    arguments, options = example_of("ragged_paged_attention", **case)
    pages, table = arguments[1].copy(), arguments[3]
    pages[table[0, :4]] = pages[table[0, 4], 0] = np.nan
    check("ragged_paged_attention", [arguments[0], pages, *arguments[2:]], options, HOPPER)


def test_a_row_does_not_depend_on_the_others():
    (h, down, experts, routes), options = example_of("expert_reduce", **EXPERTS)
    others, moved = h.copy(), (experts + 1) % 5
    others[:20], moved[20:] = np.nan, experts[20:]
    first, second = (
        interpret("expert_reduce", [rows, down, chosen, routes], options, HOPPER)[0][0][20:]
        for rows, chosen in ((h, experts), (others, moved))
    )
    assert first.tobytes() == second.tobytes()


@pytest.mark.parametrize("end", [min, max])
@pytest.mark.parametrize(
    ("kernel", "name", "case"),
    [
        (
            "tensor_core_matmul",
            "expert_gate",
            EXPERTS | {"k": 384, "n": 33, "tokens": 11, "group_size": 128, "bits": 3, "experts": 2},
        ),
        ("tensor_core_attention", "ragged_paged_attention", CHUNKS | {"head_dim": 16, "sliding_window": 40}),
    ],
    ids=label,
)
def test_the_extreme_settings_give_right_answers(kernel, name, case, end):
    HOPPER.import_kernels()
    settings = {setting: end(values) for setting, values in CANDIDATES[kernel].items()}
    settings |= {"tokens": 64} if kernel == "tensor_core_matmul" and end is max else {}
    variant = with_settings(HOPPER, kernel, **settings)
    (used,) = (one for one in check(name, *example_of(name, **case), variant) if one.name == kernel)
    size = "depth" if "depth" in settings else "keys"
    assert getattr(used.constants, size) == settings[size]


@pytest.mark.parametrize(
    ("name", "case", "slower"),
    [
        ("affine_linear", {"tokens": 4, "k": 64, "n": 8}, False),
        ("flash_attention", {"tokens": 8, "heads": 2, "head_dim": 16, "dtype": "f32"}, True),
        ("affine_linear", {"tokens": 16, "k": 64, "n": 8, "dtype": "f32"}, False),
        ("gather_qmm", EXPERTS | {"tokens": 5, "experts": 11}, False),
        ("flash_attention", {"tokens": 4, "heads": 2, "head_dim": 16}, False),
        ("flash_attention", {"tokens": 5, "heads": 2, "head_dim": 12}, True),
        ("ragged_paged_attention", SMALL_PAGES | {"kv_dtype": "f16"}, True),
    ],
    ids=label,
)
def test_what_it_declines(name, case, slower):
    with pytest.raises(DeclinedError) as declined:
        interpret(name, *example_of(name, **case), HOPPER)
    assert isinstance(declined.value, SlowerError) == slower
