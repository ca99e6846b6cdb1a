"""`quiree bench` and `quiree kit`. No test asserts a speed."""

import dataclasses
import itertools
import json
import subprocess
import sys
import tomllib
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import msgspec
import numpy as np
import pytest

import quiree
from checkpoints import tiny_model
from commands import quiree_command
from quiree.compiler import entries
from quiree.compiler.bench import chains, jobs, steps, suites
from quiree.compiler.bundling import Compiled
from quiree.compiler.layers import from_layers
from quiree.ops.op import OPS
from quiree.runtime.bench import Settings, bench_bundle, measuring, running, timing, trials, workloads
from quiree.runtime.bench.formulas import Form
from quiree.runtime.bench_results import KERNEL, PORTABLE, Case, Limits, Peer, Results, Timing
from quiree.runtime.bundle import Bundle
from quiree.runtime.cases import CheckCase
from quiree.runtime.devices import open_device
from quiree.runtime.manifest import Work
from quiree.targets.catalog import resolve
from quiree.testing import require_device
from requirements import require, slow

CHECKOUT = Path(__file__).parents[1]
QUICK = "--seconds", "0.001"
HOSTILE = "<script>alert(1)</script> & $\\frac{$ \x1b[31m"
SPEC = """
[entries]
projection = { op = "affine_linear", tokens = [1, 20], k = 128, n = 48 }
update = { op = "kv_cache_update", tokens = 5, heads = 2, head_dim = 32 }
"""
CONFIG = {
    "model_type": "llama", "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
    "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 100, "max_position_embeddings": 128,
    "rms_norm_eps": 1e-5, "rope_theta": 10000.0, "tie_word_embeddings": False,
}  # fmt: skip


def no_progress(*step):
    pass


def source_of(op, **parameters):
    return entries.from_op(OPS[op], parameters)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("bench")
    (root / "spec.toml").write_text(SPEC)
    (root / "tiny.json").write_text(json.dumps(CONFIG))
    return root


@pytest.fixture(scope="module")
def kit(folder):
    made = quiree_command("kit", folder / "spec.toml", "-t", "cpu", "--no-wheels", "-o", folder / "kit")
    assert made.status == 0, made.err
    return folder / "kit"


@pytest.fixture(scope="module")
def suite(kit, folder):
    subprocess.run([sys.executable, "-m", "tarfile", "-e", kit / "bundles.tar.xz", folder], check=True)
    return folder / "spec"


@pytest.fixture(scope="module")
def bundle(suite):
    return Bundle(suite / "cases")


@pytest.fixture(scope="module")
def spoiled(folder):
    """The second entry's answer is wrong in one row, and is thinned as in a kit."""
    right = source_of("residual_add", tokens=40, dim=600)
    (answer,) = right.case.answers
    wrong = dataclasses.replace(answer, values=answer.values * np.where(np.arange(17) == 9, 1.1, 1)[:, None])
    sources = [right, dataclasses.replace(right, name="wrong", case=entries.Case(right.case.inputs, [wrong]))]
    thin = [suites._with_smaller_answers(source, 1000) for source in sources]
    return Compiled(thin, resolve("cpu")).save(folder / "spoiled")


def test_a_linear_counts_one_matrix_of_a_bank_in_each_bucket():
    matrix = 48 * 128 // 2 + 2 * 48 * 2 * 2
    assert source_of("affine_linear", tokens="1,20", k=128, n=48, matrices=3).origin.work == tuple(
        Work(matrix + tokens * (128 + 48) * 2, 2 * tokens * 128 * 48, "affine") for tokens in (1, 20)
    )


def test_a_projection_counts_as_its_linear_and_one_with_a_bias_is_not_taken_for_it(tmp_path):
    checkpoint = quiree.open_checkpoint(tiny_model(tmp_path, "qwen2", num_hidden_layers=1))
    plain, biased = from_layers(checkpoint, ["*.[oq]_proj"], {"tokens": "1,4"})
    assert plain.origin == source_of("linear", tokens="1,4", k=128, n=128).origin
    assert biased.origin == msgspec.structs.replace(plain.origin, op="linear + bias")
    assert chains.chain_sources(biased) == []


def test_experts_count_only_the_matrices_that_are_chosen():
    one, many = source_of("expert_gate", tokens="1,64", k=64, n=16, experts=5, top_k=2).origin.work
    pair = 2 * (16 * 32 + 2 * 16 * 2)
    assert one == Work(2 * pair + 64 * 2 + 2 * 4 + 2 * 16 * 2, 2 * 2 * 2 * 16 * 64, "affine")
    assert many == Work(5 * pair + 64 * (64 * 2 + 2 * 4 + 2 * 16 * 2), 64 * one.flops, "affine")


@pytest.mark.parametrize("window", [None, 4])
def test_attention_counts_only_what_a_query_sees(window):
    seen = [
        (sequence, query, key)
        for sequence, (queries, keys) in enumerate([(3, 20), (1, 9)])
        for query, key in itertools.product(range(keys - queries, keys), range(keys))
        if key <= query and query - key < (window or keys)
    ]
    sizes = {"heads": 4, "kv_heads": 2, "head_dim": 32, "sliding_window": window}
    paged = source_of(
        "ragged_paged_attention", lengths="3/20+1/9", tokens=4, sequences=3, context=64, **sizes
    )
    flash = source_of("flash_attention", tokens=3, kv_len=20, capacity=64, **sizes)
    for source, pairs, queries in (paged, seen, 4), (flash, [pair for pair in seen if pair[0] == 0], 3):
        keys = len({(sequence, key) for sequence, _, key in pairs})
        moved = 2 * queries * 4 * 32 * 2 + keys * 2 * 2 * 32 * 2
        assert source.origin.work == (Work(moved, 4 * len(pairs) * 4 * 32, "bf16"),)


def test_a_cache_update_counts_its_rows_and_not_the_cache():
    (work,) = source_of(
        "kv_cache_update", tokens=2, heads=2, head_dim=32, pages=50, kv_format="int8"
    ).origin.work
    assert work == Work(3 * 4 + 2 * 2 * (32 * 2 + 32 + 4))


def test_contestants_take_turns_and_a_baseline_is_taken_off(monkeypatch):
    now, order = [0.0], []

    def lasting(name, seconds):
        def call():
            now[0] += seconds
            order.append(name)

        return call

    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    contestants = {
        "call": timing.Contestant(lasting("call", 0.002)),
        "kernel": timing.Contestant(lasting("long", 0.009), 8, lasting("short", 0.001)),
        "hidden": timing.Contestant(lasting("quick", 0.001), 8, lasting("noisy", 0.002)),
    }
    medians = {name: result.median for name, result in timing.race(contestants, 0.1).items()}
    assert medians == pytest.approx({"call": 0.002, "kernel": 0.001})
    assert [name for name, _ in itertools.groupby(order)] == ["call", "long", "short", "quick", "noisy"] * 5


def test_large_arguments_rotate_through_more_than_a_cache_holds(bundle):
    trial = trials.Trial(CheckCase(bundle, "projection"), 1, "cpu", open_device("cpu"))
    small, large = np.zeros(100, np.uint8), np.zeros(9 << 20, np.uint8)
    sets = trial.sets(lambda array: [array], [small, large])
    assert len({id(values[0]) for values in sets}) == 1
    assert len({id(values[1]) for values in sets}) * large.nbytes >= timing.COLD_BYTES


def test_every_way_in_is_checked_and_timed(folder):
    ways = [word for way in ("loaded", "jit", "kernel") for word in ("--way", way)]
    words = "kv_cache_append", "kv_heads=1", "head_dim=32", "capacity=4", "-t", "cpu", "--peer", "iree"
    ran = quiree_command("bench", *words, "--peer", "xla", *ways, *QUICK, "--json")
    assert ran.status == 0, ran.err
    (case,) = msgspec.json.decode(ran.out, type=Results).cases
    assert (case.op, case.status, case.nmse, case.bytes) == ("kv_cache_append", "pass", 0, 4 * 32 * 2)
    assert {"loaded", "jit"} <= set(case.ways)  # Noise may hide so small a kernel.
    assert case.timing.samples >= 3
    assert case.limits.bandwidth > 0
    assert {(peer.name, peer.status) for peer in case.peers} == {
        ("XLA", "pass"),
        ("IREE without our kernels", "pass"),
    }


def test_the_peer_without_our_kernels_has_none_even_after_ours_are_cached(spoiled, tmp_path):
    suite = suites.write_aids(
        tmp_path, Bundle(spoiled), ["cpu"], ["wrong"], suites.Extras(portable=True), no_progress
    )
    (saved,) = suite.index.portable.values()
    assert list(saved) == ["wrong"]
    (build,) = suite.bundle(saved["wrong"]).manifest.builds
    assert [choice.kernels for choices in build.choices.values() for choice in choices] == [()]


def test_a_wrong_answer_gets_no_time_and_exit_1_with_the_runtime_alone(spoiled, monkeypatch):
    monkeypatch.setattr(running, "is_installed", lambda *modules: False)
    ran = quiree_command("bench", spoiled, *QUICK, "--json")
    right, wrong = ran.json["cases"]
    assert (ran.status, right["status"], wrong["status"], wrong["timing"]) == (1, "pass", "fail", None)
    assert "NMSE" in wrong["reason"]
    assert "NumPy" in right["limits"]["method"]
    assert right["limits"]["bandwidth"] > 0


def test_a_thinned_answer_serves_parity_and_a_rebuild(spoiled, tmp_path):
    assert Bundle(spoiled).manifest.entries["wrong"].check.outputs[0].every > 1
    assert quiree_command("compile", spoiled, "-o", tmp_path / "new").status == 0
    rows = quiree_command("parity", tmp_path / "new", "--json").json["rows"]
    assert {(row["entry"], row["status"]) for row in rows} == {("residual_add", "pass"), ("wrong", "fail")}


def test_a_wrong_row_past_the_first_repeat_is_found(spoiled):
    case = CheckCase(Bundle(spoiled), "residual_add")
    result = np.add(*case.arguments(40))
    assert [outcome.verdict.problem for outcome in case.judge(40, result, skip_repeats=True)] == [None]
    result[39] *= 2
    assert all(outcome.verdict.problem for outcome in case.judge(40, result, skip_repeats=True))


def test_a_peer_that_is_wrong_or_cannot_run_gets_no_time(bundle):
    from quiree.compiler.bench.with_jax import Xla

    class Careless(Xla):
        def forms(self, trial):
            (right,) = (make() for make in super().forms(trial).values())
            lazy = Form(lambda new_kv, slots, caches: caches, right.arguments)
            return {"right": lambda: right, "writes nothing": lambda: lazy, "broken": lambda: 1 / 0}

    results = bench_bundle(bundle, patterns=["update"], settings=Settings(0.001, rivals=[Careless()]))
    assert results.exit_status == 0
    assert {peer.name: (peer.status, bool(peer.timing)) for peer in results.cases[0].peers} == {
        "XLA right": ("pass", True),
        "XLA writes nothing": ("fail", False),
        "XLA broken": ("not run", False),
    }


@pytest.mark.parametrize("peer", ["torch", "onnxruntime"])
def test_an_installed_peer_gives_right_answers(bundle, peer):
    if not running.is_installed(*running.PEERS[peer]):
        require(peer, "it is not installed")
    results = bench_bundle(bundle, settings=Settings(0.001, rivals=running.runtime_rivals([peer], None)))
    statuses = [peer.status for case in results.cases for peer in case.peers]
    assert len(statuses) >= 3
    assert set(statuses) == {"pass"}


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("projection@20", ["projection@20"]),
        ("affine_linear", ["projection@1", "projection@20"]),
        ("*@1", ["projection@1"]),
        ("upd*", ["update"]),
    ],
)
def test_cases_are_picked_by_entry_tokens_or_op(bundle, pattern, names):
    results = bench_bundle(bundle, patterns=[pattern], settings=Settings(0.001))
    assert [case.name for case in results.cases] == names


def test_a_build_that_the_driver_refuses_fails_its_cases_and_ends_nothing(bundle, monkeypatch):
    def refuse(*arguments):
        raise quiree.TargetError("not this driver")

    monkeypatch.setattr(measuring, "unbound_module", refuse)
    assert {(case.status, case.reason) for case in bench_bundle(bundle).cases} == {
        ("fail", "not this driver")
    }


def test_only_the_entries_that_are_picked_are_prepared(folder):
    job = jobs.read_job(str(folder / "spec.toml"), {}, ["projection@1"], no_progress)
    assert [source.name for source in job.sources] == ["projection"]


def made_up(seconds, size=1000):
    case = Case(
        entry=HOSTILE, name=HOSTILE, variant="cpu:avx512", op=HOSTILE, status="pass", nmse=1e-6,
        timing=Timing(seconds, seconds / 100, 9), bytes=size, flops=8000, arithmetic="f32",
        limits=Limits(1e9, {"f32": 4e9}, "probes"), peers=(Peer(HOSTILE, "pass", None, Timing(2e-5, 0, 9)),),
    )  # fmt: skip
    failed = Case(entry="bad", name="bad", variant="cpu:avx512", status="fail", reason='"><img src=x>')
    return msgspec.json.encode(Results(devices={"cpu:avx512": HOSTILE}, cases=[case, failed]))


def test_saved_results_are_reported_and_compared(tmp_path):
    (tmp_path / "now.json").write_bytes(made_up(4e-6))
    (tmp_path / "before.json").write_bytes(b"\xef\xbb\xbf" + made_up(1e-5) + b"\r\n")
    (tmp_path / "other.json").write_bytes(made_up(1e-5, size=2000))
    ran = quiree_command("bench", "--from", tmp_path / "now.json", "--compare", tmp_path / "before.json")
    assert ran.status == 1
    for figure in (
        "4.00 us",
        "2.00 GFLOP/s",
        "50% of 4.00 GFLOP/s",
        "2.50x faster",
        "20.0 us (5.00x)",
        "FAIL bad",
    ):
        assert figure in ran.out
    assert "\x1b" not in ran.out
    other_work = quiree_command(
        "bench", "--from", tmp_path / "now.json", "--compare", tmp_path / "other.json"
    )
    assert ("faster" in other_work.out, "Nothing was compared" in other_work.err) == (False, True)


def save_timed(path, variant, kernel=None, device="one device"):
    """A call of 8 us, beside peers of 16 us."""
    peers = tuple(Peer(name, "pass", None, Timing(16e-6, 0, 9)) for name in ("PyTorch", PORTABLE))
    ways = {KERNEL: Timing(kernel, 0, 9)} if kernel else {}
    case = Case(
        entry="a", name="a", variant=variant, status="pass", timing=Timing(8e-6, 0, 9), ways=ways, peers=peers
    )
    path.write_bytes(msgspec.json.encode(Results(devices={variant: device}, cases=[case])))
    return path


@pytest.mark.parametrize(("variant", "ratio"), [("cpu:avx512", "2.00x"), ("cuda:sm_90", "8.00x")])
def test_a_kernels_time_is_never_set_against_a_calls(tmp_path, variant, ratio):
    kernel, call = save_timed(tmp_path / "kernel", variant, 2e-6), save_timed(tmp_path / "call", variant)
    ran = quiree_command("bench", "--from", kernel, "--compare", call)
    assert f"PyTorch 16.0 us ({ratio})" in ran.out
    assert f"{PORTABLE} 16.0 us (2.00x)" in ran.out
    assert "faster" not in ran.out
    assert "within the spread" in quiree_command("bench", "--from", call, "--compare", kernel).out


def test_two_devices_results_are_not_joined_under_one_name(tmp_path):
    first, second = (save_timed(tmp_path / name, "cuda:sm_90", device=name) for name in ("H100", "H200"))
    ran = quiree_command("bench", "--from", first, "--from", second)
    assert (ran.status, "on H100 can't be joined with those on H200" in ran.err) == (2, True)


def test_the_page_stands_alone_and_keeps_names_as_text(tmp_path):
    (tmp_path / "now.json").write_bytes(made_up(4e-6))
    quiree_command("bench", "--from", tmp_path / "now.json", "--html", tmp_path / "a.html", "--svg", tmp_path)
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((tmp_path / "a.html").read_text(encoding="utf-8"))
    names = [name for name, _ in tags]
    assert names.count("svg") == 2
    assert not {"script", "img", "link"}.intersection(names)
    links = [value for _, attributes in tags for key, value in attributes if key.endswith(("href", "src"))]
    assert all(link.startswith("#") for link in links)
    assert {HOSTILE, "pass 1e-06", "FAIL"} <= set(texts)
    for kind in ("roofline", "peers"):
        plot = ElementTree.parse(tmp_path / f"{kind}-cpu_avx512.svg")
        assert "<script>alert(1)</script> & $\\frac{$" in "".join(plot.getroot().itertext())


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--seconds", "nan"], 2, "--seconds is nan"),
        (["--way", "jitt"], 2, "did you mean 'jit'"),
        (["--peer", "toch"], 2, "did you mean 'torch'"),
        (["--case", "projetion"], 2, "did you mean 'projection'"),
        (["--way", "kernel"], 2, "compiled already"),
        (["--html", "notes.txt"], 2, "ends in .html"),
        (["--from", "a.json"], 2, "--from times nothing"),
        (["--compare", CHECKOUT / "pyproject.toml"], 2, "is not what `quiree bench --json` writes"),
        (["--gguf", "missing.gguf", "--llama-python", sys.executable], 2, "--gguf"),
        (["-t", "vulkan"], 3, "has no build for vulkan"),
        (["-t", "tpu"], 3, "not implemented on a TPU"),
    ],
)
def test_bad_input_is_explained(suite, words, status, message):
    ran = quiree_command("bench", suite, *words)
    assert ran.status == status
    assert message in ran.err + ran.out


def test_a_kit_carries_the_probes_of_both_limits(suite):
    ran = quiree_command("bench", suite, "--case", "projection@1", *QUICK, "--json")
    (case,) = msgspec.json.decode(ran.out, type=Results).cases
    assert set(case.floors) == {"bandwidth", "peak"}


def test_a_kit_replaces_no_other_folder(folder, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    ran = quiree_command("kit", folder / "spec.toml", "-t", "cpu", "--no-wheels", "-o", tmp_path)
    assert (ran.status, [path.name for path in tmp_path.iterdir()]) == (2, ["notes.txt"])


@pytest.mark.parametrize(
    "path", [*jobs.WORKLOADS.glob("*.toml"), *CHECKOUT.glob("benchmarks/*.toml")], ids=lambda p: p.name
)
def test_a_workload_names_ops_and_their_parameters(path):
    for table in tomllib.loads(path.read_text())["entries"].values():
        known = entries.op_parameters(OPS[table.pop("op")])
        assert {name for name, p in known.items() if p.default is p.empty} <= set(table) <= set(known)


@pytest.fixture(scope="module")
def model_job(folder):
    return jobs.read_job(str(folder / "tiny.json"), {"tokens": "1", "sequences": "1"}, [], no_progress)


@slow
def test_a_random_model_carries_no_weights_and_is_checked_and_timed(model_job, tmp_path):
    saved = Compiled(model_job.sources, resolve("cpu"), model=model_job.model).save(tmp_path / "model")
    assert set(Bundle(saved).weights.tensors) == {"rotary.cos", "rotary.sin"}
    assert quiree.load_model(saved).logits([1, 2]).shape == (2, 100)
    ran = quiree_command("bench", saved, "--no-by-op", *QUICK, "--json")
    generating, *others = ran.json["rates"]
    assert (ran.status, generating["name"], generating["timing"]["samples"] >= 3) == (0, "generating", True)
    assert [(rate["status"], rate["timing"]) for rate in others] == [("not run", None)] * 3
    assert "context=512 or more" in others[0]["reason"]


def test_a_step_is_split_into_its_ops(model_job):
    sources, counts = steps.step_sources(
        model_job.sources, model_job.model.info, [workloads.GENERATING], no_progress
    )
    flops = sum(counts["generating"][source.name] * source.origin.work[0].flops for source in sources)
    weights, keys = 2 * 64 * (64 + 32 + 32 + 64 + 3 * 128) + 100 * 64, 32
    assert flops == 2 * weights + 2 * 4 * keys * 64


def test_a_workload_feeds_each_sequence_its_own_tokens():
    fed = []

    class Engine:
        rewind = staticmethod(fed.append)

        def feed(self, pieces):
            fed.append([(sequence, start, len(tokens)) for sequence, start, tokens in pieces])
            return [0] * len(pieces)

    workload = workloads.Workload("", sequences=2, depth=5, steps=2)
    workloads.prime(Engine(), workload, 10)
    workloads.run(Engine(), workload, 10)
    assert fed == [0, [(0, 0, 5)], [(1, 0, 5)], 5, [(0, 5, 1), (1, 5, 1)], [(0, 6, 1), (1, 6, 1)]]


@slow
def test_a_model_shows_where_a_step_goes(folder):
    ran = quiree_command("bench", folder / "tiny.json", "tokens=1", "--case", "generating", *QUICK, "--json")
    assert ran.status == 0, ran.err
    calls = {part["op"]: part["calls"] for part in ran.json["parts"]}
    assert (calls["ragged_paged_attention"], calls["linear_residual"], calls["argmax_rows"]) == (2, 4, 1)


@slow
def test_a_gpu_gets_chains_and_a_copy_for_its_limit():
    require_device("vulkan")
    ran = quiree_command("bench", "rms_norm", "tokens=64", "dim=256", "-t", "vulkan", *QUICK, "--json")
    assert ran.status == 0, ran.err
    assert "a copy on the device" in ran.json["cases"][0]["limits"]["method"]


@slow
def test_no_peer_gets_any_op_wrong(tmp_path):
    plain = {"heads": 4, "kv_heads": 2, "head_dim": 64}
    cases = [
        *((op, op.cases[0]) for op in OPS.values()),
        (OPS["flash_attention"], plain | {"tokens": 9}),
        (OPS["ragged_paged_attention"], plain | {"tokens": 9, "context": 50, "kv_format": "fp8"}),
        (
            OPS["ragged_paged_attention"],
            plain | {"tokens": 2, "sequences": 2, "context": 50, "kv_format": "int4"},
        ),
        (OPS["kv_cache_update"], {"tokens": 3, "heads": 2, "head_dim": 64, "kv_format": "int4"}),
    ]
    sources = [entries.from_op(op, parameters, f"case {at}") for at, (op, parameters) in enumerate(cases)]
    from quiree.compiler.bench.with_jax import Xla

    installed = [peer for peer in ("torch", "onnxruntime") if running.is_installed(*running.PEERS[peer])]
    settings = Settings(0.001, rivals=[Xla(), *running.runtime_rivals(installed, None)])
    results = bench_bundle(
        Bundle(Compiled(sources, resolve("cpu")).save(tmp_path / "all")), settings=settings
    )
    assert [(case.op, peer) for case in results.cases for peer in case.peers if peer.status == "fail"] == []
    assert all(any(peer.timing for peer in case.peers) for case in results.cases[-4:])
