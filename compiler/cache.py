"""What the compiler's entries in the disk cache depend on."""

import functools
from importlib import metadata, resources
from pathlib import Path

from quiree.targets.store import get, key_of, put

__all__ = ["get", "iree_version", "key_of", "put", "source_version"]


@functools.cache
def iree_version() -> str:
    return metadata.version("iree-base-compiler")


@functools.cache
def source_version() -> str:
    """Changes with any kernel, pass or tuning table, also in a checkout that is being edited."""
    folders = [
        Path(str(resources.files(f"quiree.{name}"))) for name in ("compiler", "ops", "runtime", "targets")
    ]
    paths = sorted(
        path for folder in folders for pattern in ("*.py", "*.json") for path in folder.rglob(pattern)
    )
    return key_of(iree_version(), *(path.read_text(encoding="utf-8") for path in paths))
