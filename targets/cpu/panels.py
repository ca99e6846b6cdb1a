"""The CPU's layout of an affine weight: panels in which each lane of a vector belongs to one row."""

from collections.abc import Iterator
from dataclasses import dataclass

import jax
import numpy as np

from quiree.runtime.dtypes import U8, U32, DType
from quiree.runtime.integers import ceil_div
from quiree.runtime.quantized import AffineWeight
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b


class Blocks:
    """Finds the parts of a packed weight. A block is one group of one panel."""

    def __init__(self, weight: AffineWeight, lanes: int) -> None:
        self.lanes, self.bits = lanes, weight.bits
        self.scale_dtype: DType = weight.scales.dtype
        self.matrices, self.n = weight.matrices, weight.n
        self.panels, self.groups = ceil_div(weight.n, lanes), weight.k // weight.group_size
        self.runs = weight.group_size // 32
        vectors = self.runs * self.bits + self.scale_dtype.itemsize // 2
        self.words: int = vectors * lanes
        self.tensor = Tensor.of((self.matrices, self.panels, self.groups, vectors, lanes), U32)

    def start(self, matrix: b.Index, panel: b.Index, group: b.Index) -> b.Index:
        return ((matrix * self.panels + panel) * self.groups + group) * self.words

    def run_words(self, start: b.Index, run: b.Index) -> list[b.Index]:
        """Where the vectors of a run of 32 codes are."""
        return [start + (run * self.bits + word) * self.lanes for word in range(self.bits)]

    def terms(self, start: b.Index) -> list[b.Index]:
        """Where the scales and the offsets are, counted in elements of their dtype."""
        first = (start + self.runs * self.bits * self.lanes) * (4 // self.scale_dtype.itemsize)
        return [first, first + self.lanes]

    def scale_and_offset(self, weights: b.Buffer, start: b.Index, lanes: int) -> list[b.Value]:
        return [weights.view(self.scale_dtype).load(at, lanes) for at in self.terms(start)]

    def each_group(self) -> Iterator[tuple[b.Index, b.Value, b.Value]]:
        """This core's share of each block's start and lane, with the number of that group in a checkpoint.

        The lanes past a matrix's last row repeat it.
        """
        for item in b.share(self.matrices * self.panels):
            matrix, panel = item // self.panels, item % self.panels
            for lane in b.loop(self.lanes):
                row = matrix * self.n + b.minimum(panel * self.lanes + lane, self.n - 1)
                for group in b.loop(self.groups):
                    yield self.start(matrix, panel, group), lane, row * self.groups + group


@dataclass(frozen=True)
class Panels:
    """uint32 [matrices, panels, groups, vectors, lanes], so that a core reads sequential streams.

    A group's vectors are `bits` for each 32 codes, then its scales and offsets. Byte c of those
    `bits` words is the bit stream of codes 8c to 8c + 7, so one shift and mask yields four codes.
    """

    lanes: int

    @property
    def name(self) -> str:
        return f"panels{self.lanes}"

    def tensor(self, like: AffineWeight) -> Tensor:
        return Blocks(like, self.lanes).tensor

    def pack(self, weight: AffineWeight) -> jax.Array:
        blocks, bits = Blocks(weight, self.lanes), weight.bits

        def body(packed: b.Buffer, scales: b.Buffer, offsets: b.Buffer, panels: b.Buffer) -> None:
            for start, lane, group in blocks.each_group():
                for run in b.loop(blocks.runs):
                    words = _transpose_bytes(packed.load((group * blocks.runs + run) * bits, bits), 4)
                    for word, at in enumerate(blocks.run_words(start, run)):
                        panels[at + lane] = words[word]
                for term, at in zip((scales, offsets), blocks.terms(start), strict=True):
                    _bits_of(panels, term)[at + lane] = _bits_of(term, term)[group]

        grid = b.Cores(blocks.matrices * blocks.panels)
        return b.launch("pack", "cpu", grid, body, weight.arrays(), [blocks.tensor])[0]

    def unpack(self, data: jax.Array, like: AffineWeight) -> AffineWeight:
        blocks, bits = Blocks(like, self.lanes), like.bits

        def body(panels: b.Buffer, packed: b.Buffer, *terms: b.Buffer) -> None:
            for start, lane, group in blocks.each_group():
                for run in b.loop(blocks.runs):
                    words = b.stack([panels[at + lane] for at in blocks.run_words(start, run)])
                    packed.store((group * blocks.runs + run) * bits, _transpose_bytes(words, bits))
                for term, at in zip(terms, blocks.terms(start), strict=True):
                    _bits_of(term, term)[group] = _bits_of(panels, term)[at + lane]

        grid, arrays = b.Cores(blocks.matrices * blocks.panels), like.arrays()
        results = b.launch("unpack", "cpu", grid, body, [data], [Tensor.of(a.shape, a.dtype) for a in arrays])
        return AffineWeight.unchecked(results, like.static())


def _transpose_bytes(words: b.Value, rows: int) -> b.Value:
    order = np.arange(4 * words.lanes).reshape(rows, -1).T.ravel()
    return words.bitcast(U8).shuffle(order.tolist()).bitcast(U32)


def _bits_of(buffer: b.Buffer, like: b.Buffer) -> b.Buffer:
    """As integers of `like`'s size, which copy without rounding."""
    return buffer.view(np.dtype(f"u{like.dtype.itemsize}"))
