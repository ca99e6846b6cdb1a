"""Times the linears on the CPU against onnxruntime and PyTorch, one Python call for each linear.

python benchmarks/linears.py [PATTERN ...]      # such as '4-bit*' or '*M=1'
"""

import fnmatch
import functools
import sys

import numpy as np

import linear_peers as peers
import quiree
import timing
from quiree import ops
from quiree.ops.draw import Draw
from quiree.ops.op import OPS
from quiree.runtime import trees
from quiree.runtime.compare import Answer, compare

# Small weights rotate through fewer bytes than `timing.COLD_BYTES`, but still more than a cache holds.
MOST_COPIES = 256

SQUARE, UNTUNED = (4096, 4096), [(1536, 576), (576, 1536), (14336, 4096), (3000, 2240)]
CASES = [
    *((f"{bits}-bit", *SQUARE, 1) for bits in (2, 3, 4, 5, 6, 8)),
    *((kind, *SQUARE, 1) for kind in ("w8a8", "bf16")),
    *((kind, *SQUARE, tokens) for kind in ("4-bit", "4-bit int8") for tokens in (16, 128, 512)),
    *((kind, *SQUARE, 128) for kind in ("8-bit", "w8a8", "bf16")),
    *(("4-bit", *shape, tokens) for shape in UNTUNED for tokens in (1, 100)),
    *(("4-bit int8", *shape, 100) for shape in UNTUNED[:2]),
]


def ours(op, x, weight, *others, **options):
    """A call that rotates through copies of the weight, their count, and the bytes of one."""
    function = quiree.jit(functools.partial(op, **options))
    size = sum(leaf.nbytes for leaf in trees.leaves(weight))
    copies = min(-(-timing.COLD_BYTES // size), MOST_COPIES)
    inputs, rest = function.put(x), function.put(others)
    y = function(inputs, weight, *rest)
    verdict = compare(
        Answer.of(OPS[op.__name__].reference(x, weight, *others, **options), y.dtype), np.asarray(y)
    )
    if verdict.problem:
        raise AssertionError(f"quiree's answer is wrong: {verdict.problem}")
    calls = [function.prepare(inputs, function.put(weight), *rest, out=y) for _ in range(copies)]
    return peers.rotating(calls), copies, size


def contestants(kind, n, k, tokens):
    """The calls by name, the bytes of our weight, and the arithmetic whose peak is our limit."""
    draw = Draw()
    x = draw.uniform((tokens, k), "bf16")
    if kind == "bf16":
        weight = draw.uniform((n, k), "bf16")
        call, copies, size = ours(ops.linear, x, weight)
        others = {"torch bf16": peers.torch_linear(x, weight, copies, "bfloat16")}
        others["torch f32"] = peers.torch_linear(x, weight, -(-copies // 2), "float32")
        return {"quiree": call, **others}, size, "bf16"
    if kind == "w8a8":
        weight = draw.uniform((n, k), "int8", -127, 128)
        call, copies, size = ours(ops.quantized_matmul, x, weight, draw.uniform([n], "f32"), x_q_dtype="int8")
        return {"quiree": call, "torch _int_mm": peers.torch_int_mm(x, weight, copies)}, size, "w8a8"
    bits, activations = int(kind[0]), "int8" if kind.endswith("int8") else None
    call, copies, size = ours(
        ops.affine_linear, x, draw.affine((n, k), "bf16", bits, 64), activations=activations
    )
    calls = {"quiree": call}
    if bits in (2, 4, 8):
        weight = peers.Symmetric(n, k, bits)
        calls["ORT int8"] = peers.onnxruntime_nbits(x, weight, copies, level=4)
    if bits == 4:
        calls["ORT f32"] = peers.onnxruntime_nbits(x, weight, copies, level=0)
    if bits == 4 and n % 16 == 0:
        calls["torch int4"] = peers.torch_int4(x, weight, copies)
    return calls, size, "int8" if activations else "int16"


def main(patterns):
    read = timing.reader()
    print("| weights | N x K | M | quiree, ms | peers, ms (their time over ours) | share of the limit |")
    print("|---|---|---|---|---|---|")
    for kind, n, k, tokens in CASES:
        if patterns and not any(
            fnmatch.fnmatch(f"{kind} {n}x{k} M={tokens}", pattern) for pattern in patterns
        ):
            continue
        calls, size, arithmetic = contestants(kind, n, k, tokens)
        probe, amount = (read, timing.COLD_BYTES) if tokens == 1 else timing.multiplier(arithmetic)
        seconds = timing.medians({**calls, "limit": probe})
        rate, own = amount / seconds.pop("limit"), seconds.pop("quiree")
        work, unit = (size, "GB/s") if tokens == 1 else (tokens * n * k, "GMAC/s")
        others = ", ".join(f"{name} {time * 1e3:.3g} ({time / own:.2f}x)" for name, time in seconds.items())
        share = f"{work / own / rate:.0%} of {rate / 1e9:.0f} {unit}"
        print(
            f"| {kind} | {n} x {k} | {tokens} | {own * 1e3:.3g} | {others or 'none'} | {share} |", flush=True
        )


if __name__ == "__main__":
    main(sys.argv[1:])
