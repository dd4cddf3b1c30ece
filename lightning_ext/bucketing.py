"""The callback that joins our loaders to the Trainer."""

from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.utils.data import DataLoader

from lightning_ext import deepspeed, internals
from lightning_ext.accumulation import Accumulation
from lightning_ext.feed import Feed, batch_origins, feeds_among
from lightning_ext.fit import Fit
from lightning_ext.loss import TokenMeanLoss
from rankwise.loading.guards import BARE_SAMPLER
from rankwise.loading.sampler import DistributedBucketSampler
from rankwise.loading.wrappers import loader_inside
from rankwise.sources.collating import BadExampleError
from rankwise.training import optimizers
from rankwise.training.metrics import MetricRollback
from rankwise.training.predictions import Results
from rankwise.training.weights import UNWEIGHTED

_STEP_HOOKS = ("training_step", "validation_step", "test_step", "predict_step")


class Bucketing(Callback):
    """Gives our loaders their dataloader rank and epoch, and keeps their position in checkpoints.

    It sets the accumulation where a loader sizes the optimizer steps, keeps fillers out of metrics, weights logged
    means by examples, and has `predict` return one result for each example in dataset order. Other loaders are
    sharded as usual. It moves itself to the front of the callbacks, so that the others see the loader's true state.

    Example:
        >>> trainer = Trainer(callbacks=[Bucketing(), TokenMeanLoss(count="labels")])
        >>> trainer.fit(module, BucketLoader(dataset, lengths, max_tokens=4096, collate_fn=PadCollator()))
    """

    def __init__(self) -> None:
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

    def _adopt(self, trainer: Trainer, iterables: list[Any], training: bool) -> list[Any]:
        adopted = [_feed_for(trainer, iterable, training=training) for iterable in iterables]
        if training:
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
            raise RuntimeError(UNWEIGHTED.format(fix="Add lightning_ext.TokenMeanLoss(count=...) to the callbacks."))
        self._has_seen_backward = True

    def before_optimizer_step(self) -> None:
        """Under manual optimization, checks what Lightning would otherwise see to."""
        if not self._has_seen_backward:
            fix = "Call self.manual_backward(loss), with lightning_ext.TokenMeanLoss(count=...) among the callbacks."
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
