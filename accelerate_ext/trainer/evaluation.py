"""Runs the Trainer's evaluation loop over one of our loaders, and puts the results back in dataset order."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from itertools import pairwise
from typing import Any

import torch
from transformers import EvalPrediction, Seq2SeqTrainer, Trainer
from transformers.trainer_pt_utils import nested_numpify
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from accelerate_ext.trainer import internals
from accelerate_ext.trainer.batch_checks import check_model_if_packed
from accelerate_ext.trainer.figures import LossSum
from accelerate_ext.trainer.losses import bare_model, text_config
from accelerate_ext.trainer.overriding import overridden, uneven_batch
from accelerate_ext.trainer.steps import needs_full_batches
from accelerate_ext.trainer.trl_figures import TrlFigures
from accelerate_ext.trainer.trl_trainers import is_from_trl
from rankwise.distributed.collectives import gather_objects
from rankwise.hooks.metrics import MetricRollback
from rankwise.loading.fields import IGNORED_LABEL
from rankwise.loading.loader import Loader
from rankwise.loading.loader_collator import marks_borders
from rankwise.loading.pad_collator import PadCollator
from rankwise.progress import print_once
from rankwise.state.position import Position, StepInfo
from rankwise.training.counts import read
from rankwise.training.predictions import Results, map_tensors, split_by_example

_MAKERS_OF_FIGURES = {"compute_loss", "prediction_step"}


class _NeedsPlainBatches(Exception):
    """The first batch has shown that the results would be wrong. The message says why."""


def knows_its_figures(trainer: Any) -> bool:
    """Whether all that this trainer's evaluation reports can be made a true mean, or is made from all rows at once."""
    args = trainer.args
    makers = [parent for parent in type(trainer).__mro__ if _MAKERS_OF_FIGURES & vars(parent).keys()]
    has_known_steps = all(map(_is_known, makers)) and not _MAKERS_OF_FIGURES & vars(trainer).keys()
    shows_batches = args.batch_eval_metrics or "loss" in args.include_for_metrics
    # A loss that transformers did not write could be a mean over anything.
    model_class = next(parent for parent in type(bare_model(trainer)).__mro__ if "forward" in vars(parent))
    has_stock_loss = model_class.__module__.startswith("transformers.") and trainer.compute_loss_func is None
    count = trainer.bucket_count.given
    has_known_loss = has_stock_loss if count == "auto" else count is not None and not isinstance(count, Mapping)
    needs_own_batches = shows_batches or _loss_goes_by_batch(trainer) or internals.has_own_eval_sampler(trainer)
    return has_known_steps and has_known_loss and not needs_own_batches


def _loss_goes_by_batch(trainer: Any) -> bool:
    """Whether the loss depends on which examples share a batch, as a contrastive one or the balance of experts does."""
    gives_routes = getattr(text_config(trainer), "output_router_logits", False)
    return gives_routes or getattr(trainer, "aux_loss_enabled", False) or needs_full_batches(trainer)


def _is_known(trainer_class: type) -> bool:
    is_sft = is_from_trl(trainer_class) and trainer_class.__name__ == "SFTTrainer"
    return is_sft or trainer_class in (Trainer, Seq2SeqTrainer)


class BucketedEvaluation:
    """One evaluation or prediction.

    The Trainer's loop prepares the model and calls the callbacks. It would gather batches as if they were of one size
    and in order, so each step's results are kept here, and it gets none.
    """

    def __init__(self, trainer: Any, loader: Loader[Any]) -> None:
        self.step: StepInfo | None = None
        self._trainer = trainer
        self._loader = loader
        self._stock_step = trainer.prediction_step
        self._keeps_inputs = "inputs" in trainer.args.include_for_metrics
        self._results = Results(loader.source.examples)
        self._losses = LossSum(skips_nan=trainer.args.logging_nan_inf_filter)
        self._trl_figures = TrlFigures(trainer, "eval")
        self._has_loss = self._has_outputs = False
        self._own_examples = 0

    def run(self, stock_loop: Callable[[Any], Any], *, prefix: str) -> EvalLoopOutput | None:
        """The loop's output, or None if it takes the Trainer's own batches to get that right. Every rank must call."""
        trainer = self._trainer
        self._loader.loop = self
        with (
            overridden(trainer, "prediction_step", self._prediction_step),
            overridden(trainer.args, "include_for_metrics", []),
        ):
            try:
                stock_metrics = stock_loop(self._loader).metrics
            except _NeedsPlainBatches as reason:
                print_once(f"rankwise: {reason} Evaluating in plain batches of per_device_eval_batch_size instead.")
                self._trl_figures.forget()
                return None
        self._trl_figures.correct()
        return self._output(stock_metrics, prefix)

    def batches(self) -> Iterator[Any]:
        """One pass, for the loader."""
        with closing(self._loader.read(Position(0), evaluation=True)) as batches:
            for step, batch in batches:
                self.step = step
                yield batch

    def forget_batches(self) -> None:
        """No batch is read ahead."""

    def _prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> tuple[None, None, None]:
        trainer, step = self._trainer, self.step
        assert step is not None
        if step.number == 1:
            check_model_if_packed(trainer, model, self._loader, inputs)
            if any(gather_objects(trainer.bucket_count.has_several_losses(inputs))):
                raise _NeedsPlainBatches("this model's loss has several parts, which are means over different things.")
        batch = dict(inputs)  # the step may take the labels out of its own
        rollback = MetricRollback()
        if step.filler:
            rollback.begin()
        with (
            overridden(trainer.bucket_count, "evaluated_step", step),
            uneven_batch(trainer, step) as gather,
            self._trl_figures.recording(batch, step, gather),
        ):
            loss, logits, labels = self._stock_step(model, inputs, *args, **kwargs)
        rollback.take_back()
        self._own_examples += 0 if step.filler else len(step.indices)
        if loss is not None:
            self._add_loss(loss, batch, step)
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        if logits is not None or labels is not None:
            outputs = {"predictions": _lists_as_fields(logits), "label_ids": _lists_as_fields(labels)}
            if self._keeps_inputs:
                outputs["inputs"] = batch[getattr(trainer.model, "main_input_name", "input_ids")]
            self._add_outputs({name: value for name, value in outputs.items() if value is not None}, batch, step)
        return None, None, None

    def _add_loss(self, loss: torch.Tensor, batch: Any, step: StepInfo) -> None:
        count = self._trainer.bucket_count
        counter = count.counter(batch)
        terms = len(step.indices) if counter.count is None else read(counter.prepare(batch, step)())
        self._losses.add([(count.as_mean(loss.detach().mean(), step), 0 if step.filler else terms)])
        self._has_loss = True

    def _add_outputs(self, outputs: dict[str, Any], batch: Any, step: StepInfo) -> None:
        outputs = _unpacked(outputs, batch, len(step.indices))
        if step.number == 1 and not all(gather_objects(_is_by_example(outputs, step))):
            raise _NeedsPlainBatches(
                "this model's outputs do not have one row for each example, so they could not be put back in order."
            )
        self._results.add(step, outputs)
        self._has_outputs = True

    def _output(self, stock_metrics: dict[str, Any], prefix: str) -> EvalLoopOutput:
        trainer = self._trainer
        arrays = self._arrays() if self._has_outputs else {}
        can_compute = {"predictions", "label_ids"} <= arrays.keys() and trainer.compute_metrics is not None
        metrics = trainer.compute_metrics(EvalPrediction(**arrays)) if can_compute else {}
        metrics = denumpify_detensorize(metrics)
        metrics = {name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": metrics[name] for name in metrics}
        if self._has_loss:
            ((summed, count),) = self._losses.take().tolist()
            metrics[f"{prefix}_loss"] = summed / count if count else float("nan")
        copies = trainer.accelerator.num_processes // self._loader.membership.ranks()[0]
        examples = sum(gather_objects(self._own_examples)) // copies
        return EvalLoopOutput(arrays.get("predictions"), arrays.get("label_ids"), metrics | stock_metrics, examples)

    def _arrays(self) -> dict[str, Any]:
        rows = self._results.in_order()
        if self._trainer.args.eval_do_concat_batches:
            return nested_numpify(_stacked(rows))
        singles = [nested_numpify(_stacked([row])) for row in rows]  # batches of one keep the dataset's order
        return {name: [single[name] for single in singles] for name in singles[0]}


def _stacked(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """The examples' results as arrays, padded with -100 as the Trainer pads them."""
    return PadCollator(pad=IGNORED_LABEL)(rows)


def _lists_as_fields(value: Any) -> Any:
    """To the Trainer a list holds fields, where for `Results` it would hold rows."""
    if isinstance(value, (list, tuple)) and all(isinstance(part, (torch.Tensor, list, tuple)) for part in value):
        return tuple(map(_lists_as_fields, value)) or None
    if isinstance(value, Mapping):
        return {key: _lists_as_fields(part) for key, part in value.items()} or None
    return value


def _unpacked(outputs: dict[str, Any], batch: Any, examples: int) -> dict[str, Any]:
    """Cuts the outputs of a packed row into a list with an entry for each example."""
    if not marks_borders(batch) or len(batch["input_ids"]) > 1 or examples == 1:
        return outputs
    positions = batch["position_ids"][0]
    bounds = [*torch.nonzero(positions == positions[0]).flatten().tolist(), len(positions)]
    if len(bounds) - 1 not in (examples, examples + 1):  # padding may follow the last example
        return outputs

    def cut(tensor: torch.Tensor) -> Any:
        if tensor.shape[:2] != (1, len(positions)):
            return tensor
        return [tensor[0, start:stop] for start, stop in pairwise(bounds[: examples + 1])]

    return map_tensors(cut, outputs)


def _is_by_example(outputs: dict[str, Any], step: StepInfo) -> bool:
    try:
        _stacked(split_by_example(outputs, len(step.indices), step.rows)[:1])
    except ValueError:
        return False
    return True
