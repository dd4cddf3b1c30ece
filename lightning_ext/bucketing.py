"""The callback that joins our loaders to the Trainer."""

from functools import partial
from typing import Any, Literal, Unpack

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.utils.data import DataLoader

from lightning_ext import deepspeed, internals
from lightning_ext.accumulation import Accumulation
from lightning_ext.feed import Feed, batch_origins, feeds_among
from lightning_ext.fit import Fit
from lightning_ext.loss import TokenMeanLoss, tell_loaders_loss_unit
from lightning_ext.takeover import TrainLoaderTakeover
from rankwise.hooks import optimizers
from rankwise.hooks.metrics import MetricRollback
from rankwise.loading.guards import BARE_SAMPLER
from rankwise.loading.sampler import DistributedBucketSampler
from rankwise.loading.wrappers import loader_inside
from rankwise.sources.collating import BadExampleError
from rankwise.takeover import Lengths, TakeoverOptions
from rankwise.takeover.options import checked_lengths
from rankwise.training.counts import Count
from rankwise.training.predictions import Results
from rankwise.training.weights import UNWEIGHTED

_STEP_HOOKS = ("training_step", "validation_step", "test_step", "predict_step")


class Bucketing(Callback):
    """Makes the Trainer batch by length, with the steps that it would take anyway.

    With `lengths` it takes over the ordinary training DataLoader. That keeps its data, collator, workers and sampler's
    weights, and its number of batches and optimizer steps. No batch has more padded tokens than its largest could.
    Evaluation loaders are left alone.

    Our own loaders need it too, in any stage. It gives them their dataloader rank and epoch, keeps their position in
    checkpoints, and sets the accumulation where a loader sizes the optimizer steps. It keeps fillers out of metrics,
    weights logged means by examples, and has `predict` return one result for each example in dataset order. It moves
    itself to the front of the callbacks, so that the others see the loader's true state.

    Args:
        lengths: One length for each example of the training dataset, or a function from an example to its length. An
            iterable dataset needs the function. With `groups` whose examples are each of one size, leave it out.
        count: What the loss is a mean of, as for `TokenMeanLoss`, which this then adds to the callbacks. Leave it
            unset only if you add that yourself, or do not train.
        options: With `lengths`, further options of `BucketLoader`, such as `max_tokens` or `quadratic_length`.

    Example:
        >>> trainer = Trainer(callbacks=[Bucketing(lengths=lambda row: len(row["input_ids"]), count="labels")])
    """

    def __init__(
        self,
        lengths: Lengths | None = None,
        count: Literal["unset"] | Count = "unset",
        **options: Unpack[TakeoverOptions],
    ) -> None:
        lengths = checked_lengths("Bucketing", lengths, options)
        self._takeover = None if lengths is None else TrainLoaderTakeover(lengths, dict(options))
        self._count = count
        self._token_mean = None if count == "unset" else TokenMeanLoss(count)
        self._accumulation = Accumulation()
        self._fit = Fit(self._accumulation)
        self._rollback = MetricRollback()
        self._results: dict[int, Results] = {}
        self._has_seen_backward = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        internals.check_private_names(trainer)
        trainer.callbacks = sorted(trainer.callbacks, key=lambda callback: callback is not self)  # type: ignore[attr-defined]
        if stage == "fit":
            self._accumulation.give_back(trainer)
            self._fit = Fit(self._accumulation)
            self._add_token_mean(trainer, pl_module)
            if self._takeover is not None:
                self._takeover.begin_fit()
        internals.adopt_loaders(trainer, partial(self._adopt, trainer))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._rollback.take_back()
        optimizers.stop_listening(self)
        internals.restore_trainer(trainer)
        for feed in feeds_among(internals.all_loaders(trainer)):
            feed.release()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._fit.recorder.failed = True
        self.teardown(trainer, pl_module, "")
        if isinstance(exception, BadExampleError) and trainer.world_size > 1 and _saves_on_exception(trainer):
            # The other ranks are in the step's all-reduce, and would never join the barrier that ends a save.
            torch.distributed.destroy_process_group()

    def _add_token_mean(self, trainer: Any, pl_module: LightningModule) -> None:
        """As a callback of its own, so that checkpoints and the bar find it as they find one that the user added."""
        if self._token_mean is None or self._token_mean in trainer.callbacks:
            return
        users = [callback for callback in trainer.callbacks if isinstance(callback, TokenMeanLoss)]
        if not users:
            trainer.callbacks.insert(1, self._token_mean)
            self._token_mean.setup(trainer, pl_module, "fit")  # the Trainer is going through its former list
        elif users[0].weights.counter.count != self._count:
            raise ValueError(
                f"Bucketing has count={self._count!r}, but the TokenMeanLoss beside it has another, and a loss is "
                "weighted only once. Leave one of the two out."
            )

    def _adopt(self, trainer: Trainer, iterables: list[Any], training: bool) -> list[Any]:
        if training and self._takeover is not None:
            iterables = self._takeover.replace(trainer, iterables)
        adopted = [_feed_for(trainer, iterable, training=training) for iterable in iterables]
        if training and self._takeover is not None:
            adopted[0].takeover = self._takeover.latest
        if training:
            tell_loaders_loss_unit(trainer, feeds_among(adopted))
            self._fit.adopt(trainer, feeds_among(adopted))
        return adopted

    # Training

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._fit.save(trainer, checkpoint)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._fit.load(trainer, checkpoint)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fit.start(trainer)
        if self._takeover is not None:
            self._takeover.announce()
        if self._fit.recorder.feeds and not pl_module.automatic_optimization:
            optimizers.listen(self)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fit.begin_epoch(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._begin_batch(trainer, pl_module, batch, batch_idx)
        self._fit.begin_batch(trainer, batch_idx)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        if self._has_seen_backward or not self._fit.recorder.feeds:
            return
        if not any(isinstance(callback, TokenMeanLoss) for callback in trainer.callbacks):  # type: ignore[attr-defined]
            raise RuntimeError(
                UNWEIGHTED.format(fix="Add lightning_ext.TokenMeanLoss(count=...), or give Bucketing count=.")
            )
        self._has_seen_backward = True

    def before_optimizer_step(self) -> None:
        """Under manual optimization, checks what Lightning would otherwise see to."""
        if not self._has_seen_backward:
            fix = (
                "Call self.manual_backward(loss), with Bucketing(count=...) or TokenMeanLoss(count=...) as a callback."
            )
            raise RuntimeError(UNWEIGHTED.format(fix=fix))
        for feed in self._fit.recorder.feeds:
            feed.loader.check_loop_accumulates(feed.step)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._fit.end_batch(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._rollback.take_back()
        self._fit.recorder.end_epoch(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._fit.recorder.validated = True

    # Metrics

    def _begin_batch(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._rollback.take_back()
        for feed in feeds_among(internals.batch_loaders(trainer, dataloader_idx)):
            feed.take_up(batch_idx)
        if trainer.predicting:
            return
        steps = [step for _, step in batch_origins(trainer, dataloader_idx)]
        filler = bool(steps) and all(step.filler for step in steps)
        internals.weigh_logged_means(trainer, len(steps[0].indices) if len(steps) == 1 else None, filler=filler)
        if filler:
            self._rollback.begin()

    def _end_filler(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A filler's updates are taken back only now, as any callback's or the module's last hook may make some."""
        self._rollback.take_back()

    on_validation_batch_start = on_test_batch_start = _begin_batch
    on_validation_start = on_validation_epoch_end = on_test_epoch_end = _end_filler

    # Predictions

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._results = {}

    def on_predict_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._begin_batch(trainer, pl_module, batch, batch_idx, dataloader_idx)
        for _, step in batch_origins(trainer, dataloader_idx):
            indices = [] if step.filler else step.indices
            trainer.predict_loop.current_batch_indices = indices  # prediction writers get these
            trainer.predict_loop.epoch_batch_indices[dataloader_idx].append(indices)

    def on_predict_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if trainer.predict_loop.return_predictions:
            for loader, step in batch_origins(trainer, dataloader_idx):
                self._results.setdefault(dataloader_idx, Results(loader.source.examples)).add(step, outputs)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        results, self._results = self._results, {}
        for index, collected in results.items():
            internals.predictions(trainer)[index][:] = collected.in_order()


def _feed_for(trainer: Trainer, iterable: Any, *, training: bool) -> Any:
    """The feed for one of our loaders or for a wrapper around one. Any other loader is returned as it is."""
    if isinstance(iterable, Feed):  # a CombinedLoader keeps what it was given
        iterable = iterable.iterable
    loader = loader_inside(iterable)
    if loader is None:
        samplers = (iterable.sampler, iterable.batch_sampler) if isinstance(iterable, DataLoader) else ()
        if any(isinstance(sampler, DistributedBucketSampler) for sampler in samplers):
            raise RuntimeError(BARE_SAMPLER)
        return iterable
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        raise RuntimeError(
            "overfit_batches would replace this loader's sampler, and it would lose its budget. Use "
            "limit_train_batches, and give the loader shuffle=False."
        )
    for hook in _STEP_HOOKS:
        if is_param_in_hook_signature(getattr(trainer.lightning_module, hook), "dataloader_iter", explicit=True):
            raise RuntimeError(
                f"{hook} takes dataloader_iter, so which batches it used cannot be known, and resume and metrics "
                "would be wrong. Have it take `batch`."
            )
    deepspeed.check_strategy(trainer)
    loader.membership.bind(**trainer.distributed_sampler_kwargs or {})
    return Feed(iterable, loader, epoch=trainer.current_epoch if training else None)


def _saves_on_exception(trainer: Trainer) -> bool:
    return any(
        isinstance(callback, OnExceptionCheckpoint) or getattr(callback, "save_on_exception", False)
        for callback in trainer.checkpoint_callbacks
    )
