"""Writing outputs, so that a failure or a kill leaves nothing half written and no litter that grows."""

import ctypes
import os
import platform
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from quiree.runtime.errors import ArgumentError

_SCRATCH_PREFIX = ".quiree-scratch-"
# Inside a scratch folder, while it replaces an output.
_NEW, _EARLIER = "new", "earlier"
# Locks may not reach another machine that shares the folder, so its scratch is kept this long.
_STALE_SECONDS = 24 * 60 * 60
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def scratch(parent: Path | None = None) -> Iterator[Path]:
    """Yields an empty folder for the block's duration, and removes those that killed processes left."""
    from filelock import FileLock  # It takes 40 ms to import, and loading a bundle has no use for it.

    prefix = f"{_SCRATCH_PREFIX}{zlib.crc32(os.fsencode(platform.node())):08x}-"
    home = Path(tempfile.mkdtemp(prefix=prefix, dir=parent)).absolute()
    try:
        for other in home.parent.glob(f"{_SCRATCH_PREFIX}*"):
            with suppress(OSError):
                # `work` is made under the lock, so beside a free lock it has been abandoned.
                lock_tells = other.name.startswith(prefix) and (other / "work").exists()
                ours, theirs = home.stat(), other.lstat()
                is_old = ours.st_mtime - theirs.st_mtime > _STALE_SECONDS
                if theirs.st_uid == ours.st_uid and (lock_tells or is_old):
                    with FileLock(other / "lock", timeout=0):
                        _discard(other)
        with FileLock(home / "lock"):
            try:
                (home / "work").mkdir()
                yield home / "work"
            finally:
                _discard(home)
    finally:
        with suppress(OSError):
            home.rmdir()


def _discard(home: Path) -> None:
    """An output that was moved aside, and whose successor never took its place, goes back first."""
    if (home / "work" / _NEW).exists():
        for earlier in home.glob(f"work/{_EARLIER}/*"):
            if not (home.parent / earlier.name).exists():
                earlier.rename(home.parent / earlier.name)
    shutil.rmtree(home, ignore_errors=True)


@contextmanager
def _writing_to(destination: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ArgumentError(f"can't write {destination}: {error.strerror or error}") from None


def write_whole(path: Path, content: bytes) -> None:
    """Writes a file whole or not at all."""
    with _writing_to(path):
        final = Path(os.path.realpath(path))
        final.parent.mkdir(parents=True, exist_ok=True)
        with scratch(final.parent) as work:
            (work / _NEW).write_bytes(content)
            _inherit_access(work / _NEW, final)
            (work / _NEW).replace(final)


def _inherit_access(new: Path, earlier: Path) -> None:
    """What was private stays so. There may be no earlier one, or a file system without permissions."""
    with suppress(OSError):
        shutil.copymode(earlier, new)
        if sys.platform != "win32":
            os.chown(new, -1, earlier.stat().st_gid)


def check_replaceable(destination: Path, is_ours: Callable[[Path], bool], kind: str) -> None:
    """`is_ours` says whether a folder holds an earlier output of this `kind`, and nothing else."""
    with _writing_to(destination):
        final = Path(os.path.realpath(destination))
        if Path.cwd().is_relative_to(final):
            raise ArgumentError(
                f"{destination} holds the current folder, so it can't be replaced; choose another output"
            )
        if final.exists() and not (final.is_dir() and (not any(final.iterdir()) or is_ours(final))):
            raise ArgumentError(
                f"{destination} exists and holds more than {kind}; move it or choose another output"
            )
        if os.path.ismount(final):  # As a container's volume is.
            raise ArgumentError(
                f"{destination} is a mount point, so it can't be replaced; choose a folder inside it"
            )
        for folder in (next(filter(Path.exists, final.parents)), *filter(Path.exists, [final])):
            if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
                raise OSError(f"{folder} is {'read-only' if folder.is_dir() else 'not a folder'}")


@contextmanager
def replacing(destination: Path, is_ours: Callable[[Path], bool], kind: str) -> Iterator[Path]:
    """Yields an empty folder that takes the place of `destination` once the block has finished."""
    check_replaceable(destination, is_ours, kind)
    with _writing_to(destination):
        final = Path(os.path.realpath(destination))
        final.parent.mkdir(parents=True, exist_ok=True)
        with scratch(final.parent) as work:
            draft = work / _NEW
            draft.mkdir()
            _inherit_access(draft, final)
            yield draft
            check_replaceable(destination, is_ours, kind)
            if not _exchange(draft, final):
                if final.exists():
                    (work / _EARLIER).mkdir()
                    final.rename(work / _EARLIER / final.name)
                draft.rename(final)


def _exchange(first: Path, second: Path) -> bool:
    """Swaps two folders in one step, if both exist and the file system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(rename and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0)
