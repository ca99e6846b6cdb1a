"""The expert matmuls for many tokens. Those that chose one expert share tiles, and so decode it once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from quiree.runtime.dtypes import F32, I32
from quiree.runtime.integers import ceil_div
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets.simt.matrices import Run
from quiree.targets.simt.product import Choice, Operands, Product
from quiree.targets.simt.tiles import Tile, tiled
from quiree.targets.simt.workgroups import THREADS, Job, launch_items, launch_jobs
from quiree.targets.tuning import candidates, tuned
from quiree.targets.variant import Site

# With fewer products a matrix, tiles are mostly empty.
_LEAST_PRODUCTS = 4
_MOST_PARTS_BYTES = 1 << 30
_EMPTY = -1

candidates("grouped", tokens=(16, 32, 64), columns=(32, 64, 128), depth=(32, 64))


def worth_grouping(product: Product) -> bool:
    choice = product.choice
    parts_fit = choice.parts == 1 or product.result.size * choice.parts * F32.itemsize <= _MOST_PARTS_BYTES
    return choice.varies and parts_fit and choice.indices.size >= _LEAST_PRODUCTS * choice.matrices


def _sorted(site: Site, choice: Choice, granule: int) -> jax.Array:
    """The live products' numbers by matrix, each matrix's padded with `_EMPTY` to whole granules.

    A matrix gets one granule beyond those that the products before it fill. So its workgroup finds
    its place by counting, without the others.
    """
    products = choice.indices.size
    slots, share = (products // granule + choice.matrices) * granule, ceil_div(products, THREADS)

    def workgroup(matrix: b.Value, live: b.Buffer | None, indices: b.Buffer, order: b.Buffer) -> None:
        thread, counts = b.thread(), b.scratch(2 * THREADS, I32, lanes=2)
        mine = thread * share, b.minimum((thread + 1) * share, site.live_rows(live, products))
        found = b.Variable(0, I32, 2)
        for product in b.loop(*mine):
            chosen = choice.matrix(indices, product)
            found += b.stack([(chosen < matrix).to(I32), matrix.equals(chosen).to(I32)])
        counts.store(2 * thread, found)
        b.barrier()
        totals, ahead = b.Variable(0, I32, 2), b.Variable(0, I32)
        for other in b.loop(THREADS):
            ahead.set(b.where(other.equals(thread), totals[1], ahead))
            totals += counts.load(2 * other, 2)
        earlier, own = b.as_index(totals[0]), b.as_index(totals[1])
        start, stop = (
            (earlier // granule + matrix) * granule,
            ((earlier + own) // granule + matrix + 1) * granule,
        )
        for product in b.loop(*mine):
            with b.when(matrix.equals(choice.matrix(indices, product))):
                order[start + ahead] = product.to(I32)
                ahead += 1
        for slot in b.loop(start + own + thread, b.where(matrix < choice.matrices - 1, stop, slots), THREADS):
            order[slot] = _EMPTY

    inputs = [site.live, choice.indices]
    return launch_jobs(
        site, [Job("group_by_expert", choice.matrices, THREADS, workgroup, inputs, Tensor.of([slots], I32))]
    )[0]


@dataclass(frozen=True)
class _Sorted(Product):
    """To a kernel, its rows are the slots of `order`, and a tile's rows share a matrix."""

    order: Any = None

    @property
    def rows(self) -> int:
        return len(self.order)

    def job(
        self,
        site: Site,
        name: str,
        block: tuple[int, int],
        threads: int,
        body: Callable[[Operands, b.Value, b.Value], None],
        extras: Sequence[Any] = (),
        subgroup_size: int | None = None,
    ) -> Job:
        def in_order(operands: Operands, first_row: b.Value, first_column: b.Value) -> None:
            order, *others = operands.extras
            assert order is not None

            def product(slot: b.Index) -> b.Value:
                return b.as_index(b.clamp(order[slot], 0, self.choice.indices.size - 1))

            def read_x(slot: b.Index, rows: int, first: b.Index, count: int) -> Run:
                return operands.read_x(product(slot) // self.choice.repeats, rows, first, count)

            def store(sums: Sequence[b.Value], slot: b.Value, column: b.Value) -> None:
                with b.when(order[slot].differs(_EMPTY)):
                    operands.store(sums, product(slot), column)

            with b.when(order[first_row].differs(_EMPTY)):
                start = operands.matrix_start(product(first_row))
                sorted_ = Operands(read_x, operands.read_weights, lambda _: start, store, self.rows, others)
                body(sorted_, first_row, first_column)

        return super().job(site, name, block, threads, in_order, [self.order, *extras], subgroup_size)


def grouped(site: Site, product: Product) -> jax.Array:
    """A product with parts must have no epilogue."""
    choice, n = product.choice, product.n
    each = choice.indices.size // choice.matrices
    default = Tile(16 if each < 24 else 32 if each < 96 else 64, 128, 32)
    tile = tuned(site.variant, "grouped", default, experts=choice.matrices, **product.facts)
    result = product.result if choice.parts == 1 else Tensor.of((choice.indices.size, n), F32)
    fields = vars(replace(product, result=result))
    in_order = _Sorted(**fields, order=_sorted(site, choice, tile.tokens))
    (parts,) = launch_jobs(site, [tiled(Site(site.variant), in_order, tile)])
    if choice.parts == 1:
        return parts

    def add(row: b.Value, column: b.Value, terms: b.Buffer, sums: b.Buffer) -> None:
        total = b.Variable()
        for part in b.loop(choice.parts):
            total += terms[(row * choice.parts + part) * n + column]
        sums[row * n + column] = total

    return launch_items(site, "add_experts", product.rows, n, add, [parts], product.result)
