"""Reading users' files, and the cache folder's."""

import difflib
import io
import os
from contextlib import suppress
from pathlib import Path

import platformdirs

from quiree.runtime.errors import ArgumentError
from quiree.runtime.outputs import write_whole

MAX_TEXT_BYTES = 64 << 20

LFS_POINTER = b"version https://git-lfs"
IN_LFS = "a Git LFS pointer, not the file itself; run `git lfs pull` in its repository"

PathLike = str | os.PathLike[str]


def user_path(name: str, path: PathLike) -> Path:
    """With `~` for the home folder, which no shell has replaced in a Python string or a Dockerfile."""
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise ArgumentError(f"{name} is {path!r}; expected a path")
    return Path(os.path.expanduser(path))  # noqa: PTH111  Path's own raises on an unknown user.


def cache_folder(section: str) -> Path:
    root = os.environ.get("QUIREE_CACHE") or platformdirs.user_cache_dir("quiree")
    return user_path("QUIREE_CACHE", root) / section


def remember(path: Path, content: bytes) -> None:
    """A cache that can't be written costs only time."""
    with suppress(ArgumentError):
        write_whole(path, content)


def recall(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None


def read_bytes(path: Path) -> bytes:
    """A small file, or a pipe."""
    content = bytearray()
    try:
        with path.open("rb") as file:
            # One read up to the limit would allocate that much.
            while len(content) <= MAX_TEXT_BYTES and (block := file.read(1 << 16)):
                content += block
    except (OSError, ValueError) as error:
        raise ArgumentError(f"can't read {path}: {getattr(error, 'strerror', error)}") from None
    if len(content) > MAX_TEXT_BYTES:
        raise ArgumentError(f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
    if content.startswith(LFS_POINTER):
        raise ArgumentError(f"{path} is {IN_LFS}")
    return bytes(content)


def read_text(path: Path) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path)), encoding="utf-8-sig").read()
    except UnicodeDecodeError:
        raise ArgumentError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def kind_of_file(path: Path) -> str:
    return "a GGUF model" if path.suffix.lower() == ".gguf" else "a file"


def nearest_path(missing: Path) -> str:
    """A hint to append to a message, or nothing."""
    with suppress(OSError, ValueError):
        beside = [path.name for path in missing.parent.iterdir() if path.name != missing.name]
        for nearest in difflib.get_close_matches(missing.name, beside, n=1):
            return f" (did you mean {missing.parent / nearest}?)"
    return ""


def member(folder: Path, name: str) -> Path:
    """The file that a manifest or index names. It may be a link, as in the Hugging Face cache."""
    if name in ("", ".", "..") or any(character in name for character in "/\\:\0"):
        raise ArgumentError(f"{name!r} is not the name of a file directly inside {folder}")
    return folder / name
