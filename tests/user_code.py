"""Compiles users' functions into one module, and runs them in a child process, since a fault may crash it.

The child runs this file and needs only the runtime, so JAX and the compiler are imported where they are used.
"""

import functools
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from quiree.runtime import cores, trees
from quiree.runtime.bundle import IREE_VERSION
from quiree.runtime.compare import Answer, compare
from quiree.runtime.devices import open_device
from quiree.runtime.dtypes import BF16, F16, F32, is_float
from quiree.runtime.errors import TargetError
from quiree.runtime.manifest import FORMAT, Entry, Manifest
from quiree.runtime.module import Module


@dataclass(frozen=True)
class Case:
    """`calls` holds argument lists of one shape. The answer is JAX's on the CPU, or that of `reference`."""

    function: Callable
    calls: Sequence[Sequence]
    donate: Sequence[int] = ()
    exact: bool = False
    reference: Callable | None = None

    @functools.cached_property
    def answers(self):
        import jax

        from quiree.compiler.answers import _float_answer

        function, answers = self.reference or jax.jit(self.function), []

        def run(call):
            with np.errstate(all="ignore"):
                return list(map(np.asarray, trees.leaves(function(*call))))

        for call in self.calls:
            plain = precise = run(call)
            if not self.exact:
                precise = run([a.astype(F32) if getattr(a, "dtype", F32) in (BF16, F16) else a for a in call])
            answers.append(
                [
                    Answer.of(y, y.dtype) if self.exact or not is_float(y.dtype) else _float_answer(y, wide)
                    for y, wide in zip(plain, precise, strict=True)
                ]
            )
        return answers


def traced(cases):
    from quiree.compiler.tracing import trace

    return {
        name: trace(
            name, case.function, {f"a{at}": a for at, a in enumerate(case.calls[0])}, donate=case.donate
        )
        for name, case in cases.items()
    }


def build(cases, variant, keep_ir=None):
    from quiree.compiler.building import build_all

    programs = traced(cases)
    (built,) = build_all(programs, [variant], keep_ir=keep_ir)
    signatures = {name: program.signature for name, program in programs.items()}
    entries = {name: Entry(name) for name in programs}
    return Manifest(FORMAT, IREE_VERSION, signatures, entries, (built.build,)), built.vmfb


def problems(cases, variant):
    """What went wrong with each case, by name. An argument that changed without being donated counts."""
    with ThreadPoolExecutor() as pool:
        building = pool.submit(build, cases, variant)
        jobs = {name: (case.calls, case.donate, case.answers) for name, case in cases.items()}
        manifest, vmfb = building.result()
    found = {}
    while jobs:
        child = subprocess.run(
            [sys.executable, __file__],
            input=pickle.dumps((manifest, vmfb, jobs)),
            capture_output=True,
            timeout=900,
        )
        ending = f"ended with status {child.returncode}: {child.stderr.decode()[-300:]}"
        for line in child.stdout.decode().splitlines():
            name, _, found[name] = line.partition(" ")
            del jobs[name]
        if jobs:
            name = next(iter(jobs))
            found[name] = ending
            del jobs[name]
        elif child.returncode:
            found["the exit"] = ending
    return {name: problem for name, problem in found.items() if problem}


def _check(module, name, call, donate, answers):
    resident = module.put(list(call))
    try:
        results = list(map(np.asarray, trees.leaves(module[name](*resident))))
    except TargetError as error:
        yield str(error)
        return
    for at, (answer, result) in enumerate(zip(answers, results, strict=True)):
        verdict = compare(answer, result)
        if verdict.problem and (result.size or answer.values.size):
            yield f"result {at}: {verdict.problem}, {verdict.worst}"
    for at, (given, kept) in enumerate(zip(call, resident, strict=True)):
        if (
            at not in donate
            and isinstance(given, np.ndarray)
            and np.asarray(kept).tobytes() != given.tobytes()
        ):
            yield f"argument {at} was changed"


def _main():
    manifest, vmfb, jobs = pickle.load(sys.stdin.buffer)
    (build,) = manifest.builds
    module = Module(manifest, build, vmfb, open_device(build.target))
    # The CPU's workers take submissions in any order that their fences allow.
    cores.Pacer._prefers_workers = lambda pacer: True
    for name, (calls, donate, answers) in jobs.items():
        found = []
        for cores._ALWAYS_INLINE in (np.inf, 0) if build.target == "cpu" else (0,):
            for number, (call, wanted) in enumerate(zip(calls, answers, strict=True)):
                found += (
                    f"call {number}, {problem}" for problem in _check(module, name, call, donate, wanted)
                )
        print(name, "; ".join(found[:8]), flush=True)


if __name__ == "__main__":
    _main()
