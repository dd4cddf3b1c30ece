"""Weights a trainer's loss.

Each batch is shown to the trainer as an optimizer step of its own on one rank, with its own count as
`num_items_in_batch`. The loss is then that batch's mean, whether the model uses the count or ignores it. The weight
is applied in `accelerator.backward`, which no `compute_loss` can go around.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
from transformers.trainer_utils import unwrap_peft_model

from accelerate_ext.trainer import trl_trainers
from accelerate_ext.trainer.overriding import overridden
from rankwise.loading.loader import Loader
from rankwise.state.position import StepInfo
from rankwise.training.counts import Count, Counter, read, shifts_labels
from rankwise.training.parts import parts_of, sum_of_parts
from rankwise.training.weights import LossWeights

Mean = tuple[torch.Tensor, float]  # a loss, or one part of it, and the count that it is a mean over


def bare_model(trainer: Any) -> Any:
    """The trainer's model without the wrappers of DDP, torch.compile and PEFT."""
    return unwrap_peft_model(trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False))


def text_config(trainer: Any) -> Any:
    """The configuration of the model, or of its language model if it has other parts. None if there is none."""
    config: Any = getattr(bare_model(trainer), "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else None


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
        if self.given != "auto":
            return self._counter_of(self.given)
        return self._counter_of(trl_trainers.loss_count(self._trainer) or self._usual_count(batch))

    def counter_in_advance(self, first_batch: Any) -> Counter:
        """The counter before training. A stream has no batch to show yet, but a language model's will have labels."""
        if first_batch is None and self._kind_of_model()[0]:
            first_batch = {"labels": torch.zeros(1, dtype=torch.long)}
        return self.counter(first_batch)

    def num_items(self, batch: Any, step: StepInfo | None, terms: float | None = None) -> torch.Tensor | None:
        """What to give the trainer as `num_items_in_batch`. As in the Trainer, a batch with no labels has none.

        `terms` is the batch's count, where the caller has it already.
        """
        if "labels" not in batch:
            return None
        if terms is None or self.given is None:
            counter = self._counter_of(self._usual_count(batch)) if self.given is None else self.counter(batch)
            terms = read(counter.prepare(batch, step)())
        # It is filled in on the device, as a copy would make the host wait. With 1, a sum of no terms is 0, not NaN.
        return torch.full((), terms or 1.0, device=self._trainer.args.device)

    def predicted_labels(self, batch: Any) -> float:
        """How many of a batch's labels the model predicts."""
        return read(self._counter_of("labels").prepare(batch, None)())

    def as_mean(self, loss: torch.Tensor, step: StepInfo) -> torch.Tensor:
        """The loss as a mean over what is counted. Many speech models sum theirs by default."""
        is_sum = self.given == "auto" and self._kind_of_model()[1] == "sum"
        return loss / len(step.indices) if is_sum else loss

    def has_several_losses(self, batch: Any) -> bool:
        """Whether a batch has labels for its tokens and also for whole examples, as for `BertForPreTraining`."""
        labels = [batch.get(name) for name in self._trainer.label_names]
        return has_class_labels(batch) and len({one.shape for one in labels if isinstance(one, torch.Tensor)}) > 1

    def refuse_unknown(self, counter: Counter, batch: Any, step: StepInfo) -> None:
        """Raises where "auto" has chosen this counter by a guess."""
        if self.given != "auto":
            return
        if self.has_several_losses(batch):
            raise ValueError(
                "This model adds up a loss for each kind of label in its batches, and they are means over different "
                "things, so one weight cannot be right for all. Use the trainer without bucketed, or say with count= "
                "which of them is to be exact, as in count='labels'."
            )
        if counter.count != "examples":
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

    def _usual_count(self, batch: Any) -> Count:
        # A CTC loss has one term for each recording, however many labels that has.
        return "labels" if has_class_labels(batch) and self._kind_of_model()[1] is None else "examples"

    def _counter_of(self, count: Count) -> Counter:
        counter = Counter(count)
        counter.shifts_labels = self._kind_of_model()[0]
        return counter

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


def has_class_labels(batch: Any) -> bool:
    """Whether the labels are token ids or classes, as against the targets of a regression or of several flags."""
    labels = batch.get("shift_labels", batch.get("labels")) if isinstance(batch, Mapping) else None
    return isinstance(labels, torch.Tensor) and not labels.is_floating_point() and labels.dtype != torch.bool


class TrainerLoss:
    """Weights the losses of one call of `train`."""

    def __init__(self, trainer: Any, report: Callable[[list[Mean]], None]) -> None:
        self.is_in_stock_step = False  # whether the Trainer's own `training_step` has the batch in hand
        self._trainer = trainer
        self._count: TrainerCount = trainer.bucket_count
        self._report = report
        self._users_accumulation = trainer.args.gradient_accumulation_steps
        self._has_token_part = self._count.given == "auto" and trl_trainers.loss_count(trainer) is not None
        self._weights: LossWeights | None = None
        self._in_hand: _InHand | None = None

    @contextmanager
    def weighing(self, batch: Any, loader: Loader[Any], step: StepInfo) -> Iterator[torch.Tensor | None]:
        """Goes around a batch's `training_step`, and gives its `num_items_in_batch`.

        It raises if the loss has gone around the weights.
        """
        if self._weights is None:
            self._weights = LossWeights(None)
            self._weights.counter = self._count.counter(batch)
        counter, accumulation = self._weights.counter, self._trainer.args.gradient_accumulation_steps
        self._count.refuse_unknown(counter, batch, step)
        # The Trainer reports the loss itself, so the weights need not know where a step ends.
        self._weights.begin_batch(batch, [(loader, step)], accumulation=accumulation, ends_step=False)
        # It is counted now, before `compute_loss` can take its labels out.
        counts = [read(count) for count in counter.prepare_parts(batch, len(step.indices))()]
        num_items = self._count.num_items(batch, step, counts[0])
        if step.filler:
            counts = [0.0] * len(counts)
        divided_by = _first_accumulation(loader, accumulation) if self._count.given is None else 1
        self.is_in_stock_step = False
        self._trainer.current_gradient_accumulation_steps = 1  # so that the loss stays this batch's own mean
        with (
            overridden(self._trainer.args, "gradient_accumulation_steps", 1),  # by which a user's own step may divide
            self._token_means() as token_means,
        ):
            in_hand = self._in_hand = _InHand(step, counts, divided_by, token_means)
            try:
                yield num_items
            finally:
                self._in_hand = None
        if not in_hand.backward_passes:
            raise RuntimeError(
                "This trainer's training_step did not call self.accelerator.backward, so its loss was not weighted, "
                "which would favor long examples. Call that in place of loss.backward(), or override compute_loss."
            )

    def _token_means(self) -> AbstractContextManager[list[torch.Tensor]]:
        return trl_trainers.token_means(self._trainer) if self._has_token_part else nullcontext([])

    def backward(self, stock_backward: Callable[..., None], loss: torch.Tensor, **options: Any) -> None:
        """Takes the place of `accelerator.backward`."""
        batch, weights = self._in_hand, self._weights
        assert batch is not None
        assert weights is not None
        if self._users_accumulation > 1 and not self.is_in_stock_step:
            raise RuntimeError(
                "This trainer's training_step does not go through the Trainer's own, so it cannot be told whether its "
                "loss is divided by the accumulation, and gradients could be wrong. Override compute_loss instead."
            )
        if self._has_token_part:
            over_tokens = torch.stack(batch.token_means).sum()
            loss = sum_of_parts(tokens=over_tokens, pairs=loss - over_tokens)
        # A node of its own, so that other uses of `loss` keep their gradient.
        weighted = self._count.as_mean(loss, batch.step).view_as(loss)
        if not batch.backward_passes:
            has_parts = isinstance(weights.counter.count, Mapping)
            means = parts_of(weighted, weights.counter.parts).values() if has_parts else [weighted]
            self._report([(mean.detach(), count) for mean, count in zip(means, batch.counts, strict=True)])
        batch.backward_passes += 1
        if self._count.given is None:
            weighted = weighted / batch.divided_by
        weights.weigh(weighted)
        stock_backward(weighted, **options)


def _first_accumulation(loader: Loader[Any], accumulation: int) -> float:
    """The accumulation that the run began with, shared among the present ranks. Cutting a step does not change it."""
    replicas = loader.membership.ranks()[0]
    size = loader.state.sizing.in_use(replicas)
    return accumulation if size is None else size.accumulation * size.replicas / replicas


@dataclass
class _InHand:
    """The batch that is being trained."""

    step: StepInfo
    counts: list[float]  # for each part of its loss
    divided_by: float  # under count=None, as the Trainer would have divided it
    token_means: list[torch.Tensor]  # the terms of a preference loss that are means over tokens
    backward_passes: int = 0
