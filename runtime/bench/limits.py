"""Probes of what a device can do at most. They are timed in the same turns as each case."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from quiree.runtime.bench.timing import COLD_BYTES, Contestant, cores
from quiree.runtime.bench.trials import Trial
from quiree.runtime.bundle import Bundle
from quiree.runtime.devices import Device, Host
from quiree.runtime.dtypes import F32, I32
from quiree.runtime.loading import open_build
from quiree.runtime.trees import tensors

# The entry of a bundle of probes that only reads. Each other one is named for its arithmetic.
READ = "read"

# 1.0 as f32 and as bf16, nearly: no arithmetic is slow on it, as some is on subnormal numbers.
_ORDINARY_WORD = 0x3F803F80
_PARTS_A_CORE = 8
_BLAS_SIZE = 1024

Probe = tuple[str, Contestant]


class Prober:
    """Uses a CPU variant's compiled probes where it has them, and otherwise what needs no compiler."""

    def __init__(self, compiled: Sequence[Bundle]) -> None:
        self._compiled = {bundle.manifest.builds[0].variant: bundle for bundle in compiled}
        self._made: Callable[[str, Device, str | None], Probe | None] = functools.cache(self._make)

    def __call__(self, trial: Trial, arithmetic: str | None) -> Probe | None:
        return self._made(trial.variant, trial.device, arithmetic)

    def _make(self, variant: str, device: Device, arithmetic: str | None) -> Probe | None:
        if variant in self._compiled:
            return _compiled_probe(self._compiled[variant], device, arithmetic or READ)
        if isinstance(device, Host):
            return _numpy_read() if arithmetic is None else _numpy_product(arithmetic, device)
        if arithmetic is None:
            return _copy(device)
        if device.is_software or not importlib.util.find_spec("torch"):
            return None
        from quiree.runtime.bench.torch_peer import gpu_peak

        return gpu_peak(device, arithmetic)


def _compiled_probe(bundle: Bundle, device: Device, name: str) -> Probe | None:
    if name not in bundle.manifest.entries:
        return None
    module, origin = (
        open_build(bundle, bundle.manifest.builds[0], device),
        bundle.manifest.entries[name].origin,
    )
    assert origin is not None
    (work,), (words,) = origin.work, tensors(module[name].signature.parameters[0].tree)
    parts, data = _PARTS_A_CORE * cores(), np.broadcast_to(np.int32(_ORDINARY_WORD), words.shape)
    call = module[name].prepare(module.put(data), module.put(np.array([parts], I32)))
    return "kernels that only read or multiply", Contestant(call, work.bytes or work.flops * parts)


def _numpy_read() -> Probe:
    parts, pool = np.array_split(np.ones(COLD_BYTES // 4, I32), cores()), ThreadPoolExecutor(cores())
    return "NumPy's max on every core", Contestant(lambda: list(pool.map(np.max, parts)), COLD_BYTES)


def _numpy_product(arithmetic: str, device: Device) -> Probe | None:
    """BLAS says nothing of the integer or bf16 instructions that a kernel may use."""
    if arithmetic not in ("f32", "f16") and (arithmetic != "bf16" or "avx512bf16" in device.features):
        return None
    first, second, product = np.random.default_rng(0).random((3, _BLAS_SIZE, _BLAS_SIZE), F32)
    return "NumPy's matmul", Contestant(lambda: np.matmul(first, second, out=product), 2 * _BLAS_SIZE**3)


def _copy(device: Device) -> Probe:
    source, target = device.allocate(COLD_BYTES), device.allocate(COLD_BYTES)
    whole, tiny = (functools.partial(device.copy, source, 0, target, 0, size) for size in (COLD_BYTES, 16))
    return "a copy on the device, counting both ways", Contestant(whole, 2 * COLD_BYTES, tiny)
