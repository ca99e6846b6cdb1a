"""Times the memory-bound ops on the CPU against eager PyTorch, jitted XLA and the memory's bandwidth.

python benchmarks/rows.py [OP ...] [--tokens 1 8192] [--dim 4096] [--head-dim 128] [--dtype bf16]
"""

import argparse
import ctypes
import functools
import math
import platform

import jax
import jax.numpy as jnp
import numpy as np
import torch

import quiree
from quiree.ops.draw import Draw
from quiree.ops.op import OPS
from quiree.runtime import trees
from quiree.runtime.arrays import to_host
from quiree.runtime.compare import Answer, compare, nmse
from quiree.runtime.dtypes import parse_dtype
from timing import COLD_BYTES, medians, reader

PAGE_SIZE = 32
CHECKED_ROWS, CHECKED_HEADS = 61, 2
# The operands that have an axis of heads, that axis, and the same axis of the results.
BY_HEAD = {
    "transpose_head_to_token": ((0,), 0, 1),
    "qk_norm_rope": ((0,), 1, 0),
    "kv_cache_append": ((0, 1, 2, 3), 0, 0),
    "kv_cache_update": ((0, 2), 1, 1),
}
COPIES = "split_qkv", "transpose_head_to_token", "embedding_lookup", "kv_cache_append", "kv_cache_update"


class RepeatingDraw(Draw):
    """Drawing every value would take longer than the timings. The period is prime, so rows differ."""

    def uniform(self, shape, dtype, low=-1, high=1):
        return np.resize(super().uniform([min(math.prod(shape), 100003)], dtype, low, high), shape)


def workloads(tokens, dim, head_dim, dtype):
    """Each op's name and the parameters of its example, for a model of this width."""
    heads = dim // head_dim
    rows, by_head = {"tokens": tokens, "dim": dim}, {"tokens": tokens, "heads": heads, "head_dim": head_dim}
    head_rows = {"tokens": tokens * heads, "dim": head_dim}
    page_bytes = PAGE_SIZE * heads * head_dim * parse_dtype(dtype).itemsize
    batch = by_head | {"sequences": min(tokens, 8)}
    yield from ((name, "", rows) for name in ("rms_norm", "fused_add_rms_norm", "residual_add", "silu_mul"))
    yield "split_qkv", "", {"tokens": tokens, "q_dim": dim, "kv_dim": dim // 4}
    yield "transpose_head_to_token", "", by_head
    yield from (("qk_norm_rope", f"mode {mode}", by_head | {"mode": mode}) for mode in (1, 2, 3))
    yield "argmax_rows", "151936 columns", {"tokens": -(-tokens // 32), "n": 151936}
    yield "embedding_lookup", "", rows | {"vocabulary": 8191}
    yield "to_fp8", "", rows
    yield "quantize_tensor", "int8", {"tokens": tokens, "k": dim}
    for direction in "quantize", "dequantize":
        yield from ((f"{direction}_kv_{name}", "", head_rows) for name in ("int8", "fp8_per_token", "int4"))
    yield (
        "kv_cache_append",
        "",
        {"tokens": tokens, "kv_heads": -(-heads // 2), "head_dim": head_dim, "capacity": tokens + 9},
    )
    yield "kv_cache_update", "", batch
    yield "kv_cache_update", "into int8", batch | {"kv_format": "int8"}
    for size, label in ((16 << 20, "16 MiB"), (1 << 30, "1 GiB")) if tokens <= 8 else ():
        yield "kv_cache_update", f"{label} cache", batch | {"grown_to": size // page_bytes * PAGE_SIZE}


class Plain:
    """The ops as users would write them. A subclass gives the words in which the libraries differ."""

    def fused_add_rms_norm(self, residual, x, weight, eps):
        total = residual + x
        return total, self.rms_norm(total, weight, eps)

    def residual_add(self, residual, x):
        return residual + x

    def silu_mul(self, gate_up):
        dim = gate_up.shape[-1] // 2
        return self.silu(gate_up[:, :dim]) * gate_up[:, dim:]

    def split_qkv(self, x, q_dim, kv_dim):
        return [self.dense(part) for part in (x[:, :q_dim], x[:, q_dim:-kv_dim], x[:, -kv_dim:])]

    def transpose_head_to_token(self, x):
        return self.dense(x.swapaxes(0, 1))

    def qk_norm_rope(self, x, weight, cos, sin, pos_offset, mode, eps):
        heads, half = (self.rms_norm(x, weight, eps) if mode == 1 else x).swapaxes(0, 1), x.shape[-1] // 2
        first, second = (
            (heads[..., 0::2], heads[..., 1::2]) if mode == 3 else (heads[..., :half], heads[..., half:])
        )
        pairs = self.lib.stack(
            [first * cos - second * sin, second * cos + first * sin], -1 if mode == 3 else -2
        )
        return self.cast(pairs.reshape(heads.shape), x.dtype)

    def argmax_rows(self, x):
        return x.argmax(-1)

    def to_fp8(self, x):
        return self.cast(x.clip(-448, 448), self.lib.float8_e4m3fn)

    def _scaled(self, x, top):
        scales = self.cast(self.lib.amax(abs(x), -1), self.lib.float32) / top
        return x / scales[..., None], scales

    def quantize_kv_int8(self, x):
        steps, scales = self._scaled(x, 127)
        return self.cast(steps.round(), self.lib.int8), scales

    def quantize_tensor(self, x, dtype):
        return self.quantize_kv_int8(x)

    def quantize_kv_fp8_per_token(self, x):
        steps, scales = self._scaled(x, 448)
        return self.cast(steps, self.lib.float8_e4m3fn), scales

    def quantize_kv_int4(self, x, group_size):
        groups = self.cast(x, self.lib.float32).reshape(len(x), -1, group_size)
        zeros = self.lib.amin(groups, -1)
        scales = (self.lib.amax(groups, -1) - zeros) / 15
        codes = self.cast(((groups - zeros[..., None]) / scales[..., None]).round(), self.lib.uint8)
        return (codes[..., 0::2] | codes[..., 1::2] << 4).reshape(len(x), -1), scales, zeros

    def dequantize_kv_int8(self, codes, scales, dtype):
        return self.cast(self.cast(codes, self.lib.float32) * scales[:, None], self._named(dtype))

    dequantize_kv_fp8_per_token = dequantize_kv_int8

    def dequantize_kv_int4(self, codes, scales, zeros, group_size, dtype):
        groups = self.lib.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1, group_size)
        values = groups * scales[..., None] + zeros[..., None]
        return self.cast(values, self._named(dtype)).reshape(len(codes), -1)

    def kv_cache_update(self, new_kv, slots, kv_cache, num_slices, **options):
        """The slices come already expanded to a cache row for each token."""
        parts = self.quantize_kv_int8(new_kv) if len(kv_cache) > 1 else [new_kv]
        return [self.scatter(cache, slots, part) for cache, part in zip(kv_cache, parts, strict=True)]

    def _named(self, dtype):
        return getattr(self.lib, parse_dtype(dtype).name)


class Torch(Plain):
    lib = torch
    silu = staticmethod(torch.nn.functional.silu)
    cast = staticmethod(torch.Tensor.to)

    def dense(self, x):
        return x.clone(memory_format=torch.contiguous_format)

    def scatter(self, cache, slots, rows):
        return cache.index_copy_(0, slots, rows)

    def rms_norm(self, x, weight, eps):
        return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)

    def embedding_lookup(self, table, ids, dtype):
        return torch.embedding(table, ids)

    def kv_cache_append(self, cache_k, cache_v, new_k, new_v, cache_len):
        start = int(cache_len)
        for cache, new in (cache_k, new_k), (cache_v, new_v):
            cache[:, start : start + new.shape[1]] = new
        return cache_k, cache_v

    def contestant(self, op, arrays, options):
        def tensor(array):
            bits = torch.from_numpy(np.array(array).view(f"i{array.itemsize}"))
            return bits.view(getattr(torch, array.dtype.name))

        return functools.partial(getattr(self, op.name), *jax.tree.map(tensor, arrays), **options)


class Xla(Plain):
    lib = jnp
    silu = staticmethod(jax.nn.silu)
    cast = staticmethod(jnp.astype)
    dense = staticmethod(jnp.asarray)

    def scatter(self, cache, slots, rows):
        return cache.at[slots].set(rows, unique_indices=True)

    def rms_norm(self, x, weight, eps):
        return OPS["rms_norm"].definition(x, weight, eps=eps)

    def embedding_lookup(self, table, ids, dtype):
        return table[ids]

    def kv_cache_append(self, cache_k, cache_v, new_k, new_v, cache_len):
        pairs = (cache_k, new_k), (cache_v, new_v)
        return [jax.lax.dynamic_update_slice_in_dim(cache, new, cache_len, 1) for cache, new in pairs]

    def contestant(self, op, arrays, options):
        # XLA widens all of a bf16 operand to copy a part of it, so these get their bits as integers.
        def operand(array):
            as_bits = op.name in COPIES and array.dtype.kind != "i" and not any_scales
            return jnp.array(array.view(f"u{array.itemsize}") if as_bits else array)

        any_scales = op.name == "kv_cache_update" and len(arrays[2]) > 1
        operands = jax.tree.map(operand, arrays)
        function = jax.jit(functools.partial(getattr(self, op.name), **options), donate_argnums=op.updates)

        def call():
            result = jax.block_until_ready(function(*operands))
            if op.updates:
                updated = result if len(op.updates) > 1 else [result]
                for position, array in zip(op.updates, updated, strict=True):
                    operands[position] = array
            return result

        return call


def peer_arrays(op, arrays):
    if op.name != "kv_cache_update":
        return arrays
    new_kv, slices, cache, count = arrays
    slots = np.concatenate(
        [np.arange(to, to + length, dtype=np.int64) for to, _, length in slices.T[: count[0]]]
    )
    return [new_kv, slots, trees.leaves(cache), count]


def check(op, arrays, options, results):
    """Against the op's reference, on a spread of the rows or heads, which are independent."""
    operands, axis, result_axis = BY_HEAD.get(op.name, (op.rows, 0, 0))
    count = results[0].shape[result_axis]
    picked = np.unique(np.linspace(0, count - 1, CHECKED_ROWS if op.rows else CHECKED_HEADS).astype(int))
    arrays = [
        jax.tree.map(lambda leaf: leaf.take(picked, axis), array) if at in operands else array
        for at, array in enumerate(arrays)
    ]
    for reference, result in zip(trees.leaves(op.reference(*arrays, **options)), results, strict=True):
        problem = compare(Answer.of(reference, result.dtype), result.take(picked, result_axis)).problem
        if problem:
            raise SystemExit(f"{op.name}: {problem}")


def check_peer(name, theirs, ours):
    """Loosely, on the first and last values: it rounds differently, but must do the same job."""
    for their, our in zip(trees.leaves(theirs), ours, strict=True):
        their = (their.numpy() if their.dtype == torch.int64 else to_host(their, name)).reshape(-1)
        their = their.view(our.dtype) if their.dtype.kind == "u" else their
        if not all(nmse(our.reshape(-1)[end], their[end]) < 1e-2 for end in (np.s_[:99999], np.s_[-99999:])):
            raise SystemExit(f"{name} gives another answer")


def bytes_moved(op, arrays, results):
    read = sum(leaf.nbytes for at, a in enumerate(arrays) if at not in op.updates for leaf in trees.leaves(a))
    written = sum(result.nbytes for result in results)
    if op.name == "embedding_lookup":
        return 2 * written
    if op.name == "kv_cache_update":
        return read + written // results[0].shape[0] * len(arrays[0])
    return 2 * read if op.updates else read + written


def measure(op, parameters, read):
    """The seconds of each contestant, and the bytes that the op must move."""
    grown_to = parameters.pop("grown_to", None)
    example = op.example(RepeatingDraw(), **parameters)
    arrays, options = list(example.arrays.values()), example.options
    if grown_to:
        arrays[2] = np.resize(arrays[2], (grown_to, *arrays[2].shape[1:]))
    function = quiree.jit(lambda *operands: op.function(*operands, **options), donate=op.updates)
    resident = [None if array is None else function.put(array) for array in arrays]
    prepared = function.prepare(*resident)
    out = prepared()
    results = [np.asarray(leaf) for leaf in trees.leaves(out)]
    check(op, arrays, options, results)
    contestants = {"prepared": prepared, "checked": functools.partial(function, *resident, out=out)}
    for name, peer in ("PyTorch", Torch()), ("XLA", Xla()):
        contestants[name] = peer.contestant(op, peer_arrays(op, arrays), options)
        check_peer(f"{name}'s {op.name}", contestants[name](), results)
    moved = bytes_moved(op, arrays, results)
    return medians(contestants | ({"read": read} if moved > 32 << 20 else {}), rounds=3), moved


def keep_freed_memory():
    """Otherwise the peers, which allocate their results, would mostly be timed on page faults."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings, most_arenas = -1, -4, -8
        for setting, value in (trim_threshold, -1), (most_mappings, 0), (most_arenas, 1):
            ctypes.CDLL(None).mallopt(setting, value)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ops", nargs="*", help="by default, all")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8192])
    parser.add_argument("--dim", type=int, default=4096)
    parser.add_argument("--head-dim", type=int, default=128, help="a multiple of 64")
    parser.add_argument("--dtype", default="bf16")
    given = parser.parse_args()
    sizes = given.dim, given.head_dim, given.dtype
    known = dict.fromkeys(name for name, _, _ in workloads(1, *sizes))
    if unknown := set(given.ops) - set(known):
        parser.error(f"no such op: {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    keep_freed_memory()
    read = reader()
    print("Median microseconds. The last column is bytes read and written, against a pure read's rate.\n")
    print("| op | tokens | prepared | checked | PyTorch | XLA | best peer / prepared | GB/s | of bandwidth |")
    print("|---|" + "--:|" * 8)
    for tokens in given.tokens:
        for name, note, parameters in workloads(tokens, *sizes):
            if given.ops and name not in given.ops:
                continue
            seconds, moved = measure(OPS[name], parameters | {"dtype": given.dtype}, read)
            ours, limit = seconds["prepared"], seconds.pop("read", None)
            cells = [
                f"{name} {note}".strip(),
                str(tokens),
                *(f"{1e6 * time:.1f}" for time in seconds.values()),
            ]
            cells += [f"{min(seconds['PyTorch'], seconds['XLA']) / ours:.1f}x", f"{moved / ours / 1e9:.1f}"]
            cells.append(f"{moved / ours * limit / COLD_BYTES:.0%}" if limit else "")
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
