"""Weights a trainer's loss.

Each batch is shown to the trainer as an optimizer step of its own on one rank, with its own count as
`num_items_in_batch`. The loss is then that batch's mean, whether the model uses the count or ignores it. The weight
is applied in `accelerator.backward`, which no `compute_loss` can go around.
"""

from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from transformers.trainer_utils import unwrap_peft_model

from accelerate_ext.trainer import trl_trainers
from rankwise.loading.loader import Loader
from rankwise.state.position import StepInfo
from rankwise.training.counts import Count, Counter, Number, shifts_labels
from rankwise.training.weights import LossWeights


def bare_model(trainer: Any) -> Any:
    """The trainer's model without the wrappers of DDP, torch.compile and PEFT."""
    return unwrap_peft_model(trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False))


def on_device(terms: Number, device: torch.device) -> torch.Tensor:
    """A count as a tensor on the device. It is filled in there, as a copy from the host would wait for the device."""
    if isinstance(terms, torch.Tensor) and not terms.is_cpu:
        return terms.to(device)
    return torch.full((), terms.item() if isinstance(terms, torch.Tensor) else terms, device=device)


class TrainerCount:
    """Says what a trainer's loss is a mean over."""

    def __init__(self, trainer: Any, count: Count | Literal["auto"]) -> None:
        if count != "auto":
            Counter(count)  # checks it
        self.given = count
        self.evaluated_step: StepInfo | None = None  # of the batch that a bucketed evaluation has in hand
        self._trainer = trainer
        self._model_kind: tuple[int, bool, str | None] | None = None

    def counter(self, batch: Any) -> Counter:
        """The counter for batches like this one."""
        is_causal, ctc_reduction = self._kind_of_model()
        if self.given != "auto":
            counter = Counter(self.given)
        elif (of_trl := trl_trainers.loss_count(self._trainer)) is not None:
            counter = Counter(of_trl)
        else:
            # A CTC loss has one term for each recording, however many labels that has.
            counter = Counter("labels" if _has_class_labels(batch) and ctc_reduction is None else "examples")
        counter.shifts_labels = is_causal
        return counter

    def num_items(self, batch: Any, step: StepInfo | None) -> torch.Tensor | None:
        """What to give the trainer as `num_items_in_batch`. As in the Trainer, a batch with no labels has none."""
        if "labels" not in batch:
            return None
        counter = self.counter(batch)
        if counter.count is None:
            counter.count = "labels" if _has_class_labels(batch) else "examples"
        terms = on_device(counter.prepare(batch, step)(), self._trainer.args.device)
        return torch.where(terms > 0, terms, 1)  # a sum of no terms is then 0, and not NaN

    def as_mean(self, loss: torch.Tensor, step: StepInfo) -> torch.Tensor:
        """The loss as a mean over what is counted. Many speech models sum theirs by default."""
        is_sum = self.given == "auto" and self._kind_of_model()[1] == "sum"
        return loss / len(step.indices) if is_sum else loss

    def has_several_losses(self, batch: Any) -> bool:
        """Whether a batch has labels for its tokens and also for whole examples, as for `BertForPreTraining`."""
        labels = [batch.get(name) for name in self._trainer.label_names]
        return _has_class_labels(batch) and len({one.shape for one in labels if isinstance(one, torch.Tensor)}) > 1

    def refuse_unknown(self, batch: Any, step: StepInfo) -> None:
        """Raises where "auto" would be a guess."""
        if self.given != "auto":
            return
        if self.has_several_losses(batch):
            raise ValueError(
                "This model adds up a loss for each kind of label in its batches, and they are means over different "
                "things, so one weight cannot be right for all. Use the trainer without bucketed, or say with count= "
                "which of them is to be exact, as in count='labels'."
            )
        if self.counter(batch).count != "examples":
            return
        if step.rows > len(step.indices):
            raise ValueError(
                "FixedShapes adds spare rows to a batch, and this loss would count them as examples. Leave "
                "FixedShapes out, or mask those rows in compute_loss and give the trainer count='examples'."
            )
        rows = len(batch["input_ids"]) if "input_ids" in batch else 0
        has_one_sequence_each = 0 < rows <= step.rows  # a preference trainer has two, and a loss for each pair
        if self._kind_of_model()[0] and has_one_sequence_each:
            raise ValueError(
                "These batches of a language model have no 'labels', so it cannot be told what the loss is a mean "
                "over, and a guess would bias the model. Give the trainer count='examples', or a function such as "
                "count=lambda batch: batch['attention_mask'][:, 1:].sum()."
            )

    def _kind_of_model(self) -> tuple[bool, str | None]:
        """Whether the model shifts its labels, and how it reduces a CTC loss if it has one."""
        identity = id(self._trainer.model)
        if self._model_kind is None or self._model_kind[0] != identity:
            model = bare_model(self._trainer)
            is_ctc = any(parent.__name__.endswith("ForCTC") for parent in type(model).__mro__)
            reduction = getattr(model.config, "ctc_loss_reduction", "mean") if is_ctc else None
            shifts = shifts_labels(model) and not is_ctc and not _has_learned_prompt(self._trainer)
            self._model_kind = identity, shifts, reduction
        return self._model_kind[1:]


def _has_learned_prompt(trainer: Any) -> bool:
    """Whether PEFT puts learned tokens before each row, the last of which predicts the row's first label."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    config = getattr(model, "active_peft_config", None)
    # These two methods put their tokens in the attention's cache, where they predict nothing.
    return config is not None and config.is_prompt_learning and config.peft_type not in ("PREFIX_TUNING", "CARTRIDGE")


def _has_class_labels(batch: Any) -> bool:
    """Whether the labels are token ids or classes, as against the targets of a regression or of several flags."""
    labels = batch.get("shift_labels", batch.get("labels")) if isinstance(batch, Mapping) else None
    return isinstance(labels, torch.Tensor) and not labels.is_floating_point() and labels.dtype != torch.bool


class TrainerLoss:
    """Weights the losses of one call of `train`."""

    def __init__(self, count: TrainerCount, report: Callable[[torch.Tensor, Number], None]) -> None:
        self.is_in_stock_step = False  # whether the Trainer's own `training_step` has the batch in hand
        self._count = count
        self._report = report
        self._weights: LossWeights | None = None
        self._in_hand: tuple[StepInfo, Number, int] | None = None
        self._backward_passes = 0

    def begin_batch(self, batch: Any, loader: Loader[Any], step: StepInfo, *, accumulation: int) -> None:
        """Counts a batch, before `compute_loss` can take its labels out."""
        self._count.refuse_unknown(batch, step)
        if self._weights is None:
            self._weights = LossWeights(None)
            self._weights.counter = self._count.counter(batch)
        # The Trainer reports the loss itself, so the weights need not know where a step ends.
        self._weights.begin_batch(batch, [(loader, step)], accumulation=accumulation, ends_step=False)
        terms = 0 if step.filler else self._weights.counter.prepare(batch, step)()
        self._in_hand = step, terms, accumulation
        self._backward_passes = 0
        self.is_in_stock_step = False

    def backward(self, stock_backward: Callable[..., None], loss: torch.Tensor, **options: Any) -> None:
        """Takes the place of `accelerator.backward`."""
        assert self._in_hand is not None
        assert self._weights is not None
        step, terms, accumulation = self._in_hand
        if accumulation > 1 and not self.is_in_stock_step:
            raise RuntimeError(
                "This trainer's training_step does not go through the Trainer's own, so it cannot be told whether its "
                "loss is divided by the accumulation, and gradients could be wrong. Override compute_loss instead."
            )
        # A node of its own, so that other uses of `loss` keep their gradient.
        weighted = self._count.as_mean(loss, step).view_as(loss)
        if not self._backward_passes:
            self._report(weighted.detach(), terms)
        self._backward_passes += 1
        if self._count.given is None:
            weighted = weighted / accumulation  # as the Trainer would have
        self._weights.weigh(weighted)
        stock_backward(weighted, **options)

    def end_batch(self) -> None:
        """Raises if the batch's loss has gone around the weights."""
        self._in_hand = None
        if not self._backward_passes:
            raise RuntimeError(
                "This trainer's training_step did not call self.accelerator.backward, so its loss was not weighted, "
                "which would favor long examples. Call that in place of loss.backward(), or override compute_loss."
            )
