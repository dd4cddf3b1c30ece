"""A release of Accelerate that moves a private name gives an error as the adapter starts."""

import pytest

from accelerate_ext import prepare_loader
from tests.accelerate.harness import accelerator_for
from tests.ranks import run_ranks
from tests.toy import loader_for


def _without_a_name():
    accelerator = accelerator_for(1)
    del accelerator._optimizers
    with pytest.raises(RuntimeError) as error:
        prepare_loader(accelerator, loader_for(3))
    return str(error.value)


def test_a_moved_name_is_an_error_before_any_training():
    assert "no longer has _optimizers" in run_ranks(_without_a_name, 1, init=False)[0]
