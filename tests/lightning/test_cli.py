"""Every option survives the config that LightningCLI saves."""

import inspect
import sys

import lightning as L
import pytest
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

import lightning_ext
from rankwise.takeover import TakeoverOptions
from tests.takeover.scripts import Module, dataloader, length

pytest.importorskip("jsonargparse")

FUNCTION = "tests.takeover.scripts.length"


def spec(name, **arguments):
    return {"class_path": f"lightning_ext.{name}", "init_args": arguments}


# Each form that an option can take. A new option fails the test until it is listed here.
VALUES = {
    "lengths": [[3, 4.5], [[3, 1], [4, 2]]],
    "length": [FUNCTION],
    "count": ["labels", "examples", None, FUNCTION],
    "batch_size": [8],
    "max_tokens": [4096, [1200.5, 120]],
    "step_tokens": [32768, [9600, 960]],
    "order": ["synced"],
    "quadratic_length": [640.0, "auto"],
    "oversize": ["alone"],
    "buckets": [{"edges": [50, 100], "batch_size": [4, 2], "repeats": [1, 2]}, {"count": 4, "length_multiple": 8}],
    "groups": [[0, 1], ["a", "b"]],
    "on_mismatch": ["restart"],
    "skip_bad_examples": [0.01],
    "repeats": [[1, 2]],
    "collate_fn": [FUNCTION, spec("PadCollator", pad={"labels": -1}, padding_side="left"), spec("PackCollator")],
    "multiprocessing_context": ["spawn"],
    "timeout": [],  # a number on the loaders, and a timedelta on the strategies
    "rings": [{0: [0, 1], 1: [[0], [1]], 2: "within_nodes"}, {0: {"ranks": [1, 0], "backend": "gloo", "timeout": 30}}],
    "gradient_rings": [[0, 1]],
    "gradient_mode": ["deal"],
    "on_failure": ["raise"],
    "process_group_backend": ["gloo"],
    "start_method": ["spawn"],
    "interval": [5.0],
    "unit": ["frames"],
    **dict.fromkeys(("cost", "identify", "worker_init_fn"), (FUNCTION,)),
    **dict.fromkeys(
        [
            "max_batch_size",
            "num_replicas",
            "rank",
            "seed",
            "num_workers",
            "prefetch_factor",
            "buffer_size",
            "buffer_bytes",
            "data_ring",
        ],
        (2,),
    ),
    **dict.fromkeys(
        [
            "shuffle",
            "packed",
            "sync_groups",
            "costliest_first",
            "keep_step_size",
            "pin_memory",
            "persistent_workers",
            "sharded",
            "per_node",
            "watchdog",
            "preemption",
        ],
        (False, True),
    ),
}
MORE_VALUES = {
    ("Bucketing", "lengths"): [FUNCTION],
    ("Bucketing", "groups"): [FUNCTION],
    ("BucketLoader", "timeout"): [30],
    ("RingDDPStrategy", "timeout"): ["0:05:00"],
}
CLASSES = [
    *("Bucketing", "TokenMeanLoss", "GlobalProgressBar", "RankWatchdog", "SaveOnPreemption", "RingDDPStrategy"),
    *("BucketLoader", "StreamBucketLoader", "BucketChainLoader"),
]


@pytest.fixture(autouse=True)
def _no_arguments(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["script"])
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", CLASSES)
def test_every_option_is_saved_and_loads_again(name):
    kind = getattr(lightning_ext, name)
    parameters = inspect.signature(kind).parameters
    options = [option for option in parameters if option not in ("dataset", "datasets", "options", "kwargs")]
    options += TakeoverOptions.__annotations__ if "options" in parameters else []
    forms = {option: [*VALUES[option], *MORE_VALUES.get((name, option), [])] for option in options}
    if name == "StreamBucketLoader" and "groups" in forms:
        forms["groups"] = [FUNCTION]
    parser = LightningArgumentParser(exit_on_error=False)
    parser.add_class_arguments(kind, "own", skip={"dataset", "datasets"}, instantiate=False)
    required = {option: values[0] for option, values in forms.items() if option in parameters and values}

    for given in [{}, *({option: value} for option, values in forms.items() for value in values)]:
        config = parser.parse_object({"own": required | given})
        saved = parser.dump(config, skip_none=False)
        assert parser.dump(parser.parse_string(saved), skip_none=False) == saved, given
        for option, value in given.items():
            if isinstance(value, (list, int, float)) or value in ("labels", "auto", None):
                assert parser.parse_string(saved).own[option] == value


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return dataloader(12)


def test_the_one_line_trains_from_a_config_and_from_the_saved_one(tmp_path):
    callbacks = [spec("Bucketing", lengths=FUNCTION, count="labels", max_tokens=100)]
    trainer = {"callbacks": callbacks, "max_epochs": 1, "limit_val_batches": 0, "enable_progress_bar": False}
    first = LightningCLI(Module, Data, args={"fit": {"model": {"lr": 0.1}, "trainer": trainer, "seed_everything": 0}})
    saved = tmp_path / "lightning_logs/version_0/config.yaml"
    second = LightningCLI(Module, Data, args=["fit", f"--config={saved}"])
    assert second.model.run.trained == first.model.run.trained
    assert second.trainer.train_dataloader.source.options.max_tokens == 100
    assert second.trainer.train_dataloader.source.lengths.tolist() == list(map(length, dataloader(12).dataset))
