"""Writing a checkpoint's shards and index, one shard in memory at a time."""

import json
from collections.abc import Mapping
from pathlib import Path

from quiree.runtime.dtypes import HostArray
from quiree.runtime.errors import ArgumentError
from quiree.runtime.model_folders import INDEX, SINGLE_FILE, read_json, shard_names
from quiree.runtime.tensor_files import write_tensors

SHARD_BYTES = 1 << 30

# The index lists the files that were written, so that a later run replaces those and no others.
_FILES_KEY = "quiree_files"


def write_json(path: Path, content: object) -> None:
    path.write_bytes(json.dumps(content, indent=2, sort_keys=True).encode() + b"\n")


def is_written_checkpoint(folder: Path) -> bool:
    """Whether the folder holds what a `ShardWriter` left there, and nothing else."""
    try:
        written = set(read_json(folder / INDEX)["metadata"][_FILES_KEY])
    except (ArgumentError, KeyError, TypeError):
        return False
    return all(path.name in written and path.is_file() for path in folder.iterdir())


class ShardWriter:
    def __init__(self, folder: Path) -> None:
        self.total_bytes = 0
        self._folder = folder
        self._pending: dict[str, HostArray] = {}
        self._pending_bytes = 0
        self._shards: list[list[str]] = []

    def add(self, tensors: Mapping[str, HostArray]) -> None:
        """Puts these tensors in one shard, which exceeds `SHARD_BYTES` only if they alone do."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._pending and self._pending_bytes + size > SHARD_BYTES:
            self._flush()
        self._pending.update(tensors)
        self._pending_bytes += size
        self.total_bytes += size

    def finish(self) -> None:
        """Names the shards and writes the index. Call it once the folder's other files are in place."""
        self._flush()
        files = shard_names(len(self._shards)) if len(self._shards) > 1 else [SINGLE_FILE]
        weight_map: dict[str, str] = {}
        for number, (file, names) in enumerate(zip(files, self._shards, strict=True)):
            self._draft(number).rename(self._folder / file)
            weight_map |= dict.fromkeys(names, file)
        written = sorted([INDEX, *(path.name for path in self._folder.iterdir())])
        metadata = {"total_size": self.total_bytes, _FILES_KEY: written}
        write_json(self._folder / INDEX, {"metadata": metadata, "weight_map": weight_map})

    def _draft(self, number: int) -> Path:
        return self._folder / f"shard-{number}"

    def _flush(self) -> None:
        write_tensors(self._draft(len(self._shards)), self._pending, "mlx")
        self._shards.append(list(self._pending))
        self._pending, self._pending_bytes = {}, 0
