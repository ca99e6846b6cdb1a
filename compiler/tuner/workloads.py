"""What the tuner times: entries of one bucket, each with its check case."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import msgspec

from quiree.compiler import entries, stablehlo
from quiree.compiler.entries import Source
from quiree.compiler.fusion import fuse
from quiree.compiler.lowering import lower
from quiree.compiler.selection import specs_of
from quiree.compiler.stablehlo import Use
from quiree.compiler.tracing import Program, trace
from quiree.runtime import trees
from quiree.runtime.errors import ArgumentError
from quiree.targets import store
from quiree.targets.tuning import Question, Row, Table
from quiree.targets.variant import Variant


@dataclass(frozen=True)
class Generated:
    """The code of a program under some tuning rows, before IREE has compiled it."""

    digest: str
    asked: list[Question]
    # Why ops were left to their portable forms.
    declined: frozenset[str]


def generate(program: Program, variant: Variant, table: Table) -> Generated:
    asked: list[Question] = []
    listening = dataclasses.replace(program, tuning=dataclasses.replace(table, asked=asked))
    lowered = lower({"workload": listening}, variant, lambda name, text: None)
    choices = (choice for chosen in lowered.choices.values() for choice in chosen)
    return Generated(store.key_of(lowered.text), asked, frozenset(c.note for c in choices if not c.kernels))


def with_rows(workload: Source, name: str, rows: Sequence[Row]) -> Source:
    program = dataclasses.replace(workload.program, label=name, tuning=Table(rows))
    return dataclasses.replace(workload, name=name, program=program)


def workloads_of(sources: Sequence[Source], variant: Variant, left_out: list[str]) -> Iterator[Source]:
    """A model's entries have no check cases, so each distinct op in them stands by itself."""
    programs: list[Program] = []
    calls: set[tuple[str, str]] = set()
    for source in sources:
        if source.program not in programs:
            programs.append(source.program)
            yield from _buckets(source) if source.case else _ops(source.program, variant, calls, left_out)


def _buckets(source: Source) -> Iterator[Source]:
    program, signature = source.program, source.program.signature
    if not signature.buckets:
        yield source
    for at, bucket in enumerate(signature.buckets):
        parameters = tuple(
            msgspec.structs.replace(p, tree=_at_bucket(p.tree, bucket)) if p.rows else p
            for p in signature.parameters
        )
        one = msgspec.structs.replace(
            signature, parameters=parameters, result=_at_bucket(signature.result, bucket), buckets=(bucket,)
        )
        yield dataclasses.replace(
            source,
            name=f"{source.name}@{bucket}",
            program=Program(one, (program.texts[at],), program.label),
            origin=source.origin and msgspec.structs.replace(source.origin, work=(source.origin.work[at],)),
        )


def _at_bucket(tree: trees.Tree, bucket: int) -> trees.Tree:
    return trees.describe(trees.build(tree, lambda tensor: tensor.with_rows(bucket)))


def _ops(
    program: Program, variant: Variant, seen: set[tuple[str, str]], left_out: list[str]
) -> Iterator[Source]:
    calls = {}
    for text in program.texts:
        with stablehlo.editing(text) as editor:
            fuse(editor)
            for use in filter(None, map(Use.of, editor.operations("stablehlo.composite"))):
                calls[use.op.name, use.text] = use.op, use.call
    for key, (op, call) in calls.items():
        if key in seen:
            continue
        seen.add(key)
        name, function = f"{op.name}#{len(seen)}", functools.partial(op, **call.options)
        operands = specs_of(call.operands)
        arguments = {f"operand{at}": operand for at, operand in enumerate(operands)}
        # A check case costs more than asking whether the op has any settings.
        if generate(trace(name, function, arguments), variant, Table([])).asked:
            buckets = trees.leaves(operands[op.rows[0]])[0].shape[:1] if op.rows else ()
            try:
                yield entries.from_function(function, operands, name=name, buckets=buckets, rows=op.rows)
            except ArgumentError:
                left_out.append(f"{op.name} needs real indices, so give it as an op, with the model's shapes")
