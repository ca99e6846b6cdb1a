"""IREE lets a kernel read the very buffer that it updates in place."""

import functools
from typing import Any

import jax

from quiree.compiler.repairs import kernels
from quiree.compiler.repairs.kernels import Array
from quiree.compiler.stablehlo import Editor, is_dispatch, spec_of
from quiree.targets.builder import Backend


def _copy(backend: Backend, values: jax.Array) -> jax.Array:
    def body(source: Array, result: Array) -> None:
        for item in kernels.each(values.size):
            result.copy(item, source, item)

    return kernels.launch("copy", backend, values.size, body, [values], [values])[0]


def _bytes(value: Any) -> int:
    spec = spec_of(value)
    return int(spec.size * spec.dtype.itemsize)


def copy_what_may_be_overwritten(editor: Editor, backend: Backend) -> None:
    """Any input as large as an updated array may turn out to be that array. Only a kernel's copy lasts."""
    for call in filter(is_dispatch, editor.operations("stablehlo.custom_call")):
        operands = list(call.operands)
        inputs = len(operands) - call.attributes["mhlo.backend_config"]["updated"].value
        for at, value in enumerate(operands[:inputs]):
            if _bytes(value) in map(_bytes, operands[inputs:]):
                (call.operands[at],) = editor.call("copy", functools.partial(_copy, backend), [value], call)
    editor.inline()
