"""What a matmul kernel computes, apart from how its threads share the work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from quiree.runtime.integers import ceil_div
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets.activations import ACTIVATIONS
from quiree.targets.simt.matrices import Matrix, Reader
from quiree.targets.simt.workgroups import Job
from quiree.targets.variant import Site


class Span(NamedTuple):
    """The rows of the result that a workgroup of `threads` threads computes. Some may not exist."""

    first: b.Value
    rows: int
    threads: int


@dataclass(frozen=True)
class Prologue:
    """`wrap(read, span, *buffers)` gives the reader of x to use in place of `read`.

    All of a workgroup's threads call it once, together, so it may reduce rows through scratch.
    """

    wrap: Callable[..., Reader] = lambda read, span: read
    arrays: Sequence[Any] = ()


@dataclass(frozen=True)
class Epilogue:
    """`finish(sums, row, column, *buffers)` gives an element of the result, from a sum for each weight."""

    finish: Callable[..., b.Value] = lambda sums, row, column: sums[0]
    arrays: Sequence[Any] = ()


def gating(activation: str) -> Epilogue:
    """For a gate and an up."""
    return Epilogue(lambda sums, row, column: ACTIVATIONS[activation](sums[0]) * sums[1])


@dataclass(frozen=True)
class Choice:
    """Picks among `matrices` stacked matrices by `indices`, which are clamped.

    One index serves every row. Otherwise each makes a product of its own: `repeats` consecutive
    products read the same row of x, and `parts` consecutive products add up to a row of the result.
    """

    indices: Any = None
    matrices: int = 1
    repeats: int = 1
    parts: int = 1

    @property
    def varies(self) -> bool:
        return self.indices is not None and self.indices.size > 1

    def matrix(self, indices: b.Buffer | None, product: b.Index) -> b.Index:
        if indices is None:
            return 0
        return b.as_index(b.clamp(indices[product if self.varies else 0], 0, self.matrices - 1))


@dataclass(frozen=True)
class Operands:
    """A product's buffers, inside one workgroup."""

    read_x: Reader
    read_weights: Sequence[Reader]
    # The row of the weights at which the matrix for this product starts.
    matrix_start: Callable[[b.Index], b.Index]
    # `store(sums, row, column)`, for a row below `live_rows`.
    store: Callable[[Sequence[b.Value], b.Value, b.Value], None]
    live_rows: b.Index
    # The kernel's own arrays.
    extras: Sequence[b.Buffer | None] = ()


@dataclass(frozen=True)
class Product:
    """`result = epilogue(prologue(x) @ weight.T for weight in weights)`. One weight, or two of one shape."""

    x: Matrix
    weights: Sequence[Matrix]
    result: Tensor
    prologue: Prologue = Prologue()
    epilogue: Epilogue = Epilogue()
    choice: Choice = Choice()

    @property
    def n(self) -> int:
        return self.result.shape[-1]

    @property
    def rows(self) -> int:
        return self.result.size // self.n

    @property
    def run(self) -> int:
        return max(weight.run for weight in self.weights)

    @property
    def facts(self) -> dict[str, Any]:
        """What a row of a tuning table may ask for."""
        first = self.weights[0]
        sizes = {"tokens": self.rows, "n": self.n, "k": first.k, "weights": len(self.weights)}
        return sizes | {"x": self.x.format, "format": first.format}

    def job(
        self,
        site: Site,
        name: str,
        block: tuple[int, int],
        threads: int,
        body: Callable[[Operands, b.Value, b.Value], None],
        extras: Sequence[Any] = (),
        subgroup_size: int | None = None,
    ) -> Job:
        """Will run `body(operands, first_row, first_column)` on each live `block` of the result."""
        (rows, columns), choice = block, self.choice
        row_blocks = ceil_div(self.rows, rows)
        groups = [
            self.x.arrays,
            self.prologue.arrays,
            self.epilogue.arrays,
            extras,
            *(w.arrays for w in self.weights),
        ]

        def workgroup(
            number: b.Value, live: b.Buffer | None, indices: b.Buffer | None, *rest: b.Buffer
        ) -> None:
            remaining = iter(rest)
            x, before, after, own, *weights = ([next(remaining) for _ in group] for group in groups)
            (result,) = remaining

            def matrix_start(product: b.Index) -> b.Index:
                return choice.matrix(indices, product) * self.n

            def store(sums: Sequence[b.Value], row: b.Value, column: b.Value) -> None:
                result[row * self.n + column] = self.epilogue.finish(sums, row, column, *after)

            # Neighbouring workgroups read the same weights, which then come from the cache.
            first_row, first_column = number % row_blocks * rows, number // row_blocks * columns
            live_rows = site.live_rows(live, self.rows)
            with b.when(first_row < live_rows):
                read_x = self.prologue.wrap(self.x.reader(*x), Span(first_row, rows, threads), *before)
                readers = [
                    weight.reader(*buffers) for weight, buffers in zip(self.weights, weights, strict=True)
                ]
                body(Operands(read_x, readers, matrix_start, store, live_rows, own), first_row, first_column)

        inputs = [site.live, choice.indices, *(array for group in groups for array in group)]
        count = row_blocks * ceil_div(self.n, columns)
        return Job(name, count, threads, workgroup, inputs, self.result, subgroup_size)
