"""Puts one of our loaders in the place of an Accelerate script's ordinary DataLoader."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from accelerate import Accelerator
from torch.utils.data import DataLoader, IterableDataset

from accelerate_ext import internals
from accelerate_ext.loader import PreparedLoader
from rankwise.loading.loader import Batch, Loader
from rankwise.takeover import Lengths, StockEpoch, Takeover, take_over
from rankwise.takeover.dataloader import sampling_of
from rankwise.takeover.script_batches import ScriptBatches
from rankwise.training.schedules import Horizon


def take_over_for(
    accelerator: Accelerator, dataloader: DataLoader[Any], lengths: Lengths, replicas: int, options: dict[str, Any]
) -> Takeover:
    """A loader with the steps that `accelerator.prepare` would give the DataLoader, or has given it."""
    dataloader, batch_sampler = internals.before_prepare(dataloader)
    sampling = sampling_of(dataloader, batch_sampler)
    if sampling.replicas is None:
        stock = StockEpoch.of_dealt_batches(
            sampling.examples,
            sampling.batch_size,
            replicas,
            drop_last=sampling.drop_last,
            split_batches=accelerator.split_batches,
        )
    else:  # the script deals the examples itself
        stock = StockEpoch(sampling.batch_size, len(batch_sampler))
    if isinstance(dataloader.dataset, IterableDataset):
        options.setdefault("sharded", False)  # Accelerate takes a stream to be the whole data on every rank
    takeover = take_over(dataloader, lengths, sampling, stock, replicas=replicas, **options)
    if accelerator.use_seedable_sampler:
        takeover.loader.membership.adopt(accelerator.dataloader_config.data_seed)
    return takeover


class TakenOverLoader(PreparedLoader[Batch]):
    """What `prepare_loader` makes of an ordinary DataLoader. It answers a script as the stock loader would.

    Scripts work out their schedule from `len(loader)` and their accumulation. So until the first pass both stay as
    the script expects them, even where a step will be cut into more batches to fit in memory.
    """

    def __init__(self, accelerator: Accelerator, loader: Loader[Batch], *, takeover: Takeover) -> None:
        self._takeover = takeover
        self._has_begun = False
        self._length_was_read = False
        super().__init__(accelerator, loader)
        self.loop.leaves_unfinished_epoch = True
        if loader.membership.ranks()[0] > 1 and not accelerator.split_batches:
            accelerator.prepare = partial(self._checked_prepare, accelerator.prepare)

    def __len__(self) -> int:
        self._length_was_read = True
        if (stated := self._takeover.stream_batches) is not None:
            return stated
        in_epoch = None if self._has_begun else self._script_batches().in_epoch
        return len(self.loader) if in_epoch is None else in_epoch

    def __iter__(self) -> Iterator[Batch]:
        self._has_begun = True
        if self._takeover.before_pass is not None:
            self._takeover.before_pass()
        return super().__iter__()

    @property
    def total_batch_size(self) -> int:
        """The mean examples in the batches of all ranks together, as on Accelerate's own loaders."""
        return self.loader.batch_size * self.loader.membership.ranks()[0]  # type: ignore[operator]

    @property
    def total_dataset_length(self) -> int:
        """The examples in the dataset, as on Accelerate's own loaders."""
        return len(self.loader.dataset)

    def _settle_accumulation(self) -> None:
        self.loop.settle_accumulation(tell_accelerator=self._has_begun)

    def _horizon(self) -> Horizon:
        horizon = super()._horizon()
        return horizon._replace(batches=self._script_batches().in_epoch or horizon.batches)

    def _script_batches(self) -> ScriptBatches:
        return ScriptBatches.of(self.loader, in_step=self.loop.users_accumulation)

    def _checked_prepare(self, prepare: Callable[..., Any], *objects: Any, **options: Any) -> Any:
        if self._length_was_read and not self._has_begun and any(given is self for given in objects):
            raise RuntimeError(
                "This script reads len(loader) before accelerator.prepare, where it expects the batches of all ranks, "
                "but after prepare_loader it got those of one. A schedule made from that would end too early. Move "
                "the line with prepare_loader below the one with accelerator.prepare."
            )
        return prepare(*objects, **options)
