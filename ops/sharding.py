"""Runs an op on each shard of a JAX mesh, through `shard_map`."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from quiree.runtime.errors import ArgumentError
from quiree.runtime.quantized import RECORDS, Quantized

# For each axis of an array, the axes of the mesh that it is split over.
Spec = Sequence[tuple[str, ...]]


@dataclass(frozen=True)
class Axis:
    """An axis of an operand. It may be split into equal shares of `count`, or with none, not at all."""

    name: str
    count: int | None = None


def check_spec(mesh: Any, option: str, pspec: Any, *axes: Axis) -> Spec:
    """The partition spec in full. With no mesh, no axis is split."""
    if (mesh is None) != (pspec is None):
        given, missing = ("mesh", option) if pspec is None else (option, "mesh")
        raise ArgumentError(f"{given} is given without {missing}; expected both or neither")
    if mesh is None:
        return [()] * len(axes)
    if not isinstance(mesh, Mesh | AbstractMesh):
        raise ArgumentError(f"mesh is a {type(mesh).__name__}; expected a jax.sharding.Mesh or AbstractMesh")
    if not isinstance(pspec, PartitionSpec) or len(pspec) > len(axes):
        described = ", ".join(axis.name for axis in axes)
        raise ArgumentError(f"{option} is {pspec!r}; expected a PartitionSpec for ({described})")
    entries = [*pspec, *[None] * (len(axes) - len(pspec))]
    spec = list(map(_names, entries))
    used = [name for names in spec for name in names]
    if len(set(used)) < len(used) or not set(used) <= set(mesh.axis_names):
        raise ArgumentError(
            f"{option} is {pspec}; expected the mesh's axes {mesh.axis_names}, each at most once"
        )
    for axis, names in zip(axes, spec, strict=True):
        shards = math.prod(mesh.shape[name] for name in names)
        if names and axis.count is None:
            splittable = " or ".join(other.name for other in axes if other.count)
            raise ArgumentError(
                f"{option} is {pspec}, which shards the {axis.name}; shard only the {splittable}"
            )
        if axis.count and axis.count % shards:
            raise ArgumentError(
                f"{option} splits the {axis.count} {axis.name} over {shards} devices; "
                f"expected a number of devices that divides {axis.count}"
            )
    return spec


def on_shards(
    function: Callable[..., Any],
    mesh: Any,
    operands: Sequence[Any],
    specs: Sequence[Spec | None],
    result: Spec,
) -> Any:
    """`function(*operands)` on each shard. A spec of None marks indices, which every shard gets whole."""
    if mesh is None:
        return function(*operands)
    # Indices on the host stay there, where the op's guards read them.
    passed = {
        at: operand
        for at, (operand, spec) in enumerate(zip(operands, specs, strict=True))
        if spec is not None or isinstance(operand, jax.core.Tracer)
    }
    layouts = {at: _layout(operand, specs[at] or ()) for at, operand in passed.items()}

    def on_one(shards: dict[int, Any]) -> Any:
        return function(*(shards.get(at, operand) for at, operand in enumerate(operands)))

    def placed(array: jax.Array, layout: PartitionSpec) -> Any:
        """`shard_map` itself moves data only along a mesh's automatic axes."""
        explicit = [tuple(name for name in _names(entry) if name in mesh.explicit_axes) for entry in layout]
        return jax.sharding.reshard(array, NamedSharding(mesh, _partition_spec(explicit)))

    def on_all(arrays: dict[int, Any]) -> Any:
        arrays = jax.tree.map(placed, arrays, layouts) if mesh.explicit_axes else arrays
        return jax.shard_map(
            on_one, mesh=mesh, in_specs=(layouts,), out_specs=_partition_spec(result), check_vma=False
        )(arrays)

    return jax.jit(on_all)(passed)


def sharded_linear(
    product: Callable[..., jax.Array],
    mesh: Any,
    spec: Spec,
    x: Any,
    operands: Sequence[Any],
    specs: Sequence[Spec | None],
) -> jax.Array:
    """`product(x, *operands)`, for a weight whose last axes [N, K] are split as `spec` says."""
    *_, outputs, inputs = spec

    def summed(x: jax.Array, *operands: Any) -> Any:
        """The shards' parts are added in f32, so the result is still rounded once."""
        return jax.lax.psum(product(x.astype(jnp.float32), *operands), inputs).astype(x.dtype)

    leading: Spec = [()] * (len(x.shape) - 1)
    result: jax.Array = on_shards(
        summed if inputs else product, mesh, [x, *operands], [[*leading, inputs], *specs], [*leading, outputs]
    )
    return result


def _names(entry: Any) -> tuple[str, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _partition_spec(spec: Spec) -> PartitionSpec:
    """Without its trailing whole axes, it also fits the scales of a cache, which lack the last."""
    length = max((axis + 1 for axis, names in enumerate(spec) if names), default=0)
    return PartitionSpec(*(names or None for names in spec[:length]))


def _layout(operand: Any, spec: Spec) -> Any:
    return jax.tree.map(lambda _: _partition_spec(spec), operand)


def _register_for_export(record: type[Quantized]) -> None:
    """So that an artifact that takes one can be sent to the hosts of a mesh."""
    jax.export.register_pytree_node_serialization(
        record,
        serialized_name=f"quiree.{record.__name__}",
        serialize_auxdata=lambda static: json.dumps(dict(static)).encode(),
        deserialize_auxdata=lambda content: tuple(json.loads(content).items()),
    )


for _record in RECORDS.values():
    _register_for_export(_record)
