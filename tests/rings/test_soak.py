"""A slice of the soak. `make soak` runs all 400 jobs."""

import pytest

from tests.rings.backends import each_backend, sets_timeout
from tests.rings.soak import soak


@pytest.mark.slow
@sets_timeout
@each_backend
@pytest.mark.parametrize("faulty", [False, True], ids=["healthy", "faulty"])
def test_random_jobs(backend, faulty):
    mistakes = soak(backend, range(16 if backend == "gloo" else 6), faulty)
    assert not mistakes, "\n\n".join(mistakes)
