"""What the commands print: tables, JSON and progress. Users' text is never read as markup."""

import json
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import Any

import msgspec
from rich import box
from rich.console import Console
from rich.progress import BarColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bar
from rich.table import Table
from rich.text import Text

from quiree.runtime.parity import Progress

_SECONDS_BETWEEN_LINES = 3
# Control characters but for tab and newline, and those that reverse the text after them.
_STEERING = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Text from a file must not be able to steer the terminal, nor fail in its encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    escaped = _STEERING.sub(lambda match: repr(match[0])[1:-1], text)
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str = "") -> None:
    print(printable(text))


def complain(text: str) -> None:
    print(printable(text), file=sys.stderr)


def print_json(value: Any) -> None:
    """In ASCII, so that it too can't steer the terminal. NaN and infinity become null."""
    plain = json.loads(json.dumps(msgspec.to_builtins(value)), parse_constant=lambda _: None)
    print(json.dumps(plain, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(Text(printable(heading)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) if isinstance(cell, str) else cell for cell in row))
    # In a pipe, a row stays on one line.
    Console(width=None if sys.stdout.isatty() else 1000).print(table)


@contextmanager
def showing_progress() -> Iterator[Progress]:
    """A bar on a terminal's stderr, and in a log, a line every few seconds.

    Meanwhile, what a user's file prints goes to stderr too, so that it does not mix with the report.
    """
    console, last_line = Console(stderr=True), time.monotonic()
    columns = TimeElapsedColumn(), BarColumn(20), TextColumn("{task.description}", markup=False)
    bar = Bar(
        *columns, console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False
    )
    with bar, redirect_stdout(sys.stderr):
        task = bar.add_task("starting", total=None)

        def report(step: str, done: int, total: int) -> None:
            nonlocal last_line
            bar.update(task, description=printable(step), completed=done, total=total)
            if not console.is_terminal and time.monotonic() > last_line + _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                complain(f"[{done}/{total}] {step}")

        yield report
