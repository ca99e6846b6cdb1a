"""Turns programs into the MLIR that IREE compiles for one variant."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from quiree.compiler import stablehlo
from quiree.compiler.fusion import fuse
from quiree.compiler.linking import Linker
from quiree.compiler.repairs import repair
from quiree.compiler.selection import Selection, packed_tensor, specs_of
from quiree.compiler.tracing import Program
from quiree.runtime import trees
from quiree.runtime.manifest import Choice, Packer, Signature
from quiree.targets.variant import Variant

# Receives the name of a stage's file, and what makes its text.
KeepStage = Callable[[str, Callable[[], str]], None]


@dataclass(frozen=True)
class Lowered:
    text: str
    choices: dict[str, tuple[Choice, ...]]
    packers: tuple[Packer, ...]


def lower(programs: Mapping[str, Program], variant: Variant, keep: KeepStage) -> Lowered:
    linker, choices = Linker(variant), {}
    for name, program in programs.items():
        signature = program.signature
        tuned = replace(variant, tuning=program.tuning) if program.tuning else variant
        aliases, donated = _on_inputs(signature, variant)
        for symbol, bucket, text in zip(
            signature.symbols(name), signature.buckets or (None,), program.texts, strict=True
        ):
            with stablehlo.editing(text) as editor:
                keep(f"{symbol}.1-traced.mlir", editor.module.__str__)
                fuse(editor)
                selection = Selection(editor, tuned, signature, bucket)
                selection.choose()
                editor.inline()
                editor.drop_unused()
                repair(editor, tuned)
                keep(f"{symbol}.2-kernels.mlir", editor.module.__str__)
                linker.add(editor, symbol, aliases, donated)
            choices[symbol] = tuple(dict.fromkeys(selection.choices))
    packers = _add_packers(linker, programs, variant)
    return Lowered(linker.text(), choices, packers)


def _on_inputs(signature: Signature, variant: Variant) -> tuple[dict[int, int], list[int]]:
    """The aliases and the donated leaves, renumbered for a function that takes weights packed."""
    input_of: list[int] = []
    donated: list[int] = []
    for parameter, _, part in signature.parts():
        first, count = input_of[-1] + 1 if input_of else 0, len(trees.tensors(part))
        inputs = (
            [first] * count if variant.layout and trees.is_affine(part) else list(range(first, first + count))
        )
        input_of += inputs
        donated += inputs if parameter.donated and not trees.is_affine(part) else []
    return {result: input_of[leaf] for result, leaf in signature.aliases.items()}, donated


def _add_packers(linker: Linker, programs: Mapping[str, Program], variant: Variant) -> tuple[Packer, ...]:
    if variant.layout is None:
        return ()
    weights = {
        trees.show(part): part
        for program in programs.values()
        for _, _, part in program.signature.parts()
        if trees.is_affine(part)
    }
    packers = []
    for number, weight in enumerate(weights.values()):
        # No entry's symbol begins with an underscore.
        packers.append(Packer(f"_pack_{number}", weight, packed_tensor(variant.layout, weight)))
        with stablehlo.editing(stablehlo.lower(variant.layout.pack, specs_of(weight))[0]) as editor:
            linker.add(editor, packers[-1].symbol, {})
    return tuple(packers)
