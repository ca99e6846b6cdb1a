"""The parts of a model that need nothing compiled: its config, weights, pages, sampling and text."""

import json

import numpy as np
import pytest
import tokenizers

import quiree
from checkpoints import tiny_config, tiny_model, tiny_tensors, write_checkpoint, write_json
from commands import quiree_command
from quiree.ops.models.config import read_config
from quiree.runtime.manifest import ChatTemplate
from quiree.runtime.pages import PageAllocator
from quiree.runtime.sampling import Sampling
from quiree.runtime.tokenizer import TOKENIZER, Tokenizer, read_end_tokens, read_tokenizer

YARN = {"type": "yarn", "factor": 4.0}
WORD = 256


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma2"}, "model_type is 'gemma2'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rope_traditional": True}, "rope_traditional"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ({"rope_scaling": YARN | {"mscale": 0.7}}, "mscale is not implemented"),
        ({"rope_scaling": {"factor": 2.0}}, "factor is not implemented for the rope_type 'default'"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "missing required field factor"),
        ({"rope_scaling": "yarn"}, "rope_scaling is 'yarn'"),
        ({"rope_theta": float("nan")}, "rope_theta"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"layer_types": ["full_attention"]}, "layer_types has 1 items"),
        ({"layer_types": ["sliding_attention"] * 2}, "no sliding_window"),
        ({"sliding_window": 8}, "sliding_window is 8"),
        ({"hidden_size": None}, "hidden_size"),
        ({"rope_scalling": YARN}, "did you mean 'rope_scaling'"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"num_key_value_heads": 3}, "a multiple of the 3 KV heads"),
        ({"head_dim": 7}, "head_dim is 7"),
        ({"model_type": "qwen3_moe", "num_experts": 2}, "num_experts_per_tok is 8"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changes, message):
    with pytest.raises(quiree.ArgumentError, match=message):
        read_config(tiny_config() | changes)


@pytest.mark.parametrize(
    ("family", "changes", "windows"),
    [
        ("mistral", {}, [8, 8]),
        ("mistral", {"sliding_window": None}, [None, None]),
        ("qwen2", {"max_window_layers": 0}, [None, None]),
        ("qwen3", {"use_sliding_window": True, "max_window_layers": 1}, [None, 8]),
        ("qwen3_moe", {"use_sliding_window": True}, [8, 8]),
        ("llama", {"layer_types": ["sliding_attention", "full_attention"]}, [8, None]),
    ],
)
def test_which_layers_have_a_window(family, changes, windows):
    config = read_config(tiny_config(family, sliding_window=8) | changes)
    assert [layer.window for layer in config.layers] == windows


@pytest.mark.parametrize(
    ("family", "window", "positions"),
    [("llama", None, 2048), ("mistral", 4096, 131072), ("qwen2", 4096, 32768), ("qwen3_moe", 4096, 32768)],
)
def test_an_absent_key_means_what_it_does_in_transformers(family, window, positions):
    content = tiny_config(family, use_sliding_window=True, max_window_layers=0)
    del content["max_position_embeddings"]
    config = read_config(content)
    assert ({layer.window for layer in config.layers}, config.max_positions) == ({window}, positions)


def test_which_layers_have_experts():
    config = tiny_config("qwen3_moe", num_hidden_layers=6, decoder_sparse_step=2, mlp_only_layers=[3])
    assert [at for at, layer in enumerate(read_config(config).layers) if layer.experts] == [1, 5]


def test_both_spellings_of_rope_scaling_mean_the_same():
    older = read_config(tiny_config(rope_theta=1e6, rope_scaling=YARN))
    newer = tiny_config(
        rope_theta=None, rope_parameters={"rope_type": "yarn", "factor": 4, "rope_theta": 1e6}
    )
    assert older == read_config(newer) != read_config(tiny_config(rope_theta=1e6))
    assert older.max_positions == 1024


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("model.layers.1.self_attn.q_proj.bias", np.zeros(128, np.float32), "has no place in the llama"),
        ("model.layers.2.input_layernorm.weight", np.zeros(128, np.float32), "has no place in the llama"),
        ("model.layers.1.mlp.up_proj.weight", None, "is missing"),
        ("lm_head.weight", None, "is missing"),
        ("model.layers.0.self_attn.k_proj.weight", np.zeros((128, 128), np.float32), "expected (64, 128)"),
    ],
)
def test_weights_must_be_those_of_the_config(tmp_path, name, value, message):
    tensors = {
        key: array
        for key, array in (tiny_tensors(tiny_config()) | {name: value}).items()
        if array is not None
    }
    finished = quiree_command(
        "compile", write_checkpoint(tmp_path / "a", tiny_config(), tensors), "-o", tmp_path / "b"
    )
    assert finished.status == 2
    assert name in finished.err
    assert message in finished.err
    assert not (tmp_path / "b").exists()


def test_the_allocator_gives_each_page_once_and_the_lowest_first():
    pages, first, second = PageAllocator(5, 4), [], []
    pages.grow(first, 5)
    pages.grow(second, 4)
    pages.grow(first, 9)
    assert (first, second, pages.free) == ([0, 1, 3], [2], 1)
    with pytest.raises(quiree.OutOfPagesError, match="12 tokens need 2 more"):
        pages.grow(second, 12)
    for table in [2, 2], [2, 4]:
        with pytest.raises(quiree.ArgumentError, match=f"page {table[1]}"):
            pages.release(table)
    for table in np.array([2]), (2,):
        for change in pages.release, lambda table: pages.grow(table, 8):
            with pytest.raises(quiree.ArgumentError, match="expected a list"):
                change(table)
    pages.release(first)
    pages.grow(second, 12)
    assert (first, second, pages.free) == ([], [2, 0, 1], 2)


@pytest.mark.parametrize(
    ("options", "odds"),
    [
        ({"temperature": 1}, [1, 4, 0, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 0, 4, 9]),
        ({"temperature": 1e-40}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 2}, [0, 4, 0, 0, 3]),
        ({"temperature": 1, "top_k": 99, "top_p": 0.75}, [0, 4, 0, 2, 3]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.75}, [0, 4, 0, 0, 3]),
        ({"temperature": 1, "top_p": 1e-9}, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_their_probabilities(options, odds):
    logits = np.array([0, np.log(4), -np.inf, np.log(2), np.log(3)], np.float32) + 200
    sampling, random = Sampling(**options), np.random.default_rng(0)
    counts = np.bincount([sampling.choose(logits, random) for _ in range(2000)], minlength=5)
    np.testing.assert_allclose(counts / 2000, np.divide(odds, sum(odds)), atol=0.03)
    assert (counts > 0).tolist() == [share > 0 for share in odds]


@pytest.mark.parametrize(
    "options", [{"temperature": float("nan")}, {"top_p": 0}, {"top_p": 1.5}, {"top_k": 0}, {"seed": -1}]
)
def test_bad_sampling_options_are_refused(options):
    with pytest.raises(quiree.ArgumentError, match=next(iter(options))):
        Sampling(**options)


def test_no_token_is_drawn_from_nan():
    with pytest.raises(quiree.Error, match="a logit is nan"):
        Sampling(1).choose(np.array([0, np.nan], np.float32), np.random.default_rng(0))


def byte_tokenizer(template=None):
    """Each byte is a token, after <s>. It asks to cut text short, which must not be obeyed."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    made = tokenizers.Tokenizer(tokenizers.models.BPE({byte: at for at, byte in enumerate(alphabet)}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(["<s>"])
    made.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    made.enable_truncation(4)
    return Tokenizer(made.to_str().encode(), template and ChatTemplate(template, {"bos_token": "<s>"}))


def test_streamed_text_comes_in_whole_characters():
    tokenizer = byte_tokenizer()
    tokens = tokenizer.encode("é 天空🙂")
    assert (len(tokens), tokens[0]) == (14, 256)
    assert list(tokenizer.pieces(tokens)) == list("é 天空🙂")
    assert "".join(tokenizer.pieces(tokens[4:], after=tokens[:4])) == "天空🙂"
    with pytest.raises(quiree.ArgumentError, match="surrogates"):
        tokenizer.encode("\udc80")


@pytest.mark.parametrize(
    ("after", "tokens", "pieces"),
    [
        ([*"天空天".encode()], [WORD, WORD], [" x", " x"]),
        ([WORD, *"é".encode()[:1]], [*"é".encode()[1:], WORD], ["é", " x"]),
        ([], [WORD, *b"\n\xf0", WORD, *"天".encode()], ["x", "\n", "\ufffd x", "天"]),
        ([], [WORD, *b"\xf0", WORD, *"天".encode()[:2]], ["x", "\ufffd x"]),
    ],
)
def test_byte_tokens_neither_repeat_the_prompt_nor_end_the_answer(after, tokens, pieces):
    """Mistral's and Llama 2's tokenizers spell rare characters with these."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁x": WORD}
    made, steps = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [])), tokenizers.decoders
    made.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    assert list(Tokenizer(made.to_str().encode(), None).pieces(tokens, after)) == pieces


def test_an_answer_that_ends_inside_a_character_keeps_the_text_before_it():
    made = tokenizers.Tokenizer(tokenizers.models.BPE({"caf": 0, "fÃ": 1}, []))
    made.decoder = tokenizers.decoders.ByteLevel()
    assert list(Tokenizer(made.to_str().encode(), None).pieces([0, 1])) == ["caf", "f"]


def test_messages_may_come_from_any_iterable():
    tokenizer = byte_tokenizer(
        "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}"
    )
    messages = [{"role": "user", "content": "hi"}]
    assert tokenizer.decode(tokenizer.chat(iter(messages))) == "hi"
    for wrong in (None, "hi", messages[0]):
        with pytest.raises(quiree.ArgumentError, match="expected a list of dicts"):
            tokenizer.chat(wrong)


def test_a_chat_template_gets_what_transformers_gives_it():
    template = """{{ bos_token }}{% for message in messages %}
        {% if loop.index > 1 %}{% break %}{% endif %}
{{ message | tojson }}{% endfor %}{% if add_generation_prompt %}{{ mark }}{% endif %}"""
    tokenizer, message = byte_tokenizer(template), {"role": "user", "content": "<é> {{ 1 + 1 }}"}
    tokens = tokenizer.chat([message, message], mark="!")
    assert tokens.count(256) == 1
    assert tokenizer.decode(tokens) == json.dumps(message, ensure_ascii=False) + "!"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% for", "TemplateSyntaxError"),
        ("{{ raise_exception('roles must alternate') }}", "refuses these messages: roles must alternate"),
        (None, "no chat template"),
    ],
)
def test_a_chat_template_runs_in_the_sandbox_and_fails_clearly(template, message):
    with pytest.raises(quiree.ArgumentError, match=message):
        byte_tokenizer(template).chat([{"role": "user", "content": "hi"}])


def test_the_text_side_is_read_as_models_store_it(tmp_path):
    folder = tiny_model(tmp_path, eos_token_id=0)
    clean = read_tokenizer(folder)
    for path in folder.glob("tokenizer*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_tokenizer(folder) == clean
    assert TOKENIZER in clean[0]

    (folder / "chat_template.jinja").unlink()
    named = [{"name": "tool_use", "template": "a"}, {"name": "default", "template": "b"}]
    write_json(folder / "tokenizer_config.json", {"chat_template": named, "bos_token": {"content": "<s>"}})
    assert read_tokenizer(folder)[1] == ChatTemplate("b", {"bos_token": "<s>"})
    write_json(folder / "generation_config.json", {"eos_token_id": None})
    assert read_end_tokens(quiree.open_checkpoint(folder)) == (0,)
