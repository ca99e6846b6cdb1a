"""Calling a loaded module: arguments, results, buckets, donation and prepared calls."""

import collections
import ctypes
import dataclasses
import functools
import subprocess
import threading
import weakref
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from iree.runtime import MemoryType

import harness
import quiree
from answers import assert_close
from quiree import ops
from quiree.compiler.tracing import parameter_names, trace
from quiree.ops.draw import Draw
from quiree.ops.op import OPS
from quiree.runtime import cuda_context, functions
from quiree.runtime.devices import DLPACK_CUDA, DLPACK_NONE, Device
from quiree.runtime.dtypes import BF16, F32, I32
from quiree.runtime.functions import Executable
from quiree.targets.catalog import VARIANTS
from requirements import require

DRAW = Draw()
WEIGHT, BANK = DRAW.affine((40, 128), BF16, 4, 64), DRAW.affine((3, 8, 64), BF16, 8, 32)
X, CACHE = DRAW.uniform((70, 128), BF16), DRAW.uniform((6, 4), F32)
ONE, LARGE = np.int32(1), np.arange(1 << 16, dtype=F32)


def nested(pair, table):
    return {"sum": pair[0] + table["b"], "parts": (pair[1] * 2, None)}


def write(cache, at):
    return cache.at[at].set(7.0)


@pytest.fixture(scope="module")
def module(target):
    listed = [
        ("project", lambda x, weight: ops.affine_linear(x, weight), (X, WEIGHT), {"buckets": (1, 4, 16)}),
        ("expert", lambda x, weight, index: ops.affine_linear(x, weight, index), (X[:1, :64], BANK, ONE), {}),
        ("scales", lambda weight: (weight.scales, weight.packed), (WEIGHT,), {}),
        ("nested", nested, ((CACHE, ONE), {"b": CACHE}), {}),
        ("write", write, (CACHE, ONE), {"donate": 0}),
        ("both", lambda cache, other: write(cache, 0) + other, (CACHE, CACHE), {"donate": 0}),
        ("a.dotted name", lambda x: x + 1, (LARGE,), {}),
        ("spent", lambda x: x.at[0].add(7.0).sum(0), (LARGE.reshape(16, -1),), {"donate": 0}),
        ("twice", lambda x: ops.residual_add(x, x), (LARGE.reshape(16, -1),), {}),
    ]
    programs = [
        trace(name, function, dict(zip(parameter_names(function, len(given)), given, strict=True)), **options)
        for name, function, given, options in listed
    ]
    return harness.load(programs, target)


def assert_projected(y, x):
    assert y.dtype == BF16
    assert_close(y, OPS["affine_linear"].reference(np.asarray(x), WEIGHT))


@pytest.mark.parametrize("tokens", [1, 2, 4, 5, 16, 17, 33, 70])
def test_any_token_count_runs_from_the_host_or_the_device(module, tokens):
    x = X[:tokens]
    for given in (x, module.put(x)):
        for weight in (WEIGHT, module.put(WEIGHT)):
            assert_projected(module.project(given, weight), x)
        for out in (np.zeros((tokens, 40), BF16), module.put(np.zeros((tokens, 40), BF16))):
            assert module.project(given, WEIGHT, out=out) is out
            assert_projected(out, x)


def test_a_row_does_not_depend_on_the_others_in_its_bucket(module):
    spoiled = X[:16].copy()
    spoiled[1:] = np.inf
    first_rows = {np.asarray(module.project(x, WEIGHT))[0].tobytes() for x in (X[:16], X[:5], spoiled)}
    assert len(first_rows) == 1


def test_arrays_of_any_library_and_layout_are_taken(module):
    x = X[:4]
    for given in (jnp.asarray(x), np.asfortranarray(x), np.repeat(x, 2, axis=1)[:, ::2]):
        assert_projected(module.project(x=given, weight=WEIGHT), x)
    aligned = np.asarray(jnp.arange(1 << 16, dtype=F32))
    assert np.array_equal(np.asarray(module["a.dotted name"](aligned)), aligned + 1)


def placed(array, offset, writeable=True):
    """A copy that starts so many bytes past a multiple of 64."""
    memory = np.zeros(array.nbytes + 128, np.uint8)
    copy = memory[-memory.ctypes.data % 64 + offset :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...], copy.flags.writeable = array, writeable
    return copy


@pytest.mark.parametrize("offset", [0, 4, 16, 32])
def test_large_host_arrays_may_lie_anywhere(module, offset):
    rows = LARGE.reshape(16, -1)
    for entry, x, right in (module["a.dotted name"], LARGE, LARGE + 1), (module.twice, rows, rows * 2):
        for call in (entry, lambda *given, out, entry=entry: entry.prepare(*given, out=out)()):
            assert np.array_equal(call(placed(x, offset, False), out=placed(x * 0, offset)), right)


def test_the_cpus_kernels_use_numpys_own_memory(module, monkeypatch):
    if not module.target.startswith("cpu"):
        pytest.skip("a GPU has its own memory")
    for method in ("fill_from", "read_into"):
        monkeypatch.setattr(quiree.DeviceArray, method, lambda *_: pytest.fail("it copied"))
    x = placed(LARGE.reshape(16, -1), 16, False)
    assert np.array_equal(module.twice(x, out=placed(x, 48)), x * 2)


def test_a_dropped_results_memory_is_reused_only_once_nothing_reads_it(module):
    add_one = module["a.dotted name"]
    buffer = add_one(LARGE).buffer
    assert add_one(LARGE).buffer is buffer
    shared, run = np.from_dlpack(add_one(LARGE), device="cpu"), add_one.prepare(add_one(LARGE))
    others = [add_one(LARGE * 0) for _ in range(4)]
    assert np.array_equal(shared, LARGE + 1)
    assert np.array_equal(np.asarray(run()), LARGE + 2)
    assert all((np.asarray(other) == 1).all() for other in others)


def test_spare_buffers_are_bounded_and_given_up_when_memory_runs_out():
    device = Device("vulkan", "mock", None, frozenset())
    for number in range(4):
        device.spares.give(100 << 20, number)
    assert [device.spares.take(100 << 20) for _ in range(3)] == [3, 2, None]
    device.spares.give(64, "spare")
    device._allocator = mock.Mock(allocate_buffer=mock.Mock(side_effect=[MemoryError, "new"]))
    assert (device.allocate(128), device.spares.take(64)) == ("new", None)


def test_pytorch_in_and_out(module):
    try:
        import torch
    except ModuleNotFoundError:
        require("torch", "PyTorch is not installed")

    def tensor(array):
        return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)

    weight = quiree.AffineWeight(
        torch.from_numpy(WEIGHT.packed.copy()), tensor(WEIGHT.scales), tensor(WEIGHT.offsets)
    )
    y = torch.from_dlpack(module.project(tensor(X[:3]).requires_grad_(), module.put(weight)))
    assert y.dtype == torch.bfloat16
    assert_projected(y.view(torch.int16).numpy().view(BF16), X[:3])
    large, out = torch.arange(1 << 16, dtype=torch.float32), torch.zeros(1 << 16)
    module["a.dotted name"](large, out=out)
    assert torch.equal(out, large + 1)
    assert quiree.quantize_affine(tensor(X)).packed.tolist() == quiree.quantize_affine(X).packed.tolist()


def test_dlpack_to_numpy(module):
    assert np.array_equal(np.from_dlpack(module.put(CACHE), device="cpu"), CACHE)


class Foreign:
    """Another library's array, which like a CUDA tensor gives up its memory only through DLPack."""

    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, array.dtype
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.fixture
def foreign(module):
    """Makes such arrays in the module's device, over memory of quiree's own."""
    if module.put(ONE).device.dlpack == DLPACK_NONE:
        pytest.skip("DLPack can't share this device's memory")
    return lambda values: Foreign(module.put(values))


def test_other_libraries_arrays_are_read_and_written_in_place(module, foreign):
    x, y, cache = foreign(X[:3]), foreign(np.zeros((3, 40), BF16)), foreign(CACHE)
    run, copied = module.project.prepare(x, WEIGHT, out=y), module.put(x)
    x.array.write(X[3:6])
    assert run() is y
    assert_projected(y.array, X[3:6])
    assert np.asarray(copied).tobytes() == X[:3].tobytes()
    assert module.write(cache, 2, out=cache) is cache
    assert np.asarray(cache.array)[2].tolist() == [7] * 4
    for other in (cache, cache.array):
        with pytest.raises(quiree.ArgumentError, match="cache is written by the call"):
            module.both(cache, other)


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
def test_a_borrowed_array_must_be_whole_and_is_kept_alive(module):
    memory = np.from_dlpack(module.put(np.arange(48, dtype=F32)))
    aligned = np.ndarray(48, F32, (ctypes.c_char * 192).from_address(memory.ctypes.data))
    for array, cause in ((aligned[1:25], "4 bytes past"), (aligned[::2], "strided")):
        with pytest.raises(quiree.ArgumentError, match=f"other can't be shared through DLPack: .*{cause}"):
            module.both(CACHE, Foreign(array.reshape(6, 4)))
    array = aligned[:24].reshape(6, 4)
    run, alive = module.both.prepare(CACHE, Foreign(array)), weakref.ref(array)
    del array
    assert alive() is not None
    assert np.asarray(run())[0].tolist() == [7, 8, 9, 10]
    del run
    assert alive() is None


class CudaDriver(threading.local):
    """Keeps each thread's context, as NVIDIA's does. GPU n's is n + 1."""

    context = None

    def cuDeviceGet(self, device, index):
        device._obj.value = index

    def cuDevicePrimaryCtxRetain(self, context, device):
        context._obj.value = device.value + 1

    def cuCtxGetCurrent(self, context):
        context._obj.value = self.context

    def cuCtxSetCurrent(self, context):
        self.context = context.value

    def cuCtxSynchronize(self):
        return 700 + self.context


@pytest.fixture
def cuda(monkeypatch):
    """The driver, cuda://1, and what IREE is asked to do there, each with the context that it finds."""
    driver, asked, hal = CudaDriver(), [], mock.MagicMock()

    def noting(action, result=mock.DEFAULT):
        return mock.Mock(side_effect=lambda *operands: asked.append((action, driver.context)) or result)

    monkeypatch.setattr(cuda_context, "cuda_driver", lambda: driver)
    monkeypatch.setattr(cuda_context, "_primary_context", cuda_context._primary_context.__wrapped__)
    monkeypatch.setattr(functions, "rt", mock.Mock(VmContext=noting("load")))
    monkeypatch.setattr(functions, "_instance", mock.Mock())
    hal.allocator.allocate_buffer = noting("allocate")
    device = Device("cuda", "a GPU", noting("open", hal), frozenset())
    device.dlpack = DLPACK_CUDA, 1
    return driver, device, asked, noting


@pytest.mark.parametrize(("before", "after"), [(None, 2), (1, 1), (2, 2)])
def test_cuda_works_on_its_own_gpu_whichever_the_thread_had(cuda, before, after):
    driver, device, asked, noting = cuda
    submit = functools.partial(device.submit, noting("submit"), "a call")
    steps = lambda: device.hal, lambda: device.allocate(1), device.take_staging, submit
    for step in (*steps, lambda: Executable(b"", device)):
        driver.context = before
        step()
        assert driver.context == after
    assert asked == [(action, 2) for action in ("open", "allocate", "allocate", "submit", "load")]


def test_waiting_for_other_libraries_restores_cudas_context(cuda):
    driver, device, *_ = cuda
    driver.context, device.has_borrowers = 1, True
    with pytest.raises(quiree.TargetError, match="cuCtxSynchronize gave error 702"):
        device.await_borrowers()
    assert driver.context == 1


def test_cudas_results_arrive_in_memory_that_the_host_caches(cuda):
    _, device, *_ = cuda
    device.take_staging()
    assert device.hal.allocator.allocate_buffer.call_args.args[0] & int(MemoryType.HOST_CACHED)


@pytest.fixture
def gpu(module):
    device = module.put(ONE).device
    if not device.is_queued:
        pytest.skip("the CPU finishes each call")
    return device


def test_queued_calls_run_in_order_on_the_arguments_that_they_were_given(module):
    x, cache, weight = X[:3].copy(), module.put(np.zeros((6, 4), F32)), module.put(WEIGHT)
    run, outs = module.project.prepare(x, weight), np.zeros((2, 40, 37), BF16).transpose(0, 2, 1)
    with quiree.Queue() as queue:
        copies = []
        for step in range(3):
            x[:] = X[step : step + 3]
            copies.append(queue.call(lambda: run().copy()))
            queue.call(module.project, X[step : step + 37].copy(), weight, out=outs[step % 2])
            total = queue.call(module.both, queue.call(module.write, cache, step + 1), np.ones((6, 4), F32))
        with pytest.raises(quiree.ArgumentError, match="matrix_index is 3"):
            queue.call(module.expert, X[:1, :64], BANK, 3)
        assert np.asarray(total)[3].tolist() == [8] * 4
    for step, copy in enumerate(copies):
        assert_projected(copy, X[step : step + 3])
    assert_projected(outs[0], X[2:39])
    assert_projected(outs[1], X[1:38])
    with pytest.raises(quiree.ArgumentError, match="takes a function and then its arguments, not a Dev"):
        queue.call(total)


def test_a_host_result_may_feed_the_next_queued_call(module):
    first, second, add_one = *np.zeros((2, 1 << 16), F32), module["a.dotted name"]
    with quiree.Queue() as queue:
        queue.call(add_one, np.ones(1 << 16, F32), out=first)
        queue.call(add_one, first, out=second)
    assert (second == 3).all()


@pytest.fixture
def gate(module, gpu):
    """Holds the device up until the test signals it, or fails it. A call that waits is let go, and fails."""
    module.project(X[:3], WEIGHT)
    moment = gpu.submit(lambda ready, done: lambda: None, "a gate")
    rescue = threading.Timer(30, moment.semaphore.fail, ["a queued call waited"])
    rescue.start()
    yield moment
    rescue.cancel()


def test_a_queue_does_not_wait_for_the_gpu(module, gate):
    queue, out = quiree.Queue(), np.zeros((3, 40), BF16)
    try:
        queue.call(module.project, X[:3], WEIGHT, out=out)
        assert not out.any()
    finally:
        gate.semaphore.signal(gate.value)
    queue.wait()
    assert_projected(out, X[:3])


def test_a_devices_failure_is_raised_by_the_wait(module, gate):
    queue = quiree.Queue()
    queue.call(module.project, X[:3], WEIGHT)
    gate.semaphore.fail("it broke")
    with pytest.raises(quiree.TargetError, match="a call or a copy failed on"):
        queue.wait()
    assert_projected(module.project(X[:3], WEIGHT), X[:3])


def test_arrays_larger_than_the_staging_buffer(module, gpu):
    values = np.arange(9_000_001, dtype=I32)
    with quiree.Queue() as queue:
        assert np.array_equal(np.asarray(queue.call(module.put, values)), values)


def test_a_function_without_fences_takes_its_turn(module, gpu):
    """Bundles with loops have these."""
    blocking = dataclasses.replace(VARIANTS[module.target], name=f"{gpu.target}:blocking", takes_fences=False)
    negate = harness.load([harness.traced("negate", jnp.negative, CACHE)], blocking).negate
    with quiree.Queue() as queue:
        result = queue.call(module.write, queue.call(negate, queue.call(module.write, CACHE, 0)), 1)
    assert np.array_equal(np.asarray(result), np.concatenate([[[-7] * 4, [7] * 4], -CACHE[2:]]))


def test_structures_come_back_as_they_went(module):
    pair = collections.namedtuple("Pair", "values count")
    result = module.nested(module.put(pair(CACHE, 5)), {"b": CACHE})
    assert np.array_equal(np.asarray(result["sum"]), CACHE * 2)
    assert (np.asarray(result["parts"][0]).item(), result["parts"][1]) == (10, None)


def test_a_function_may_read_a_resident_weights_arrays(module):
    scales, packed = module.scales(module.put(WEIGHT))
    assert np.asarray(scales).tobytes() == WEIGHT.scales.tobytes()
    assert np.array_equal(np.asarray(packed), WEIGHT.packed)


def test_a_donated_array_is_updated_in_place_and_read_afresh(module):
    cache = module.put(CACHE)
    before = np.asarray(cache)
    assert module.write(cache, 2) is cache
    assert np.array_equal(before, CACHE)
    assert np.array_equal(np.asarray(cache), np.where(np.arange(6)[:, None] == 2, 7, CACHE))


def test_a_donated_host_array_is_left_alone(module):
    given = CACHE.copy()
    assert np.asarray(module.write(given, 2))[2].tolist() == [7] * 4
    assert np.array_equal(given, CACHE)


def test_a_donated_host_array_is_left_alone_though_it_is_not_returned(module):
    rows = LARGE.reshape(16, -1)
    given = placed(rows, 0)
    run = module.spent.prepare(given)
    for result in (module.spent(given), run(), run()):
        assert np.array_equal(np.asarray(result), rows.sum(0) + 7)
    assert np.array_equal(given, rows)


@pytest.mark.parametrize("tokens", [1, 3, 37])
def test_a_prepared_call_reads_present_values_and_allocates_nothing(module, monkeypatch, tokens):
    x = X[:tokens].copy()
    run = module.project.prepare(x, module.put(WEIGHT))
    run()
    monkeypatch.setattr(Device, "allocate", lambda *_: pytest.fail("it allocated"))
    monkeypatch.setattr(Executable, "_context_on", lambda *_: pytest.fail("it loaded the program again"))
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: pytest.fail("it compiled"))
    x[:] = X[-tokens:]
    statistics = run.result.device.hal.allocator.statistics
    for _ in range(20):
        y = run()
    assert run.result.device.hal.allocator.statistics == statistics
    assert y is run.result
    assert_projected(y, x)


def test_a_prepared_call_guards_its_index_on_every_run(module):
    x, index = X[:1, :64], np.array(0, I32)
    resident = module.put(index)
    for given, change in (
        (index, index.fill),
        (resident, lambda value: resident.write(np.array(value, I32))),
    ):
        run = module.expert.prepare(x, module.put(BANK), given)
        for value in range(3):
            change(value)
            expected = OPS["affine_linear"].reference(x, BANK, value)
            result = run()
            assert result.dtype == BF16
            assert_close(result, expected)
        change(3)
        with pytest.raises(ValueError, match="expert: matrix_index is 3; expected 0 to 2"):
            run()


def changed(weight, **arrays):
    fields = dict(zip(weight.ARRAYS, weight.arrays(), strict=True)) | arrays
    return quiree.AffineWeight(**fields, **weight.static())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.project(X), r"project: takes 2 arguments \(x, weight\), but got 1"),
        (lambda m: m.project(X, wieght=WEIGHT), "did you mean 'weight'"),
        (lambda m: m.project(X, WEIGHT, x=X), "x was given twice"),
        (lambda m: m.project(X[:, :64], WEIGHT), r"x has shape \(70, 64\); expected \(tokens, 128\)"),
        (lambda m: m.project(X[:0], WEIGHT), "no empty axis"),
        (lambda m: m.project(X[0], WEIGHT), r"x has shape \(128,\)"),
        (lambda m: m.project(X.astype(np.float64), WEIGHT), "x has dtype float64; expected bf16"),
        (lambda m: m.project(X.tolist(), WEIGHT), "x is a list; expected an array"),
        (lambda m: m.project(X, WEIGHT.packed), "weight is a ndarray; expected AffineWeight"),
        (lambda m: m.project(X, BANK), "bits=8, group_size=32.*expected.*bits=4"),
        (lambda m: m.project(X, m.put(BANK)), "bits=8, group_size=32.*expected.*bits=4"),
        (
            lambda m: m.project(X, DRAW.affine((41, 128), BF16, 4, 64)),
            r"weight.packed has shape \(41, 16\); expected \(40, 16\)",
        ),
        (
            lambda m: m.project(X, DRAW.affine((40, 128), F32, 4, 64)),
            "weight.scales has dtype f32; expected bf16",
        ),
        (
            lambda m: m.project(X, changed(WEIGHT, packed=WEIGHT.packed.view(I32))),
            "packed has dtype int32; expected uint32",
        ),
        (
            lambda m: m.project(X, changed(WEIGHT, offsets=WEIGHT.offsets[:, :1])),
            r"offsets has shape \(40, 1\)",
        ),
        (
            lambda m: m.project(X, WEIGHT, out=np.zeros((71, 40), BF16)),
            r"out has shape \(71, 40\); expected \(70, 40\)",
        ),
        (lambda m: m.project(X, WEIGHT, out=DRAW.uniform((70, 40), BF16)), "out is read-only"),
        (
            lambda m: m.expert(X[:1, :64], BANK, -1),
            "matrix_index is -1; expected 0 to 2, since the count of matrices is 3",
        ),
        (lambda m: m.expert(X[:1, :64], BANK, 2**40), "does not fit an int32"),
        (lambda m: m.expert(X[:1, :64], BANK, 1.0), "index has dtype f32; expected int32"),
        (lambda m: m.nested((CACHE, 1), {"c": CACHE}), r"table is \{'c'.*expected \{'b'"),
        (
            lambda m: m.both(*[m.put(CACHE)] * 2),
            "cache is written by the call, so it can't share memory with other",
        ),
        (lambda m: m["a.dotted name"](x := np.zeros(1 << 16, F32), out=x[:]), "out is written by the call"),
        (lambda m: m.write(m.put(CACHE), 1, out=m.put(CACHE)), "out must be cache"),
        (lambda m: m.projct, "did you mean 'project'"),
        (lambda m: m.put("text"), "put: value is a str"),
        (lambda m: m.put(np.zeros(3)), "dtype float64"),
    ],
)
def test_a_bad_argument_is_named(module, call, message):
    with pytest.raises(quiree.Error, match=message) as refusal:
        call(module)
    assert isinstance(refusal.value, ValueError)


def test_an_array_from_another_device_is_refused(module):
    if module.target.startswith("cpu"):
        pytest.skip("it takes two devices")
    on_cpu = quiree.jit(ops.affine_linear).put((X, WEIGHT))
    with pytest.raises(quiree.ArgumentError, match="x is on cpu"):
        module.project(on_cpu[0], WEIGHT)
    with pytest.raises(quiree.ArgumentError, match="weight was put for another target"):
        module.project(X, on_cpu[1])


def test_a_kernel_that_updates_a_cache_writes_its_other_result_straight_into_out(target):
    op = OPS["rope_cache_update"]
    example = op.example(DRAW, tokens=5, heads=4, kv_heads=2, head_dim=32)
    arrays = list(example.arrays.values())

    def function(*given):
        cache, q = op.function(*given, **example.options)
        return cache, q, q.at[0].set(0), q

    program = harness.traced("f", function, *arrays, donate=op.updates)
    _, q, changed, again = map(np.asarray, harness.load([program], target).f(*arrays))
    assert_close(q, op.reference(*arrays, **example.options)[1])
    assert np.array_equal(again, q)
    assert np.array_equal(changed, np.concatenate([q[:1] * 0, q[1:]]))


def test_a_returned_result_is_spared_by_later_updates_of_it(target):
    def function(x):
        first, second = ops.residual_add(x, x), ops.residual_add(x, -x + 1)
        return first.view(np.int32), second, first.at[0].set(0), second.at[ONE * 2].add(1)

    x = np.arange(256, dtype=F32).reshape(4, 64)
    results = harness.load([harness.traced("f", function, x)], target).f(x)
    for actual, right in zip(results, function(jnp.asarray(x)), strict=True):
        assert np.array_equal(np.asarray(actual), right)
