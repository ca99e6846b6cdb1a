"""The op reference: its examples run, and its headings are the real signatures."""

import doctest
import inspect
import re
from pathlib import Path

import pytest

from quiree import ops

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"


def test_examples_print_what_the_page_shows():
    results = doctest.testfile(str(PAGE), module_relative=False, encoding="utf-8")
    assert results.attempted > len(ops.__all__)
    assert results.failed == 0


@pytest.mark.parametrize("name", ops.__all__)
def test_op_has_its_signature_and_an_example(name):
    text = PAGE.read_text(encoding="utf-8")
    [written] = re.findall(rf"^### .*`{name}(\(.*?\))`", text, re.MULTILINE)
    signature = inspect.signature(getattr(ops, name))
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    assert written == str(inspect.Signature(bare)).replace("'", '"').replace("e-0", "e-")
    assert f"ops.{name}(" in text
