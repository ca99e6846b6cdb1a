"""Users' functions at their edges: stray indices, shared memory, special numbers, and ops in the middle."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from quiree import ops
from quiree.ops.draw import Draw
from quiree.runtime.dtypes import BF16, BOOL, F16, F32, FP8, I8, I16, I32, U8, U16, U32
from user_code import Case

LOWEST, HIGHEST = -(2**31), 2**31 - 1
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, np.inf, -np.inf, np.nan]


def counting(*shape, dtype=F32):
    return (np.arange(np.prod(shape, dtype=int)) % 97 + 1).reshape(shape).astype(dtype)


def exact(function, *arguments, donate=()):
    return Case(function, [arguments], donate, exact=True)


def indices():
    lists = [[0, 4, 2, 2], [-1, 5, -6, 1], [10**6, 3, LOWEST, HIGHEST], [7, -9, 2**30, 10**6], [1, 1, 1, 9]]
    vectors, x, rows = np.array(lists, I32), counting(5, 6), -counting(4, 6)

    def over(function, *arguments, dtype=I32):
        return Case(function, [(vector.astype(dtype), *arguments) for vector in vectors], exact=True)

    def window(i, x, updates, scatter):
        numbers = lax.ScatterDimensionNumbers((1, 2), (), (0, 1))
        return scatter(x, jnp.stack([i, i[::-1]], -1), updates, numbers, mode="drop")

    def every_dtype(i, x, rows):
        return [x.astype(t).at[i].max(rows.astype(t)) for t in (BF16, F16, I8, U16, BOOL)]

    def in_loop(i, x):
        return lax.fori_loop(0, 4, lambda n, x: x.at[i[n]].add(x[i[3 - n]]), x)

    def slices(i, x):
        return [lax.dynamic_slice(x, (i[n], i[n + 1]), (2, 3)) for n in (0, 2)], lax.dynamic_slice_in_dim(
            x, i[0], 2
        )

    def updated_slices(i, x, rows):
        return lax.dynamic_update_slice(x, rows[:2, :3], (i[2], i[3])), lax.dynamic_update_slice_in_dim(
            x, rows[:2], i[0], 0
        )

    modes = ("clip", "fill", "promise_in_bounds")
    many = np.random.default_rng(0).integers(-300, 300, 70_000).astype(I32)
    cases = {
        "gather_modes": over(lambda i, x: [x.at[i].get(mode=mode) for mode in modes], x),
        "gather_axes": over(lambda i, x: (x[:, i], x[i, i[::-1]], x[i[0]], x[i[:, None], i], x[i, 1:3]), x),
        "gather_vmapped": over(lambda i, x: jax.vmap(lambda row, at: row[at])(x, i), rows),
        "gather_windows": over(
            lambda i, x: jax.vmap(lambda at: lax.dynamic_slice(x, (at, at), (2, 3)))(i), x
        ),
        "gather_from_slices": over(
            lambda i, x: [
                jnp.repeat(part, 16, 1) + 1
                for part in (x[..., 0][i], x[:, 1:3, 1][i], x[:, 1][i], x[..., 1][::-1])
            ],
            counting(5, 3, 2, dtype=BF16),
        ),
        "take": over(lambda i, x: (jnp.take(x, i, 0), jnp.take_along_axis(x[:4], i[:, None], 1)), x),
        "scatter_set": over(lambda i, x, r: [x.at[i].set(r, mode=mode) for mode in modes], x, rows),
        "scatter_combined": over(
            lambda i, x, r: [getattr(x.at[i], how)(r) for how in ("add", "subtract", "mul", "min", "max")],
            x,
            rows,
        ),
        "scatter_axes": over(
            lambda i, x, r: (
                x.at[:, i].set(r[:, :5].T),
                x.at[i, i[::-1]].add(r[0, :4]),
                x.at[i[0]].set(r[0]),
                x.at[i, 1:3].set(0),
            ),
            x,
            rows,
        ),
        "scatter_static": over(
            lambda i, x: (x.at[1:3].set(0), x.at[:, ::2].add(1), x.at[...].mul(2), x.at[7].set(0)), x
        ),
        "scatter_windows": over(
            lambda *a: [window(*a, scatter) for scatter in (lax.scatter, lax.scatter_add)],
            x,
            -counting(4, 2, 3),
        ),
        "scatter_vmapped": over(
            lambda i, x: (
                jax.vmap(lambda row, at: row.at[at].set(9))(x, i),
                jax.vmap(lambda row, at: row.at[at].add(9))(x[:2], i.reshape(2, 2)),
                jax.vmap(lambda row, at: lax.dynamic_update_slice(row, jnp.zeros(2), (at,)))(x, i),
            ),
            rows,
        ),
        "scatter_dtypes": over(every_dtype, x - 9, rows + 20),
        "scatter_many": exact(
            lambda i: (jnp.zeros(200, I32).at[i].add(1), jnp.zeros(200, I32).at[i].set(jnp.arange(len(i)))),
            many,
        ),
        "slices": over(slices, x),
        "updated_slices": over(updated_slices, x, rows),
        "indices_in_loop": over(in_loop, x),
        "slices_in_scan": over(
            lambda i, x: lax.scan(
                lambda x, at: (lax.dynamic_update_index_in_dim(x, x[at] + 1, at + 1, 0), x[:, at]), x, i
            ),
            x,
        ),
        "switch": over(lambda i, x: lax.switch(i[0], [jnp.negative, jnp.square, jnp.sign], x), x),
    }
    for dtype in (U32, U8, I8):
        cases[f"indices_{dtype}"] = over(
            lambda i, x: (
                x[i],
                x.at[i].set(0),
                lax.dynamic_slice_in_dim(x, i[2], 2),
                lax.dynamic_update_slice_in_dim(x, -x[:2], i[0], 0),
            ),
            x,
            dtype=dtype,
        )
    return cases


def memory():
    x, y, i, rows, yes = counting(5, 8), -counting(5, 8), np.array([1, 2], I32), counting(2, 8) + 50, np.True_

    def put(x, i, rows):
        return lax.dynamic_update_slice_in_dim(x, rows, i[0], 0)

    def branches(function, *arguments, donate=()):
        return Case(function, [(flag, *arguments) for flag in (yes, ~yes)], donate, exact=True)

    def loops(function, *arguments, donate=()):
        return Case(function, [(np.int32(n), *arguments) for n in (0, 1, 2, 5)], donate, exact=True)

    def in_pages(x, rows):
        slices = jnp.array([[1], [0], [2]], I32)
        return ops.kv_cache_update(
            rows.reshape(2, 2, 4), slices, x.reshape(5, 2, 4), jnp.ones(1, I32), page_size=5
        )

    functions = {
        "set": lambda x, i, rows: x.at[i].set(rows),
        "add": lambda x, i, rows: x.at[i].add(rows),
        "slice": put,
        "reshaped": lambda x, i, rows: x.reshape(-1).at[i].set(0).reshape(x.shape),
        "part": lambda x, i, rows: (x[1:].at[i].set(rows), put(x[:4], i, rows)),
        "static": lambda x, i, rows: lax.dynamic_update_slice(x, rows, (1, 0)),
        "from_itself": lambda x, i, rows: x.at[i].set(x[:2]),
        "shifted": lambda x, i, rows: lax.dynamic_update_slice(x, x[:4], (1, 0)),
        "moved": lambda x, i, rows: put(x, i, lax.dynamic_slice_in_dim(x, i[1], 3)),
        "rotated": lambda x, i, rows: jnp.concatenate([x[1:], x[:1]]),
        "new_shifted": lambda x, i, rows: (
            (new := x + 1).at[1:].set(new[:4]),
            (old := x * 2).at[i].set(old[:2]),
        ),
        "modified": lambda x, i, rows: x.at[i].set(x[i - 1] + x.max()),
        "old_beside": lambda x, i, rows: (x.at[i].set(rows), x[i], x + 1),
        "old_returned": lambda x, i, rows: (put(x, i, rows), x),
        "old_reshaped": lambda x, i, rows: (x.at[i].set(rows), x.reshape(-1)),
        "forked": lambda x, i, rows: (x.at[i].set(rows), x.at[i + 1].set(rows)),
        "between": lambda x, i, rows: ((new := x.at[i].set(rows)).at[i].add(rows), new),
        "read_after": lambda x, i, rows: ((new := x.at[i].set(rows)), new[i] + 1, new),
        "sorted": lambda x, i, rows: jnp.sort(x, descending=True),
        "unused": lambda x, i, rows: (rows, jnp.ones_like(x)),
        "itself": lambda x, i, rows: (x, x, x[1:3]),
        "looped": lambda x, i, rows: lax.fori_loop(
            0, i[1], lambda n, x: put(x, i - n, rows + n.astype(x.dtype)), x
        ),
        "chosen": lambda x, i, rows: lax.cond(i[0] > 0, lambda: x.at[i].set(rows), lambda: x),
    }
    cases = {}
    # One kind after the other, so that a target that takes every second case gets both.
    for kind, donate in (("kept", []), ("donated", [0])):
        for name, function in functions.items():
            cases[f"{kind}_{name}"] = exact(function, x, i, rows, donate=donate)
    for name in ("set", "slice", "reshaped", "looped", "itself", "moved"):
        cases[f"unsigned_{name}"] = exact(functions[name], x.astype(U8), i, rows.astype(U8))
    return cases | {
        "donated_unsigned": exact(put, x.astype(U32), i, rows.astype(U32), donate=[0]),
        "donated_bool": exact(lambda x, i: x.at[i].set(True), x > 20, i, donate=[0]),
        "kept_bits": exact(lambda x, i: lax.bitcast_convert_type(x, I32).at[i].set(0), x, i),
        "kept_pages": exact(lambda x, rows: in_pages(x, rows), x, rows),
        "donated_pages": exact(lambda x, rows: in_pages(x, rows).reshape(x.shape), x, rows, donate=[0]),
        "donors_swapped": exact(lambda x, y, i: (y.at[i].set(1), x.at[i].set(2)), x, y, i, donate=[0, 1]),
        "donors_exchanged": exact(lambda x, y: (y, x), x, y, donate=[0, 1]),
        "donors_crossed": exact(
            lambda x, y, i: (x.at[i].set(y[:2]), y.at[i].set(x[:2])), x, y, i, donate=[0, 1]
        ),
        "twice": exact(lambda x: ((new := x + 1), new, new.reshape(-1), new[1:]), x),
        "constants": exact(lambda x: (y, y, jnp.zeros(3), 7, jnp.arange(4)), x),
        "constant_updated": Case(
            lambda i: (jnp.asarray(y).at[i].add(1), put(y, i, rows)), [(i,), (i - 1,)], exact=True
        ),
        "branch_arguments": branches(lambda p, x, y: lax.cond(p, lambda: (x, y), lambda: (y * 2, x)), x, y),
        "branch_scratch": branches(
            lambda p, x: lax.cond(p, lambda: jnp.sort(x, 0) + x.max(), lambda: x[::-1]), y
        ),
        "loop_swaps": loops(
            lambda n, x, y: lax.fori_loop(0, n, lambda _, c: (c[1], c[0] + c[1][::-1]), (x, y)), x, y
        ),
        "loop_reverses": loops(
            lambda n, x: lax.fori_loop(0, n, lambda _, x: x[::-1] + x.max(0), x), x, donate=[1]
        ),
        "loop_in_scratch": loops(lambda n, x: lax.fori_loop(0, n, lambda _, x: x[::-1] + 1, x * 2).T, x),
        "loop_same_start": loops(
            lambda n, x: lax.fori_loop(
                0, n, lambda k, c: (c[0].at[k].set(0), c[1].at[k].add(c[0][k])), (x, x)
            ),
            x,
        ),
        "loop_invariant": loops(lambda n, x: lax.fori_loop(0, n, lambda k, c: c + x.at[k].set(0), x), x),
        "loop_invariant_inside": loops(
            lambda n, x: lax.fori_loop(
                0,
                n,
                lambda k, c, z=x + 1: c + z.at[k].set(0) + lax.dynamic_update_index_in_dim(z, c[0], k, 0),
                x,
            ),
            x,
        ),
        "loop_nested": loops(
            lambda n, x: lax.fori_loop(
                0, n, lambda k, x: lax.fori_loop(0, k, lambda j, x: x.at[j].add(x[k]), x), x
            ),
            x,
        ),
        "loop_until": exact(lambda x: lax.while_loop(lambda x: x.sum() < 1e5, lambda x: x * 2, x), x),
        "scan_stacks": exact(lambda x: lax.scan(lambda c, row: (c + row, c), x[0], x), x),
        "submissions": exact(
            lambda x, i: (
                a := jnp.sort(x, 0)[::-1] + 1,
                b := put(a * 2, a[0].astype(I32) % 3, a[:2]),
                put(b + a, i, b[:2]),
            ),
            x,
            i,
        ),
    }


def overwrites():
    """Each updates an array whose buffer IREE would share with a step that needs the old contents."""
    x, i, rows, add = counting(8, 64), np.array([1, 4], I32), counting(2, 64) * 10, ops.residual_add
    hide = lax.optimization_barrier

    def rounds(i, step, *start):
        return lax.fori_loop(0, i[1], lambda k, carried: step(k, *carried), start)

    def either(i, x):
        return lax.cond(i[0] > 0, lambda: x, lambda: x * 2)

    def in_every_round(x, i):
        return rounds(i, lambda k, total: (total + x.at[k].set(0),), jnp.ones_like(x))

    def appended(keys, values):
        return ops.kv_cache_append(keys[None], values[None], rows[None], -rows[None], 1)

    functions = {
        "read_beside_other_work": lambda x, i: (
            add(t := add(x, x), x),
            add(t.at[3:5].set(rows), add(x, -x[::-1])),
        ),
        "read_across_a_wait": lambda x, i: (
            add(t := add(x, x), x)
            + lax.dynamic_slice_in_dim(new := t.at[i].set(rows), new[1, 0].astype(I32) % 3, 1)
        ),
        "from_itself": lambda x, i: lax.dynamic_update_slice(t := add(x, x), t[:-1] + t[1:], (1, 0)),
        "scanned_twice": lambda x, i: lax.scan(
            lambda c, row: ((h := c[0] * 2 + row, h), h), (x[0] * 0, x[0] * 0), x
        ),
        "one_cache_twice": lambda x, i: appended(x, x),
        "equal_caches": lambda x, i: (appended(x + 1, x + 1), appended(x * 0, jnp.zeros_like(x))),
        "zero_caches": lambda x, i: appended(jnp.zeros_like(x), jnp.zeros_like(x)),
        "after_a_barrier": lambda x, i: hide(x).at[i].add(rows),
        "beside_a_barrier": lambda x, i: (hide(t := add(x, x)), t.at[i].add(rows)),
        "checkpointed": lambda x, i: jax.grad(jax.checkpoint(lambda y: (y.at[i].add(rows) ** 2).sum()))(x),
        "after_a_branch": lambda x, i: either(i, x).at[i].add(rows),
        "beside_a_branch": lambda x, i: (either(i, t := add(x, x)), t.at[i].add(rows)),
        "after_no_rounds": lambda x, i: rounds(i * 0, lambda k, c: (c * 2,), x)[0].at[i].add(rows),
        "in_every_round": lambda x, i: in_every_round(add(x, x), i),
        "carried_twice": lambda x, i: rounds(
            i, lambda k, a, b: (t := add(a.at[k].set(0), b.at[k + 1].add(5)), t), x + 1, x + 2
        ),
        "carried_into_a_barrier": lambda x, i: lax.fori_loop(
            0,
            3,
            lambda k, c: (hide(hide(c[0]) * 2 + 1) * 2, c[1] + hide(c[0])),
            (lax.cond(i[0] > 1, lambda: x @ x.T @ x, lambda: x * 2), hide(x * 3)),
        )[1],
        "carried_constant": lambda x, i: rounds(i, lambda k, a, b: (a * 0, a.at[k].set(1) + b), x + 1, x),
    }
    return {name: exact(function, x, i) for name, function in functions.items()} | {
        "unsigned_and_carried": exact(
            lambda x, i: (new := x.at[i].set(1), rounds(i, lambda k, c: (c + 1,), new)),
            x.astype(U8),
            i,
            donate=[0],
        ),
        "donated_and_updated_again": exact(
            lambda x, i: ((new := x.at[i].set(rows)).reshape(-1).at[i].add(3), new, new), x, i, donate=[0]
        ),
    }


def divisions():
    """Every pair of each dtype's edges, in arrays that IREE splits into vectors."""

    def divided(a, b):
        return a // b, a % b, lax.div(a, b), lax.rem(a, b), (a & 15) // 3, (a & 127) % 9

    cases = {}
    for dtype in (I8, U8, U16, I32, U32):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        edges = [0, 1, 2, 3, 7, 100, -1, -2, -7, low, low + 1, high, high - 1, high // 2, high // 2 + 1, 99]
        pairs = np.meshgrid(*[np.tile(np.array(edges).astype(dtype), 2)] * 2)
        cases[f"divided_{dtype}"] = exact(divided, *pairs)
    return cases


def _around_ties():
    """Every f32 that is next to a bf16, f16 or fp8 value, or to the tie between two."""
    high = np.arange(65536, dtype=U32) << 16
    lows = (0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF)
    return np.concatenate([high | low for low in lows]).view(F32)


def numbers():
    def cast(values, *dtypes):
        def function(x):
            return [x.astype(dtype) for dtype in dtypes]

        return Case(function, [(values,)], exact=True, reference=function)

    def normal(values):
        """Devices may flush what is subnormal in f32, as JAX does."""
        with np.errstate(invalid="ignore"):
            return np.where(np.abs(values.astype(F32)) < ml_dtypes.finfo(F32).tiny, 0, values).astype(
                values.dtype
            )

    patterns, fp8 = np.arange(65536, dtype=U16), np.arange(256, dtype=U8).view(FP8)
    special = np.array(SPECIAL, F32)
    left, right = (grid.ravel() for grid in np.meshgrid(special, special))
    large = np.array(
        [*SPECIAL, 127.9, 128, -129, 255.5, 256, 4e4, 7e4, 2**31, -(2**31), 3e9, -3e9, 2**32, 1e30, -0.9], F32
    )
    whole = np.array([0, 1, -1, 7, -7, 8, 31, 32, 33, 200, LOWEST, HIGHEST], I32)
    pairs = [grid.ravel() for grid in np.meshgrid(whole, whole)]
    rows = np.tile(counting(6, 1) * 0 + np.linspace(-3, 3, 300, dtype=F32), 1)
    rows[0, [70, 200]], rows[1], rows[2, [5, 299]], rows[3], rows[4, 0], rows[5, 100:] = (
        np.nan,
        -np.inf,
        np.inf,
        2,
        np.nan,
        -np.inf,
    )
    empty, x, bytes_ = np.zeros((0, 4), F32), counting(3, 4), np.arange(256, dtype=U8).reshape(8, 32)

    def extremes(x):
        return x.max(-1), x.min(-1), x.argmax(-1), x.argmin(-1), x.max(0), lax.cummax(x, 1)

    def orders(x):
        return jnp.sort(x), jnp.argsort(x), lax.top_k(x, 120), lax.top_k(x, 290), lax.top_k(x, 1)

    def functions_of(x):
        names = "exp expm1 log log1p tanh sqrt sin cos arctan"
        return [getattr(jnp, name)(x) for name in names.split()], lax.rsqrt(x), lax.logistic(x), lax.erf(x)

    cases = {
        "fp8_from_f32": cast(_around_ties(), FP8),
        "fp8_from_bf16": cast(patterns.view(BF16), FP8),
        "fp8_from_f16": cast(patterns.view(F16), FP8),
        "fp8_from_int": cast(np.arange(-500, 500, dtype=I32), FP8),
        "fp8_widened": cast(fp8, F32, BF16, F16),
        "fp8_round_trip": exact(
            lambda x: jnp.clip(x, -448, 448).astype(FP8).astype(F32), normal(_around_ties())
        ),
        "fp8_moved": exact(
            lambda x, i: (x.T, x[i], x.at[i].set(x[:2]), jnp.pad(x, 1), jnp.where(x > 1, x, 0)),
            fp8.reshape(16, 16),
            np.array([3, 1], I32),
        ),
        "fp8_arithmetic": exact(
            lambda x: (x * x, -x, x.max(-1), jnp.abs(x), x.astype(I8)), fp8.reshape(16, 16)
        ),
        "fp8_matmul": Case(
            lambda x: jnp.matmul(x, x.T, preferred_element_type=F32), [(fp8[:96].reshape(6, 16),)]
        ),
        "halves_from_f32": cast(normal(_around_ties()), BF16, F16),
        "halves_from_bf16": cast(normal(patterns.view(BF16)), F16, F32),
        "halves_from_f16": cast(patterns.view(F16), BF16, F32),
        "halves_round_trip": exact(
            lambda x: [x.astype(t).astype(F32) for t in (BF16, F16)], np.linspace(1, 2, 999, dtype=F32)
        ),
        "halves_from_int": exact(
            lambda x: [a.astype(t) for t in (BF16, F16, F32) for a in (x, x.astype(U32), x > 0)],
            np.concatenate([whole, whole + 257]),
        ),
        "reduce_precision": exact(lambda x: lax.reduce_precision(x, 5, 2), large),
        "rounding": exact(
            lambda x: (jnp.round(x), lax.round(x), jnp.floor(x), jnp.ceil(x), jnp.sign(x)),
            np.array([*large, 1.5, 2.5, 0.49999997, 8388609], F32),
        ),
        "shifts": exact(lambda a, b: (a << b, a >> b, lax.shift_right_logical(a, b)), *pairs),
        "bits": exact(lambda a: (lax.population_count(a), lax.clz(a), abs(a), a**3, jnp.sign(a)), whole),
        "bit_views": exact(
            lambda x: (x.view(U32), x.view(I16), x.view(U32).view(I8), x.view(BF16)[:1]), bytes_
        ),
        "bools": exact(
            lambda p, q: (
                p & q,
                p ^ q,
                ~p,
                p | q,
                p < q,
                p.sum(),
                p.any(0),
                jnp.cumsum(p, 1),
                p.T,
                p.argmax(1),
                jnp.concatenate([p, q]),
            ),
            x % 2 > 0,
            x % 3 > 0,
        ),
        "bytes": exact(
            lambda a, u: (
                a + a,
                a * a,
                a // 3,
                a.max(1),
                u.max(1),
                u.sum(0),
                u > 100,
                u >> 1,
                a.astype(F32),
                u.astype(F32),
                jnp.sort(u[:, ::-1]),
            ),
            bytes_.view(I8),
            bytes_,
        ),
        "byte_products": Case(
            lambda u, a: (
                [
                    jnp.matmul(p.astype(t), q.astype(t).T)
                    for t in (I32, F32)
                    for p, q in ((u, u), (u, a), (a > 0, a))
                ]
                + [
                    jnp.matmul(u, u.T, preferred_element_type=I32),
                    jnp.matmul(u, a.T, preferred_element_type=I32),
                    (u > 100) @ (a > 0).T,
                ]
            ),
            [(bytes_, bytes_.view(I8))],
        ),
        "comparisons": exact(
            lambda a, b: (a < b, a >= b, a == b, a != b, jnp.isnan(a), jnp.isfinite(a)), left, right
        ),
        "float_remainder": Case(
            lambda a, b: (a % b, a // b, lax.rem(a, b)), [(counting(40) - 20.5, counting(40) % 7 - 3.25)]
        ),
        "powers": Case(lambda a, b: (a**b, 2**a, a**0.5, a**-2), [(left, right)]),
        "far_angles": Case(lambda x: (jnp.sin(x), jnp.cos(x)), [(np.linspace(-1e6, 1e6, 999, dtype=F32),)]),
        "small_arguments": Case(
            lambda x: [f(x) / x for f in (jnp.expm1, jnp.log1p, jnp.tanh, jnp.sin, lax.erf)],
            [(np.geomspace(1e-12, 1, 99, dtype=F32),)],
        ),
        "empty_results": exact(
            lambda e, x: (e + 1, x[:0], e.T, jnp.sort(e), x[np.zeros(0, I32)], x), empty, x
        ),
        "empty_operands": exact(
            lambda e, x, i: (
                e.sum(0),
                e.max(0, initial=2),
                e.T @ e,
                jnp.concatenate([e, x]),
                x.at[i].set(e),
                jnp.pad(e, 1),
            ),
            empty,
            x,
            np.zeros(0, I32),
        ),
        "complex_rope": Case(
            lambda x: (lambda z: (z.real, z.imag))(lax.complex(x, x + 1) * jnp.exp(1j * x)), [(x,)]
        ),
        "approximate_top_k": exact(
            lambda x: (lax.approx_max_k(x, 3), lax.approx_min_k(x, 2)), counting(2, 40)
        ),
        "running_logsumexp": Case(
            lambda x: (lax.cumlogsumexp(x / 9, 1), lax.cumprod(x / 9, 1)), [(counting(2, 20),)]
        ),
        "odd_offsets": exact(
            lambda x, at: (
                x[1:4],
                lax.dynamic_update_slice(x, x[:1] * 2, (at,)),
                jnp.pad(x, 1, constant_values=5),
                x[at],
            ),
            counting(7, dtype=I8),
            np.int32(3),
        ),
        "padding_values": exact(
            lambda x: [
                jnp.pad(a, 1, constant_values=v)
                for a in (x.astype(BF16), x.astype(F16))
                for v in (0, 2.5, a.max(), jnp.sqrt(a.dtype.type(4)))
            ],
            x,
        ),
        "two_keys": exact(lambda a, b: lax.sort((a, b), num_keys=2), *pairs),
    }
    for dtype in (I32, U32, I8, U8):
        divide = exact(
            lambda a, b: (a // b, a % b, lax.div(a, b), lax.rem(a, b)), *(p.astype(dtype) for p in pairs)
        )
        cases[f"divide_{dtype}"] = divide
    for dtype in (F32, BF16, F16):
        with np.errstate(over="ignore"):
            wide, *operands = (values.astype(dtype) for values in (large, left, right))
        tails = np.array([*SPECIAL, 20, -20, 100, -100, 1e-3], dtype)
        cases |= {
            f"saturate_{dtype}": exact(lambda x: [x.astype(t) for t in (I32, U32, I16, I8, U8, BOOL)], wide),
            f"pairs_{dtype}": Case(
                lambda a, b: (jnp.maximum(a, b), jnp.minimum(a, b), jnp.clip(a, -1, b), a / b), [operands]
            ),
            f"extremes_{dtype}": exact(extremes, rows.astype(dtype)),
            f"orders_{dtype}": exact(orders, rows.astype(dtype)),
            f"functions_{dtype}": Case(functions_of, [(tails,)]),
        }
    return cases


def around_ops():
    draw = Draw()
    x, gain, dense = (draw.uniform(shape, F32, -1, 1) for shape in ((4, 64), (64,), (3, 64, 64)))
    weight, flat = draw.affine((64, 64), F32, 4, 32), draw.uniform((300,), F32, -1, 1)

    def block(x, gain, weight):
        return ops.affine_linear(ops.rms_norm(x, gain, eps=1e-5), weight)

    def norm(x):
        return ops.rms_norm(x, gain[: x.shape[-1]], eps=1e-5)

    def results_read_again(x):
        twice, updated, sliced = norm(x), norm(x + 1), norm(x + 2)
        return twice, twice, twice.ravel(), updated.at[1].set(0), updated, sliced[1:3], sliced, norm(sliced)

    def stray_indices(i, x):
        """The function computes them, so no guard on the host sees them."""
        i, pages, one = -i, jnp.tile(x, (4, 1)).reshape(4, 2, 2, 64), jnp.ones(1, I32)
        slices = jnp.stack([i[:1], 0 * one, 2 * one])
        return (
            ops.embedding_lookup(x, i),
            ops.kv_cache_update(-pages[0], slices, pages.reshape(8, 2, 64), one, page_size=2),
            ops.ragged_paged_attention(x[:1, None], pages, 6 * one, i[None], jnp.arange(2), one),
        )

    functions = {
        "in_scan": (lambda x, ws: lax.scan(lambda h, w: (ops.linear(norm(h), w), norm(h)), x, ws), x, dense),
        "in_loop": (
            lambda n, x, *rest: lax.fori_loop(0, n, lambda _, h: block(h, *rest), x),
            np.int32(3),
            x,
            gain,
            weight,
        ),
        "in_branch": (
            lambda x, *rest: lax.cond(x[0, 0] > -2, block, lambda x, *_: x, x, *rest),
            x,
            gain,
            weight,
        ),
        "vmapped": (jax.vmap(block, (0, None, None)), dense, gain, weight),
        "vmapped_weights": (jax.vmap(ops.linear, (None, 0)), x, dense),
        "in_jit": (lambda *a: jax.jit(block)(*a) + jax.checkpoint(block)(*a), x, gain, weight),
        "constant_weights": (lambda x: ops.linear(block(x, gain, weight), dense[0]), x),
        "only_constants": (lambda y: block(x, gain, weight) + y, x),
        "same_twice": (lambda x: ops.linear(x, x), x),
        "on_slices": (lambda f: ops.rms_norm(f[1:129].reshape(2, 64), f[131:195] * 1 + 0, eps=1e-5), flat),
        "on_moving_slices": (
            lambda f, at: norm(lax.dynamic_slice_in_dim(f, at, 64)[None]),
            flat,
            np.int32(3),
        ),
        "on_slices_in_loop": (lambda f: lax.fori_loop(0, 2, lambda _, h: norm(h), f[1:65][None]), flat),
        "on_slices_in_branch": (
            lambda f: norm(lax.cond(f[0] > -2, lambda: f[1:65], lambda: f[3:67])[None]),
            flat,
        ),
        "on_odd_rows": (lambda f: lax.map(lambda row: norm(row[None]), f[:21].reshape(3, 7)), flat),
        "into_concatenate": (
            lambda f, x: jnp.concatenate([f[:3], norm(x).ravel(), f[:1], norm(x + 1).ravel()]),
            flat,
            x,
        ),
        "into_update": (
            lambda f, x, at: lax.dynamic_update_slice(f, norm(x).ravel(), (at,)),
            flat,
            x,
            np.int32(3),
        ),
        "on_aligned_slices": (lambda x: jnp.concatenate([norm(x[2:]), norm(x[1:2])]), x),
        "on_static_rows": (
            lambda f: norm(jnp.concatenate([f[:0], f[:21].reshape(3, 7)[np.array([1])][0]])[None]),
            flat,
        ),
        "into_pad": (lambda x: jnp.pad(norm(x).ravel(), 1), x),
        "results_read_again": (results_read_again, x),
    }
    cases = {name: Case(function, [arguments]) for name, (function, *arguments) in functions.items()}
    strays = -np.array([[2, 0, 3], [-1, 4, 1], [8, 10**6, -HIGHEST], [10**6, HIGHEST, -9]], I32)
    return cases | {"stray_indices": Case(stray_indices, [(i, x) for i in strays])}
