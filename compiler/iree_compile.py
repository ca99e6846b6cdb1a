"""Runs IREE's compiler in a process of its own, since it can crash."""

import re
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from iree.compiler.tools import binaries

from quiree.compiler import cache
from quiree.runtime.errors import CompileError

_FLAGS = (
    "--iree-input-type=stablehlo",
    # Folding constants runs them through kernels that were built for another target.
    "--iree-opt-const-eval=false",
    # Debug information would carry this machine's paths into the bundle.
    "--iree-hal-executable-debug-level=0",
    "--iree-vm-bytecode-module-strip-source-map",
    "--iree-vm-emit-polyglot-zip=false",
)


class IreeFailedError(CompileError):
    """`cause` is IREE's first complaint, and `log` holds its input and all that it printed."""

    def __init__(self, cause: str, log: Path) -> None:
        super().__init__(f"{cause}. The full log is in {log}")
        self.cause, self.log = cause, log


def compile_mlir(text: str, flags: Sequence[str], stages: Path | None = None) -> bytes:
    """The VMFB. With `stages`, IREE leaves the IR of each of its phases in that folder."""
    key = cache.key_of(cache.iree_version(), text, *_FLAGS, *flags)
    vmfb = None if stages else cache.get(key)
    if vmfb is None:
        command = [binaries.find_tool("iree-compile"), "-", *_FLAGS, *flags]
        if stages:
            command += [
                f"--dump-compilation-phases-to={stages}",
                f"--iree-hal-dump-executable-files-to={stages}",
            ]
        finished = subprocess.run(command, input=text.encode(), capture_output=True, check=False)
        if finished.returncode:
            raise _failure(command, text, finished)
        vmfb = finished.stdout
        cache.put(key, vmfb)
    return vmfb


def _failure(
    command: list[str], text: str, finished: "subprocess.CompletedProcess[bytes]"
) -> IreeFailedError:
    printed = finished.stderr.decode(errors="replace")
    with tempfile.NamedTemporaryFile(
        "w", encoding="utf-8", prefix="quiree-", suffix=".log", delete=False
    ) as log:
        log.write(f"$ {shlex.join(command)}\n\n{printed}\n// The input:\n{text}\n")
    complaint = re.search(r"error: (.*)", printed, re.IGNORECASE)
    cause = complaint[1][:200].rstrip(".: ") if complaint else f"it ended with status {finished.returncode}"
    return IreeFailedError(cause, Path(log.name))
