"""Launches any number of workgroups, and shares items among a workgroup's threads."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets.variant import Site

# The multiprocessors of a large GPU. Default tiles shrink until a launch occupies them all.
MULTIPROCESSORS = 128
THREADS = 128

_AXIS_LIMIT = 65535


def launch_workgroups(
    site: Site,
    name: str,
    count: int,
    threads: int,
    body: Callable[..., None],
    inputs: Sequence[Any],
    output: Tensor,
) -> jax.Array:
    """Runs `body(number, *inputs, output)` in `count` workgroups, which may be more than one axis holds."""
    layers = -(-count // _AXIS_LIMIT)
    across = -(-count // layers)

    def numbered(*buffers: b.Buffer | None) -> None:
        number = b.workgroup(1) * across + b.workgroup(0) if layers > 1 else b.workgroup(0)
        with b.when(number < count):
            body(number, *buffers)

    return b.launch(
        name, site.variant.backend, b.Blocks((across, layers), threads), numbered, inputs, [output]
    )[0]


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

    count = -(-rows * per_row // THREADS)
    return launch_workgroups(site, name, count, THREADS, workgroup, [site.live, *inputs], output)


def each_item(items: int, threads: int) -> Iterator[b.Value]:
    """This thread's share of `items`, unrolled, so that the loads for all of them can be in flight."""
    for first in range(0, items, threads):
        item = b.thread() + first
        if first + threads <= items:
            yield item
        else:
            with b.when(item < items):
                yield item
