"""Makes models for timing llama.cpp: a dense checkpoint with random weights, and a checkpoint as GGUF.

python benchmarks/model_files.py random CONFIG.json FOLDER
python benchmarks/model_files.py gguf MODEL FILE
"""

import argparse
import json
from pathlib import Path

import numpy as np

import quiree
from quiree.ops.models.config import read_config
from quiree.ops.models.rotary import Rotary
from quiree.ops.models.weights import NORM, layer_path, layer_shapes
from quiree.runtime.architecture import EMBEDDING, HEAD
from quiree.runtime.checkpoint_writer import ShardWriter, write_json
from quiree.runtime.dtypes import BF16
from quiree.runtime.files import read_text


def write_random(config_file, folder):
    content = json.loads(read_text(Path(config_file)))
    config, random = read_config(content), np.random.default_rng(0)
    shapes = {EMBEDDING: (config.vocabulary, config.hidden), NORM: (config.hidden,)}
    shapes |= {} if content.get("tie_word_embeddings") else {HEAD: shapes[EMBEDDING]}
    for index, layer in enumerate(config.layers):
        shapes |= {
            f"{layer_path(index)}.{path}": shape for path, shape in layer_shapes(config, layer).items()
        }
    folder.mkdir(parents=True)
    write_json(folder / "config.json", content)
    writer = ShardWriter(folder)
    for path, shape in shapes.items():
        values = (random.random(shape, np.float32) - 0.5) * 2 * shape[-1] ** -0.5 + (len(shape) == 1)
        writer.add({f"{path}.weight": values.astype(BF16)})
    writer.finish()


def write_gguf(model, path):
    """Every matrix is Q4_0, which like quiree's default takes 4.5 bits a weight. There is no tokenizer."""
    import gguf

    checkpoint = quiree.open_checkpoint(model)
    config = read_config(checkpoint.config)
    if config.model_type != "llama" or type(config.rotary) is not Rotary:
        raise SystemExit("the GGUF writer takes only a llama model with no rope scaling")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocabulary)
    writer.add_context_length(config.max_positions)
    writer.add_block_count(len(config.layers))
    writer.add_embedding_length(config.hidden)
    writer.add_feed_forward_length(config.mlp_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rotary.rope_theta)
    writer.add_layer_norm_rms_eps(config.eps)
    names, q4_0 = (
        gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, len(config.layers)),
        gguf.GGMLQuantizationType.Q4_0,
    )
    for name in checkpoint.names:
        values = checkpoint.tensor(name).astype(np.float32)
        if ".q_proj." in name or ".k_proj." in name:  # llama.cpp rotates neighbours, and not halves.
            values = (
                values.reshape(-1, 2, config.head_dim // 2, *values.shape[1:])
                .swapaxes(1, 2)
                .reshape(values.shape)
            )
        theirs = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if values.ndim == 2:
            writer.add_tensor(theirs, gguf.quantize(values, q4_0), raw_dtype=q4_0)
        else:
            writer.add_tensor(theirs, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    writers = {"random": write_random, "gguf": write_gguf}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=writers)
    parser.add_argument("source")
    parser.add_argument("output", type=Path)
    given = parser.parse_args()
    if given.output.exists():
        parser.error(f"{given.output} exists; move it or choose another output")
    writers[given.kind](given.source, given.output)
