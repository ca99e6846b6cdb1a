"""The quantizer and the reader against the real MLX and mlx-lm."""

import numpy as np
import pytest

from checkpoints import CHAT_TEMPLATE, assert_same_bits, decode, tiny_model
from quiree import AffineWeight, open_checkpoint, quantize_affine
from quiree.runtime import checkpoint_writer
from quiree.runtime.dtypes import FLOATS, parse_dtype
from quiree.runtime.quantize import quantize_checkpoint
from quiree.runtime.quantized import BITS, GROUP_SIZES
from requirements import require_oracle


@pytest.fixture(scope="module")
def mx():
    require_oracle("mlx")
    import mlx.core

    with mlx.core.stream(mlx.core.cpu):  # The Metal quantizer rounds differently.
        yield mlx.core


@pytest.fixture(scope="module")
def mlx_lm(mx):
    require_oracle("mlx", "mlx_lm")
    import mlx_lm

    return mlx_lm


def to_numpy(mx, array):
    dtype = parse_dtype(str(array.dtype).removeprefix("mlx.core."))
    return np.array(array.view(mx.uint8)).view(dtype)


def awkward_matrix(dtype):
    random = np.random.default_rng(0)
    normal = random.normal(size=(24, 384))
    rows = [
        *(normal * scale for scale in (1e-40, 1e-9, 1e-7, 1e-5, 0.02, 1, 1e4)),
        normal + 100,
        -np.abs(normal),
        normal * np.where(random.random(normal.shape) < 0.01, 100, 1),
        np.round(normal * 4) / 2,  # Ties.
        np.sign(normal),
        normal * 0,  # Zeros of both signs.
        normal[:, :1].repeat(384, axis=1),
        np.sign(normal) * 65504,
    ]
    return np.stack(rows).astype(dtype)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("group_size", GROUP_SIZES)
@pytest.mark.parametrize("bits", BITS)
def test_the_same_bits_as_mx_quantize(mx, bits, group_size, dtype):
    matrix = awkward_matrix(dtype)
    theirs = mx.quantize(mx.array(matrix.view(np.uint8)).view(getattr(mx, dtype.name)), group_size, bits)
    ours = quantize_affine(matrix, bits=bits, group_size=group_size)
    for name, actual, expected in zip(ours.ARRAYS, ours.arrays(), theirs, strict=True):
        assert_same_bits(actual, to_numpy(mx, expected), name)


@pytest.mark.parametrize(
    ("model_type", "bits", "group_size", "changes"),
    [
        ("llama", 4, 64, {"tie_word_embeddings": True}),
        ("mistral", 6, 32, {"dtype": "f16"}),
        ("qwen2", 3, 128, {"dtype": "f32"}),  # down_proj stays dense.
        ("qwen3", 8, 64, {}),
        ("qwen3_moe", 5, 32, {"shards": 3}),
    ],
)
def test_mlx_lm_loads_ours_as_its_own(
    mx, mlx_lm, tmp_path, monkeypatch, model_type, bits, group_size, changes
):
    source, ours, theirs = tiny_model(tmp_path / "a", model_type, **changes), tmp_path / "b", tmp_path / "c"
    monkeypatch.setattr(checkpoint_writer, "SHARD_BYTES", 200_000)  # Some have one file, some several.
    quantize_checkpoint(source, ours, bits=bits, group_size=group_size)
    mlx_lm.convert(str(source), str(theirs), quantize=True, q_bits=bits, q_group_size=group_size)

    (our_model, tokenizer), (their_model, _) = mlx_lm.load(str(ours)), mlx_lm.load(str(theirs))
    assert tokenizer.chat_template == CHAT_TEMPLATE
    assert tokenizer.convert_tokens_to_ids(["w17", "<end>"]) == [17, 1]
    tokens = mx.array([[5, 17, 95, 2, 40]])
    logits = to_numpy(mx, our_model(tokens))
    assert logits.astype(np.float32).std() > 0.1
    assert_same_bits(logits, to_numpy(mx, their_model(tokens)))

    ours, theirs = open_checkpoint(ours), open_checkpoint(theirs)
    assert (ours.names, ours.config["quantization"]) == (theirs.names, theirs.config["quantization"])
    for name in ours.names:
        assert_same_bits(ours.tensor(name), theirs.tensor(name), name)


def by_hand(path, module):
    if path.endswith("q_proj"):
        return {"bits": 8, "group_size": 32}  # Its shapes also fit 4 bits in groups of 64.
    if path.endswith("v_proj"):
        return {"bits": 5, "group_size": None}
    return not path.endswith("k_proj")


@pytest.mark.parametrize(
    ("model_type", "options", "formats"),
    [
        ("llama", {"quant_predicate": "mixed_3_6"}, {(3, 64), (6, 64)}),
        ("qwen3", {"quant_predicate": by_hand}, {(4, 64), (8, 32), (5, 64), None}),
        ("qwen2", {"q_bits": 2, "q_group_size": 128}, {(2, 128), None}),
        ("qwen3_moe", {"q_group_size": 32}, {(4, 32), (8, 64)}),
    ],
)
def test_we_read_what_mlx_lm_writes(mx, mlx_lm, tmp_path, model_type, options, formats):
    source, folder = tiny_model(tmp_path / "dense", model_type, dtype="f32"), tmp_path / "converted"
    mlx_lm.convert(str(source), str(folder), quantize=True, **options)
    checkpoint, (model, _) = open_checkpoint(folder), mlx_lm.load(str(folder))
    matrices = {path: m for path, m in model.named_modules() if "weight" in m and m.weight.ndim > 1}
    assert {"model.embed_tokens", *checkpoint.linears()} == set(matrices)

    seen = set()
    for path, module in matrices.items():
        weight = checkpoint.weight(path)
        if isinstance(weight, AffineWeight):
            seen.add((weight.bits, weight.group_size))
            values = mx.dequantize(
                module.weight, module.scales, module.biases, module.group_size, module.bits
            )
            np.testing.assert_allclose(decode(weight), np.array(values), rtol=0, atol=1e-7, err_msg=path)
        else:
            seen.add(None)
            assert_same_bits(weight, np.array(module.weight), path)
        if "bias" in module:
            assert_same_bits(checkpoint.bias(path), np.array(module.bias), path)
    assert seen == formats
