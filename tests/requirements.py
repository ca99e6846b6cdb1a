"""What a test needs. It skips without something optional, unless QUIREE_TEST_REQUIRE lists that."""

import os

import pytest

from quiree.testing import require  # noqa: F401

FULL = bool(os.environ.get("QUIREE_TEST_FULL"))
slow = pytest.mark.skipif(not FULL, reason="it is slow, so it runs only when QUIREE_TEST_FULL is set")
