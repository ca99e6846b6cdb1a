"""Checks on index values, run on the host before anything is written. A manifest names them."""

from collections.abc import Callable

from quiree.runtime.dtypes import HostArray
from quiree.runtime.errors import ArgumentError

Limits = dict[str, int | str]


def indices_below(indices: HostArray, *, name: str, count: int, of: str) -> None:
    if indices.ndim == 0 and 0 <= int(indices) < count:
        return
    outside = ((indices < 0) | (indices >= count)).ravel()
    if outside.any():
        first = int(outside.argmax())
        where = f" at position {first}" if indices.ndim else ""
        raise ArgumentError(
            f"{name} is {indices.flat[first]}{where}; expected 0 to {count - 1}, "
            f"since the count of {of} is {count}"
        )


GUARDS: dict[str, Callable[..., None]] = {guard.__name__: guard for guard in (indices_below,)}
