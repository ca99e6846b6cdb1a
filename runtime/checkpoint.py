"""Checkpoints in the Hugging Face layout, dense or in MLX's affine format."""

import difflib
import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import numpy as np

from quiree.runtime.architecture import EMBEDDING, HEAD, config_size, input_width
from quiree.runtime.checks import check_dtype, check_shape
from quiree.runtime.dtypes import FLOATS, U32, HostArray
from quiree.runtime.errors import ArgumentError, about, unknown_name
from quiree.runtime.files import PathLike
from quiree.runtime.hub import find_model
from quiree.runtime.mlx_config import (
    DEFAULT_BITS,
    DEFAULT_GROUP_SIZE,
    Setting,
    other_method,
    parse_quantization,
)
from quiree.runtime.model_folders import CONFIG, check_listing, list_folder, locate_tensors, read_json
from quiree.runtime.quantized import AffineWeight
from quiree.runtime.trees import Tensor

_EXPERT = re.compile(r"(?<=\.mlp\.)experts\.(\d{1,9})(?=\.)")
_BANK = "switch_mlp"
_LOOKUP_TABLE = re.compile(r"(embed[^.]*|\b(wte|wpe|shared|relative_attention_bias))$")


def open_checkpoint(model: PathLike) -> "Checkpoint":
    """Opens a folder, or a Hugging Face id, and checks it without reading any tensor's data."""
    return Checkpoint(find_model(model))


def affine_names(module_path: str) -> list[str]:
    """The tensors of a quantized module, in the order of `AffineWeight.ARRAYS`."""
    return [f"{module_path}.{suffix}" for suffix in ("weight", "scales", "biases")]


class Checkpoint:
    """A model's tensors, under the names that MLX gives them.

    Experts that are stored one by one appear stacked, under `mlp.switch_mlp`. A tied `lm_head` and
    stored rotary frequencies do not appear. A module path is a tensor's name without its suffix.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        files = list_folder(folder)
        with about(folder):
            check_listing(files)
        self.config = read_json(folder / CONFIG)
        with about(folder / CONFIG):
            quantization = parse_quantization(self.config)
            self._default = quantization.default
            self._overrides = _bank_overrides(quantization.overrides)
        self._homes = locate_tensors(folder)

        with about(folder):
            if any(name.endswith(".qweight") for name in self._homes):
                raise other_method("GPTQ or AWQ")
            self.tied = self._is_tied()
            ignored = affine_names(HEAD) if self.tied else []
            kept = [n for n in self._homes if n not in ignored and not n.endswith("rotary_emb.inv_freq")]
            self._banks = self._find_banks(kept)
            self._specs = {name: self._stored(name) for name in kept if not _EXPERT.search(name)}
            self._specs |= {name: self._bank_spec(name) for name in self._banks}
            self.names = sorted(self._specs, key=_natural)
            self._formats: dict[str, dict[str, int] | None] = {}
            for path in (name.removesuffix(".weight") for name in self.names if name.endswith(".weight")):
                with about(f"module {path!r}"):
                    self._formats[path] = self._find_format(path)

    def spec(self, name: str) -> Tensor:
        """A tensor's shape and dtype."""
        if name not in self._specs:
            with about(self.folder):
                raise unknown_name("tensor", name, self.names)
        return self._specs[name]

    def tensor(self, name: str) -> HostArray:
        spec = self.spec(name)
        if name not in self._banks:
            return self._homes[name].read(name)
        bank = np.empty(spec.shape, spec.dtype)
        for expert, stored in enumerate(self._banks[name]):
            bank[expert] = self._homes[stored].read(stored)
        return bank

    def weight(self, module_path: str) -> AffineWeight | HostArray:
        """The module's weight as it is stored. A tied `lm_head` gives the embedding."""
        path = self._resolve(module_path)
        static = self._formats[path]
        if static is None:
            return self.tensor(f"{path}.weight")
        return AffineWeight(*map(self.tensor, affine_names(path)), **static)

    def affine(self, module_path: str) -> AffineWeight:
        weight = self.weight(module_path)
        if not isinstance(weight, AffineWeight):
            raise ArgumentError(
                f"{self.folder}: module {module_path!r} is stored dense; "
                "read it with weight(), or quantize it with quiree.quantize_affine"
            )
        return weight

    def bias(self, module_path: str) -> HostArray | None:
        """The vector that the layer adds to its result, if it has one."""
        self._resolve(module_path)
        name = f"{module_path}.bias"
        return self.tensor(name) if name in self._specs else None

    def linears(self, *patterns: str) -> list[str]:
        """The paths of the projections that match any of the shell-style patterns, or of all with none."""
        paths = [path for path in self._formats if self._is_projection(path)]
        chosen = set() if patterns else set(paths)
        for pattern in patterns:
            matches = [path for path in paths if fnmatch.fnmatchcase(path, pattern)]
            if not matches:
                raise ArgumentError(f"{self.folder}: {_no_match(pattern, paths)}")
            chosen.update(matches)
        return [path for path in paths if path in chosen]

    def _is_projection(self, path: str) -> bool:
        rank = 3 if f".{_BANK}." in path else 2
        return len(self._specs[f"{path}.weight"].shape) == rank and not _LOOKUP_TABLE.search(path)

    def _resolve(self, module_path: str) -> str:
        path = EMBEDDING if module_path == HEAD and self.tied else module_path
        if path not in self._formats:
            with about(self.folder):
                if path == HEAD and self.config.get("tie_word_embeddings") is False:
                    raise ArgumentError(f"{HEAD}.weight is missing, though tie_word_embeddings is false")
                raise unknown_name("module", module_path, self._formats)
        return path

    def _is_tied(self) -> bool:
        tied = self.config.get("tie_word_embeddings")
        if not isinstance(tied, bool | None):
            raise ArgumentError(f"tie_word_embeddings in {CONFIG} is {tied!r}; expected true or false")
        if tied is None:
            tied = f"{HEAD}.weight" not in self._homes
        return tied and f"{EMBEDDING}.weight" in self._homes

    def _stored(self, name: str) -> Tensor:
        return self._homes[name].tensors[name]

    def _find_banks(self, names: Iterable[str]) -> dict[str, list[str]]:
        """The stored name of each expert's tensor, in numeric order, by the name of their bank."""
        found: dict[str, dict[int, str]] = defaultdict(dict)
        for name in names:
            if match := _EXPERT.search(name):
                found[_EXPERT.sub(_BANK, name)][int(match[1])] = name
        for bank, experts in found.items():
            if bank in self._homes:
                raise ArgumentError(f"tensor {bank!r} is repeated: it is stored stacked and expert by expert")
            count = config_size(self.config, "num_experts") or max(map(max, found.values())) + 1
            if max(experts) >= count:
                raise ArgumentError(f"tensor {experts[max(experts)]!r} is beyond num_experts={count}")
            if len(experts) < count:
                absent = next(expert for expert in range(count) if expert not in experts)
                name = _EXPERT.sub(f"experts.{absent}", experts[min(experts)])
                raise ArgumentError(f"tensor {name!r} is missing; the model has {count} experts")
        return {bank: [experts[e] for e in range(len(experts))] for bank, experts in found.items()}

    def _bank_spec(self, name: str) -> Tensor:
        first, *others = self._banks[name]
        spec = self._stored(first)
        for other in others:
            if self._stored(other) != spec:
                raise ArgumentError(f"tensor {other!r} is {self._stored(other)}; expected {spec} as expert 0")
        return Tensor((1 + len(others), *spec.shape), spec.element)

    def _find_format(self, path: str) -> dict[str, int] | None:
        """The module's bits and group size, or None if it is dense."""
        weight, scales, offsets = (self._specs.get(name) for name in affine_names(path))
        assert weight is not None
        override, k = self._overrides.get(path), input_width(self.config, path)
        if weight.dtype != U32 and scales is None and offsets is None:
            if override:
                raise ArgumentError(f"{CONFIG} says that it is quantized, but it has no scales")
            check_dtype("weight", weight, *FLOATS)
            if k is not None:
                check_shape("weight", weight, "...", "N", k, why=f"by the sizes in {CONFIG}")
            return None
        if override is False:
            raise ArgumentError(f"{CONFIG} says that it is dense, but it is stored quantized")
        if scales is None or offsets is None:
            absent = "scales" if scales is None else "biases"
            raise ArgumentError(f"it is stored quantized, but the tensor {path}.{absent} is missing")
        check_dtype("weight", weight, U32)

        setting = override or self._default
        if k is not None:
            static = _derive_format(weight, scales, k, setting)
        elif setting is not None:
            static = {
                "bits": setting.bits or DEFAULT_BITS,
                "group_size": setting.group_size or DEFAULT_GROUP_SIZE,
            }
        else:
            raise ArgumentError(f"it is stored quantized, but {CONFIG} has no quantization block")
        AffineWeight.unchecked((weight, scales, offsets), dict(static)).check()
        return static


def _derive_format(weight: Tensor, scales: Tensor, k: int, setting: Setting | None) -> dict[str, int]:
    words = check_shape("weight", weight, "...", "N", "words")[-1]
    groups = check_shape("scales", scales, "...", "N", "groups")[-1]
    stored = f"with K={k} from the sizes in {CONFIG}, weight {weight} and scales {scales}"
    if 32 * words % k or k % groups:
        raise ArgumentError(f"{stored} give no whole number of bits and group size")
    static = {"bits": 32 * words // k, "group_size": k // groups}
    for field, derived in static.items():
        stated = getattr(setting, field, None)
        if stated not in (None, derived):
            raise ArgumentError(f"{stored} give {field}={derived}, but {CONFIG} says {field}={stated}")
    return static


def _bank_overrides(overrides: dict[str, Setting | Literal[False]]) -> dict[str, Setting | Literal[False]]:
    renamed: dict[str, Setting | Literal[False]] = {}
    for path, override in overrides.items():
        if renamed.setdefault(_EXPERT.sub(_BANK, path), override) != override:
            raise ArgumentError(f"the override of {path!r} differs from that of the experts stacked with it")
    return renamed


def _natural(name: str) -> list[tuple[int, str]]:
    """Puts layer 2 before layer 10."""
    return [(len(part) if index % 2 else 0, part) for index, part in enumerate(re.split(r"([0-9]+)", name))]


def _no_match(pattern: str, paths: list[str]) -> str:
    if not paths:
        return f"{pattern!r} matches nothing, as the model has no projections"
    [nearest] = difflib.get_close_matches(pattern, paths, n=1, cutoff=0)
    return f"{pattern!r} matches none of the {len(paths)} projections; the nearest is {nearest!r}"
