"""One query against a split of its keys, on the CPU. A vector's lanes run along the head.

Blocks of keys are short and serve several KV heads, so that pages are read nearly in order. One head's
rows are often 4 KiB apart, and more than eight of them would not fit their one set of the cache.
"""

import itertools

from quiree.runtime.dtypes import F32, I32
from quiree.runtime.integers import ceil_div
from quiree.targets import builder as b
from quiree.targets.common.attention_batch import Sequence
from quiree.targets.common.attention_plan import Dealer, Plan, Squads
from quiree.targets.common.attention_softmax import HIDDEN, NO_TOP, Softmax, capped
from quiree.targets.cpu import CpuVariant
from quiree.targets.cpu.attention_vectors import Pairs, carve, floats_in
from quiree.targets.cpu.lanes import any_lane, folded

# The keys whose values are added to the sums in one go.
_STEP = 8
# A score may pass the top by this much before the sums are rescaled, which makes that rare.
_SLACK = 4.0
# The most that one pass keeps of queries and sums.
_PASS_STATE_BYTES = 48 << 10
_STREAM_BYTES = 4096
# The pairs of vectors in one turn of the loop along a key.
_UNROLL = 4


def squads_for(plan: Plan, variant: CpuVariant) -> Squads:
    return Squads.of(plan.batch, variant.registers // 4)


class _Prefetcher:
    """Asks for a later block, for one key and squad at a time, so that memory is never idle.

    The processor's own prefetcher follows one stream in each 4 KiB. So keys that long are each a stream,
    and shorter ones are asked for in order.
    """

    def __init__(self, splits: "Splits", first: b.Value, squads: b.Value) -> None:
        self._splits, self._first, self._squads = splits, b.as_index(first), b.as_index(squads)
        self._key, self._squad = b.Variable(0, b.INDEX), b.Variable(0, b.INDEX)

    def advance(self) -> None:
        splits = self._splits
        splits.pairs.prefetch(
            splits.row(self._key + splits.ahead), splits.squads.kv_head(self._first + self._squad)
        )
        inner, outer, size = self._key, self._squad, b.as_index(splits.block)
        if splits.key_bytes < _STREAM_BYTES:
            inner, outer, size = outer, inner, self._squads
        wraps = (inner + 1).equals(size)
        outer += b.where(wraps, b.as_index(1), 0)
        inner.set(b.where(wraps, 0, inner + 1))


class Splits:
    """A kernel's body."""

    def __init__(self, plan: Plan, variant: CpuVariant, partials: b.Buffer) -> None:
        batch, lanes = plan.batch, variant.lanes
        self.plan, self.batch, self.partials, self.lanes = plan, batch, partials, lanes
        self.squads, self.pairs = squads_for(plan, variant), Pairs(batch, lanes)
        size, width, self.block = self.squads.size, self.pairs.width, max(lanes, _STEP)

        kv_heads = batch.kv_heads if batch.heads_adjoin else 1
        fitting = _PASS_STATE_BYTES // (4 * size * 2 * (width + lanes))
        squads = kv_heads * self.squads.per_kv_head
        self.squads_a_pass, self.key_bytes = (
            ceil_div(squads, ceil_div(squads, fitting)),
            2 * kv_heads * batch.row_bytes,
        )
        # How many keys ahead the rows are found and prefetched.
        self.ahead = ceil_div(_STREAM_BYTES, self.key_bytes * self.block) * self.block
        # Enough sums to keep the multipliers busy, and few enough to stay in registers.
        self.keys_a_step = min(1 << (variant.registers // 2 // size).bit_length() - 1, 4)
        self.pairs_a_step = min(variant.registers // 4 // size, 4)

        heads = self.squads_a_pass * size
        shapes = [(heads, width), (heads, width), (heads, 2 * lanes), (size, self.block)]
        shapes += [(2, self.block), (size, self.block * lanes)]
        # In one allocation, LLVM can't hoist the queries out of a loop only to spill them.
        tables = carve(b.scratch(floats_in(shapes)), 0, shapes)
        self.queries, self.sums, self.softmaxes, self.weights, self.scales, self.dots = tables
        self.rows = b.scratch(self.block + self.ahead, I32)

    def run(self) -> None:
        dealer, squads = Dealer(), self.squads.count
        for sequence, splits in self.plan.split_sequences():
            # With cores to spare, heads are divided too. That changes no arithmetic.
            passes = splits * sequence.tokens
            spare = ((b.workgroups() - 1) // (b.as_index(passes) * self.batch.count()) + 1).to(I32)
            each = b.minimum((squads - 1) // spare + 1, self.squads_a_pass)
            for item in dealer.take(passes * ((squads - 1) // each + 1)):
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

        def find_rows(slot: int, first_key: b.Value, count: int) -> None:
            """Past the split's end, its last key stands in, since other slots may hold NaN."""
            for key in b.loop(count):
                self.rows[slot + key] = batch.key_row(sequence, b.minimum(first_key + key, stop - 1)).to(I32)

        with b.when(start < stop):
            find_rows(self.block, start, self.ahead)
        for row in b.loop(squads * size):
            self.pairs.read_query(batch.query_at(sequence, token, head_of(row)), self.queries.from_row(row))
            self.sums.store(row, 0, b.constant(0.0, F32, self.pairs.width))
            self.softmaxes.store(row, 0, b.constant([NO_TOP] * lanes + [0.0] * lanes, F32))
        for block in b.loop(start, stop, self.block):
            self.rows.store(0, self.rows.load(self.block, self.ahead))
            find_rows(self.ahead, block + self.ahead, self.block)
            prefetcher = _Prefetcher(self, first, squads)
            for squad in b.loop(squads):
                kv_head = self.squads.kv_head(squad + first)
                self._multiply_keys(squad * size, kv_head, prefetcher)
                self._weigh(squad * size, stop - block)
                self._add_values(squad * size, kv_head, prefetcher)
        for row in b.loop(squads * size):
            at = self.plan.partial_at(sequence, token, head_of(row), split)
            self.pairs.write_sums(self.sums.from_row(row), self.partials, at)
            self.partials[at + batch.dim] = self.softmaxes.load(row)
            self.partials[at + batch.dim + 1] = self.softmaxes.load(row, lanes, lanes).sum()

    def row(self, key: b.Index, head_row: b.Index = 0) -> b.Value:
        return b.as_index(self.rows[key]) + head_row

    def _multiply_keys(self, first: b.Value, kv_head: b.Value, prefetcher: _Prefetcher) -> None:
        """Leaves in `dots` a squad's products with a block's keys, partly summed across lanes."""
        batch, pairs, lanes, step = self.batch, self.pairs, self.lanes, self.keys_a_step
        members, queries = range(self.squads.size), self.queries.from_row(first)
        for part in b.loop(self.block // step):
            keys = [part * step + key for key in range(step)]
            rows = [self.row(key, batch.keys.head_row(kv_head)) for key in keys]
            dots = [[b.Variable(0.0, F32, lanes) for _ in keys] for _ in members]
            for _ in range(step // 2):
                prefetcher.advance()
            for run in pairs.runs(_UNROLL):
                for column, count in run:
                    codes = [pairs.codes(batch.keys, row, column, count) for row in rows]
                    for half, member in itertools.product((0, 1), members):
                        query = queries.load(member, column + half * lanes, lanes)
                        for dot, pair in zip(dots[member], codes, strict=True):
                            dot.set(b.fma(query, pair[half], dot))
            for member in members:
                self.dots.store(member, part * lanes, folded(list(dots[member])))
            # A row's scale is applied to its score or its weight, not to each of its values.
            for key, (side, cached) in itertools.product(keys, enumerate((batch.keys, batch.values))):
                if (scale := pairs.row_scale(cached, self.row(key, cached.head_row(kv_head)))) is not None:
                    self.scales.store(side, key, scale)

    def _weigh(self, first: b.Value, live_keys: b.Value) -> None:
        """Turns `dots` into `weights`."""
        lanes, step, scaled = self.lanes, self.keys_a_step, self.pairs.has_row_scales
        vectors = range(0, self.block, lanes)
        for member in b.loop(self.squads.size):
            row, scores = first + member, []
            for key in vectors:
                parts = range(key // step, (key + lanes) // step)
                dots = folded([self.dots.load(member, part * lanes, lanes) for part in parts], step)
                dots = capped(dots * self.scales.load(0, key, lanes) if scaled else dots, self.batch.soft_cap)
                scores.append(b.where(b.constant(range(key, key + lanes), I32) < live_keys, dots, HIDDEN))
            softmax = Softmax(self.softmaxes.load(row, 0, lanes), self.softmaxes.load(row, lanes, lanes))
            peaks = b.maximum(*scores) if len(scores) > 1 else scores[0]
            with b.when(any_lane(peaks > softmax.top + _SLACK)):
                shrink = softmax.raise_top(peaks.reduce(b.maximum).broadcast(lanes))
                self.softmaxes.store(row, 0, softmax.top)
                for column in b.loop(0, self.pairs.width, lanes):
                    self.sums.store(row, column, self.sums.load(row, column, lanes) * shrink)
            for key, vector in zip(vectors, scores, strict=True):
                weights = softmax.weigh(vector)
                self.weights.store(
                    member, key, weights * self.scales.load(1, key, lanes) if scaled else weights
                )
            self.softmaxes.store(row, lanes, softmax.total)

    def _add_values(self, first: b.Value, kv_head: b.Value, prefetcher: _Prefetcher) -> None:
        values, pairs, lanes, dim = self.batch.values, self.pairs, self.lanes, self.batch.dim
        members, table = range(self.squads.size), self.sums.from_row(first)
        for keys in b.loop(0, self.block, _STEP):
            rows = [self.row(keys + key, values.head_row(kv_head)) for key in range(_STEP)]
            for run in pairs.runs(self.pairs_a_step):
                done = run[0][0], run[-1][0] + run[-1][1]
                for _ in b.loop(*(column * (_STEP // 2) // dim for column in done)):
                    prefetcher.advance()
                columns = [column + half * lanes for column, _ in run for half in (0, 1)]
                sums = [[table.load(member, column, lanes) for column in columns] for member in members]
                for key, row in enumerate(rows):
                    vectors = [vector for pair in run for vector in pairs.codes(values, row, *pair)]
                    for (at, vector), member in itertools.product(enumerate(vectors), members):
                        sums[member][at] = b.fma(
                            self.weights.load(member, keys + key), vector, sums[member][at]
                        )
                for member, (at, column) in itertools.product(members, enumerate(columns)):
                    table.store(member, column, sums[member][at])
