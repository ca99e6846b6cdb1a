"""Bundles on disk: a manifest, and the files whose checksums it holds."""

import functools
import hashlib
import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from iree._runtime_libs import version as iree_version

from quiree.runtime import files, outputs
from quiree.runtime.errors import ArgumentError, BundleError
from quiree.runtime.manifest import FORMAT, Manifest
from quiree.runtime.manifest_checks import check_manifest
from quiree.runtime.model_folders import CONFIG
from quiree.runtime.tensor_files import TensorFile
from quiree.runtime.weights import Weights

IREE_VERSION: str = iree_version.VERSION.partition("rc")[0]

MANIFEST = "manifest.json"
CHECKS = "checks.safetensors"
WEIGHTS = "weights.safetensors"

_KIND = "a quiree bundle"
_REMEDY = "delete the bundle, then copy it or compile it again"


def program_file(symbol: str) -> str:
    return f"{symbol}.stablehlo"


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _seal(fields: dict[str, Any]) -> str:
    """The manifest's own checksum. It is of the values, so line endings and spacing may change."""
    content = {key: value for key, value in fields.items() if key != "checksum"}
    return hashlib.sha256(msgspec.json.encode(content, order="sorted")).hexdigest()


def _damaged(path: Path, cause: object) -> BundleError:
    return BundleError(f"{path} is damaged ({cause}); {_REMEDY}")


def _what_it_is(folder: Path) -> str:
    try:
        names = {path.name for path in folder.iterdir()}
    except FileNotFoundError:
        return f"there is no such folder{files.nearest_path(folder)}"
    except NotADirectoryError:
        return f"it is {files.kind_of_file(folder)}, and a bundle is a folder that `quiree compile` wrote"
    except (OSError, ValueError) as error:
        return f"it can't be read: {getattr(error, 'strerror', error)}"
    if MANIFEST in names:
        return f"its {MANIFEST} is not a file that can be read"
    if CONFIG in names:
        command = shlex.join(["quiree", "compile", str(folder), "-o", "NEW"])
        return f"it is a checkpoint; compile it first: {command}"
    return f"it has no {MANIFEST}"


def _read_manifest(path: Path) -> tuple[dict[str, Any], Manifest]:
    try:
        text = files.read_text(path)
    except ArgumentError as error:
        raise BundleError(f"{error}. If it is damaged, {_REMEDY}") from None
    try:
        fields = msgspec.json.decode(text, type=dict[str, Any])
        if not fields.keys() & {"iree", "programs", "checksum"}:
            raise BundleError(f"{path.parent} is not a bundle: `quiree compile` did not write its {MANIFEST}")
        if isinstance(fields.get("format"), int) and fields["format"] > FORMAT:
            raise BundleError(
                f"{path} has format {fields['format']}, but this quiree reads up to {FORMAT}; upgrade it"
            )
        return fields, msgspec.convert(fields, Manifest, str_keys=True)
    except (msgspec.DecodeError, RecursionError) as error:
        raise _damaged(path, error) from None


class Bundle:
    """An opened bundle. Each file is verified before its first use."""

    def __init__(self, folder: files.PathLike, *, to_rebuild: bool = False) -> None:
        self.folder = files.user_path("the bundle's folder", folder)
        path = self.folder / MANIFEST
        if not os.path.isfile(path):  # noqa: PTH113  Path's own raises where the folder can't be read.
            raise BundleError(f"{self.folder} is not a bundle: {_what_it_is(self.folder)}")
        # Files are read at their first use, when the current folder may be another.
        self._absolute = self.folder.absolute()
        fields, self.manifest = _read_manifest(path)
        if self.manifest.iree != IREE_VERSION and not to_rebuild:
            raise BundleError(
                f"{path} was built for IREE {self.manifest.iree}, but this runtime has {IREE_VERSION}; "
                f"rebuild it: {self.rebuild_command()}"
            )
        self.checksum = _seal(fields)
        if fields.get("checksum") != self.checksum:
            raise _damaged(path, "its checksum does not match")
        try:
            check_manifest(self.manifest)
        except (ArgumentError, RecursionError) as error:
            raise _damaged(path, error) from None

    def rebuild_command(self, target: str | None = None) -> str:
        return shlex.join(
            ["quiree", "compile", str(self.folder), *(["-t", target] if target else []), "-o", "NEW"]
        )

    def read(self, name: str) -> bytes:
        with self._reading(name) as path:
            content = path.read_bytes()
            self._compare(name, hashlib.sha256(content).hexdigest())
        return content

    def verified(self, name: str) -> Path:
        with self._reading(name) as path:
            self._compare(name, _digest(path))
        return path

    @functools.cached_property
    def checks(self) -> TensorFile:
        return TensorFile(self.verified(CHECKS))

    @functools.cached_property
    def weights(self) -> TensorFile | None:
        return (
            Weights(self.verified(WEIGHTS), self.manifest.drawn) if WEIGHTS in self.manifest.files else None
        )

    @contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        path = files.member(self._absolute, name)
        try:
            yield path
        except OSError as error:
            raise BundleError(f"can't read {path}: {error.strerror}; {_REMEDY}") from None

    def _compare(self, name: str, digest: str) -> None:
        if digest != self.manifest.files.get(name):
            path = self._absolute / name
            with path.open("rb") as file:
                if file.read(len(files.LFS_POINTER)) == files.LFS_POINTER:
                    raise BundleError(f"{path} is {files.IN_LFS}")
            raise _damaged(path, "its checksum does not match")


def _is_only_a_bundle(folder: Path) -> bool:
    try:
        listed = Bundle(folder, to_rebuild=True).manifest.files
    except ArgumentError:
        return False
    return all(path.name == MANIFEST or path.name in listed for path in folder.iterdir())


def check_destination(destination: files.PathLike) -> None:
    """Refuses now what `writing` would refuse after the work."""
    outputs.check_replaceable(files.user_path("the output", destination), _is_only_a_bundle, _KIND)


@contextmanager
def writing(destination: files.PathLike, manifest: Manifest) -> Iterator[Path]:
    """Yields a folder for the bundle's files, then adds the manifest and moves the whole into place."""
    with outputs.replacing(files.user_path("the output", destination), _is_only_a_bundle, _KIND) as folder:
        yield folder
        digests = {path.name: _digest(path) for path in sorted(folder.iterdir())}
        fields = msgspec.json.decode(msgspec.json.encode(msgspec.structs.replace(manifest, files=digests)))
        text = msgspec.json.format(msgspec.json.encode(fields | {"checksum": _seal(fields)}), indent=1)
        (folder / MANIFEST).write_bytes(text + b"\n")
