"""The files of a model's folder, and which of them holds each tensor."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from quiree.runtime.errors import ArgumentError, about
from quiree.runtime.files import member, read_text
from quiree.runtime.mlx_config import other_method
from quiree.runtime.tensor_files import TensorFile

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"
# What generation needs beside the weights and the config.
COMPANIONS = (
    "generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json",
    "merges.txt", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json",
)  # fmt: skip

_SHARD = re.compile(r"model-\d{5}-of-(\d{5})\.safetensors")
_METHOD_FILES = {"quantize_config.json": "GPTQ", "quant_config.json": "AWQ"}
_OTHER_FOLDERS = {
    "adapter_config.json": "an adapter, such as a LoRA; merge it into its base model first",
    "blobs": "a model's place in the Hugging Face cache; give its id, or a folder inside snapshots",
}


def shard_names(count: int) -> list[str]:
    return [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ArgumentError(f"{path} holds a JSON {type(content).__name__}; expected an object")
    return content


def list_folder(folder: Path) -> list[str]:
    try:
        return sorted(path.name for path in folder.iterdir())
    except OSError as error:
        raise ArgumentError(f"can't read {folder}: {error.strerror}") from None


def check_listing(files: Collection[str]) -> None:
    """Says what a folder or repository with these files holds, if it is not a model that can be read."""
    if any(name in (INDEX, SINGLE_FILE) or _SHARD.fullmatch(name) for name in files):
        if CONFIG not in files:
            raise ArgumentError(f"{CONFIG} is missing; copy it from where the weights came from")
        return
    for name in files:
        if name in _OTHER_FOLDERS:
            raise ArgumentError(f"this is {_OTHER_FOLDERS[name]}")
        if name in _METHOD_FILES:
            raise other_method(_METHOD_FILES[name])
    for name in files:
        if name.lower().endswith(".gguf"):
            raise ArgumentError(f"this is a GGUF model ({name!r}); give the model's safetensors release")
    for name in files:
        if name.endswith((".pt", ".pth", ".ckpt", ".pkl")) or re.fullmatch(r".*model.*\.bin", name):
            raise ArgumentError(
                f"the weights are only in a pickle ({name!r}), which can run code and is never loaded; "
                "convert them to safetensors"
            )
    raise ArgumentError(f"this is not a model: it has neither {SINGLE_FILE} nor {INDEX}")


def locate_tensors(folder: Path) -> dict[str, TensorFile]:
    """Takes a folder that has passed `check_listing`."""
    files = list_folder(folder)
    listed = read_index(folder)
    if SINGLE_FILE in files and set(listed.values()).isdisjoint(files):
        listed = {}  # A model that is saved again as one file may keep the index of its former shards.
    shards = sorted(set(listed.values())) or _unlisted_shards(files)
    missing = [shard for shard in shards if shard not in files]
    if missing:
        raise ArgumentError(
            f"{folder}: the shard {missing[0]!r} is missing ({len(missing)} of {len(shards)} are); "
            "copy or download the model again"
        )

    homes: dict[str, TensorFile] = {}
    for file in (TensorFile(folder / shard) for shard in shards):
        for name in file.tensors:
            if homes.setdefault(name, file) is not file:
                raise ArgumentError(
                    f"tensor {name!r} is repeated: it is in {homes[name].path} and in {file.path.name}"
                )
    for name, shard in listed.items():
        if name not in homes:
            raise ArgumentError(f"{folder / shard}: tensor {name!r} is missing, though {INDEX} puts it here")
    return homes


def read_index(folder: Path) -> dict[str, str]:
    """The file of each tensor, or nothing where there is no index."""
    path = folder / INDEX
    if INDEX not in list_folder(folder):
        return {}
    listed = read_json(path).get("weight_map")
    if not (isinstance(listed, dict) and listed and all(isinstance(file, str) for file in listed.values())):
        raise ArgumentError(f"{path} has no weight_map from tensor names to file names")
    with about(path):
        for shard in dict.fromkeys(listed.values()):
            member(folder, shard)
    return listed


def _unlisted_shards(files: Collection[str]) -> list[str]:
    counts = {int(match[1]) for match in map(_SHARD.fullmatch, files) if match}
    if SINGLE_FILE in files:
        return [SINGLE_FILE]
    # Shards left from another split repeat tensors or lack siblings, so they are reported too.
    return [name for count in sorted(counts) for name in shard_names(max(count, 1))]
