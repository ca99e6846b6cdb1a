import ml_dtypes
import numpy as np
import pytest

import quiree
from quiree.runtime.dtypes import BF16, F16, F32, FP8, I8, I32, U8, U16, U32
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets.catalog import resolve
from quiree.targets.codes import code_at

THREADS = 32


def run(target, body, inputs, outputs, items, updated=()):
    """Runs `body(item, *buffers)` for each of `items`, on cores or on threads."""
    backend = resolve(target)[0].backend

    def on_cores(*buffers):
        for item in b.share(items):
            body(item, *buffers)

    def on_threads(*buffers):
        item = b.workgroup() * THREADS + b.thread()
        with b.when(item < items):
            body(item, *buffers)

    grid = b.Cores(items) if backend == "cpu" else b.Blocks((-(-items // THREADS),), THREADS)

    def function(given, changed):
        return b.launch(
            "test", backend, grid, on_cores if backend == "cpu" else on_threads, given, outputs, changed
        )

    return [np.asarray(result) for result in quiree.jit(function, target=target)(inputs, list(updated))]


def same_floats(actual, expected):
    nan = np.isnan(expected.astype(F32))
    bits = f"u{expected.itemsize}"
    return np.array_equal(np.isnan(actual.astype(F32)), nan) and np.array_equal(
        actual.view(bits)[~nan], expected.view(bits)[~nan]
    )


@pytest.mark.parametrize("lanes", [1, 8])
def test_every_narrow_float_widens_exactly(target, lanes):
    patterns = np.arange(65536, dtype=U16)
    inputs = [patterns.view(BF16), patterns.view(F16), patterns.astype(U8).view(FP8)]

    def body(item, *buffers):
        for source, result in zip(buffers[:3], buffers[3:], strict=True):
            result.store(item * lanes, source.load(item * lanes, lanes))

    results = run(target, body, inputs, [Tensor.of([65536], F32)] * 3, 65536 // lanes)
    for given, result in zip(inputs, results, strict=True):
        assert same_floats(result, given.astype(F32))


@pytest.mark.parametrize("lanes", [1, 8])
def test_stores_round_to_nearest_even(target, lanes):
    high = np.arange(65536, dtype=U32) << 16
    values = np.concatenate(
        [high | low for low in (0, 1, 0x0FFF, 0x1000, 0x1001, 0x3000, 0x8000, 0xFFFF)]
    ).view(F32)

    def body(item, source, *results):
        for result in results:
            result.store(item * lanes, source.load(item * lanes, lanes))

    dtypes = BF16, F16, FP8
    results = run(
        target, body, [values], [Tensor.of(values.shape, dtype) for dtype in dtypes], values.size // lanes
    )
    for dtype, result in zip(dtypes, results, strict=True):
        with np.errstate(all="ignore"):
            assert same_floats(result, values.astype(dtype)), dtype


def test_loops_and_conditions_carry_variables(target):
    x = np.random.default_rng(0).integers(-128, 128, (40, 24), dtype=I8)

    def body(row, source, sums, largest):
        total, top = b.Variable(0, I32, 4), b.Variable(-1000, I32)
        for column in b.loop(0, 24, 4):
            values = source.load(row * 24 + column, 4)
            top.set(b.maximum(top, values.reduce(b.maximum)))
            with b.when(values[0] > 0):
                for _ in b.loop(row % 3):
                    total += values
        sums[row], largest[row] = total.sum(), top

    sums, largest = run(target, body, [x], [Tensor.of([40], I32), Tensor.of([40], I8)], 40)
    fours = x.reshape(40, 6, 4).astype(I32)
    assert sums.tolist() == ((fours * (fours[..., :1] > 0)).sum((1, 2)) * (np.arange(40) % 3)).tolist()
    assert largest.tolist() == x.max(1).tolist()


def test_arithmetic_matches_numpy(target):
    x, y = np.random.default_rng(1).uniform(0.1, 9, (2, 256)).astype(F32)
    formulas = [
        (lambda p, q: b.divide(p, q), x / y, 0),
        (lambda p, q: b.round_even(b.round_even(p * 2.0) / 2.0), np.rint(np.rint(x * 2) / 2), 0),
        (lambda p, q: b.clamp(-p, -5.0, -2.0) - abs(q - 4.0), np.clip(-x, -5, -2) - abs(y - 4), 0),
        (
            lambda p, q: b.fma(p, q, 1.0) + b.sqrt(p) + b.exp(-q) + b.tanh(p),
            x * y + 1 + np.sqrt(x) + np.exp(-y) + np.tanh(x),
            1e-6,
        ),
        (lambda p, q: b.rounded(p, BF16), x.astype(ml_dtypes.bfloat16).astype(F32), 0),
    ]

    def body(item, first, second, *results):
        for (formula, _, _), result in zip(formulas, results, strict=True):
            result.store(item * 4, formula(first.load(item * 4, 4), second.load(item * 4, 4)))

    results = run(target, body, [x, y], [Tensor.of([256], F32)] * len(formulas), 64)
    for (_, expected, tolerance), result in zip(formulas, results, strict=True):
        np.testing.assert_allclose(result, expected, rtol=tolerance)


def test_codes_of_every_width_are_read_in_order(target):
    widths = 2, 3, 4, 5, 6, 8
    codes = {bits: np.random.default_rng(bits).integers(0, 2**bits, 32) for bits in widths}
    streams = [
        np.frombuffer(
            sum(int(code) << bits * at for at, code in enumerate(codes[bits])).to_bytes(4 * bits, "little"),
            U32,
        )
        for bits in widths
    ]

    def body(item, *buffers):
        for bits, source, result in zip(widths, buffers[:6], buffers[6:], strict=True):
            words = [source[word] for word in range(bits)]
            result.store(0, b.stack([code_at(words, index, bits) for index in range(32)]))

    results = run(target, body, streams, [Tensor.of([32], U8)] * 6, 1)
    assert [result.tolist() for result in results] == [codes[bits].tolist() for bits in widths]


def test_an_update_in_place_spares_an_argument_that_was_not_donated(target):
    backend = resolve(target)[0].backend
    grid = b.Cores(1) if backend == "cpu" else b.Blocks((1,), 1)
    function = quiree.jit(
        lambda x: b.launch("mark", backend, grid, lambda y: y.store(2, 7.0), [], updated=[x])[0],
        target=target,
    )
    resident = function.put(np.zeros(4, F32))
    assert np.asarray(function(resident)).tolist() == [0, 0, 7, 0]
    assert np.asarray(resident).tolist() == [0, 0, 0, 0]


def test_gpu_threads_meet_in_scratch(target):
    backend = resolve(target)[0].backend
    if backend == "cpu":
        pytest.skip("a CPU workgroup has one thread")

    def body(source, result):
        shared, thread = b.scratch(4 * THREADS, F32, lanes=4), b.thread()
        shared.store(thread * 4, source.load(thread * 4, 4))
        b.barrier()
        result.store(thread * 4, shared.load((THREADS - 1 - thread) * 4, 4))

    x = np.arange(4 * THREADS, dtype=F32)
    function = quiree.jit(
        lambda x: b.launch("flip", backend, b.Blocks((1,), THREADS), body, [x], [Tensor.of(x.shape, F32)])[0],
        target=target,
    )
    assert np.array_equal(np.asarray(function(x)), x.reshape(-1, 4)[::-1].ravel())


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: bool(x[0] > 0), "not known while building"),
        (lambda x: x[0] + x[0].to(I32), "convert one"),
        (lambda x: x[0].to(I32) * 0.5, "a float meets"),
        (lambda x: x.load(0, 2) + x.load(0, 4), "2 lanes meets one of 4"),
    ],
)
def test_mistakes_in_a_kernel_are_named(misuse, message):
    with pytest.raises(TypeError, match=message):
        b.launch(
            "wrong", "cpu", b.Cores(1), lambda x, y: misuse(x), [np.zeros(4, F32)], [Tensor.of([1], F32)]
        )
