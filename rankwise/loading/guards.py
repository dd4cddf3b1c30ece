"""Stops a framework from sharding or driving our objects without its adapter.

Neither framework has a hook for this, and both go wrong silently, so we look at who is calling.
tests/lightning/test_internals.py fails when a release moves these modules.
"""

import sys
from collections.abc import Mapping, Sequence

_ACCELERATE = (
    "accelerator.prepare would shard this loader a second time and lose examples. Use "
    "accelerate_ext.prepare_loader(accelerator, BucketLoader(dataset, lengths, max_tokens=...)) instead; "
    "with transformers, use accelerate_ext.BucketTrainer."
)
_NO_CALLBACK = (
    "Without its callback the Trainer would resume this loader wrongly and skew logged means. Pass "
    "callbacks=[lightning_ext.Bucketing()] to a Trainer from the `lightning` package, and use "
    "limit_train_batches in place of overfit_batches."
)
BARE_SAMPLER = (
    "Lightning would rebuild or shard a DataLoader over DistributedBucketSampler, and cannot resume it. Use "
    "lightning_ext.BucketLoader(dataset, lengths, max_tokens=...) with callbacks=[Bucketing()], "
    "or with lightning_ext.setup_loader under Fabric."
)
_TRAINERS = ("lightning.pytorch", "pytorch_lightning")

LOADER_MISUSE = {
    "accelerate.data_loader": _ACCELERATE,
    **{f"{package}.trainer.connectors.data_connector": _NO_CALLBACK for package in _TRAINERS},
    **{f"{package}.utilities.combined_loader": _NO_CALLBACK for package in _TRAINERS},
}
SAMPLER_MISUSE = {
    "accelerate.data_loader": _ACCELERATE,
    "lightning.fabric.utilities.distributed": BARE_SAMPLER,
    "lightning_fabric.utilities.distributed": BARE_SAMPLER,
    **{f"{package}.utilities.data": BARE_SAMPLER for package in _TRAINERS},
}
FABRIC_EPOCH_COUNTER = "lightning.fabric.utilities.data"


def callers(depth: int = 1) -> list[str]:
    """The modules that called the function that asks, nearest first."""
    frame = sys._getframe(1).f_back
    names: list[str] = []
    while frame is not None and len(names) < depth:
        names.append(frame.f_globals.get("__name__", ""))
        frame = frame.f_back
    return names


def refuse(misuse: Mapping[str, str], modules: Sequence[str]) -> None:
    for module in modules:
        if module in misuse:
            raise RuntimeError(misuse[module])
