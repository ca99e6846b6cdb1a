"""Damaged bundles, and manifests, specs and configs that hold anything, give only quiree's own errors."""

import copy
import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import quiree
from checkpoints import FIXTURES, reseal
from commands import python, quiree_command
from quiree.cli.describe import inspect
from quiree.compiler import sources
from quiree.ops.models.config import read_config
from quiree.ops.models.weights import read_weights
from quiree.runtime.bundle import Bundle
from quiree.runtime.tokenizer import read_end_tokens, read_tokenizer
from quiree.targets.catalog import resolve

# None has a slash, so none is taken for a model to download.
VALUES = (
    None, True, False, -1, 0, 1, 3, 2**31, 10**30, 0.5, 1e300, "", "x", "..", "é\0", "x" * 300, "int8", "1,2",
    [], [1], [[]], [None], ["x", 2], {}, {"x": 1}, {"type": "tensor"},
)  # fmt: skip


def corrupted(content, source):
    at, length = source.randrange(len(content)), source.choice([1, 2, 16, 512])
    return source.choice(
        [
            content[:at] + bytes([content[at] ^ 1 << source.randrange(8)]) + content[at + 1 :],
            content[:at] + source.randbytes(length) + content[at + length :],
            content[:at] + bytes(length) + content[at + length :],
            content[:at] + content[at + length :],
            content[:at] + content[at : at + length] + content[at:],
            content[:at],
        ]
    )


def mutated(document, source):
    """With one value, at any depth, replaced or removed."""
    document, places = copy.deepcopy(document), []

    def visit(parent):
        for key in parent if isinstance(parent, dict) else range(len(parent)):
            places.append((parent, key))
            if isinstance(parent[key], dict | list):
                visit(parent[key])

    visit(document)
    parent, key = source.choice(places)
    parent[key] = copy.deepcopy(source.choice(VALUES))
    if source.random() < 0.15:
        del parent[key]
    return document


@pytest.fixture
def bundle(tmp_path):
    return Path(shutil.copytree(FIXTURES / "bundle-1", tmp_path / "bundle"))


def make_runnable(bundle):
    if quiree_command("parity", bundle, "-t", "cpu").status:  # It is for another CPU, or an earlier IREE.
        assert quiree_command("compile", bundle, "-t", "cpu", "-o", bundle).status == 0


def test_a_thousand_corruptions_are_each_refused_by_name(bundle):
    """By a command that needs the file. In a process of its own, since a damaged VMFB can kill one."""
    program = """
    import json, pathlib, random, sys
    import quiree
    from quiree.compiler.sources import read_source
    from quiree.runtime.bundle import Bundle
    from quiree.runtime.parity import check_bundle
    from test_fuzzing import corrupted

    folder, source, refused = pathlib.Path(sys.argv[1]), random.Random(0), 0
    wholes = {path: path.read_bytes() for path in sorted(folder.iterdir())}
    while refused < 1000:
        path = source.choice(list(wholes))
        whole = wholes[path]
        damaged = corrupted(whole, source) if refused % 50 else None
        path.unlink() if damaged is None else path.write_bytes(damaged)
        try:
            if path.suffix == ".stablehlo":
                read_source(str(folder), {}, [])
            else:
                check_bundle(Bundle(folder), ["vulkan" if path.name.startswith("vulkan") else "cpu"])
            assert damaged == whole or json.loads(damaged) == json.loads(whole), path
        except quiree.BundleError as error:
            message = str(error)
            assert path.name in message and "\\n" not in message, message
            assert damaged is None or any(cure in message for cure in ("compile", "upgrade")), message
            refused += 1
        path.write_bytes(whole)
    """
    make_runnable(bundle)
    ended = python(program, bundle, cwd=Path(__file__).parent)
    assert ended.status == 0, ended.err


def outcomes(attempts):
    """Any error but a refusal fails the test."""
    seen = set()
    for given, attempt in attempts:
        try:
            attempt()
            seen.add("taken")
        except quiree.ArgumentError:
            seen.add("refused")
        except Exception as error:
            error.add_note(f"given {given!r}"[:2000])
            raise
    return seen


def test_a_manifest_with_a_true_checksum_and_any_content(bundle):
    path, source = bundle / "manifest.json", random.Random(1)
    whole = json.loads(path.read_text())

    def attempts():
        for _ in range(400):
            path.write_text(json.dumps(fields := mutated(whole, source)))
            reseal(bundle)
            yield fields, lambda: inspect(bundle, json=True)

    assert outcomes(attempts()) == {"taken", "refused"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"program": "write"', '"program": "writ"', "entry 'write': unknown program 'writ'"),
        ('"write"', '"../write"', "its name is not a symbol"),
        ('"variant": "vulkan"', '"variant": "webgpu"', "unknown target 'webgpu'"),
        ('"AffineWeight"', '"Weight"', "unknown record 'Weight'"),
        ('"0": 2', '"0": 4', "names a leaf that it lacks"),
        ('"project_2"', '"project_3"', "its functions are not those of the programs"),
        ("64", "64000000000", r"under 2\*\*31 elements"),
    ],
)
def test_a_manifests_parts_must_agree(bundle, old, new, message):
    path = bundle / "manifest.json"
    path.write_text(path.read_text().replace(old, new))
    reseal(bundle)
    with pytest.raises(quiree.BundleError, match=f"manifest.json is damaged .*{message}"):
        Bundle(bundle, to_rebuild=True)


@pytest.mark.parametrize("size", ["context", "sequences", "pages", "page_size"])
def test_a_models_sizes_must_be_those_of_its_programs(tmp_path, size):
    path = Path(shutil.copy(FIXTURES / "model-1" / "manifest.json", tmp_path))
    info = json.loads(path.read_text())["model"]
    reseal(tmp_path, model=info | {size: 2 * info[size]})
    with pytest.raises(quiree.BundleError, match="are not those of its programs"):
        Bundle(tmp_path, to_rebuild=True)


def test_a_manifest_that_disagrees_with_its_vmfb_is_refused(bundle):
    """In a process of its own, since a call with the wrong buffers can kill one."""
    program = """
    import json, pathlib, sys
    import quiree
    from checkpoints import reseal
    from quiree.runtime.bundle import Bundle
    from quiree.runtime.parity import check_bundle

    folder = pathlib.Path(sys.argv[1])
    whole = json.dumps(json.loads((folder / "manifest.json").read_text()))
    for changes, message in json.loads(sys.argv[2]):
        text = whole
        for old, new in changes.items():
            assert old in text, old
            text = text.replace(old, new)
        (folder / "manifest.json").write_text(text)
        reseal(folder)
        try:
            check_bundle(Bundle(folder), ["cpu"])
            print(changes, "was taken")
        except quiree.BundleError as error:
            if message not in str(error):
                print(changes, error)
    """
    result = '{"type": "tensor", "shape": [2, 32], "element": "bf16"}'
    new_kv = '[3, 2, 8], "element": "bf16"}, "donated": '
    cases = [
        ({result: result.replace("32", "8")}, "result 0 of project_2 is tensor<2x32xbf16>, not bf16[2,8]"),
        ({result: result.replace("32", "64")}, "not bf16[2,64]"),
        ({result: result.replace("bf16", "f16")}, "not f16[2,32]"),
        ({"[2, 64]": "[2, 32]"}, "input 0 of project_2"),
        ({"[32, 2]": "[32, 1]"}, "input 1 of _pack_0"),
        ({'"buckets": [2]': '"buckets": [4]', '"project_2"': '"project_4"'}, "no function 'project_4'"),
        ({'"_pack_0"': '"_pack_9"'}, "no function '_pack_9'"),
        ({'"rows": true': '"rows": false'}, "only one of rows and buckets"),
        ({'{"0": 2}': "{}"}, "write updates other arguments"),
        ({'{"0": 2}': '{"0": 0}', f"{new_kv}false": f"{new_kv}true"}, "write updates other arguments"),
        ({'"donated": true': '"donated": false'}, "a leaf that is not donated"),
    ]
    make_runnable(bundle)
    ended = python(program, bundle, json.dumps(cases), cwd=Path(__file__).parent)
    assert (ended.status, ended.out) == (0, ""), ended.err


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml, value))}]"
    return "1979-05-27" if value is None else json.dumps(value)


def test_a_spec_file_with_any_content(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    shutil.copytree(FIXTURES / "checkpoint-1", tmp_path / "model")
    (tmp_path / "own.py").write_text("def twice(x):\n    return x + x")
    tables = [
        {"op": "affine_linear", "tokens": [2], "k": 64, "n": 3, "bits": 4, "dtype": "f16", "seed": 1},
        {"op": "kv_cache_update", "heads": 2, "head_dim": 4, "pages": 2, "page_size": 4, "kv_format": "int8"},
        {"function": "own.py:twice", "x": "f32[2,3]", "buckets": [2], "rows": ["x"]},
        {"model": "model", "layers": ["*.k_proj"], "tokens": 2, "dtype": "bf16", "activations": "int8"},
    ]
    path, source = tmp_path / "spec.toml", random.Random(2)

    def attempts():
        for number in range(300):
            spec = {"targets": ["cpu"], "entries": {"a": tables[number % len(tables)]}}
            spec = mutated(spec, source) if number < 220 else spec
            text = "".join(f"{key} = {toml(value)}\n" for key, value in spec.items()).encode()
            path.write_bytes(text if number < 220 else corrupted(text, source))
            yield path.read_bytes(), lambda: resolve(sources.read_source(str(path), {}, []).targets)

    assert outcomes(attempts()) == {"taken", "refused"}


def test_a_models_json_files_with_any_content(tmp_path):
    folder, source = Path(shutil.copytree(FIXTURES / "checkpoint-1", tmp_path / "model")), random.Random(3)
    documents = {
        path: json.loads(path.read_text())
        for path in sorted(folder.glob("*.json"))
        if path.stem != "tokenizer"
    }
    scaling = {"rope_type": "yarn", "factor": 2.0, "beta_fast": 8, "original_max_position_embeddings": 32}
    documents[folder / "config.json"] |= {"rope_scaling": scaling, "head_dim": 32, "sliding_window": None}
    documents[folder / "generation_config.json"] = {"eos_token_id": [1, 2]}

    def read():
        checkpoint = quiree.open_checkpoint(folder)
        config = read_config(checkpoint.config)
        read_end_tokens(checkpoint), read_tokenizer(folder), read_weights(checkpoint, config)
        assert np.isfinite(config.rotary.tables(4, config.head_dim)).all()

    def attempts():
        for number in range(600):
            path = source.choice([*documents, *[folder / "config.json"] * 4])
            text = json.dumps(documents[path]).encode()
            path.write_bytes(
                json.dumps(mutated(documents[path], source)).encode()
                if number % 4
                else corrupted(text, source)
            )
            yield path.read_bytes(), read
            path.write_bytes(text)

    assert outcomes(attempts()) == {"taken", "refused"}
