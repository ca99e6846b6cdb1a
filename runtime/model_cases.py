"""Runs a model's stored check case: one sequence, with its right logits and the output of each layer."""

from collections.abc import Iterator

import numpy as np

from quiree.runtime import trees
from quiree.runtime.bundle import Bundle
from quiree.runtime.cases import Outcome
from quiree.runtime.compare import Answer, compare
from quiree.runtime.dtypes import F32, I32, HostArray
from quiree.runtime.integers import ceil_div
from quiree.runtime.manifest import ModelInfo
from quiree.runtime.module import Module
from quiree.runtime.steps import Chunk, Stepper

# In the bundle's check data: f32 [layers, tokens, hidden], and f32 [the last few tokens, vocabulary].
LAYERS = "layers"
LOGITS = "logits"

_DECODED_TOKENS = 2
# Below 1, so that a whole wrong channel still shows.
_EXCUSED_A_TOKEN = 0.4


def comparable(right: HostArray, actual: HostArray) -> tuple[HostArray, HostArray]:
    """A layer's right and actual output, as they are compared.

    One token's row can dwarf the rest, so each is divided by its RMS. A few elements are what is left
    where huge values cancel, and so are mostly rounding: the worst finite ones are set right.
    """
    wide = right.astype(np.float64)
    sizes = np.maximum(np.sqrt(np.mean(wide**2, -1, keepdims=True)), 1e-30)
    right, actual = wide / sizes, np.ascontiguousarray(actual.astype(np.float64) / sizes)
    errors = np.nan_to_num(np.abs(actual - right), posinf=0).ravel()
    excused = errors.argsort()[errors.size - int(len(right) * _EXCUSED_A_TOKEN) :]
    actual.flat[excused] = right.flat[excused]
    return right, actual.astype(F32)


def centered(logits: HostArray) -> HostArray:
    """Logits as they are compared. A row's mean changes no probability, yet can hide all that does."""
    return np.asarray(logits - logits.mean(axis=-1, keepdims=True))


def log_softmax(logits: HostArray) -> HostArray:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def kl_divergence(reference: HostArray, logits: HostArray) -> float:
    """The mean over rows, in nats, of the distributions that two sets of logits give."""
    right, actual = log_softmax(reference), log_softmax(logits)
    return float(np.mean(np.sum(np.exp(right) * (right - actual), axis=-1)))


def top1_agreement(reference: HostArray, logits: HostArray) -> float:
    return float(np.mean(reference.argmax(axis=-1) == logits.argmax(axis=-1)))


def run_model_check(bundle: Bundle, name: str, module: Module, *, quick: bool = False) -> Iterator[Outcome]:
    """The quick check is of the logits, whichever entry is named."""
    info = bundle.manifest.model
    assert info is not None
    right = bundle.checks.read(LOGITS)
    if quick:
        stepper = Stepper(module, info)
        logits = np.concatenate([stepper.step([chunk]) for chunk in _prompt_then_decode(info, len(right))])
        yield _judge_logits(None, right, logits, info)
    elif name == "step":
        stepper = Stepper(module, info)
        for bucket in module[name].signature.buckets:
            yield _judge_logits(bucket, right, _logits_in_bucket(stepper, info, bucket, len(right)), info)
    elif name == "head":
        yield from _check_head(module, info, bundle.checks.read(LAYERS)[-1, -len(right) :], right)
    else:
        yield from _check_layers(Stepper(module, info), info, bundle.checks.read(LAYERS))


def _judge_logits(tokens: int | None, right: HostArray, logits: HostArray, info: ModelInfo) -> Outcome:
    with np.errstate(invalid="ignore"):
        logits = centered(logits)
    verdict = compare(Answer(centered(right), F32, info.check.logits_tier), logits)
    if not np.isfinite(logits).all():
        return Outcome(tokens, "logits", logits, verdict)
    return Outcome(
        tokens, "logits", logits, verdict, kl_divergence(right, logits), top1_agreement(right, logits)
    )


def _pages_for(info: ModelInfo, tokens: int) -> int:
    return ceil_div(tokens, info.page_size)


def _chunks(info: ModelInfo, tokens: tuple[int, ...], stops: list[int], outputs: int) -> list[Chunk]:
    """Cut at `stops`, on pages in falling order. They ask for the results of the last `outputs` tokens."""
    pages, first = list(reversed(range(_pages_for(info, len(tokens))))), len(tokens) - outputs
    return [
        Chunk(tokens[start:stop], start, pages, max(stop - max(start, first), 0))
        for start, stop in zip([0, *stops], stops, strict=False)
        if stop > start
    ]


def _prompt_then_decode(info: ModelInfo, outputs: int) -> list[Chunk]:
    count = len(info.check.tokens)
    return _chunks(info, info.check.tokens, list(range(max(count - _DECODED_TOKENS, 1), count + 1)), outputs)


def _logits_in_bucket(stepper: Stepper, info: ModelInfo, bucket: int, outputs: int) -> HostArray:
    """Each call fills the bucket. Where there is room, another sequence takes its first rows."""
    count = len(info.check.tokens)
    has_room = info.sequences > 1 and _pages_for(info, count) + _pages_for(info, bucket) <= info.pages
    own = bucket - max(bucket - count, bucket // 2) if has_room else bucket
    # Later tokens can't change earlier logits, so they may fill the rest.
    tokens = (info.check.tokens * bucket)[: max(count, own)]
    extra = len(tokens) - count
    stops = list(range(len(tokens), count - outputs - own, -own))[::-1]
    other = Chunk((tokens[::-1] * bucket)[: bucket - own], 0, range(_pages_for(info, count), info.pages), 0)
    parts = [
        stepper.step([other, chunk] if own < bucket and chunk.outputs else [chunk])
        for chunk in _chunks(info, tokens, [stop for stop in stops if stop > 0], outputs + extra)
    ]
    return np.concatenate(parts)[:outputs]


def _check_head(module: Module, info: ModelInfo, rows: HostArray, right: HostArray) -> Iterator[Outcome]:
    """From the right output of the last layer."""
    head = module["head"]
    (tensor,) = trees.tensors(head.signature.parameters[1].tree)
    for bucket in head.signature.buckets:
        size, results = min(bucket, tensor.shape[0]), []
        for first in range(0, len(rows), size):
            part = rows[first : first + size]
            hidden = np.resize(part, tensor.shape).astype(tensor.dtype)
            picked = np.arange(bucket, dtype=I32) % len(part)
            results.append([np.asarray(result)[: len(part)] for result in head(picked, hidden)])
        logits, best = map(np.concatenate, zip(*results, strict=True))
        yield _judge_logits(bucket, right, logits, info)
        yield Outcome(bucket, "likeliest", best, compare(Answer.of(logits.argmax(-1).astype(I32), I32), best))


def _check_layers(stepper: Stepper, info: ModelInfo, right: HostArray) -> Iterator[Outcome]:
    outputs = np.concatenate([stepper.layer_outputs(chunk) for chunk in _prompt_then_decode(info, 0)], axis=1)
    for index, tier in enumerate(info.check.layer_tiers):
        wanted, actual = comparable(right[index], outputs[index])
        yield Outcome(None, f"layer {index}", actual, compare(Answer(wanted, F32, tier), actual))
