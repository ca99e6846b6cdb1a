"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from quiree.runtime.errors import ArgumentError

Json = Annotated[bool, typer.Option("--json", help="Print JSON for a program to read.")]
Targets = Annotated[
    list[str] | None,
    typer.Option(
        "--target", "-t", metavar="TARGET", help="Such as cpu, vulkan or cuda:sm_90. May be repeated."
    ),
]
Tuning = Annotated[Path | None, typer.Option(metavar="FILE", help="A file from `quiree tune`.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")]
SourceName = Annotated[
    str, typer.Argument(help="An op, a TOML file, FILE.py:FUNCTION, a model, or a bundle.")
]
Parameters = Annotated[
    list[str] | None, typer.Argument(metavar="[NAME=VALUE]...", help="`quiree ops` lists an op's.")
]
Layers = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="Only these projections of a model.")
]


def assignments(words: list[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not (name and equals):
            raise ArgumentError(f"expected NAME=VALUE, but got {word!r}")
        if name in values:
            raise ArgumentError(f"{name} was given twice")
        values[name] = value
    return values
