import json
import tracemalloc

import numpy as np
import pytest

from checkpoints import (
    CHAT_TEMPLATE,
    INDEX,
    assert_same_bits,
    codes_of,
    decode,
    folder_bytes,
    tiny_config,
    tiny_model,
    tiny_tensors,
    write_checkpoint,
)
from quiree import open_checkpoint, quantize_affine
from quiree.runtime import checkpoint_writer, quantize
from quiree.runtime.dtypes import BF16, F32, FLOATS
from quiree.runtime.errors import ArgumentError
from quiree.runtime.quantize import quantize_checkpoint
from quiree.runtime.quantized import BITS, GROUP_SIZES

FIRST_WORDS = {
    2: [0xE4E4E4E4],
    3: [0x88FAC688, 0xC688FAC6, 0xFAC688FA],
    4: [0x76543210, 0xFEDCBA98],
    5: [0x8A418820, 0xC5A92839, 0xCA307B9A],
    6: [0x440C2040, 0xA2481C61, 0x3CE34C2C],
    8: [0x03020100, 0x07060504],
}


def normal(*shape, dtype=F32):
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)


def assert_same_weight(actual, expected):
    assert actual.static() == expected.static()
    for pair in zip(actual.arrays(), expected.arrays(), strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize("bits", BITS)
def test_packing(bits):
    top = 2**bits - 1
    codes = np.append(np.arange(63) % 2**bits, top)
    weight = quantize_affine((top - codes)[None].astype(F32), bits=bits)
    assert weight.packed[0, : len(FIRST_WORDS[bits])].tolist() == FIRST_WORDS[bits]
    assert codes_of(weight)[0].tolist() == codes.tolist()


@pytest.mark.parametrize(
    ("values", "scale", "offset", "codes"),
    [
        (range(16), -1, 15, range(15, -1, -1)),
        (range(-10, 6), 1, -10, range(16)),
        ([-1, 0, 0.5, 2.5], -2.5 / 11, 2.5, [15, 11, 9, 0]),
        ([0], -1e-7, 0, [0]),
        ([0, 15, 14.5, 13.5], -1, 15, [15, 0, 0, 2]),  # Ties go to the even code.
    ],
)
def test_worked_groups(values, scale, offset, codes):
    weight = quantize_affine(np.resize(np.array(values, F32), (1, 64)))
    assert (weight.scales.item(), weight.offsets.item()) == (np.float32(scale), offset)
    assert codes_of(weight)[0].tolist() == np.resize(codes, 64).tolist()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_groups_with_no_range(dtype):
    weight = quantize_affine(np.repeat(np.array([[0], [3]], dtype), 64, axis=1))
    assert weight.scales.dtype == weight.offsets.dtype == dtype
    assert decode(weight).tolist() == [[0] * 64, [3] * 64]


@pytest.mark.parametrize("group_size", GROUP_SIZES)
@pytest.mark.parametrize("bits", BITS)
def test_the_error_is_within_a_step(bits, group_size):
    matrix = normal(33, 384)
    weight = quantize_affine(matrix, bits=bits, group_size=group_size)
    steps = np.abs(decode(weight) - matrix) / np.abs(weight.scales).repeat(group_size, axis=1)
    assert steps.max() <= 1.001
    assert steps.mean() < 0.27


def test_blocks_banks_and_strides_change_nothing(monkeypatch):
    bank = normal(3, 128, 37, dtype=BF16).swapaxes(1, 2)
    before = bank.copy()
    whole = quantize_affine(before.reshape(-1, 128), bits=3)
    monkeypatch.setattr(quantize, "_BLOCK_ELEMENTS", 5 * 128)
    in_blocks = quantize_affine(bank, bits=np.uint8(3), group_size=np.uint8(64))
    for actual, expected in zip(in_blocks.arrays(), whole.arrays(), strict=True):
        assert_same_bits(actual, expected.reshape(3, 37, -1))


def test_the_input_is_unchanged_and_never_copied_whole():
    matrix = normal(2048, 2048)
    tracemalloc.start()
    weight = quantize_affine(matrix)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < sum(array.nbytes for array in weight.arrays()) + matrix.nbytes / 8
    assert_same_bits(matrix, normal(2048, 2048))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38])
def test_a_value_that_cannot_be_quantized_is_located(value):
    bank = normal(2, 1100, 128, dtype=BF16)
    bank[1, 1050, 70] = value
    with pytest.raises(ArgumentError, match=r"matrix holds (nan|-?inf|.*e\+38) at \[1, 1050, 70\]"):
        quantize_affine(bank)


@pytest.mark.parametrize(
    ("matrix", "options", "message"),
    [
        (normal(2, 64), {"bits": 0}, "bits is 0; expected 2, 3, 4, 5, 6 or 8"),
        (normal(2, 64), {"bits": 7}, "bits is 7"),
        (normal(2, 64), {"bits": 4.0}, r"bits is 4\.0"),
        (normal(2, 64), {"group_size": 0}, "group_size is 0; expected 32, 64 or 128"),
        (normal(2, 64), {"group_size": 16}, "group_size is 16"),
        (normal(2, 4304), {}, "K=4304 is not a multiple of group_size=64"),
        (normal(64), {}, r"shape \(64,\); expected \(N, K\)"),
        (normal(0, 64), {}, "no empty axis"),
        (np.ones((2, 64)), {}, "dtype float64; expected bf16, f16 or f32"),
        ([[1.0] * 64], {}, "matrix is a list"),
    ],
)
def test_bad_arguments(matrix, options, message):
    with pytest.raises(ArgumentError, match=f"quantize_affine: .*{message}"):
        quantize_affine(matrix, **options)


@pytest.fixture
def source(tmp_path):
    return tiny_model(tmp_path / "dense model", shards=2)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "4 bit"


def test_a_checkpoint_and_its_summary(tmp_path, output):
    source, calls = tiny_model(tmp_path / "source", "qwen2"), []
    summary = quantize_checkpoint(source, output, bits=3, group_size=128, progress=lambda *c: calls.append(c))
    dense, written = open_checkpoint(source), open_checkpoint(output)

    left = [f"model.layers.{layer}.mlp.down_proj" for layer in range(2)]
    assert summary.dense == dict.fromkeys(left, "K=192 is not a multiple of group_size=128")
    assert set(summary.quantized) == {"model.embed_tokens", *dense.linears()} - set(left)
    for name in dense.names:
        if (path := name.removesuffix(".weight")) in summary.quantized:
            assert_same_weight(
                written.affine(path), quantize_affine(dense.tensor(name), bits=3, group_size=128)
            )
        else:
            assert_same_bits(written.tensor(name), dense.tensor(name))
    block = {"bits": 3, "group_size": 128, "mode": "affine"}
    assert written.config == dense.config | {"quantization": block, "quantization_config": block}
    assert summary.bytes_before == sum(tensor.nbytes for tensor in tiny_tensors(dense.config).values())
    assert summary.bytes_after == sum(written.tensor(name).nbytes for name in written.names)
    assert calls == [(name, done + 1, len(dense.names)) for done, name in enumerate(dense.names)]
    index = json.loads((output / INDEX).read_text())
    assert index["weight_map"] == dict.fromkeys(written.names, "model.safetensors")


@pytest.mark.parametrize("hidden_size", [128, 96])
def test_experts_and_their_router(tmp_path, output, hidden_size):
    source = tiny_model(tmp_path / "source", "qwen3_moe", hidden_size=hidden_size)
    summary, router = quantize_checkpoint(source, output, group_size=32), "model.layers.1.mlp.gate"
    written = open_checkpoint(output)
    assert written.affine("model.layers.1.mlp.switch_mlp.down_proj").scales.shape == (12, hidden_size, 2)
    if hidden_size == 128:
        assert summary.overrides == {router: {"bits": 8, "group_size": 64}}
        assert written.config["quantization"][router] == written.affine(router).static()
    else:
        assert (summary.overrides, list(summary.dense)) == ({}, [router])


@pytest.mark.parametrize(("flag", "tied"), [(True, True), (None, False)])
def test_the_head_is_dropped_or_declared(tmp_path, output, flag, tied):
    config = tiny_config(tie_word_embeddings=flag)
    quantize_checkpoint(write_checkpoint(tmp_path / "source", config, tiny_tensors(tiny_config())), output)
    assert open_checkpoint(output).config["tie_word_embeddings"] is tied
    assert ("lm_head.weight" in (output / INDEX).read_text()) is not tied


def test_memory_is_bounded_by_a_shard(tmp_path, output, monkeypatch):
    source = tiny_model(tmp_path / "source", hidden_size=256, intermediate_size=512, num_hidden_layers=16)
    monkeypatch.setattr(checkpoint_writer, "SHARD_BYTES", 500_000)
    tracemalloc.start()
    summary = quantize_checkpoint(source, output, bits=8)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < summary.bytes_after / 3
    shards = list(output.glob("model-000??-of-000??.safetensors"))
    assert len(shards) > 20
    assert max(shard.stat().st_size for shard in shards) < 505_000
    assert open_checkpoint(output).linears() == open_checkpoint(source).linears()


def test_only_tokenizer_files_are_copied_and_they_are_cleaned(source, output):
    tokenizer = (source / "tokenizer.json").read_text()
    (source / "tokenizer.json").write_text(tokenizer, encoding="utf-8-sig", newline="\r\n")
    (source / "tokenizer.model").write_bytes(b"\xff\r\n")
    (source / "modeling.py").touch()
    quantize_checkpoint(source, output)
    written = folder_bytes(output)
    assert written["tokenizer.json"] == tokenizer.encode()
    assert written["tokenizer.model"] == b"\xff\r\n"
    assert written["chat_template.jinja"] == CHAT_TEMPLATE.encode()
    assert "modeling.py" not in written

    (source / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ArgumentError, match=r"tokenizer\.json is a Git LFS pointer"):
        quantize_checkpoint(source, output)


def test_an_earlier_output_is_replaced_and_the_bytes_repeat(source, output):
    output.mkdir()
    quantize_checkpoint(source, output)
    first = folder_bytes(output)
    quantize_checkpoint(source, output, bits=8)
    assert open_checkpoint(output).affine("lm_head").bits == 8
    quantize_checkpoint(source, output)
    assert folder_bytes(output) == first


def never(*_):
    pytest.fail("the work began")


def test_nothing_else_is_replaced(source, output, tmp_path):
    quantize_checkpoint(source, output)
    (output / "notes.txt").write_text("mine")
    other = tiny_model(tmp_path / "other", shards=2)
    (tmp_path / "link").symlink_to(source)
    before = [folder_bytes(folder) for folder in (source, output, other)]
    for destination, message in [
        (source, "is the model itself"),
        (tmp_path / "link", "is the model itself"),
        (output, "exists and holds more"),
        (other, "exists and holds more"),
        (tmp_path, "exists and holds more"),
        (output / "notes.txt", "exists and holds more"),
        (output / "notes.txt" / "below", "can't write"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            quantize_checkpoint(source, destination, progress=never)
    assert [folder_bytes(folder) for folder in (source, output, other)] == before


def test_the_destination_is_checked_before_the_model_is_looked_for(source, tmp_path):
    with pytest.raises(ArgumentError, match="exists and holds more"):
        quantize_checkpoint(tmp_path / "absent", source)


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(28, "No space left on device"), ArgumentError)],
)
def test_a_failure_leaves_the_earlier_output_whole(source, output, tmp_path, monkeypatch, failure, raised):
    def fail_late(name, done, total):
        if done == total:
            raise failure

    quantize_checkpoint(source, output)
    before = folder_bytes(output)
    monkeypatch.setattr(checkpoint_writer, "SHARD_BYTES", 50_000)
    with pytest.raises(raised):
        quantize_checkpoint(source, output, bits=8, progress=fail_late)
    assert folder_bytes(output) == before
    assert set(tmp_path.iterdir()) == {source, output}


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj.weight", "model.norm.weight"])
def test_a_nan_names_its_tensor(tmp_path, output, name):
    tensors = tiny_tensors(tiny_config())
    tensors[name].flat[5] = np.nan
    with pytest.raises(ArgumentError, match=rf"tensor '{name}' holds nan at \[(0, )?5\]"):
        quantize_checkpoint(write_checkpoint(tmp_path / "source", tiny_config(), tensors), output)
    assert not output.exists()


def test_a_quantized_source_is_refused(source, output, tmp_path):
    quantize_checkpoint(source, output)
    with pytest.raises(ArgumentError, match="already quantized"):
        quantize_checkpoint(output, tmp_path / "again", progress=never)


@pytest.mark.parametrize(
    ("changes", "extra", "options", "message"),
    [
        ({}, {}, {"bits": 7}, "bits is 7"),
        ({}, {}, {"group_size": 48}, "group_size is 48"),
        ({"model_type": "gpt2"}, {}, {}, "model_type is 'gpt2'; expected 'llama'"),
        ({"hidden_size": 96, "intermediate_size": 96}, {}, {}, "no layer's K is a multiple of group_size=64"),
        ({}, {"score.weight": normal(2, 128)}, {}, r"'score\.weight' is not a layer"),
        ({}, {"lm_head.weight": None}, {}, r"'lm_head\.weight' is missing"),
    ],
)
def test_what_would_not_load_is_not_written(tmp_path, output, changes, extra, options, message):
    config = tiny_config(**changes)
    tensors = {name: tensor for name, tensor in (tiny_tensors(config) | extra).items() if tensor is not None}
    with pytest.raises(ArgumentError, match=message):
        quantize_checkpoint(write_checkpoint(tmp_path / "source", config, tensors), output, **options)
    assert not output.exists()
