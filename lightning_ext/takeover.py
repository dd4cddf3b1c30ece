"""Puts one of our loaders in the place of the Trainer's ordinary training DataLoader."""

from dataclasses import replace
from typing import Any

from lightning.pytorch import Trainer
from torch.utils.data import IterableDataset

from lightning_ext import internals
from lightning_ext.feed import Feed
from rankwise.loading.wrappers import loader_inside
from rankwise.progress import print_once
from rankwise.takeover import Lengths, StockEpoch, Takeover, start_line, take_over
from rankwise.takeover.dataloader import for_each_example, sampling_of


class TrainLoaderTakeover:
    """Serves `Bucketing(lengths=...)`, each time that the Trainer asks for its train loader."""

    def __init__(self, lengths: Lengths, options: dict[str, Any]) -> None:
        self._lengths = lengths
        self._options = options
        self.latest: Takeover | None = None
        self._measured: tuple[Any, Any] | None = None  # the latest dataset, and its lengths

    def begin_fit(self) -> None:
        """The data may have changed since an earlier fit."""
        self._measured = None

    def replace(self, trainer: Trainer, iterables: list[Any]) -> list[Any]:
        """The train loaders, with ours for the ordinary one."""
        if len(iterables) != 1:
            raise ValueError(
                f"Bucketing(lengths=...) takes over one train loader, but the Trainer has {len(iterables)}, whose "
                "batches would no longer pair up. Leave lengths= out, and build "
                "BucketLoader(dataset, lengths, batch_size=...) for each that should be bucketed."
            )
        (dataloader,) = iterables
        if isinstance(dataloader, Feed) and self.latest is not None and dataloader.loader is self.latest.loader:
            return iterables  # a CombinedLoader keeps what it was given
        if loader_inside(dataloader) is not None:
            raise ValueError(
                "The train loader is bucketed already, so Bucketing's lengths= and options would do nothing. Use "
                "Bucketing() without them, or give the Trainer an ordinary DataLoader."
            )
        self.latest = self._take_over(trainer, dataloader)
        return [self.latest.loader]

    def announce(self) -> None:
        """Prints what was kept. Call when training starts."""
        if self.latest is not None:
            print_once(start_line(self.latest))

    def _take_over(self, trainer: Trainer, dataloader: Any) -> Takeover:
        sampling = sampling_of(dataloader)
        replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
        options = dict(self._options)
        if isinstance(dataloader.dataset, IterableDataset):
            stock = StockEpoch(sampling.batch_size, None)
            options.setdefault("sharded", True)  # Lightning trains on all that each rank and worker yields
        elif sampling.replicas is None and internals.adds_distributed_sampler(trainer):
            assert sampling.examples is not None
            stock = StockEpoch.of_dealt_examples(
                sampling.examples, sampling.batch_size, replicas, drop_last=sampling.drop_last
            )
            sampling = replace(sampling, shuffle=True)  # as that sampler does in training, whatever the DataLoader's
        else:
            assert sampling.examples is not None
            stock = StockEpoch(sampling.batch_size, len(dataloader))
            sampling = replace(sampling, examples=sampling.examples * replicas)  # each rank draws for itself
        return take_over(
            dataloader, self._lengths_of(dataloader.dataset), sampling, stock, replicas=replicas, **options
        )

    def _lengths_of(self, dataset: Any) -> Any:
        """Measures a dataset once, though `reload_dataloaders_every_n_epochs` builds its DataLoader anew."""
        measured = self._measured
        is_resized = measured is not None and not callable(measured[1]) and len(measured[1]) != len(dataset)
        if measured is None or measured[0] is not dataset or is_resized:
            measured = self._measured = dataset, for_each_example(dataset, self._lengths)
        return measured[1]
