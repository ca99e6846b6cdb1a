"""Takes a linked module through IREE, stopping between its phases to edit it."""

import re
from pathlib import Path

from quiree.compiler.failing_steps import without_failing_steps
from quiree.compiler.fences import TAKE_FENCES, is_straight, without_last_uses
from quiree.compiler.iree_compile import compile_mlir
from quiree.compiler.matrix_shaders import made_valid, uses_matrices
from quiree.compiler.overwrites import EXACT_TEXT, made_safe
from quiree.compiler.recorders import with_recorders
from quiree.compiler.submissions import one_at_a_time
from quiree.targets.variant import Variant

_KERNEL = re.compile(
    r"^( *)hal\.executable\.source private @(\w+)\b.*\{\n((?:\1 .*\n)*?)\1\}\n", re.MULTILINE
)
_SCRATCH = re.compile(
    r'(iree\.abi\.transients\.size\.constant = "?(\d+).*\n(?:    .*\n)*?    %\w+ = )hal\.buffer\.length<.*>'
)
_BODY = "  builtin.module {\n"


def compile_module(text: str, variant: Variant, stages: Path | None = None) -> bytes:
    """The VMFB. Kernels join it once it is scheduled: until then IREE spends half its time rereading them."""
    kernels: dict[str, str] = {}

    def hollow(kernel: re.Match[str]) -> str:
        symbol, (exports, has_body, _) = kernel[2], kernel[3].partition(_BODY)
        if not has_body:
            return kernel[0]
        kernels[symbol] = kernel[0]
        # IREE would merge two that look alike.
        return f"hal.executable.source private @{symbol} attributes {{quiree.{symbol}}} {{\n{exports}}}\n"

    def run(text: str, *phases: str) -> bytes:
        return compile_mlir(text, [*variant.flags, *phases], stages)

    functions = _KERNEL.sub(hollow, text)
    fences = [TAKE_FENCES] if variant.takes_fences and is_straight(functions) else []
    merged = made_safe(run(functions, *fences, "--compile-to=flow", EXACT_TEXT).decode())
    scheduled = without_failing_steps(
        run(merged, *fences, "--compile-from=flow", "--compile-to=stream").decode()
    )
    if fences:
        scheduled = without_last_uses(scheduled)
    whole = _KERNEL.sub(
        lambda kernel: kernels.get(kernel[2], kernel[0]), _SCRATCH.sub(_known_size, scheduled)
    )
    if variant.target == "cpu":
        submitted = run(whole, "--compile-from=stream", "--compile-to=hal").decode()
        return run(with_recorders(submitted, kernels), "--compile-from=hal")
    if variant.target != "vulkan":
        return run(whole, "--compile-from=stream")
    phase = "stream"
    if uses_matrices(text):
        phase = "executable-targets"
        whole = made_valid(run(whole, "--compile-from=stream", f"--compile-to={phase}").decode())
    submitted = run(whole, f"--compile-from={phase}", "--compile-to=hal").decode()
    return run(one_at_a_time(submitted), "--compile-from=hal")


def _known_size(scratch: re.Match[str]) -> str:
    """While the scratch's size is read from its buffer, IREE records every dispatch again on each call."""
    return f"{scratch[1]}arith.constant {scratch[2]}"
