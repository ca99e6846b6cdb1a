"""Attention for tiles of queries. A tile's rows are one KV head's queries, by token and then by head."""

import triton
import triton.language as tl

from quiree.targets.cuda.arguments import Cache, Lengths
from quiree.targets.cuda.device.numbers import LOG2_E, clamp, computed_once, converted

_COPIED_AT_ONCE = tl.constexpr(4096)
_NO_SCORE = tl.constexpr(float("-inf"))


@triton.jit
def _long_sequences(lengths: Lengths, c: tl.constexpr) -> tl.tuple:
    """Each sequence's first query, and its count of them. One that is left to another kernel has none."""
    numbers = tl.arange(0, triton.next_power_of_2(c.room))
    used = numbers < clamp(tl.load(lengths.num_seqs), 0, c.room)
    firsts = clamp(tl.load(lengths.bounds + numbers, used, 0), 0, c.tokens)
    counts = clamp(tl.load(lengths.bounds + numbers + 1, used, 0), 0, c.tokens) - firsts
    return firsts, tl.where(counts > c.few_tokens, counts, 0)


@triton.jit
def _paged_tiles(lengths: Lengths, c: tl.constexpr) -> tl.tensor:
    return tl.cdiv(_long_sequences(lengths, c)[1] * c.group, c.rows)


@triton.jit
def _copy_other_rows(lengths: Lengths, others: tl.tensor, result: tl.tensor, c: tl.constexpr) -> None:
    firsts, counts = _long_sequences(lengths, c)
    width: tl.constexpr = c.kv_heads * c.group * c.dim
    for token in range(tl.program_id(0), c.tokens, tl.num_programs(0)):
        if tl.sum(((firsts <= token) & (token < firsts + counts)).to(tl.int32)) == 0:
            for start in range(0, width, _COPIED_AT_ONCE):
                columns = start + tl.arange(0, _COPIED_AT_ONCE)
                at = token * width + columns
                tl.store(result + at, tl.load(others + at, columns < width, 0.0), columns < width)


@triton.jit
def _tanh(value: tl.tensor) -> tl.tensor:
    """The exponential form cancels near 0, where a series takes over."""
    far = 1 - 2 / (tl.exp2(value * (2 * LOG2_E)) + 1)
    square = value * value
    return tl.where(square < 0.01, value * tl.fma(square, tl.fma(square, 2 / 15, -1 / 3), 1.0), far)


@triton.jit
def _read(data: tl.tensor, cache: Cache, rows: tl.tensor, used: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """[keys, D]: as they are stored, but int4 is decoded to f32. Unused keys are zero, never NaN."""
    width: tl.constexpr = triton.next_power_of_2(max(c.dim, 16))
    packing: tl.constexpr = 2 if c.format == "int4" else 1
    columns = tl.arange(0, width // packing)[None, :]
    stored = tl.load(
        data + rows[:, None] * (c.dim // packing) + columns, used[:, None] & (columns < c.dim // packing), 0.0
    )
    if c.format == "int4":
        count: tl.constexpr = (c.dim + c.group_size - 1) // c.group_size
        groups = tl.arange(0, max(width // c.group_size, 1))[None, :]
        at, inside = rows[:, None] * count + groups, used[:, None] & (groups < count)
        scales, zeros = tl.load(cache.scales + at, inside, 0.0), tl.load(cache.zeros + at, inside, 0.0)
        codes = tl.join(stored & 15, stored >> 4).to(tl.float32)
        codes = codes.reshape(c.keys, groups.numel, width // groups.numel)
        stored = tl.fma(codes, scales[:, :, None], zeros[:, :, None]).reshape(c.keys, width)
    return stored


@triton.jit
def _rounded(stored: tl.tensor, scale: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if scale is not None:
        stored = computed_once((converted(stored, tl.float32) * scale).to(dtype))
    elif stored.dtype != dtype:
        stored = computed_once(converted(stored, dtype))
    return stored


@triton.jit
def _scores(queries: tl.tensor, cache: Cache, rows: tl.tensor, used: tl.tensor, c: tl.constexpr) -> tl.tensor:
    """In units of ln 2. Quantized keys are not rounded to 16 bits, as the softmax would magnify that."""
    stored = _read(cache.k, cache, rows, used, c)
    keys = _rounded(stored, c.k_scale, queries.dtype)
    products = tl.dot(queries, keys.T)
    if c.format == "int4":
        rest = _rounded(stored - keys.to(tl.float32), None, queries.dtype)
        products = tl.dot(queries, rest.T, products)
    elif c.format is not None:
        products *= tl.load(cache.scales + rows, used, 0.0)[None, :]
    if c.soft_cap is None:
        return products * (c.scale * LOG2_E)
    else:
        return _tanh(products * (c.scale / c.soft_cap)) * (c.soft_cap * LOG2_E)


@triton.jit
def _values(
    cache: Cache, rows: tl.tensor, used: tl.tensor, dtype: tl.constexpr, c: tl.constexpr
) -> tl.tensor:
    if cache.v is not None:
        return _read(cache.v, cache, rows, used, c)
    elif c.format is None or c.format == "int4":
        return _rounded(_read(cache.k, cache, rows + 1, used, c), c.v_scale, dtype)
    else:
        scales = tl.load(cache.scales + rows + 1, used, 0.0)[:, None]
        return _rounded(_read(cache.k, cache, rows + 1, used, c), scales, dtype)


@triton.jit
def _key_rows(
    lengths: Lengths,
    sequence: tl.tensor,
    kv_head: tl.tensor,
    keys: tl.tensor,
    used: tl.tensor,
    c: tl.constexpr,
) -> tl.tensor:
    if lengths.table is None:
        return (sequence * c.kv_heads + kv_head) * c.capacity + keys
    else:
        pages = tl.load(lengths.table + sequence * (c.capacity // c.page_size) + keys // c.page_size, used, 0)
        return ((clamp(pages, 0, c.pages - 1) * c.page_size + keys % c.page_size) * c.kv_heads + kv_head) * 2


@triton.jit
def _start(end: tl.tensor, c: tl.constexpr) -> tl.tensor:
    return 0 if c.window is None else tl.maximum(end - c.window, 0)


@triton.jit
def tensor_core_attention(
    q: tl.tensor, cache: Cache, lengths: Lengths, others: tl.tensor, result: tl.tensor, c: tl.constexpr
) -> None:
    """The grid has a program for each tile, unless bounds that decrease make for more tiles.

    `others` has the answers for the rows that no long sequence owns.
    """
    if others is not None:
        _copy_other_rows(lengths, others, result, c)
    each: tl.constexpr = (c.tokens * c.group + c.rows - 1) // c.rows
    tiles = c.room * each if lengths.table is None else tl.sum(_paged_tiles(lengths, c))
    for item in tl.range(tl.program_id(0), tiles * c.kv_heads, tl.num_programs(0), disable_licm=True):
        # Later queries see more keys, so they start first.
        _attend(q, cache, lengths, result, tiles - 1 - item // c.kv_heads, item % c.kv_heads, c)


@triton.jit
def _attend(
    q: tl.tensor,
    cache: Cache,
    lengths: Lengths,
    result: tl.tensor,
    tile: tl.tensor,
    kv_head: tl.tensor,
    c: tl.constexpr,
) -> None:
    # The sequence's first query sees the keys before `reach`, and each later one sees one more.
    if lengths.table is None:
        sequence, tile, count = tile % c.room, tile // c.room, c.tokens
        length = clamp(tl.load(lengths.kv_len), 0, c.capacity)
        reach = clamp(tl.load(lengths.pos_offset), 0, c.capacity) + 1 if c.causal else length
    else:
        tiles = _paged_tiles(lengths, c)
        earlier = tl.cumsum(tiles, 0) <= tile
        sequence, tile = tl.sum(earlier.to(tl.int32)), tile - tl.sum(tl.where(earlier, tiles, 0))
        first = clamp(tl.load(lengths.bounds + sequence), 0, c.tokens)
        count = clamp(tl.load(lengths.bounds + sequence + 1), 0, c.tokens) - first
        length = clamp(tl.load(lengths.kv_lens + sequence), 0, c.capacity)
        reach = length - count + 1

    # The sequence's last row stands in for any after it.
    places, last = tile * c.rows + tl.arange(0, c.rows), count * c.group - 1
    tokens, heads = (
        tl.minimum(places, last) // c.group,
        kv_head * c.group + tl.minimum(places, last) % c.group,
    )
    if lengths.table is None:
        query_rows = (sequence * (c.kv_heads * c.group) + heads) * c.tokens + tokens
    else:
        query_rows = (first + tokens) * (c.kv_heads * c.group) + heads
    columns = tl.arange(0, triton.next_power_of_2(max(c.dim, 16)))[None, :]
    at = query_rows[:, None] * c.dim + columns
    queries = tl.load(q + at, columns < c.dim, 0.0)

    ends = clamp(reach + tokens, 0, length)[:, None]
    least_end = clamp(reach + tile * c.rows // c.group, 0, length)
    stop = clamp(reach + tl.minimum(tile * c.rows + c.rows - 1, last) // c.group, 0, length)
    start = _start(least_end, c)

    top, total = tl.full((c.rows,), _NO_SCORE, tl.float32), tl.zeros((c.rows,), tl.float32)
    sums = tl.zeros(queries.shape, tl.float32)
    # Blocks of keys lie where they would for any other tile, so a row's rounding is its own.
    for block in range(start // c.keys, tl.cdiv(stop, c.keys)):
        keys = block * c.keys + tl.arange(0, c.keys)
        used = (keys >= start) & (keys < stop)
        rows = _key_rows(lengths, sequence, kv_head, keys, used, c)
        scores = _scores(queries, cache, rows, used, c)
        if c.always_masks or (block * c.keys < _start(stop, c)) | ((block + 1) * c.keys > least_end):
            scores = tl.where((keys[None, :] >= _start(ends, c)) & (keys[None, :] < ends), scores, _NO_SCORE)
        new_top = tl.maximum(top, tl.max(scores, 1))
        base = tl.where(new_top == _NO_SCORE, 0.0, new_top)
        weights, shrink = tl.exp2(scores - base[:, None]), tl.exp2(top - base)
        top, total = new_top, tl.fma(total, shrink, tl.sum(weights, 1))
        values = _values(cache, rows, used, queries.dtype, c)
        sums = tl.dot(weights.to(queries.dtype), values, sums * shrink[:, None])

    answers = tl.where(total[:, None] == 0, 0.0, sums * (1 / total)[:, None])
    tl.store(result + at, answers, (places <= last)[:, None] & (columns < c.dim))
