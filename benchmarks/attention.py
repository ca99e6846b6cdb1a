"""Attention on the CPU against PyTorch and XLA: `python benchmarks/attention.py [PATTERN ...]`.

The peers get contiguous keys of exactly the live length, while quiree reads shuffled pages. Against a
quantized cache, they get the values that it stands for, in bf16. A decode step runs through layers
whose caches are more than the processor's own hold, as in a model, and its time is that of one layer.
"""

import argparse
import fnmatch
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import torch

import quiree
from quiree import ops
from quiree.ops.attention import RAGGED_PAGED_ATTENTION as PAGED
from quiree.ops.draw import Draw
from quiree.ops.kv_quantization import reference_decode
from quiree.runtime.compare import Answer, compare, nmse
from quiree.runtime.dtypes import F32
from timing import COLD_BYTES, medians, multiplier, reader

MODELS = {
    "smollm2": {"heads": 9, "kv_heads": 3, "head_dim": 64},
    "llama8b": {"heads": 32, "kv_heads": 8, "head_dim": 128},
    "qwen7b": {"heads": 28, "kv_heads": 4, "head_dim": 128},
    "phi3": {"heads": 32, "kv_heads": 32, "head_dim": 96},
    "phi2": {"heads": 32, "kv_heads": 32, "head_dim": 80},
    "gemma2b": {"heads": 8, "kv_heads": 1, "head_dim": 256},
}
FORMATS = ("int8", "fp8", "int4")
# The model, the sequences, the queries and keys of each, and the cache's dtype or format.
CASES = [
    *(("smollm2", 1, 1, keys, "bf16") for keys in (16, 512, 4096)),
    ("smollm2", 8, 1, 1024, "bf16"),
    *(("llama8b", 1, 1, 4096, stored) for stored in ("bf16", "f16", "f32", *FORMATS)),
    ("llama8b", 16, 1, 1000, "bf16"),
    *((model, 1, 1, 3000, "bf16") for model in ("qwen7b", "phi3", "gemma2b")),
    *(("smollm2", 1, keys, keys, dtype) for keys in (128, 512, 2048) for dtype in ("bf16", "f32")),
    *(("llama8b", 1, 512, 512, stored) for stored in ("bf16", "f16", "f32", *FORMATS)),
    *(("llama8b", 1, 128, 2048, dtype) for dtype in ("bf16", "f32")),
    *((model, 1, 500, 500, dtype) for model in ("phi2", "gemma2b") for dtype in ("bf16", "f32")),
]
ROTATED_BYTES, MOST_LAYERS, MOST_COPIES = 160 << 20, 30, 16
TORCH_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def name_of(model, sequences, queries, keys, stored):
    work = f"decode {sequences}x{keys}" if queries == 1 else f"prefill {queries}/{keys}"
    return f"{work} {model} {stored}"


def cycling(calls):
    turns = itertools.cycle(calls)
    return lambda: next(turns)()


def contiguous(arrays, queries, keys):
    """q, k and v as [sequences, heads, tokens, D]."""
    q, pages, _, table, _, _ = arrays
    page, slot = np.divmod(np.arange(keys), pages.shape[1])
    places = table[:, page], slot
    kv = reference_decode(pages, places) if isinstance(pages, quiree.QuantizedKV) else pages[places]
    parts = q.reshape(len(table), queries, *q.shape[1:]), kv[:, :, 0::2], kv[:, :, 1::2]
    return [np.ascontiguousarray(part.swapaxes(1, 2), q.dtype) for part in parts]


def through_layers(attend):
    """Each layer's answer is the next one's query."""
    return lambda q, caches, *rest: functools.reduce(lambda q, cache: attend(q, cache, *rest), caches, q)


def torch_peers(q, k, v, layers, copies):
    """PyTorch's own handling of grouped heads, and for a decode step, each group as one head's queries."""
    q, k, v = (torch.from_numpy(part.astype(F32)).to(TORCH_DTYPES[part.dtype.name]) for part in (q, k, v))
    queries, keys = q.shape[2], k.shape[2]
    mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries) if 1 < queries < keys else None
    options = {"attn_mask": mask, "is_causal": queries == keys, "enable_gqa": True}
    attend = through_layers(lambda q, kv: torch.nn.functional.scaled_dot_product_attention(q, *kv, **options))
    models = [[(k.clone(), v.clone()) for _ in range(layers)] for _ in range(copies)]
    forms = {"torch": q} | (
        {"torch grouped": q.reshape(*k.shape[:2], -1, q.shape[3])} if queries == 1 else {}
    )
    return {
        name: cycling([functools.partial(attend, q, caches) for caches in models])
        for name, q in forms.items()
    }


def xla_peer(q, k, v, layers, copies):
    def decode(q, kv):
        scores = jnp.einsum("bhgd,bhcd->bhgc", q, kv[0], preferred_element_type=F32) * q.shape[3] ** -0.5
        return jnp.einsum("bhgc,bhcd->bhgd", jax.nn.softmax(scores).astype(q.dtype), kv[1])

    attend, q = jax.jit(through_layers(decode)), jnp.array(q.reshape(*k.shape[:2], -1, q.shape[3]))
    models = [[(jnp.array(k), jnp.array(v)) for _ in range(layers)] for _ in range(copies)]
    return cycling([lambda caches=caches: attend(q, caches).block_until_ready() for caches in models])


def contestants(model, sequences, queries, keys, stored):
    """Checked calls by name, the layers that each runs, and the bytes of a layer's live keys and values."""
    kind = {"kv_format": stored} if stored in FORMATS else {"dtype": stored}
    room = {"tokens": sequences * queries, "sequences": sequences, "context": max(keys, 4096)}
    lengths = "+".join([f"{queries}/{keys}"] * sequences)
    arrays = list(PAGED.example(Draw(), **MODELS[model], **room, **kind, lengths=lengths).arrays.values())
    q, pages, *indices = arrays
    size = sum(part.nbytes for part in jax.tree.leaves(pages))
    caches = -(-ROTATED_BYTES // size) if queries == 1 else 1
    layers = min(caches, MOST_LAYERS)
    copies = min(caches // layers, MOST_COPIES)

    def check(result, expected):
        problem = compare(Answer.of(expected, q.dtype), np.asarray(result)).problem
        assert problem is None, problem

    # Later layers see nearly uniform scores, so the first is checked by itself too.
    check(quiree.jit(ops.ragged_paged_attention)(*arrays), PAGED.reference(*arrays))
    reference = through_layers(lambda q, *rest: PAGED.reference(q.astype(arrays[0].dtype), *rest))
    expected = reference(q, [pages] * layers, *indices)
    function = quiree.jit(through_layers(ops.ragged_paged_attention))
    # Indices that are computed on the device are not read by a guard on each call.
    resident, indices = function.put(q), quiree.jit(lambda parts: [part + 0 for part in parts])(indices)
    models = [[function.put(pages) for _ in range(layers)] for _ in range(copies)]
    ours = cycling([function.prepare(resident, caches, *indices) for caches in models])
    check(ours(), expected)

    qkv = contiguous(arrays, queries, keys)
    peers = torch_peers(*qkv, layers, copies) | (
        {"xla": xla_peer(*qkv, layers, copies)} if queries == 1 else {}
    )
    for name, call in peers.items():
        result = call()
        result = np.asarray(result.float() if isinstance(result, torch.Tensor) else result)
        assert nmse(expected, result.reshape(qkv[0].shape).swapaxes(1, 2).reshape(q.shape)) < 1e-3, name
    return {"quiree": ours} | peers, layers, size * sequences * keys / (pages.shape[0] * pages.shape[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'decode*smollm2*'")
    patterns = parser.parse_args().patterns
    read, (multiply, products) = functools.cache(reader), multiplier("f32")
    operations = 2 * products
    print("| case | quiree, us | PyTorch | XLA | times the better peer | share of the limit |")
    print("|---|--:|--:|--:|--:|---|")
    for case in CASES:
        if not any(fnmatch.fnmatch(name_of(*case), pattern) for pattern in patterns):
            continue
        (model, sequences, queries, keys, _), (calls, layers, size) = case, contestants(*case)
        seconds = medians(calls | {"limit": read() if queries == 1 else multiply}, rounds=4)
        limit = seconds.pop("limit")
        seconds = {name: time / layers for name, time in seconds.items()}
        ours = seconds.pop("quiree")
        if queries == 1:
            share = f"{size / ours / (COLD_BYTES / limit):.0%} of {COLD_BYTES / limit / 1e9:.0f} GB/s"
        else:
            visible = sequences * queries * (2 * keys - queries + 1) // 2
            needed = 4 * visible * MODELS[model]["heads"] * MODELS[model]["head_dim"]
            share = f"{needed / ours / (operations / limit):.0%} of {operations / limit / 1e9:.0f} GFLOP/s"
        pytorch = min(time for name, time in seconds.items() if name.startswith("torch"))
        xla = f"{seconds['xla'] * 1e6:.0f}" if "xla" in seconds else ""
        print(
            f"| {name_of(*case)} | {ours * 1e6:.1f} | {pytorch * 1e6:.0f} | {xla} "
            f"| {min(seconds.values()) / ours:.2f} | {share} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
