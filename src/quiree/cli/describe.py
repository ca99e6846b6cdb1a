"""`quiree targets`, `quiree ops` and `quiree inspect`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from quiree.cli.options import Json, Targets
from quiree.cli.output import print_json, print_table, say
from quiree.runtime import trees
from quiree.runtime.bundle import Bundle
from quiree.runtime.devices import DRIVERS, Request
from quiree.runtime.errors import Error, TargetError
from quiree.runtime.loading import builds_for, device_for
from quiree.runtime.manifest import Choice, Entry, Signature

_MODEL_FIELDS = ("model_type", "vocabulary", "context", "sequences", "pages", "page_size")


def targets(json: Json = False) -> None:
    """List what can be compiled and run here, and why not."""
    try:
        import quiree.compiler  # noqa: F401
        from quiree.targets.catalog import VARIANTS

        requirements, no_compiler = {name: variant.requires for name, variant in VARIANTS.items()}, None
    except Error as error:
        requirements, no_compiler = dict.fromkeys(sorted(DRIVERS), ()), str(error)
    rows: list[dict[str, Any]] = []
    for name, requires in requirements.items():
        try:
            device, reason = device_for(name, requires), None
        except TargetError as error:
            device, reason = None, str(error)
        rows.append(
            {
                "target": name,
                "compiles": not no_compiler,
                "runs": not reason,
                "device": device and device.name,
                "emulated": bool(device and device.emulated),
                "reason": reason,
            }
        )
    if json:
        print_json(rows)
        return
    runs = [f"yes, on {row['device']}" if row["runs"] else f"no: {row['reason']}" for row in rows]
    print_table(
        ["target", "compiles", "runs"],
        [[name, "no" if no_compiler else "yes", text] for name, text in zip(requirements, runs, strict=True)],
    )
    if no_compiler:
        say(no_compiler)


def ops(json: Json = False) -> None:
    """List the ops, their parameters, and the targets that have a tuned kernel for each."""
    from quiree.compiler.entries import op_parameters
    from quiree.ops.op import OPS
    from quiree.targets.catalog import VARIANTS

    rows: list[dict[str, Any]] = []
    for name, op in sorted(OPS.items()):
        parameters = op_parameters(op).values()
        rows.append(
            {
                "op": name,
                "required": [p.name for p in parameters if p.default is p.empty],
                "defaults": {p.name: p.default for p in parameters if p.default is not p.empty},
                "buckets": bool(op.rows),
                "tuned": list(
                    dict.fromkeys(variant.target for variant in VARIANTS.values() if variant.kernels(name))
                ),
            }
        )
    if json:
        print_json(rows)
        return
    written = [
        " ".join([*row["required"], *(f"{key}={value}".lower() for key, value in row["defaults"].items())])
        for row in rows
    ]
    print_table(
        ["op", "parameters", "tuned on"],
        [[row["op"], text, ", ".join(row["tuned"])] for row, text in zip(rows, written, strict=True)],
    )


def inspect(
    bundle: Annotated[Path, typer.Argument(help="A bundle's folder.")],
    targets: Targets = None,
    json: Json = False,
) -> None:
    """Show a bundle's entries, the kernel chosen for each op, and what each build needs of its device."""
    opened = Bundle(bundle, to_rebuild=True)
    manifest = opened.manifest
    builds = [
        build for target in targets or () for build in builds_for(opened, Request.parse(target))
    ] or manifest.builds
    entries: dict[str, dict[str, Any]] = {}
    for name, entry in manifest.entries.items():
        signature = manifest.programs[entry.program]
        symbols = dict(zip(signature.symbols(entry.program), signature.buckets or (None,), strict=True))
        entries[name] = {
            "signature": _show_signature(entry, signature),
            "buckets": signature.buckets,
            "guards": [guard.check for guard in signature.guards],
            "kernels": [
                {"target": build.variant, "tokens": bucket, "ops": build.choices[symbol]}
                for build in builds
                for symbol, bucket in symbols.items()
            ],
        }
    model = {field: getattr(manifest.model, field) for field in _MODEL_FIELDS if manifest.model}
    if json:
        needs = [
            {
                "target": build.variant,
                "file": build.file,
                "requires": build.requires,
                "exports": build.exports,
            }
            for build in builds
        ]
        whole = {"format": manifest.format, "iree": manifest.iree, "builds": needs, "entries": entries}
        print_json(whole | ({"model": model} if model else {}))
        return
    say(f"{bundle}: format {manifest.format}, IREE {manifest.iree}\n")
    if model:
        say(f"A whole model: {', '.join(f'{field}={value}' for field, value in model.items())}\n")
    print_table(
        ["target", "file", "needs"],
        [[build.variant, build.file, " ".join(build.requires)] for build in builds],
    )
    if any(build.exports for build in builds):
        say("\nA tpu build's VMFB is emulated, on a CPU with those needs. A TPU runs its .jaxexport files,")
        say("which were not run on TPU hardware unless `quiree parity` has passed on one.")
    for name, described in entries.items():
        say(f"\n{name}{described['signature']}")
        if described["guards"]:
            say(f"  guards: {', '.join(described['guards'])}")
        lines: dict[tuple[str, str], list[str]] = {}
        for item in described["kernels"]:
            for choice in item["ops"]:
                lines.setdefault((item["target"], _show_choice(choice)), []).append(str(item["tokens"]))
        for (target, choice), tokens in lines.items():
            buckets = f"tokens={','.join(tokens)}".ljust(17) if described["buckets"] else ""
            say(f"  {target:<15} {buckets} {choice}")


def _show_choice(choice: Choice) -> str:
    how = f"tuned kernel {' + '.join(choice.kernels)}" if choice.kernels else "portable form"
    return f"{choice.op}: {how}" + (f" ({choice.note})" if choice.note else "")


def _show_signature(entry: Entry, signature: Signature) -> str:
    def show(tree: trees.Tree, in_rows: bool) -> str:
        text = trees.show(tree)
        return text.replace(f"[{signature.buckets[-1]}", "[tokens") if in_rows else text

    written = [f"{p.name}: {'donated ' * p.donated}{show(p.tree, p.rows)}" for p in signature.parameters]
    given = len(written) - len(entry.bound)
    held = "".join(f"\n  holds {text}" for text in written[given:])
    return f"({', '.join(written[:given])}) -> {show(signature.result, bool(signature.buckets))}{held}"
