"""Expert projections on the CPU. Rows are sorted by expert, so each chosen matrix is read once."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from quiree.ops.experts import EXPERT_GATE, EXPERT_REDUCE, GATHER_QMM
from quiree.runtime.arrays import PackedWeight
from quiree.runtime.dtypes import F32, DType
from quiree.runtime.integers import ceil_div
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets.activations import ACTIVATIONS
from quiree.targets.cpu import cpu_variant
from quiree.targets.cpu.affine import AffineMatrix
from quiree.targets.cpu.matmul import Projection, matmul
from quiree.targets.cpu.routing import ByExpert
from quiree.targets.variant import DeclinedError, Site, kernel


def _project(
    site: Site,
    x: jax.Array,
    weights: Sequence[PackedWeight],
    experts: jax.Array,
    dtype: DType,
    finish: Callable[..., b.Value],
) -> jax.Array:
    rows_per_expert = ceil_div(experts.size, weights[0].matrices)
    widest = max(weight.bits for weight in weights)
    matrices = [
        AffineMatrix(cpu_variant(site), weight, rows_per_expert, None, widest, always_tiled=True)
        for weight in weights
    ]
    routing = ByExpert(site, experts, weights[0].matrices, shared=x.ndim == 2)
    (result,) = matmul(f"experts{widest}", [x], [Projection(matrices, dtype, finish)], routing)
    return result.reshape(*experts.shape, weights[0].n)


@kernel(GATHER_QMM)
def gather_qmm(site: Site, x: jax.Array, weight: PackedWeight, experts: jax.Array) -> jax.Array:
    dtype = jnp.promote_types(x.dtype, weight.scales.dtype)
    return _project(site, x, [weight], experts, dtype, lambda spot, sums: sums)


@kernel(EXPERT_GATE)
def expert_gate(
    site: Site, x: jax.Array, gate: PackedWeight, up: PackedWeight, experts: jax.Array, *, activation: str
) -> jax.Array:
    if gate.group_size != up.group_size:
        raise DeclinedError("gate and up have different group sizes")
    return _project(
        site, x, [gate, up], experts, x.dtype, lambda spot, gates, ups: ACTIVATIONS[activation](gates) * ups
    )


@kernel(EXPERT_REDUCE)
def expert_reduce(
    site: Site, h: jax.Array, down: PackedWeight, experts: jax.Array, routes: jax.Array
) -> jax.Array:
    (tokens, chosen), n, lanes = experts.shape, down.n, cpu_variant(site).lanes

    def weigh(live: b.Buffer | None, parts: b.Buffer, weights: b.Buffer, result: b.Buffer) -> None:
        def add_up(token: b.Value, column: b.Index, count: int | None) -> None:
            total = b.Variable(0.0, F32, lanes)
            for row in b.loop(token * chosen, (token + 1) * chosen):
                total.set(b.fma(parts.load(row * n + column, lanes, count=count), weights[row], total))
            result.store(token * n + column, total, count=count)

        for token in b.share(site.live_rows(live, tokens)):
            for column in b.loop(0, n - n % lanes, lanes):
                add_up(token, column, None)
            if n % lanes:
                add_up(token, n - n % lanes, n % lanes)

    parts = _project(site, h, [down], experts, F32, lambda spot, sums: sums)
    result = Tensor.of([tokens, n], h.dtype)
    return b.launch("weigh_experts", "cpu", b.Cores(tokens), weigh, [site.live, parts, routes], [result])[0]
