"""Runs the Trainer's evaluation loop over one of our loaders, and puts the results back in dataset order."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from itertools import pairwise
from typing import Any

import torch
from transformers import EvalPrediction
from transformers.trainer_pt_utils import nested_numpify
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from accelerate_ext.trainer.batch_checks import check_model_if_packed
from accelerate_ext.trainer.figures import LossSum
from accelerate_ext.trainer.overriding import overridden, uneven_batches
from rankwise.distributed.collectives import gather_objects
from rankwise.loading.fields import IGNORED_LABEL
from rankwise.loading.loader import Loader
from rankwise.loading.loader_collator import marks_borders
from rankwise.loading.pad_collator import PadCollator
from rankwise.progress import print_once
from rankwise.state.position import Position, StepInfo
from rankwise.training.metrics import MetricRollback
from rankwise.training.predictions import Results, map_tensors, split_by_example


class _CannotOrder(Exception):
    """The model's outputs have no row for each example."""


class BucketedEvaluation:
    """One evaluation or prediction.

    The Trainer's loop prepares the model and calls the callbacks. It would gather batches as if they were of one size
    and in order, so each step's results are kept here, and it gets none.
    """

    def __init__(self, trainer: Any, loader: Loader[Any], *, keeps_outputs: bool) -> None:
        args = trainer.args
        self.step: StepInfo | None = None
        self._trainer = trainer
        self._loader = loader
        self._stock_step = trainer.prediction_step
        self._included = list(args.include_for_metrics)
        self._keeps_outputs = keeps_outputs or not args.batch_eval_metrics
        self._results = Results(loader.source.examples)
        self._losses = LossSum(skips_nan=args.logging_nan_inf_filter)
        self._has_loss = self._has_outputs = False
        self._own_examples = 0
        self._batch_metrics: dict[str, Any] = {}

    def run(self, stock_loop: Callable[[Any], Any], *, prefix: str) -> EvalLoopOutput | None:
        """The loop's output, or None if the model's outputs cannot be put in order. Every rank must call."""
        trainer = self._trainer
        self._loader.loop = self
        with ExitStack() as stack:
            stack.enter_context(uneven_batches(trainer, lambda: trainer.bucket_count.evaluated_step))
            stack.enter_context(overridden(trainer, "prediction_step", self._prediction_step))
            stack.enter_context(overridden(trainer.args, "include_for_metrics", []))
            try:
                stock_metrics = stock_loop(self._loader).metrics
            except _CannotOrder:
                print_once(
                    "rankwise: this model's outputs do not have one row for each example, so they could not be put "
                    "back in order. Evaluating in plain batches of per_device_eval_batch_size instead."
                )
                return None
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
        batch = dict(inputs)  # the step may take the labels out of its own
        rollback = MetricRollback()
        if step.filler:
            rollback.begin()
        with overridden(trainer.bucket_count, "evaluated_step", step):
            loss, logits, labels = self._stock_step(model, inputs, *args, **kwargs)
        rollback.take_back()
        self._own_examples += 0 if step.filler else len(step.indices)
        if loss is not None:
            self._add_loss(loss, batch, step)
        if logits is not None and trainer.preprocess_logits_for_metrics is not None:
            logits = trainer.preprocess_logits_for_metrics(logits, labels)
        if logits is not None or labels is not None:
            outputs = {"predictions": _lists_as_fields(logits), "label_ids": _lists_as_fields(labels)}
            if "inputs" in self._included:
                outputs["inputs"] = batch[getattr(trainer.model, "main_input_name", "input_ids")]
            if "loss" in self._included and loss is not None:
                outputs["losses"] = loss.repeat(len(step.indices))
            self._add_outputs({name: value for name, value in outputs.items() if value is not None}, batch, step)
        return None, None, None

    def _add_loss(self, loss: torch.Tensor, batch: Any, step: StepInfo) -> None:
        count = self._trainer.bucket_count
        counter = count.counter(batch)
        terms = len(step.indices) if counter.count is None else counter.prepare(batch, step)()
        self._losses.add(count.as_mean(loss.detach().mean(), step), 0 if step.filler else terms)
        self._has_loss = True

    def _add_outputs(self, outputs: dict[str, Any], batch: Any, step: StepInfo) -> None:
        trainer = self._trainer
        outputs = _unpacked(outputs, batch, len(step.indices))
        if step.number == 1 and not all(gather_objects(_is_by_example(outputs, step))):
            raise _CannotOrder
        if self._keeps_outputs:
            self._results.add(step, outputs)
            self._has_outputs = True
        wants_batches = trainer.args.batch_eval_metrics and trainer.compute_metrics is not None
        if wants_batches and {"predictions", "label_ids"} <= outputs.keys():
            of_all_ranks = Results(None)
            of_all_ranks.add(step, outputs)
            rows = of_all_ranks.in_order()
            joined = _stacked(rows) if rows else map_tensors(lambda tensor: tensor[:0], outputs)
            joined = map_tensors(lambda tensor: tensor.to(trainer.args.device), joined)
            joined["inputs"] = batch if "inputs" in self._included else None  # as the Trainer gives it
            self._batch_metrics = trainer.compute_metrics(EvalPrediction(**joined), compute_result=step.last)

    def _output(self, stock_metrics: dict[str, Any], prefix: str) -> EvalLoopOutput:
        trainer = self._trainer
        arrays = self._arrays() if self._has_outputs else {}
        metrics = self._batch_metrics or {}
        can_compute = {"predictions", "label_ids"} <= arrays.keys() and not trainer.args.batch_eval_metrics
        if can_compute and trainer.compute_metrics is not None:
            metrics = trainer.compute_metrics(EvalPrediction(**arrays))
        metrics = denumpify_detensorize(metrics)
        metrics = {name if name.startswith(f"{prefix}_") else f"{prefix}_{name}": metrics[name] for name in metrics}
        if self._has_loss:
            summed, count = self._losses.take()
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
