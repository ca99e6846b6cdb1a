"""The disk cache of compiled code. An entry is a gzip file, whose checksum makes a damaged one a miss."""

import contextlib
import hashlib
import os
import zlib
from pathlib import Path

from quiree.runtime import files

MAX_BYTES = 1 << 30

_GZIP = 16 + zlib.MAX_WBITS
# The folder may be one in which a user keeps other files.
_ENTRY_NAMES = "[0-9a-f]" * 64


def key_of(*parts: str) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(hashlib.sha256(part.encode()).digest())
    return digest.hexdigest()


def get(key: str) -> bytes | None:
    path = files.cache_folder("compiled") / key
    try:
        content = zlib.decompress(path.read_bytes(), _GZIP)
    except (OSError, zlib.error):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return content


def put(key: str, content: bytes) -> None:
    folder, entry = files.cache_folder("compiled"), zlib.compress(content, level=1, wbits=_GZIP)
    if len(entry) > MAX_BYTES:
        return
    files.remember(folder / key, entry)
    # For small entries, listing the folder on one write in 16 bounds it well enough.
    if key.startswith("0") or len(entry) > MAX_BYTES // 256:
        with contextlib.suppress(OSError):
            _trim(folder)


def _trim(folder: Path) -> None:
    """Drops the entries that have gone unused for longest. Other processes may be doing the same."""
    found = []
    for path in folder.glob(_ENTRY_NAMES):
        with contextlib.suppress(OSError):
            found.append((path.stat(), path))
    total = 0
    for stat, path in sorted(found, key=lambda pair: -pair[0].st_mtime):
        total += stat.st_size
        if total > MAX_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
