"""What IREE would compile and get wrong, and no repair corrects."""

import re

from quiree.compiler.repairs.rewriting import FP8_ELEMENT
from quiree.compiler.stablehlo import Editor
from quiree.runtime.errors import CompileError
from quiree.targets.builder import Backend


def refuse_what_would_be_wrong(editor: Editor, backend: Backend) -> None:
    types = {result.type for operation in editor.operations() for result in operation.results}
    for name in sorted(str(getattr(tensor, "element_type", "")) for tensor in types):
        if name != FP8_ELEMENT and re.fullmatch(r"f[468]E.*|u?i[24]", name):
            raise CompileError(
                f"the function computes in {name}, which is not supported; "
                "use float8_e4m3fn, or keep narrower codes in integers of 8 to 32 bits"
            )
    if backend != "cpu" and editor.operations("stablehlo.fft"):
        raise CompileError("an FFT compiles only for the CPU; on a GPU, multiply by the transform's matrix")
