"""What a target's variant is, and how a kernel offers itself for an op."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import jax

from quiree.ops.op import Op
from quiree.runtime.quantized import AffineWeight
from quiree.runtime.trees import Tensor
from quiree.targets.builder import Backend, Buffer, Index, as_index, clamp
from quiree.targets.builder.matrices import MatrixUnit

if TYPE_CHECKING:
    from quiree.targets.tuning import Table

Kernel = Callable[..., Any]
_Function = TypeVar("_Function", bound=Kernel)

_kernels: dict[tuple[str, str], Kernel] = {}


class DeclinedError(Exception):
    """A kernel does not take this call. The message says why, and `quiree inspect` shows it."""


class SlowerError(DeclinedError):
    """The next kernel is much slower, so `quiree inspect` shows the message even where that one is taken."""


class Layout(Protocol):
    """How a variant's kernels want an `AffineWeight`: as one array. Both ways are JAX functions."""

    @property
    def name(self) -> str: ...

    def tensor(self, like: AffineWeight) -> Tensor: ...

    def pack(self, weight: AffineWeight) -> jax.Array: ...

    def unpack(self, data: jax.Array, like: AffineWeight) -> AffineWeight: ...


@dataclass(frozen=True, kw_only=True)
class Variant:
    """One way to compile for a target, such as `cpu:avx512`."""

    name: str
    # Device features, as `runtime.hardware` names them.
    requires: tuple[str, ...]
    flags: tuple[str, ...]
    backend: Backend
    # Packages under `quiree.targets`, in the order in which their kernels are asked.
    kernel_packages: tuple[str, ...]
    # The compilers that its kernels use besides IREE, with their versions.
    tools: tuple[str, ...] = ()
    layout: Layout | None = None
    matrices: MatrixUnit | None = None
    # Whether its functions may take fences, and so return before the device is done.
    takes_fences: bool = False
    tuning: "Table | None" = None

    @property
    def target(self) -> str:
        return self.name.partition(":")[0]

    def import_kernels(self) -> None:
        for package in self.kernel_packages:
            _import_all(package)

    def kernels(self, op: str) -> list[Kernel]:
        self.import_kernels()
        return [_kernels[key] for package in self.kernel_packages if (key := (package, op)) in _kernels]


@dataclass(frozen=True)
class Site:
    """Where an op is called.

    `live` is an int32 [1] array: how many of the `bucket` rows hold tokens. Without it, all do.
    A kernel may skip the others, and their results may be anything.
    """

    variant: Variant
    live: jax.Array | None = None
    bucket: int = 1

    def live_rows(self, live: Buffer | None, rows: int) -> Index:
        """Inside a kernel that was given `self.live`: how many of its `rows` count."""
        return rows if live is None else as_index(clamp(live[0], 0, self.bucket)) * (rows // self.bucket)


def kernel(op: Op) -> Callable[[_Function], _Function]:
    """Offers `function(site, *operands, **options)` for `op` to the variants that use its package.

    It is a JAX function with the results of the op's definition, usually around `builder.launch`.
    Where the variant has a layout, each `AffineWeight` comes as a `PackedWeight`.
    """

    def register(function: _Function) -> _Function:
        _kernels[function.__module__.split(".")[2], op.name] = function
        return function

    return register


@functools.cache
def _import_all(package: str) -> None:
    parent = importlib.import_module(f"quiree.targets.{package}")
    for module in pkgutil.iter_modules(parent.__path__):
        importlib.import_module(f"{parent.__name__}.{module.name}")
