"""Whole models against transformers and mlx-lm."""

import numpy as np
import pytest

import quiree
from checkpoints import tiny_config, tiny_model
from commands import quiree_command
from quiree.ops.models.config import read_config
from quiree.ops.models.reference import Reference
from quiree.ops.models.weights import read_weights
from quiree.runtime.bundle import Bundle
from quiree.runtime.compare import nmse
from quiree.runtime.dtypes import F32
from quiree.runtime.hub import find_model
from quiree.runtime.model_cases import kl_divergence, top1_agreement
from quiree.runtime.parity import check_bundle
from quiree.runtime.quantize import quantize_checkpoint
from requirements import require_oracle, slow

TOKENS = np.random.default_rng(1).integers(0, 96, 45).tolist()
ONE_BUCKET = {"tokens": 12, "sequences": 1, "page_size": 8, "context": 64}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "Why is the sky blue? Explain it to a child, step by step."}]


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
FAMILIES = {
    "llama": {"rope_scaling": LLAMA3, "attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 7, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    "qwen2": {"rope_scaling": YARN, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "qwen3": {"tie_word_embeddings": True, "rope_theta": 1e6, "sliding_window": 5},
    "qwen3_moe": {"norm_topk_prob": False},
}


@pytest.fixture(scope="module")
def transformers():
    require_oracle("transformers", "torch", "transformers")
    import transformers

    return transformers


@pytest.fixture(scope="module")
def mlx_lm():
    require_oracle("mlx", "mlx_lm")
    import mlx.core
    import mlx_lm

    with mlx.core.stream(mlx.core.cpu):
        yield mlx_lm


@pytest.fixture(scope="module")
def smol():
    return find_model(SMOL)


def torch_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].float().numpy()


def mlx_logits(mlx_lm, folder, tokens, widen=False):
    import mlx.core as mx

    model, _ = mlx_lm.load(str(folder))
    if widen:
        model.set_dtype(mx.float32)
    return np.array(model(mx.array([tokens]))[0].astype(mx.float32))


def compiled(source, output, **options):
    """Loads it once its own parity has passed."""
    quiree.compile_model(source, **options).save(output)
    report = check_bundle(Bundle(output))
    assert report.exit_status == 0, [row for row in report.rows if row.status != "pass"]
    return quiree.load_model(output)


def prompt_then_decode(model, tokens, decoded=4):
    pages, prompt = list(range(model.pages.needed(len(tokens)))), len(tokens) - decoded
    chunks = [quiree.Chunk(tokens[:prompt], 0, pages, outputs=prompt)]
    chunks += [quiree.Chunk(tokens[at : at + 1], at, pages) for at in range(prompt, len(tokens))]
    return np.concatenate([model.step([chunk]) for chunk in chunks])


def made_by_transformers(transformers, family, folder):
    """Saves a random model, and returns its logits."""
    import torch

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**tiny_config(family, **FAMILIES[family]))
    theirs = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for name, parameter in theirs.named_parameters():
        torch.nn.init.normal_(parameter, float("norm" in name), parameter.shape[-1] ** -0.5)
    theirs.save_pretrained(folder, max_shard_size="400KB")
    return torch_logits(theirs, TOKENS)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_reference_decoder_gives_the_logits_of_transformers(transformers, tmp_path, family):
    theirs, checkpoint = (
        made_by_transformers(transformers, family, tmp_path),
        quiree.open_checkpoint(tmp_path),
    )
    config = read_config(checkpoint.config)
    reference = Reference(config, read_weights(checkpoint, config), F32)
    *_, hidden = reference.layers(np.array(TOKENS))
    assert nmse(theirs, reference.logits(hidden)[0]) < 1e-9


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name == "qwen2" else slow) for name in FAMILIES]
)
def test_a_model_made_by_transformers_gives_its_logits(transformers, tmp_path, family):
    theirs = made_by_transformers(transformers, family, tmp_path / "model")
    ours = compiled(tmp_path / "model", tmp_path / "bundle", **ONE_BUCKET)
    assert nmse(theirs, prompt_then_decode(ours, TOKENS)) < 1e-9
    assert ours.generate([TOKENS], max_tokens=1)[0].text is None


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        pytest.param(
            "qwen2",
            {"tie_word_embeddings": True, "rope_scaling": YARN},
            {"quant_predicate": "mixed_3_6"},
            marks=slow,
        ),
        ("qwen3_moe", {}, {}),
    ],
)
def test_a_model_quantized_by_mlx_lm_gives_its_logits(mlx_lm, tmp_path, family, changes, options):
    source, folder = tiny_model(tmp_path / "dense", family, dtype="f32", **changes), tmp_path / "model"
    mlx_lm.convert(str(source), str(folder), quantize=True, **options)
    ours = compiled(folder, tmp_path / "bundle", **ONE_BUCKET)
    assert nmse(mlx_logits(mlx_lm, folder, TOKENS), prompt_then_decode(ours, TOKENS)) < 1e-7


@pytest.mark.parametrize(
    ("options", "low", "high"),
    [
        ({"kv": "int8", "activations": "int8"}, 1e-5, 1e-3),
        pytest.param({"kv": "fp8"}, 1e-4, 5e-3, marks=slow),
        pytest.param({"kv": "int4"}, 1e-3, 5e-2, marks=slow),
    ],
    ids=["int8", "fp8", "int4"],
)
def test_a_coarser_scheme_costs_what_its_width_suggests(mlx_lm, tmp_path, options, low, high):
    folder = tmp_path / "model"
    quantize_checkpoint(tiny_model(tmp_path / "dense", dtype="f32", num_hidden_layers=1), folder)
    ours = compiled(folder, tmp_path / "bundle", **ONE_BUCKET, **options)
    assert low < nmse(mlx_logits(mlx_lm, folder, TOKENS), prompt_then_decode(ours, TOKENS)) < high


@slow
def test_dense_smollm2_is_as_close_to_f32_as_transformers_own_bf16(transformers, smol, tmp_path):
    import torch

    ours, tokenizer = compiled(smol, tmp_path), transformers.AutoTokenizer.from_pretrained(smol)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    [answer] = ours.generate([QUESTION], max_tokens=64)
    assert ours.tokenizer.chat(QUESTION) == prompt
    assert (len(answer.tokens), answer.text) == (64, tokenizer.decode(answer.tokens))

    tokens = prompt + answer.tokens
    right, narrow = (
        torch_logits(transformers.AutoModelForCausalLM.from_pretrained(smol, dtype=dtype), tokens)
        for dtype in (torch.float32, torch.bfloat16)
    )
    logits = prompt_then_decode(ours, tokens, decoded=64)
    for measure in (nmse, kl_divergence):
        print(measure.__name__, measure(right, logits), measure(right, narrow))
        assert measure(right, logits) <= measure(right, narrow)
    # Each token is the likeliest in f32, or as near to it as bf16 can tell.
    choices = right[len(prompt) - 1 : -1]
    behind = choices.max(-1) - choices[range(64), answer.tokens]
    print("behind", behind[behind > 0])
    assert behind.max() < 0.125
    assert np.count_nonzero(behind) <= 3


@slow
def test_smollm2_at_4_bits_agrees_with_mlx_lm(mlx_lm, smol, tmp_path):
    folder, output = tmp_path / "model", tmp_path / "bundle"
    mlx_lm.convert(str(smol), str(folder), quantize=True)
    ours = compiled(folder, output)
    [answer] = ours.generate([QUESTION], max_tokens=24)
    tokens = ours.tokenizer.chat(QUESTION) + answer.tokens
    right, narrow = (mlx_logits(mlx_lm, folder, tokens, widen) for widen in (True, False))
    logits = prompt_then_decode(ours, tokens, decoded=24)
    for measure in (nmse, kl_divergence, top1_agreement):
        print(measure.__name__, measure(right, logits), measure(right, narrow))
    assert kl_divergence(right, logits) < min(kl_divergence(right, narrow), 0.01)
    assert top1_agreement(right, logits) > 0.9
    printed = quiree_command("generate", output, "--prompt", QUESTION[0]["content"], "--max-tokens", 24)
    assert printed.out == answer.text + "\n"
