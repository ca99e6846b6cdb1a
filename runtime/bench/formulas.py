"""The ops as users would write them for PyTorch or JAX. A subclass gives the words in which those differ."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quiree.runtime import trees
from quiree.runtime.bench.timing import Contestant
from quiree.runtime.bench.trials import Trial
from quiree.runtime.dtypes import F32, FP8, HostArray, parse_dtype
from quiree.runtime.quantized import AffineWeight, QuantizedKV

# Enough to check a product.
_CHECKED_ROWS = 16


@dataclass(frozen=True)
class Form:
    """One way for a library to do a trial's work. What the arguments needed was done before the timing."""

    function: Callable[..., Any]
    arguments: Sequence[Any]
    # Where it was given other values: its own right result, for the first rows.
    right: HostArray | None = None
    # Puts a result into the op's own layout.
    arrange: Callable[[HostArray], HostArray] = np.asarray


Forms = dict[str, Callable[[], Form]]


def codes_of(weight: AffineWeight) -> HostArray:
    """uint8 [N, K], of a weight whose codes do not straddle bytes."""
    shifts = np.arange(0, 8, weight.bits, dtype=np.uint8)
    codes = weight.packed.view(np.uint8)[..., None] >> shifts & np.uint8(2**weight.bits - 1)
    return np.asarray(codes).reshape(weight.n, weight.k)


def decoded(codes: HostArray, scales: HostArray, offsets: HostArray | None = None) -> HostArray:
    """f32 values, where each scale belongs to a group of neighbours."""
    values = codes.astype(F32).reshape(*scales.shape, -1) * scales.astype(F32)[..., None]
    return np.reshape(values if offsets is None else values + offsets.astype(F32)[..., None], codes.shape)


def first_products(x: HostArray, weight: HostArray) -> HostArray:
    return np.asarray(x[:_CHECKED_ROWS].astype(F32) @ weight.astype(F32, copy=False).T)


def _cache_values(pages: Any, places: tuple[HostArray, HostArray]) -> HostArray:
    if not isinstance(pages, QuantizedKV):
        return np.asarray(pages[places])
    codes, scales = pages.codes[places], pages.scales[places]
    if pages.format != "int4":
        return decoded(codes.view(FP8) if pages.format == "fp8" else codes, scales)
    nibbles = np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)
    return decoded(nibbles, scales, pages.zeros[places])


def contiguous_attention(
    trial: Trial,
) -> tuple[list[HostArray], float | None, Callable[[HostArray], HostArray]]:
    """q, k and v as [sequences, heads, tokens, D], the scale, and the way back to the op's layout.

    The keys have exactly the live length, and a quantized cache becomes the values that it stands for.
    """
    options = {name: value for name, value in trial.options.items() if value is not None}
    scale, q = options.pop("scale", options.pop("sm_scale", None)), trial.arguments[0]
    if options not in ({}, {"causal": True}):
        raise NotImplementedError(f"only plain causal attention is compared, not {options}")
    if trial.op == "flash_attention":
        _, k, v, start, length = trial.arguments
        if start + q.shape[2] != length:
            raise NotImplementedError("only queries that are the last tokens are compared")
        return [q, k[:, :, :length], v[:, :, :length]], scale, lambda result: result.reshape(q.shape)
    _, pages, lengths, table, bounds, (count,) = trial.arguments
    if len({*lengths[:count]}) > 1 or {*np.diff(bounds[: count + 1])} != {len(q) / count}:
        raise NotImplementedError("only sequences of equal lengths are compared")
    page, slot = np.divmod(np.arange(lengths[0]), pages.shape[1])
    kv = _cache_values(pages, (table[:count, page], slot))
    parts = q.reshape(count, -1, *q.shape[1:]), kv[:, :, 0::2], kv[:, :, 1::2]
    arrays = [np.ascontiguousarray(part.swapaxes(1, 2), q.dtype) for part in parts]
    return arrays, scale, lambda result: result.reshape(arrays[0].shape).swapaxes(1, 2).reshape(q.shape)


class Library:
    """A rival. A method that has an op's name is that op."""

    name: str
    lib: Any
    silu: Any
    cast: Any
    dense: Any
    scatter: Any
    rms_norm: Any

    def __call__(self, trial: Trial) -> Mapping[str, Callable[[], Contestant]]:
        def make(form: Callable[[], Form]) -> Contestant:
            return self.contestant(trial, form())

        forms = self.forms(trial) if trial.op else {}
        return {
            f"{self.name} {label}".strip(): functools.partial(make, form) for label, form in forms.items()
        }

    def contestant(self, trial: Trial, form: Form) -> Contestant:
        raise NotImplementedError

    def forms(self, trial: Trial) -> Forms:
        formula, arguments = getattr(self, trial.op or "", None), trial.arguments
        if trial.op == "kv_cache_update":  # The slices come already expanded, to a cache row for each token.
            new_kv, slices, cache, (count,) = arguments
            runs = slices.T[:count][slices[1, :count].argsort()]
            slots = np.concatenate([np.arange(to, to + length) for to, _, length in runs])
            first = int(runs[0, 1])
            arguments = [new_kv[first : first + len(slots)], slots, trees.leaves(cache)]
            formula = functools.partial(self.kv_cache_update, format=getattr(cache, "format", None))
        elif trial.op in ("kv_cache_append", "qk_norm_rope"):  # The position is known on the host.
            arguments, formula = (
                arguments[:-1],
                functools.partial(getattr(self, trial.op), start=int(arguments[-1])),
            )
        if formula is None or any(isinstance(value, AffineWeight) for value in arguments):
            return {}
        return {"": lambda: Form(functools.partial(formula, **trial.options), arguments)}

    def linear(self, x: Any, weight: Any) -> Any:
        return x @ weight.T

    def fused_add_rms_norm(self, residual: Any, x: Any, weight: Any, eps: float) -> Any:
        total = residual + x
        return total, self.rms_norm(total, weight, eps)

    def residual_add(self, residual: Any, x: Any) -> Any:
        return residual + x

    def silu_mul(self, gate_up: Any) -> Any:
        dim = gate_up.shape[-1] // 2
        return self.silu(gate_up[:, :dim]) * gate_up[:, dim:]

    def split_qkv(self, x: Any, q_dim: int, kv_dim: int) -> Any:
        return [self.dense(part) for part in (x[:, :q_dim], x[:, q_dim:-kv_dim], x[:, -kv_dim:])]

    def transpose_head_to_token(self, x: Any) -> Any:
        return self.dense(x.swapaxes(0, 1))

    def qk_norm_rope(self, x: Any, weight: Any, cos: Any, sin: Any, start: int, mode: int, eps: float) -> Any:
        heads, half = (
            (x if weight is None else self.rms_norm(x, weight, eps)).swapaxes(0, 1),
            x.shape[-1] // 2,
        )
        if cos is None:
            return self.dense(heads)
        cos, sin, neighbours = cos[start : start + len(x)], sin[start : start + len(x)], mode == 3
        first, second = (
            (heads[..., 0::2], heads[..., 1::2]) if neighbours else (heads[..., :half], heads[..., half:])
        )
        pairs = self.lib.stack(
            [first * cos - second * sin, second * cos + first * sin], -1 if neighbours else -2
        )
        return self.cast(pairs.reshape(heads.shape), x.dtype)

    def argmax_rows(self, x: Any) -> Any:
        return x.argmax(-1)

    def to_fp8(self, x: Any) -> Any:
        return self.cast(x.clip(-448, 448), self.lib.float8_e4m3fn)

    def _scaled(self, x: Any, top: int) -> Any:
        scales = self.cast(self.lib.amax(abs(x), -1), self.lib.float32) / top
        return x / scales[..., None], scales

    def quantize_kv_int8(self, x: Any) -> Any:
        steps, scales = self._scaled(x, 127)
        return self.cast(steps.round(), self.lib.int8), scales

    def quantize_kv_fp8_per_token(self, x: Any) -> Any:
        steps, scales = self._scaled(x, 448)
        return self.cast(steps, self.lib.float8_e4m3fn), scales

    def quantize_kv_int4(self, x: Any, group_size: int) -> Any:
        groups = self.cast(x, self.lib.float32).reshape(*x.shape[:-1], -1, group_size)
        zeros = self.lib.amin(groups, -1)
        scales = (self.lib.amax(groups, -1) - zeros) / 15
        codes = self.cast(((groups - zeros[..., None]) / scales[..., None]).round(), self.lib.uint8)
        return (codes[..., 0::2] | codes[..., 1::2] << 4).reshape(*x.shape[:-1], -1), scales, zeros

    def quantize_tensor(self, x: Any, dtype: str) -> Any:
        return self.quantize_kv_int8(x) if dtype == "int8" else self.quantize_kv_fp8_per_token(x)

    def dequantize_kv_int8(self, codes: Any, scales: Any, dtype: str) -> Any:
        return self.cast(self.cast(codes, self.lib.float32) * scales[:, None], self._named(dtype))

    dequantize_kv_fp8_per_token = dequantize_kv_int8

    def dequantize_kv_int4(self, codes: Any, scales: Any, zeros: Any, group_size: int, dtype: str) -> Any:
        groups = self.lib.stack([codes & 15, codes >> 4], -1).reshape(len(codes), -1, group_size)
        values = groups * scales[..., None] + zeros[..., None]
        return self.cast(values, self._named(dtype)).reshape(len(codes), -1)

    def embedding_lookup(self, table: Any, ids: Any, dtype: str | None) -> Any:
        return self.cast(table[ids], self._named(dtype)) if dtype else table[ids]

    def kv_cache_update(self, new_kv: Any, slots: Any, caches: Any, format: str | None, **hints: Any) -> Any:
        if format == "int4":
            parts = self.quantize_kv_int4(new_kv, new_kv.shape[-1] // caches[1].shape[-1])
        else:
            parts = self.quantize_tensor(new_kv, format) if format else [new_kv]
        return [self.scatter(cache, slots, part) for cache, part in zip(caches, parts, strict=True)]

    def _named(self, dtype: str) -> Any:
        return getattr(self.lib, parse_dtype(dtype).name)
