"""llama.cpp as a peer of a whole model, in a process of its own."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from quiree.runtime.bench.timing import cores
from quiree.runtime.errors import ArgumentError

# Its contestants, and whether each uses flash attention. Which is the faster depends on the work.
LLAMA_CPP = {"llama.cpp": False, "llama.cpp, flash attention": True}


class LlamaCpp:
    def __init__(self, worker: "subprocess.Popen[str]", log: IO[str]) -> None:
        self._worker, self._log = worker, log
        self.version, self.vocabulary = self._answer()

    def ask(self, name: str, job: str, argument: Any) -> Any:
        print(json.dumps([LLAMA_CPP[name], job, argument]), file=self._worker.stdin, flush=True)
        return self._answer()

    def _answer(self) -> Any:
        assert self._worker.stdout is not None
        if line := self._worker.stdout.readline():
            return json.loads(line)
        self._log.seek(0)
        cause = self._log.read().strip().rpartition("\n")[2] or f"exit status {self._worker.wait()}"
        raise ArgumentError(
            f"llama.cpp failed: {cause}. --gguf needs this model as GGUF, "
            "and --llama-python a Python that has llama-cpp-python"
        )


@contextmanager
def llama_cpp(python: Path, gguf: Path) -> Iterator[LlamaCpp]:
    command = [str(python), str(Path(__file__).with_name("llama_cpp_worker.py")), str(gguf), str(cores())]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
        ) as worker,
    ):
        yield LlamaCpp(worker, log)
