"""Chooses the kernel for a product."""

from collections.abc import Sequence

import jax

from quiree.targets.simt.matvec import matvec
from quiree.targets.simt.product import Product
from quiree.targets.simt.tiles import Tile, tiled
from quiree.targets.simt.workgroups import Job, launch_jobs
from quiree.targets.variant import Site

# Up to here, decoding each weight again for every few rows costs less than tiles that are half empty.
_MATVEC_ROWS = 16


def _job(site: Site, product: Product, tile: Tile | None = None) -> Job:
    """A tile needs all of its rows to share one matrix."""
    if product.choice.varies or (tile is None and product.rows <= _MATVEC_ROWS):
        return matvec(site, product)
    return tiled(site, product, tile)


def multiply(site: Site, product: Product, tile: Tile | None = None) -> jax.Array:
    return launch_jobs(site, [_job(site, product, tile)])[0]


def multiply_each(site: Site, products: Sequence[Product]) -> list[jax.Array]:
    """At one row, in one dispatch. With more, their scratch together would not fit a workgroup."""
    jobs = [_job(site, product) for product in products]
    if products[0].rows == 1 and len({job.threads for job in jobs}) == 1:
        return launch_jobs(site, jobs)
    return [launch_jobs(site, [job])[0] for job in jobs]
