"""Reading users' files, and writing folders so that a failure leaves nothing half written."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from quiree.runtime.errors import ArgumentError

MAX_TEXT_BYTES = 64 << 20

PathLike = str | os.PathLike[str]


def cache_folder(section: str) -> Path:
    return Path(os.environ.get("QUIREE_CACHE") or platformdirs.user_cache_dir("quiree"), section)


def write_whole(path: Path, content: bytes) -> None:
    """Writes a file whole or not at all."""
    try:
        final = path.resolve()
        final.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".quiree-", dir=final.parent) as scratch:
            draft = Path(scratch, final.name)
            draft.write_bytes(content)
            draft.replace(final)
    except OSError as error:
        raise ArgumentError(f"can't write {path}: {error.strerror}") from None


def remember(path: Path, content: bytes) -> None:
    """A cache that can't be written costs only time."""
    with suppress(ArgumentError):
        write_whole(path, content)


def recall(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise ArgumentError(f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ArgumentError(f"can't read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ArgumentError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def member(folder: Path, name: str) -> Path:
    """The file that a manifest or index names. It may be a link, as in the Hugging Face cache."""
    if name in ("", ".", "..") or any(character in name for character in "/\\:\0"):
        raise ArgumentError(f"{name!r} is not the name of a file directly inside {folder}")
    return folder / name


def check_replaceable(destination: Path, is_ours: Callable[[Path], bool], kind: str) -> None:
    """`is_ours` says whether a folder holds an earlier output of this `kind`, and nothing else."""
    if Path.cwd().is_relative_to(destination.resolve()):
        raise ArgumentError(
            f"{destination} holds the current folder, so it can't be replaced; choose another output"
        )
    if destination.exists() and not (
        destination.is_dir() and (not any(destination.iterdir()) or is_ours(destination))
    ):
        raise ArgumentError(
            f"{destination} exists and holds more than {kind}; move it or choose another output"
        )


@contextmanager
def replacing(destination: Path, is_ours: Callable[[Path], bool], kind: str) -> Iterator[Path]:
    """Yields an empty folder that takes the place of `destination` once the block has finished."""
    try:
        check_replaceable(destination, is_ours, kind)
        final = destination.resolve()
        final.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{final.name[:64]}-", dir=final.parent))
        draft, earlier = scratch / "new", scratch / "earlier"
        try:
            draft.mkdir()
            yield draft
            check_replaceable(destination, is_ours, kind)
            if final.exists():
                final.rename(earlier)
            draft.rename(final)
        finally:
            if earlier.exists() and not final.exists():
                earlier.rename(final)
            shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise ArgumentError(f"can't write {destination}: {error.strerror or error}") from None
