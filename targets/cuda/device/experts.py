"""Sorts the rows of an expert matmul by expert, so that each tile of them reads one matrix."""

import triton
import triton.language as tl

from quiree.targets.cuda.device.numbers import clamp, live_rows

_AT_ONCE = tl.constexpr(1024)


@triton.jit
def _choices(experts: tl.tensor, start: tl.tensor, count: tl.tensor, c: tl.constexpr) -> tl.tuple:
    """Rows from `count` on get an expert that does not exist."""
    rows = start + tl.arange(0, _AT_ONCE)
    chosen = clamp(tl.load(experts + rows, rows < count, 0), 0, c.matrices - 1)
    return rows, tl.where(rows < count, chosen, c.matrices)


@triton.jit
def group_by_expert(
    live: tl.tensor, experts: tl.tensor, tiles: tl.tensor, order: tl.tensor, c: tl.constexpr
) -> None:
    """A program for each expert lists its rows in `order`, and its tiles as (expert, first, stop) there.

    Expert e's tiles start at number `first // tokens + e`. That leaves room for those of the experts
    before it, however their rows fall, with no need to count them. Spare tiles are empty.
    """
    expert, count = tl.program_id(0), live_rows(live, c.rows, c.bucket)
    first = 0
    for start in range(0, count, _AT_ONCE):
        first += tl.sum((_choices(experts, start, count, c)[1] < expert).to(tl.int32))
    stop = first
    for start in range(0, count, _AT_ONCE):
        rows, chosen = _choices(experts, start, count, c)
        own = (chosen == expert).to(tl.int32)
        tl.store(order + stop + tl.cumsum(own, 0) - 1, rows, chosen == expert)
        stop += tl.sum(own)

    first_tile = first // c.tokens + expert
    stop_tile = tl.where(expert == c.matrices - 1, c.tiles, stop // c.tokens + expert + 1)
    for start in range(first_tile, stop_tile, _AT_ONCE):
        numbers = start + tl.arange(0, _AT_ONCE)
        at, inside = tiles + 3 * numbers, numbers < stop_tile
        tl.store(at, expert, inside)
        tl.store(at + 1, first + (numbers - first_tile) * c.tokens, inside)
        tl.store(at + 2, stop, inside)
