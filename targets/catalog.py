"""Every variant that quiree compiles for, and what a target's bare name stands for."""

from collections.abc import Iterable

from quiree.runtime.devices import Device, Request, open_device
from quiree.runtime.errors import ArgumentError, TargetError
from quiree.runtime.hardware import cpu_features
from quiree.runtime.loading import device_for
from quiree.runtime.target_names import unknown_variant
from quiree.targets import cpu, cuda, metal, rocm, tpu, vulkan
from quiree.targets.variant import Variant

# Within a target, the fastest comes first.
VARIANTS: dict[str, Variant] = {
    variant.name: variant for target in (cpu, vulkan, cuda, tpu, metal, rocm) for variant in target.VARIANTS
}


def _defaults(target: str) -> list[Variant]:
    if target == "cuda":
        return [VARIANTS["cuda:sm_90"], VARIANTS["cuda:sm_80"]]
    if target == "vulkan":
        return [VARIANTS["vulkan:coopmat"], VARIANTS["vulkan"]]
    variants = [variant for variant in VARIANTS.values() if variant.target == target]
    if target == "rocm":
        try:
            architectures = open_device(target).features
        except TargetError:
            architectures = frozenset()
        own = [variant for variant in variants if architectures.issuperset(variant.requires)]
        return own or [VARIANTS["rocm:gfx942"], VARIANTS["rocm:gfx1100"]]
    if target != "cpu":
        return variants
    usable = [variant for variant in variants if cpu_features().issuperset(variant.requires)]
    if not usable:
        raise ArgumentError(f"no variant fits this CPU; name one of {', '.join(v.name for v in variants)}")
    return usable[:1]


def resolve(targets: str | Iterable[str]) -> list[Variant]:
    """The variants that these names ask for, each once, fastest first within a target."""
    chosen: set[str] = set()
    for text in targets if isinstance(targets, Iterable) and not isinstance(targets, str) else [targets]:
        request = Request.parse(text)
        if request.variant is not None and request.variant not in VARIANTS:
            raise unknown_variant(request.variant)
        chosen.update([request.variant] if request.variant else [v.name for v in _defaults(request.target)])
    if not chosen:
        raise ArgumentError("no target was given; name at least one, such as 'cpu'")
    return [variant for name, variant in VARIANTS.items() if name in chosen]


def first_that_runs(target: str) -> tuple[Variant, Device]:
    """The best of a target's default variants that this machine can run. Raises a `TargetError` if none."""
    *better, last = resolve([target])
    index = Request.parse(target).index
    for variant in better:
        try:
            return variant, device_for(variant.name, variant.requires, index)
        except TargetError:
            continue
    return last, device_for(last.name, last.requires, index)
