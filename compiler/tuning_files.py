"""Reads, checks, merges and writes tuning files."""

import dataclasses
import math
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from quiree.runtime import files, outputs
from quiree.runtime.errors import ArgumentError, about, converted, unknown_name
from quiree.targets.catalog import VARIANTS
from quiree.targets.tuning import CANDIDATES, FORMAT, Row, Table, TuningFile
from quiree.targets.variant import Variant

MAX_ROWS = 10_000


def with_tuning(variants: Sequence[Variant], path: files.PathLike | None) -> list[Variant]:
    return with_table(variants, None if path is None else read_table(path))


def with_table(variants: Sequence[Variant], table: Table | None) -> list[Variant]:
    if table is None:
        return list(variants)
    held, wanted = {row.variant for row in table.rows}, [variant.name for variant in variants]
    if held and held.isdisjoint(wanted):
        warnings.warn(
            f"{table.name} has rows for {', '.join(sorted(held))}, and none for {', '.join(wanted)}",
            stacklevel=4,
        )
    return [dataclasses.replace(variant, tuning=table) for variant in variants]


def read_table(path: files.PathLike) -> Table:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"tuning is {path!r}; expected the path of a file that `quiree tune` wrote")
    text = files.read_text(Path(path))
    with about(path):
        try:
            fields = msgspec.json.decode(text)
        except (msgspec.DecodeError, RecursionError) as error:
            raise ArgumentError(f"it is not a tuning file: {error}") from None
        version = fields.get("format") if isinstance(fields, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise ArgumentError(f"it has format {version}, but this quiree reads up to {FORMAT}; upgrade it")
        _check_keys(fields, TuningFile)
        if version != FORMAT or not isinstance(fields.get("rows"), list):
            raise ArgumentError(f'it is not a tuning file; expected {{"format": {FORMAT}, "rows": [...]}}')
        _check_count(fields["rows"])
        return Table([_row(number, row) for number, row in enumerate(fields["rows"], 1)], os.fspath(path))


def _check_keys(fields: Any, kind: type[msgspec.Struct]) -> None:
    for key in fields if isinstance(fields, dict) else ():
        if key not in kind.__struct_fields__:
            raise unknown_name("key", key, kind.__struct_fields__)


def _check_count(rows: Sequence[Any]) -> None:
    if len(rows) > MAX_ROWS:
        raise ArgumentError(f"it has {len(rows)} rows; the limit is {MAX_ROWS}")


def _row(number: int, fields: Any) -> Row:
    """Only declared values pass, since only those are known to give right answers."""
    with about(f"row {number}"):
        _check_keys(fields, Row)
        row = converted(fields, Row)
        if row.variant not in VARIANTS:
            raise unknown_name("variant", row.variant, VARIANTS)
        VARIANTS[row.variant].import_kernels()
        if row.kernel not in CANDIDATES:
            raise unknown_name("kernel", row.kernel, sorted(CANDIDATES))
        declared = CANDIDATES[row.kernel]
        for name, value in row.settings.items():
            if name not in declared:
                raise unknown_name(f"setting of {row.kernel}", name, declared)
            # True equals 1, so the values are compared as text.
            if repr(value) not in map(repr, declared[name]):
                raise ArgumentError(
                    f"{name} is {value!r}; expected one of {', '.join(map(repr, declared[name]))}"
                )
        return row


def merged(old: Iterable[Row], new: Iterable[Row]) -> list[Row]:
    """A new row replaces one for the same calls. The first that suits is taken, so narrow ones lead."""
    rows: dict[bytes, Row] = {}
    for row in (*new, *old):
        rows.setdefault(
            msgspec.json.encode([row.variant, row.kernel, row.where, row.up_to], order="sorted"), row
        )
    return sorted(
        rows.values(),
        key=lambda row: (row.variant, row.kernel, -len(row.where), [*row.up_to.values(), math.inf]),
    )


def rows_in(path: Path) -> Sequence[Row]:
    """The rows of a file that is to be added to."""
    return read_table(path).rows if path.exists() else []


def merge_into(path: Path, new: Iterable[Row]) -> None:
    """Writes the whole file or nothing, with a row on each line."""
    rows = merged(rows_in(path), new)
    with about(path):
        _check_count(rows)
    lines = ",".join(f"\n {msgspec.json.format(msgspec.json.encode(row), indent=0).decode()}" for row in rows)
    outputs.write_whole(path, f'{{"format": {FORMAT}, "rows": [{lines}\n]}}\n'.encode())
