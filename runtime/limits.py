"""The limits on what users bring. `docs/limits.md` lists them."""

from collections.abc import Mapping

from quiree.runtime.errors import ArgumentError
from quiree.runtime.trees import Tensor

MAX_BUCKETS = 32
MAX_ENTRIES = 10_000
MAX_LAYERS = 1024
MAX_CONTEXT = 1 << 22
MAX_SEQUENCES = 4096
MAX_TOP_K = 4096

# These size tables and loops before any tensor exists that `check_size` could refuse.
_PARAMETERS = {"sequences": MAX_SEQUENCES, "top_k": MAX_TOP_K} | dict.fromkeys(
    ("context", "positions", "pos_offset", "cache_len", "kv_len", "page_size", "slices"), MAX_CONTEXT
)


def check_parameters(values: Mapping[str, object]) -> None:
    """Those of an op or of a model."""
    for name, limit in _PARAMETERS.items():
        value = values.get(name)
        if isinstance(value, int) and value > limit:
            raise ArgumentError(f"{name} is {value}; the limit is {limit}")


def check_count(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ArgumentError(f"there are {count} {what}; the limit is {limit}")


def check_size(name: str, tensor: Tensor) -> None:
    """Kernels index with 32 bits, and a Vulkan binding spans less than 4 GiB."""
    if tensor.size >= 2**31 or tensor.nbytes >= 2**32:
        raise ArgumentError(f"{name} is {tensor}; a tensor must have under 2**31 elements and under 4 GiB")
