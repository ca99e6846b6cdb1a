"""Tuning tables, and the settings that kernels offer to them. A missing row costs speed, never correctness.

A kernel keeps its settings in a frozen `msgspec.Struct`. Its module declares, once, the values that
`quiree tune` may try and that a table may hold, and the kernel asks for its settings at each call:

    candidates("tiled", tokens=(16, 32, 64), depth=(16, 32))

    tile = tuned(site.variant, "tiled", default, fits=lambda tile: tile.bytes <= LIMIT, tokens=rows, k=k)

- A name belongs to one kernel, on all targets. Values are integers, booleans or strings.
- Every mixture of the declared values, with each other and with `default`, must give right answers for
  every call: either the kernel adapts it, or `fits` refuses it, and then the row is passed over.
- On the CPU, no value may change a bit of the result, since each bucket may get other settings.
- The other keywords are facts about the call, by which rows are chosen: integers, booleans, strings or None.
- The tuner changes one setting at a time, in the order of the declaration, so put first what matters most.
"""

import functools
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any, TypeVar

import msgspec

from quiree.targets.variant import Variant

_Settings = TypeVar("_Settings", bound=msgspec.Struct)

Setting = int | bool | str

CANDIDATES: dict[str, dict[str, Sequence[Setting]]] = {}


def candidates(kernel: str, /, **values: Sequence[Setting]) -> None:
    """Declares the values that each of `kernel`'s settings may take."""
    assert CANDIDATES.setdefault(kernel, values) == values, f"two kernels are named {kernel}"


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


def tuned(
    variant: Variant,
    kernel: str,
    default: _Settings,
    *,
    fits: Callable[[_Settings], bool] = lambda settings: True,
    **facts: Any,
) -> _Settings:
    """`default`, with the settings of the first row that suits the `facts` and that `fits`."""
    for row in (row for package in variant.kernel_packages for row in _rows(package)):
        if (
            (row.kernel, row.variant) == (kernel, variant.name)
            and all(facts[name] == value for name, value in row.where.items())
            and all(facts[name] <= bound for name, bound in row.up_to.items())
            and fits(settings := msgspec.structs.replace(default, **row.settings))
        ):
            return settings
    return default
