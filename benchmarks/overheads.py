"""Times what surrounds a kernel: a call from Python, compiling, and importing.

python benchmarks/overheads.py
"""

import os
import statistics
import subprocess
import sys
import tempfile

import quiree
import timing
from quiree import ops
from quiree.ops.draw import Draw

# Prints the seconds of one statement, in a new process whose other imports are done.
FRESH = """
import time
{before}
start = time.perf_counter()
{statement}
print(time.perf_counter() - start)
"""
JIT = """
import quiree, quiree.compiler.api
from quiree.ops.draw import Draw
x, weight = Draw().uniform(({tokens}, 4096), "bf16"), Draw().affine((4096, 4096), "bf16", 4, 64)
"""


def in_new_process(statement, before="", cache=None, runs=5):
    """With no `cache` folder, each run has an empty one."""
    seconds = []
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as empty:
            program = FRESH.format(before=before, statement=statement)
            environment = os.environ | {"QUIREE_CACHE": cache or empty}
            seconds.append(float(subprocess.check_output([sys.executable, "-c", program], env=environment)))
    return statistics.median(seconds)


def calls():
    """On a 64 x 64 weight, so that the kernel's own time is negligible."""
    draw = Draw()
    x, weight = draw.uniform((1, 64), "bf16"), draw.affine((64, 64), "bf16", 4, 64)
    with tempfile.TemporaryDirectory() as folder:
        module = quiree.load(quiree.compile(ops.affine_linear, x, weight, buckets=[1, 16]).save(folder))
    jitted, entry = quiree.jit(ops.affine_linear), module.affine_linear
    on_device, resident = module.put((x, weight))
    return timing.medians(
        {
            "prepared call, x on the device": entry.prepare(on_device, resident),
            "prepared call, x in NumPy": entry.prepare(x, resident),
            "checked call, x on the device": lambda: entry(on_device, resident),
            "checked call, x in NumPy": lambda: entry(x, resident),
            "`jit` call, x in NumPy": lambda: jitted(x, resident),
        }
    )


def main():
    print("| what | median |\n|---|---|")
    for name, seconds in calls().items():
        print(f"| {name} | {seconds * 1e6:.1f} us |", flush=True)
    statement = "quiree.jit(quiree.ops.affine_linear, target={target!r}).prepare(x, weight)"
    for target, tokens in (("cpu", 1), ("cpu", 128), ("vulkan", 1)):
        seconds = in_new_process(statement.format(target=target), JIT.format(tokens=tokens), runs=3)
        print(f"| compiling `affine_linear` for {target}, M={tokens} | {seconds:.2f} s |", flush=True)
    with tempfile.TemporaryDirectory() as cache:
        seconds = in_new_process(statement.format(target="cpu"), JIT.format(tokens=128), cache)
    print(f"| the same from the cache, in a new process | {seconds:.3f} s |")
    print(f"| `import quiree` | {in_new_process('import quiree'):.3f} s |")


if __name__ == "__main__":
    main()
