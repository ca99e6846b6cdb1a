"""Times ops on shapes drawn at random, each beside its neighbour with sizes that are powers of two.

python benchmarks/random_shapes.py [--seed N] [--only PATTERN]
"""

import argparse
import fnmatch
import json
import math
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from quiree.runtime.bench_results import Results
from quiree.runtime.quantized import BITS, GROUP_SIZES

FLOATS = "bf16", "f16", "f32"
ROUNDED = {"tokens", "k", "n", "dim", "context"}
# So that a call on two cores takes well under a second.
MOST_PRODUCTS = 4e9


def drawn(source):
    """Each op, with its parameters."""

    def size(low, high, step=1):
        return max(round(math.exp(source.uniform(math.log(low), math.log(high))) / step), 1) * step

    def matrix(tokens, step=1):
        k = size(500, 6000, step)
        weights = min(size(6e6, 24e6), MOST_PRODUCTS / tokens)
        return {"tokens": tokens, "k": k, "n": int(weights / k), "dtype": source.choice(FLOATS)}

    def few_and_many():
        return size(1, 2), size(3, 15), size(16, 4096)

    for bits, activations in [*((bits, None) for bits in BITS), (4, "int8")]:
        for tokens in few_and_many():
            group = source.choice(GROUP_SIZES)
            options = {"bits": bits, "group_size": group} | (
                {"activations": activations} if activations else {}
            )
            yield "affine_linear", matrix(tokens, group) | options
    for dtype in FLOATS:
        yield from (("linear", matrix(tokens) | {"dtype": dtype}) for tokens in few_and_many())
    for w_dtype in ("int8", "fp8"):
        yield from (("quantized_matmul", matrix(tokens) | {"w_dtype": w_dtype}) for tokens in few_and_many())
    for tokens in (1, size(3, 15), size(16, 300)):
        sizes = {"k": size(1000, 3000, 64), "n": size(500, 1500)}
        yield "expert_gate", {"tokens": tokens, "experts": 16, "top_k": 4} | sizes
    for op in ("rms_norm", "silu_mul", "residual_add", "quantize_kv_int8"):
        yield op, {"tokens": size(1000, 4096), "dim": size(1000, 5000), "dtype": source.choice(FLOATS)}
    for tokens in (1, size(3, 15), size(16, 500)):
        heads = {
            "heads": 4 * source.randint(2, 7),
            "kv_heads": 4,
            "head_dim": source.choice([64, 80, 96, 128]),
        }
        yield "ragged_paged_attention", {"tokens": tokens, "context": size(1500, 4000)} | heads


def neighbour(parameters):
    rounded = {name: 2 ** round(math.log2(parameters[name])) for name in ROUNDED.intersection(parameters)}
    return parameters | rounded


def label(op, parameters):
    return " ".join([op, *(f"{name}={value}" for name, value in parameters.items())])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="*", metavar="PATTERN", help="such as 'linear *'")
    given = parser.parse_args()

    cases = [case for case in drawn(random.Random(given.seed)) if fnmatch.fnmatch(label(*case), given.only)]
    lines = ["[entries]"]
    for number, (op, parameters) in enumerate(cases):
        for name, chosen in ("drawn", parameters), ("round", neighbour(parameters)):
            lines += (f"{name}{number}.{key} = {json.dumps(v)}" for key, v in ({"op": op} | chosen).items())
    with tempfile.TemporaryDirectory() as folder:
        spec = Path(folder, "shapes.toml")
        spec.write_text("\n".join(lines))
        command = [
            sys.executable,
            "-m",
            "quiree.cli",
            "bench",
            spec,
            "-t",
            "cpu",
            "--seconds",
            "0.1",
            "--json",
        ]
        printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    shares = {case.entry: case.share for case in msgspec.json.decode(printed, type=Results).cases}

    print("| Case | Share of the limit | Its neighbour's | Slower by |\n|---|--:|--:|--:|")
    rows = [(shares[f"drawn{at}"], shares[f"round{at}"], label(*case)) for at, case in enumerate(cases)]
    for own, other, name in sorted(rows, key=lambda row: row[0] / row[1]):
        print(f"| `{name}` | {own:.0%} | {other:.0%} | {other / own:.2f}x |")


if __name__ == "__main__":
    main()
