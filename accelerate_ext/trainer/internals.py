"""Every use of the private names of transformers and TRL. `check_private_names` raises when one has moved."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from transformers import Trainer

from rankwise.extras import require_names
from rankwise.loading.loader_collator import marks_borders
from rankwise.planning.arrays import divide_up

if TYPE_CHECKING:
    _Parent = Any
else:
    _Parent = object

TRAIN_SAMPLER = "_get_train_sampler"

_TRAINER_NAMES = (
    TRAIN_SAMPLER, "_created_lr_scheduler", "_evaluate", "_get_collator_with_removed_columns", "_get_eval_sampler",
    "_get_num_items_in_batch", "_init_training_state", "_inner_training_loop", "_remove_unused_columns", "_run_epoch",
    "_track_num_input_tokens",
)  # fmt: skip
_ARGUMENTS = {
    "_inner_training_loop": ("resume_from_checkpoint",),
    "_run_epoch": (
        "epoch", "steps_in_epoch", "num_update_steps_per_epoch", "trial", "ignore_keys_for_eval",
        "resume_from_checkpoint",
    ),
}  # fmt: skip

_ENDLESS = 1 << 40  # optimizer steps in an epoch of a stream, which ends when its last batch says so


def check_private_names(trainer: Any) -> None:
    """Raises if the Trainer lacks a name or an argument that is relied on here."""
    # Not on the trainer itself, where our own overrides would stand in for what has moved.
    known = {**vars(trainer), **vars(Trainer)}
    require_names("transformers", SimpleNamespace(**known), _TRAINER_NAMES)
    for method, names in _ARGUMENTS.items():
        arguments = SimpleNamespace(**inspect.signature(known[method]).parameters)
        require_names("transformers", SimpleNamespace(**{method: arguments}), [f"{method}.{name}" for name in names])


class PrivateOverrides(_Parent):
    """The overrides of the Trainer's private methods, for which it has no hook. `BucketedTrainer` completes them."""

    def _inner_training_loop(self, batch_size: Any = None, *, resume_from_checkpoint: Any = None, **kwargs: Any) -> Any:
        with self.bucketed_run(resume_from_checkpoint) as run:
            output = super()._inner_training_loop(batch_size, resume_from_checkpoint=resume_from_checkpoint, **kwargs)
        return output._replace(training_loss=run.figures.mean_loss())

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        super()._init_training_state(*args, **kwargs)
        self.bucket_callback.join_state()
        return self.bucket_run.loader.epoch, 0  # the loader goes on by itself, so no batch is to be skipped

    def _run_epoch(self, *, epoch: int, **kwargs: Any) -> None:
        run = self.bucket_run
        if run.owes_evaluation():
            self._evaluate(kwargs["trial"], kwargs["ignore_keys_for_eval"])
        while True:
            run.begin_epoch(epoch)
            batches = run.loader.batches_left(run.loader.state.start)
            accumulation = self.args.gradient_accumulation_steps
            batches = _ENDLESS * accumulation if batches is None else batches
            kwargs |= {"steps_in_epoch": batches, "num_update_steps_per_epoch": divide_up(batches, accumulation)}
            try:
                return super()._run_epoch(epoch=epoch, **kwargs)
            except RuntimeError as error:
                if not run.memory.may_lower_budget(error, run.step_in_work()):
                    raise
            # Outside the handler, where the error no longer holds the failed batch's tensors.
            run.lower_budget()
            kwargs["resume_from_checkpoint"] = None  # or its random state would be loaded again

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        step = self.bucket_count.evaluated_step
        if step is None:
            return super()._get_num_items_in_batch(batch_samples, device)
        return self.bucket_count.num_items(batch_samples[0], step)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        if marks_borders(inputs):  # without a mask, each token that equals the padding token would be left out
            inputs = {**inputs, "attention_mask": torch.ones_like(inputs["input_ids"])}
        if self.bucket_run is not None and self.bucket_run.loader.filler:
            inputs = {key: value[:0] for key, value in inputs.items() if torch.is_tensor(value) and value.ndim}
        super()._track_num_input_tokens(inputs)


def own_train_sampler(trainer: Any) -> Any:
    """The sampler of a subclass that has its own, or else None."""
    method = trainer._get_train_sampler
    if getattr(method, "__func__", None) is Trainer._get_train_sampler:
        return None
    return method(trainer.train_dataset)


def has_own_eval_sampler(trainer: Any) -> bool:
    """Whether a subclass chooses the evaluation's examples itself."""
    return type(trainer)._get_eval_sampler is not Trainer._get_eval_sampler


def trl_figure_lists(trainer: Any, mode: str) -> dict[str, list[Any]]:
    """The lists in which one of TRL's trainers keeps each batch's figures until it logs their means."""
    name = "_stored_metrics" if hasattr(trainer, "store_metrics") else "_metrics"
    require_names("trl", trainer, [name])
    return getattr(trainer, name)[mode]


def has_users_scheduler(trainer: Any) -> bool:
    """Whether the learning-rate scheduler was built by the user, and not by the Trainer."""
    return trainer.lr_scheduler is not None and not trainer._created_lr_scheduler


def average_unsharded_gradients(trainer: Any) -> None:
    """Averages the gradients of adapters that were added to a model after it was loaded sharded.

    The Trainer does so only for those that a step's last batch has used, and a batch without images leaves some out.
    """
    for parameter in trainer.model.parameters():
        if getattr(parameter, "_replicated_grad_hook_registered", False) and parameter.grad is not None:
            dist.all_reduce(parameter.grad, op=dist.ReduceOp.AVG)


def is_loaded_sharded(trainer: Any) -> bool:
    """Whether transformers sharded the model as it loaded it, which version 5.6 cannot."""
    return getattr(trainer, "is_distributed_loading_by_transformers", False)


def without_unused_columns(trainer: Any, dataset: Any) -> Any:
    """A dataset of the `datasets` package without the columns that the model does not take, so that none is read."""
    return trainer._remove_unused_columns(dataset)


def column_filter(trainer: Any) -> Callable[[list[Any]], list[Any]]:
    """A function that takes the fields that the model does not take out of a list of examples."""
    return trainer._get_collator_with_removed_columns(list)
