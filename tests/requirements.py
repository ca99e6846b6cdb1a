"""Tests that need something optional skip without it, unless QUIREE_TEST_REQUIRE lists it."""

import os

import pytest


def require(name: str, missing_reason: str | None) -> None:
    """Call it in a test, a fixture or at the top of a module. With no reason, nothing is missing."""
    if missing_reason is None:
        return
    required = {item.strip().lower() for item in os.environ.get("QUIREE_TEST_REQUIRE", "").split(",")}
    if name.lower() in required:
        pytest.fail(f"QUIREE_TEST_REQUIRE lists {name}, but {missing_reason}", pytrace=False)
    pytest.skip(missing_reason, allow_module_level=True)
