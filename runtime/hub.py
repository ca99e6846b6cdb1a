"""From the name that a user gives a model to a folder, by way of the Hugging Face Hub if need be."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from quiree.runtime.errors import ArgumentError, Error, about, needs_extra
from quiree.runtime.files import PathLike, kind_of_file, nearest_path, user_path
from quiree.runtime.mlx_config import parse_quantization
from quiree.runtime.model_folders import COMPANIONS, CONFIG, INDEX, check_listing, read_index, read_json

_HUB_PREFIX = "hf://"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_HUB_PAGE = re.compile(rf"(?:https?://)?(?:huggingface|hf)\.co/({_HUB_ID.pattern})", re.ASCII)
_DOWNLOADED = [CONFIG, INDEX, "model.safetensors", "model-*.safetensors", *COMPANIONS]


def find_model(model: PathLike) -> Path:
    """Only `owner/name` goes to the Hub, and only if `owner` is not a folder here or `hf://` precedes it."""
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        raise ArgumentError(f"model is {model!r}; expected a folder or a Hugging Face id such as owner/name")
    name = os.fspath(model)
    if name.startswith(_HUB_PREFIX):
        return _download(name.removeprefix(_HUB_PREFIX))
    try:
        path = user_path("model", name)
        if path.is_dir():
            return path.absolute()
        exists, parent_exists = path.exists(), path.parent.is_dir()
    except OSError as error:
        raise ArgumentError(f"can't read {name}: {error.strerror}") from None
    if exists:
        kind = kind_of_file(path)
        raise ArgumentError(f"{name} is {kind}; expected a folder with {CONFIG} and safetensors files")
    if _HUB_ID.fullmatch(name) and not parent_exists:
        return _download(name)
    raise ArgumentError(f"the folder {name} is missing{_hints(name, path)}")


def _hints(name: str, path: Path) -> str:
    hints = nearest_path(path)
    if _HUB_ID.fullmatch(name):
        hints += f"; for the Hugging Face model of that name, write {_HUB_PREFIX}{name}"
    elif page := _HUB_PAGE.match(name):
        hints += f"; for the Hugging Face model at that address, write {_HUB_PREFIX}{page[1]}"
    elif "/" not in name:
        hints += "; a Hugging Face id has the form owner/name"
    return hints


def _download(model_id: str) -> Path:
    with needs_extra("models", f"there is no folder {model_id}, and downloading a model of that name"):
        import huggingface_hub
        from huggingface_hub.errors import RemoteEntryNotFoundError

    with about(model_id), _short_failures():
        # The config comes first, so that a format that can't be read costs no large download.
        with suppress(RemoteEntryNotFoundError):
            parse_quantization(read_json(Path(huggingface_hub.hf_hub_download(model_id, CONFIG))))
        folder = Path(huggingface_hub.snapshot_download(model_id, allow_patterns=_DOWNLOADED))
        shards = {name for name in read_index(folder).values() if name.endswith(".safetensors")}
        if other_names := [glob.escape(name) for name in shards if not (folder / name).exists()]:
            folder = Path(
                huggingface_hub.snapshot_download(model_id, allow_patterns=[*_DOWNLOADED, *other_names])
            )
        if not any(folder.glob("*.safetensors")):  # Only the Hub knows what is there instead.
            check_listing(huggingface_hub.list_repo_files(model_id))
    return folder


@contextmanager
def _short_failures() -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except Error:
        raise
    except errors.GatedRepoError:
        raise ArgumentError(
            "this Hugging Face model is gated; accept its terms on its page, then run `hf auth login`"
        ) from None
    except errors.RepositoryNotFoundError:
        raise ArgumentError(
            "the folder is missing, and Hugging Face has no model of that name; "
            "for a private one, run `hf auth login`"
        ) from None
    except Exception as error:  # The Hub's HTTP and Xet clients share no base class.
        reason = (str(error.__cause__ or error).strip() or type(error).__name__).splitlines()[0]
        raise ArgumentError(
            f"the folder is missing, and downloading it from Hugging Face failed: {reason[:200]}"
        ) from None
