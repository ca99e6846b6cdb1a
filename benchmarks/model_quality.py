"""Perplexity, and KL divergence from the dense model in f32, for each way to quantize a model.

python benchmarks/model_quality.py [MODEL] [--text FILE] [--only SETTING ...]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import quiree
from quiree.runtime.files import read_text
from quiree.runtime.model_cases import kl_divergence, log_softmax, top1_agreement
from quiree.runtime.quantized import BITS, KV_FORMATS

WINDOW = 1024
SETTINGS = [
    "dtype=bf16",
    *(f"bits={bits}" for bits in reversed(BITS)),
    *(f"bits={bits},activations=int8" for bits in (8, 4)),
    *(f"kv={name}" for name in KV_FORMATS),
]


def scored(model, target, setting, text):
    """The logits at each place of the text, which is read in windows, and the tokens that follow."""
    options = dict(word.split("=") for word in setting.split(","))
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"context": WINDOW, "tokens": 128, "sequences": 1}
        quiree.compile_model(model, targets=target, **sizes, **options).save(folder)
        loaded = quiree.load_model(folder, target)
        tokens = loaded.tokenizer.encode(text)
    given = tokens[:-1]
    logits = [loaded.logits(given[start : start + WINDOW]) for start in range(0, len(given), WINDOW)]
    return np.concatenate(logits), tokens[1:]


def perplexity(logits, following):
    return np.exp(-log_softmax(logits)[np.arange(len(following)), following].mean())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("sample.txt"))
    parser.add_argument("--target", default="cpu")
    parser.add_argument(
        "--only", nargs="+", default=SETTINGS, metavar="SETTING", help="such as bits=4,kv=int8"
    )
    given = parser.parse_args()

    text = read_text(given.text)
    right, following = scored(given.model, given.target, "dtype=f32", text)
    print(
        f"{len(following)} tokens\n\n| Setting | Perplexity | KL, nats | Same top token |\n|---|---|---|---|"
    )
    print(f"| `dtype=f32` | {perplexity(right, following):.2f} | | |", flush=True)
    for setting in given.only:
        logits, _ = scored(given.model, given.target, setting, text)
        figures = f"{kl_divergence(right, logits):.2g} | {top1_agreement(right, logits):.1%}"
        print(f"| `{setting}` | {perplexity(logits, following):.2f} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
