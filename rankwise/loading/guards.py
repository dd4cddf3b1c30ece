"""Stops a framework from sharding or driving our objects without its adapter.

Neither framework has a hook for this, and both would go wrong silently. So this is the one place that looks at who
is calling. Each adapter checks at its start that the modules named here still exist.
"""

import sys
from collections.abc import Mapping

_ACCELERATE = (
    "accelerator.prepare would shard this loader a second time and lose examples. Use "
    "accelerate_ext.prepare_loader(accelerator, BucketLoader(dataset, lengths, max_tokens=...)) instead; "
    "with transformers, use accelerate_ext.BucketTrainer."
)
_NO_CALLBACK = (
    "Without its callback the Trainer would resume this loader wrongly and skew logged means. Pass "
    "callbacks=[lightning_ext.Bucketing()] to the Trainer. "
    "A wrapper around the loader must keep it in an attribute, and iterate it once in each __iter__."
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


def refuse_callers(misuse: Mapping[str, str], *, depth: int) -> None:
    """Raises the message for a module of `misuse` that is among the asking function's nearest `depth` callers."""
    frame = sys._getframe(1).f_back
    for _ in range(depth):
        if frame is None:
            return
        message = misuse.get(frame.f_globals.get("__name__", ""))
        if message is not None:
            raise RuntimeError(message)
        frame = frame.f_back
