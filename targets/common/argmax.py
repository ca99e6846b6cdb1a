"""The greedy choice of a token. Of a long row, only the chunk with the largest value is searched."""

import math

import jax

from quiree.ops.argmax import ARGMAX_ROWS
from quiree.runtime.dtypes import F32, I32
from quiree.runtime.integers import ceil_div
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets.common.rows import Fold, Row, Team, Teams, like, row_count
from quiree.targets.variant import Site, kernel

_CHUNK = 1024


def _highest(team: Team, values: Row, width: int) -> b.Value:
    """NaN counts as -inf, since `maximum` then gives its second operand."""
    highest = Fold(team, b.maximum, -math.inf)
    for at in team.sweep(width, prefetch=[values]):
        highest.take(values[at])
    return highest.result()


def _first_equal(team: Team, values: Row, width: int, wanted: b.Value) -> b.Value:
    first = Fold(team, b.minimum, width - 1, I32)
    for at in team.sweep(width):
        first.take(b.where(values[at].equals(wanted), at.columns(), width - 1))
    return first.result()


@kernel(ARGMAX_ROWS)
def argmax_rows(site: Site, x: jax.Array) -> jax.Array:
    rows, n = row_count(x), x.shape[-1]
    width = n if n <= 2 * _CHUNK else _CHUNK
    chunks = ceil_div(n, width)

    def chunk_start(chunk: b.Value) -> b.Value:
        """The last chunk overlaps the one before it, and so is whole too."""
        return b.minimum(b.as_index(chunk) * width, n - width)

    def find_peaks(team: Team, x: b.Buffer, peaks: b.Buffer) -> None:
        values = Row(x, team.index // chunks * n + chunk_start(team.index % chunks), width)
        peak = _highest(team, values, width)
        with team.once():
            peaks[team.index] = peak

    def find_column(team: Team, x: b.Buffer, peaks: b.Buffer | None, result: b.Buffer) -> None:
        values, start = team.row(x, width=n), b.as_index(0)
        if peaks is None:
            highest = _highest(team, values, n)
        else:
            row_peaks = team.row(peaks, width=chunks)
            highest = _highest(team, row_peaks, chunks)
            start = chunk_start(_first_equal(team, row_peaks, chunks, highest))
        column = start.to(I32) + _first_equal(team, values.after(start), width, highest)
        with team.once():
            result[team.index] = b.where(highest > -math.inf, column, 0)

    peaks = None
    if width < n:
        teams = Teams(site, rows * chunks, width, x.dtype, folds=True, aligned_to=[n])
        (peaks,) = teams.launch("argmax_peaks", find_peaks, [x], [like(x, F32, chunks)])
    aligned_to = [] if peaks is None else [n, chunks]
    teams = Teams(site, rows, width, x.dtype, folds=True, aligned_to=aligned_to)
    return teams.launch("argmax_rows", find_column, [x, peaks], [Tensor.of(x.shape[:-1], I32)])[0]
