"""Fits rows of any magnitude into f16, each by its own power of two, which costs no precision."""

from collections.abc import Sequence
from typing import Any

from quiree.runtime.dtypes import F32, I32
from quiree.runtime.integers import ceil_div
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets.simt.matrices import Matrix
from quiree.targets.simt.product import Choice, Product
from quiree.targets.simt.workgroups import THREADS, Job, launch_jobs
from quiree.targets.variant import Site

# The threads that share a row.
_TEAM = 32
_BIAS, _MANTISSA_BITS = 127, 23
# A row's largest value gets this exponent. With f16's last, 15, it could round to infinity.
_TOP = 14
_LARGEST_SHIFT = 126


def power_of_two(exponent: b.Value) -> b.Value:
    return (exponent + _BIAS << _MANTISSA_BITS).bitcast(F32)


def unshifted(total: b.Value, shift: b.Value) -> b.Value:
    """`total / 2**shift`. Two rows' shifts together may exceed an f32's exponents."""
    half = shift >> 1
    return total * power_of_two(-half) * power_of_two(half - shift)


def row_shifts(site: Site, products: Sequence[Product]) -> list[list[Any]]:
    """For each product's x, then its weights, the int32 exponent by which to scale each row, or None.

    One dispatch finds them all, and reads a matrix that several products share once.
    """
    jobs: dict[int, Job] = {}
    for product in products:
        if not product.x.fits_f16:
            jobs[id(product.x)] = _job(site, product.x, product.rows, Choice())
        for weight in product.weights:
            if not weight.fits_f16:
                jobs[id(weight)] = _job(Site(site.variant), weight, product.n, product.choice)
    shifts = dict(zip(jobs, launch_jobs(site, list(jobs.values())), strict=True)) if jobs else {}
    return [[shifts.get(id(matrix)) for matrix in (product.x, *product.weights)] for product in products]


def _job(site: Site, matrix: Matrix, rows: int, choice: Choice) -> Job:
    teams = THREADS // _TEAM

    def workgroup(number: b.Value, live: b.Buffer | None, indices: b.Buffer | None, *rest: b.Buffer) -> None:
        (*buffers, shifts), thread = rest, b.thread()
        read, found, largest = matrix.reader(*buffers), b.scratch(THREADS, I32), b.Variable(0, I32)
        row, member = number * teams + thread // _TEAM, thread % _TEAM
        is_live = row < site.live_rows(live, rows)
        with b.when(is_live):
            first = choice.matrix(indices, 0) * rows
            for column in b.loop(member * matrix.run, matrix.k, _TEAM * matrix.run):
                largest.set(b.maximum(largest, read(first + row, 1, column, matrix.run).bound()))
        found[thread] = largest
        b.barrier()
        with b.when(is_live & member.equals(0)):
            for other in b.loop(1, _TEAM):
                largest.set(b.maximum(largest, found[thread + other]))
            shifts[row] = b.minimum(_BIAS + _TOP - (largest >> _MANTISSA_BITS), _LARGEST_SHIFT)

    inputs = [site.live, choice.indices, *matrix.arrays]
    return Job("row_ranges", ceil_div(rows, teams), THREADS, workgroup, inputs, Tensor.of([rows], I32))
