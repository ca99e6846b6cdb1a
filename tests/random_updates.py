"""Seeded programs that update arrays which other steps also read, carry or return."""

from random import Random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from quiree import ops
from quiree.runtime.dtypes import F32, I32
from user_code import Case
from user_edges import counting

ROWS = 6
SHAPE = ROWS, 16


def _computed_row(x):
    """The host waits for it, which splits the function's work into several submissions."""
    return jnp.abs(x[1, 0]).astype(I32) % (ROWS - 2)


def _in_pages(x, y, i):
    slices, pages = jnp.array([[1], [0], [2]], I32), x.reshape(ROWS, 2, -1)
    new = ops.kv_cache_update(y[:2].reshape(2, 2, -1), slices, pages, jnp.ones(1, I32), page_size=3)
    return new.reshape(SHAPE)


def _appended(x, y, i):
    return [c[0] for c in ops.kv_cache_append(x[None], y[None], y[None, :2], -x[None, 2:4], i[0])]


# Each takes two arrays and the indices, and gives one or more arrays.
_STEPS = [
    lambda x, y, i: ops.residual_add(x, y),
    lambda x, y, i: x - y,
    lambda x, y, i: x[::-1] + y.max(0),
    lambda x, y, i: x * 1,
    lambda x, y, i: jnp.zeros_like(x),
    lambda x, y, i: jnp.asarray(counting(*SHAPE)),
    lambda x, y, i: x.at[i].set(y[:2] + 1),
    lambda x, y, i: x.at[i].add(y[3:5]),
    lambda x, y, i: x.at[2].set(7),
    lambda x, y, i: x.at[:, 1:3].set(y[:, :2]),
    lambda x, y, i: x.reshape(-1).at[i].add(3).reshape(SHAPE),
    lambda x, y, i: lax.dynamic_update_slice(x, y[:2], (3, 0)),
    lambda x, y, i: lax.dynamic_update_slice(x, y[1:3] + 1, (_computed_row(y), 0)),
    lambda x, y, i: lax.dynamic_update_slice(x, x[:-1] - x[1:] + y[1:], (1, 0)),
    lambda x, y, i: lax.dynamic_update_slice(x, x[i[::-1]], (1, 0)),
    lambda x, y, i: x + lax.dynamic_slice_in_dim(y, _computed_row(y), 1),
    lambda x, y, i: jnp.concatenate([x[2:], y[:2]]),
    lambda x, y, i: jnp.pad(x[1:].at[i].add(1), ((1, 0), (0, 0))),
    lambda x, y, i: lax.optimization_barrier(x),
    _in_pages,
    _appended,
]


def _run(seed, arrays, i, depth):
    """Two arrays, after a few steps. A loop's or a branch's body is such a run too."""
    random, arrays = Random(seed), list(arrays)

    def pick():
        return random.choice(arrays[-3:] if random.random() < 0.6 else arrays)

    def nested(*extra, seed):
        return _run(seed, [*arrays, *extra], i, depth + 1)

    for _ in range(random.randint(0, 3) if depth else random.randint(3, 7)):
        kind, first, second = random.random() + 0.15 * depth, random.random(), random.random()
        if kind < 0.1:
            rounds = random.choice([i[0] - 1, i[0], i[1]])
            arrays += lax.fori_loop(0, rounds, lambda _, c, s=first: nested(*c, seed=s), (pick(), pick()))
        elif kind < 0.2:
            branches = [lambda s=s: nested(seed=s) for s in (first, second)]
            arrays += lax.cond(_computed_row(pick()) > 1, *branches)
        else:
            made = random.choice(_STEPS)(pick(), pick(), i)
            arrays += made if isinstance(made, list) else [made]
    return (pick(), pick()) if depth else (arrays[-1], pick(), pick())


def _case(seed):
    x, y, i = counting(*SHAPE), (counting(*SHAPE) % 7 - 3).astype(F32), np.array([1, 3], I32)

    def function(x, y, i):
        return _run(seed, [x, y], i, 0)

    def step_by_step(*arguments):
        """XLA's own CPU code gets some updates of an array from itself wrong."""
        with jax.disable_jit():
            return function(*map(jnp.asarray, arguments))

    return Case(function, [(x, y, i)], [0, 1][: seed % 3], exact=True, reference=step_by_step)


def cases(seeds):
    return {f"seed_{seed}": _case(seed) for seed in seeds}
