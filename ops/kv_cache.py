"""Writing new keys and values into a paged or a contiguous cache."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from quiree.ops.draw import Draw, in_every_dtype
from quiree.ops.kv_quantization import quantize_rows, reference_quantize
from quiree.ops.op import Example, Guard, Op
from quiree.ops.options import check_indices, count_option, scalar_operand
from quiree.ops.sharding import Axis, check_spec, on_shards
from quiree.ops.work import bytes_of, part_of
from quiree.runtime.checks import check_choice, check_dtype, check_positive, check_shape
from quiree.runtime.compare import AnyOf
from quiree.runtime.dtypes import FLOATS, FP8, I8, U8, HostArray
from quiree.runtime.errors import ArgumentError, about
from quiree.runtime.guards import Limits, cache_slices, span_within
from quiree.runtime.manifest import Work
from quiree.runtime.quantized import QuantizedKV

DEFAULT_PAGE_SIZE = 32
# What the examples put in padding entries: indices that fault if they are followed.
WILD_INDICES = (-1, 1_000_000, -(2**31), 2**31 - 1)

_COPIED_DTYPES = (*FLOATS, I8, FP8, U8)


def kv_cache_update(
    new_kv: Any,
    slices: Any,
    kv_cache: Any,
    num_slices: Any,
    *,
    page_size: int = DEFAULT_PAGE_SIZE,
    num_slices_per_block: int | None = None,
    mesh: Any = None,
    kv_cache_pspec: Any = None,
) -> Any:
    """Copies runs of new rows into a paged cache and returns it. Donate the cache to update it in place.

    new_kv: [T, Hc, D].  kv_cache: [pages * page_size, Hc, D].
    An array cache has new_kv's dtype (bf16, f16, f32, int8, fp8 or uint8) and gets its bits.
    A `QuantizedKV` takes bf16, f16 or f32 rows, and quantizes them as `quantize_kv_*` does.
    slices: int32 [3, S]; a column is (kv_cache_start, new_kv_start, slice_len).
    num_slices: int32 [1], read at run time. Later columns are padding and may hold anything.
    num_slices_per_block: a hint to kernels that never changes the result.
    mesh, kv_cache_pspec: shard new_kv, the cache and the result by heads, as `P(None, "x", None)` does.

    A slice has 1 to `page_size` rows, inside new_kv and inside one page. Sources follow each other
    with no gap, and destinations do not overlap. Slices on the host are checked before any write.
    Computed on the device, `num_slices` is clamped to [0, S], and a slice is dropped whole if its
    length is out of range or it leaves either array. Which of two overlapping slices lands is not defined.
    """
    with about("kv_cache_update"):
        page_size = check_positive("page_size", page_size)
        num_slices_per_block = count_option("num_slices_per_block", num_slices_per_block)
        heads, dim = check_update(new_kv, slices, kv_cache, num_slices, page_size=page_size)
        # A quantized row shares its scale.
        values = Axis("values of a head", None if isinstance(kv_cache, QuantizedKV) else dim)
        axes = Axis("token axis"), Axis("heads", heads), values
        spec = check_spec(mesh, "kv_cache_pspec", kv_cache_pspec, *axes)
    update = functools.partial(
        KV_CACHE_UPDATE, page_size=page_size, num_slices_per_block=num_slices_per_block
    )
    return on_shards(update, mesh, (new_kv, slices, kv_cache, num_slices), (spec, None, spec, None), spec)


def kv_cache_append(
    cache_k: Any, cache_v: Any, new_k: Any, new_v: Any, cache_len: Any
) -> tuple[jax.Array, jax.Array]:
    """Writes T new positions after the first `cache_len` of each head, and returns both caches.

    cache_k, cache_v: [Hkv, C, D]; donate them to update in place.  new_k, new_v: [Hkv, T, D].
    All four have one dtype (bf16, f16, f32, int8, fp8 or uint8), and bits are copied as they are.
    cache_len: an int32 scalar, read at run time, with `0 <= cache_len <= C - T`.
    If it is computed on the device, each row that falls outside [0, C) is dropped.
    """
    with about("kv_cache_append"):
        heads, capacity, dim = check_shape("cache_k", cache_k, "Hkv", "C", "D")
        check_shape("cache_v", cache_v, *cache_k.shape, why="like cache_k")
        _, tokens, _ = check_shape("new_k", new_k, heads, "T", dim, why=f"for caches of {cache_k.shape}")
        check_shape("new_v", new_v, *new_k.shape, why="like new_k")
        dtype = check_dtype("cache_k", cache_k, *_COPIED_DTYPES)
        for name, array in (("cache_v", cache_v), ("new_k", new_k), ("new_v", new_v)):
            check_dtype(name, array, dtype)
        if tokens > capacity:
            raise ArgumentError(f"new_k has {tokens} positions; expected at most the caches' {capacity}")
        cache_len = scalar_operand("cache_len", cache_len)
    keys, values = KV_CACHE_APPEND(cache_k, cache_v, new_k, new_v, cache_len)
    return keys, values


def check_update(
    new_kv: Any, slices: Any, kv_cache: Any, num_slices: Any, *, page_size: int
) -> tuple[int, int]:
    """Returns the heads of the cache, and their size."""
    rows, heads, dim = check_cache("kv_cache", kv_cache, "rows", "Hc", "D")
    if rows % page_size:
        raise ArgumentError(f"kv_cache has {rows} rows; expected a multiple of page_size={page_size}")
    check_shape("new_kv", new_kv, "T", heads, dim, why=f"for a cache of shape {kv_cache.shape}")
    if isinstance(kv_cache, QuantizedKV):
        check_dtype("new_kv", new_kv, *FLOATS)
    else:
        check_dtype("new_kv", new_kv, check_dtype("kv_cache", kv_cache, *_COPIED_DTYPES))
    check_indices("slices", slices, 3, "S")
    check_indices("num_slices", num_slices, 1)
    return heads, dim


def check_cache(name: str, cache: Any, *axes: str) -> tuple[int, ...]:
    """Returns the shape of an array, or the logical shape of a `QuantizedKV`."""
    if isinstance(cache, QuantizedKV):
        with about(name):
            cache.check()
        cache = jax.ShapeDtypeStruct(cache.shape, jnp.float32)
    return check_shape(name, cache, *axes)


def _update_definition(
    new_kv: jax.Array,
    slices: jax.Array,
    kv_cache: Any,
    num_slices: jax.Array,
    *,
    page_size: int,
    **hints: Any,
) -> Any:
    tokens, rows = len(new_kv), kv_cache.shape[0]
    to, source, length = jnp.unstack(slices)
    live = (jnp.arange(slices.shape[1]) < num_slices) & (length <= page_size)
    live &= (to >= 0) & (to <= rows - length) & (source >= 0) & (source <= tokens - length)
    offset = jnp.arange(tokens, dtype=jnp.int32)[:, None] - source
    # Each new row's place in the cache. One that no slice takes is sent past the end.
    places = jnp.where(live & (offset >= 0) & (offset < length), to + offset, rows).min(-1)
    new = [new_kv]
    if isinstance(kv_cache, QuantizedKV):
        new = list(quantize_rows(new_kv, kv_cache.format, kv_cache.group_size))
    parts, structure = jax.tree.flatten(kv_cache)
    return jax.tree.unflatten(
        structure,
        [old.at[places].set(part.view(old.dtype), mode="drop") for old, part in zip(parts, new, strict=True)],
    )


def _append_definition(
    cache_k: jax.Array, cache_v: jax.Array, new_k: jax.Array, new_v: jax.Array, cache_len: jax.Array
) -> tuple[jax.Array, jax.Array]:
    heads, capacity, _ = cache_k.shape
    positions = jnp.minimum(cache_len, capacity) + jnp.arange(new_k.shape[1], dtype=jnp.int32)
    # JAX would count a negative position from the end.
    places = jnp.arange(heads)[:, None], jnp.where(positions < 0, capacity, positions)
    return cache_k.at[places].set(new_k, mode="drop"), cache_v.at[places].set(new_v, mode="drop")


def _update_guards(
    new_kv: Any, slices: Any, kv_cache: Any, num_slices: Any, *, page_size: int, **hints: Any
) -> list[Guard]:
    limits: Limits = {"tokens": new_kv.shape[0], "rows": kv_cache.shape[0], "page_size": page_size}
    return [Guard(cache_slices, (slices, num_slices), limits)]


def _append_guards(cache_k: Any, cache_v: Any, new_k: Any, new_v: Any, cache_len: Any) -> list[Guard]:
    limits = {"name": "cache_len", "length": new_k.shape[1], "count": cache_k.shape[1], "of": "the caches"}
    return [Guard(span_within, (cache_len,), limits)]


def _update_reference(
    new_kv: HostArray, slices: HostArray, kv_cache: Any, num_slices: HostArray, **options: Any
) -> Any:
    def written(old: HostArray, choices: HostArray) -> HostArray:
        result = np.repeat(old[None], len(choices), axis=0)
        for to, source, length in slices.T[: num_slices[0]]:
            result[:, to : to + length] = choices[:, source : source + length].view(old.dtype)
        return result

    if not isinstance(kv_cache, QuantizedKV):
        return written(kv_cache, new_kv[None])[0]
    new = reference_quantize(new_kv, kv_cache.format, kv_cache.group_size)
    parts = [
        None if old is None else AnyOf(written(old, new[at].choices))
        for at, old in enumerate(kv_cache.arrays())
    ]
    return QuantizedKV.unchecked(parts, kv_cache.static())


def _append_reference(
    cache_k: HostArray, cache_v: HostArray, new_k: HostArray, new_v: HostArray, cache_len: Any
) -> tuple[HostArray, ...]:
    start, end = int(cache_len), int(cache_len) + new_k.shape[1]
    pairs = (cache_k, new_k), (cache_v, new_v)
    return tuple(np.concatenate([old[:, :start], new, old[:, end:]], axis=1) for old, new in pairs)


def _update_work(
    new_kv: Any, slices: HostArray, kv_cache: Any, num_slices: HostArray, **options: Any
) -> Work:
    live = slices[:, : num_slices[0]]
    return Work(bytes_of(live) + part_of(new_kv, live[2].sum()) + part_of(kv_cache, live[2].sum()))


def _append_work(cache_k: Any, cache_v: Any, new_k: Any, new_v: Any, cache_len: Any) -> Work:
    return Work(2 * bytes_of(new_k, new_v))


def even_shares(total: int, parts: int) -> list[int]:
    return [(total + part) // parts for part in range(check_positive("sequences", parts))]


def _sequence_runs(
    draw: Draw, tokens: int, sequences: int, pages: int | None, page_size: int
) -> tuple[list[tuple[int, int]], int]:
    """(cache start, length) for sequences that go on from part-filled pages, and the count of pages."""
    runs = []
    for sequence, left in enumerate(even_shares(tokens, sequences)):
        slot = (7 * sequence - 3) % page_size
        while left > 0:
            runs.append((slot, min(left, page_size - slot)))
            slot, left = 0, left - runs[-1][1]
    pages = len(runs) + 2 if pages is None else pages
    if pages < len(runs):
        raise ArgumentError(f"pages is {pages}; {tokens} tokens of {sequences} sequences need {len(runs)}")
    order = draw.shuffled(pages).tolist()
    return [
        (page * page_size + slot, length) for page, (slot, length) in zip(order, runs, strict=False)
    ], pages


def _update_example(
    draw: Draw,
    *,
    tokens: int = 1,
    heads: int,
    head_dim: int,
    pages: int | None = None,
    page_size: int = DEFAULT_PAGE_SIZE,
    sequences: int = 1,
    slices: int | None = None,
    dtype: str = "bf16",
    kv_format: str | None = None,
    group_size: int | None = None,
    num_slices_per_block: int | None = None,
    pattern: str = "sequences",
) -> Example:
    """`heads` counts K and V. `slices` is the table's width; by default, enough for any such batch.

    The pattern "seven" is a fixed set of whole pages, single rows and part pages.
    """
    check_choice("pattern", pattern, ("sequences", "seven"))
    size = check_positive("page_size", page_size)
    new_kv = draw.uniform((tokens, heads, head_dim), dtype, -2, 2)
    if pattern == "seven":
        starts = [2 * size - 7, 2 * size, 3 * size, 4 * size + 6, 5 * size + 7, 6 * size + 8, 15 * size + 3]
        runs = list(zip(starts, [7, size, size, 1, 1, 1, 9], strict=True))
        pages = 20 if pages is None else pages
    else:
        runs, pages = _sequence_runs(draw, tokens, sequences, pages, size)
    slices = max(tokens // size + 2 * sequences, len(runs) + 1) if slices is None else slices
    if slices < len(runs):
        raise ArgumentError(f"slices is {slices}; {tokens} tokens of {sequences} sequences need {len(runs)}")
    table = np.resize(np.array(WILD_INDICES, np.int32), (3, slices))
    source = 0
    for column, (to, length) in enumerate(runs):
        table[:, column] = to, source, length
        source += length
    shape = (pages * size, heads, head_dim)
    cache = (
        draw.uniform(shape, dtype) if kv_format is None else draw.quantized_kv(shape, kv_format, group_size)
    )
    return Example(
        {"new_kv": new_kv, "slices": table, "kv_cache": cache, "num_slices": np.array([len(runs)], np.int32)},
        {"page_size": size, "num_slices_per_block": num_slices_per_block},
    )


def _append_example(
    draw: Draw,
    *,
    tokens: int = 1,
    kv_heads: int,
    head_dim: int,
    capacity: int,
    cache_len: int = 0,
    dtype: str = "bf16",
) -> Example:
    caches = {name: draw.uniform((kv_heads, capacity, head_dim), dtype) for name in ("cache_k", "cache_v")}
    new = {name: draw.uniform((kv_heads, tokens, head_dim), dtype, -2, 2) for name in ("new_k", "new_v")}
    return Example(caches | new | {"cache_len": np.int32(cache_len)})


_SEVEN = {"tokens": 128, "pattern": "seven"}
_RAGGED = {"tokens": 21, "sequences": 3, "heads": 2, "page_size": 5}

KV_CACHE_UPDATE = Op(
    function=kv_cache_update,
    work=_update_work,
    definition=_update_definition,
    reference=_update_reference,
    example=_update_example,
    guards=_update_guards,
    updates=(2,),
    cases=[
        _SEVEN | {"heads": 2, "head_dim": 41, "page_size": 33},
        _RAGGED | {"head_dim": 80, "kv_format": "int4", "group_size": 32},
        _RAGGED | {"head_dim": 64, "kv_format": "fp8", "dtype": "f16"},
    ],
    more_cases=[
        *(
            _SEVEN | {"heads": heads, "head_dim": dim, "page_size": size, "num_slices_per_block": block}
            for size in (32, 33)
            for heads in (2, 16)
            for dim in (128, 256)
            for block in (None, 8)
        ),
        *(_RAGGED | {"head_dim": 7, "dtype": dtype} for dtype in ("f16", "f32", "int8", "fp8")),
        _RAGGED | {"head_dim": 83, "kv_format": "int8", "dtype": "f32"},
        *(
            {"tokens": 40, "sequences": 40, "heads": 4, "head_dim": 128, "page_size": 4, "kv_format": format}
            for format in ("int8", "fp8", "int4")
        ),
    ],
)

KV_CACHE_APPEND = Op(
    function=kv_cache_append,
    work=_append_work,
    definition=_append_definition,
    reference=_append_reference,
    example=_append_example,
    guards=_append_guards,
    updates=(0, 1),
    cases=[{"tokens": 3, "kv_heads": 3, "head_dim": 41, "capacity": 11, "cache_len": 8}],
    more_cases=in_every_dtype(
        {"tokens": 4, "kv_heads": 2, "head_dim": 8, "capacity": 16, "cache_len": 2, "seed": 23}
    ),
)
