"""One query against a split of its keys, on the CPU. A vector's lanes run along the head."""

import itertools

from quiree.runtime.dtypes import F32, I32
from quiree.targets import builder as b
from quiree.targets.common.attention_batch import Sequence
from quiree.targets.common.attention_plan import Dealer, Plan, Squads
from quiree.targets.common.attention_softmax import HIDDEN, NO_TOP, Softmax, capped
from quiree.targets.cpu import CpuVariant
from quiree.targets.cpu.attention_vectors import Pairs, carve, floats_in, folded

# The keys between two updates of the softmax. The next so many are prefetched meanwhile.
_BLOCK = 32
# The most that one pass keeps of queries and sums, and reads of one token.
_PASS_STATE_BYTES = 40 << 10
_PASS_TOKEN_BYTES = 4096


def squads_for(plan: Plan, variant: CpuVariant) -> Squads:
    return Squads.of(plan.batch, variant.registers // 4)


class Splits:
    """A kernel's body. One pass over a split serves several KV heads, to read the pages in order."""

    def __init__(self, plan: Plan, variant: CpuVariant, partials: b.Buffer) -> None:
        batch, lanes = plan.batch, variant.lanes
        self.plan, self.batch, self.partials, self.lanes = plan, batch, partials, lanes
        self.squads, self.pairs = squads_for(plan, variant), Pairs(batch, lanes)
        size, width = self.squads.size, self.pairs.width
        kv_heads = max(_PASS_TOKEN_BYTES // (2 * batch.row_bytes), 1) if batch.heads_adjoin else 1
        fitting = _PASS_STATE_BYTES // (size * (width + lanes) * 8)
        self.squads_a_pass = min(kv_heads * self.squads.per_kv_head, fitting, self.squads.count)
        # Enough sums to keep the multipliers busy, and few enough to stay in registers.
        self.keys_a_step = min(1 << (variant.registers // 2 // size).bit_length() - 1, lanes, 4)
        self.pairs_a_step = min(max(variant.registers * 3 // 4 // (2 * size), 1), 4)

        heads = self.squads_a_pass * size
        shapes = [
            (heads, width),
            (heads, width),
            (heads, 2 * lanes),
            (size, _BLOCK),
            (2, _BLOCK),
            (size, lanes),
        ]
        shapes.append((size, lanes * lanes))
        # In one allocation, LLVM can't hoist the queries out of a loop only to spill them.
        tables = carve(b.scratch(floats_in(shapes)), 0, shapes)
        self.queries, self.sums, self.softmaxes, self.weights, self.scales, self.shrinks, self.dots = tables
        self.rows = b.scratch(2 * _BLOCK, I32)

    def run(self) -> None:
        dealer, squads = Dealer(), self.squads.count
        for sequence, splits in self.plan.split_sequences():
            # With cores to spare, heads are divided too. That changes no arithmetic.
            passes = splits * sequence.tokens
            spare = ((b.workgroups() - 1) // (b.as_index(passes) * self.batch.count()) + 1).to(I32)
            each = b.minimum((squads - 1) // spare + 1, self.squads_a_pass)
            parts = (squads - 1) // each + 1
            for item in dealer.take(passes * parts):
                first, rest = item // passes * each, item % passes
                token, split = rest % sequence.tokens, rest // sequence.tokens
                self._pass(sequence, token, split, splits, first, b.minimum(each, squads - first))

    def _pass(
        self,
        sequence: Sequence,
        token: b.Value,
        split: b.Value,
        splits: b.Value,
        first: b.Value,
        squads: b.Value,
    ) -> None:
        batch, size, lanes = self.batch, self.squads.size, self.lanes
        start, stop = self.plan.keys_of(sequence, token, split, splits)

        def head_of(row: b.Value) -> b.Value:
            return self.squads.first_head(row // size + first) + row % size

        def find_rows(block: b.Value) -> None:
            """Past the split's end, its last key stands in, since other slots may not be read."""
            self.rows.store(_BLOCK, batch.key_row(sequence, stop - 1).to(I32).broadcast(_BLOCK))
            for key in b.loop(b.minimum(stop - block, _BLOCK)):
                self.rows[_BLOCK + key] = batch.key_row(sequence, block + key).to(I32)

        for row in b.loop(squads * size):
            self.pairs.read_query(batch.query_at(sequence, token, head_of(row)), self.queries.from_row(row))
            self.sums.store(row, 0, b.constant(0.0, F32, self.pairs.width))
            self.softmaxes.store(row, 0, b.constant([NO_TOP] * lanes + [0.0] * lanes, F32))
        with b.when(start < stop):
            find_rows(start)
        for block in b.loop(start, stop, _BLOCK):
            self.rows.store(0, self.rows.load(_BLOCK, _BLOCK))
            find_rows(block + _BLOCK)
            count = b.minimum(stop - block, _BLOCK)
            for squad in b.loop(squads):
                kv_head = self.squads.kv_head(squad + first)
                self._score(squad * size, kv_head, count)
                self._weigh(squad * size, count)
                self._sum(squad * size, kv_head, count)
        for row in b.loop(squads * size):
            at = self.plan.partial_at(sequence, token, head_of(row), split)
            self.pairs.write_sums(self.sums.from_row(row), self.partials, at)
            self.partials[at + batch.dim] = self.softmaxes.load(row)
            self.partials[at + batch.dim + 1] = self.softmaxes.load(row, lanes, lanes).sum()

    def _row(self, key: b.Value, head_row: b.Index) -> b.Value:
        return b.as_index(self.rows[key]) + head_row

    def _score(self, first: b.Value, kv_head: b.Value, count: b.Value) -> None:
        """Leaves in `weights` the scores of a squad for a block's keys."""
        batch, pairs, lanes, step = self.batch, self.pairs, self.lanes, self.keys_a_step
        members, queries, head_row = (
            range(self.squads.size),
            self.queries.from_row(first),
            batch.keys.head_row(kv_head),
        )
        for vector in b.loop(0, count, lanes):
            for offset in b.loop(0, lanes, step):
                keys = [vector + offset + key for key in range(step)]
                rows = [self._row(key, head_row) for key in keys]
                dots = [[b.Variable(-0.0, F32, lanes) for _ in keys] for _ in members]
                for key in keys:
                    pairs.prefetch(
                        batch.keys, self._row(key + _BLOCK, head_row), 0, pairs.width // pairs.span, 2
                    )
                for run in pairs.runs(4):
                    for column, real in run:
                        codes = [pairs.codes(batch.keys, row, column, real) for row in rows]
                        for half, member in itertools.product((0, 1), members):
                            query = queries.load(member, column + half * lanes, lanes)
                            for dot, pair in zip(dots[member], codes, strict=True):
                                dot.set(b.fma(query, pair[half], dot))
                for member in members:
                    self.dots.store(member, offset * (lanes // step), folded(list(dots[member])))
                self._gather_scales(keys, kv_head)
            for member in b.loop(len(members)):
                parts = [self.dots.load(member, part * lanes, lanes) for part in range(lanes // step)]
                scores = folded(parts, step)
                if pairs.has_row_scales:
                    scores *= self.scales.load(0, vector, lanes)
                shown = b.constant(range(lanes), I32) < count - vector
                self.weights.store(member, vector, b.where(shown, capped(scores, batch.soft_cap), HIDDEN))

    def _gather_scales(self, keys: list[b.Value], kv_head: b.Value) -> None:
        """A row's scale is applied to its score or its weight, not to each of its values."""
        for key, (side, cached) in itertools.product(keys, enumerate((self.batch.keys, self.batch.values))):
            scale = self.pairs.row_scale(cached, self._row(key, cached.head_row(kv_head)))
            if scale is not None:
                self.scales.store(side, key, scale)

    def _weigh(self, first: b.Value, count: b.Value) -> None:
        lanes = self.lanes
        for member in b.loop(self.squads.size):
            softmax = Softmax(*(self.softmaxes.load(first + member, at, lanes) for at in (0, lanes)))
            peak = b.Variable(HIDDEN, F32, lanes)
            for key in b.loop(0, count, lanes):
                peak.set(b.maximum(self.weights.load(member, key, lanes), peak))
            self.shrinks.store(member, 0, softmax.raise_top(peak.reduce(b.maximum).broadcast(lanes)))
            for key in b.loop(0, count, lanes):
                weights = softmax.weigh(self.weights.load(member, key, lanes))
                if self.pairs.has_row_scales:
                    weights *= self.scales.load(1, key, lanes)
                self.weights.store(member, key, weights)
            self.softmaxes.store(first + member, 0, softmax.top)
            self.softmaxes.store(first + member, lanes, softmax.total)

    def _sum(self, first: b.Value, kv_head: b.Value, count: b.Value) -> None:
        values, pairs, lanes = self.batch.values, self.pairs, self.lanes
        members, table, head_row = (
            range(self.squads.size),
            self.sums.from_row(first),
            values.head_row(kv_head),
        )
        for run in pairs.runs(self.pairs_a_step):
            columns = [column + half * lanes for column, _ in run for half in (0, 1)]
            sums = [
                [b.Variable(table.load(member, at, lanes) * self.shrinks.load(member)) for at in columns]
                for member in members
            ]
            for key in b.loop(count):
                row = self._row(key, head_row)
                pairs.prefetch(values, self._row(key + _BLOCK, head_row), run[0][0], len(run), 2)
                vectors = [vector for pair in run for vector in pairs.codes(values, row, *pair)]
                for (at, vector), member in itertools.product(enumerate(vectors), members):
                    sums[member][at].set(b.fma(self.weights.load(member, key), vector, sums[member][at]))
            for member, (at, column) in itertools.product(members, enumerate(columns)):
                table.store(member, column, sums[member][at])
