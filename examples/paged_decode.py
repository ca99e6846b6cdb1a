"""Decodes two sequences over a paged KV cache, which stays on the device and is updated in place."""

import numpy as np

import quiree
from quiree import ops

SEQUENCES, STEPS, PAGE_SIZE, PAGES, HEADS, DIM = 2, 20, 8, 6, 2, 32


def step(cache, q, new_kv, slices, lengths, page_table):
    """Each sequence has one new token. In `new_kv`, head h has K at 2h and V at 2h + 1."""
    count, first_rows = np.int32([SEQUENCES]), np.arange(SEQUENCES + 1, dtype=np.int32)
    cache = ops.kv_cache_update(new_kv, slices, cache, count, page_size=PAGE_SIZE)
    pages = cache.reshape(PAGES, PAGE_SIZE, 2 * HEADS, DIM)
    return cache, ops.ragged_paged_attention(q, pages, lengths, page_table, first_rows, count)


def expected(q, history):
    """Attention in NumPy, over `history [tokens, sequences, 2 * heads, D]`."""
    weights = np.exp(np.einsum("shd,tshd->tsh", q, history[:, :, 0::2]) / DIM**0.5)
    return np.einsum("tsh,tshd->shd", weights / weights.sum(0), history[:, :, 1::2])


random = np.random.default_rng(0)
queries = random.standard_normal((STEPS, SEQUENCES, HEADS, DIM), np.float32)
keys_values = random.standard_normal((STEPS, SEQUENCES, 2 * HEADS, DIM), np.float32)

decode = quiree.jit(step, target="cpu", donate=0)
cache = decode.put(np.zeros((PAGES * PAGE_SIZE, 2 * HEADS, DIM), np.float32))
free, page_table = list(random.permutation(PAGES)), np.zeros((SEQUENCES, PAGES // SEQUENCES), np.int32)
for position in range(STEPS):
    page, offset = divmod(position, PAGE_SIZE)
    if offset == 0:
        page_table[:, page] = [free.pop() for _ in range(SEQUENCES)]
    # A slice is a column: its first slot in the cache, its first row of `new_kv`, and its length.
    slices = np.int32([page_table[:, page] * PAGE_SIZE + offset, range(SEQUENCES), [1] * SEQUENCES])
    lengths = np.full(SEQUENCES, position + 1, np.int32)
    # Indices are read at run time, so only the first step compiles.
    cache, y = decode(cache, queries[position], keys_values[position], slices, lengths, page_table)
    right = expected(queries[position], keys_values[: position + 1])
    np.testing.assert_allclose(np.asarray(y), right, atol=1e-4)
print(f"{STEPS} steps of {SEQUENCES} sequences match NumPy")
