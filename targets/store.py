"""The disk cache of compiled code. An entry carries its own checksum, so a damaged one is a miss."""

import contextlib
import hashlib
from pathlib import Path

from quiree.runtime import files

MAX_BYTES = 2 << 30


def key_of(*parts: str) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode()).digest())
    return digest.hexdigest()


def get(key: str) -> bytes | None:
    entry = files.recall(files.cache_folder("compiled") / key) or b""
    return entry[32:] if hashlib.sha256(entry[32:]).digest() == entry[:32] else None


def put(key: str, content: bytes) -> None:
    folder = files.cache_folder("compiled")
    files.remember(folder / key, hashlib.sha256(content).digest() + content)
    if key.startswith("0"):  # Listing the folder on one write in 16 bounds it well enough.
        with contextlib.suppress(OSError):
            _trim(folder)


def _trim(folder: Path) -> None:
    """Drops the oldest entries. Other processes may be doing the same."""
    found = []
    for path in folder.glob("*"):
        with contextlib.suppress(OSError):
            found.append((path.stat(), path))
    total = 0
    for stat, path in sorted(found, key=lambda pair: -pair[0].st_mtime):
        total += stat.st_size
        if total > MAX_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
