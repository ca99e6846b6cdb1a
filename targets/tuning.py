"""Tuning tables: each kernel package's `tuning.json`. A missing row costs speed, never correctness."""

import functools
from importlib import resources
from typing import Any, TypeVar

import msgspec

from quiree.targets.variant import Variant

_Settings = TypeVar("_Settings", bound=msgspec.Struct)


class Row(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`where` lists facts about the call that must be equal, and `up_to` those that are bounded."""

    kernel: str
    variant: str
    settings: dict[str, Any]
    measured_on: str
    where: dict[str, Any] = {}
    up_to: dict[str, int] = {}


@functools.cache
def _rows(package: str) -> list[Row]:
    table = resources.files(f"quiree.targets.{package}") / "tuning.json"
    return msgspec.json.decode(table.read_bytes(), type=list[Row]) if table.is_file() else []


def tuned(variant: Variant, kernel: str, default: _Settings, **facts: Any) -> _Settings:
    """`default`, with the settings of the first row that fits the `facts`."""
    for row in (row for package in variant.kernel_packages for row in _rows(package)):
        if (
            (row.kernel, row.variant) == (kernel, variant.name)
            and all(facts[name] == value for name, value in row.where.items())
            and all(facts[name] <= bound for name, bound in row.up_to.items())
        ):
            return msgspec.structs.replace(default, **row.settings)
    return default
