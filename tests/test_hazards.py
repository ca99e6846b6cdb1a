"""What could kill or hang a process that runs users' functions. Each runs in a child, which must end well."""

import jax.numpy as jnp
import pytest
from jax import lax

from commands import python
from quiree import ops
from quiree.compiler import entries
from quiree.compiler.bundling import Compiled
from quiree.ops.op import OPS
from quiree.runtime.devices import open_device
from quiree.runtime.dtypes import F32
from quiree.targets.catalog import VARIANTS, first_that_runs

PRELUDE = """
    import os, resource, signal, sys, threading, warnings, numpy as np, quiree
    folder, target = sys.argv[1:]
    straight, looping = (quiree.load(f"{folder}/{name}", target) for name in ("straight", "looping"))

    def adds_one(entry, value=0):
        x = np.full(entry.signature.result.shape, value, np.float32)
        return (np.asarray(entry(x)) == value + 1).all()

    def memory(resident):
        with open("/proc/self/statm") as pages:
            return int(pages.read().split()[resident]) * resource.getpagesize()
"""


def add_one(x):
    return x + 1


def through_64_mib(x, keep=lax.optimization_barrier):
    return keep(x[:, None] + x)[0] - x[0] + 1


def in_a_loop(function):
    return lambda x: lax.while_loop(lambda y: y[0] == x[0], function, x)


@pytest.fixture(scope="module")
def folder(target, tmp_path_factory):
    """IREE allocates the temporaries of a loop and of a barrier, and quiree the scratch between ops."""

    def with_scratch(x):
        return through_64_mib(x, lambda sums: ops.residual_add(sums, sums)) - x - x[0]

    # The CPU gives a call on this many values to its worker threads.
    wide = add_one, 1 << 19 if target == "cpu" else 1024
    bundles = {
        "straight": {
            "small": (add_one, 4),
            "wide": wide,
            "scratch": (with_scratch, 4096),
            "temporary": (through_64_mib, 4096),
        },
        "looping": {
            "small": (in_a_loop(add_one), 4),
            "wide": wide,
            "temporary": (in_a_loop(through_64_mib), 4096),
        },
    }
    folder = tmp_path_factory.mktemp("hazards")
    for bundle, functions in bundles.items():
        sources = [
            entries.from_function(function, [jnp.zeros(size, F32)], name=name, keep_values=True)
            for name, (function, size) in functions.items()
        ]
        Compiled(sources, [first_that_runs(target)[0]]).save(folder / bundle)
    return folder


@pytest.fixture
def lines_of(folder, target):
    def run(program):
        ended = python(PRELUDE + program, folder, target)
        assert (ended.status, ended.err) == (0, "")
        return ended.out.splitlines()

    return run


def test_running_out_of_memory_inside_a_call_is_an_error_that_passes(lines_of, target):
    if target != "cpu" and not open_device(target).is_software:
        pytest.skip("a limit on the address space does not bound a GPU's memory")
    program = """
    hungry, others = (straight.scratch, straight.temporary, looping.temporary), (straight.wide, looping.wide)
    assert all(map(adds_one, others))
    usual = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (memory(resident=False) + (40 << 20), usual[1]))
    for entry in hungry * 2:
        try:
            adds_one(entry)
        except quiree.TargetError as error:
            print("RESOURCE_EXHAUSTED" in str(error), all(map(adds_one, others)))
    resource.setrlimit(resource.RLIMIT_AS, usual)
    print(all(map(adds_one, hungry if target == "cpu" else hungry[1:2])))
    """
    assert lines_of(program) == ["True True"] * 6 + ["True"]


@pytest.mark.parametrize("target", ["cpu"], indirect=True)
def test_what_iree_allocates_for_a_loop_is_freed(lines_of):
    program = """
    x, sizes = np.zeros(4, np.float32), []
    # A slow call would start the workers later, and they take a megabyte once.
    assert adds_one(looping.wide)
    for calls in (4_000, 20_000):
        for _ in range(calls):
            looping.small(x)
        sizes.append(memory(resident=True))
    print(sizes[1] - sizes[0] < 1 << 19 or sizes)
    """
    assert lines_of(program) == ["True"]


def test_threads_share_the_workers_and_daemons_may_be_using_them_at_exit(lines_of):
    program = """
    from concurrent.futures import ThreadPoolExecutor
    def work(number):
        entry = (straight.wide, looping.wide, looping.small)[number % 3]
        return all(adds_one(entry, 8 * turn + number) for turn in range(20 if target == "cpu" else 5))
    print(all(ThreadPoolExecutor(8).map(work, range(8))))

    def forever(action):
        while action():
            started.release()
    started = threading.Semaphore(0)
    for action in (lambda: adds_one(straight.wide), lambda: quiree.load(f"{folder}/looping", target)):
        threading.Thread(target=forever, args=[action], daemon=True).start()
    for _ in range(8):
        started.acquire()
    """
    assert lines_of(program) == ["True"]


def test_a_forked_child_never_waits_for_its_parents_threads(lines_of, target):
    program = """
    warnings.simplefilter("ignore")
    run = straight.wide.prepare(np.zeros(straight.wide.signature.result.shape, np.float32))
    result = run()
    if not os.fork():
        signal.alarm(60)
        for attempt in (
            lambda: adds_one(straight.wide),
            lambda: np.asarray(run()).all(),
            lambda: np.asarray(result).all(),
            lambda: adds_one(quiree.load(f"{folder}/straight", target).wide),
        ):
            try:
                print(attempt(), flush=True)
            except quiree.TargetError as error:
                print("'spawn'" in str(error) and "refused", flush=True)
        sys.exit()
    print(os.wait()[1], adds_one(straight.wide))
    """
    assert lines_of(program) == ["True" if target == "cpu" else "refused"] * 4 + ["0 True"]


def test_ctrl_c_anywhere_in_a_call_spares_later_calls_and_the_exit(lines_of):
    """Python raises it where a function starts, and after a call into C, such as the last of a submission."""
    program = """
    import inspect, itertools
    def interrupted(call, step):
        steps = itertools.count()
        def watch(frame, event, _):
            starts = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
            ends = event == "return" and frame.f_code.co_name.endswith("submit")
            if (starts or ends or event == "c_return") and next(steps) == step:
                raise KeyboardInterrupt
        try:
            sys.setprofile(watch)
            call()
            sys.setprofile(None)
        except KeyboardInterrupt:
            return True

    x, y = np.zeros((2, 4), np.float32)
    calls = lambda: straight.small(x, out=y), straight.small.prepare(x, out=y)
    for call in calls:
        for step in itertools.takewhile(lambda step: interrupted(call, step), itertools.count()):
            for later in calls:
                x += 1
                later()
                assert (y == x + 1).all(), step
        print(step > 5)
    signal.alarm(60)
    """
    assert lines_of(program) == ["True"] * 2


def test_every_listed_target_builds_and_this_cpu_runs_or_refuses_each_of_its_own(tmp_path):
    source = entries.from_op(OPS["residual_add"], {"tokens": 1, "dim": 64, "dtype": "f32"})
    # The tests of the TPU's kernels build each of its generations.
    bundle = Compiled([source], [v for v in VARIANTS.values() if v.target != "tpu"]).save(tmp_path)
    program = """
    import sys, numpy as np, quiree
    x = np.ones((1, 64), np.float32)
    for target in sys.argv[2:]:
        try:
            print((np.asarray(quiree.load(sys.argv[1], target).residual_add(x, x)) == 2).all())
        except quiree.TargetError as error:
            print("which this CPU lacks" in str(error) and "refused")
    """
    ended = python(program, bundle, *(name for name in VARIANTS if name.startswith("cpu:")))
    assert (ended.status, set(ended.out.split())) == (0, {"True", "refused"}), ended.err
