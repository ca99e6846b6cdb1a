"""The `quantization` block of an MLX `config.json`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from quiree.runtime.checks import check_choice
from quiree.runtime.errors import ArgumentError, about, suggestion, unknown_name
from quiree.runtime.quantized import BITS, GROUP_SIZES

# What MLX takes for a null or missing field, even where the top level has another value.
DEFAULT_BITS = 4
DEFAULT_GROUP_SIZE = 64

_FIELDS = ("bits", "group_size", "mode")
_METHOD_NAMES = {"gptq": "GPTQ", "awq": "AWQ"}


@dataclass(frozen=True)
class Setting:
    """A field is None where the config leaves it open."""

    bits: int | None
    group_size: int | None


@dataclass(frozen=True)
class Quantization:
    """`default` is None where there is no block. An override of False keeps its module dense."""

    default: Setting | None
    overrides: dict[str, Setting | Literal[False]]


def other_method(name: str) -> ArgumentError:
    return ArgumentError(
        f"the model is quantized with {name}, and only MLX's affine format can be read; "
        "run `quiree quantize` on the unquantized model"
    )


def parse_quantization(config: Mapping[str, Any]) -> Quantization:
    key = "quantization" if config.get("quantization") is not None else "quantization_config"
    block = config.get(key)
    if block is None:
        return Quantization(None, {})
    if not isinstance(block, dict):
        raise ArgumentError(f"{key} is {block!r}; expected an object with bits and group_size")
    if block.get("quant_method") is not None:
        method = str(block["quant_method"])
        raise other_method(_METHOD_NAMES.get(method.lower(), repr(method)))

    with about(key):
        default = _setting(block)
    overrides: dict[str, Setting | Literal[False]] = {}
    for path, value in block.items():
        if path in _FIELDS:
            continue
        with about(f"{key}[{path!r}]"):
            if isinstance(value, dict):
                for field in value:
                    if field not in _FIELDS and suggestion(field, _FIELDS):
                        raise unknown_name("key", field, _FIELDS)
                overrides[path] = _setting(value)
            elif isinstance(value, bool | None):
                overrides[path] = default if value else False
            else:
                raise ArgumentError(
                    f"the override is {value!r}; expected true, false or an object with bits and group_size"
                    + suggestion(path, _FIELDS)
                )
    return Quantization(default, overrides)


def _setting(fields: Mapping[str, Any]) -> Setting:
    if fields.get("mode") not in (None, "affine"):
        raise other_method(f"mode {fields['mode']!r}")
    for name, choices in (("bits", BITS), ("group_size", GROUP_SIZES)):
        if fields.get(name) is not None:
            check_choice(name, fields[name], choices)
    return Setting(fields.get("bits"), fields.get("group_size"))
