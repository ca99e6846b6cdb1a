"""Functions that authors of inference engines write in plain JAX, at realistic sizes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from quiree.runtime.dtypes import F32, I8, I32, U32
from user_code import Case

VOCABULARY = 128256


def rms_norm(x, weight):
    wide = x.astype(F32)
    return (wide * lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-5)).astype(x.dtype) * weight


def layer_norm(x, weight, bias):
    return (x - x.mean(-1, keepdims=True)) * lax.rsqrt(x.var(-1, keepdims=True) + 1e-5) * weight + bias


def attention(q, k, v):
    scores = jnp.einsum("thd,shd->hts", q, k) * q.shape[-1] ** -0.5
    scores = jnp.where(jnp.tril(jnp.ones(scores.shape[1:], bool)), scores, -jnp.inf)
    return jnp.einsum("hts,shd->thd", jax.nn.softmax(scores), v)


def grouped_decode(q, k, v, length):
    scores = jnp.einsum("kgd,skd->kgs", q, k, preferred_element_type=F32) / 8
    weights = jax.nn.softmax(scores, where=jnp.arange(len(k)) < length)
    return jnp.einsum("kgs,skd->kgd", weights.astype(v.dtype), v)


def rope_halves(x, positions):
    angles = positions[:, None, None] * 10000.0 ** (-jnp.arange(0, 64, 2) / 64)
    first, second = jnp.split(x, 2, -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def rope_pairs(x, cos, sin):
    even, odd = x[..., ::2], x[..., 1::2]
    return jnp.stack([even * cos - odd * sin, odd * cos + even * sin], -1).reshape(x.shape)


def top_p(logits):
    ordered = jnp.sort(logits.astype(F32), descending=True)
    weights = jax.nn.softmax(ordered)
    return jnp.where(jnp.cumsum(weights, -1) - weights < 0.5, ordered, jnp.inf).min(-1)


def sample_top_k(key, logits):
    values, tokens = lax.top_k(logits, 40)
    chosen = jax.random.categorical(key, values.astype(F32) / 0.7)
    return jnp.take_along_axis(tokens, chosen[:, None], -1)


def repetition_penalty(logits, seen):
    old = jnp.take_along_axis(logits, seen, -1)
    return jnp.put_along_axis(logits, seen, jnp.where(old > 0, old / 1.25, old * 1.25), -1, inplace=False)


def route(logits):
    weights, experts = lax.top_k(jax.nn.softmax(logits.astype(F32)), 2)
    return weights / weights.sum(-1, keepdims=True), experts


def group_by_expert(x, experts):
    order = jnp.argsort(experts.reshape(-1))
    counts = jnp.bincount(experts.reshape(-1), length=8)
    return x[order // 2], counts, jnp.cumsum(counts)


def quantize_rows(x):
    scale = jnp.abs(x).max(-1, keepdims=True).astype(F32)
    return jnp.clip(jnp.round(x.astype(F32) * 32), -127, 127).astype(I8), scale


def dequantize(words, scales):
    codes = words[..., None] >> jnp.arange(0, 32, 4, dtype=U32) & 15
    return (codes.reshape(*scales.shape, -1).astype(scales.dtype) * scales[..., None]).reshape(len(words), -1)


def layers(x, weights):
    return lax.scan(lambda h, weight: (h + jnp.tanh(h @ weight), h.max()), x, weights)


def corpus(dtype):
    rng = np.random.default_rng(0)

    def f(*shape, scale=1.0):
        return (rng.standard_normal(shape, F32) * scale).astype(dtype)

    def i(stop, *shape, dtype=I32):
        return rng.integers(0, stop, shape).astype(dtype)

    hidden, gain, logits, heads = f(4, 4096), f(4096), f(2, VOCABULARY, scale=3), f(33, 9, 64)
    tokens, up, key = f(17, 576), f(1536, 576, scale=0.05), np.array([7, 42], U32)
    functions = {
        "rms_norm": (rms_norm, hidden, gain),
        "head_norm": (rms_norm, heads, f(64)),
        "layer_norm": (layer_norm, tokens, f(576), f(576)),
        "l2_normalize": (lambda x: x / jnp.linalg.norm(x, axis=-1, keepdims=True), tokens),
        "softmax": (jax.nn.softmax, hidden),
        "softmax_first_axis": (lambda x: jax.nn.softmax(x, 0), tokens),
        "log_softmax": (lambda x: jax.nn.log_softmax(x.astype(F32)), logits),
        "logsumexp": (lambda x: jax.nn.logsumexp(x, -1), hidden),
        "mean_pool": (lambda x, n: x.mean(0, where=jnp.arange(17)[:, None] < n), tokens, np.int32(9)),
        "total": (lambda x: (x * x).mean(), logits),
        "any_nan": (lambda x: (jnp.isnan(x).any(), jnp.isfinite(x).all(-1)), hidden),
        "matvec": (jnp.matmul, f(1, 576), f(576, 33)),
        "dot": (jnp.dot, np.abs(gain), np.abs(f(4096))),
        "projection": (lambda x, w, bias: x @ w.T + bias, tokens, up, f(1536)),
        "prefill": (lambda x, w: x @ w.T, f(128, 576), up[:512]),
        "wide_result": (lambda x, w: jnp.matmul(x, w.T, preferred_element_type=F32), tokens, up[:96]),
        "swiglu": (lambda x, g, u: (jax.nn.silu(x @ g.T) * (x @ u.T)) @ u, tokens[:2], up, up[::-1].copy()),
        "lora": (lambda x, a, b: x + x @ a @ b, tokens, f(576, 8, scale=0.1), f(8, 576)),
        "int8_matmul": (
            lambda x, w, s: jnp.matmul(x, w.T, preferred_element_type=I32).astype(F32) * s,
            i(256, 4, 576, dtype=I8),
            i(256, 96, 576, dtype=I8),
            f(96),
        ),
        "outer": (jnp.outer, f(33), f(64)),
        "attention": (attention, heads, f(33, 9, 64), f(33, 9, 64)),
        "grouped_decode": (grouped_decode, f(3, 3, 64), f(500, 3, 64), f(500, 3, 64), np.int32(300)),
        "library_attention": (
            lambda *qkv: jax.nn.dot_product_attention(*(a.astype(F32) for a in qkv), is_causal=True),
            heads,
            f(33, 3, 64),
            f(33, 3, 64),
        ),
        "repeat_heads": (lambda k: jnp.repeat(k, 3, 1).transpose(1, 0, 2), heads),
        "rope_halves": (rope_halves, heads, np.arange(100, 133, dtype=I32)),
        "rope_pairs": (rope_pairs, heads, f(33, 1, 32), f(33, 1, 32)),
        "alibi": (lambda s: s[:, None, None] * (jnp.arange(33) - jnp.arange(33)[:, None]), f(9)),
        "gelu": (jax.nn.gelu, hidden),
        "gelu_erf": (lambda x: jax.nn.gelu(x, approximate=False), hidden),
        "activations": (lambda x: (jax.nn.softplus(x), jax.nn.relu(x) ** 2, jax.nn.elu(x)), tokens),
        "soft_cap": (lambda x: 30 * jnp.tanh(x / 30), logits),
        "causal_conv": (
            lambda x, w: lax.conv_general_dilated(x, w, [1], [(3, 0)], feature_group_count=64),
            f(1, 64, 33),
            f(64, 1, 4),
        ),
        "patches": (lambda x, w: lax.conv(x, w, (14, 14), "VALID"), f(1, 3, 56, 56), f(32, 3, 14, 14)),
        "max_pool": (lambda x: lax.reduce_window(x, -np.inf, lax.max, (2, 1), (2, 1), "VALID"), tokens),
        "argmax": (lambda x: (x.argmax(-1), x.argmin(-1)), logits),
        "top_k": (lambda x: lax.top_k(x, 50), logits),
        "sort": (jnp.sort, f(2, 5000)),
        "argsort": (lambda x: jnp.argsort(x, 0, descending=True), tokens),
        "cumsum": (lambda x: jnp.cumsum(jnp.abs(x) / 16, -1), logits),
        "cumulative": (lambda x: (lax.cummax(x, 0), lax.cumsum(x, 1, reverse=True)), tokens),
        "top_p": (top_p, f(1, 32000, scale=4)),
        "min_p": (lambda x: jnp.where(x < x.max(-1, keepdims=True) - 3, -jnp.inf, x), logits),
        "categorical": (lambda key, x: jax.random.categorical(key, x.astype(F32)), key, logits),
        "sample_top_k": (sample_top_k, key, f(2, 32000)),
        "random": (
            lambda key: (
                jax.random.split(key),
                jax.random.uniform(key, (33,), dtype),
                jax.random.normal(key, (9,)),
            ),
            key,
        ),
        "repetition_penalty": (repetition_penalty, logits, i(VOCABULARY, 2, 64)),
        "token_scores": (
            lambda x, t: jnp.take_along_axis(jax.nn.log_softmax(x), t, -1),
            hidden,
            i(4096, 4, 1),
        ),
        "embedding": (lambda table, ids: table[ids] * 24, up, i(1536, 17)),
        "one_hot": (lambda ids, x: jax.nn.one_hot(ids, 17, dtype=x.dtype) @ x, i(17, 5), tokens),
        "last_tokens": (lambda x, lengths: x[jnp.cumsum(lengths) - 1], tokens, np.array([3, 9, 5], I32)),
        "searchsorted": (
            lambda ends: jnp.searchsorted(ends, jnp.arange(17), "right"),
            np.array([3, 9, 17], I32),
        ),
        "pad": (lambda x: jnp.pad(x, ((0, 15), (3, 0))), tokens),
        "append": (lambda old, new: jnp.concatenate([old, new]), heads, f(1, 9, 64)),
        "roll": (lambda x: jnp.roll(x, -1, 0)[:, ::-1], tokens),
        "cache_slice": (
            lambda c, x, at: lax.dynamic_update_slice(c, x, (at, 0, 0)),
            heads,
            f(2, 9, 64),
            np.int32(5),
        ),
        "gather_pages": (lambda c, pages: c[pages].reshape(-1, 3, 64), f(20, 16, 3, 64), i(20, 5)),
        "route": (route, f(17, 8)),
        "group_by_expert": (group_by_expert, tokens, i(8, 17, 2)),
        "experts": (
            lambda x, w, e: jnp.einsum("td,tkdf->tkf", x, w[e]),
            tokens[:3],
            f(8, 576, 48),
            i(8, 3, 2),
        ),
        "combine": (lambda x, to: jax.ops.segment_sum(x, to, 5), tokens, i(5, 17)),
        "quantize_rows": (quantize_rows, hidden),
        "dequantize": (dequantize, i(2**32, 96, 72, dtype=U32), f(96, 9)),
        "layers": (layers, f(2, 64), f(4, 64, 64, scale=0.1)),
    }
    return {name: Case(function, [arguments]) for name, (function, *arguments) in functions.items()}
