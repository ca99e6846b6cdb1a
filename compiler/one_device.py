"""IREE compiles a program for one device."""

import re

from quiree.runtime.errors import ArgumentError


def refuse_sharding(text: str) -> str:
    """Returns the StableHLO, which must use no mesh."""
    # From a line's start, since the rest of it may quote a user's names.
    if re.search(r"^\s*(sdy\.mesh @|%\S+ = sdy\.)", text, re.MULTILINE):
        raise ArgumentError(
            "the function is sharded over a mesh, but a bundle runs on one device. Compile one shard "
            "without `mesh`, outside any jax.set_mesh, and load it on each device, as in target='cuda://1'; "
            "or keep the mesh, and use jax.jit or quiree.export_tpu"
        )
    return text
