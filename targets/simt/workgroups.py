"""Launches any number of workgroups, and shares items among a workgroup's threads."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from quiree.runtime.integers import ceil_div
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets.variant import Site

# The multiprocessors of a large GPU. Default tiles shrink until a launch occupies them all.
MULTIPROCESSORS = 128
THREADS = 128

_AXIS_LIMIT = 65535


@dataclass(frozen=True)
class Job:
    """`body(number, *inputs, output)`, for `count` workgroups of `threads` threads."""

    name: str
    count: int
    threads: int
    body: Callable[..., None]
    inputs: Sequence[Any]
    output: Tensor
    subgroup_size: int | None = None


def launch_jobs(site: Site, jobs: Sequence[Job]) -> list[jax.Array]:
    """One dispatch for jobs with as many threads. It may have more workgroups than one axis holds."""
    count, inputs = sum(job.count for job in jobs), [array for job in jobs for array in job.inputs]
    layers = ceil_div(count, _AXIS_LIMIT)
    across = ceil_div(count, layers)

    def numbered(*buffers: b.Buffer | None) -> None:
        number = b.workgroup(1) * across + b.workgroup(0) if layers > 1 else b.workgroup(0)
        remaining, first = iter(buffers), 0
        for job, output in zip(jobs, buffers[len(inputs) :], strict=True):
            with b.when((number >= first) & (number < first + job.count)):
                job.body(number - first, *itertools.islice(remaining, len(job.inputs)), output)
            first += job.count

    (threads,) = {job.threads for job in jobs}
    grid = b.Blocks((across, layers), threads, subgroup_size=jobs[0].subgroup_size)
    return b.launch(jobs[0].name, site.variant.backend, grid, numbered, inputs, [job.output for job in jobs])


def launch_items(
    site: Site,
    name: str,
    rows: int,
    per_row: int,
    body: Callable[..., None],
    inputs: Sequence[Any],
    output: Tensor,
) -> jax.Array:
    """Runs `body(row, item, *inputs, output)` in a thread for each item of each live row."""

    def workgroup(number: b.Value, live: b.Buffer | None, *buffers: b.Buffer) -> None:
        item = number * THREADS + b.thread()
        with b.when(item < site.live_rows(live, rows) * per_row):
            body(item // per_row, item % per_row, *buffers)

    count = ceil_div(rows * per_row, THREADS)
    return launch_jobs(site, [Job(name, count, THREADS, workgroup, [site.live, *inputs], output)])[0]


def each_item(items: int, threads: int) -> Iterator[b.Value]:
    """This thread's share of `items`, unrolled, so that the loads for all of them can be in flight."""
    for first in range(0, items, threads):
        item = b.thread() + first
        if first + threads <= items:
            yield item
        else:
            with b.when(item < items):
                yield item
