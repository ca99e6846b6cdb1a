"""What makes a JAX function an op: a mark that the compiler finds, and a way to check it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from quiree.ops.work import reads_all
from quiree.runtime import trees
from quiree.runtime.arrays import DeviceArray
from quiree.runtime.errors import ArgumentError, about
from quiree.runtime.guards import Limits
from quiree.runtime.manifest import Work
from quiree.runtime.quantized import RECORDS, Quantized

COMPOSITE_PREFIX = "quiree."

Parameters = dict[str, Any]

OPS: dict[str, "Op"] = {}


class Call(msgspec.Struct, frozen=True):
    """All that is static about one use of an op. It travels in the composite's attributes."""

    operands: trees.Items
    options: dict[str, Any]


@dataclass(frozen=True)
class Guard:
    """`check(*arrays, **limits)`, one of `runtime.guards`, must pass before the op runs."""

    check: Callable[..., None]
    arrays: tuple[Any, ...]
    limits: Limits


@dataclass(frozen=True)
class Example:
    """Arguments for an op's public function: arrays by name and in order, then static options."""

    arrays: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, eq=False)
class Op:
    """One operation. Creating it registers it for compiling, parity and the command line.

    `function` is the public name. It checks its arguments, fills in defaults and calls this object.
    `definition` and `guards` then get what it passed on, with options as they come back from JSON.
    """

    function: Callable[..., Any]
    definition: Callable[..., Any]
    # In NumPy, called like `function`. A float64 result is held to its tier, any other bit for bit.
    reference: Callable[..., Any]
    # `example(draw, **parameters)`. Its keywords are the op's parameters on the command line.
    example: Callable[..., Example]
    cases: Sequence[Parameters]
    # Run only by `quiree parity --full`.
    more_cases: Sequence[Parameters] = ()
    guards: Callable[..., Sequence[Guard]] = lambda *operands, **options: ()
    # Operands whose first axis, like that of every result, counts rows that do not affect each other.
    rows: tuple[int, ...] = ()
    # Rows affect each other, but row t of the result still belongs to row t of the first operand.
    first_operand_has_rows: bool = False
    # The operands that its first results replace in place.
    updates: tuple[int, ...] = ()
    # Called like `function`, with shapes for all but indices. The bytes of new results are added to it.
    work: Callable[..., Work] = reads_all

    def __post_init__(self) -> None:
        OPS[self.name] = self

    @property
    def name(self) -> str:
        return self.function.__name__

    def __call__(self, *operands: Any, **options: Any) -> Any:
        with about(self.name):
            if any(isinstance(leaf, DeviceArray | trees.Tensor) for leaf in trees.leaves(operands)):
                raise ArgumentError("a value that was put can only be an argument of a compiled function")
            for leaf in jax.tree.leaves(operands):
                if not isinstance(leaf, jax.core.Tracer | jax.Array | np.ndarray | np.generic):
                    kind = type(leaf)
                    raise ArgumentError(
                        f"an operand is a {kind.__module__}.{kind.__name__}; expected a JAX or NumPy array. "
                        "A function from quiree.jit also takes PyTorch's"
                    )
            for guard in self.guards(*operands, **options):
                if not any(isinstance(array, jax.core.Tracer) for array in guard.arrays):
                    guard.check(*map(np.asarray, guard.arrays), **guard.limits)
        return self._marked(msgspec.json.encode(options, order="sorted"), *operands)

    def _marked(self, encoded_options: bytes, *operands: Any) -> Any:
        options = msgspec.json.decode(encoded_options)

        @jax.custom_batching.custom_vmap
        def marked(*operands: Any) -> Any:
            tree = trees.Items(tuple(map(trees.describe, operands)))
            composite = jax.lax.composite(
                lambda *arrays, call: self.definition(*trees.unflatten(tree, arrays), **options),
                name=COMPOSITE_PREFIX + self.name,
            )
            call = msgspec.json.encode(Call(tree, options)).decode()
            # The caller may have told JAX to refuse what the definitions rely on.
            with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
                return composite(*trees.leaves(operands), call=call)

        marked.def_vmap(functools.partial(self._batched, marked))
        return marked(*operands)

    def _batched(self, marked: Callable[..., Any], size: int, mapped: list[Any], *operands: Any) -> Any:
        """A composite has no `vmap` rule. Batches of rows become more rows, and others a loop."""
        flags, (arrays, structure) = jax.tree.leaves(mapped), jax.tree.flatten(operands)
        is_rows = jax.tree.leaves(
            [jax.tree.map(lambda _, at=at: at in self.rows, operand) for at, operand in enumerate(operands)]
        )
        pairs = list(zip(arrays, flags, strict=True))
        if flags == is_rows and all(array.ndim > 2 for array, flag in pairs if flag):
            merged = [jax.lax.collapse(array, 0, 2) if flag else array for array, flag in pairs]
            results = jax.tree.map(
                lambda rows: rows.reshape(size, -1, *rows.shape[1:]),
                marked(*jax.tree.unflatten(structure, merged)),
            )
        else:
            results = jax.lax.map(
                lambda at: marked(
                    *jax.tree.unflatten(structure, [jnp.asarray(a)[at] if flag else a for a, flag in pairs])
                ),
                jnp.arange(size),
            )
        return results, jax.tree.map(lambda _: True, results)


def _register_pytree(record: type[Quantized]) -> None:
    keys = [jax.tree_util.GetAttrKey(name) for name in record.ARRAYS]
    jax.tree_util.register_pytree_with_keys(
        record,
        lambda value: (list(zip(keys, value.arrays(), strict=True)), tuple(value.static().items())),
        lambda static, arrays: record.unchecked(arrays, dict(static)),
    )


for _record in RECORDS.values():
    _register_pytree(_record)
