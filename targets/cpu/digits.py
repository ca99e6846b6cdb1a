"""Rounds activations to integers, group by group, so that codes can multiply them exactly."""

import functools
import math
import operator
from dataclasses import dataclass

from quiree.runtime.dtypes import F32, I32
from quiree.targets import builder as b
from quiree.targets.common.kv_formats import step_for
from quiree.targets.cpu.matmul import LoadRow, Rows

# Two signed bytes reach this. Steps of 1/32512 of a group's largest value are within f32's tier.
FULL, INT8 = 127 * 256, 127

# Adding this leaves the nearest integer, ties to even, in a float's low bits.
_ROUNDER = 1.5 * 2**23


@dataclass(frozen=True)
class Digits:
    """Each group of each row is a record: its digits, lowest first, then its step and its sum as floats.

    Records lie group by group, so a tile reads them in order. A word holds the `32 / width` values
    that one lane of a dot product takes, which are `width` apart within a run of 32.
    """

    k: int
    group_size: int
    top: int
    width: int
    # For `dots.crossed`: a record ends with minus the sum of the products of its even and its odd words.
    crossed: bool = False

    @property
    def count(self) -> int:
        return 2 if self.top >= 2 ** (self.width - 1) else 1

    @property
    def steps(self) -> int:
        """The words of one digit of a group."""
        return self.group_size * self.width // 32

    @property
    def record_words(self) -> int:
        return self.count * self.steps + 2 + self.crossed

    def words(self, rows: int) -> int:
        return self.k // self.group_size * rows * self.record_words

    def record(self, rows: Rows, position: b.Index, group: b.Index) -> b.Index:
        return (group * rows.capacity + position) * self.record_words

    def step_and_sum(self, rows: Rows, record: b.Index) -> list[b.Value]:
        return [rows.words[record + self.count * self.steps + field].bitcast(F32) for field in range(2)]

    def cross_term(self, rows: Rows, record: b.Index) -> b.Value:
        return rows.words[record + self.record_words - 1]

    def prepare(self, load: LoadRow, rows: Rows, position: b.Index) -> None:
        depth = 32 // self.width
        for group in b.loop(self.k // self.group_size):
            starts = range(0, self.group_size, self.width)
            runs = [load(group * self.group_size + start, self.width, None) for start in starts]
            largest = functools.reduce(b.maximum, map(b.magnitude_bits, runs)).reduce(b.maximum).bitcast(F32)
            step = b.where(b.is_finite(largest), step_for(largest, self.top), math.nan)
            rounder = b.constant(_ROUNDER, F32).bitcast(I32)
            integers = [(run / step + _ROUNDER).bitcast(I32) - rounder for run in runs]
            record = self.record(rows, position, group)
            for digit in range(self.count):
                values = [(value + 128) >> 8 for value in integers] if digit else integers
                for block in range(0, len(values), depth):
                    fields = (
                        (values[block + at] & 2**self.width - 1) << at * self.width for at in range(depth)
                    )
                    rows.words.store(
                        record + digit * self.steps + block // depth * self.width,
                        functools.reduce(operator.or_, fields),
                    )
            total = functools.reduce(operator.add, integers).sum().to(F32) * step
            rows.words.store(record + self.count * self.steps, b.stack([step, total]).bitcast(I32))
            if self.crossed:
                even, odd = range(0, self.width, 2), range(1, self.width, 2)
                products = (run.shuffle(even) * run.shuffle(odd) for run in integers)
                rows.words[record + self.record_words - 1] = -functools.reduce(operator.add, products).sum()
