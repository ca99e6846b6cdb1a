"""Runs IREE's compiler in a process of its own, since it can crash."""

import os
import re
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from iree.compiler.tools import binaries

from quiree.compiler import cache
from quiree.runtime.errors import CompileError
from quiree.runtime.outputs import scratch
from quiree.targets import store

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
    """Says IREE's first complaint. `log` has its input and all that it printed."""

    def __init__(self, cause: str, log: str) -> None:
        super().__init__(cause)
        self.log = log

    def with_log_file(self) -> str:
        """The message, for a user. Failures that no user is told of leave no file."""
        try:
            with tempfile.NamedTemporaryFile(prefix="quiree-", suffix=".log", delete=False) as file:
                file.write(self.log.encode())
        except OSError as error:
            return f"{self}. The full log can't be kept: {error.strerror}"
        return f"{self}. The full log is in {file.name}"


def compile_mlir(text: str, flags: Sequence[str], stages: Path | None = None) -> bytes:
    """The VMFB. With `stages`, IREE leaves the IR of each of its phases in that folder."""
    key = store.key_of(cache.iree_version(), text, *_FLAGS, *flags)
    vmfb = None if stages else store.get(key)
    if vmfb is None:
        # `find_tool` would prefer any other version that IREE_TOOL_PATH names.
        command = [binaries._get_builtin_tool("iree-compile"), "-", *_FLAGS, *flags]
        if stages:
            command += [
                f"--dump-compilation-phases-to={stages}",
                f"--iree-hal-dump-executable-files-to={stages}",
            ]
        finished = _run(command, text)
        if finished.returncode:
            raise _failure(command, text, finished)
        vmfb = finished.stdout
        store.put(key, vmfb)
    return vmfb


def _run(command: list[str], text: str) -> "subprocess.CompletedProcess[bytes]":
    try:
        with scratch() as folder:  # Interrupted, IREE leaves its object files behind.
            environment = os.environ | {"TMPDIR": str(folder)}
            return subprocess.run(
                command, input=text.encode(), capture_output=True, check=False, env=environment
            )
    except OSError as error:
        raise CompileError(f"can't run IREE's compiler: {error}") from None


def _failure(
    command: list[str], text: str, finished: "subprocess.CompletedProcess[bytes]"
) -> IreeFailedError:
    printed = finished.stderr.decode(errors="replace")
    complaint = re.search(r"error: (.*)", printed, re.IGNORECASE)
    if complaint:
        cause = complaint[1][:200].rstrip(".: ")
    elif finished.returncode == -signal.SIGKILL:
        cause = "it was killed, most likely for lack of memory"
    else:
        cause = f"it ended with status {finished.returncode}"
    return IreeFailedError(cause, f"$ {shlex.join(command)}\n\n{printed}\n// The input:\n{text}\n")
