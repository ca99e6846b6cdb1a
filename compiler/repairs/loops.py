"""IREE simplifies what a loop carries, and then crashes unless its operands still match its results."""

from typing import Any

from quiree.compiler.repairs.rewriting import Repair, named
from quiree.compiler.stablehlo import Editor, terminator_of
from quiree.compiler.windows import is_constant, keep_apart
from quiree.targets import builder as b


def _tell_apart(editor: Editor, loop: Any, backend: b.Backend) -> None:
    body = loop.regions[1].blocks[0]
    carried = list(terminator_of(body).operands)
    # What every round hands on unchanged is taken out of the loop.
    changed = [at for at, value in enumerate(carried) if value != body.arguments[at]]
    simple = [at for at in changed if carried.count(carried[at]) > 1 or is_constant(carried[at])]
    if simple:
        keep_apart(terminator_of(body), *simple)


REPAIRS: list[Repair] = [(named("while"), _tell_apart)]
