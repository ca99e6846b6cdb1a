"""Attention on GPUs."""

from dataclasses import replace
from typing import Any

import msgspec

from quiree.ops.attention_contiguous import FLASH_ATTENTION
from quiree.ops.attention_paged import RAGGED_PAGED_ATTENTION
from quiree.runtime.dtypes import F32
from quiree.runtime.integers import ceil_div
from quiree.targets import builder as b
from quiree.targets.common.attention_batch import Batch, Contiguous, Paged
from quiree.targets.common.attention_plan import Dealer, Plan
from quiree.targets.simt.attention_splits import Shape, Splits
from quiree.targets.simt.attention_tiles import THREADS, Tiles, tile_rows
from quiree.targets.tuning import candidates, tuned
from quiree.targets.variant import Site, Variant, kernel

FEW_TOKENS = 4
# Enough to give a large GPU two waves.
_MOST_WORKGROUPS = 1024
_MOST_PARTIAL_BYTES = 256 << 20

candidates(
    "attention_splits",
    short_split=(32, 64, 128, 256),
    long_split=(128, 256, 512, 1024),
    filling=(32, 64, 128, 256, 512),
    turns=(1, 2, 4),
    crews=(4, 8, 16),
)


class Splitting(msgspec.Struct, frozen=True):
    # The keys of a split while workgroups are wanted, and once a full batch would have enough.
    short_split: int = 64
    long_split: int = 256
    # The workgroups that keep all of the GPU busy.
    filling: int = 256
    # Bounds on those of `Shape`.
    turns: int = 4
    crews: int = 16


@kernel(RAGGED_PAGED_ATTENTION)
def ragged_paged_attention(site: Site, *operands: Any, **options: Any) -> Any:
    return attend(Paged(*operands, **options), site.variant)


@kernel(FLASH_ATTENTION)
def flash_attention(site: Site, *operands: Any, **options: Any) -> Any:
    return attend(Contiguous(*operands, **options), site.variant)


def _plan(batch: Batch, shape: Shape, splitting: Splitting) -> Plan:
    """One long sequence alone fills the GPU, and a full batch is not split more finely than it needs."""
    doublings, squads = list[int](), shape.squads.count
    while (splits := 1 << len(doublings)) * squads < splitting.filling:
        wanted = splits * squads * min(batch.room, batch.tokens) < _MOST_WORKGROUPS
        doublings.append(splits * (splitting.short_split if wanted else splitting.long_split))
    plan = Plan(batch, FEW_TOKENS, tuple(doublings), shape.block)
    while plan.doublings and plan.partials.nbytes > _MOST_PARTIAL_BYTES:
        plan = replace(plan, doublings=plan.doublings[:-1])
    return plan


def attend(batch: Batch, variant: Variant) -> Any:
    sizes = {name: getattr(batch, name) for name in ("tokens", "heads", "kv_heads", "dim", "row_bytes")}
    splitting = tuned(variant, "attention_splits", Splitting(), keys=batch.capacity, **sizes)
    shape, backend = Shape.of(batch, splitting.crews, splitting.turns), variant.backend
    plan, partials = _plan(batch, shape, splitting), None
    if plan.has_splits:
        partials = batch.launch(
            "attention_splits",
            backend,
            _grid(plan.split_tokens * plan.most_splits * shape.squads.count, shape.threads),
            lambda partials: Splits(plan, shape, partials).run(),
            [],
            [plan.partials],
        )
    token_size = batch.heads * batch.dim
    # A workgroup merges four columns a thread.
    sweeps = ceil_div(token_size, 4 * THREADS)

    def body(partials: b.Buffer | None, result: b.Buffer) -> None:
        dealer = Dealer()
        if plan.has_tiles:
            Tiles(plan, result).run(dealer)
        if partials:
            _merge(plan, dealer, sweeps, partials, result)
        for token in batch.idle_tokens():
            for at in b.loop(b.thread() * 4, token_size, THREADS * 4):
                result.store(token * token_size + at, b.constant(0.0, F32, 4))

    tiles = (batch.tokens * batch.group // tile_rows(batch) + batch.room) * batch.kv_heads
    grid = _grid(max(tiles if plan.has_tiles else 0, plan.split_tokens * sweeps), THREADS)
    name = "attention_tiles" if plan.has_tiles else "attention_merge"
    return batch.launch(name, backend, grid, body, [partials], [batch.result])


def _grid(items: int, threads: int) -> b.Blocks:
    return b.Blocks((min(items, _MOST_WORKGROUPS),), threads, all_registers=True)


def _merge(plan: Plan, dealer: Dealer, sweeps: int, partials: b.Buffer, result: b.Buffer) -> None:
    batch = plan.batch
    for sequence, splits in plan.split_sequences():
        for item in dealer.take(sequence.tokens * sweeps):
            token, at = item // sweeps, (b.thread() + item % sweeps * THREADS) * 4
            head, column = at // batch.dim, at % batch.dim
            with b.when(head < batch.heads):
                answer = plan.answer(
                    partials, (sequence, token, head), splits, column, 4, min(plan.most_splits, 4)
                )
                result.store(batch.query_at(sequence, token, head) + column, answer)
