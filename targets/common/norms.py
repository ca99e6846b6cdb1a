"""RMS normalization, alone and after a residual sum."""

import jax

from quiree.ops.norms import FUSED_ADD_RMS_NORM, RMS_NORM
from quiree.targets import builder as b
from quiree.targets.common.rows import Row, Team, Teams, like, row_count, sum_of_squares
from quiree.targets.variant import Site, kernel


def inverse_rms(squares: b.Value, dim: int, eps: float) -> b.Value:
    return 1.0 / b.sqrt(b.fma(squares, 1 / dim, eps))


@kernel(RMS_NORM)
def rms_norm(site: Site, x: jax.Array, weight: jax.Array, *, eps: float) -> jax.Array:
    def body(team: Team, x: b.Buffer, weight: b.Buffer, result: b.Buffer) -> None:
        values, weights, normed, squares = team.row(x), Row(weight), team.output(result), sum_of_squares(team)
        for at in team.sweep():
            squares.take(values[at])
        factor = inverse_rms(squares.result(), team.width, eps)
        for at in team.sweep(prefetch=[values, normed]):
            normed[at] = values[at] * factor * weights[at]

    teams = Teams(site, row_count(x), x.shape[-1], x.dtype, folds=True)
    return teams.launch("rms_norm", body, [x, weight], [like(x)])[0]


@kernel(FUSED_ADD_RMS_NORM)
def fused_add_rms_norm(
    site: Site, residual: jax.Array, x: jax.Array, weight: jax.Array, *, eps: float
) -> list[jax.Array]:
    def body(team: Team, weight: b.Buffer, *buffers: b.Buffer) -> None:
        (residual, x, total), normed = map(team.row, buffers[:3]), team.output(buffers[3])
        weights, squares = Row(weight), sum_of_squares(team)
        for at in team.sweep(prefetch=[residual, total]):
            total[at] = residual[at] + x[at]
            squares.take(total[at])
        factor = inverse_rms(squares.result(), team.width, eps)
        for at in team.sweep(prefetch=[x, normed]):
            normed[at] = total[at] * factor * weights[at]

    teams = Teams(site, row_count(x), x.shape[-1], x.dtype, folds=True)
    return teams.launch("fused_add_rms_norm", body, [weight, residual, x], [like(x), like(x)])
