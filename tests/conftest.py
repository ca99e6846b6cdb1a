import os

import pytest
from hypothesis import HealthCheck, settings

from quiree.runtime.devices import open_device
from quiree.runtime.errors import TargetError
from requirements import require

settings.register_profile(
    "quiree", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quiree")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Set QUIREE_CACHE to keep compiled code between runs."""
    os.environ.setdefault("QUIREE_CACHE", str(tmp_path_factory.mktemp("cache")))


def require_device(target):
    try:
        open_device(target)
    except TargetError as error:
        require(target, str(error))


@pytest.fixture(scope="session", params=["cpu", "vulkan", "cuda"])
def target(request):
    """Each target in turn. One with no device here is skipped, with the reason."""
    require_device(request.param)
    return request.param
