"""The structure of arguments and results, as a bundle records it. Leaves come in JAX's order."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any, TypeGuard, Union

import msgspec

from quiree.runtime.checks import check_dtype, check_static
from quiree.runtime.dtypes import SHORT_NAMES, DType, parse_dtype
from quiree.runtime.errors import ArgumentError
from quiree.runtime.quantized import RECORDS, AffineWeight, Format, Quantized


class Tensor(msgspec.Struct, frozen=True, tag="tensor"):
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    element: str

    @classmethod
    def of(cls, shape: Iterable[int], dtype: object) -> "Tensor":
        return cls(tuple(map(int, shape)), SHORT_NAMES[parse_dtype(dtype)])

    @property
    def dtype(self) -> DType:
        return parse_dtype(self.element)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def with_rows(self, rows: int) -> "Tensor":
        return Tensor((rows, *self.shape[1:]), self.element)

    def __str__(self) -> str:
        return f"{self.element}[{','.join(map(str, self.shape))}]"


class Record(msgspec.Struct, frozen=True, tag="record"):
    """An `AffineWeight` or its like."""

    kind: str
    items: tuple["Tree", ...]
    static: Format


class Items(msgspec.Struct, frozen=True, tag="items"):
    """A tuple or list, or with `keys`, a dict."""

    items: tuple["Tree", ...]
    keys: tuple[str, ...] | None = None


Tree = Union[Tensor, Record, Items, None]  # noqa: UP007  The structs above refer to it by name.


def is_affine(tree: Tree) -> TypeGuard[Record]:
    return isinstance(tree, Record) and tree.kind == AffineWeight.__name__


def _keys(mapping: dict[str, Any]) -> list[str]:
    return list(mapping) if isinstance(mapping, OrderedDict) else sorted(mapping)


def children(value: Any, name: str) -> list[tuple[str, Any]] | None:
    """The named parts of a container, or None for a leaf."""
    if isinstance(value, Quantized):
        return [(f"{name}.{field}", getattr(value, field)) for field in value.ARRAYS]
    if isinstance(value, dict):
        if not all(isinstance(key, str) for key in value):
            raise ArgumentError(f"{name} has keys {list(value)}; expected strings")
        return [(f"{name}[{key!r}]", value[key]) for key in _keys(value)]
    if isinstance(value, tuple | list):
        return [(f"{name}[{index}]", item) for index, item in enumerate(value)]
    return [] if value is None else None


def with_parts(container: Any, parts: list[Any]) -> Any:
    """A container like this one, around new `children`."""
    if isinstance(container, Quantized):
        return container.unchecked(parts, container.static())
    if isinstance(container, dict):
        return (OrderedDict if isinstance(container, OrderedDict) else dict)(
            zip(_keys(container), parts, strict=True)
        )
    return container and getattr(container, "_make", type(container))(parts)


def map_leaves(change: Callable[[Any, str], Any], value: Any, name: str, whole: type | None = None) -> Any:
    """`change` gets each leaf and its name. A container of the type `whole` counts as a leaf."""
    parts = None if whole and isinstance(value, whole) else children(value, name)
    if parts is None:
        return change(value, name)
    return with_parts(value, [map_leaves(change, part, part_name, whole) for part_name, part in parts])


def describe(value: Any, name: str = "value") -> Tree:
    """The structure of arrays nested in tuples, lists, dicts and quantized records."""
    if value is None:
        return None
    parts = children(value, name)
    if parts is None:
        dtype = check_dtype(name, value, *SHORT_NAMES)
        return Tensor.of(check_static(name, value), dtype)
    items = tuple(describe(part, part_name) for part_name, part in parts)
    if isinstance(value, Quantized):
        kind = next(kind for kind, record in RECORDS.items() if isinstance(value, record))
        return Record(kind, items, value.static())
    return Items(items, tuple(_keys(value)) if isinstance(value, dict) else None)


def named_leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    parts = children(value, name)
    if parts is None:
        yield name, value
    for part_name, part in parts or ():
        yield from named_leaves(part, part_name)


def leaves(value: Any) -> list[Any]:
    return [leaf for _, leaf in named_leaves(value, "value")]


def build(tree: Tree, make_leaf: Callable[[Tensor], Any]) -> Any:
    """A value of this structure. `make_leaf` is called for each tensor in turn."""
    if tree is None:
        return None
    if isinstance(tree, Tensor):
        return make_leaf(tree)
    items = tuple(build(item, make_leaf) for item in tree.items)
    if isinstance(tree, Record):
        return RECORDS[tree.kind].unchecked(items, tree.static)
    return items if tree.keys is None else dict(zip(tree.keys, items, strict=True))


def unflatten(tree: Tree, values: Iterable[Any]) -> Any:
    remaining = iter(values)
    return build(tree, lambda _: next(remaining))


def stand_in(tree: Tree) -> Any:
    """A value of this structure, whose leaves are the tensors themselves."""
    return build(tree, lambda tensor: tensor)


def tensors(tree: Tree) -> list[Tensor]:
    return leaves(stand_in(tree))


def records_and_tensors(tree: Tree, name: str) -> Iterator[tuple[str, Record | Tensor]]:
    """The named parts of a structure, with each quantized record left whole."""
    if isinstance(tree, Items):
        for key, item in zip(tree.keys or range(len(tree.items)), tree.items, strict=True):
            yield from records_and_tensors(item, f"{name}[{key!r}]")
    elif tree is not None:
        yield name, tree


def show(tree: Tree) -> str:
    if tree is None or isinstance(tree, Tensor):
        return str(tree)
    parts = [show(item) for item in tree.items]
    if isinstance(tree, Record):
        return f"{tree.kind}({', '.join(parts + [f'{key}={value}' for key, value in tree.static.items()])})"
    if tree.keys is None:
        if len(parts) > 3:  # As a model's layers are.
            runs = [(part, len(list(run))) for part, run in itertools.groupby(parts)]
            parts = [part if count == 1 else f"{count} x {part}" for part, count in runs]
        return f"({', '.join(parts)})"
    return "{" + ", ".join(f"{key!r}: {part}" for key, part in zip(tree.keys, parts, strict=True)) + "}"
