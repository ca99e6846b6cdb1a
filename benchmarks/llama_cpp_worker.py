"""Runs workloads on llama.cpp, in an interpreter that has llama-cpp-python. A line in, a line of JSON out."""

import ctypes
import json
import sys

import llama_cpp as cpp
import numpy as np

import model_workloads


@cpp.llama_log_callback
def _quiet(level, text, data):
    pass


class Engine:
    def __init__(self, model, threads, flash):
        options = cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = model_workloads.CONTEXT
        options.n_seq_max, options.kv_unified = model_workloads.SEQUENCES, True
        options.n_threads = options.n_threads_batch = threads
        options.flash_attn_type = int(flash)
        self._context = cpp.llama_init_from_model(model, options)
        self._batch = cpp.llama_batch_init(options.n_batch, 0, 1)
        self._vocabulary = cpp.llama_vocab_n_tokens(cpp.llama_model_get_vocab(model))
        self._rows = []

    def clear(self):
        cpp.llama_memory_clear(cpp.llama_get_memory(self._context), False)

    def feed(self, sequences):
        batch, row, self._rows = self._batch, 0, []
        for sequence, start, tokens in sequences:
            for position, token in enumerate(tokens, start):
                batch.token[row], batch.pos[row], batch.logits[row] = token, position, False
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                row += 1
            batch.logits[row - 1] = True
            self._rows.append(row - 1)
        batch.n_tokens = row
        if status := cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        return [int(self._logits(row).argmax()) for row in self._rows]

    def logits(self, tokens):
        self.clear()
        self.feed([(0, 0, tokens)])
        return self._logits(self._rows[0])

    def _logits(self, row):
        return np.ctypeslib.as_array(cpp.llama_get_logits_ith(self._context, row), (self._vocabulary,))


def main(path, threads):
    cpp.llama_log_set(_quiet, ctypes.c_void_p())
    cpp.llama_backend_init()
    model = cpp.llama_model_load_from_file(path.encode(), cpp.llama_model_default_params())
    if not model:
        sys.exit(f"llama.cpp can't load {path}")
    engines = {flash: Engine(model, int(threads), flash) for flash in (False, True)}
    print(
        json.dumps(f"llama-cpp-python {cpp.__version__}: {cpp.llama_print_system_info().decode()}"),
        flush=True,
    )
    for line in sys.stdin:
        flash, job = json.loads(line)
        engine = engines[flash]
        answer = model_workloads.run(engine, job) if isinstance(job, str) else engine.logits(job).tolist()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
