"""Looks up rows of an affine table on the CPU, in the layout that its matmuls use."""

from typing import Any

import jax

from quiree.ops.embedding import EMBEDDING_LOOKUP
from quiree.runtime.arrays import PackedWeight
from quiree.runtime.dtypes import F32, I32
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets.codes import code_at
from quiree.targets.cpu import cpu_variant
from quiree.targets.cpu.panels import Blocks
from quiree.targets.variant import DeclinedError, Site, kernel


@kernel(EMBEDDING_LOOKUP)
def embedding_lookup(site: Site, table: Any, ids: jax.Array, *, dtype: str) -> jax.Array:
    if not isinstance(table, PackedWeight):
        raise DeclinedError("the table is not quantized")
    lanes, bits, group_size = cpu_variant(site).lanes, table.bits, table.group_size
    blocks = Blocks(table, lanes)

    def look_up(live: b.Buffer | None, weights: b.Buffer, chosen: b.Buffer, result: b.Buffer) -> None:
        for token in b.share(site.live_rows(live, ids.size)):
            row = b.as_index(b.clamp(chosen[token], 0, table.n - 1))
            for group in b.loop(blocks.groups):
                start = blocks.start(0, row // lanes, group)
                scale, offset = (
                    weights.view(blocks.scale_dtype)[at + row % lanes] for at in blocks.terms(start)
                )
                for run in range(blocks.runs):
                    words = [weights[at + row % lanes] for at in blocks.run_words(start, run)]
                    fields = b.stack([code_at(words, index, bits, unit=8, spacing=8) for index in range(8)])
                    for byte in range(4):
                        codes = (fields >> 8 * byte & 255).to(I32).to(F32)
                        column = group * group_size + 32 * run + 8 * byte
                        result.store(token * table.k + column, b.fma(codes, scale, offset))

    result = Tensor.of([*ids.shape, table.k], dtype)
    return b.launch(
        f"affine{bits}_lookup", "cpu", b.Cores(ids.size), look_up, [site.live, table.data, ids], [result]
    )[0]
