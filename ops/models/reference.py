"""A decoder's right answers for one sequence, in float64 NumPy, and how far rounding may move them.

Values have a first axis of runs. Run 0 is exact. The others round each op's result to the model's dtype,
and quantize what the model quantizes. How much of that error reaches the logits is a matter of chance,
so each of them rounds on a grid of its own.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from quiree.ops.activations import reference_silu
from quiree.ops.affine import AFFINE_LINEAR, reference_rows
from quiree.ops.attention_contiguous import FLASH_ATTENTION
from quiree.ops.dense import LINEAR
from quiree.ops.kv_quantization import reference_decode, reference_quantize
from quiree.ops.models.config import Config, Experts, Layer
from quiree.ops.models.weights import DOWNS, GATES, UPS, LayerWeights, Weights
from quiree.ops.norms import reference_norm
from quiree.runtime.dtypes import F32, DType, HostArray
from quiree.runtime.quantized import AffineWeight, QuantizedKV, check_kv_format

_GRIDS = np.array([1.0, 0.87, 0.76, 0.66])
_DENSE_ROWS = 1024
# Router scores this many times their own error apart may come out in either order.
_NEAR_TIE = 4


@dataclass(frozen=True)
class Reference:
    config: Config
    weights: Weights
    dtype: DType
    kv_format: str | None = None
    activations: str | None = None

    def layers(self, tokens: HostArray) -> Iterator[HostArray]:
        """Each layer's output, [runs, T, hidden]."""
        table = self.weights.embedding
        rows = reference_rows(table, tokens) if isinstance(table, AffineWeight) else table[tokens]
        h = self._round(np.stack([rows.astype(np.float64)] * (1 + len(_GRIDS))))
        for layer, w in zip(self.config.layers, self.weights.layers, strict=True):
            h = self._round(h + self._attention(self._norm(h, w["input_layernorm"]), layer, w))
            x = self._norm(h, w["post_attention_layernorm"])
            h = self._round(h + (self._experts(x, layer.experts, w) if layer.experts else self._mlp(x, w)))
            yield h

    def logits(self, h: HostArray) -> HostArray:
        return self._linear(self._norm(h, self.weights.norm), {"head": self.weights.head}, "head")

    def _attention(self, x: HostArray, layer: Layer, w: LayerWeights) -> HostArray:
        runs, tokens, _ = x.shape
        q, k, v = (
            self._linear(x, w, f"self_attn.{name}_proj").reshape(runs, tokens, -1, self.config.head_dim)
            for name in "qkv"
        )
        if self.config.qk_norm:
            q, k = self._norm(q, w["self_attn.q_norm"]), self._norm(k, w["self_attn.k_norm"])
        heads = (part.swapaxes(1, 2) for part in (self._rotate(q), *map(self._cached, (self._rotate(k), v))))
        attended = FLASH_ATTENTION.reference(*heads, sliding_window=layer.window).swapaxes(1, 2)
        return self._linear(self._round(attended.reshape(runs, tokens, -1)), w, "self_attn.o_proj")

    def _rotate(self, x: HostArray) -> HostArray:
        cos, sin = self.config.rotary.tables(x.shape[1], x.shape[-1])
        real, imaginary = np.split(x, 2, axis=-1)
        turned = (real + 1j * imaginary) * (cos + 1j * sin)[:, None]
        return self._round(np.concatenate([turned.real, turned.imag], axis=-1))

    def _cached(self, x: HostArray) -> HostArray:
        if self.kv_format is None:
            return x
        group_size = check_kv_format(self.kv_format, None)
        parts = [
            part.choices[0] for part in reference_quantize(x[1:].astype(F32), self.kv_format, group_size)
        ]
        stored = QuantizedKV(*parts, format=self.kv_format)
        return np.concatenate([x[:1], reference_decode(stored, np.s_[:])])

    def _mlp(self, x: HostArray, w: LayerWeights) -> HostArray:
        gated = reference_silu(self._linear(x, w, "mlp.gate_proj")) * self._linear(x, w, "mlp.up_proj")
        return self._linear(self._round(gated), w, "mlp.down_proj")

    def _experts(self, x: HostArray, experts: Experts, w: LayerWeights) -> HostArray:
        scores = _times(x, w["mlp.gate"])
        # The last run loses every near tie, since a device may lose any of them.
        error = np.sqrt(np.mean((scores[1] - scores[0]) ** 2, axis=-1, keepdims=True))
        ranked = scores.copy()
        ranked[-1] = scores[0] - _NEAR_TIE * error * _is_top(scores[0], experts.top_k)
        chosen, odds = _is_top(ranked, experts.top_k), np.exp(scores - scores.max(axis=-1, keepdims=True))
        shares = odds / (odds * chosen if experts.normalize else odds).sum(axis=-1, keepdims=True)
        result = np.zeros_like(x)
        for expert in np.flatnonzero(chosen.any(axis=(0, 1))).tolist():
            gate, up, down = (_expert(w, path, expert) for path in (GATES, UPS, DOWNS))
            rows = chosen[..., expert]
            gated = np.zeros((*rows.shape, experts.width))
            gated[rows] = reference_silu(_times(x[rows], gate)) * _times(x[rows], up)
            result[rows] += shares[rows][:, expert, None] * _times(self._round(gated)[rows], down)
        return self._round(result)

    def _norm(self, x: HostArray, weight: HostArray) -> HostArray:
        return self._round(reference_norm(x, weight, eps=self.config.eps))

    def _linear(self, x: HostArray, w: LayerWeights, path: str) -> HostArray:
        if self.activations and isinstance(w[path], AffineWeight):
            coarse = AFFINE_LINEAR.reference(x[1:], w[path], activations=self.activations)
            product = np.concatenate([_times(x[:1], w[path]), coarse])
        else:
            product = _times(x, w[path])
        return self._round(product + np.asarray(w.get(f"{path}.bias", 0), np.float64))

    def _round(self, x: HostArray) -> HostArray:
        grids = _GRIDS.reshape(-1, *[1] * (x.ndim - 1))
        return np.concatenate([x[:1], (x[1:] * grids).astype(self.dtype).astype(np.float64) / grids])


def _times(x: HostArray, weight: Any) -> HostArray:
    rows = x.reshape(-1, x.shape[-1])
    if isinstance(weight, AffineWeight):
        product: HostArray = AFFINE_LINEAR.reference(rows, weight)
    else:
        blocks = np.split(weight, range(_DENSE_ROWS, len(weight), _DENSE_ROWS))
        product = np.concatenate([LINEAR.reference(rows, block) for block in blocks], axis=-1)
    return product.reshape(*x.shape[:-1], -1)


def _expert(w: LayerWeights, path: str, expert: int) -> Any:
    bank = w[path]
    if isinstance(bank, AffineWeight):
        return AffineWeight.unchecked([part[expert] for part in bank.arrays()], bank.static())
    return bank[:, expert] if path == DOWNS else bank[expert]


def _is_top(scores: HostArray, count: int) -> HostArray:
    return np.asarray((-scores).argsort(kind="stable").argsort() < count)
