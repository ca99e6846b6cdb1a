"""Commands that are killed, interrupted or short of disk. Run as a program: FOLDER SCENARIO...

Each command gets a forked process of its own, which saves importing JAX each time.
"""

import ctypes
import itertools
import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import filelock  # noqa: F401

import quiree.compiler.sources  # noqa: F401
from checkpoints import FIXTURES, folder_bytes, tiny_model
from commands import quiree_command
from quiree.compiler.iree_compile import compile_mlir
from quiree.runtime import outputs
from quiree.targets import store
from quiree.targets.catalog import resolve

FORK = multiprocessing.get_context("fork")
OUTPUT = Path("outputs/result")
INTERRUPTED = 128 + signal.SIGINT


def run(words, prepare=lambda: None, message=""):
    """The exit status, or minus the signal that ended it."""

    def command():
        os.setsid()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        prepare()
        ended = quiree_command(*words)
        assert message in ended.err, ended.err
        sys.exit(ended.status)

    process = FORK.Process(target=command)
    process.start()
    process.join()
    return process.exitcode


def signal_at(step, number):
    """Sends the signal just before that step among those that change files."""
    steps = itertools.count()

    def watch(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")) and next(steps) == step:
            os.kill(os.getpid(), number)

    return lambda: sys.addaudithook(watch)


def litter():
    """Files with content, beside the output and among temporary files."""
    paths = [*OUTPUT.parent.rglob("*"), *Path(tempfile.gettempdir()).rglob("*")]
    return [path for path in paths if path.is_file() and path.stat().st_size and path.parent != OUTPUT]


def put_back(earlier):
    with outputs.replacing(OUTPUT, lambda _: True, "anything") as draft:
        shutil.copytree(earlier, draft, dirs_exist_ok=True)


def survives(words, earlier, kill_stride):
    words = [*words, "-o", OUTPUT]
    assert run(words) == 0
    old, new = folder_bytes(earlier), folder_bytes(OUTPUT)
    put_back(earlier)
    swaps = outputs._exchange(Path(tempfile.mkdtemp(dir=".")), Path(tempfile.mkdtemp(dir=".")))
    for number, status, stride in (
        (signal.SIGKILL, -signal.SIGKILL, kill_stride),
        (signal.SIGINT, INTERRUPTED, 5),
    ):
        seen = []
        for step in itertools.count(0, stride):
            ended = run(words, signal_at(step, number))
            if not swaps:
                with outputs.scratch(OUTPUT.parent):
                    pass
            seen.append([old, new].index(folder_bytes(OUTPUT)))
            if number == signal.SIGINT and not seen[-1]:
                assert litter() == [], step
            put_back(earlier)
            assert litter() == [], step
            if ended == 0:
                break
            assert ended == status, (step, ended)
        assert seen == sorted(seen), seen
        assert seen.count(0) > 1, seen

    for size in (0, 1000, max(map(len, new.values())) - 1):

        def fill_disk(size=size):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

        assert run(words, fill_disk, f"can't write {OUTPUT}") == 2
        assert (folder_bytes(OUTPUT), litter()) == (old, [])


def quantize():
    survives(["quantize", tiny_model("dense", num_hidden_layers=1)], FIXTURES / "checkpoint-1", kill_stride=1)


def compile():
    assert run(["compile", "residual_add", "dim=8", "-o", "small"]) == 0
    survives(["compile", "small"], FIXTURES / "bundle-1", kill_stride=4)


def while_iree_runs():
    """A terminal's Ctrl-C reaches the whole group."""
    words, earlier = ["compile", "residual_add", "dim=8", "-o", OUTPUT], FIXTURES / "bundle-1"
    put_back(earlier)
    for number, status in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, INTERRUPTED)):

        def communicate(process, *arguments, number=number, real=subprocess.Popen.communicate, **options):
            if "iree-compile" in str(process.args[0]):
                os.killpg(os.getpid(), number)
            return real(process, *arguments, **options)

        assert run(words, lambda: setattr(subprocess.Popen, "communicate", communicate)) == status
        assert folder_bytes(OUTPUT) == folder_bytes(earlier)
        assert len(list(Path("tmp").iterdir())) == (number == signal.SIGKILL)


def between_two_renames():
    """Where a file system can't swap folders, the next writer puts the earlier output back."""
    earlier = FIXTURES / "checkpoint-1"
    put_back(earlier)

    def die_before_the_second():
        outputs._exchange = lambda *_: False
        sys.addaudithook(
            lambda event, paths: (
                event == "os.rename"
                and Path(paths[1]) == OUTPUT.absolute()
                and os.kill(os.getpid(), signal.SIGKILL)
            )
        )

    model = tiny_model("dense", num_hidden_layers=1)
    assert run(["quantize", model, "-o", OUTPUT], die_before_the_second) == -signal.SIGKILL
    assert not OUTPUT.exists()
    assert run(["quantize", model, "-o", OUTPUT.with_name("other")]) == 0
    assert folder_bytes(OUTPUT) == folder_bytes(earlier)
    assert set(OUTPUT.parent.iterdir()) == {OUTPUT, OUTPUT.with_name("other")}


def read_only():
    def obey_permissions():
        """Even as root: drops every capability."""
        assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0

    assert run(["compile", "residual_add", "dim=8", "-o", "locked/bundle"]) == 0
    model = tiny_model("locked/model", num_hidden_layers=1)
    os.environ["QUIREE_CACHE"] = "locked"
    for path in (Path("locked"), *Path("locked").rglob("*")):
        path.chmod(0o555)
    assert run(["compile", "locked/bundle", "-o", "rebuilt"], obey_permissions) == 0
    assert run(["parity", "locked/bundle"], obey_permissions) == 0
    assert run(["quantize", model, "-o", "quantized"], obey_permissions) == 0
    # The source does not exist, so the output was refused before any work.
    for command, output in (("compile", "locked/bundle"), ("quantize", "locked/new/below")):
        assert run([command, "absent", "-o", output], obey_permissions, "locked is read-only") == 2


def _use_cache(number):
    text = "func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> { return %x : tensor<4xf32> }"
    vmfb = compile_mlir(text, resolve("cpu")[0].flags)
    store.MAX_BYTES, source, hits = 5 << 16, random.Random(number), 0
    for _ in range(40):
        key = store.key_of(source.choice("abcdefg"))
        content, found = random.Random(key).randbytes(1 << 16), store.get(key)
        assert found in (None, content)
        hits += found is not None
        if source.random() < 0.1:
            Path("cache/compiled", key).write_bytes(b"damaged")
        else:
            store.put(key, content)
    return vmfb, hits


def shared_cache():
    with FORK.Pool(8) as pool:
        vmfbs, hits = zip(*pool.map(_use_cache, range(8), chunksize=1), strict=True)
    assert (len(set(vmfbs)), sum(hits) > 0) == (1, True)
    assert (list(Path("cache").rglob(".*")), litter()) == ([], [])


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    for name in sys.argv[2:]:
        Path(name, "tmp").mkdir(parents=True)
        os.chdir(name)
        os.environ["QUIREE_CACHE"], tempfile.tempdir = f"{Path.cwd()}/cache", f"{Path.cwd()}/tmp"
        globals()[name]()
        print(name, flush=True)
        os.chdir("..")
