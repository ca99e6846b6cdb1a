"""Chooses the kernel for a product."""

from collections.abc import Sequence

import jax

from quiree.targets.builder.launch import MAX_BINDINGS
from quiree.targets.simt.cooperative import cooperative, suits
from quiree.targets.simt.groups import grouped, worth_grouping
from quiree.targets.simt.matvec import matvec
from quiree.targets.simt.product import Product
from quiree.targets.simt.ranges import row_shifts
from quiree.targets.simt.tiles import Tile, tiled
from quiree.targets.simt.workgroups import Job, launch_jobs
from quiree.targets.variant import Site

# Up to here, decoding each weight again for every few rows costs less than tiles that are half empty.
_MATVEC_ROWS = 16
# Up to here, one dispatch costs less than sorting the products by matrix first.
_GROUPED_PRODUCTS = 32


def _jobs(site: Site, products: Sequence[Product], tile: Tile | None = None) -> list[Job]:
    """For products of one x. A tile needs all of its rows to share one matrix."""
    first, unit = products[0], site.variant.matrices
    if first.choice.varies or (tile is None and first.rows <= _MATVEC_ROWS):
        return [matvec(site, product) for product in products]
    if unit and all(map(suits, products)):
        pairs = zip(products, row_shifts(site, products), strict=True)
        return [cooperative(site, unit, product, shifts, tile) for product, shifts in pairs]
    return [tiled(site, product, tile) for product in products]


def multiply(site: Site, product: Product, tile: Tile | None = None) -> jax.Array:
    if product.rows * product.choice.parts > _GROUPED_PRODUCTS and worth_grouping(product):
        return grouped(site, product)
    return launch_jobs(site, _jobs(site, [product], tile))[0]


def _can_bind(site: Site, jobs: Sequence[Job]) -> bool:
    """IREE's Metal driver has the same limit as those for CUDA and ROCm. Vulkan's has none."""
    inputs = {id(array) for job in jobs for array in job.inputs if array is not None}
    return site.variant.target == "vulkan" or len(inputs) + len(jobs) <= MAX_BINDINGS


def multiply_each(site: Site, products: Sequence[Product]) -> list[jax.Array]:
    """At one row, in one dispatch if it can bind them. With more, their scratch would not fit a workgroup."""
    jobs = _jobs(site, products)
    if products[0].rows == 1 and len({job.threads for job in jobs}) == 1 and _can_bind(site, jobs):
        return launch_jobs(site, jobs)
    return [launch_jobs(site, [job])[0] for job in jobs]
