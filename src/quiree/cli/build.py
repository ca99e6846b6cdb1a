"""`quiree compile` and `quiree quantize`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from quiree.cli.options import Json, Layers, Output, Parameters, SourceName, Targets, Tuning, assignments
from quiree.cli.output import print_json, say, showing_progress
from quiree.runtime import bundle
from quiree.runtime.errors import ArgumentError
from quiree.runtime.quantize import quantize_checkpoint


def compile(
    source: SourceName,
    output: Output,
    parameters: Parameters = None,
    targets: Targets = None,
    layers: Layers = None,
    bits: Annotated[
        int | None, typer.Option(help="Quantize a dense model to 2, 3, 4, 5, 6 or 8 bits.")
    ] = None,
    group_size: Annotated[int | None, typer.Option(help="With --bits: 32, 64 (the default) or 128.")] = None,
    kv: Annotated[
        str | None, typer.Option(metavar="FORMAT", help="Quantize a model's KV cache: int8, fp8 or int4.")
    ] = None,
    keep_ir: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Keep each stage's IR there.")
    ] = None,
    tuning: Tuning = None,
    json: Json = False,
) -> None:
    """Compile a bundle. The targets default to those that the source names, or else to cpu."""
    bundle.check_destination(output)
    if keep_ir and keep_ir.resolve().is_relative_to(output.resolve()):
        raise ArgumentError(f"--keep-ir {keep_ir} lies inside the bundle; choose a folder beside it")
    options = {"bits": bits, "group_size": group_size, "kv": kv}
    words = [
        *(parameters or ()),
        *(f"{name}={value}" for name, value in options.items() if value is not None),
    ]
    with showing_progress() as progress:
        # Importing JAX takes a second, and a deployment may not have it.
        from quiree.compiler.bundling import Compiled
        from quiree.compiler.sources import read_source
        from quiree.compiler.tuning_files import read_table, with_table
        from quiree.targets.catalog import resolve

        variants = resolve(targets) if targets else None
        table = read_table(tuning) if tuning else None
        job = read_source(source, assignments(words), layers or [], progress)
        variants = with_table(variants or resolve(job.targets or "cpu"), table)
        Compiled(job.sources, variants, model=job.model, keep_ir=keep_ir, progress=progress).save(output)
    entries, names = [item.name for item in job.sources], [variant.name for variant in variants]
    if json:
        print_json({"bundle": str(output), "entries": entries, "targets": names})
    else:
        count = "1 entry" if len(entries) == 1 else f"{len(entries)} entries"
        say(f"Wrote {output}: {count} for {', '.join(names)}.")
        say(f"Check it: quiree parity {shlex.quote(str(output))}")
        if job.model:
            say(f"Run it: quiree generate {shlex.quote(str(output))} --prompt TEXT")


def quantize(
    model: Annotated[str, typer.Argument(help="A folder or a Hugging Face id.")],
    output: Output,
    bits: Annotated[int, typer.Option(help="2, 3, 4, 5, 6 or 8.")] = 4,
    group_size: Annotated[int, typer.Option(help="32, 64 or 128.")] = 64,
    json: Json = False,
) -> None:
    """Quantize a dense checkpoint to MLX's affine format."""
    with showing_progress() as progress:
        summary = quantize_checkpoint(model, output, bits=bits, group_size=group_size, progress=progress)
    if json:
        print_json(summary)
        return
    sizes = f"{summary.bytes_before / 1e6:.0f} MB to {summary.bytes_after / 1e6:.0f} MB"
    say(f"Wrote {output}: {len(summary.quantized)} matrices at {bits} bits, from {sizes}.")
    for reason in dict.fromkeys(summary.dense.values()):
        first, *others = (path for path, why in summary.dense.items() if why == reason)
        say(f"Left dense, since {reason}: {first}{f' and {len(others)} more' if others else ''}")
