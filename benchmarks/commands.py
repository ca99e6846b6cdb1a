"""Times the commands from a cold start, with an empty cache, at a usual size and at ten times that.

python benchmarks/commands.py [PATTERN]
"""

import fnmatch
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
SMALL = {
    "model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536,
    "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "rms_norm_eps": 1e-5,
    "max_position_embeddings": 8192, "rope_theta": 100000.0, "tie_word_embeddings": True,
}  # fmt: skip
NARROW = SMALL | {"vocab_size": 1024, "hidden_size": 192, "intermediate_size": 512, "head_dim": 64}
GENERATE = (
    "import quiree, sys; bundle, prompts, length, new = sys.argv[1], *map(int, sys.argv[2:]);"
    "quiree.load_model(bundle).generate([[100] * length] * prompts, max_tokens=new)"
)


def measured(*arguments):
    """The seconds, and the peak bytes of its largest process, on Linux."""
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    )
    printed, (_, status, usage) = process.stderr.read(), os.wait4(process.pid, 0)
    if status:
        raise SystemExit(printed.decode())
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def quiree(*words):
    return measured("-m", "quiree.cli", *words)


def model(name, config):
    Path(f"{name}.json").write_text(json.dumps(config))
    measured(HERE / "model_files.py", "random", f"{name}.json", name)
    yield "`quantize`", quiree("quantize", name, "-o", f"{name}-4bit")
    yield "`compile`", quiree("compile", f"{name}-4bit", "-o", f"{name}-bundle")
    yield "first load, and a token", measured("-c", GENERATE, f"{name}-bundle", 1, 1, 1)
    yield "later load, and a token", measured("-c", GENERATE, f"{name}-bundle", 1, 1, 1)
    yield "`parity`", quiree("parity", f"{name}-bundle")


def weights(large):
    config = json.loads((HERE / "llama-1b.json").read_text()) if large else SMALL
    return model(f"weights{large}", config)


def layers(large):
    return model(f"layers{large}", NARROW | {"num_hidden_layers": 120 if large else 12})


def requests(large):
    if not Path("weights0-bundle").exists():
        list(weights(0))
    times = 10 if large else 1
    yield "a prompt of 512", measured("-c", GENERATE, "weights0-bundle", 1, 512 * times, 1)
    yield "an answer of 256", measured("-c", GENERATE, "weights0-bundle", 1, 1, 256 * times)
    yield "16 prompts of 32, answers of 16", measured("-c", GENERATE, "weights0-bundle", 16 * times, 32, 16)


def op(large):
    n = 40960 if large else 4096
    yield "`compile`", quiree("compile", "affine_linear", "tokens=1,16,128", "k=4096", f"n={n}", "-o", "op")
    yield "`inspect`", quiree("inspect", "op")
    yield "`parity`", quiree("parity", "op")


def entries(large):
    rows = (
        f'e{n} = {{ op = "affine_linear", k = 256, n = {8 * n} }}' for n in range(1, 101 if large else 11)
    )
    Path("entries.toml").write_text("\n".join(["[entries]", *rows]))
    yield "`compile`", quiree("compile", "entries.toml", "-o", "entries")
    yield "`parity`", quiree("parity", "entries")


GROWTHS = {
    "weights, 135M to 1.24B": weights,
    "layers, 12 to 120": layers,
    "requests to the 135M model": requests,
    "`affine_linear`, K of 4096, N of 4096 to 40960": op,
    "entries, 10 to 100": entries,
}


def main(pattern="*"):
    print("| What grows | Job | Seconds | Growth | Peak MB | Growth |\n|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in fnmatch.filter(GROWTHS, pattern):
            sizes = []
            for large in (0, 1):
                os.environ["QUIREE_CACHE"] = tempfile.mkdtemp(dir=folder)
                sizes.append(list(GROWTHS[name](large)))
            for at, ((job, (seconds, peak)), (_, (longer, higher))) in enumerate(zip(*sizes, strict=True)):
                print(
                    f"| {'' if at else name} | {job} "
                    f"| {seconds:.1f} to {longer:.1f} | {longer / seconds:.1f}x "
                    f"| {peak / 1e6:.0f} to {higher / 1e6:.0f} | {higher / peak:.1f}x |",
                    flush=True,
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
