"""Tests that need something optional skip without it, unless QUIREE_TEST_REQUIRE lists it."""

from quiree.testing import require  # noqa: F401
