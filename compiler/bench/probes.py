"""CPU kernels that only read, or only multiply and add, as fast as a variant can."""

import itertools
from collections.abc import Callable, Iterable

from quiree.compiler.entries import Source
from quiree.compiler.tracing import trace
from quiree.runtime.bench.limits import READ
from quiree.runtime.bench.timing import COLD_BYTES
from quiree.runtime.dtypes import I32, DType, parse_dtype
from quiree.runtime.manifest import Origin, Work
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets.cpu import CpuVariant, dense
from quiree.targets.cpu.dots import Step

_MOST_CORES = 1024
# The words in a cache line and in a page.
_LINE, _PAGE = 16, 1024
# One stream a core would leave bandwidth unused.
_STREAMS = 8
# A part of a multiplier's work passes so often over so many vectors, which stay in the nearest cache.
_PASSES, _VECTORS = 1024, 256
_ROWS = 5


def probe_sources(variant: CpuVariant, arithmetics: Iterable[str]) -> list[Source]:
    return [
        _source(READ, _read, COLD_BYTES // 4, Work(COLD_BYTES)),
        *(_multiplier(variant, arithmetic) for arithmetic in arithmetics),
    ]


def _source(name: str, body: Callable[..., None], words: int, work: Work) -> Source:
    """The entry takes words, and how many parts of `work.flops` to share among the cores."""
    results = [Tensor.of([_MOST_CORES * _LINE], I32)]
    program = trace(
        name,
        lambda *inputs: b.launch("probe", "cpu", b.Cores(_MOST_CORES), body, inputs, results)[0],
        {"words": Tensor.of([words], I32), "parts": Tensor.of([1], I32)},
    )
    return Source(name, program, None, origin=Origin("probe", {}, (work,)))


def _read(words: b.Buffer, parts: b.Buffer, results: b.Buffer) -> None:
    total = b.Variable(0, I32, _LINE)
    first, last = b.share_bounds(words.size // (_PAGE * _STREAMS))
    length = (last - first) * _PAGE
    for step in b.loop(0, length, _LINE):
        for stream in range(_STREAMS):
            at = first * _PAGE * _STREAMS + stream * length + step
            words.prefetch(at + 8 * _LINE)
            total += words.load(at, _LINE)
    results.store(b.workgroup() * _LINE, total)


def _best_step(variant: CpuVariant, arithmetic: str) -> tuple[Step, DType, int]:
    """The instruction, the dtype of its sums, and the products that it adds to each lane."""
    if arithmetic.startswith("affine"):
        dot = variant.dots[0 if arithmetic == "affine-int8" else -1]
        return dot.step, I32, dot.depth
    chosen = dense.arithmetic_for(variant, parse_dtype(arithmetic), parse_dtype(arithmetic))
    return chosen.step, chosen.sums, chosen.depth


def _multiplier(variant: CpuVariant, arithmetic: str) -> Source:
    step, dtype, depth = _best_step(variant, arithmetic)
    lanes, columns = variant.lanes, range(variant.registers // 8)

    def body(words: b.Buffer, parts: b.Buffer, results: b.Buffer) -> None:
        sums = {place: b.Variable(0, dtype, lanes) for place in itertools.product(range(_ROWS), columns)}
        for _ in b.share(b.as_index(parts[0]) * _PASSES):
            for at in b.loop(0, _VECTORS * lanes, lanes):
                vectors = [words.load(at + column * 64, lanes) for column in columns]
                for row in range(_ROWS):
                    scalar = words[at + row * 34].broadcast(lanes)
                    for column in columns:
                        sums[row, column].set(step(sums[row, column], vectors[column], scalar))
        first, *others = (total.bitcast(I32) for total in sums.values())
        results.store(b.workgroup() * _LINE, sum(others, first))

    products = _PASSES * _VECTORS * _ROWS * len(columns) * lanes * depth
    return _source(arithmetic, body, 2 * _VECTORS * _LINE, Work(0, 2 * products))
