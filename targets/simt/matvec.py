"""The matmul for a few rows of x, bound by memory: each weight goes straight to a register.

A team of threads splits K, in runs that lie side by side in memory. Each thread holds its run of
several weight rows, so that they share one read of x. The team then adds its sums through scratch.
"""

from collections.abc import Sequence

import msgspec

from quiree.runtime.integers import ceil_div, round_up
from quiree.targets import builder as b
from quiree.targets.simt.product import Operands, Product
from quiree.targets.simt.workgroups import MULTIPROCESSORS, THREADS, Job, each_item
from quiree.targets.tuning import candidates, tuned
from quiree.targets.variant import Site

# Enough threads, and so loads in flight, to hide the latency of memory.
_WANTED_THREADS = 512 * MULTIPROCESSORS
_MAX_TOKENS = 4
_MAX_WEIGHT_ROWS = 8
_MAX_SUMS = 16
_NARROW_TEAM = 32
# A wider team's sums are first folded into this many.
_FOLDED = 8

candidates("matvec", size=(8, 16, 32, 64, 128), columns=(1, 2, 4, 8), tokens=(1, 2, 3, 4))


class Teams(msgspec.Struct, frozen=True):
    """A team of `size` threads computes `tokens` rows by `columns` columns of the result."""

    size: int
    tokens: int
    columns: int


def _default_teams(product: Product, runs: int) -> Teams:
    tokens = 1 if product.choice.varies else ceil_div(product.rows, ceil_div(product.rows, _MAX_TOKENS))
    size = min(runs, THREADS)
    columns = min(_MAX_WEIGHT_ROWS, _MAX_SUMS // tokens) // len(product.weights)

    def threads() -> int:
        return ceil_div(product.rows, tokens) * ceil_div(product.n, columns) * size

    while columns > 2 and threads() < _WANTED_THREADS:
        columns //= 2
    while size >= 2 * _NARROW_TEAM and threads() >= 2 * _WANTED_THREADS:
        size //= 2
    return Teams(size, tokens, columns)


def _fitted(teams: Teams, product: Product) -> Teams:
    size = min(max(teams.size, 1), THREADS)
    tokens = 1 if product.choice.varies else min(max(teams.tokens, 1), product.rows, _MAX_TOKENS)
    columns = min(max(teams.columns, 1), product.n, 2 * _MAX_SUMS // (tokens * len(product.weights)))
    return Teams(size if size <= _NARROW_TEAM else round_up(size, _FOLDED), tokens, columns)


def _window(first: b.Value, count: int, total: int) -> b.Value:
    """Moves a block back from a ragged edge, so that its reads stay a constant distance apart."""
    return b.minimum(first, total - count)


def matvec(site: Site, product: Product) -> Job:
    run, choice, dtype = product.run, product.choice, product.x.dtype
    runs = ceil_div(product.x.k, run)
    default = _default_teams(product, runs * choice.parts)
    plan = _fitted(tuned(site.variant, "matvec", default, **product.facts), product)
    teams = THREADS // plan.size
    threads, outputs = teams * plan.size, teams * plan.tokens * plan.columns

    def thread_sums(operands: Operands, row: b.Value, column: b.Value) -> list[list[b.Variable]]:
        """For each weight and token, a lane for each column."""
        sums = [[b.Variable(0, dtype, plan.columns) for _ in range(plan.tokens)] for _ in product.weights]
        for step in b.loop(b.thread() % plan.size, runs * choice.parts, plan.size):
            part, at = (step // runs, step % runs * run) if choice.parts > 1 else (0, step * run)
            number = row * choice.parts + part
            weight_row = operands.matrix_start(number) + column
            weights = [read(weight_row, plan.columns, at, run) for read in operands.read_weights]
            x = operands.read_x(number // choice.repeats, plan.tokens, at, run)
            for weight, totals in zip(weights, sums, strict=True):
                for total, new in zip(totals, weight.add_products(x, totals), strict=True):
                    total.set(new)
        return sums

    def body(operands: Operands, first_row: b.Value, first_column: b.Value) -> None:
        def columns_of(team: b.Value) -> tuple[b.Value, b.Value]:
            owned = first_column + team * plan.columns
            return owned, _window(owned, plan.columns, product.n)

        row = _window(first_row, plan.tokens, product.rows)
        sums = thread_sums(operands, row, columns_of(b.thread() // plan.size)[1])
        shares = [[total[column] for total in totals for column in range(plan.columns)] for totals in sums]
        exchanges = _exchange(shares, plan.size, teams)
        for output in each_item(outputs, threads):
            owned, column = columns_of(output // (plan.tokens * plan.columns))
            token, column = row + output // plan.columns % plan.tokens, column + output % plan.columns
            with b.when((column >= owned) & (token >= first_row) & (token < operands.live_rows)):
                operands.store([exchange.total(output) for exchange in exchanges], token, column)

    return product.job(site, "matvec", (plan.tokens, teams * plan.columns), threads, body)


class _Exchange:
    """Scratch in which each of `outputs` sums has a term from each of a team's `size` threads."""

    def __init__(self, outputs: int, size: int, like: b.Value) -> None:
        self._outputs, self._size = outputs, size
        self._kept = _FOLDED if size > _NARROW_TEAM else size
        # The padding spreads the threads that read neighbouring sums over the banks.
        self._pitch = size + _FOLDED if size > _NARROW_TEAM else size | 1
        self._terms = b.scratch(outputs * self._pitch, like.dtype)

    def put(self, output: b.Value, member: b.Value, term: b.Value) -> None:
        self._terms[output * self._pitch + member] = term

    def fold(self, threads: int) -> None:
        for item in each_item(self._outputs * _FOLDED, threads):
            at = item // _FOLDED * self._pitch + item % _FOLDED
            self._terms[at] = self._sum(at, range(0, self._size, _FOLDED))

    def total(self, output: b.Value) -> b.Value:
        return self._sum(output * self._pitch, range(self._kept))

    def _sum(self, at: b.Value, steps: range) -> b.Value:
        return b.stack([self._terms[at + step] for step in steps]).sum()


def _exchange(shares: Sequence[Sequence[b.Value]], size: int, teams: int) -> list[_Exchange]:
    """Gathers each team's `shares`. In each list, team t's share number s is output `t * len + s`."""
    team, member = b.thread() // size, b.thread() % size
    exchanges = [_Exchange(teams * len(terms), size, terms[0]) for terms in shares]
    for exchange, terms in zip(exchanges, shares, strict=True):
        for number, term in enumerate(terms):
            exchange.put(team * len(terms) + number, member, term)
    b.barrier()
    if size > _NARROW_TEAM:
        for exchange in exchanges:
            exchange.fold(teams * size)
        b.barrier()
    return exchanges
