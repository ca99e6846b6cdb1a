"""The arguments of the Triton kernels: groups of arrays, which arrive as pointers, and constants."""

from typing import Any, NamedTuple

from quiree.runtime.dtypes import DType


class Weight(NamedTuple):
    data: Any
    scales: Any = None
    offsets: Any = None


class Routing(NamedTuple):
    """Picks among stacked matrices: one `index` for all rows, or what `group_by_expert` wrote."""

    index: Any = None
    tiles: Any = None
    order: Any = None


class Epilogue(NamedTuple):
    """`sum(routes * sums) * row_scales * column_scales + biases + residual`, with a bias for each result."""

    routes: Any = None
    row_scales: Any = None
    column_scales: Any = None
    biases: tuple[Any, ...] | None = None
    residual: Any = None


class MatmulConstants(NamedTuple):
    # The rows of the products, the rows of the results that they add up to, and the tokens of the bucket.
    rows: int
    result_rows: int
    bucket: int
    # So many consecutive rows read the same row of x.
    repeats: int
    k: int
    matrices: int
    # Of every weight. Dense ones have none.
    bits: int | None
    group_size: int | None
    # Whether 16-bit scales and offsets fill whole words.
    paired: bool
    # For each result: its columns, and the number of its first block of them.
    widths: tuple[int, ...]
    first_blocks: tuple[int, ...]
    # With one, there are two weights and one result.
    activation: str | None
    # What the tensor cores multiply.
    dtype: DType
    tokens: int
    columns: int
    depth: int
    splits: int
    # The tiles of rows in the grid. Some may be empty.
    tiles: int
    # With more than 0, the sums are left as they are, in rows of this many, for `sum_parts`.
    partial_width: int
    # Before Hopper, several warps decode each row of the left operand, and fewer each of the right.
    weight_on_right: bool


class Cache(NamedTuple):
    k: Any
    # None where the values lie among the keys.
    v: Any = None
    scales: Any = None
    zeros: Any = None


class Lengths(NamedTuple):
    """The index operands of `ragged_paged_attention`, or the last two, those of `flash_attention`."""

    kv_lens: Any = None
    table: Any = None
    bounds: Any = None
    num_seqs: Any = None
    pos_offset: Any = None
    kv_len: Any = None


class AttentionConstants(NamedTuple):
    # Of all sequences together in a paged cache, and of each in a contiguous one.
    tokens: int
    # A sequence with no more queries than this is left to another kernel.
    few_tokens: int
    # The most sequences, and the most keys of one.
    room: int
    capacity: int
    kv_heads: int
    group: int
    dim: int
    scale: float
    window: int | None
    rows: int
    keys: int
    # Before Hopper, Triton lays a tile out badly if a branch lies between its two products.
    always_masks: bool
    causal: bool = True
    soft_cap: float | None = None
    pages: int | None = None
    page_size: int | None = None
    format: str | None = None
    group_size: int | None = None
    k_scale: float | None = None
    v_scale: float | None = None
