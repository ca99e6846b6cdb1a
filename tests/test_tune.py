"""`quiree tune`. Candidates are really compiled, run and checked, but the tests say how long each took."""

import re
from pathlib import Path

import msgspec
import pytest

from checkpoints import FIXTURES
from commands import python, quiree_command
from quiree.compiler.sources import read_source
from quiree.compiler.tuner import search
from quiree.compiler.tuner.contests import Candidate, Contest, scores
from quiree.compiler.tuner.workloads import workloads_of
from quiree.compiler.tuning_files import read_table
from quiree.runtime.bench import Settings, bench_bundle
from quiree.runtime.bench_results import Case, Results, Timing
from quiree.runtime.bundle import Bundle
from quiree.runtime.dtypes import I32
from quiree.runtime.errors import CheckError
from quiree.runtime.trees import Tensor
from quiree.targets import builder as b
from quiree.targets import tuning, variant
from quiree.targets.catalog import resolve
from quiree.targets.variant import DeclinedError

(HERE,) = resolve("cpu")
SOURCE = ["residual_add", "tokens=1", "dim=8", "dtype=f32"]
SECONDS = {"wrong": 0.1, "fast": 0.5, "barely": 0.99, "lucky": 0.4, "step=2": 0.8}


class Toy(msgspec.Struct, frozen=True):
    way: str = "plain"
    step: int = 1


def toy_kernel(site, residual, x):
    toy = tuning.tuned(
        site.variant, "toy", Toy(), fits=lambda toy: toy.way != "unfit", rows=len(x), dim=x.shape[1]
    )
    if toy.way in ("declines", "raises"):
        raise (DeclinedError if toy.way == "declines" else ValueError)("not today")

    def body(first, second, result):
        for at in b.loop(0, x.size, toy.step):
            result.store(
                at, first.load(at, toy.step) + second.load(at, toy.step) * (1 + (toy.way == "wrong"))
            )
        if toy.way == "huge":
            stack = b.scratch(1 << 20, I32)
            for at in b.loop(1 << 20):
                stack[at] = at
            result[0] = stack[b.as_index(first[0].bitcast(I32))].bitcast(x.dtype)

    return b.launch(f"toy_{toy.way}", "cpu", b.Cores(1), body, [residual, x], [Tensor.of(x.shape, x.dtype)])[
        0
    ]


@pytest.fixture(scope="module")
def toy_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def offer(monkeypatch, tmp_path, toy_cache):
    """Makes the toy the CPU's kernel for `residual_add`, with these candidates."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("QUIREE_CACHE", str(toy_cache))
    HERE.import_kernels()
    monkeypatch.setitem(variant._kernels, ("cpu", "residual_add"), toy_kernel)
    monkeypatch.delitem(variant._kernels, ("common", "residual_add"))
    monkeypatch.setattr(search, "bench_bundle", scripted_bench)
    return lambda **values: monkeypatch.setitem(tuning.CANDIDATES, "toy", values)


def scripted_bench(bundle, targets=(), names=(), *_):
    results = bench_bundle(bundle, targets, names, settings=Settings(1e-4))
    for at, case in enumerate(results.cases):
        # Only a second timing names its entries, and the luck of the first does not return.
        words = {word for word in SECONDS if word in case.entry and not (names and word == "lucky")}
        seconds = min(map(SECONDS.get, words), default=1)
        results.cases[at] = msgspec.structs.replace(case, timing=case.timing and Timing(seconds, 0, 9))
    return results


def rows_of(file="tuning.json"):
    return [(row.where | row.up_to, row.settings) for row in read_table(file).rows if row.kernel == "toy"]


def test_the_fastest_right_candidate_wins_and_the_others_say_why_not(offer):
    offer(way=("plain", "wrong", "huge", "raises", "declines", "unfit", "fast"))
    Path("tuning.json").write_bytes((FIXTURES / "tuning-1.json").read_bytes())
    ended = quiree_command("tune", *SOURCE, "--budget", 9999, "--json")
    (outcome,) = ended.json["outcomes"]
    reasons = {rejection["settings"]["way"]: rejection["reason"] for rejection in outcome["rejected"]}
    assert {way: re.split(r":| residual", reason)[0] for way, reason in reasons.items()} == {
        "wrong": "its answer is wrong",
        "huge": "IREE can't compile",
        "raises": "it does not compile",
        "declines": "the kernel declines it",
    }
    assert (ended.status, outcome["timed"], outcome["speedup"], ended.json["notes"]) == (0, 1, 2, [])
    assert rows_of() == [({"rows": 1, "dim": 8}, {"way": "fast"})]
    rows = read_table("tuning.json").rows
    assert all(row in rows for row in read_table(FIXTURES / "tuning-1.json").rows)
    assert re.fullmatch(r".+ cores, IREE [\d.]+", outcome["row"]["measured_on"])
    assert quiree_command("compile", *SOURCE, "--tuning", "tuning.json", "-o", "tuned").status == 0
    assert "toy_fast" in quiree_command("inspect", "tuned").out


def test_a_win_must_repeat(offer):
    offer(way=("barely", "lucky"))
    assert "as they were" in quiree_command("tune", *SOURCE, "--budget", 9999).out
    assert rows_of() == []


def test_ctrl_c_keeps_the_wins_so_far_and_the_next_run_goes_on_from_them(offer, monkeypatch):
    def interrupted(bundle, *others):
        if any("step=" in name for name in bundle.manifest.entries):
            raise KeyboardInterrupt
        return scripted_bench(bundle, *others)

    offer(way=("fast",), step=(1, 2))
    with monkeypatch.context() as patch:
        patch.setattr(search, "bench_bundle", interrupted)
        assert quiree_command("tune", *SOURCE, "--budget", 9999).status == 130
    assert rows_of() == [({"rows": 1, "dim": 8}, {"way": "fast"})]
    assert quiree_command("tune", *SOURCE, "--budget", 9999).status == 0
    assert rows_of() == [({"rows": 1, "dim": 8}, {"way": "fast", "step": 2})]


def test_a_spent_budget_starts_nothing_and_says_so(offer):
    offer(way=("fast",))
    assert "the budget ended" in quiree_command("tune", *SOURCE, "--budget", 1e-9).out
    assert rows_of() == []


def test_any_budget_gives_one_candidate_for_elsewhere(offer):
    offer(way=("fast", "barely"))
    ended = quiree_command("tune", *SOURCE, "--budget", 1e-9, "--candidates", "bundle", "--json")
    assert ended.json["candidates"] == 1


def test_candidates_are_timed_elsewhere_and_rows_may_serve_other_sizes(offer):
    offer(way=("wrong", "fast"))
    words = ["tune", "residual_add", "tokens=1,4", "dim=8", "dtype=f32", "--any", "dim", "--up-to", "rows"]
    assert "4 candidates" in quiree_command(*words, "--candidates", "bundle", "--budget", 9999).out
    results = scripted_bench(Bundle("bundle"))
    results.cases[:] = [case for case in results.cases if not ("@1" in case.entry and "fast" in case.entry)]
    results.devices[HERE.name] = "their device"
    Path("timings.json").write_bytes(msgspec.json.encode(results))
    ended = quiree_command("tune", "bundle", "--results", "timings.json")
    assert ended.out.count("Rejected way=wrong") == 2
    assert rows_of() == [({"rows": 1}, {}), ({}, {"way": "fast"})]
    assert all(row.measured_on.startswith("their device") for row in read_table("tuning.json").rows)

    Path("other.json").write_bytes(msgspec.json.encode(Results(devices={}, cases=[])))
    assert (
        "has no timings of the candidates" in quiree_command("tune", "bundle", "--results", "other.json").err
    )
    assert (
        "holds no candidates" in quiree_command("tune", FIXTURES / "bundle-1", "--results", "other.json").err
    )

    program = """
    import itertools, resource, signal, sys
    from pathlib import Path
    sys.path.insert(0, sys.argv[1])
    from interruptions import run, signal_at
    import quiree.compiler.tuner.elsewhere
    from quiree.compiler.tuning_files import read_table
    from quiree.targets import tuning

    tuning.candidates("toy", way=("wrong", "fast"))
    file, old = Path("kept.json"), Path(sys.argv[1], "fixtures/tuning-1.json").read_bytes()
    file.write_bytes(old)
    read_table(file)
    words = ["tune", "bundle", "--results", "timings.json", "-o", file]
    assert run(words, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99)), "can't write") == 2
    for step in itertools.count():
        if file.read_bytes() != old:
            break
        assert run(words, signal_at(step, signal.SIGKILL)) == -signal.SIGKILL
    print(step > 2, len(read_table(file).rows))
    """
    killed = python(program, Path(__file__).parent)
    assert killed.out == "True 5\n", killed.err


@pytest.mark.parametrize(
    ("own", "before", "after", "wins"),
    [
        ([(0.9, 0)], (1, 0), (1, 0), True),
        ([(0.98, 0)], (1, 0), (1, 0), False),
        ([(0.9, 0.2)], (1, 0.2), (1, 0), False),
        ([(0.9, 0)], (1, 0), (1.2, 0), False),
        ([(0.5, 0), (1.01, 0)], (1, 0), (1, 0), True),
        ([(0.5, 0), (1.1, 0)], (1, 0), (1, 0), False),
    ],
)
def test_a_winner_gains_more_than_the_spread_and_the_drift(own, before, after, wins):
    timings = {f"own{at}": timing for at, timing in enumerate(own)}
    contest = Contest(
        tuning.Row("toy", "cuda:sm_90", {}, ""),
        dict.fromkeys(timings, ("before", "after")),
        [Candidate({}, {name: name for name in timings})],
    )
    cases = [
        Case(entry=name, name=name, variant="cuda:sm_90://1", status="pass", timing=Timing(*timing, 9))
        for name, timing in (timings | {"before": before, "after": after}).items()
    ]
    assert [score.wins for score in scores(contest, Results(devices={}, cases=cases))] == [wins]
    cases[-1] = msgspec.structs.replace(cases[-1], status="fail")
    with pytest.raises(CheckError, match="fails before any tuning"):
        list(scores(contest, Results(devices={}, cases=cases)))


def test_a_whole_model_is_tuned_through_its_ops():
    job = read_source(str(FIXTURES / "checkpoint-1"), {"tokens": 1, "sequences": 1}, [])
    workloads = list(workloads_of(job.sources, HERE, []))
    assert {"norm_qkv", "gated_linear", "linear_residual"} <= {w.name.partition("#")[0] for w in workloads}
    assert all(workload.case for workload in workloads)


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["linear", "--budget", "0"], 2, "expected a positive number of seconds"),
        (["linear", "k=8", "n=8", "--any", "row"], 2, "did you mean 'rows'?"),
        (["linear", "k=8", "n=8", "--up-to", "dtype"], 2, "dtype is not one"),
        (["linear", "k=8", "n=8", "-t", "cuda", "--candidates", "out"], 2, "name one of cuda:sm_90"),
        (["linear", "k=8", "n=8", "-t", "metal"], 3, "add --candidates FOLDER"),
        (["bundle", "--results", "timings.json", "-t", "cpu"], 2, "give only it and -o"),
        (SOURCE, 3, "nothing to tune"),
    ],
)
def test_what_can_not_be_tuned_is_refused_and_nothing_is_written(
    tmp_path, monkeypatch, words, status, message
):
    monkeypatch.chdir(tmp_path)
    ended = quiree_command("tune", *words)
    assert (ended.status, message in ended.err, list(tmp_path.iterdir())) == (status, True, []), ended.err
