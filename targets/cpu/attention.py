"""Attention on the CPU."""

from typing import Any, cast

from quiree.ops.attention_contiguous import FLASH_ATTENTION
from quiree.ops.attention_paged import RAGGED_PAGED_ATTENTION
from quiree.runtime.dtypes import F32
from quiree.runtime.integers import ceil_div
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets.common.attention_batch import Batch, Contiguous, Paged
from quiree.targets.common.attention_plan import Dealer, Plan
from quiree.targets.cpu import CpuVariant
from quiree.targets.cpu.attention_splits import Splits, squads_for
from quiree.targets.cpu.attention_tiles import STRIP_VECTORS, Tiles, workspace_floats
from quiree.targets.variant import Site, kernel

# Past each of these lengths, the keys are in twice as many splits.
_DOUBLINGS = (64, 512, 1024, 2048, 4096, 8192)
_FEW_TOKENS = 4
# Each has a workspace, which takes memory only once it is used.
_MOST_WORKGROUPS = 256


@kernel(RAGGED_PAGED_ATTENTION)
def ragged_paged_attention(site: Site, *operands: Any, **options: Any) -> Any:
    return _attend(Paged(*operands, **options), cast(CpuVariant, site.variant))


@kernel(FLASH_ATTENTION)
def flash_attention(site: Site, *operands: Any, **options: Any) -> Any:
    return _attend(Contiguous(*operands, **options), cast(CpuVariant, site.variant))


def _attend(batch: Batch, variant: CpuVariant) -> Any:
    strip = STRIP_VECTORS * variant.lanes
    # From about two thirds of a strip, filling it costs less than taking the queries one by one.
    plan = Plan(batch, min(max(strip * 2 // 3 // batch.group, 1), _FEW_TOKENS), _DOUBLINGS, variant.lanes)
    partials = None
    if plan.has_splits:
        partials = batch.launch(
            "attention_splits",
            "cpu",
            b.Cores(plan.split_tokens * plan.most_splits * squads_for(plan, variant).count),
            lambda partials: Splits(plan, variant, partials).run(),
            [],
            [plan.partials],
        )

    def body(partials: b.Buffer | None, result: b.Buffer, workspace: b.Buffer | None = None) -> None:
        dealer = Dealer()
        if workspace:
            Tiles(plan, variant, result, workspace).run(dealer)
        if partials:
            _merge(plan, dealer, partials, result)
        for token in batch.idle_tokens():
            for head in b.loop(batch.heads):
                result.store((token * batch.heads + head) * batch.dim, b.constant(0.0, F32, batch.dim))

    strips = ceil_div(batch.tokens * batch.group, strip) + batch.room
    workgroups = min(batch.kv_heads * (strips if plan.has_tiles else batch.tokens), _MOST_WORKGROUPS)
    workspace = [Tensor.of([workgroups, workspace_floats(plan, variant)], F32)] if plan.has_tiles else []
    name = "attention_tiles" if plan.has_tiles else "attention_merge"
    return batch.launch(name, "cpu", b.Cores(workgroups), body, [partials], [batch.result, *workspace])


def _merge(plan: Plan, dealer: Dealer, partials: b.Buffer, result: b.Buffer) -> None:
    batch = plan.batch
    for sequence, splits in plan.split_sequences():
        for item in dealer.take(sequence.tokens * batch.kv_heads):
            token, first = item // batch.kv_heads, item % batch.kv_heads * batch.group
            for head in b.loop(first, first + batch.group):
                answer = plan.answer(partials, (sequence, token, head), splits, 0, batch.dim, 1)
                result.store(batch.query_at(sequence, token, head), answer)
