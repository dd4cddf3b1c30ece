"""Builds a trainer's loaders from its datasets, its collator and its arguments."""

import copy
from dataclasses import fields, replace
from numbers import Real
from typing import Any

import numpy as np
from accelerate.utils import send_to_device
from torch.utils.data import DataLoader, IterableDataset

from accelerate_ext.prepare import dataloader_ranks
from accelerate_ext.trainer import embeddings
from accelerate_ext.trainer.checkpoints import Choices
from accelerate_ext.trainer.collators import TrainerCollator, collator_for
from accelerate_ext.trainer.groups import group_options, stream_group_options
from accelerate_ext.trainer.lengths import DatasetLengths, MeasuredDataset
from accelerate_ext.trainer.losses import has_class_labels, text_config
from accelerate_ext.trainer.measuring import Collator, Lengths, UnknownInputError
from accelerate_ext.trainer.steps import needs_full_batches, stock_epoch, stock_sampling
from rankwise.loading.bucket_loader import BucketLoader
from rankwise.loading.loader import Loader
from rankwise.loading.stream_loader import StreamBucketLoader
from rankwise.planning import FixedShapes, PlanOptions
from rankwise.planning.arrays import Floats
from rankwise.planning.checks import check_lengths
from rankwise.planning.cost import over_budget, stock_budget
from rankwise.planning.lengths import show
from rankwise.sources.mix import Mix
from rankwise.sources.shards import Shards
from rankwise.sources.workers import Examples, WorkerOptions
from rankwise.takeover import StockEpoch, Takeover, take_over
from rankwise.takeover.collator import probe_collator
from rankwise.takeover.randomness import fixed_randomness
from rankwise.takeover.samplers import Sampling
from rankwise.training.loss_unit import tell_loss_unit

_CUTS = {"split": "all", "truncate": "first"}  # our own values of `oversize`, and what `Pieces` keeps for each

# The options that hold for evaluation too. The others shape optimizer steps, or would drop or repeat examples.
_EVALUATION_OPTIONS = (
    "max_tokens", "quadratic_length", "cost", "max_batch_size", "collate_fn", "num_workers", "pin_memory", "timeout",
    "worker_init_fn", "multiprocessing_context", "prefetch_factor",
)  # fmt: skip

# A transformer layer takes about 24 d^2 operations for each token, and attention 4 d for each pair of tokens.
_QUADRATIC_LENGTH_PER_WIDTH = 6


class Loaders:
    """Makes the loaders of one trainer."""

    def __init__(self, trainer: Any, lengths: Lengths | None, options: dict[str, Any]) -> None:
        self.is_given_dataset = True  # whether the trainer kept the dataset that an array of lengths was made for
        self.choices = Choices()  # for the latest training loader
        self.max_tokens: Any = None  # that loader's, without what it adds for images and the like
        self.has_modalities = False  # whether some training examples lack a kind of input that others have
        self.inputs_per_length: float | None = None  # such as audio samples for each second of the user's lengths
        self._trainer = trainer
        self._lengths = DatasetLengths(trainer, lengths, skips_bad_examples=bool(options.get("skip_bad_examples")))
        self._options = options
        oversize = options.get("oversize")
        self._keep = _CUTS.get(oversize) if isinstance(oversize, str) else None

    def for_training(self, saved: Choices | None = None, lowered_budget: Any = None) -> Takeover:
        """A new loader over the training dataset. `saved` are the choices of the run that is being resumed."""
        trainer = self._trainer
        if trainer.train_dataset is None:
            raise ValueError("There is nothing to train on. Give the trainer train_dataset=.")
        options = {"persistent_workers": trainer.args.dataloader_persistent_workers, **self._common(), **self._options}
        options["collate_fn"] = collator_for(trainer, options.get("collate_fn", trainer.data_collator), generates=False)
        if saved is not None and saved.is_sized_by_budget and options.get("max_tokens") is None:
            raise ValueError(
                "This checkpoint is from version 0.1, which did not save the size of its steps, so the schedule would "
                "change. Give the trainer the max_tokens that the run began with."
            )
        if _is_stream(trainer.train_dataset):
            takeover, first_batch = self._over_stream(options, saved, lowered_budget), None
        else:
            collator = options["collate_fn"]
            data = self._lengths.of_training(collator, is_given_dataset=self.is_given_dataset, cut=self._cut())
            takeover, first_batch = self._over_indexed(data, options, saved, lowered_budget), data.first_batch
        self.max_tokens = options.get("max_tokens")
        takeover.loader.membership.bind(*self._ranks())
        tell_loss_unit(takeover.loader, trainer.bucket_count.counter_in_advance(first_batch))
        return takeover

    def for_evaluation(self, dataset: Any, collator: Collator, *, may_split: bool) -> Loader[Any] | None:
        """A loader with every example once, or None if there is no budget in whose unit the dataset can be sized."""
        if self._options.get("max_tokens") is None:
            return None
        trainer = self._trainer
        options = self._common() | {name: self._options[name] for name in _EVALUATION_OPTIONS if name in self._options}
        generates = getattr(trainer.args, "predict_with_generate", False)
        fitted = collator_for(trainer, options.get("collate_fn", collator), generates=generates)
        options |= {"collate_fn": fitted, "oversize": "alone", "shuffle": False}
        if options.get("quadratic_length") == "auto":
            del options["quadratic_length"]  # only training is timed
        if not _is_stream(dataset):
            loader = self._indexed_for_evaluation(dataset, options, may_split=may_split) if len(dataset) else None
        else:
            loader = self._stream_loader(dataset, options) if self._lengths.can_measure_streams() else None
        if loader is not None:
            loader.membership.bind(*self._ranks())
        return loader

    def _over_indexed(
        self, data: MeasuredDataset, options: dict[str, Any], saved: Choices | None, lowered_budget: Any
    ) -> Takeover:
        trainer, replicas = self._trainer, self._ranks()[0]
        self.inputs_per_length, self.has_modalities = data.inputs_per_length, data.modalities is not None
        sampling = replace(stock_sampling(trainer, data.dataset), shuffle=options.pop("shuffle", True))
        stock = stock_epoch(trainer, sampling, replicas)
        options |= group_options(trainer, data, options, stock.batch_size, is_given_dataset=self.is_given_dataset)
        notes = self._settle_sizes(options, stock, data.lengths)
        _refuse_unshaped(data, options)
        self._settle_choices(data, options, saved)
        _lower_budget(options, lowered_budget)
        if saved is not None and saved.is_sized_by_budget:
            return Takeover(BucketLoader(data.dataset, data.lengths, **_with_packing(data, options)), None)
        workers = {field.name: options.pop(field.name) for field in fields(WorkerOptions) if field.name in options}
        dataloader = DataLoader(data.dataset, collate_fn=options.pop("collate_fn"), **workers)
        takeover = take_over(dataloader, data.lengths, sampling, stock, replicas=replicas, **options)
        takeover.notes += notes
        if data.sequences_per_example and len(data.lengths) > 1 and not np.ptp(data.lengths, axis=0).any():
            takeover.padding = replace(takeover.padding, follows_lengths=False)  # what is padded already is not seen
            takeover.notes.append(
                f"Every example has {show(data.lengths[0])} tokens as it is collated, so no padding can be saved. "
                "If that includes padding, as from padding='max_length', pad each batch to its own longest instead."
            )
        return takeover

    def _over_stream(self, options: dict[str, Any], saved: Choices | None, lowered_budget: Any) -> Takeover:
        trainer = self._trainer
        if self._keep is not None:
            raise ValueError(
                f"oversize={options['oversize']!r} needs a dataset that can be read by index. Cut a stream's "
                "documents as they are read, as with dataset.map(..., batched=True)."
            )
        stock = stock_epoch(trainer, Sampling(trainer.args.train_batch_size, False, examples=None), self._ranks()[0])
        notes = self._settle_sizes(options, stock, lengths=None)
        _lower_budget(options, lowered_budget)
        keeps_steps = options.get("step_tokens") is None and not (saved is not None and saved.is_sized_by_budget)
        if keeps_steps:
            options["batch_size"] = stock.batch_size
        self.has_modalities = self._lengths.model_takes_media()
        knows_memory = self._lengths.are_measured and not self.has_modalities
        if keeps_steps and not knows_memory and options.get("max_tokens") is None:
            options.setdefault("max_batch_size", stock.batch_size)  # with no more rows than before, any batch fits
        loader = self._stream_loader(trainer.train_dataset, options)
        return Takeover(loader, stock if keeps_steps else None, notes=notes)

    def _settle_sizes(self, options: dict[str, Any], stock: StockEpoch, lengths: Floats | None) -> list[str]:
        """Adds the limits that the loss and the training arguments put on a batch, and gives what to say of them."""
        if "batch_size" in self._options:
            raise ValueError(
                f"bucketing has batch_size={options['batch_size']}, but the training arguments say how large a batch "
                "is. Set per_device_train_batch_size there instead."
            )
        notes = []
        has_full_batches = needs_full_batches(self._trainer) and "max_batch_size" not in options
        if has_full_batches:
            options["max_batch_size"] = stock.batch_size
            notes.append("The loss compares the examples of a batch, so batches are full and are never cut.")
        if has_full_batches and embeddings.limits_its_own_memory(self._trainer) and options.pop("max_tokens", None):
            notes.append("The cached loss limits memory by its mini_batch_size, in place of max_tokens.")
        if has_full_batches and lengths is not None:
            _check_full_batches_fit(lengths, stock.batch_size, options.get("max_tokens"))
        if options.get("step_tokens") is None:
            return notes
        if has_full_batches or (lengths is None and options.get("max_tokens") is None):
            options["batch_size"] = stock.batch_size  # it then sizes only the batches
        elif lengths is not None and options.get("max_tokens") is None:
            stock_batches = PlanOptions(batch_size=stock.batch_size, cost=options.get("cost"))
            options["max_tokens"] = stock_budget(lengths, stock_batches)
        return notes

    def _settle_choices(self, data: MeasuredDataset, options: dict[str, Any], saved: Choices | None) -> None:
        """Adds the model's `quadratic_length`, or what the run that is being resumed chose."""
        if self._keep is not None:
            options["oversize"] = "error" if isinstance(options.get("buckets"), FixedShapes) else "alone"
        from_model = None if options.get("cost") else self._quadratic_length(data)
        self.choices = Choices(from_model) if saved is None else replace(saved, is_sized_by_budget=False)
        options.setdefault("quadratic_length", self.choices.quadratic_length)
        if self.choices.steps_count_attention and isinstance(options["quadratic_length"], Real):
            _count_attention(data, options)

    def _indexed_for_evaluation(self, dataset: Any, options: dict[str, Any], *, may_split: bool) -> Loader[Any] | None:
        cut = self._cut() if may_split or self._keep == "first" else None
        try:
            data = self._lengths.of_evaluation(
                dataset, options["collate_fn"], is_given_dataset=self.is_given_dataset, cut=cut
            )
        except UnknownInputError:
            return None
        if data.lengths.ndim < 1 + np.ndim(options["max_tokens"]):
            options["max_tokens"] = options["max_tokens"][0]  # the second side is the labels, which these lack
        shapes = self._options.get("buckets")
        if isinstance(shapes, FixedShapes) and data.lengths.ndim == 1:
            limits = PlanOptions(
                options["max_tokens"], quadratic_length=options.get("quadratic_length"), buckets=shapes
            )
            if not over_budget(data.lengths, limits).any() and has_class_labels(data.first_batch):
                options |= {"buckets": shapes, "oversize": "error"}
        if data.modalities is not None:
            options |= {"groups": data.modalities, "sync_groups": True}
        _refuse_unshaped(data, options)
        return BucketLoader(data.dataset, data.lengths, **_with_packing(data, options))

    def _common(self) -> dict[str, Any]:
        args = self._trainer.args
        return {
            "seed": args.seed if args.data_seed is None else args.data_seed,
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory and args.device.type != "cpu",
            "prefetch_factor": args.dataloader_prefetch_factor,
            "multiprocessing_context": getattr(args, "dataloader_multiprocessing_context", None),  # not in 5.6
        }

    def _cut(self) -> tuple[Any, int] | None:
        """What to keep of a long document, and the length of the longest piece."""
        if self._keep is None:
            return None
        context = getattr(text_config(self._trainer), "max_position_embeddings", None)
        limits = [np.min(limit) for limit in (self._options.get("max_tokens"), context) if limit is not None]
        if not limits:
            raise ValueError(
                f"oversize={self._options['oversize']!r} has no length to cut at, as the model's configuration has no "
                "max_position_embeddings. Give the trainer max_tokens=."
            )
        quadratic, budget = self._options.get("quadratic_length"), self._options.get("max_tokens")
        if isinstance(quadratic, Real) and budget is not None:
            # The n at which n + n*n/q reaches the budget, which evaluation's batches must fit.
            limits.append(quadratic / 2 * (np.sqrt(1 + 4 * np.min(budget) / quadratic) - 1))
        return self._keep, int(min(limits))

    def _quadratic_length(self, data: MeasuredDataset) -> float | None:
        """The length at which attention costs as much as the rest of the model, if its configuration tells."""
        config = text_config(self._trainer)
        width = getattr(config, "hidden_size", None)
        if not (data.sequences_per_example and isinstance(width, int) and hasattr(config, "num_attention_heads")):
            return None
        return float(_QUADRATIC_LENGTH_PER_WIDTH * width * data.sequences_per_example)

    def _stream_loader(self, dataset: Any, options: dict[str, Any]) -> Loader[Any]:
        collator: TrainerCollator = options["collate_fn"]
        options.setdefault("packed", collator.is_known_to_flatten())
        sources = dataset.sources.values() if isinstance(dataset, Mix) else [dataset]
        if not all(isinstance(source, Shards) for source in sources):
            options.setdefault("sharded", False)  # as the Trainer takes a stream to be the whole data on every rank
        takes_media = self._lengths.model_takes_media()
        options |= stream_group_options(options, self._lengths.collated_length(collator) if takes_media else None)
        return StreamBucketLoader(dataset, length=self._lengths.of_stream(collator), **options)

    def _ranks(self) -> tuple[int, int]:
        """The number of dataloader ranks, and this process's."""
        accelerator = self._trainer.accelerator
        replicas, rank = dataloader_ranks(accelerator)
        parts = self._trainer.get_tp_size()
        if parts > 1 and replicas == accelerator.num_processes:  # the model was split without the Accelerator
            return replicas // parts, rank // parts
        return replicas, rank


def _check_full_batches_fit(lengths: Floats, batch_size: int, max_tokens: Any) -> None:
    needed = batch_size * (lengths.max(axis=0) if np.ndim(max_tokens) else lengths.max(axis=0).sum())
    if max_tokens is not None and np.any(needed > max_tokens):
        raise ValueError(
            f"This loss compares the examples of a batch, so batches of {batch_size} are never cut, and they can need "
            f"{show(needed)} tokens, which is over max_tokens={show(max_tokens)}. Leave max_tokens out, lower "
            "per_device_train_batch_size, or use a cached loss."
        )


def _lower_budget(options: dict[str, Any], budget: Any) -> None:
    if budget is not None:
        options |= {"max_tokens": budget, "keep_step_size": True}
        if options.get("buckets") is None and options.get("oversize") != "drop":
            options["oversize"] = "alone"


def _count_attention(data: MeasuredDataset, options: dict[str, Any]) -> None:
    """Keeps the steps of a run that version 0.2 began, in whose budgets an example counted n + n*n/q."""
    if options.get("step_tokens") is not None:
        costs = data.lengths + data.lengths**2 / options["quadratic_length"]
        axis = 0 if np.ndim(options["step_tokens"]) else None
        options["step_tokens"] = np.multiply(options["step_tokens"], data.lengths.sum(axis) / costs.sum(axis)).tolist()
    elif options.get("oversize", "error") == "error" and options.get("buckets") is None:
        # What is too long is judged by the lengths alone. Attention only ever gave an example a batch of its own.
        check_lengths(data.lengths, PlanOptions(options.get("max_tokens"), batch_size=1))
        options["oversize"] = "alone"


def _with_packing(data: MeasuredDataset, options: dict[str, Any]) -> dict[str, Any]:
    """The options, with a budget for the summed length if the collator packs."""
    packs = options.get("buckets") is None and probe_collator(data.dataset, data.lengths, options["collate_fn"]).packs
    return {"packed": packs, **options}


def _refuse_unshaped(data: MeasuredDataset, options: dict[str, Any]) -> None:
    if not isinstance(options.get("buckets"), FixedShapes):
        return
    with fixed_randomness():
        examples = [copy.deepcopy(data.first_example) for _ in range(2)]  # a collator may change them
        batch = options["collate_fn"](Examples(examples, (3, int(data.lengths[0]) + 1), data.lengths[[0, 0]]))
    if len(batch.get("input_ids", range(3))) != 3:
        raise ValueError(
            "This trainer's collator does not pad to the shapes of FixedShapes, so there would be more shapes than "
            "you asked for. Give the trainer data_collator=PadCollator()."
        )


def to_device(trainer: Any, batch: Any) -> Any:
    """Moves a batch as the Trainer's own loaders do."""
    accelerator = trainer.accelerator
    return send_to_device(batch, accelerator.device, non_blocking=accelerator.dataloader_config.non_blocking)


def _is_stream(dataset: Any) -> bool:
    if isinstance(dataset, Mix):
        return dataset.lengths is None
    is_lazy = getattr(dataset, "is_lazy", False) is True  # as a Lhotse manifest says of itself
    return is_lazy or isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")
