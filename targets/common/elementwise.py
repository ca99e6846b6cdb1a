"""The residual sum, the SiLU gate and the cast to fp8."""

import jax

from quiree.ops.elementwise import RESIDUAL_ADD, SILU_MUL
from quiree.ops.kv_quantization import FP8_MAX, TO_FP8
from quiree.runtime.dtypes import FP8
from quiree.targets import builder as b
from quiree.targets.activations import silu
from quiree.targets.common.rows import Team, Teams, like, row_count
from quiree.targets.variant import Site, kernel


def _in_long_rows(site: Site, x: jax.Array) -> Teams:
    """Where columns mean nothing, a row is all of one token, or without buckets the whole array."""
    return Teams(site, site.bucket, x.size // site.bucket, x.dtype)


@kernel(RESIDUAL_ADD)
def residual_add(site: Site, residual: jax.Array, x: jax.Array) -> jax.Array:
    def body(team: Team, *buffers: b.Buffer) -> None:
        residual, x, total = rows = *map(team.row, buffers[:-1]), team.output(buffers[-1])
        for at in team.sweep(prefetch=rows):
            total[at] = residual[at] + x[at]

    return _in_long_rows(site, x).launch("residual_add", body, [residual, x], [like(x)])[0]


@kernel(SILU_MUL)
def silu_mul(site: Site, gate_up: jax.Array) -> jax.Array:
    dim = gate_up.shape[-1] // 2

    def body(team: Team, gate_up: b.Buffer, result: b.Buffer) -> None:
        gate, gated = team.row(gate_up, width=2 * dim), team.output(result)
        up = gate.after(dim)
        for at in team.sweep(prefetch=[gate, up, gated]):
            gated[at] = silu(gate[at]) * up[at]

    teams = Teams(site, row_count(gate_up), dim, gate_up.dtype)
    return teams.launch("silu_mul", body, [gate_up], [like(gate_up, width=dim)])[0]


@kernel(TO_FP8)
def to_fp8(site: Site, x: jax.Array) -> jax.Array:
    def body(team: Team, *buffers: b.Buffer) -> None:
        x, codes = rows = *map(team.row, buffers[:-1]), team.output(buffers[-1])
        for at in team.sweep(prefetch=rows):
            codes[at] = b.maximum(-FP8_MAX, b.minimum(FP8_MAX, x[at]))  # In this order, NaN stays NaN.

    return _in_long_rows(site, x).launch("to_fp8", body, [x], [like(x, FP8)])[0]
