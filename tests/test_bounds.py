"""No index, however wrong, makes a kernel read or write outside a buffer.

A stray access is not always seen from outside: a Vulkan driver may clip it. So every load and store
of every kernel is compiled with a check here. Apart from that, real guard values surround the buffers.
"""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import harness
from quiree import AffineWeight, DeviceArray
from quiree.compiler import entries
from quiree.ops.draw import Draw
from quiree.runtime import trees
from quiree.runtime.arrays import PackedWeight
from quiree.runtime.devices import open_device
from quiree.runtime.dtypes import I32, U8
from quiree.targets import builder as b
from quiree.targets.builder.memory import Buffer
from quiree.targets.catalog import first_that_runs
from quiree.targets.variant import DeclinedError, Site

WILD = np.array([-1, -2, 0, 1, 2, 3, 7, 31, 33, 130, 1_000_000, 2**30, 2**31 - 1, -(2**31)], I32)
GUARD, GUARD_BYTES = 0xA5, 4096
ROUNDS = 6


def make_example(op, parameters):
    return op.example(Draw(), **{key: value for key, value in parameters.items() if key != "seed"})


def is_index(leaf):
    return leaf.dtype == I32


CASES = {
    name: (op, example)
    for name, (op, parameters) in entries.builtin_cases(full=False).items()
    if any(map(is_index, trees.leaves(list((example := make_example(op, parameters)).arrays.values()))))
}


def program_of(name):
    op, example = CASES[name]
    function = functools.partial(op.function, **example.options)
    return harness.traced(name, function, *example.arrays.values(), donate=op.updates)


def with_wild_indices(example, seed):
    """From a few wrong entries, which get past the first checks, to all of them."""
    random = np.random.default_rng(seed)

    def spoil(leaf):
        if not is_index(leaf):
            return leaf
        wrong = random.random(leaf.shape) < (0.1, 0.4, 1)[seed % 3]
        return np.where(wrong, random.choice(WILD, leaf.shape), leaf).astype(I32)

    return jax.tree.map(spoil, tuple(example.arrays.values()))


def test_every_op_that_takes_indices_is_covered():
    guarded = {op.name for op, _ in CASES.values()}
    assert guarded >= {
        "affine_linear",
        "embedding_lookup",
        "kv_cache_update",
        "kv_cache_append",
        "qk_norm_rope",
    }
    assert guarded >= {
        "gather_qmm",
        "expert_gate",
        "expert_reduce",
        "flash_attention",
        "ragged_paged_attention",
    }


class Watch:
    """Makes each launch report whether any access fell outside its buffer."""

    def __init__(self, patch):
        self.strayed, self.raised = None, []
        launch, store = b.launch, Buffer.store

        def watched_launch(name, backend, grid, body, inputs, outputs=(), updated=()):
            def watched_body(*buffers):
                self.strayed = b.Variable(0, I32)
                body(*buffers[: len(inputs)], *buffers[len(inputs) + 1 :])
                with b.when(self.strayed.differs(0)):
                    store(buffers[len(inputs)], 0, 1)

            flag, *results = launch(
                name, backend, grid, watched_body, inputs, outputs, [jnp.zeros(1, I32), *updated]
            )
            self.raised.append(flag)
            return results

        patch.setattr(b, "launch", watched_launch)
        patch.setattr(
            Buffer, "load", self._checked(Buffer.load, lambda lanes=1, count=None, offset=0: (lanes, count))
        )
        patch.setattr(
            Buffer,
            "store",
            self._checked(Buffer.store, lambda value, count=None: (getattr(value, "lanes", 1), count)),
        )

    def _checked(self, access, extent):
        def checked(buffer, at, *arguments, **options):
            start = b.as_index(at) + options.get("offset", 0)
            lanes, count = extent(*arguments, **options)
            touched = b.as_index(lanes if count is None else b.minimum(count, lanes))
            outside = (touched > 0) & ((start < 0) | (start > buffer.size - touched))
            self.strayed.set(b.where(outside, 1, self.strayed))
            return access(buffer, at, *arguments, **options)

        return checked


@pytest.fixture(scope="module")
def watched(target):
    """For each case, an entry that returns how many of its launches strayed; and one that always does."""
    variant, _ = first_that_runs(target)
    with pytest.MonkeyPatch.context() as patch:
        watch = Watch(patch)

        def stray(x):
            grid = b.Cores(1) if variant.backend == "cpu" else b.Blocks((1,), 1)
            b.launch(
                "stray",
                variant.backend,
                grid,
                lambda x, y: y.store(0, x[x[0]]),
                [x],
                [trees.Tensor((1,), "int32")],
            )
            return watch.raised.pop()

        def flags_of(op, options):
            def function(*arguments):
                # The kernel is called directly, so that its launches are in this trace.
                with pytest.MonkeyPatch.context() as inner:
                    inner.setattr(type(op), "__call__", functools.partialmethod(run_kernel, variant))
                    op.function(*arguments, **options)
                flags, watch.raised = watch.raised, []
                return sum(flags[1:], flags[0])

            return function

        programs = [harness.traced("stray", stray, np.zeros(4, I32))]
        programs += [
            harness.traced(name, flags_of(op, e.options), *e.arrays.values())
            for name, (op, e) in CASES.items()
        ]
    return harness.load(programs, target)


def run_kernel(op, variant, *operands, **options):
    def packed(operand):
        if variant.layout and isinstance(operand, AffineWeight):
            return PackedWeight.of(trees.describe(operand), variant.layout.name, variant.layout.pack(operand))
        return operand

    for kernel in variant.kernels(op.name):
        with contextlib.suppress(DeclinedError):
            return kernel(Site(variant), *map(packed, operands), **options)
    raise AssertionError(f"{op.name} has no kernel")


def test_the_watch_sees_a_stray_read(watched):
    assert [np.asarray(watched.stray(np.full(4, index, I32))).item() for index in (3, 4, -1)] == [0, 1, 1]


@pytest.mark.parametrize("name", CASES)
def test_no_access_strays(watched, name):
    for seed in range(ROUNDS):
        assert np.asarray(watched[name](*with_wild_indices(CASES[name][1], seed))).item() == 0, seed


@pytest.fixture(scope="module")
def on_cpu():
    return harness.load([program_of(name) for name in CASES], "cpu")


@pytest.mark.parametrize("name", CASES)
def test_guard_values_around_every_buffer_survive(on_cpu, name):
    device, surrounded = open_device("cpu"), []

    def surround(array):
        memory = np.full(array.nbytes + 2 * GUARD_BYTES + 64, GUARD, U8)
        start = GUARD_BYTES + -(memory.ctypes.data + GUARD_BYTES) % 64
        inside = memory[start : start + array.nbytes]
        inside[:] = np.frombuffer(array.tobytes(), U8)
        surrounded.extend([memory[:start], memory[start + array.nbytes :]])
        return DeviceArray(device, array.shape, array.dtype, array.nbytes, device.borrow(inside))

    entry = on_cpu[name]
    for seed in range(ROUNDS):
        arguments = jax.tree.map(surround, with_wild_indices(CASES[name][1], seed))
        out = trees.build(
            entry.signature.result, lambda tensor: surround(np.zeros(tensor.shape, tensor.dtype))
        )
        entry(*arguments, out=None if entry.signature.aliases else out)
    assert all((guard == GUARD).all() for guard in surrounded)
