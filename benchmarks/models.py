"""Times a whole model at 4 bits, beside llama.cpp in Q4_0, and measures its load time and memory.

python benchmarks/models.py [MODEL | 1b] [--peer-python PYTHON] [--folder FOLDER] [--only WORKLOAD ...]

llama.cpp rounds activations to int8, so `activations=int8` is the like precision. For a fair peer, build
llama-cpp-python from source on the machine.
It is timed with and without flash attention, and the better counts.
"""

import argparse
import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

import model_workloads
import quiree
from quiree.runtime.bundle import WEIGHTS
from quiree.runtime.model_cases import kl_divergence

OURS = {"default": [], "int8": ["activations=int8"]}
# Both quantize the same weights, in different ways. A wrong layout gives about 0.
LEAST_CORRELATION = 0.5

# In a new process. The peak is read from /proc, since getrusage would count this process's too.
_LOAD = """
import json, re, sys, time
start = time.perf_counter()
import quiree
imported = time.perf_counter()
model = quiree.load_model(*sys.argv[1:])
loaded = time.perf_counter()
model.generate([[100] * 512], max_tokens=64)
with open("/proc/self/status") as status:
    peak = int(re.search(r"VmHWM:\\s*(\\d+)", status.read())[1]) * 1024
print(json.dumps([imported - start, loaded - imported, peak]))
"""


class Engine:
    def __init__(self, model):
        self._model, self._tables = model, defaultdict(list)

    def clear(self):
        for table in self._tables.values():
            self._model.pages.release(table)

    def feed(self, sequences):
        chunks = []
        for sequence, start, tokens in sequences:
            self._model.pages.grow(self._tables[sequence], start + len(tokens))
            chunks.append(quiree.Chunk(tokens, start, self._tables[sequence]))
        return self._model.step(chunks, greedy=True).tolist()


@contextlib.contextmanager
def peer(python, gguf):
    """Yields a function that has llama.cpp run a workload, or give the last logits of some tokens."""
    command = [
        python,
        Path(__file__).with_name("llama_cpp_worker.py"),
        gguf,
        str(len(os.sched_getaffinity(0))),
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:

        def answer():
            return json.loads(worker.stdout.readline() or sys.exit("llama.cpp's worker failed"))

        def ask(flash, job):
            print(json.dumps([flash, job]), file=worker.stdin, flush=True)
            return answer()

        print(answer())
        yield ask


def build(given, folder):
    """What is in the folder already is kept, though a bundle's kernels are compiled again."""
    import model_files

    model = given.model
    if model == "1b":
        model = folder / "random"
        if not (model / "model.safetensors.index.json").exists():
            model_files.write_random(model, model_files.BILLION)
    for name, options in OURS.items():
        source = [folder / name] if (folder / name).exists() else [model, "bits=4", *options]
        command = [
            sys.executable,
            "-m",
            "quiree.cli",
            "compile",
            *source,
            "-t",
            given.target,
            "-o",
            folder / name,
        ]
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        print(f"compiled {name} in {time.perf_counter() - start:.0f} s")
    if given.peer_python and not (folder / "model.gguf").exists():
        model_files.write_gguf(model, folder / "draft.gguf")
        (folder / "draft.gguf").rename(folder / "model.gguf")


def check_peer(model, ask):
    tokens = model_workloads.TOKENS[:48]
    ours = model.logits(tokens)[-1]
    for flash in (False, True):
        theirs = np.array(ask(flash, tokens))
        correlation = np.corrcoef(ours, theirs)[0, 1]
        if not correlation > LEAST_CORRELATION:
            sys.exit(f"llama.cpp's logits have a correlation of {correlation:.2f} with quiree's")
    print(f"llama.cpp's logits: correlation {correlation:.3f}, KL {kl_divergence(ours, theirs):.2g}")


def compare(contestants, workloads, rounds):
    """They take turns, so that a noisy spell hits all."""
    print("\n| Tokens a second | llama.cpp | quiree, int8 activations | quiree, default |\n|---|---|---|---|")
    for run in contestants.values():
        run("generate")
    for workload in workloads:
        rates = defaultdict(lambda: defaultdict(list))
        for _ in range(rounds):
            for name, run in contestants.items():
                time.sleep(0.03)  # The previous contestant's threads may still be spinning.
                for label, rate in run(workload).items():
                    rates[label][name].append(rate)
        for label, by_name in rates.items():
            medians = {name: statistics.median(values) for name, values in by_name.items()}
            best = max((rate for name, rate in medians.items() if name not in OURS), default=None)
            cells = [
                f"{medians[name]:.1f}" + (f" ({medians[name] / best:.2f}x)" if best else "")
                for name in ("int8", "default")
            ]
            print(f"| {label} | {f'{best:.1f}' if best else 'not run'} | {' | '.join(cells)} |", flush=True)


def measure_load(bundle, target):
    printed = subprocess.run(
        [sys.executable, "-c", _LOAD, bundle, target], check=True, stdout=subprocess.PIPE
    )
    imported, loaded, peak = json.loads(printed.stdout)
    weights = (bundle / WEIGHTS).stat().st_size
    print(
        f"\nimport {imported:.2f} s, load {loaded:.2f} s; peak memory after 576 tokens {peak / 1e6:.0f} MB, "
        f"with weights of {weights / 1e6:.0f} MB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--peer-python", help="an interpreter that has llama-cpp-python")
    parser.add_argument("--folder", type=Path, help="keeps one model's bundles and GGUF between runs")
    parser.add_argument("--stage", choices=("build", "time"), help="do only this, with --folder")
    parser.add_argument(
        "--only", nargs="+", choices=model_workloads.WORKLOADS, default=model_workloads.WORKLOADS
    )
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()

    with contextlib.ExitStack() as stack:
        folder = given.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if given.stage != "time":
            build(given, folder)
        if given.stage == "build":
            return
        # Loading checks each against its stored answers.
        models = {name: quiree.load_model(folder / name, given.target) for name in OURS}
        contestants = {
            name: functools.partial(model_workloads.run, Engine(model)) for name, model in models.items()
        }
        if given.peer_python:
            ask = stack.enter_context(peer(given.peer_python, folder / "model.gguf"))
            check_peer(models["default"], ask)
            contestants |= {flash: functools.partial(ask, flash) for flash in (False, True)}
        compare(contestants, given.only, given.rounds)
        if sys.platform == "linux":
            measure_load(folder / "default", given.target)


if __name__ == "__main__":
    main()
