"""The limits on what users bring. `docs/limits.md` lists them."""

from quiree.runtime.errors import ArgumentError
from quiree.runtime.trees import Tensor

MAX_BUCKETS = 32
MAX_ENTRIES = 10_000
MAX_LAYERS = 1024
MAX_CONTEXT = 1 << 22
MAX_SEQUENCES = 4096


def check_count(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ArgumentError(f"there are {count} {what}; the limit is {limit}")


def check_size(name: str, tensor: Tensor) -> None:
    """Kernels index with 32 bits, and a Vulkan binding spans less than 4 GiB."""
    if tensor.size >= 2**31 or tensor.nbytes >= 2**32:
        raise ArgumentError(f"{name} is {tensor}; a tensor must have under 2**31 elements and under 4 GiB")
