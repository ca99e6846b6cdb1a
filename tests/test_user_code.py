"""Users' own JAX code gives JAX's answer. Set QUIREE_TEST_FULL=1 to run every case everywhere."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import quiree
import random_updates
import user_edges
from harness import assert_parity
from quiree.compiler import entries
from quiree.compiler.iree_compile import compile_mlir
from quiree.compiler.lowering import lower
from quiree.compiler.submissions import one_at_a_time
from quiree.compiler.windows import ALIGNMENT
from quiree.runtime.dtypes import F32, FLOATS, I32
from quiree.runtime.errors import CompileError
from quiree.targets.catalog import resolve
from requirements import FULL
from user_code import Case, build, problems, traced
from user_functions import corpus

TARGETS = ["cpu", "vulkan", "cuda"]
# The commonest ways to meet IREE's silent faults. Every target runs these.
ALWAYS = {
    "indices": ["gather_modes", "scatter_set"],
    "memory": ["kept_set", "kept_slice", "kept_pages", "donated_set", "donors_swapped"],
    "numbers": ["fp8_from_bf16", "halves_round_trip"],
    "around_ops": ["stray_indices"],
}


@functools.cache
def edges(group):
    return getattr(user_edges, group)()


def share(cases, target, ways):
    """One case in `ways`, and other ones for the next target."""
    return cases if FULL else dict(list(cases.items())[TARGETS.index(target) % ways :: ways])


def engine_functions(target):
    """By default each target takes a fifth of the functions, each in one of the dtypes."""
    cases = {}
    for turn, dtype in enumerate(FLOATS):
        named = [(f"{name}_{dtype}", case) for name, case in share(corpus(dtype), target, 5).items()]
        cases.update(named if FULL else named[turn :: len(FLOATS)])
    return cases


def variant_of(target):
    return resolve(target)[-1]


@pytest.mark.parametrize("group", ALWAYS)
def test_edges(target, group):
    cases = share(edges(group), target, 2) | {name: edges(group)[name] for name in ALWAYS[group]}
    assert problems(cases, variant_of(target)) == {}


def test_integer_division(target):
    assert problems(edges("divisions"), variant_of(target)) == {}


def test_an_update_is_seen_only_by_what_follows_it(target):
    first = 100 * TARGETS.index(target)
    drawn = random_updates.cases(range(first, first + (50 if FULL else 6)))
    assert problems(edges("overwrites") | drawn, variant_of(target)) == {}


def test_what_engine_authors_write(target):
    assert problems(engine_functions(target), variant_of(target)) == {}


def test_it_compiles_for_cuda():
    cases = engine_functions("cuda") | {n: c for n, c in edges("numbers").items() if FULL or "fp8" in n}
    if FULL:
        cases |= edges("indices") | edges("memory") | edges("around_ops")
    _, vmfb = build(cases, variant_of("cuda"))
    assert b".target sm_80" in vmfb


def test_portable_forms_are_right(target):
    wanted = "" if FULL else {"cpu": "embedding_lookup", "vulkan": r"flash_attention"}.get(target, "")
    cases = entries.builtin_cases(full=False)
    sources = [
        entries.from_op(op, given, name) for name, (op, given) in cases.items() if name.startswith(wanted)
    ]
    assert_parity(sources, dataclasses.replace(variant_of(target), kernel_packages=()), tuned=False)


def streams(cases, target):
    """IREE's schedule of each function, with every allocation, copy and dispatch."""
    variant = variant_of(target)
    text = lower(traced(cases), variant, lambda name, text: None).text
    scheduled = compile_mlir(text, [*variant.flags, "--compile-to=stream"]).decode()
    functions = dict(re.findall(r"util\.func public @(\w+)(\(.*?\n  \})", scheduled, re.DOTALL))
    return {name: functions[name] for name in cases}


@pytest.mark.parametrize("target", ["cpu", "vulkan"])
def test_a_donated_cache_is_neither_copied_nor_allocated(target):
    arguments = jax.ShapeDtypeStruct((4099, 64), F32), np.arange(2, dtype=I32), np.ones((2, 64), F32)
    updates = {
        "set": lambda cache, at, rows: cache.at[at].set(rows),
        "add": lambda cache, at, rows: cache.at[at, :].add(rows),
        "modify": lambda cache, at, rows: cache.at[at].set(cache[at] * rows),
        "read_after": lambda cache, at, rows: ((new := cache.at[at].set(rows)), new[at + 1]),
        "slice": lambda cache, at, rows: lax.dynamic_update_slice_in_dim(cache, rows, at[0], 0),
    }
    cases = {name: Case(update, [arguments], donate=[0]) for name, update in updates.items()}
    cases["not_donated"] = Case(updates["set"], [arguments])
    whole = rf"stream\.cmd\.copy .*, %c{4099 * 64 * 4} :"
    assert [name for name, text in streams(cases, target).items() if re.search(whole, text)] == [
        "not_donated"
    ]


def test_gpu_bindings_are_aligned():
    cases = {name: case for name, case in edges("around_ops").items() if name.startswith(("on_", "into_"))}
    for name, text in streams(cases, "vulkan").items():
        offsets = re.findall(r"(?:ro|rw|wo) %\w+\[%(\w+) for", text)
        assert offsets, name
        assert all(re.fullmatch(r"c\d+", at) and int(at[1:]) % ALIGNMENT == 0 for at in offsets), (
            name,
            offsets,
        )


def test_scratch_has_a_known_size_across_submissions():
    (text,) = streams({"submissions": edges("memory")["submissions"]}, "vulkan").values()
    assert text.count("stream.cmd.execute") > 1
    assert int(re.search(r'iree.abi.transients.size.constant = "?(\d+)', text)[1]) > 0


def test_vulkan_never_has_two_submissions_in_flight():
    variant = variant_of("vulkan")
    cases = {"loop": edges("indices")["slices_in_scan"], "straight": Case(jnp.negative, [(np.ones(8, F32),)])}
    text = lower(traced(cases), variant, lambda name, text: None).text
    scheduled = compile_mlir(text, [*variant.flags, "--compile-to=hal"]).decode()
    loop, straight = (
        "".join(kind[0] for kind in re.findall(r"hal\.(?:device|fence)\.(queue|await)", function))
        for function in re.split(r"util\.func public @(?:loop|straight)\(", one_at_a_time(scheduled))[1:]
    )
    assert re.fullmatch("(qa+){5,}", loop)
    assert straight == "qa"


@pytest.mark.parametrize(
    ("function", "target", "advice"),
    [
        (lambda x: x.at[x.argmax()].apply(jnp.sin), "cpu", r"set\(f\(x\[i\]\)\)"),
        (lambda x: (x * 1j).at[x.argmax()].set(0).imag, "cpu", "real numbers"),
        (lambda x: x.astype(jnp.float8_e5m2).astype(F32), "cpu", "f8E5M2.*float8_e4m3fn"),
        (lambda x: x.astype(jnp.int4).astype(F32), "cpu", "i4.*8 to 32 bits"),
        (lambda x: jnp.fft.rfft(x).real, "vulkan", "only for the CPU"),
        (lambda x: jnp.fft.rfft(x[:6]).real, "cpu", "stablehlo.fft"),
    ],
)
def test_what_is_not_supported_is_refused(function, target, advice):
    with pytest.raises(CompileError, match=advice):
        quiree.compile(function, np.ones(8, F32), targets=target)
