"""A CUDA architecture, and whether Triton is there to compile for its tensor cores."""

from dataclasses import dataclass
from importlib import metadata

from quiree.targets.variant import Site, SlowerError, Variant

FP8_CAPABILITY = 89
# The kernels' ABI and the compiler's stages change between Triton's releases.
_RELEASES = ("3.7.", "3.8.", "3.9.")
NO_TRITON = (
    "tensor cores need Triton 3.7 to 3.9, which is not installed; "
    "in quiree's source folder, run: pip install '.[cuda]'"
)


def _installed_triton() -> tuple[str, ...]:
    versions = [found.version for found in metadata.distributions(name="triton")][:1]
    return tuple(f"triton {version}" for version in versions if version.startswith(_RELEASES))


TRITON = _installed_triton()


@dataclass(frozen=True, kw_only=True)
class CudaVariant(Variant):
    capability: int
    # Of the largest GPU that it is meant for.
    multiprocessors: int
    # The most that a workgroup gets on every GPU that runs this variant.
    shared_bytes: int
    ptx_version: int

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90

    @property
    def has_fp8(self) -> bool:
        return self.capability >= FP8_CAPABILITY


def with_triton(site: Site) -> CudaVariant:
    assert isinstance(site.variant, CudaVariant)
    if not site.variant.tools:
        raise SlowerError(NO_TRITON)
    return site.variant
