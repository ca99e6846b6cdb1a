"""Times what `quiree bench` does not, each in a new process: importing, compiling, and loading a model.

python benchmarks/startup.py [MODEL_BUNDLE]
"""

import os
import statistics
import subprocess
import sys
import tempfile

# Prints the seconds of one statement, after other imports are done.
TIMED = """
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
# getrusage would count the parent's peak too.
PEAK_BYTES = """
import quiree, re, sys
quiree.load_model(sys.argv[1]).generate([[100] * 512], max_tokens=64)
with open("/proc/self/status") as status:
    print(int(re.search(r"VmHWM:\\s*(\\d+)", status.read())[1]) * 1024)
"""


def printed_by(program, *arguments, cache=None, runs=5):
    """The median of the number that it prints. With no `cache` folder, each run has an empty one."""
    numbers = []
    for _ in range(runs):
        with tempfile.TemporaryDirectory() as empty:
            command, environment = (
                [sys.executable, "-c", program, *arguments],
                {"QUIREE_CACHE": cache or empty},
            )
            numbers.append(float(subprocess.check_output(command, env=os.environ | environment)))
    return statistics.median(numbers)


def compiling(target, tokens):
    statement = f"quiree.jit(quiree.ops.affine_linear, target={target!r}).prepare(x, weight)"
    return TIMED.format(before=JIT.format(tokens=tokens), statement=statement)


def main(model=None):
    print("| what | median |\n|---|---|")
    print(f"| `import quiree` | {printed_by(TIMED.format(before='', statement='import quiree')):.3f} s |")
    for target, tokens in (("cpu", 1), ("cpu", 128), ("vulkan", 1)):
        seconds = printed_by(compiling(target, tokens), runs=3)
        print(f"| compiling `affine_linear` for {target}, M={tokens} | {seconds:.2f} s |", flush=True)
    with tempfile.TemporaryDirectory() as cache:
        print(f"| the same from the cache | {printed_by(compiling('cpu', 128), cache=cache):.3f} s |")
        if model:
            loading = TIMED.format(before="import quiree, sys", statement="quiree.load_model(sys.argv[1])")
            print(f"| loading the model | {printed_by(loading, model, cache=cache):.2f} s |")
        if model and sys.platform == "linux":
            peak = printed_by(PEAK_BYTES, model, cache=cache, runs=1)
            print(f"| its peak memory after 576 tokens | {peak / 1e6:.0f} MB |")


if __name__ == "__main__":
    main(*sys.argv[1:])
