"""Checks on index values, run on the host before anything is written. A manifest names them."""

import operator
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from quiree.runtime.dtypes import HostArray
from quiree.runtime.errors import ArgumentError
from quiree.runtime.integers import ceil_div

Limits = dict[str, int | str]

# Up to this many items, a Python loop ends before NumPy's calls would.
_FEW = 24


def indices_below(indices: HostArray, *, name: str, count: int, of: str) -> None:
    if 0 < indices.size <= _FEW and min(few := indices.ravel().tolist()) >= 0 and max(few) < count:
        return
    outside = ((indices < 0) | (indices >= count)).ravel()
    if outside.any():
        first = int(outside.argmax())
        place = ", ".join(map(str, np.unravel_index(first, indices.shape)))
        where = f" at position {place}" if indices.ndim else ""
        raise ArgumentError(
            f"{name} is {indices.flat[first]}{where}; expected 0 to {count - 1}, "
            f"since the count of {of} is {count}"
        )


def not_negative(value: HostArray, *, name: str) -> None:
    if value.item() < 0:
        raise ArgumentError(f"{name} is {value.item()}; expected 0 or more")


def count_within(value: HostArray, *, name: str, count: int, of: str) -> None:
    if not 0 <= value.item() <= count:
        raise ArgumentError(f"{name} is {value.item()}; expected 0 to {count}, the count of {of}")


def span_within(start: HostArray, *, name: str, length: int, count: int, of: str) -> None:
    if not 0 <= start.item() <= count - length:
        raise ArgumentError(
            f"{name} is {start.item()}; expected 0 to {count - length}, "
            f"so that {length} tokens fit the {count} positions of {of}"
        )


def _slice_faults(to: Any, source: Any, length: Any, tokens: int, rows: int, page_size: int) -> list[Any]:
    """Whether a slice breaks each of its own rules. Takes integers, or int64 arrays of them."""
    return [
        source < 0,
        to < 0,
        (length < 1) | (length > page_size),
        source + length > tokens,
        to + length > rows,
        to % page_size + length > page_size,
    ]


def _slices_are_sound(live: HostArray, tokens: int, rows: int, page_size: int) -> bool:
    to, source, length = live.astype(np.int64)
    if np.any(_slice_faults(to, source, length, tokens, rows, page_size)):
        return False
    # Starts and ends sort alike wherever the ranges are disjoint.
    abut = np.sort(source + length)[:-1] == np.sort(source)[1:]
    return bool((abut & (np.sort(to + length)[:-1] <= np.sort(to)[1:])).all())


def cache_slices(slices: HostArray, num_slices: HostArray, *, tokens: int, rows: int, page_size: int) -> None:
    """The slices of `kv_cache_update`: each one's own rules, then their sources, then their destinations."""
    count_within(num_slices, name="num_slices", count=slices.shape[1], of="columns in slices")
    live = slices[:, : num_slices.item()]
    if live.shape[1] > _FEW and _slices_are_sound(live, tokens, rows, page_size):
        return
    destinations, sources = [], []
    for index, (to, source, length) in enumerate(live.T.tolist()):
        faults = _slice_faults(to, source, length, tokens, rows, page_size)
        if True in faults:
            problems = (
                f"new_kv_start={source}; expected 0 or more",
                f"kv_cache_start={to}; expected 0 or more",
                f"slice_len={length}; expected 1 to page_size={page_size}",
                f"new_kv_start={source} and slice_len={length}, so it ends past the {tokens} rows of new_kv",
                f"kv_cache_start={to} and slice_len={length}, so it ends past the {rows} rows of kv_cache",
                f"kv_cache_start={to} and slice_len={length}, so it runs from page {to // page_size} "
                f"into page {(to + length - 1) // page_size}; split it where the page ends",
            )
            raise ArgumentError(f"slice {index} has {problems[faults.index(True)]}")
        destinations.append((to, to + length, index))
        sources.append((source, source + length, index))
    for (_, end, first), (start, _, second) in pairwise(sorted(sources)):
        if end != start:
            raise ArgumentError(
                f"slice {first} ends at row {end} of new_kv, but the next, slice {second}, starts at "
                f"{start}; expected sources with no gap or overlap"
            )
    for (start, end, first), (next_start, next_end, second) in pairwise(sorted(destinations)):
        if end > next_start:
            raise ArgumentError(
                f"slice {first} writes rows [{start}, {end}) of kv_cache and slice {second} writes "
                f"[{next_start}, {next_end}); expected destinations that do not overlap"
            )


def paged_sequences(
    kv_lens: HostArray,
    page_indices: HostArray,
    cu_q_lens: HostArray,
    num_seqs: HostArray,
    *,
    tokens: int,
    pages: int,
    page_size: int,
) -> None:
    """The lengths and page tables of `ragged_paged_attention`. Padding may hold anything."""
    count_within(num_seqs, name="num_seqs", count=len(kv_lens), of="entries in kv_lens")
    count, pages_per_seq = num_seqs.item(), page_indices.shape[1]
    lengths, bounds = kv_lens[:count].tolist(), cu_q_lens[: count + 1].tolist()
    longest = max(lengths, default=0)
    if longest > pages_per_seq * page_size:
        raise ArgumentError(
            f"sequence {lengths.index(longest)} has kv_len={longest}, which needs "
            f"{ceil_div(longest, page_size)} pages of {page_size}; "
            f"page_indices has pages_per_seq={pages_per_seq}"
        )
    if bounds[-1] > tokens:
        raise ArgumentError(f"cu_q_lens[{count}] is {bounds[-1]}; expected at most the {tokens} rows of q")
    q_lens = list(map(operator.sub, bounds[1:], bounds))
    if True in (too_long := list(map(operator.gt, q_lens, lengths))):
        at = too_long.index(True)
        raise ArgumentError(
            f"sequence {at} has q_len={q_lens[at]} and kv_len={lengths[at]}; "
            "expected q_len <= kv_len, since kv_len counts the new tokens too"
        )
    if min(q_lens, default=0) < 0:
        at = q_lens.index(min(q_lens))
        raise ArgumentError(
            f"cu_q_lens decreases from {bounds[at]} to {bounds[at + 1]} at sequence {at}; "
            "expected a running sum of query lengths"
        )
    if bounds[0]:
        raise ArgumentError(f"cu_q_lens[0] is {bounds[0]}; expected 0")
    table = page_indices[:count, : ceil_div(longest, page_size)]
    if count > 1:  # Shorter sequences leave padding in the table.
        table = table * (np.arange(0, longest, page_size) < kv_lens[:count, None])
    indices_below(table, name="page_indices", count=pages, of="pages")


GUARDS: dict[str, Callable[..., None]] = {
    guard.__name__: guard
    for guard in (indices_below, not_negative, count_within, span_within, cache_slices, paged_sequences)
}
