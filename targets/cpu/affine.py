"""Affine weights on the CPU. For each group, `sum += scale * step * (codes . digits) + offset * sum(x)`."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from quiree.ops.affine import AFFINE_LINEAR
from quiree.runtime.arrays import PackedWeight
from quiree.runtime.dtypes import F32, I32, DType
from quiree.targets import builder as b
from quiree.targets.codes import code_at
from quiree.targets.cpu import CpuVariant, cpu_variant
from quiree.targets.cpu.digits import FULL, INT8, Digits
from quiree.targets.cpu.dots import crossed
from quiree.targets.cpu.matmul import Form, Projection, Rows, Scratch, Tiling, matmul, unrolled
from quiree.targets.cpu.panels import Blocks
from quiree.targets.cpu.routing import OneMatrix
from quiree.targets.tuning import candidates, tuned
from quiree.targets.variant import Site, kernel

candidates(
    "affine",
    stream_rows=(1, 2, 3, 4, 6, 8, 12, 16),
    pass_rows=(2, 3, 4, 6, 8),
    streams=(1, 2, 3, 4),
    unroll=(1, 2, 4, 8),
    block_rows=(2, 3, 4, 6, 8),
    block_columns=(4, 8, 12, 16, 24, 32, 48, 64),
    prefetch_bytes=(0, 1024, 2048, 4096),
    per_core=(2, 8, 32),
)


def _codes(blocks: Blocks, weights: b.Buffer, start: b.Index, width: int) -> Iterator[b.Value]:
    """A block's vectors of `width`-bit fields, in the order of the words of `Digits`."""
    for run in range(blocks.runs):
        words = [weights.load(at, blocks.lanes) for at in blocks.run_words(start, run)]
        for skip, index in itertools.product(range(0, width, 8), range(8)):
            yield code_at(words, index, blocks.bits, unit=8, spacing=width, skip=skip).bitcast(I32)


class AffineMatrix:
    """`widest` is the most bits among the weights that will share this one's rows."""

    form: Form

    def __init__(
        self,
        variant: CpuVariant,
        weight: PackedWeight,
        rows: int,
        activations: str | None,
        widest: int = 0,
        always_tiled: bool = False,
    ) -> None:
        self.array, self.n, self._lanes = weight.data, weight.n, variant.lanes
        self._blocks, bits = Blocks(weight, variant.lanes), max(weight.bits, widest)
        few_registers = Tiling(8, 4, 2 * self._lanes, pass_rows=6, unroll=8 if activations else 2)
        self.tiling = tuned(
            variant,
            "affine",
            Tiling(8, 6, 4 * self._lanes, pass_rows=6) if variant.registers > 16 else few_registers,
            fits=lambda tiling: tiling.block_columns / variant.lanes in (1, 2, 3, 4),
            rows=rows,
            k=weight.k,
            bits=bits,
            activations=activations,
        )
        # Bytes need half the decoding, but two digits fill the registers that a tile needs for sums.
        usable = [dot for dot in variant.dots if bits <= dot.max_bits]
        few_rows = rows <= (self.tiling.block_rows if always_tiled else self.tiling.stream_rows)
        wants_bytes = activations or few_rows or not usable[-1].is_native
        self._dot = usable[0] if wants_bytes else usable[-1]
        top, crosses = INT8 if activations else FULL, self._dot.crosses and not few_rows
        self.form = self._digits = Digits(weight.k, weight.group_size, top, self._dot.width, crosses)
        self._run = min(self._dot.longest_run(bits), self._digits.steps)
        self.lanes, self.tile_columns = self._lanes, self.tiling.block_columns
        self.streams = max(self.tiling.streams // min(rows, self.tiling.pass_rows), 1)

    def stream(
        self,
        weights: b.Buffer,
        matrix: b.Index,
        columns: Sequence[b.Value],
        rows: Rows,
        positions: Sequence[b.Index],
    ) -> list[list[b.Value]]:
        blocks, digits, lanes = self._blocks, self._digits, self._lanes
        panels, lead = len(columns), self.tiling.prefetch_bytes // (4 * len(columns))
        firsts = [
            blocks.start(matrix, b.minimum(column // lanes, blocks.panels - 1), 0) for column in columns
        ]
        sums = [[b.Variable(0.0, F32, lanes) for _ in firsts] for _ in positions]
        for group in b.loop(blocks.groups):
            starts = [first + group * blocks.words for first in firsts]
            for start in starts if lead else ():
                weights.prefetch(start + lead, blocks.words)
            records = [digits.record(rows, position, group) for position in positions]
            codes = zip(*(_codes(blocks, weights, start, digits.width) for start in starts), strict=True)
            dots = self._dots(lambda step, codes=codes: list(next(codes)), panels, rows, records, range)  # type: ignore[misc]
            for panel, start in enumerate(starts):
                terms = blocks.scale_and_offset(weights, start, lanes)
                for totals, of_row, record in zip(sums, dots, records, strict=True):
                    totals[panel].set(
                        _add_group(totals[panel], of_row[panel], *terms, *digits.step_and_sum(rows, record))
                    )
        return [list(totals) for totals in sums]

    def tile(
        self,
        weights: b.Buffer,
        matrix: b.Index,
        column: b.Value,
        rows: Rows,
        first: b.Index,
        count: b.Index,
        sums: b.Buffer,
        scratch: Scratch,
    ) -> DType:
        blocks, digits, lanes, width = self._blocks, self._digits, self._lanes, self.tile_columns
        panels, block_rows = width // lanes, self.tiling.block_rows // digits.count
        steps = functools.partial(unrolled, times=self.tiling.unroll)
        decoded = scratch("decoded", (digits.steps + 3) * width)
        for at in b.loop(0, (count + block_rows - 1) // block_rows * block_rows * width, lanes):
            sums.store(at, b.constant(0, I32, lanes))
        for group in b.loop(blocks.groups):
            for source in b.loop(panels):
                start = blocks.start(matrix, b.minimum(column // lanes + source, blocks.panels - 1), group)
                weights.prefetch(start + blocks.start(0, panels, 0), blocks.words, level=2)
                for step, vector in enumerate(self._decoded(weights, start)):
                    decoded.store(step * width + source * lanes, vector)

            def vectors(step: b.Index) -> list[b.Value]:
                return [decoded.load(step * width + panel * lanes, lanes) for panel in range(panels)]

            for top in b.loop(0, count, block_rows):
                record = digits.record(rows, first + top, group)
                records = [record + row * digits.record_words for row in range(block_rows)]
                if digits.crossed:
                    dots = self._crossed_dots(vectors, rows, records)
                else:
                    dots = self._dots(vectors, panels, rows, records, steps)
                scales, offsets = (
                    [v.bitcast(F32) for v in vectors(digits.steps + term)] for term in range(2)
                )
                for row, record in enumerate(records):
                    step_and_sum = digits.step_and_sum(rows, record)
                    for panel, terms_of_panel in enumerate(zip(dots[row], scales, offsets, strict=True)):
                        at = (top + row) * width + panel * lanes
                        total = _add_group(sums.load(at, lanes).bitcast(F32), *terms_of_panel, *step_and_sum)
                        sums.store(at, total.bitcast(I32))
        return F32

    def _decoded(self, weights: b.Buffer, start: b.Index) -> Iterator[b.Value]:
        """A block's codes, step by step, then its scales, its offsets and any cross terms."""
        codes, cross_terms = (
            _codes(self._blocks, weights, start, self._digits.width),
            b.constant(0, I32, self._lanes),
        )
        for even, odd in zip(codes, codes, strict=True):
            yield from (even, odd)
            if self._digits.crossed:
                cross_terms = self._dot.step(cross_terms, even, odd)
        yield from (term.bitcast(I32) for term in self._blocks.scale_and_offset(weights, start, self._lanes))
        if self._digits.crossed:
            yield -cross_terms

    def _dots(
        self,
        codes: Callable[[Any], list[b.Value]],
        panels: int,
        rows: Rows,
        records: Sequence[b.Index],
        steps: Callable[..., Any],
    ) -> list[list[b.Value]]:
        """One group's exact dot products, by row and panel. `steps` is `range`, or a loop like it."""
        digits, dot = self._digits, self._dot
        cells = list(itertools.product(range(len(records)), range(digits.count), range(panels)))
        parts: list[list[list[b.Value]]] = [[[] for _ in range(panels)] for _ in records]
        for start in range(0, digits.steps, self._run):
            sums = {cell: b.Variable(0, I32, self._lanes) for cell in cells}
            for step in steps(start, start + self._run):
                vectors = codes(step)
                for (row, record), digit in itertools.product(enumerate(records), range(digits.count)):
                    # Once for all panels: LLVM merges no loads across a pinned step.
                    word = rows.words[record + digit * digits.steps + step].broadcast(self._lanes)
                    for panel, vector in enumerate(vectors):
                        sums[row, digit, panel].set(dot.step(sums[row, digit, panel], vector, word))
            for (row, digit, panel), total in sums.items():
                parts[row][panel].append(dot.finish(total, 256**digit))
        return [[functools.reduce(operator.add, of_panel) for of_panel in of_row] for of_row in parts]

    def _crossed_dots(
        self, codes: Callable[[Any], list[b.Value]], rows: Rows, records: Sequence[b.Index]
    ) -> list[list[b.Value]]:
        """As `_dots`, two steps at a time."""
        digits = self._digits
        sums = [
            [b.Variable(term + digits.cross_term(rows, record)) for term in codes(digits.steps + 2)]
            for record in records
        ]
        for pair in unrolled(0, digits.steps // 2, max(self.tiling.unroll // 2, 1)):
            both = list(zip(codes(2 * pair), codes(2 * pair + 1), strict=True))
            for totals, record in zip(sums, records, strict=True):
                words = [rows.words[record + 2 * pair + half].broadcast(self._lanes) for half in range(2)]
                for total, vectors in zip(totals, both, strict=True):
                    total.set(crossed(self._dot, total, vectors, words))
        return [list(totals) for totals in sums]


def _add_group(
    total: b.Value, dot: b.Value, scale: b.Value, offset: b.Value, step: b.Value, x_sum: b.Value
) -> b.Value:
    return b.fma(dot.to(F32), scale * step, b.fma(offset, x_sum, total))


@kernel(AFFINE_LINEAR)
def affine_linear(
    site: Site, x: jax.Array, weight: PackedWeight, matrix_index: jax.Array, *, activations: str | None
) -> jax.Array:
    rows = x.size // weight.k
    matrix = AffineMatrix(cpu_variant(site), weight, rows, activations)
    routing = OneMatrix(site, rows, matrix_index, weight.matrices)
    (result,) = matmul(f"affine{weight.bits}", [x], [Projection([matrix], x.dtype)], routing)
    return result.reshape(*x.shape[:-1], weight.n)
