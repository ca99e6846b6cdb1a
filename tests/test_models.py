"""One small model, used as a program and a server would use it."""

import contextlib
import hashlib
import json
import mmap
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
import pytest

import quiree
from checkpoints import assert_same_bits, folder_bytes, tiny_model
from commands import python, quiree_command
from conftest import require_device
from quiree import Chunk
from quiree.compiler import models
from quiree.ops.models.config import read_config
from quiree.ops.models.reference import Reference
from quiree.ops.models.weights import read_weights
from quiree.runtime import bundle, trees
from quiree.runtime.compare import nmse
from quiree.runtime.cores import Pacer
from quiree.runtime.devices import open_device
from quiree.runtime.dtypes import BF16
from quiree.runtime.model_cases import kl_divergence
from quiree.runtime.quantize import quantize_checkpoint
from quiree.runtime.tensor_files import write_tensors

CONTEXT, PAGES, PAGE_SIZE, SEQUENCES, VOCABULARY = 96, 16, 8, 3, 96
SIZES = [f"context={CONTEXT}", f"pages={PAGES}", f"page_size={PAGE_SIZE}", f"sequences={SEQUENCES}"]
ENDS = [1, 0]
TOKENS = np.random.default_rng(0).integers(2, VOCABULARY, CONTEXT).tolist()


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder = tiny_model(tmp_path_factory.mktemp("dense"), num_hidden_layers=3, eos_token_id=7)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ENDS}))
    return folder


@pytest.fixture(scope="module")
def folder(dense, tmp_path_factory):
    output = tmp_path_factory.mktemp("bundle")
    compiled = quiree_command("compile", dense, "--bits", 4, *SIZES, "tokens=1,20", "-o", output)
    assert compiled.status == 0, compiled.err
    return output


@pytest.fixture(scope="module")
def loaded(folder):
    return quiree.load_model(folder, "cpu")


@pytest.fixture
def model(loaded):
    yield loaded
    assert loaded.pages.free == PAGES


def rewritten(folder, destination, change=lambda weights: None, **info):
    """A sound bundle, with other weights or facts than those that it was compiled for."""
    old = bundle.Bundle(folder)
    weights = {name: old.weights.read(name) for name in old.weights.tensors}
    change(weights)
    manifest = msgspec.structs.replace(
        old.manifest, model=msgspec.structs.replace(old.manifest.model, **info)
    )
    with bundle.writing(destination, manifest) as draft:
        for name in old.manifest.files:
            shutil.copy(folder / name, draft)
        write_tensors(draft / bundle.WEIGHTS, weights)
    return destination


def test_logits_of_a_chunked_prompt_are_those_of_the_reference(model, dense, tmp_path):
    checkpoint = quiree.open_checkpoint(quantize_checkpoint(dense, tmp_path).output)
    config = read_config(checkpoint.config)
    reference = Reference(config, read_weights(checkpoint, config), BF16)
    *_, hidden = reference.layers(np.array(TOKENS))
    right, *rounded = reference.logits(hidden)
    logits = model.logits(TOKENS)
    assert (logits.shape, logits.dtype) == ((CONTEXT, VOCABULARY), np.float32)
    assert nmse(right, logits) < 2 * nmse(right, rounded[0]) < 1e-3


def run_alone(model, tokens, prompt):
    pages = []
    model.pages.grow(pages, len(tokens))
    chunks = [
        Chunk(tokens[:prompt], 0, pages),
        *(Chunk([tokens[at]], at, pages) for at in range(prompt, len(tokens))),
    ]
    logits = np.concatenate([model.step([chunk]) for chunk in chunks])
    model.pages.release(pages)
    return logits


def test_logits_do_not_depend_on_the_batch_the_bucket_or_the_pages(model):
    """More sequences and tokens than one call takes, with prompts and decoding side by side."""
    prompts = [1, 27, 3, 9, 14]
    sequences = [TOKENS[at : at + prompt + 4] for at, prompt in enumerate(prompts)]
    alone = [run_alone(model, *pair) for pair in zip(sequences, prompts, strict=True)]
    tables, lengths, together = [[] for _ in prompts], [0] * len(prompts), [[] for _ in prompts]
    for turn in range(len(prompts) + 4):
        live = [at for at in reversed(range(len(prompts))) if at <= turn and lengths[at] < len(sequences[at])]
        chunks = []
        for at in live:
            start, lengths[at] = lengths[at], max(lengths[at] + 1, prompts[at])
            model.pages.grow(tables[at], lengths[at])
            chunks.append(Chunk(sequences[at][start : lengths[at]], start, tables[at]))
        for at, row in zip(live, model.step(chunks), strict=True):
            together[at].append(row)
    for table, rows, expected in zip(tables, together, alone, strict=True):
        model.pages.release(table)
        assert_same_bits(np.stack(rows), expected)


def test_a_step_gives_the_rows_that_were_asked_for(model):
    whole = model.logits(TOKENS[:45])
    chunks = [Chunk(TOKENS[:5], 0, [9], outputs=0), Chunk(TOKENS[:45], 0, range(6), outputs=27)]
    assert_same_bits(model.step(chunks), whole[-27:])
    assert model.step(chunks, greedy=True).tolist() == whole[-27:].argmax(-1).tolist()
    assert model.step([]).shape == (0, VOCABULARY)


def test_sequences_can_share_the_pages_of_a_prefix(model):
    model.step([Chunk(TOKENS[:16], 0, [3, 5])])
    first, second = model.step([Chunk(TOKENS[16:22], 16, [3, 5, 0]), Chunk(TOKENS[40:46], 16, [3, 5, 1])])
    assert nmse(model.logits(TOKENS[:22])[-1], first) < 1e-3
    assert nmse(model.logits(TOKENS[:16] + TOKENS[40:46])[-1], second) < 1e-3


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        (Chunk([], 0, [1]), "tokens is empty"),
        (Chunk([3, VOCABULARY], 0, [1]), "tokens has 96 at position 1; expected 0 to 95"),
        (Chunk([-1], 0, [1]), "tokens has -1"),
        (Chunk([2**40], 0, [1]), "int32"),
        (Chunk([1.0], 0, [1]), "int32"),
        (Chunk(np.ones((1, 2), int), 0, [1]), "flat list"),
        (Chunk(b"abcd", 0, [1]), "its type is bytes"),
        (Chunk({3, 4}, 0, [1]), "its type is set"),
        (Chunk([3], -1, [1]), "start is -1"),
        (Chunk([3], 8, [1]), "9 tokens need 2 different pages"),
        (Chunk([3], 8, [1, 1]), "9 tokens need 2 different pages"),
        (Chunk([3], 0, [PAGES]), "pages has 16"),
        (Chunk([3], 0, [1], outputs=2), "outputs is 2"),
        (Chunk([3], CONTEXT, range(13)), "out of context: the sequence has 97 tokens, and the limit is 96"),
        (([3], 0, [1]), "expected a quiree.Chunk"),
    ],
)
def test_a_refused_step_changes_nothing(model, chunk, message):
    model.step([Chunk(TOKENS[:4], 0, [0])])
    expected = model.step([Chunk([5], 4, [0])])
    with pytest.raises(quiree.ArgumentError, match=f"chunk 1: .*{message}"):
        model.step([Chunk(TOKENS[9:39], 0, [0, 2, 3, 4]), chunk])
    assert_same_bits(model.step([Chunk([5], 4, [0])]), expected)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "top_k": 40, "top_p": 0.95, "seed": 3}])
def test_a_batch_gives_what_each_prompt_streams(model, sampling):
    prompts = [" ".join(f"w{token}" for token in TOKENS[at : 7 * at + 1]) for at in range(7)]
    completions = model.generate(prompts, max_tokens=12, **sampling)
    assert [each.text for each in completions] == [
        "".join(model.stream(prompt, max_tokens=12, **sampling)) for prompt in prompts
    ]
    assert [each.prompt_tokens for each in completions] == [6 * at + 1 for at in range(7)]
    assert len({each.text for each in completions}) == len(prompts)


def test_greedy_tokens_are_the_likeliest_and_a_seed_matters(model):
    [greedy] = model.generate([TOKENS[:9]], max_tokens=10)
    logits = model.logits(TOKENS[:9] + greedy.tokens)[8:-1]
    assert greedy.finish == "length"
    np.testing.assert_allclose(logits[range(10), greedy.tokens], logits.max(-1), atol=0.03)
    drawn = {str(model.generate([[5]], max_tokens=9, temperature=1, seed=seed)) for seed in (0, 0, 1)}
    assert len(drawn) == 2


def test_every_end_token_ends_an_answer(model):
    """The generation config's list, which holds 0, takes the place of the model's own."""
    assert model.end_tokens == tuple(ENDS)
    answers = [model.generate([[5]], max_tokens=90, temperature=50, seed=seed)[0] for seed in range(24)]
    tokens = {token for answer in answers for token in answer.tokens}
    assert tokens == set(range(VOCABULARY)) - set(ENDS)
    assert {answer.finish for answer in answers} == {"end", "length"}


@pytest.fixture(scope="module")
def endless(folder, tmp_path_factory):
    return quiree.load_model(rewritten(folder, tmp_path_factory.mktemp("endless"), end_tokens=()))


@pytest.mark.parametrize("temperature", [0, 1])
def test_an_overflow_is_an_error_and_not_token_0(folder, tmp_path, temperature):
    """Only this token overflows, so the check at the first load passes."""
    token = max(set(range(VOCABULARY)) - set(bundle.Bundle(folder).manifest.model.check.tokens))

    def overflow(weights):
        weights["model.embed_tokens.scales"][token] = np.inf

    model = quiree.load_model(rewritten(folder, tmp_path / "overflows", overflow))
    with pytest.raises(quiree.Error, match=r"a logit is nan.*wider dtype"):
        model.generate([[token]], temperature=temperature)
    assert model.pages.free == PAGES


def test_the_others_go_on_when_one_runs_out_of_context(endless):
    short, long, too_long = endless.generate([TOKENS[:3], TOKENS[:90], TOKENS * 2], max_tokens=20)
    assert (short.finish, len(short.tokens), short.error) == ("length", 20, None)
    assert (long.finish, len(long.tokens), too_long.tokens) == ("error", 7, [])
    assert isinstance(long.error, quiree.OutOfContextError)
    assert "192 tokens, and the limit is 96" in str(too_long.error)
    pieces = []
    with pytest.raises(quiree.OutOfContextError):
        pieces.extend(endless.stream(TOKENS[:90]))
    assert ("".join(pieces), endless.pages.free) == (long.text, PAGES)


def test_the_others_go_on_when_one_runs_out_of_pages(endless):
    expected, held = endless.generate([TOKENS[:3]], max_tokens=12)[0], []
    endless.pages.grow(held, (PAGES - 3) * PAGE_SIZE)
    before, starved, after = endless.generate([TOKENS[:3], TOKENS[:20], TOKENS[:3]], max_tokens=12)
    with pytest.raises(quiree.OutOfPagesError, match="3 of the 16 are free"):
        endless.logits(TOKENS[:25])
    endless.pages.release(held)
    assert before == after == expected
    assert (starved.finish, len(starved.tokens), type(starved.error)) == ("error", 5, quiree.OutOfPagesError)
    assert endless.pages.free == PAGES


def test_an_abandoned_stream_frees_its_pages(model):
    stream = model.stream(TOKENS[:30])
    next(stream)
    assert model.pages.free < PAGES
    del stream


def test_threads_can_share_a_model(model):
    def answer(at):
        return model.generate([TOKENS[at : at + 5]], max_tokens=15)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(12))) == list(map(answer, range(12)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate("w3"), "expected a list"),
        (lambda model: model.generate(["w3", ""]), "prompt 1: the prompt is empty"),
        (lambda model: model.stream("w3", max_tokens=0), "max_tokens is 0"),
        (lambda model: model.stream("w3", temperature=-1), "temperature is -1"),
        (lambda model: model.stream([{"content": "w3"}]), "message 0"),
        (lambda model: model.stream(None), "flat list"),
        (lambda model: model.logits("w3"), "it is text"),
        (lambda model: model.logits(TOKENS * 2), "out of context"),
    ],
)
def test_bad_arguments_are_refused_at_once(model, call, message):
    with pytest.raises(quiree.ArgumentError, match=message):
        call(model)


def test_load_model_says_what_a_folder_is_instead(dense):
    with pytest.raises(quiree.ArgumentError, match=r"checkpoint.*compile it first"):
        quiree.load_model(dense)


def test_the_generate_command(model, folder):
    first, second = model.generate(["w3 w4", "w9"], max_tokens=6)
    assert quiree_command("generate", folder, "--prompt", "w3 w4", "--max-tokens", 6).out == first.text + "\n"
    batch = quiree_command("generate", folder, "-p", "w9", "-p", "w5 " * 99, "--max-tokens", 6, "--json")
    answered, refused = batch.json["completions"]
    assert (batch.status, answered["tokens"], refused["finish"]) == (2, second.tokens, "error")
    assert "prompt 1: out of context" in batch.err
    with_system = quiree_command("generate", folder, "--system", "w3", "-p", "w4", "--max-tokens", 6)
    assert with_system.out == first.text + "\n"


def test_generating_needs_neither_jax_nor_the_compiler(model, folder):
    program = """
        import sys
        sys.modules["jax"] = sys.modules["iree.compiler"] = None
        import quiree
        print(*quiree.load_model(sys.argv[1]).stream("w3", max_tokens=5), sep="", end="")
    """
    finished = python(program, folder)
    assert (finished.out, finished.err) == ("".join(model.stream("w3", max_tokens=5)), "")


def test_a_layer_decodes_in_seven_dispatches_of_tuned_kernels(folder):
    (build,) = bundle.Bundle(folder).manifest.builds
    assert all(choice.kernels and not choice.note for choices in build.choices.values() for choice in choices)
    kernels = {choice.op: len(choice.kernels) for choice in build.choices["step_1"]}
    assert set(kernels) == {
        "embedding_lookup", "norm_qkv", "rope_cache_update", "ragged_paged_attention", "linear_residual",
        "gated_linear",
    }  # fmt: skip
    # A layer has no embedding, and two residuals.
    assert sum(kernels.values()) - kernels["embedding_lookup"] + kernels["linear_residual"] == 7


def test_a_decode_step_on_the_cpu_is_one_replay(folder, monkeypatch):
    model, calls, run = quiree.load_model(folder, "cpu"), [], Pacer.run
    monkeypatch.setattr(Pacer, "run", lambda pacer, *rest: calls.append(rest[0].name) or run(pacer, *rest))
    model.step([Chunk([1], 0, [0])])
    model.step([Chunk([1], 0, [0]), Chunk([2], 0, [1])])
    assert calls == ["_replay"] * 2


@pytest.mark.parametrize("length", [1, 30])
def test_two_chunks_may_not_write_one_slot(model, length):
    chunk = Chunk(TOKENS[:length], 0, range(model.pages.needed(length)))
    with pytest.raises(quiree.ArgumentError, match="chunks 0 and 1 both write slot 0 of page 0"):
        model.step([chunk, chunk])


def test_entries_share_one_copy_of_each_weight(folder, monkeypatch):
    module, read = quiree.load(folder), []
    original = type(module._weights).read
    monkeypatch.setattr(
        type(module._weights), "read", lambda file, name: read.append(name) or original(file, name)
    )
    fresh = quiree.load(folder)
    for name in fresh:
        fresh[name]
    assert sorted(read) == sorted(module._weights.tensors)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_cache_takes_memory_only_where_it_is_written(folder):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    device, before = quiree.load(folder).put(np.int32(0)).device, resident()
    caches = [quiree.DeviceArray.reserve(device, trees.Tensor((1 << 14, 1024), "f32")) for _ in range(16)]
    for cache in caches:
        cache.fill_from(np.ones((16, 1024), np.float32))
    assert resident() - before < 8 << 20


def test_parity_passes_in_every_bucket(folder):
    report = quiree_command("parity", folder, "--json")
    rows = {(row["entry"], row["tokens"], row["output"]): row for row in report.json["rows"]}
    assert (report.status, {row["status"] for row in rows.values()}) == (0, {"pass"})
    assert {
        ("step", 1, "logits"),
        ("step", 20, "logits"),
        ("head", 3, "likeliest"),
        ("layers", None, "layer 2"),
    } <= {*rows}
    step = rows["step", 20, "logits"]
    assert 0 < step["kl"] < 1e-3
    assert step["top1"] > 0.8
    assert step["tier"] < 6 * step["nmse"]


@pytest.mark.parametrize("layer", [0, 1, 2])
def test_parity_names_the_first_layer_that_differs(folder, tmp_path, layer):
    def weaken(weights):
        weights[f"model.layers.{layer}.post_attention_layernorm"] *= BF16.type(0.9)

    wrong = rewritten(folder, tmp_path / "wrong", weaken)
    report = quiree_command("parity", wrong)
    assert report.status == 1
    assert "FAIL step on cpu" in report.out
    assert f"FAIL layers on {quiree.load(folder).target}, layer {layer}:" in report.out
    with pytest.raises(quiree.CheckError, match="gives a wrong answer"):
        quiree.load_model(wrong)


def test_a_rebuilt_bundle_is_the_same(folder, tmp_path):
    assert quiree_command("compile", folder, "-o", tmp_path).status == 0
    digests = [
        {n: hashlib.sha256(b).digest() for n, b in folder_bytes(f).items()} for f in (folder, tmp_path)
    ]
    assert digests[0] == digests[1]


@pytest.mark.parametrize("gpu", ["vulkan", "cuda"])
def test_a_gpu_agrees_with_the_cpu(model, folder, tmp_path, gpu, monkeypatch):
    require_device(gpu)
    assert quiree_command("compile", folder, "-t", "cpu", "-t", gpu, "-o", tmp_path).status == 0
    report = quiree_command("parity", tmp_path, "-t", "cpu", "-t", gpu, "--json")
    assert report.status == 0, report.out
    ran = [row for row in report.json["rows"] if row["target"].startswith(gpu) and row["kl"] is not None]
    assert len(ran) >= 4
    assert all(row["between_targets"] is not None for row in ran)

    other = quiree.load_model(tmp_path, gpu)
    assert kl_divergence(model.logits(TOKENS[:30]), other.logits(TOKENS[:30])) < 1e-3
    own = Chunk(TOKENS[:7], 0, [4])
    assert_same_bits(other.step([Chunk(TOKENS[9:20], 0, [0, 1], outputs=0), own]), other.step([own]))

    device, events, decode = open_device(gpu), [], [Chunk(TOKENS[7:8], 7, [4])]
    other.step(decode)
    submit, wait = device.submit, device.wait
    monkeypatch.setattr(device, "submit", lambda work, name: events.append(name) or submit(work, name))
    monkeypatch.setattr(device, "wait", lambda moment: events.append("the wait") or wait(moment))
    other.step(decode)
    assert events == ["a copy", "step_1", "head_1", "a copy", "the wait"]

    logits = other.step(decode)
    submit(lambda ready, done: lambda: done.semaphore.fail("it broke"), "a fault")
    with contextlib.suppress(quiree.TargetError):
        other.step(decode)
    assert_same_bits(other.step(decode), logits)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": 257}, "context is 257; expected at most the model's 256 positions"),
        ({"context": 0}, "context is 0"),
        ({"context": 100, "pages": 3}, "a context of 100 needs 4 pages"),
        ({"context": 16, "tokens": "1,17"}, "a bucket of 17"),
        ({"pages": 10**9}, "under 4 GiB"),
        ({"sequences": 10**6}, "the limit is 4096"),
        ({"kv": "int2"}, "kv is 'int2'"),
        ({"dtype": "int8"}, "dtype is 'int8'"),
        ({"bits": 7}, "bits is 7"),
        ({"group_size": 32}, "give bits too"),
        ({"activations": "int8"}, "needs quantized weights"),
        ({"contxt": 5}, "did you mean 'context'"),
    ],
)
def test_bad_options_are_refused(dense, options, message):
    with pytest.raises(quiree.ArgumentError, match=message):
        models.from_model(dense, options)
