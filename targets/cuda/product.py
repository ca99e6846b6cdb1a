"""Plans a matmul on the tensor cores: its tiles, its grid, and what follows it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import msgspec

from quiree.runtime.dtypes import F32, FP8, I8, I32, SHORT_NAMES, DType
from quiree.runtime.integers import ceil_div, next_power_of_two
from quiree.runtime.quantized import AffineWeight
from quiree.runtime.trees import Tensor
from quiree.targets.cuda import launch
from quiree.targets.cuda.arguments import Epilogue, MatmulConstants, Routing, Weight
from quiree.targets.cuda.launch import Launch
from quiree.targets.cuda.variant import CudaVariant, with_triton
from quiree.targets.tuning import candidates, tuned
from quiree.targets.variant import Site, SlowerError

# Tiles of rows that run side by side share their weights in the cache, and so many leave room there for x.
_BAND = 16
# A shorter split saves less time than the dispatch that adds up the splits takes.
_SHORTEST_SPLIT = 1024
_MOST_SPLITS = 8
# Splits are added until each multiprocessor has so many.
_RESIDENT_WARPS = 8
_MOST_SUMS_A_THREAD = 128
_LONGEST_FP8_SUM = 128
_ROWS_SUMMED_AT_ONCE = 8

_SIZES = {"tokens": (16, 32, 64, 128, 256), "columns": (64, 128, 256), "depth": (32, 64, 128, 256)}
candidates("tensor_core_matmul", splits=(1, 2, 4, 8), **_SIZES, warps=(4, 8), stages=(2, 3, 4, 5))


class Tile(msgspec.Struct, frozen=True):
    """Rows of x, rows of the weights together, and columns of both. `splits` programs share a tile's K."""

    tokens: int
    columns: int
    depth: int
    warps: int
    stages: int
    splits: int = 1


@dataclass(frozen=True)
class Product:
    """`epilogue(x @ weight.T)`: a result for each weight, or with an `activation`, one from a gate and an up.

    `dtype` is what the tensor cores multiply.
    """

    x: Any
    weights: Sequence[Any]
    results: Sequence[Tensor]
    dtype: DType
    epilogue: Epilogue = field(default_factory=Epilogue)
    activation: str | None = None
    # Picks among stacked matrices: an int32 scalar for all rows, or [T, k] experts that each make a row.
    index: Any = None
    experts: Any = None

    @property
    def k(self) -> int:
        return int(self.x.shape[-1])

    @property
    def rows(self) -> int:
        return int(self.x.size // self.k if self.experts is None else self.experts.size)

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(result.shape[-1] for result in self.results)

    @property
    def matrices(self) -> int:
        return int(getattr(self.weights[0], "matrices", 1))

    @property
    def sides(self) -> int:
        """The sums behind each element of a result."""
        return 2 if self.activation else 1

    @property
    def facts(self) -> dict[str, Any]:
        """What a row of a tuning table may ask for."""
        first = self.weights[0]
        return {
            "tokens": self.rows,
            "n": sum(self.widths),
            "k": self.k,
            "weights": self.sides,
            "experts": 0 if self.experts is None else self.matrices,
            "x": SHORT_NAMES[self.x.dtype],
            "format": f"affine{first.bits}" if isinstance(first, AffineWeight) else SHORT_NAMES[first.dtype],
        }

    def row_tiles(self, tokens: int) -> int:
        """Each expert may leave one partly filled."""
        return ceil_div(self.rows, tokens) if self.experts is None else self.rows // tokens + self.matrices

    def blocks(self, columns: int) -> list[int]:
        return [ceil_div(width * self.sides, columns) for width in self.widths]

    def programs(self, tokens: int, columns: int) -> int:
        return self.row_tiles(tokens) * sum(self.blocks(columns))


def storage_of(weight: Any) -> tuple[Any, ...]:
    """Weights that are equal in this can share a kernel."""
    if isinstance(weight, AffineWeight):
        return weight.bits, weight.group_size, weight.scales.dtype
    return None, None, weight.dtype


def _default_tile(variant: CudaVariant, product: Product) -> Tile:
    """The largest that the rows fill and that leaves few multiprocessors idle."""
    # Routing is uneven, and an expert whose rows take a second tile is read twice.
    rows = product.rows if product.experts is None else 3 * product.rows // (2 * product.matrices)
    tokens = min(max(next_power_of_two(rows), 16), 128)
    bits, _, stored = storage_of(product.weights[0])
    if product.k * min(product.x.dtype.itemsize, stored.itemsize) % 16:
        # Rows that are not aligned are read in small pieces, each with a register for its address.
        return Tile(min(tokens, 32), 64, 32, 4, 3)

    if product.dtype == F32:
        # Each operand is in registers three times: whole, and as its two halves.
        return Tile(min(tokens, 64), 64, 64 if bits and tokens <= 32 else 32, 4, 3)

    def fills_waves(tokens: int, columns: int) -> bool:
        waves = product.programs(tokens, columns) / variant.multiprocessors
        return waves >= 0.85 * math.ceil(waves)

    # Codes that straddle words take more loads, and the four warps of a smaller tile lack the registers.
    least = 128 if bits and 32 % bits and not variant.is_hopper else 64
    is_wide = tokens >= least and product.programs(tokens, 128) >= 3 * variant.multiprocessors // 4
    columns = 128 if is_wide else 64
    if rows >= 256 and product.x.dtype == product.dtype != FP8:
        if variant.is_hopper and fills_waves(256, 128):
            tokens = 256
        elif not variant.is_hopper and not bits and stored == product.dtype and fills_waves(128, 256):
            columns = 256
    warps = columns // 16 if variant.is_hopper else 8 if tokens * columns >= 128 * 128 else 4
    # With few rows, memory is the limit, and more of the weights must be in flight.
    depth = 128 if product.dtype.itemsize == 1 or (tokens <= 32 and bits) else 64

    return Tile(tokens, columns, depth, warps, 4 if variant.is_hopper or tokens <= 32 else 3)


def _with_splits(variant: CudaVariant, product: Product, tile: Tile) -> Tile:
    splits, warps = 1, product.programs(tile.tokens, tile.columns) * tile.warps
    while (
        product.experts is None
        and 2 * splits * warps <= _RESIDENT_WARPS * variant.multiprocessors
        and 2 * splits * _SHORTEST_SPLIT <= product.k
        and splits < _MOST_SPLITS
    ):
        splits *= 2
    return msgspec.structs.replace(tile, splits=splits)


def _tile(variant: CudaVariant, product: Product, blocks: Sequence[int] | None) -> Tile:
    def fits(tile: Tile) -> bool:
        sums = tile.tokens * tile.columns // (32 * tile.warps)
        if product.dtype == FP8:  # It keeps a short sum beside each long one.
            return 2 * sums <= _MOST_SUMS_A_THREAD and tile.depth <= _LONGEST_FP8_SUM
        return sums <= _MOST_SUMS_A_THREAD

    default = _with_splits(variant, product, _default_tile(variant, product))
    if not blocks:
        return tuned(variant, "tensor_core_matmul", default, fits=fits, **product.facts)
    tokens, columns, depth = (
        max(size for size in sizes if size <= max(min(wanted, 128), sizes[0]))
        for sizes, wanted in zip(_SIZES.values(), blocks, strict=True)
    )
    return Tile(tokens, columns, depth, 8 if tokens * columns > 64 * 64 else 4, default.stages)


def _routing(site: Site, product: Product, constants: MatmulConstants) -> Routing:
    if product.experts is None:
        return Routing(product.index.reshape(1) if product.matrices > 1 else None)
    outputs = Tensor.of((constants.tiles, 3), I32), Tensor.of([product.rows], I32)
    arguments = site.live, product.experts, *outputs
    grouping = Launch("experts.group_by_expert", (product.matrices, 1, 1), arguments, constants)
    return Routing(None, *launch.run(with_triton(site), grouping))


def multiply(site: Site, product: Product, blocks: Sequence[int] | None = None) -> list[jax.Array]:
    """`blocks` asks for a tile's size, in place of the tuned one."""
    variant = with_triton(site)
    if len(set(map(storage_of, product.weights))) > 1:
        raise SlowerError("tensor cores take a gate and an up that are stored alike")
    tile = _tile(variant, product, blocks)
    splits = min(tile.splits, ceil_div(product.k, tile.depth))
    *first_blocks, column_blocks = itertools.accumulate(product.blocks(tile.columns), initial=0)
    bands = ceil_div(product.row_tiles(tile.tokens), _BAND)
    band = ceil_div(product.row_tiles(tile.tokens), bands)
    result_rows = product.results[0].size // product.widths[0]
    has_parts = splits > 1 or product.epilogue.routes is not None
    bits, group_size, stored = storage_of(product.weights[0])
    constants = MatmulConstants(
        rows=product.rows,
        result_rows=result_rows,
        bucket=site.bucket,
        repeats=product.rows * product.k // product.x.size,
        k=product.k,
        matrices=product.matrices,
        bits=bits,
        group_size=group_size,
        paired=bool(bits) and stored != F32 and all(w.scales.size % 2 == 0 for w in product.weights),
        widths=product.widths,
        first_blocks=tuple(first_blocks),
        activation=product.activation,
        dtype=product.dtype,
        tokens=tile.tokens,
        columns=tile.columns,
        depth=tile.depth,
        splits=splits,
        tiles=bands * band,
        partial_width=column_blocks * tile.columns if has_parts else 0,
        weight_on_right=not variant.is_hopper and tile.tokens > 16,
    )
    partials = Tensor.of(
        (product.rows * splits, constants.partial_width), I32 if product.dtype == I8 else F32
    )
    if partials.nbytes >= 4 << 30:
        raise SlowerError(f"its partial sums would be {partials}, which is 4 GiB or more")

    weights = tuple(
        Weight(*w.arrays()) if isinstance(w, AffineWeight) else Weight(w) for w in product.weights
    )
    finishing = product.epilogue, tuple(product.results)
    operands = site.live, product.x, weights, _routing(site, product, constants)
    arguments = *operands, *((Epilogue(), (partials,)) if has_parts else finishing)
    grid = band, column_blocks, bands * splits
    results = launch.run(
        variant, Launch("matmul.tensor_core_matmul", grid, arguments, constants, tile.warps, tile.stages)
    )
    if not has_parts:
        return results
    constants = constants._replace(tokens=_ROWS_SUMMED_AT_ONCE)
    grid = ceil_div(result_rows, constants.tokens), column_blocks, 1
    return launch.run(variant, Launch("matmul.sum_parts", grid, (site.live, *results, *finishing), constants))
