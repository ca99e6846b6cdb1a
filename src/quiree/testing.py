"""For your own tests: `assert_parity`, and a pytest fixture, `target`.

This is no pytest plugin, so a project that does not import it is left alone. To have the fixture
in every test, put `from quiree.testing import target` in `conftest.py`.
"""

import contextlib
import os
import tempfile
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from quiree.runtime.bundle import Bundle
from quiree.runtime.devices import open_device
from quiree.runtime.errors import TargetError
from quiree.runtime.manifest import Manifest
from quiree.runtime.parity import Report, Row, check_bundle

if TYPE_CHECKING:
    from quiree.compiler.bundling import Compiled

__all__ = ["assert_parity", "target"]

TARGETS = ("cpu", "vulkan", "cuda")
_FAILURES_SHOWN = 10


def assert_parity(
    function: Callable[..., Any],
    /,
    *arguments: Any,
    targets: str | Sequence[str] | None = None,
    donate: int | Sequence[int] = (),
) -> Report:
    """Compiles `function`, and asserts that on `arguments` each target agrees with JAX and with the others.

    A `jax.ShapeDtypeStruct` stands for random values. `targets` defaults to those of cpu, vulkan and cuda
    that have a device here. One that is named and can't run raises a `TargetError`.
    """
    __tracebackhide__ = True
    from quiree.compiler import entries
    from quiree.compiler.bundling import Compiled
    from quiree.targets.catalog import resolve

    if targets is None:
        targets = [name for name in TARGETS if _why_missing(name) is None]
    names = [targets] if isinstance(targets, str) else list(targets)
    variants = resolve(names)
    source = entries.from_function(function, arguments, name="function", donate=donate, keep_values=True)
    return assert_compiled_parity(Compiled([source], variants), names)[0]


def assert_compiled_parity(compiled: "Compiled", targets: Sequence[str] = ()) -> tuple[Report, Manifest]:
    """Runs every entry's check case. With no `targets`, on the builds that can run here."""
    __tracebackhide__ = True
    with tempfile.TemporaryDirectory(prefix="quiree-") as folder:
        bundle = Bundle(compiled.save(folder))
        report = check_bundle(bundle, targets)
    if failures := [row for row in report.rows if row.status == "fail"]:
        raise AssertionError("\n".join(map(_describe, failures[:_FAILURES_SHOWN])))
    if report.exit_status:
        reasons = report.unavailable.values() or (row.reason or "" for row in report.rows)
        raise TargetError(f"parity was not checked: {'; '.join(dict.fromkeys(reasons))}")
    return report, bundle.manifest


def _describe(row: Row) -> str:
    where = "".join(f", {part}" for part in (row.tokens and f"{row.tokens} tokens", row.output) if part)
    worst = row.worst
    element = worst and f"; worst element {list(worst.index)}: expected {worst.expected}, got {worst.actual}"
    return f"{row.entry} on {row.target}{where}: {row.reason}{element or ''}"


def _why_missing(target: str) -> str | None:
    try:
        open_device(target)
    except TargetError as error:
        return str(error)
    return None


with contextlib.suppress(ModuleNotFoundError):  # Other test runners can still use `assert_parity`.
    import pytest

    def require(name: str, missing_reason: str | None) -> None:
        """With a reason, skips this test or module, or fails it if QUIREE_TEST_REQUIRE lists `name`."""
        if missing_reason is None:
            return
        required = {item.strip().lower() for item in os.environ.get("QUIREE_TEST_REQUIRE", "").split(",")}
        if name.lower() in required:
            pytest.fail(f"QUIREE_TEST_REQUIRE lists {name}, but {missing_reason}", pytrace=False)
        pytest.skip(missing_reason, allow_module_level=True)

    def require_device(target: str) -> None:
        require(target, _why_missing(target))

    @pytest.fixture(scope="session", params=TARGETS)
    def target(request: pytest.FixtureRequest) -> str:
        """Each target in turn. One with no device here is skipped, with the reason."""
        require_device(request.param)
        return str(request.param)
