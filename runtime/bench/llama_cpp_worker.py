"""Runs workloads on llama.cpp, in a Python that has llama-cpp-python and need not have quiree.

It reads a line of JSON, [flash attention, job, argument], and prints one with the answer.
"""

import ctypes
import json
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import llama_cpp as cpp
import numpy as np

_shared = runpy.run_path(str(Path(__file__).with_name("workloads.py")))
_quiet = cpp.llama_log_callback(lambda level, text, data: None)


class Engine:
    def __init__(self, model: Any, threads: int, flash: bool) -> None:
        options, workloads = cpp.llama_context_default_params(), _shared["WORKLOADS"]
        options.n_ctx = options.n_batch = max(each.sequences * each.length for each in workloads)
        options.n_seq_max, options.kv_unified = max(each.sequences for each in workloads), True
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash)
        self._context = cpp.llama_init_from_model(model, options)
        self._batch = cpp.llama_batch_init(options.n_batch, 0, 1)
        self.vocabulary = cpp.llama_vocab_n_tokens(cpp.llama_model_get_vocab(model))

    def rewind(self, length: int) -> None:
        cpp.llama_memory_seq_rm(cpp.llama_get_memory(self._context), -1, length, -1)

    def feed(self, pieces: Sequence[tuple[int, int, Sequence[int]]]) -> list[int]:
        batch, row, last_rows = self._batch, 0, []
        for sequence, start, tokens in pieces:
            for position, token in enumerate(tokens, start):
                batch.token[row], batch.pos[row], batch.logits[row] = token, position, False
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                row += 1
            batch.logits[row - 1] = True
            last_rows.append(row - 1)
        batch.n_tokens = row
        if status := cpp.llama_decode(self._context, batch):
            sys.exit(f"llama_decode returned {status}")
        return [int(self._logits(row).argmax()) for row in last_rows]

    def last_logits(self, tokens: Sequence[int]) -> Any:
        self.rewind(0)
        self.feed([(0, 0, tokens)])
        return self._logits(-1).tolist()

    def _logits(self, row: int) -> Any:
        return np.ctypeslib.as_array(cpp.llama_get_logits_ith(self._context, row), (self.vocabulary,))


def main(path: str, threads: str) -> None:
    cpp.llama_log_set(_quiet, ctypes.c_void_p())
    cpp.llama_backend_init()
    model = cpp.llama_model_load_from_file(path.encode(), cpp.llama_model_default_params())
    if not model:
        sys.exit(f"llama.cpp can't load {path}")
    engines = {flash: Engine(model, int(threads), flash) for flash in (False, True)}
    print(json.dumps([cpp.__version__, engines[False].vocabulary]), flush=True)
    for line in sys.stdin:
        flash, job, argument = json.loads(line)
        engine = engines[flash]
        if job == "logits":
            answer = engine.last_logits(argument)
        else:
            answer = _shared[job](engine, _shared["Workload"](*argument), engine.vocabulary)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
