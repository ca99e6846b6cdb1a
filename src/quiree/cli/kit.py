"""`quiree kit`."""

import re
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from quiree.cli.options import Json, Output, Targets, Tuning
from quiree.cli.output import print_json, say, showing_progress
from quiree.runtime.errors import ArgumentError


def kit(
    output: Output,
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            help="TOML files, and models or their config.json. With none: the ops' parity cases, "
            "large cases for a GPU, and a decoder of Llama-3.1-8B's shape."
        ),
    ] = None,
    targets: Targets = None,
    python: Annotated[
        str, typer.Option(metavar="VERSION", help="The other machine's Python.")
    ] = f"{sys.version_info.major}.{sys.version_info.minor}",
    no_wheels: Annotated[bool, typer.Option("--no-wheels", help="The other machine has quiree.")] = False,
    portable: Annotated[
        bool, typer.Option("--portable", help="Add IREE without our kernels, as a peer.")
    ] = False,
    tuning: Tuning = None,
    json: Json = False,
) -> None:
    """Compile a folder that runs parity and the benchmarks on a machine with no network.

    The targets default to cuda and vulkan.
    """
    if not re.fullmatch(r"3\.[0-9]{1,2}", python):
        raise ArgumentError(f"--python is {python!r}; expected a version such as 3.12")
    with showing_progress() as progress:
        from quiree.compiler.bench.kits import write_kit
        from quiree.compiler.tuning_files import with_tuning
        from quiree.runtime.bench.measuring import check_can_time
        from quiree.targets.catalog import resolve

        for target in targets or ():
            check_can_time(target)
        variants = with_tuning(resolve(targets or ["cuda", "vulkan"]), tuning)
        write_kit(output, sources or [], variants, None if no_wheels else python, portable, progress)
    size = sum(path.stat().st_size for path in output.rglob("*") if path.is_file())
    names = [variant.name for variant in variants]
    if json:
        print_json({"kit": str(output), "bytes": size, "targets": names})
    else:
        say(f"Wrote {output}: {size / 2**20:.1f} MiB for {', '.join(names)}.")
        script = Path(output.resolve().name, "run.py")
        say(f"Copy it to the other machine, and there: python3 {shlex.quote(str(script))}")
