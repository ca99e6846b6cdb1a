"""Cooperative matrices made of ordinary loads and sums, for a Vulkan device that has none."""

from dataclasses import dataclass

from quiree.runtime.dtypes import F16, I32, U32
from quiree.targets import builder as b
from quiree.targets.builder.matrices import QUAD, MatrixUnit


def _factors(quad, sums):
    """The f16 or int8 values in four words."""
    words = [quad[at] for at in range(QUAD)]
    if sums == I32:
        return b.stack([word << shift >> 24 for word in words for shift in (24, 16, 8, 0)])
    return b.stack([b.widen(word.bitcast(U32) << shift >> 16, F16) for word in words for shift in (16, 0)])


@dataclass(frozen=True)
class EmulatedUnit(MatrixUnit):
    """Each thread holds a few neighbouring sums of one row. A factor stays in scratch until it is used."""

    requires, required_subgroup_size = (), None

    @property
    def _held(self):
        return self.side**2 // self.subgroup_size

    def _corner(self):
        first = b.thread() % self.subgroup_size * self._held
        return first // self.side, first % self.side

    def zeros(self, sums):
        return b.constant(0, sums, self._held)

    def load(self, place, sums, role):
        return place

    def multiply_add(self, left, right, sums):
        (row, column), total = self._corner(), b.Variable(sums)

        def read(place, number, word):
            return _factors(place.scratch.load(place.at + number * place.pitch + word, QUAD), sums.dtype)

        for held in b.loop(self._held):
            dot = sum(
                (read(left, row, word) * read(right, column + held, word)).sum()
                for word in range(0, self.words(sums.dtype), QUAD)
            )
            total.set(b.where(b.constant(range(self._held), I32).equals(held), total + dot, total))
        return total.get()

    def store(self, place, sums):
        row, column = self._corner()
        place.scratch.store(place.at + row * place.pitch + column, sums.bitcast(I32))
