"""The `quiree` command."""

import sys
import warnings

import typer

from quiree.cli import bench, build, describe, generate, kit, parity, tune
from quiree.cli.output import complain
from quiree.runtime.errors import CheckError, Error, TargetError

app = typer.Typer(
    help="Quantized LLM inference kernels, compiled ahead of time and checked on every target.\n\n"
    "Exit status: 0 success, 1 a check failed, 2 bad input, 3 a target can't run here or nothing ran.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (
    parity.parity,
    describe.targets,
    describe.ops,
    build.compile,
    build.quantize,
    describe.inspect,
    generate.generate,
    bench.bench,
    kit.kit,
    tune.tune,
):
    app.command()(_command)


def main() -> None:
    warnings.showwarning = lambda message, *place: complain(f"warning: {message}")
    try:
        app()
    except MemoryError as error:
        complain(f"error: out of memory. {error}")
        sys.exit(3)
    except (Error, OSError) as error:
        complain(f"error: {error}")
        sys.exit(1 if isinstance(error, CheckError) else 3 if isinstance(error, TargetError) else 2)
