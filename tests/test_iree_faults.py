"""IREE still has the fault behind each workaround. When a test here fails, that workaround can go."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import user_edges
from conftest import require_device
from quiree.compiler import cache, linking, lowering, overwrites
from quiree.runtime.devices import open_device
from quiree.runtime.dtypes import BF16, F32, FP8, I32, U8, U32
from quiree.runtime.errors import CompileError
from quiree.targets.catalog import resolve
from user_code import Case, build, problems
from user_edges import counting, exact
from user_functions import corpus

MEMORY, NUMBERS, OVERWRITES = user_edges.memory(), user_edges.numbers(), user_edges.overwrites()
ENGINE = corpus(BF16)
X, NINE = counting(5, 6), np.array([9], I32)

# Stray indices stay inside the allocation, which ends in spare bytes.
WRONG_ON_CPU = {
    "gather_strays": exact(lambda x, i: x[i], counting(5, 1), NINE - 4),
    "scatter_strays": exact(lambda x, i: x.at[i * 0, i].set(0), X, NINE),
    "narrow_start": exact(lambda x, i: lax.dynamic_slice_in_dim(x, i[0], 2), X, np.array([-6], np.int8)),
    "argument_overwritten": MEMORY["kept_slice"],
    "overlapping_copy": MEMORY["kept_shifted"],
    **{
        name: OVERWRITES[name]
        for name in ("read_across_a_wait", "after_a_branch", "in_every_round", "from_itself")
    },
    "top_k": exact(lambda x: lax.top_k(x, 3), np.array([[1, -np.inf, -np.inf, np.nan]], F32)),
    "narrow_running_sum": Case(jnp.cumsum, [(np.ones(999, BF16),)]),
    "narrow_dot": ENGINE["dot"],
    "unsigned_dot": exact(lambda u: jnp.matmul(u, u.T, preferred_element_type=I32), np.full((2, 4), 200, U8)),
    "bool_dot": exact(lambda p: p @ p.T, np.ones((8, 32), bool)),
    **{name: NUMBERS[name] for name in ("fp8_from_bf16", "saturate_float32", "powers", "far_angles")},
}
WRONG_ON_LAVAPIPE = {
    "replayed_copies": Case(lambda x: (x, x), [(X + n,) for n in range(4)], exact=True),
    "sort": exact(jnp.sort, -np.arange(600, dtype=F32)),
    "fft": Case(lambda x: jnp.abs(jnp.fft.rfft(x)), [(counting(2, 64),)]),
    "remainder": exact(lax.rem, np.array([-(2**31)], I32), np.array([7], I32)),
    "log1p": Case(lambda x: jnp.log1p(x) / x, [(np.geomspace(1e-12, 1, 99, dtype=F32),)]),
}
UNCOMPILED = {
    "gather_with_gaps": ("cpu", user_edges.indices()["gather_from_slices"]),
    "unsigned_reverse": ("cpu", exact(lambda x: x[::-1], X.astype(U32))),
    "computed_padding": (
        "cpu",
        exact(lambda x: jnp.pad(x, 1, constant_values=jnp.sqrt(BF16.type(4))), X.astype(BF16)),
    ),
    "carried_twice": ("cpu", OVERWRITES["carried_twice"]),
    "empty_dot": ("cpu", exact(lambda x: x.T @ x, X[:0])),
    "fp8_arithmetic": ("cpu", exact(jnp.abs, X.astype(FP8))),
    "approximate_top_k": ("cpu", NUMBERS["approximate_top_k"]),
    "reduction": ("vulkan", ENGINE["rms_norm"]),
    "matmul": ("vulkan", ENGINE["projection"]),
    "unsigned_division": ("vulkan", exact(lambda x: x // 3, counting(8, 64, dtype=U32))),
    "integer_to_bf16": ("vulkan", exact(lambda x: x.astype(BF16), counting(8, 32, dtype=I32))),
    "cuda_matmul": ("cuda", ENGINE["prefill"]),
    "cuda_fp8": ("cuda", exact(lambda x: x.astype(FP8), X)),
}


@pytest.fixture(autouse=True)
def _without_workarounds(monkeypatch):
    monkeypatch.setattr(cache, "source_version", lambda: "IREE alone")
    monkeypatch.setattr(lowering, "repair", lambda *arguments: None)
    monkeypatch.setattr(overwrites, "operations_in", lambda *arguments: [])
    for name in ("_keep_arguments_intact", "_copy_before_overwriting"):
        monkeypatch.setattr(linking, name, lambda *arguments: None)


def stock(target):
    variant = resolve(target)[-1]
    return dataclasses.replace(variant, flags=tuple(f for f in variant.flags if "memoization" not in f))


def assert_all_wrong(cases, target):
    """Status 1 is a mistake in the child's own code, which shows no fault of IREE's."""
    found = problems(cases, stock(target))
    assert {name for name, problem in found.items() if "status 1:" not in problem} == set(cases), found


def test_wrong_answers_on_the_cpu():
    assert_all_wrong(WRONG_ON_CPU, "cpu")


def test_wrong_answers_on_lavapipe():
    require_device("vulkan")
    if not open_device("vulkan").is_software:
        pytest.skip("these faults depend on the driver, and this one is not lavapipe")
    assert_all_wrong(WRONG_ON_LAVAPIPE, "vulkan")


@pytest.mark.parametrize("name", UNCOMPILED)
def test_failures_to_compile(name):
    target, case = UNCOMPILED[name]
    with pytest.raises(CompileError, match="IREE can't compile"):
        build({name: case}, stock(target))
