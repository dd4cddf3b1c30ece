"""Builds the trainer classes. This file overrides the Trainer's public methods, and `internals` its private ones."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import islice
from typing import Any, Literal

import torch
from transformers import Trainer

from accelerate_ext.trainer import internals
from accelerate_ext.trainer.arguments import BucketingArguments, join_options, to_save
from accelerate_ext.trainer.callback import RankwiseCallback
from accelerate_ext.trainer.evaluation import BucketedEvaluation, knows_its_figures
from accelerate_ext.trainer.loaders import Loaders, to_device
from accelerate_ext.trainer.losses import TrainerCount
from accelerate_ext.trainer.measuring import Lengths
from accelerate_ext.trainer.overriding import overridden
from accelerate_ext.trainer.progress import replace_stock_bar
from accelerate_ext.trainer.refusals import refuse_class, refuse_settings
from accelerate_ext.trainer.run import TrainingRun
from rankwise.loading.loader import Loader
from rankwise.training.counts import Count


class BucketedTrainer(internals.PrivateOverrides):
    """A trainer with the stock one's steps, in batches of like length, with each example once an epoch.

    It takes all arguments of the class that it was made from, and the keywords below, none of which is needed. Every
    rank must call `train`, `evaluate` and `predict`.

    Args:
        max_tokens: The most padded tokens in one batch. It only limits memory: a step that does not fit is cut into
            more batches. With it, `evaluate` and `predict` also make their batches by length.
        step_tokens: The real tokens of one optimizer step over all ranks. It replaces `per_device_train_batch_size`
            and `gradient_accumulation_steps`.
        lengths: An array, a column's name, or a function of an example. By default each example is measured as the
            trainer's collator makes it.
        count: What the loss is a mean over, as for `TokenMeanLoss`. "auto" is the labels where those are token ids
            or classes, and else the examples.
        bucketing: `BucketingArguments`, or a dict of options of `BucketLoader`, or for a stream of
            `StreamBucketLoader`. Its `oversize` may also be "split" or "truncate", and its `groups` a column's name.

    Example:
        >>> BucketTrainer(model, arguments, train_dataset=dataset).train()
    """

    def __init__(
        self,
        *args: Any,
        max_tokens: float | Sequence[float] | None = None,
        step_tokens: float | Sequence[float] | None = None,
        lengths: Lengths | None = None,
        count: Count | Literal["auto"] = "auto",
        bucketing: BucketingArguments | Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        given = (*args, *kwargs.values())
        sizes = {"max_tokens": max_tokens, "step_tokens": step_tokens, "lengths": lengths}
        keywords: dict[str, Any] = {name: value for name, value in sizes.items() if value is not None}
        if count != "auto":
            keywords["count"] = count
        options = join_options(keywords, bucketing, *(one for one in given if isinstance(one, BucketingArguments)))
        self.bucket_options = to_save(options)
        self.bucket_run: TrainingRun | None = None  # the call of `train` in progress
        self.bucket_callback: RankwiseCallback | None = None  # which follows that run
        self.bucket_count = TrainerCount(self, options.pop("count", "auto"))
        self.bucket_loaders = Loaders(self, options.pop("lengths", None), options)
        super().__init__(*args, **kwargs)
        internals.check_private_names(self)
        refuse_settings(self)
        replace_stock_bar(self)
        # A trainer that tokenizes, filters or shuffles its dataset makes a new one.
        self.bucket_loaders.is_given_dataset = any(self.train_dataset is one for one in given)

    def get_train_dataloader(self) -> Loader[Any]:
        """The loader that is being trained on, or outside `train` a new one like it."""
        if self.bucket_run is not None:
            return self.bucket_run.loader
        loader = self.bucket_loaders.for_training().loader
        loader.state.sizing.set_accumulation(self.args.gradient_accumulation_steps)
        loader.loop.to_device = partial(to_device, self)  # type: ignore[attr-defined]
        return loader

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """Counts the epochs and steps to come from the position, as a resumed epoch may be cut otherwise."""
        epochs, per_epoch, *others, max_steps = super().set_initial_training_values(args, dataloader)
        run = self._running()
        steps_left = run.steps_left() if run.checkpoint.global_step else None
        if steps_left is not None:
            at_epoch_end = run.checkpoint.global_step + steps_left
            if args.max_steps > 0:
                epochs = run.loader.epoch + 1 + max(0, math.ceil((max_steps - at_epoch_end) / per_epoch))
            else:
                max_steps = at_epoch_end + math.ceil((args.num_train_epochs - run.loader.epoch - 1) * per_epoch)
        if run.checkpoint.global_step >= max_steps:
            epochs = min(epochs, run.loader.epoch)  # the run had ended
        return epochs, per_epoch, *others, max_steps

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], None]:
        """One optimizer step's batches. They have no common count, as each is weighted by itself."""
        batches = list(islice(epoch_iterator, num_batches))
        self._running().begin_step(batches)
        return batches, None

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Logs the true mean loss and the true rates."""
        if self.bucket_run is not None:
            self.bucket_run.figures.correct(logs, is_due=self.control.should_log)
        super().log(logs, *args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """Saves the training arguments as the user gave them, with our options as their attribute `bucketing`."""
        run = self.bucket_run
        accumulation = self.args.gradient_accumulation_steps if run is None else run.users_accumulation
        with (
            overridden(self.args, "bucketing", self.bucket_options),
            overridden(self.args, "gradient_accumulation_steps", accumulation),
        ):
            super().save_model(*args, **kwargs)

    def save_state(self) -> None:
        """Saves the Trainer's state with the present position."""
        if self.bucket_callback is not None:
            self.bucket_callback.refresh_state()
        super().save_state()

    @contextmanager
    def bucketed_run(self, resume_from: str | None) -> Iterator[TrainingRun]:
        """Goes around the Trainer's training loop."""
        run = TrainingRun(self, resume_from)
        callback = RankwiseCallback(run)
        with run.attached(), overridden(self, "bucket_callback", callback):
            try:
                yield run
            finally:
                callback.refresh_state()  # for a checkpoint that is saved after `train` ends or raises
                self.remove_callback(RankwiseCallback)

    def _running(self) -> TrainingRun:
        assert self.bucket_run is not None
        return self.bucket_run


class _JustAboveTrainer(Trainer):
    """Comes last before `Trainer`, so these methods run only where a subclass leaves the work to the Trainer's own."""

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if self.bucket_run is not None:
            self.bucket_run.loss.is_in_stock_step = True
        return super().training_step(*args, **kwargs)

    # Users iterate these two loaders and expect dataset order, so the swap for ours waits until `evaluation_loop`.

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataloader = super().get_eval_dataloader(eval_dataset)
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        dataset = self.eval_dataset if dataset is None else dataset
        dataloader.bucketed = partial(self.bucket_loaders.for_evaluation, dataset, self.data_collator, may_split=True)
        return dataloader

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        dataloader = super().get_test_dataloader(test_dataset)
        make = self.bucket_loaders.for_evaluation
        dataloader.bucketed = partial(make, test_dataset, self.data_collator, may_split=False)
        return dataloader

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        stock_loop = partial(
            super().evaluation_loop,
            description=description,
            prediction_loss_only=prediction_loss_only,
            ignore_keys=ignore_keys,
            metric_key_prefix=metric_key_prefix,
        )
        loader = dataloader.bucketed() if hasattr(dataloader, "bucketed") and knows_its_figures(self) else None
        output = None if loader is None else BucketedEvaluation(self, loader).run(stock_loop, prefix=metric_key_prefix)
        return stock_loop(dataloader) if output is None else output


@cache
def bucketed(trainer_class: type[Any]) -> type[Any]:
    """A subclass of a `transformers.Trainer` class that takes the same steps, in batches of like length.

    The subclass needs no further argument. `help(BucketTrainer)` describes those that it takes. No communication.

    Args:
        trainer_class: `Trainer` or a subclass, such as TRL's `SFTTrainer`.

    Raises:
        TypeError: If the class builds its batches in a way of its own, as `GRPOTrainer` does.

    Example:
        >>> trainer = bucketed(SFTTrainer)(model, arguments, train_dataset=dataset)
    """
    if isinstance(trainer_class, type) and issubclass(trainer_class, BucketedTrainer):
        return trainer_class
    refuse_class(trainer_class)
    is_stock = trainer_class is Trainer
    name = "BucketTrainer" if is_stock else f"Bucketed{trainer_class.__name__}"
    bases = (BucketedTrainer, _JustAboveTrainer) if is_stock else (BucketedTrainer, trainer_class, _JustAboveTrainer)
    return type(name, bases, {"__doc__": BucketedTrainer.__doc__, "__module__": __name__})


BucketTrainer = bucketed(Trainer)
