"""Fails when a Lightning release moves a private name, where setting it would otherwise do nothing."""

import inspect
from importlib import import_module
from operator import attrgetter

import pytest

from rankwise.loading.guards import FABRIC_EPOCH_COUNTER, LOADER_MISUSE, SAMPLER_MISUSE
from tests.lightning.harness import Recorder, trainer_for
from tests.toy import loader_for

NAMES = [
    "_active_loop",
    "_results",
    "_logger_connector._progress_bar_metrics",
    "_logger_connector.on_batch_end",
    "predict_loop._predictions",
    "predict_loop.current_batch_indices",
    "predict_loop.epoch_batch_indices",
    "fit_loop._combined_loader._mode",
    "fit_loop._data_fetcher",
    "fit_loop._restart_stage",
    "fit_loop._resuming_from_checkpoint",
    "fit_loop._should_accumulate",
    "fit_loop.epoch_loop._batches_that_stepped",
    "fit_loop.epoch_loop._num_ready_batches_reached",
    "fit_loop.epoch_loop._results.batch_size",
    "fit_loop.epoch_loop.reset",
]


def test_private_names_are_where_we_look():
    trainer = trainer_for()
    trainer.fit(Recorder(), loader_for(3))
    assert len(attrgetter(*NAMES)(trainer)) == len(NAMES)
    replaced = (trainer._data_connector._prepare_dataloader, trainer.fit_loop.epoch_loop._results.update_metrics)
    assert [list(inspect.signature(method).parameters) for method in replaced] == [
        ["dataloader", "shuffle", "mode"],
        ["key", "value", "batch_size"],
    ]


@pytest.mark.parametrize("name", sorted({*LOADER_MISUSE, *SAMPLER_MISUSE, FABRIC_EPOCH_COUNTER}))
def test_the_modules_that_the_guards_watch_exist(name):
    assert import_module(name).__name__ == name
