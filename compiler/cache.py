"""What the compiler's entries in the disk cache depend on, beside the program and the variant."""

import functools
from importlib import metadata
from pathlib import Path

import jax
import jaxlib

from quiree.targets.store import key_of


@functools.cache
def iree_version() -> str:
    return metadata.version("iree-base-compiler")


@functools.cache
def source_version() -> str:
    """Changes with any kernel, pass or tuning table, also in a checkout that is being edited."""
    package = Path(__file__).parents[1]
    paths = sorted(
        path
        for folder in ("compiler", "ops", "runtime", "targets")
        for pattern in ("*.py", "*.json")
        for path in (package / folder).rglob(pattern)
    )
    sources = (path.read_text(encoding="utf-8") for path in paths)
    return key_of(iree_version(), jax.__version__, jaxlib.__version__, *sources)


def jax_settings() -> str:
    """Kernels are traced under these too."""
    return repr([jax.config.values[name] for name in ("jax_enable_x64", "jax_default_matmul_precision")])


# After an upgrade, a process that still runs the old code must not write entries under the new version.
source_version()
