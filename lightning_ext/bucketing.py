"""The callback that joins our loaders to the Trainer."""

from functools import partial
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.utils.data import DataLoader

from lightning_ext import internals
from lightning_ext.feed import Feed, batch_steps, feeds_among
from lightning_ext.resume import FitPosition
from rankwise.loading.base import EpochLoader
from rankwise.loading.fillers import MetricRollback
from rankwise.loading.guards import BARE_SAMPLER
from rankwise.loading.results import Results
from rankwise.loading.sampler import DistributedBucketSampler

_STEP_HOOKS = ("training_step", "validation_step", "test_step", "predict_step")


class Bucketing(Callback):
    """Gives our loaders their dataloader rank and epoch, and keeps their position in checkpoints.

    It also keeps fillers out of metrics, weights logged means by examples, and has `predict` return one result for
    each example in dataset order. Other loaders are sharded as usual.
    """

    def __init__(self) -> None:
        self._position = FitPosition()
        self._rollback = MetricRollback(spared=internals.LOGGED_VALUE)
        self._results: dict[int, Results] = {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._position = FitPosition()
        internals.adopt_loaders(trainer, partial(self._adopt, trainer))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        internals.restore_trainer(trainer)
        for feed in feeds_among(internals.all_loaders(trainer)):
            feed.loader.stop_workers()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "")

    def _adopt(self, trainer: Trainer, loader: Any, training: bool) -> Feed | None:
        loader = loader.loader if isinstance(loader, Feed) else loader  # a CombinedLoader keeps what it was given
        if not isinstance(loader, EpochLoader):
            samplers = (loader.sampler, loader.batch_sampler) if isinstance(loader, DataLoader) else ()
            if any(isinstance(sampler, DistributedBucketSampler) for sampler in samplers):
                raise RuntimeError(BARE_SAMPLER)
            return None
        for hook in _STEP_HOOKS:
            if is_param_in_hook_signature(getattr(trainer.lightning_module, hook), "dataloader_iter", explicit=True):
                raise RuntimeError(
                    f"{hook} takes dataloader_iter, so which batches it used cannot be known, and resume and metrics "
                    "would be wrong. Have it take `batch`."
                )
        loader.membership.bind(**trainer.distributed_sampler_kwargs or {})
        return Feed(loader, trainer.current_epoch, waiting=training and self._position.waiting)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._position.save(trainer, checkpoint)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._position.load(checkpoint)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._position.start(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._position.begin_epoch(trainer)
        self._look_for_metrics_again()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._position.begin_batch(trainer, batch_idx)
        self._begin_batch(trainer, pl_module, batch, batch_idx)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._position.end_batch(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._position.end_epoch(trainer)

    def _look_for_metrics_again(self, *_: Any, **__: Any) -> None:
        self._rollback = MetricRollback(spared=internals.LOGGED_VALUE)

    def _begin_batch(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        steps = [step for _, step in batch_steps(trainer, batch_idx, dataloader_idx)]
        filler = bool(steps) and all(step.filler for step in steps)
        internals.weigh_logged_means(trainer, len(steps[0].indices) if len(steps) == 1 else None, filler)
        if filler:
            self._rollback.save()
            internals.after_batch_hooks(trainer, self._rollback.restore)

    on_validation_epoch_start = on_test_epoch_start = _look_for_metrics_again
    on_validation_batch_start = on_test_batch_start = _begin_batch

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._results = {}

    def on_predict_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        # Prediction writers get these.
        for _, step in batch_steps(trainer, batch_idx, dataloader_idx):
            trainer.predict_loop.current_batch_indices = indices = [] if step.filler else step.indices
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
        for feed, step in batch_steps(trainer, batch_idx, dataloader_idx):
            if trainer.predict_loop.return_predictions:
                self._results.setdefault(dataloader_idx, Results(feed.loader)).add(step, outputs)

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        results, self._results = self._results, {}
        for index, collected in results.items():
            internals.predictions(trainer)[index][:] = collected.in_order()
