"""Rewrites the StableHLO operations that IREE gets silently wrong, or can't compile for a variant."""

from quiree.compiler.linking import CONTROL_FLOW
from quiree.compiler.repairs import (
    arithmetic,
    casts,
    folds,
    gathers,
    layouts,
    loops,
    products,
    scatters,
    sorts,
)
from quiree.compiler.repairs.refusals import refuse_what_would_be_wrong
from quiree.compiler.stablehlo import Editor
from quiree.targets.variant import Variant

# In this order, since a repair may leave operations for a later one.
_REPAIRS = (
    *gathers.REPAIRS,
    *scatters.REPAIRS,
    *sorts.REPAIRS,
    *folds.REPAIRS,
    *products.REPAIRS,
    *arithmetic.REPAIRS,
    *casts.REPAIRS,
    *layouts.REPAIRS,
    *loops.REPAIRS,
)


# Other operations' bodies compute single numbers inside one dispatch, where no kernel can be launched.
_HOLD_ARRAYS = ("func.func", *CONTROL_FLOW)


def repair(editor: Editor, variant: Variant) -> None:
    refuse_what_would_be_wrong(editor, variant.backend)
    present = {operation.name for operation in editor.operations()}
    for names, rewrite in _REPAIRS:
        if present.intersection(names):
            for operation in [o for o in editor.operations(*names) if o.parent.name in _HOLD_ARRAYS]:
                rewrite(editor, operation, variant.backend)
            editor.inline()
            present = {operation.name for operation in editor.operations()}
