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
- Users' files hold these names and values, so keep each declared, and retire one through `fits`.
- The tuner changes one setting at a time, in the order of the declaration, so put first what matters most.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, TypeVar

import msgspec

from quiree.runtime.errors import ArgumentError, about, unknown_name
from quiree.targets.variant import Variant

FORMAT = 1

_Settings = TypeVar("_Settings", bound=msgspec.Struct)

Setting = int | bool | str
Fact = Setting | None

CANDIDATES: dict[str, dict[str, Sequence[Setting]]] = {}


def candidates(kernel: str, /, **values: Sequence[Setting]) -> None:
    """Declares the values that each of `kernel`'s settings may take."""
    if CANDIDATES.setdefault(kernel, values) != values:
        raise ValueError(f"two kernels are named {kernel}")


class Row(msgspec.Struct, frozen=True, omit_defaults=True):
    """`where` lists facts about the call that must be equal, and `up_to` those that are bounded."""

    kernel: str
    variant: str
    settings: dict[str, Setting]
    # The device, and IREE's version.
    measured_on: str
    where: dict[str, Fact] = {}
    up_to: dict[str, int] = {}

    def suits(self, facts: Mapping[str, Any]) -> bool:
        for name in (*self.where, *self.up_to):
            if name not in facts:
                raise unknown_name(f"fact about {self.kernel}", name, facts)
            if name in self.up_to and not isinstance(facts[name], int):
                raise ArgumentError(f"{name} is not a number, so it belongs in where, and not in up_to")
        return all(facts[name] == value for name, value in self.where.items()) and all(
            facts[name] <= bound for name, bound in self.up_to.items()
        )


class TuningFile(msgspec.Struct, frozen=True):
    """A user's file, or a kernel package's `tuning.json`."""

    format: int
    rows: list[Row]


@dataclass(frozen=True)
class Question:
    """One call of `tuned`, with the settings that it gave and the row that they came from."""

    kernel: str
    facts: dict[str, Any]
    settings: msgspec.Struct
    row: Row | None


@dataclass(frozen=True, eq=False)
class Table:
    """Rows that come before the shipped ones. With a list in `asked`, each call of `tuned` is noted there."""

    rows: Sequence[Row]
    # What errors call it.
    name: str = "the tuning table"
    asked: list[Question] | None = None


@functools.cache
def _rows(package: str) -> list[Row]:
    table = resources.files(f"quiree.targets.{package}") / "tuning.json"
    return msgspec.json.decode(table.read_bytes(), type=TuningFile).rows if table.is_file() else []


def _suitable_rows(variant: Variant, kernel: str, facts: Mapping[str, Any]) -> Iterator[Row]:
    shipped = [Table(_rows(package), f"{package}/tuning.json") for package in variant.kernel_packages]
    for table in filter(None, (variant.tuning, *shipped)):
        with about(table.name):
            rows = [
                r for r in table.rows if (r.kernel, r.variant) == (kernel, variant.name) and r.suits(facts)
            ]
        yield from rows


def tuned(
    variant: Variant,
    kernel: str,
    default: _Settings,
    *,
    fits: Callable[[_Settings], bool] = lambda settings: True,
    **facts: Any,
) -> _Settings:
    """`default`, with the settings of the first row that suits the `facts` and that `fits`."""
    offers = (
        (msgspec.structs.replace(default, **row.settings), row)
        for row in _suitable_rows(variant, kernel, facts)
    )
    settings, row = next((offer for offer in offers if fits(offer[0])), (default, None))
    if variant.tuning and variant.tuning.asked is not None:
        variant.tuning.asked.append(Question(kernel, facts, settings, row))
    return settings
