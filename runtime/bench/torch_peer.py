"""PyTorch as a peer: eager on the CPU, and replayed from a CUDA graph on a GPU."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from quiree.runtime import trees
from quiree.runtime.arrays import to_host
from quiree.runtime.bench import formulas
from quiree.runtime.bench.formulas import Form, Forms
from quiree.runtime.bench.timing import Call, Contestant, rotating
from quiree.runtime.bench.trials import Trial
from quiree.runtime.devices import Device, Host
from quiree.runtime.dtypes import BF16, F32, FP8, I8, HostArray
from quiree.runtime.quantized import AffineWeight

_GRAPH_CALLS = 16
_PEAK_SIZE = 8192
_GPU_ATTENTION = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def _counterpart(device: Device) -> torch.device | None:
    """The same hardware, whichever driver quiree reaches it through."""
    if isinstance(device, Host):
        return torch.device("cpu")
    same = [at for at in range(torch.cuda.device_count()) if torch.cuda.get_device_name(at) in device.name]
    return torch.device("cuda", same[0]) if same else None


def _tensor(array: HostArray) -> torch.Tensor:
    bits = torch.from_numpy(np.array(array, order="C").view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name))


def _array(tensor: torch.Tensor) -> HostArray:
    return to_host((tensor.int() if tensor.dtype == torch.int64 else tensor).cpu().contiguous(), "a result")


def _graph(calls: Sequence[Call]) -> Call:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for call in calls:
            call()

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    replay.keeps = calls  # type: ignore[attr-defined]  # A graph holds only the addresses of its tensors.
    return replay


def _on_gpu(calls: Sequence[Call], units: float = 1) -> Contestant:
    """Like our own kernels' time: the difference between two graphs, for each further call."""
    count = max(len(calls), _GRAPH_CALLS)
    long = [calls[at % len(calls)] for at in range(count + 1)]
    return Contestant(_graph(long), count * units, _graph(calls[:1]))


def _fp8_product(device: torch.device) -> Callable[[Any, Any], Any]:
    one = torch.ones((), device=device)
    return lambda x, weight: torch._scaled_mm(x, weight.T, one, one, out_dtype=torch.bfloat16)


def _int8_product(x: Any, weight: Any) -> Any:
    return torch._int_mm(x, weight.T)


def gpu_peak(device: Device, arithmetic: str) -> tuple[str, Contestant] | None:
    """A large product of random values. Codes are decoded to bf16, and so have its peak."""
    if (where := _counterpart(device)) is None:
        return None
    dtypes = {"f32": torch.float32, "f16": torch.float16, "int8": torch.int8, "fp8": torch.float8_e4m3fn}
    product = {"int8": _int8_product, "fp8": _fp8_product(where)}.get(arithmetic, functional.linear)
    values = torch.randn(2, _PEAK_SIZE, _PEAK_SIZE, device=where) * (30 if arithmetic == "int8" else 1)
    call = functools.partial(product, *values.to(dtypes.get(arithmetic, torch.bfloat16)))
    torch.cuda.set_device(where)
    try:
        call()
        return "PyTorch's matmul", Contestant(_graph([call] * 3), 4 * _PEAK_SIZE**3, _graph([call]))
    except RuntimeError:  # Older GPUs have no fp8.
        return None


class Torch(formulas.Library):
    name, lib = "PyTorch", torch
    silu = staticmethod(functional.silu)
    cast = staticmethod(torch.Tensor.to)
    _device: torch.device

    def __call__(self, trial: Trial) -> Mapping[str, Callable[[], Contestant]]:
        if (device := _counterpart(trial.device)) is None:
            return {}
        self._device, self._on_cpu = device, device.type == "cpu"
        if not self._on_cpu:
            torch.cuda.set_device(device)
        return super().__call__(trial)

    def contestant(self, trial: Trial, form: Form) -> Contestant:
        def put(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(put, value))
            if isinstance(value, np.ndarray):
                return _tensor(value).to(self._device)
            return None if value is None else value.clone()

        calls = [functools.partial(form.function, *values) for values in trial.sets(put, form.arguments)]
        trial.check_peer([form.arrange(_array(leaf)) for leaf in trees.leaves(calls[0]())], form.right)
        return Contestant(rotating(calls)) if self._on_cpu else _on_gpu(calls)

    def forms(self, trial: Trial) -> Forms:
        if trial.op in ("flash_attention", "ragged_paged_attention"):
            return self._attention_forms(trial)
        if trial.op not in ("linear", "affine_linear", "quantized_matmul"):
            return super().forms(trial)
        x, weight, *others = trial.arguments
        if isinstance(weight, AffineWeight):
            return {} if others or 8 % weight.bits else self._affine_forms(x, weight)
        if trial.op == "quantized_matmul":
            return self._w8a8_forms(x, weight, others[0], trial.options.get("x_q_dtype"))
        # A CPU without bf16 instructions may well be quicker on twice the bytes.
        widened = {"f32": lambda: Form(functional.linear, [x.astype(F32), weight.astype(F32)])}
        return {"" if self._on_cpu else "cuBLAS": lambda: Form(functional.linear, [x, weight])} | (
            widened if self._on_cpu and x.dtype != F32 else {}
        )

    def _affine_forms(self, x: HostArray, weight: AffineWeight) -> Forms:
        def int4() -> Form:
            codes, scales = formulas.codes_of(weight), weight.scales.astype(F32)
            # It computes `scale * (code - 8) + zero`.
            terms = np.stack([scales.T, (weight.offsets.astype(F32) + 8 * scales).T], -1).astype(BF16)
            if self._on_cpu:
                packed = torch._convert_weight_to_int4pack_for_cpu(_tensor(codes).int(), 1)
            else:
                pairs = _tensor(codes[:, 0::2] << 4 | codes[:, 1::2]).to(self._device)
                packed = torch._convert_weight_to_int4pack(pairs, 8 if weight.k % 128 == 0 else 2)
            product = torch._weight_int4pack_mm_for_cpu if self._on_cpu else torch._weight_int4pack_mm
            return Form(
                lambda x, packed, terms: product(x, packed, weight.group_size, terms),
                [x.astype(BF16), packed, terms],
            )

        def decoded() -> Form:
            values = formulas.decoded(formulas.codes_of(weight), weight.scales, weight.offsets)
            return Form(functional.linear, [x, values.astype(x.dtype)])

        forms: Forms = {"int4" if self._on_cpu else "tinygemm": int4} if weight.bits == 4 else {}
        return forms if self._on_cpu else forms | {"cuBLAS, decoded weights": decoded}

    def _w8a8_forms(self, x: HostArray, weight: HostArray, scales: HostArray, quantized: str | None) -> Forms:
        def codes_only() -> Form:
            """It neither quantizes x nor scales the result."""
            wide = x.astype(F32)
            codes = (wide * (127 / np.abs(wide).max())).astype(weight.dtype)
            product = _int8_product if weight.dtype == I8 else _fp8_product(self._device)
            return Form(product, [codes, weight], formulas.first_products(codes, weight))

        def decoded() -> Form:
            return Form(functional.linear, [x, formulas.decoded(weight, scales).astype(x.dtype)])

        prefix, kind = "" if self._on_cpu else "cuBLAS ", "fp8" if weight.dtype == FP8 else "int8"
        forms: Forms = {f"{prefix}{kind}, unscaled": codes_only} if quantized else {}
        return forms | {f"{prefix}decoded weights": decoded}

    def _attention_forms(self, trial: Trial) -> Forms:
        contiguous = functools.cache(lambda: formulas.contiguous_attention(trial))

        def attention(backend: SDPBackend | None, grouped: bool = False) -> Form:
            """When `grouped`, the heads that share keys are one head's queries."""
            (q, k, v), scale, arrange = contiguous()
            queries, keys = q.shape[2], k.shape[2]
            mask = causal_lower_right(queries, keys) if 1 < queries < keys else None
            if mask is not None and self._on_cpu:
                mask = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
            options = {"attn_mask": mask, "is_causal": 1 < queries == keys, "scale": scale}
            attend = functools.partial(
                functional.scaled_dot_product_attention,
                enable_gqa=not grouped and q.shape[1] > k.shape[1],
                **options,
            )

            def on_backend(*qkv: Any) -> Any:
                with sdpa_kernel(backend):
                    return attend(*qkv)

            q = q.reshape(*k.shape[:2], -1, q.shape[3]) if grouped else q
            return Form(attend if backend is None else on_backend, [q, k, v], arrange=arrange)

        backends: Mapping[str, SDPBackend | None] = {"": None} if self._on_cpu else _GPU_ATTENTION
        forms: Forms = {label: functools.partial(attention, backend) for label, backend in backends.items()}
        q = trial.arguments[0]
        decodes = q.shape[2] == 1 if trial.op == "flash_attention" else len(q) == trial.arguments[-1][0]
        return forms | ({"grouped": functools.partial(attention, None, True)} if decodes else {})

    def dense(self, x: Any) -> Any:
        return x.clone(memory_format=torch.contiguous_format)

    def scatter(self, cache: Any, slots: Any, rows: Any) -> Any:
        bits = torch.uint8 if cache.itemsize == 1 else cache.dtype  # It can't index fp8.
        cache.view(bits).index_copy_(0, slots, rows.view(bits))
        return cache

    def rms_norm(self, x: Any, weight: Any, eps: float) -> Any:
        return functional.rms_norm(x, weight.shape, weight, eps)

    def embedding_lookup(self, table: Any, ids: Any, dtype: str | None) -> Any:
        rows = torch.embedding(table, ids)
        return rows.to(self._named(dtype)) if dtype else rows

    def kv_cache_append(self, cache_k: Any, cache_v: Any, new_k: Any, new_v: Any, start: int) -> Any:
        for cache, new in (cache_k, new_k), (cache_v, new_v):
            cache[:, start : start + new.shape[1]] = new
        return cache_k, cache_v
