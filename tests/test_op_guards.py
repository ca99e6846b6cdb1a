"""The guards against checks that list every row, on batches small and large."""

import numpy as np
import pytest

from quiree.runtime.errors import ArgumentError
from quiree.runtime.guards import cache_slices, paged_sequences

PAGE = 4


def passes(guard, *arrays, **limits):
    try:
        guard(*arrays, **limits)
    except ArgumentError:
        return False
    return True


def nudge(rng, array):
    array.flat[rng.integers(array.size)] += rng.choice([-PAGE, -1, 0, 1, PAGE, 1000])


@pytest.mark.parametrize("count", [1, 3, 24, 25, 100])
def test_slices_pass_exactly_when_every_row_is_sound(count):
    rng, outcomes = np.random.default_rng(count), set()
    for _ in range(150):
        lengths = rng.integers(1, PAGE + 1, count)
        starts = rng.permutation(count + 1)[:count] * PAGE + rng.integers(0, PAGE + 1 - lengths)
        slices = rng.permutation(np.array([starts, lengths.cumsum() - lengths, lengths], np.int32), axis=1)
        nudge(rng, slices)
        tokens, rows = int(lengths.sum()), (count + 1) * PAGE

        read = sorted(row for _, start, length in slices.T for row in range(start, start + length))
        runs = [range(start, start + length) for start, _, length in slices.T]
        written = [row for run in runs for row in run]
        sound = (
            all(len({row // PAGE for row in run}) == 1 for run in runs)
            and len(written) == len(set(written) & set(range(rows)))
            and read == list(range(max(read[0], 0), min(read[-1] + 1, tokens)))
        )
        assert (
            passes(cache_slices, slices, np.int32([count]), tokens=tokens, rows=rows, page_size=PAGE) == sound
        )
        outcomes.add(sound)
    assert outcomes == {True, False}


@pytest.mark.parametrize("count", [1, 3, 40])
def test_sequences_pass_exactly_when_every_key_has_a_page(count):
    rng, outcomes, pages = np.random.default_rng(count), set(), 6
    for _ in range(150):
        kv_lens = rng.integers(0, 3 * PAGE + 1, count + 1, np.int32)
        bounds = np.int32([0, *rng.integers(0, kv_lens + 1).cumsum()])
        table = rng.integers(0, pages, (count + 1, 3), np.int32)
        table[np.arange(3) * PAGE >= kv_lens[:, None]] = -1
        tokens = int(bounds[count])
        nudge(rng, (kv_lens, bounds, table)[rng.integers(3)])

        sound = bounds[0] == 0 and all(
            0 <= bounds[i + 1] - bounds[i] <= kv_lens[i] <= 3 * PAGE
            and bounds[i + 1] <= tokens
            and all(0 <= table[i, key // PAGE] < pages for key in range(kv_lens[i]))
            for i in range(count)
        )
        arrays = kv_lens, table, bounds, np.int32([count])
        assert passes(paged_sequences, *arrays, tokens=tokens, pages=pages, page_size=PAGE) == sound
        outcomes.add(sound)
    assert outcomes == {True, False}
