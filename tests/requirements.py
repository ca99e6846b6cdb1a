"""What a test needs. It skips without something optional, unless QUIREE_TEST_REQUIRE lists that."""

import os
from importlib.util import find_spec

import pytest

from quiree.testing import require

FULL = bool(os.environ.get("QUIREE_TEST_FULL"))
slow = pytest.mark.skipif(not FULL, reason="it is slow, so it runs only when QUIREE_TEST_FULL is set")


def require_oracle(name, *packages):
    for package in packages or [name]:
        missing = f"{package} is not installed; it is in the `oracles` extra"
        require(name, None if find_spec(package) else missing)
