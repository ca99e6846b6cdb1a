"""The op reference's headings are the real signatures. test_docs.py runs its examples."""

import inspect
import re
from pathlib import Path

import pytest

from quiree import ops

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"


@pytest.mark.parametrize("name", ops.__all__)
def test_op_has_its_signature_and_an_example(name):
    text = PAGE.read_text(encoding="utf-8")
    [written] = re.findall(rf"^### .*`{name}(\(.*?\))`", text, re.MULTILINE)
    signature = inspect.signature(getattr(ops, name))
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    assert written == str(inspect.Signature(bare)).replace("'", '"').replace("e-0", "e-")
    assert f"ops.{name}(" in text
