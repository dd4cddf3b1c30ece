import os
import threading

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_leaks():
    """Fail a test that leaves a thread of ours running, and undo its environment variables."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)
    assert not [thread.name for thread in threading.enumerate() if thread.name.startswith("rankwise")]
