"""The decoder. T counts the new tokens of every sequence in a batch, one sequence after another."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from quiree import ops
from quiree.ops.models.config import Config, Experts, Layer
from quiree.ops.models.weights import DOWNS, GATES, UPS, LayerWeights
from quiree.runtime.dtypes import F32, DType
from quiree.runtime.quantized import AffineWeight, QuantizedKV

# The index arrays of `kv_cache_update` and `ragged_paged_attention`, by their names there.
Tables = Mapping[str, Any]

_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_GATE_UP = ("mlp.gate_proj", "mlp.up_proj")


@dataclass(frozen=True)
class Decoder:
    config: Config
    dtype: DType
    page_size: int
    activations: str | None = None

    def layers(
        self,
        tokens: Any,
        positions: Any,
        tables: Tables,
        caches: Sequence[Any],
        rotary: Sequence[Any],
        embedding: Any,
        weights: Sequence[LayerWeights],
    ) -> tuple[tuple[jax.Array, ...], tuple[Any, ...]]:
        """Each layer's output, [T, hidden], and its cache with the new tokens written.

        tokens, positions: int32 [T].  A cache: [pages * page_size, 2 * Hkv, D].  rotary: cos and sin.
        """
        h = ops.embedding_lookup(embedding, tokens, dtype=self.dtype)
        outputs, updated = [], []
        # A loop on the device would copy the caches.
        for layer, own, cache in zip(self.config.layers, weights, caches, strict=True):
            h, cache = self.layer(layer, own, h, positions, tables, cache, rotary)
            outputs.append(h)
            updated.append(cache)
        return tuple(outputs), tuple(updated)

    def step(self, *arguments: Any) -> tuple[jax.Array, tuple[Any, ...]]:
        """As `layers`, with only the last output."""
        outputs, caches = self.layers(*arguments)
        return outputs[-1], caches

    def head(self, rows: Any, hidden: Any, norm: Any, weight: Any) -> tuple[jax.Array, jax.Array]:
        """For these rows of the last layer's output, the f32 logits and the likeliest token."""
        h = ops.embedding_lookup(hidden, rows, dtype=F32)
        (logits,) = ops.norm_qkv(h, norm, (weight,), eps=self.config.eps, activations=self.activations)
        return logits, ops.argmax_rows(logits)

    @functools.partial(jax.jit, static_argnums=(0, 1))  # Layers that are alike are traced once.
    def layer(
        self, layer: Layer, w: LayerWeights, h: Any, positions: Any, tables: Tables, cache: Any, rotary: Any
    ) -> tuple[jax.Array, Any]:
        config, (cos, sin) = self.config, rotary
        q, k, v = (
            x.reshape(len(h), -1, config.head_dim) for x in self._project(h, w, "input_layernorm", _QKV)
        )
        heads, norms = (q, k, v, cos, sin, positions), (w.get("self_attn.q_norm"), w.get("self_attn.k_norm"))
        places = tables["slices"], cache, tables["num_slices"]
        if isinstance(cache, QuantizedKV):
            q, new_kv = ops.rope_qkv(*heads, *norms, eps=config.eps)
            cache = ops.kv_cache_update(new_kv, *places, page_size=self.page_size)
        else:
            cache, q = ops.rope_cache_update(
                *heads, *places, *norms, eps=config.eps, page_size=self.page_size
            )
        attended = ops.ragged_paged_attention(
            q,
            cache.reshape(cache.shape[0] // self.page_size, self.page_size, *cache.shape[1:]),
            *(tables[name] for name in ("kv_lens", "page_indices", "cu_q_lens", "num_seqs")),
            sliding_window=layer.window,
        )
        h = self._add_projection(h, attended.reshape(len(h), -1), w, "self_attn.o_proj")
        return self._add_experts(h, w, layer.experts) if layer.experts else self._add_mlp(h, w), cache

    def _add_mlp(self, h: jax.Array, w: LayerWeights) -> jax.Array:
        norm = "post_attention_layernorm"
        if self.config.mlp_bias:
            gated = ops.silu_mul(jnp.concatenate(self._project(h, w, norm, _GATE_UP), axis=-1))
        else:
            gate, up = (w[path] for path in _GATE_UP)
            gated = ops.gated_linear(h, gate, up, w[norm], eps=self.config.eps, activations=self.activations)
        return self._add_projection(h, gated, w, "mlp.down_proj")

    def _add_experts(self, h: jax.Array, w: LayerWeights, experts: Experts) -> jax.Array:
        x, router = ops.rms_norm(h, w["post_attention_layernorm"], eps=self.config.eps), w["mlp.gate"]
        linear = ops.affine_linear if isinstance(router, AffineWeight) else ops.linear
        ranks, shares = _route(linear(x.astype(F32), router), experts)
        if isinstance(w[GATES], AffineWeight):
            picks = ranks[:, None, :] == jnp.arange(experts.top_k)[:, None]
            chosen = jnp.where(picks, jnp.arange(experts.count, dtype=jnp.int32), 0).sum(-1)
            routes = jnp.where(picks, shares[:, None, :], 0).sum(-1)
            gated = ops.expert_gate(x, w[GATES], w[UPS], chosen)
            return ops.residual_add(h, ops.expert_reduce(gated, w[DOWNS], chosen, routes))
        # The expert ops take quantized banks. Dense experts all run, as one wide MLP.
        hidden = self.config.hidden
        gated = ops.gated_linear(
            x, w[GATES].reshape(-1, hidden), w[UPS].reshape(-1, hidden), eps=self.config.eps
        )
        weighed = gated.reshape(len(h), experts.count, -1) * shares[..., None]
        kept = jnp.where(ranks[..., None] < experts.top_k, weighed, 0).astype(h.dtype)
        return ops.linear_residual(kept.reshape(len(h), -1), w[DOWNS].reshape(hidden, -1), h)

    def _project(self, h: jax.Array, w: LayerWeights, norm: str, paths: Sequence[str]) -> Sequence[jax.Array]:
        weights, biases = tuple(w[path] for path in paths), tuple(w.get(f"{path}.bias") for path in paths)
        return ops.norm_qkv(h, w[norm], weights, biases, eps=self.config.eps, activations=self.activations)

    def _add_projection(self, h: jax.Array, x: jax.Array, w: LayerWeights, path: str) -> jax.Array:
        return ops.linear_residual(x, w[path], h, w.get(f"{path}.bias"), activations=self.activations)


def _route(scores: jax.Array, experts: Experts) -> tuple[jax.Array, jax.Array]:
    """Each expert's rank and its share of the result, both [T, E]. The lowest index wins a tie."""
    index, own, other = jnp.arange(experts.count), scores[:, :, None], scores[:, None, :]
    ahead = (other > own) | ((other == own) & (index < index[:, None]))
    # Fused with each other, these reductions do not compile for a GPU.
    ranks, top = jax.lax.optimization_barrier((ahead.sum(-1), scores.max(-1, keepdims=True)))
    odds = jnp.exp(scores - top)
    counted = jnp.where(ranks < experts.top_k, odds, 0) if experts.normalize else odds
    total = jax.lax.optimization_barrier(counted.sum(-1, keepdims=True))
    return ranks, jax.lax.optimization_barrier(odds / total)
