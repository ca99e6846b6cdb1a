"""One query against a split of its keys, on a GPU.

Neighbouring threads read neighbouring pieces of a row, and several such crews take the keys in turn.
A thread keeps its piece of a squad's queries and sums in registers. Only scores cross shared memory.
"""

import functools
from dataclasses import dataclass

from quiree.runtime.dtypes import F32, I32
from quiree.runtime.integers import round_up
from quiree.targets import builder as b
from quiree.targets.common.attention_batch import Batch, Sequence
from quiree.targets.common.attention_plan import Dealer, Plan, Squads
from quiree.targets.common.attention_softmax import HIDDEN, Partial, Softmax, capped, merged

_THREADS = 128
_LARGEST_SQUAD = 8
# What a thread may keep of queries, and as much again of sums.
_QUERY_REGISTERS = 64


@dataclass(frozen=True)
class Shape:
    squads: Squads
    # The values of a row that a thread reads at once, and the threads that a row takes.
    width: int
    pieces: int
    crews: int
    # The keys that each crew has in flight.
    turns: int

    @classmethod
    def of(cls, batch: Batch, most_crews: int, most_turns: int) -> "Shape":
        squads = Squads.of(batch, _LARGEST_SQUAD)
        widest = min(16 * batch.dim // batch.row_bytes, _QUERY_REGISTERS // squads.size)
        width = next(width for width in (32, 16, 8, 4) if width <= widest and batch.dim % width == 0)
        pieces = batch.dim // width
        return cls(squads, width, pieces, min(_THREADS // pieces, most_crews), min(32 // width, most_turns))

    @property
    def block(self) -> int:
        return self.crews * self.turns

    @property
    def threads(self) -> int:
        return round_up(self.crews * self.pieces, 32)


class Splits:
    """A kernel's body."""

    def __init__(self, plan: Plan, shape: Shape, partials: b.Buffer) -> None:
        self.plan, self.batch, self.shape, self.partials = plan, plan.batch, shape, partials
        self.thread = b.thread().to(I32)
        # Threads left over repeat the last crew's work.
        self.crew = b.minimum(self.thread // shape.pieces, shape.crews - 1)
        self.piece = self.thread % shape.pieces
        # An odd stride spreads the threads that add up dot products over the banks.
        self.stride, scores = shape.pieces | 1, shape.squads.size * shape.block
        self.dots, self.scores = b.scratch(scores * self.stride), b.scratch(scores)
        self.crew_sums = b.scratch(shape.crews * plan.batch.dim, lanes=4)
        self.crew_softmaxes = b.scratch(shape.crews * 2, lanes=2)

    def run(self) -> None:
        dealer, squads = Dealer(), self.shape.squads.count
        for sequence, splits in self.plan.split_sequences():
            for item in dealer.take(splits * sequence.tokens * squads):
                rest = item // squads
                self._split(sequence, rest % sequence.tokens, rest // sequence.tokens, splits, item % squads)

    def _split(
        self, sequence: Sequence, token: b.Value, split: b.Value, splits: b.Value, squad: b.Value
    ) -> None:
        batch, shape = self.batch, self.shape
        kv_head, column = shape.squads.kv_head(squad), self.piece * shape.width
        heads = [shape.squads.first_head(squad) + member for member in range(shape.squads.size)]
        queries = [
            batch.queries.load(batch.query_at(sequence, token, head) + column, shape.width) * batch.scale
            for head in heads
        ]
        softmaxes, sums = [Softmax() for _ in heads], [b.Variable(0.0, F32, shape.width) for _ in heads]
        mine = [self.crew + turn * shape.crews for turn in range(shape.turns)]
        start, stop = self.plan.keys_of(sequence, token, split, splits)
        for block in b.loop(start, stop, shape.block):
            # Past the split's end, its last key stands in, since other slots may hold NaN.
            rows = [batch.key_row(sequence, b.minimum(block.to(I32) + key, stop - 1)) for key in mine]
            keys, values = (
                [cached.load(b.as_index(row + cached.head_row(kv_head)), column, shape.width) for row in rows]
                for cached in (batch.keys, batch.values)
            )
            for member, query in enumerate(queries):
                for key, piece in zip(mine, keys, strict=True):
                    self.dots[(member * shape.block + key) * self.stride + self.piece] = _dot(query, piece)
            self._add_up_scores(stop - block.to(I32))
            for member, (softmax, total) in enumerate(zip(softmaxes, sums, strict=True)):
                scores = [self.scores[member * shape.block + key] for key in mine]
                total.set(total * softmax.raise_top(functools.reduce(b.maximum, scores)))
                for score, piece in zip(scores, values, strict=True):
                    total.set(b.fma(softmax.weigh(score), piece, total))
        for head, softmax, total in zip(heads, softmaxes, sums, strict=True):
            self._merge_crews(softmax, total, self.plan.partial_at(sequence, token, head, split))

    def _add_up_scores(self, live_keys: b.Value) -> None:
        shape = self.shape
        b.barrier()
        for item in b.loop(self.thread, shape.squads.size * shape.block, shape.threads):
            score = b.stack([self.dots[item * self.stride + piece] for piece in range(shape.pieces)]).sum()
            shown = item.to(I32) % shape.block < live_keys
            self.scores[item] = b.where(shown, capped(score, self.batch.soft_cap), HIDDEN)
        b.barrier()

    def _merge_crews(self, softmax: Softmax, sums: b.Value, at: b.Value) -> None:
        dim = self.batch.dim
        b.barrier()
        self.crew_sums.store(self.crew * dim + self.piece * self.shape.width, sums)
        self.crew_softmaxes.store(self.crew * 2, b.stack([softmax.top, softmax.total]))
        b.barrier()
        for column in b.loop(self.thread * 4, dim, self.shape.threads * 4):

            def partial(crew: b.Value, column: b.Value = column) -> Partial:
                pair = self.crew_softmaxes.load(crew * 2, 2)
                return Partial(pair[0], pair[1], self.crew_sums.load(crew * dim + column, 4))

            whole = merged(partial, self.shape.crews, 4, 2)
            self.partials.store(at + column, whole.sums)
            with b.when(column.equals(0)):
                self.partials.store(at + dim, b.stack([whole.top, whole.total]))


def _dot(first: b.Value, second: b.Value) -> b.Value:
    total = first[0] * second[0]
    for lane in range(1, first.lanes):
        total = b.fma(first[lane], second[lane], total)
    return total
