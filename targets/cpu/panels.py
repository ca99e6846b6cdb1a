"""The CPU's layout of an affine weight: panels in which each lane of a vector belongs to one row."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from quiree.runtime.quantized import AffineWeight


@dataclass(frozen=True)
class Panels:
    """uint32 [matrices, panels, groups, vectors, lanes], so that a core reads one sequential stream.

    A group's vectors are `bits` for each 32 codes, then its scales and offsets. Byte c of those
    `bits` words is the bit stream of codes 8c to 8c + 7, so one shift and mask yields four codes.
    """

    lanes: int

    @property
    def name(self) -> str:
        return f"panels{self.lanes}"

    def pack(self, weight: AffineWeight) -> jax.Array:
        bits, groups = weight.bits, weight.k // weight.group_size
        order = [bits * byte + word for word in range(bits) for byte in range(4)]
        codes = _reorder_bytes(weight.packed.reshape(-1, bits), order)
        codes = self._to_panels(codes.reshape(weight.matrices, weight.n, groups, -1))
        terms = jnp.stack([weight.scales, weight.offsets], -1).reshape(weight.matrices, weight.n, groups, 2)
        words = _as_words(self._to_panels(terms).reshape(*codes.shape[:3], -1))
        return jnp.concatenate([codes, words.reshape(*codes.shape[:3], -1, self.lanes)], 3)

    def unpack(self, data: jax.Array, like: AffineWeight) -> AffineWeight:
        bits, split = like.bits, like.group_size * like.bits // 32
        order = [4 * word + byte for byte in range(4) for word in range(bits)]
        codes = self._from_panels(data[:, :, :, :split], like.n).reshape(-1, bits)
        terms = _from_words(data[:, :, :, split:], like.scales.dtype).reshape(*data.shape[:3], 2, self.lanes)
        terms = self._from_panels(terms, like.n).reshape(*like.scales.shape, 2)
        arrays = _reorder_bytes(codes, order).reshape(like.packed.shape), terms[..., 0], terms[..., 1]
        return AffineWeight.unchecked(arrays, like.static())

    def _to_panels(self, rows: jax.Array) -> jax.Array:
        padded = jnp.pad(rows, [(0, 0), (0, -rows.shape[1] % self.lanes), (0, 0), (0, 0)])
        return jnp.moveaxis(padded.reshape(len(rows), -1, self.lanes, *rows.shape[2:]), 2, -1)

    def _from_panels(self, panels: jax.Array, n: int) -> jax.Array:
        return jnp.moveaxis(panels, -1, 2).reshape(len(panels), -1, *panels.shape[2:4])[:, :n]


def _reorder_bytes(words: jax.Array, order: list[int]) -> jax.Array:
    """Byte i of each row of the result is byte `order[i]` of that row of `words`."""
    column = jnp.arange(words.shape[1])
    result = jnp.zeros_like(words)
    for position, source in enumerate(order):
        byte = words[:, source // 4, None] >> 8 * (source % 4) & 255
        result |= jnp.where(column == position // 4, byte << 8 * (position % 4), 0)
    return result


def _as_words(floats: jax.Array) -> jax.Array:
    if floats.dtype.itemsize == 4:
        return jax.lax.bitcast_convert_type(floats, np.uint32)
    halves = (
        jax.lax.bitcast_convert_type(floats, np.uint16).astype(np.uint32).reshape(*floats.shape[:-1], -1, 2)
    )
    return halves[..., 0] | halves[..., 1] << 16


def _from_words(words: jax.Array, dtype: np.dtype[np.generic]) -> jax.Array:
    if dtype.itemsize == 2:
        words = (words[..., None] >> 16 * jnp.arange(2, dtype=np.uint32)).astype(np.uint16)
    return jax.lax.bitcast_convert_type(words, dtype)
