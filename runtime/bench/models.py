"""Checks a whole model, then times it in tokens a second."""

import functools
import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from quiree.runtime.bench import workloads
from quiree.runtime.bench.llama_cpp_peer import LLAMA_CPP, LlamaCpp
from quiree.runtime.bench.measuring import devices_for
from quiree.runtime.bench.timing import SPIN_SECONDS, summary
from quiree.runtime.bench.workloads import WORKLOADS, Piece, Workload
from quiree.runtime.bench_results import Case, Part, Peer, Rate, Results
from quiree.runtime.bundle import Bundle
from quiree.runtime.devices import Host
from quiree.runtime.errors import CheckError, TargetError
from quiree.runtime.integers import ceil_div
from quiree.runtime.loading import open_build
from quiree.runtime.manifest import ModelInfo
from quiree.runtime.model_cases import run_model_check
from quiree.runtime.module import Module
from quiree.runtime.parity import Progress, select
from quiree.runtime.steps import Chunk, Stepper

_FEWEST_ROUNDS = 3
# Both quantize the same weights, in different ways. Another model, or a wrong layout, gives about 0.
_LEAST_CORRELATION = 0.5


def chosen_workloads(patterns: Sequence[str]) -> list[Workload]:
    names = select([workload.name for workload in WORKLOADS], patterns)
    return [workload for workload in WORKLOADS if workload.name in names]


def why_not(workload: Workload, info: ModelInfo) -> str | None:
    """What the bundle lacks for it."""
    needs = {
        "context": (workload.length, info.context),
        "sequences": (workload.sequences, info.sequences),
        "pages": (workload.sequences * ceil_div(workload.length, info.page_size), info.pages),
    }
    short = [f"{name}={needed} or more" for name, (needed, given) in needs.items() if needed > given]
    return f"compile the model with {' and '.join(short)}" if short else None


class _Engine:
    """Sequence n has every `sequences`th page, from the nth."""

    def __init__(self, stepper: Stepper, info: ModelInfo, sequences: int) -> None:
        self._stepper, self._page_size = stepper, info.page_size
        self._tables = [range(first, info.pages, sequences) for first in range(sequences)]

    def feed(self, pieces: Sequence[Piece]) -> list[int]:
        chunks = [
            Chunk(tokens, start, self._tables[at][: ceil_div(start + len(tokens), self._page_size)])
            for at, start, tokens in pieces
        ]
        likeliest: list[int] = self._stepper.step(chunks, greedy=True).tolist()
        return likeliest

    def rewind(self, length: int) -> None:
        """Each step says how long its sequences are."""


def bench_model(
    bundle: Bundle,
    targets: Sequence[str],
    patterns: Sequence[str],
    progress: Progress,
    seconds: float,
    peer: LlamaCpp | None = None,
) -> Results:
    info, results, chosen = bundle.manifest.model, Results(devices={}, cases=[]), chosen_workloads(patterns)
    assert info is not None
    for label, build, device in devices_for(bundle, targets, results):
        progress(f"checking the model on {label}", 0, len(chosen))
        try:
            module = open_build(bundle, build, device)
            _check(bundle, module)
        except (CheckError, TargetError) as error:
            results.rates.extend(
                Rate(name=w.name, variant=label, status="fail", reason=str(error)) for w in chosen
            )
            continue
        stepper, rival = Stepper(module, info), peer if isinstance(device, Host) else None
        faults = _check_peer(rival, stepper, info) if rival else {}
        for done, workload in enumerate(chosen):
            progress(f"{workload.name} on {label}", done, len(chosen))
            rate = functools.partial(Rate, name=workload.name, variant=label)
            if reason := why_not(workload, info):
                results.rates.append(rate(status="not run", reason=reason))
                continue
            engine = _Engine(stepper, info, workload.sequences)
            workloads.prime(engine, workload, info.vocabulary)
            runs = {"": functools.partial(workloads.run, engine, workload, info.vocabulary)}
            for name in (name for name, fault in faults.items() if not fault):
                assert rival is not None
                rival.ask(name, "prime", workload)
                runs[name] = functools.partial(rival.ask, name, "run", workload)
            timings = {name: summary(times) for name, times in _in_turns(runs, seconds).items()}
            peers = (
                Peer(name, "fail" if why else "pass", why, timings.get(name)) for name, why in faults.items()
            )
            results.rates.append(rate(status="pass", timing=timings[""], peers=tuple(peers)))
    return results


def _check(bundle: Bundle, module: Module) -> None:
    for name in ("step", "head"):
        for outcome in run_model_check(bundle, name, module):
            if outcome.verdict.problem:
                raise CheckError(f"{name} at {outcome.tokens} tokens: {outcome.verdict.problem}")


def _check_peer(peer: LlamaCpp, stepper: Stepper, info: ModelInfo) -> dict[str, str | None]:
    """What is wrong with each of its contestants, if anything."""
    if peer.vocabulary != info.vocabulary:
        return dict.fromkeys(LLAMA_CPP, f"its vocabulary is {peer.vocabulary}, and ours {info.vocabulary}")
    tokens = list(info.check.tokens)
    (ours,) = stepper.step([Chunk(tokens, 0, range(info.pages))])
    agreement = {name: np.corrcoef(ours, peer.ask(name, "logits", tokens))[0, 1] for name in LLAMA_CPP}
    return {
        name: None
        if value > _LEAST_CORRELATION
        else f"its logits have a correlation of {value:.2f} with ours"
        for name, value in agreement.items()
    }


def _in_turns(runs: Mapping[str, Callable[[], float]], seconds: float) -> dict[str, list[float]]:
    """The median of three or more is not moved by a first run that is cold."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    deadline = time.perf_counter() + seconds * len(runs)
    for done in itertools.count():
        if done >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            break
        for name, run in runs.items():
            time.sleep(SPIN_SECONDS * (len(runs) > 1))
            times[name].append(run())
    return times


def parts_of(
    steps: Mapping[str, Mapping[str, int]], cases: Sequence[Case], rates: Sequence[Rate]
) -> list[Part]:
    """Adds up the calls of each op in one step of each workload."""
    parts = []
    for rate, workload in itertools.product(rates, WORKLOADS):
        calls = steps.get(rate.name, {})
        own = [case for case in cases if case.variant == rate.variant and case.entry in calls]
        if rate.name != workload.name or not rate.seconds or not all(case.seconds for case in own):
            continue
        whole = rate.seconds * workload.sequences * workload.chunk
        for op in dict.fromkeys(case.op or "" for case in own):
            counted = [(calls[case.entry], case.seconds or 0) for case in own if case.op == op]
            total = math.fsum(count * seconds for count, seconds in counted)
            parts.append(Part(rate.name, rate.variant, op, sum(count for count, _ in counted), total, whole))
    return parts
