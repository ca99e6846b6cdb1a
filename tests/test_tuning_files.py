"""Tuning files: what reads them, what they may hold, and that no row changes a result."""

import dataclasses
import itertools
import json
import random

import msgspec
import numpy as np
import pytest

import harness
import quiree
from checkpoints import FIXTURES, assert_same_bits
from commands import quiree_command
from quiree import ops
from quiree.compiler.tuner.workloads import generate
from quiree.compiler.tuning_files import merge_into, read_table
from quiree.ops.draw import Draw
from quiree.runtime import trees
from quiree.runtime.dtypes import BF16, F32
from quiree.targets.catalog import VARIANTS, resolve
from quiree.targets.tuning import CANDIDATES, Row, Table
from requirements import FULL
from snippets import CHECKOUT

(HERE,) = resolve("cpu")
ROW = {"kernel": "dense", "variant": HERE.name, "settings": {"stream_rows": 1}, "measured_on": "a test"}
X, WEIGHT = np.ones((2, 8), F32), np.ones((4, 8), F32)


def file_of(path, *rows, **fields):
    path.write_text(json.dumps({"format": 1, "rows": rows} | fields))
    return path


def kernels_of(bundle):
    (build,) = json.loads((bundle / "manifest.json").read_text())["builds"]
    return {kernel for choices in build["choices"].values() for c in choices for kernel in c["kernels"]}


def test_a_file_of_format_1_opens_and_its_rows_are_taken():
    table, draw = read_table(FIXTURES / "tuning-1.json"), Draw()
    affine = harness.traced(
        "affine", ops.affine_linear, np.ones((1, 64), F32), draw.affine((8, 64), F32, 4, 64)
    )
    dense = harness.traced("dense", ops.linear, X, WEIGHT)
    for row, program in zip(table.rows, (affine, dense, affine), strict=True):
        assert row in [question.row for question in generate(program, VARIANTS[row.variant], table).asked]


@pytest.mark.parametrize("path", sorted(CHECKOUT.glob("targets/*/tuning.json")), ids=lambda p: p.parent.name)
def test_a_shipped_table_is_a_valid_file(path):
    assert all(path.parent.name in VARIANTS[row.variant].kernel_packages for row in read_table(path).rows)


def test_compile_takes_a_file_and_the_cache_tells_its_contents_apart(tmp_path):
    def kernels(**options):
        return kernels_of(quiree.compile(ops.linear, X, WEIGHT, **options).save(tmp_path / "bundle"))

    streaming, file = kernels(), file_of(tmp_path / "tuning.json", ROW)
    tiled = kernels(tuning=file)
    assert tiled != streaming
    words = ["compile", "linear", "tokens=2", "k=8", "n=4", "dtype=f32", "-o", tmp_path / "bundle"]
    assert quiree_command(*words, "--tuning", file).status == 0
    assert kernels_of(tmp_path / "bundle") == tiled
    assert kernels(tuning=file_of(file, ROW | {"where": {"rows": 3}})) == streaming


def test_jit_takes_a_file_and_names_a_misspelt_fact(tmp_path):
    file = file_of(tmp_path / "tuning.json", ROW | {"where": {"row": 2}})
    with pytest.raises(
        quiree.ArgumentError, match=r"tuning.json: unknown fact .* 'row' \(did you mean 'rows'"
    ):
        quiree.jit(ops.linear, tuning=file)(X, WEIGHT)
    with pytest.raises(quiree.ArgumentError, match="dtype is not a number"):
        quiree.jit(ops.linear, tuning=file_of(file, ROW | {"up_to": {"dtype": 2}}))(X, WEIGHT)
    with pytest.warns(UserWarning, match=f"has rows for cuda:sm_80, and none for {HERE.name}"):
        quiree.jit(
            ops.linear,
            tuning=file_of(file, ROW | {"variant": "cuda:sm_80", "kernel": "tiled", "settings": {}}),
        )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is not a tuning file"),
        ("[" * 100_000, "it is not a tuning file"),
        ("[]", 'expected {"format": 1, "rows": [...]}'),
        ('{"format": 2, "tables": []}', "it has format 2, but this quiree reads up to 1; upgrade it"),
        ('{"format": 1, "row": []}', "unknown key 'row' (did you mean 'rows'?)"),
        ({"setings": {}}, "row 2: unknown key 'setings' (did you mean 'settings'?)"),
        ({"kernel": "dens"}, "row 2: unknown kernel 'dens' (did you mean 'dense'?)"),
        ({"variant": "cpu:avx-512"}, "(did you mean 'cpu:avx512'?)"),
        ({"settings": {"unrol": 1}}, "unknown setting of dense 'unrol' (did you mean 'unroll'?)"),
        ({"settings": {"unroll": 0}}, "unroll is 0; expected one of 1, "),
        ({"settings": {"unroll": True}}, "unroll is True"),
        ({"up_to": {"rows": "many"}}, "row 2: up_to"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_refused_and_left_as_it_was(tmp_path, content, message):
    file = tmp_path / "tuning.json"
    file.write_text(content) if isinstance(content, str) else file_of(file, ROW, ROW | content)
    before = file.read_bytes()
    for words in (["compile", "linear", "-o", tmp_path / "out", "--tuning"], ["tune", "linear", "-o"]):
        ended = quiree_command(*words, file)
        assert (ended.status, f"{file}: " in ended.err, message in ended.err) == (2, True, True), ended.err
    assert (file.read_bytes(), list(tmp_path.iterdir())) == (before, [file])


def test_merging_replaces_a_row_for_the_same_calls_and_puts_narrow_rows_first(tmp_path):
    def row(name, **calls):
        return msgspec.convert(ROW | {"measured_on": name} | calls, Row)

    old = [row("exact", where={"rows": 1, "k": 8}), row("to 16", up_to={"rows": 16}), row("any")]
    file = tmp_path / "tuning.json"
    text = json.dumps({"format": 1, "rows": msgspec.to_builtins(old)}, indent=1)
    file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    merge_into(
        file, [row("new any"), row("to 4", up_to={"rows": 4}), row("new exact", where={"k": 8, "rows": 1})]
    )
    assert [row.measured_on for row in read_table(file).rows] == ["new exact", "to 4", "to 16", "new any"]


def cpu_calls():
    draw = Draw()
    x, norm, bank = (
        draw.uniform((7, 192), BF16),
        draw.uniform((192,), BF16),
        draw.affine((3, 37, 192), BF16, 4, 64),
    )
    dense = draw.uniform((37, 192), BF16), draw.uniform((37, 192), F32)
    yield ops.affine_linear, x, draw.affine((37, 192), BF16, 4, 64)
    yield ops.gated_linear, x, *dense, norm
    if FULL:
        yield lambda x, w: ops.affine_linear(x, w, activations="int8"), x, draw.affine((37, 192), BF16, 3, 32)
        yield ops.affine_linear, x, draw.affine((37, 192), BF16, 8, 64)
        yield ops.gather_qmm, x, bank, np.arange(14, dtype=np.int32).reshape(7, 2) % 3


def test_on_the_cpu_no_declared_value_changes_a_bit():
    """In each mixture, each setting takes its next value. The first rows alone stand for a smaller bucket."""
    HERE.import_kernels()
    programs, calls = [], {}
    for number, (function, x, *others) in enumerate(cpu_calls()):
        whole = harness.traced(f"{number}", function, x, *others)
        few_others = [value[:2] if getattr(value, "dtype", None) == np.int32 else value for value in others]
        few = harness.traced(f"{number}", function, x[:2], *few_others)
        kernels = {question.kernel for question in generate(whole, HERE, Table([])).asked}
        assert kernels
        orders = {
            kernel: {
                name: itertools.cycle(random.Random(name).sample(values, len(values)))
                for name, values in CANDIDATES[kernel].items()
            }
            for kernel in kernels
        }
        programs.append(whole)
        calls[whole.label] = whole.label, (x, *others)
        for turn in range(16 if FULL else 3):
            mixtures = {
                kernel: {name: next(values) for name, values in order.items()}
                for kernel, order in orders.items()
            }
            # A mixture that does not fit falls to the next row, which has fewer changes.
            rows = [
                Row(
                    kernel,
                    HERE.name,
                    {name: value for name, value in mixture.items() if name != left_out},
                    "",
                )
                for kernel, mixture in mixtures.items()
                for left_out in (None, *mixture)
            ]
            program, arguments = (few, (x[:2], *few_others)) if turn % 3 == 2 else (whole, (x, *others))
            programs.append(dataclasses.replace(program, label=f"{number}: {mixtures}", tuning=Table(rows)))
            calls[programs[-1].label] = whole.label, arguments
    module = harness.load(programs, HERE)
    for name, (default, arguments) in calls.items():
        (actual,), (expected,) = (trees.leaves(module[n](*calls[n][1])) for n in (name, default))
        assert_same_bits(np.asarray(actual), np.asarray(expected)[: len(arguments[0])], name)
