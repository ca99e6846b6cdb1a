"""Rewrites the StableHLO operations that IREE gets silently wrong, or can't compile for a variant."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from iree.compiler import ir

from quiree.compiler.stablehlo import Editor, dimension_numbers, producer, spec_of
from quiree.runtime.dtypes import BF16, F16, F32, FP8, is_float
from quiree.runtime.errors import CompileError
from quiree.targets.variant import Variant


def repair(editor: Editor, variant: Variant) -> None:
    for gather in editor.operations("stablehlo.gather"):
        _clamp_gather(editor, gather)
    for scatter in editor.operations("stablehlo.scatter"):
        _drop_stray_updates(editor, scatter)
    for convert in editor.operations("stablehlo.convert"):
        if spec_of(convert.result).dtype == FP8:
            convert.operands[0] = editor.call("fp8", _before_fp8_cast, convert.operands, convert)[0]
    if variant.backend == "spirv":
        for dot in editor.operations("stablehlo.dot_general"):
            _widen_dot(editor, dot)
    editor.inline()


def _limits(indices: jax.Array, axis: int, highest: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """The indices with their vector axis last, and the largest valid start along it."""
    vectors = indices[..., None] if axis == indices.ndim else jnp.moveaxis(indices, axis, -1)
    bounds = [min(bound, int(jnp.iinfo(indices.dtype).max)) for bound in highest]
    if len(set(bounds)) == 1:
        return vectors, jnp.asarray(bounds[0], indices.dtype)
    return vectors, jnp.asarray(bounds, indices.dtype)


def _restore(vectors: jax.Array, axis: int, like: jax.Array) -> jax.Array:
    return vectors[..., 0] if axis == like.ndim else jnp.moveaxis(vectors, -1, axis)


def _clamp_gather(editor: Editor, gather: Any) -> None:
    """StableHLO clamps each start so that the slice fits. IREE reads wherever it points."""
    numbers, sizes = (
        dimension_numbers(gather.attributes["dimension_numbers"]),
        list(gather.attributes["slice_sizes"]),
    )
    shape, (axis,) = gather.operands[0].type.shape, numbers.get("index_vector_dim", [0])
    highest = tuple(shape[dim] - sizes[dim] for dim in numbers.get("start_index_map", []))

    def clamp(indices: jax.Array) -> jax.Array:
        vectors, bounds = _limits(indices, axis, highest)
        return _restore(jnp.minimum(jnp.maximum(vectors, 0), bounds), axis, indices)

    if highest:
        gather.operands[1] = editor.call(("gather", axis, highest), clamp, [gather.operands[1]], gather)[0]


class _Scatter:
    """The geometry of a scatter, and two ways to make its stray updates harmless."""

    def __init__(self, operation: Any) -> None:
        numbers = dimension_numbers(operation.attributes["scatter_dimension_numbers"])
        self.shape, updates = tuple(operation.operands[0].type.shape), operation.operands[2].type.shape
        self.window_axes = numbers.get("update_window_dims", [])
        self.indexed = numbers.get("scatter_dims_to_operand_dims", [])
        (self.axis,) = numbers.get("index_vector_dim", [0])
        self.is_batched = "input_batching_dims" in numbers
        absent = numbers.get("inserted_window_dims", []) + numbers.get("input_batching_dims", [])
        sizes = iter(updates[axis] for axis in self.window_axes)
        self.window = [1 if dim in absent else next(sizes) for dim in range(len(self.shape))]
        self.key = (str(numbers), self.shape, tuple(updates))

    def _valid(self, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
        highest = tuple(self.shape[dim] - self.window[dim] for dim in self.indexed)
        vectors, bounds = _limits(indices, self.axis, highest)
        return vectors, ((vectors >= 0) & (vectors <= bounds)).all(-1)

    def repeat_last_valid(
        self, operand: jax.Array, indices: jax.Array, updates: jax.Array
    ) -> tuple[jax.Array, ...]:
        """Stray updates repeat the last valid one, or with none, write back what is there."""
        vectors, valid = self._valid(indices)
        window_last = range(updates.ndim - len(self.window_axes), updates.ndim)
        windows = jnp.moveaxis(updates, self.window_axes, window_last)
        flat, rows, valid = (
            vectors.reshape(valid.size, -1),
            windows.reshape(valid.size, -1),
            valid.reshape(-1, 1),
        )
        last = jnp.where(valid[:, 0], jnp.arange(valid.size), 0).max()
        present = jax.lax.slice(operand, [0] * operand.ndim, self.window).reshape(-1)
        flat = jnp.where(valid, flat, jnp.where(valid.any(), flat[last], 0))
        rows = jnp.where(valid, rows, jnp.where(valid.any(), rows[last], present))
        windows = jnp.moveaxis(rows.reshape(windows.shape), window_last, self.window_axes)
        return _restore(flat.reshape(vectors.shape), self.axis, indices), windows

    def divert_to_padding(self, operand: jax.Array, indices: jax.Array) -> tuple[jax.Array, ...]:
        """Stray updates go to padding after the end of the first indexed axis."""
        vectors, valid = self._valid(indices)
        dim = self.indexed[0]
        spare = jnp.where(jnp.arange(len(self.indexed)) == 0, self.shape[dim], 0)
        padding = [(0, self.window[dim] * (axis == dim)) for axis in range(operand.ndim)]
        diverted = jnp.where(valid[..., None], vectors.astype(jnp.int32), spare)
        return jnp.pad(operand, padding), _restore(diverted, self.axis, indices)


def _drop_stray_updates(editor: Editor, scatter: Any) -> None:
    """StableHLO skips an update that does not fit. IREE writes wherever it points."""
    if len(scatter.results) != 1:
        raise CompileError("a scatter into several arrays at once is not supported; update each by itself")
    geometry, body = _Scatter(scatter), scatter.regions[0].blocks[0]
    if not geometry.indexed or 0 in scatter.operands[2].type.shape:
        return
    scatter.attributes["indices_are_sorted"] = ir.BoolAttr.get(False)
    if (
        len(body.operations) == 1
        and body.operations[0].operands[0] == body.arguments[1]
        and not geometry.is_batched
    ):
        scatter.operands[1], scatter.operands[2] = editor.call(
            geometry.key, geometry.repeat_last_valid, scatter.operands, scatter
        )
        return
    operands = editor.call(geometry.key, geometry.divert_to_padding, list(scatter.operands)[:2], scatter)
    scatter.operands[0], scatter.operands[1] = operands
    crop = functools.partial(
        jax.lax.slice, start_indices=[0] * len(geometry.shape), limit_indices=geometry.shape
    )
    _retype_result(editor, scatter, operands[0].type, ("crop", geometry.shape), crop)


def _retype_result(editor: Editor, operation: Any, new_type: Any, key: Any, restore: Any) -> None:
    """Gives an operation's result a new type, and its users `restore` of it."""
    operation.result.set_type(new_type)
    (restored,) = editor.call(key, restore, [operation.result], operation)
    producer(restored).move_after(operation)  # type: ignore[union-attr]
    operation.result.replace_all_uses_except(restored, producer(restored))


def _before_fp8_cast(values: jax.Array) -> jax.Array:
    """IREE gives zero where a subnormal should round up to the smallest normal."""
    if not is_float(values.dtype):
        return values
    smallest_normal, magnitude = 2.0**-6, jnp.abs(values)
    rounds_up = (magnitude >= smallest_normal - 2.0**-10) & (magnitude < smallest_normal)
    return jnp.where(
        rounds_up, jnp.where(values < 0, -smallest_normal, smallest_normal).astype(values.dtype), values
    )


def _widen_dot(editor: Editor, dot: Any) -> None:
    """Under SPIR-V, a matmul that reads or writes 16-bit floats does not compile."""

    def convert(values: jax.Array, dtype: Any) -> Any:
        return jax.lax.optimization_barrier(jax.lax.optimization_barrier(values).astype(dtype))

    for position, operand in enumerate(list(dot.operands)):
        if spec_of(operand).dtype in (BF16, F16):
            dot.operands[position] = editor.call(
                "widen", functools.partial(convert, dtype=F32), [operand], dot
            )[0]
    result = spec_of(dot.result)
    if result.dtype in (BF16, F16):
        wide = ir.RankedTensorType.get(result.shape, ir.F32Type.get())
        _retype_result(editor, dot, wide, result.dtype, functools.partial(convert, dtype=result.dtype))
