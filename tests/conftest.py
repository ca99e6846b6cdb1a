import contextlib
import gc
import os
import sys
import time

import pytest
from hypothesis import HealthCheck, settings

from quiree.runtime.devices import open_device
from quiree.runtime.errors import TargetError
from quiree.testing import require_device, target  # noqa: F401

settings.register_profile(
    "quiree", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quiree")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Set QUIREE_CACHE to keep compiled code between runs."""
    os.environ.setdefault("QUIREE_CACHE", str(tmp_path_factory.mktemp("cache")))


def _rest_lavapipe():
    """Closes its device if nothing uses it, since it keeps a core busy even when idle."""
    with contextlib.suppress(TargetError):
        device = open_device("vulkan")
        # The cache of devices, this name and the call's own argument.
        if device.is_software and sys.getrefcount(device) == 3:
            device.spares.free()
            for name in ("_staging", "_allocator", "hal"):
                vars(device).pop(name, None)


@pytest.fixture(scope="module", autouse=True)
def _before_module():
    gc.collect()
    _rest_lavapipe()


@pytest.fixture(autouse=True)
def _after_test():
    start = time.monotonic()
    yield
    if time.monotonic() - start > 1:
        gc.collect()
        _rest_lavapipe()
