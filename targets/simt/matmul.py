"""Chooses the kernel for a product."""

import jax

from quiree.targets.simt.matvec import matvec
from quiree.targets.simt.product import Product
from quiree.targets.simt.tiles import Tile, tiled
from quiree.targets.variant import Site

# Up to here, decoding each weight again for every few rows costs less than tiles that are half empty.
_MATVEC_ROWS = 16


def multiply(site: Site, product: Product, tile: Tile | None = None) -> jax.Array:
    """A tile needs all of its rows to share one matrix."""
    if product.choice.varies or (tile is None and product.rows <= _MATVEC_ROWS):
        return matvec(site, product)
    return tiled(site, product, tile)
