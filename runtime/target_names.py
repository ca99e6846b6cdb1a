"""The variants' names, so that the runtime alone can tell a misspelt one from one that a bundle lacks."""

import re

from quiree.runtime.errors import ArgumentError, unknown_name

VARIANT_NAMES = (
    "cpu:avx512-bf16", "cpu:avx512", "cpu:x86-64-v3", "cpu:x86-64-v2", "cpu:aarch64-dotprod", "cpu:aarch64",
    "vulkan:coopmat", "vulkan:coopmat-amd", "vulkan",
    "cuda:sm_90", "cuda:sm_89", "cuda:sm_80",
    "tpu:v6e", "tpu:v5e", "tpu:v5p", "tpu:v7",
    "metal",
    "rocm:gfx950", "rocm:gfx942", "rocm:gfx90a", "rocm:gfx1201", "rocm:gfx1100",
)  # fmt: skip

# The variant named `vulkan`, alone. That name asks for the target's other variants too.
PLAIN_VULKAN = "vulkan:plain"

_SYNONYMS = {"hip": "rocm", "llvm-cpu": "cpu", "avx2": "x86-64-v3", "arm64": "aarch64"}


def _unpunctuated(name: str) -> str:
    return re.sub("[-_]", "", name)


_SPELLINGS = {_unpunctuated(name): name for name in VARIANT_NAMES}


def usual_name(text: str) -> str:
    """Takes any case, `sm90` for `sm_90`, and synonyms. Other names come back in lower case."""
    name = ":".join(_SYNONYMS.get(part, part) for part in text.lower().split(":"))
    return _SPELLINGS.get(_unpunctuated(name), name)


def unknown_variant(name: str) -> ArgumentError:
    target, _, variant = name.partition(":")
    if re.fullmatch("[0-9]", variant):  # As PyTorch writes a device.
        return ArgumentError(f"unknown target {name!r}; for device {variant}, write {target}://{variant}")
    known = [known for known in (*VARIANT_NAMES, PLAIN_VULKAN) if known.startswith(f"{target}:")]
    return unknown_name("target", name, [target, *known])
