"""Builds a trainer's loaders from its datasets, its collator and its arguments."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from accelerate.utils import send_to_device
from torch.utils.data import IterableDataset

from accelerate_ext.prepare import dataloader_ranks
from accelerate_ext.trainer.collators import TrainerCollator, collator_for
from accelerate_ext.trainer.lengths import DatasetLengths, MeasuredDataset
from accelerate_ext.trainer.losses import bare_model
from accelerate_ext.trainer.measuring import Collator, Lengths, UnknownInputError, fixed_randomness, flattens
from rankwise.loading.bucket_loader import BucketLoader
from rankwise.loading.loader import Loader
from rankwise.loading.stream_loader import StreamBucketLoader
from rankwise.planning import FixedShapes, PlanOptions
from rankwise.planning.cost import over_budget
from rankwise.planning.planner import check_lengths
from rankwise.sources.mix import Mix
from rankwise.sources.shards import Shards
from rankwise.sources.workers import Examples

_CUTS = {"split": "all", "truncate": "first"}  # our own values of `oversize`, and what `Pieces` keeps for each

_LIMITS = ("max_tokens", "quadratic_length", "oversize", "buckets")  # the options that say what is too long

# The options that hold for evaluation too. The others shape optimizer steps, or would drop or repeat examples.
_EVALUATION_OPTIONS = (
    "max_tokens", "packed", "quadratic_length", "max_batch_size", "collate_fn", "num_workers", "pin_memory", "timeout",
    "worker_init_fn", "multiprocessing_context", "prefetch_factor",
)  # fmt: skip

# A transformer layer takes about 24 d^2 operations for each token, and attention 4 d for each pair of tokens.
_QUADRATIC_LENGTH_PER_WIDTH = 6


class Loaders:
    """Makes the loaders of one trainer."""

    def __init__(self, trainer: Any, lengths: Lengths | None, options: dict[str, Any]) -> None:
        self.is_given_dataset = True  # whether the trainer kept the dataset that an array of lengths was made for
        self.choices: dict[str, Any] = {}  # what was chosen for the latest training loader, which a resume keeps
        self.inputs_per_length: float | None = None  # such as audio samples for each second of the user's lengths
        self._trainer = trainer
        self._lengths = DatasetLengths(trainer, lengths, skips_bad_examples=bool(options.get("skip_bad_examples")))
        self._options = options
        oversize = options.get("oversize")
        self._keep = _CUTS.get(oversize) if isinstance(oversize, str) else None

    def for_training(self, choices: Mapping[str, Any] | None = None, lowered_budget: Any = None) -> Loader[Any]:
        """A new loader over the training dataset. `choices` are those of the run that is being resumed."""
        trainer = self._trainer
        if trainer.train_dataset is None:
            raise ValueError("There is nothing to train on. Give the trainer train_dataset=.")
        options = {"persistent_workers": trainer.args.dataloader_persistent_workers, **self._common(), **self._options}
        collator = collator_for(trainer, options.get("collate_fn", trainer.data_collator), generates=False)
        options["collate_fn"] = collator
        if _is_stream(trainer.train_dataset):
            make = partial(self._stream_loader, trainer.train_dataset, collator)
            if self._keep is not None:
                raise ValueError(
                    f"oversize={options['oversize']!r} needs a dataset that can be read by index. Cut a stream's "
                    "documents as they are read, as with dataset.map(..., batched=True)."
                )
        else:
            data = self._lengths.of_training(collator, is_given_dataset=self.is_given_dataset, cut=self._cut())
            make = partial(self._indexed_loader, data)
            self.inputs_per_length = data.inputs_per_length
            self._settle_packing(data, collator, options)
            self._settle_costs(data, options, saved_choices=choices or {})
        if lowered_budget is not None:
            options |= {"max_tokens": lowered_budget, "keep_step_size": True}
            if options.get("buckets") is None and options.get("oversize") != "drop":
                options["oversize"] = "alone"
        return make(options)

    def for_evaluation(self, dataset: Any, collator: Collator, *, may_split: bool) -> Loader[Any] | None:
        """A loader with every example once, or None if the dataset cannot be sized in the unit of the budget."""
        trainer = self._trainer
        options = self._common() | {name: self._options[name] for name in _EVALUATION_OPTIONS if name in self._options}
        generates = getattr(trainer.args, "predict_with_generate", False)
        fitted = collator_for(trainer, options.get("collate_fn", collator), generates=generates)
        options |= {"collate_fn": fitted, "oversize": "alone", "shuffle": False}
        options.pop("packed", None)  # evaluation may have another collator than training
        if _is_stream(dataset):
            return self._stream_loader(dataset, fitted, options) if self._lengths.can_measure_streams() else None
        if not len(dataset):
            return None
        try:
            cut = self._cut() if may_split or self._keep == "first" else None
            data = self._lengths.of_evaluation(dataset, fitted, is_given_dataset=self.is_given_dataset, cut=cut)
        except UnknownInputError:
            return None
        if data.lengths.ndim < 1 + np.ndim(options["max_tokens"]):
            options["max_tokens"] = options["max_tokens"][0]  # the second side is the labels, which these lack
        shapes = self._options.get("buckets")
        if isinstance(shapes, FixedShapes) and data.lengths.ndim == 1:
            limits = PlanOptions(
                options["max_tokens"], quadratic_length=options.get("quadratic_length"), buckets=shapes
            )
            if not over_budget(data.lengths, limits).any() and data.has_class_labels:
                options |= {"buckets": shapes, "oversize": "error"}
        self._settle_packing(data, fitted, options)
        return self._indexed_loader(data, options)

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
        budget = float(np.min(self._options["max_tokens"]))
        quadratic = self._options.get("quadratic_length")
        if quadratic is not None:  # the n at which n + n*n/q reaches the budget
            budget = quadratic / 2 * (np.sqrt(1 + 4 * budget / quadratic) - 1)
        context = getattr(self._text_config(), "max_position_embeddings", None) or budget
        return self._keep, int(min(budget, context))

    def _text_config(self) -> Any:
        config: Any = getattr(bare_model(self._trainer), "config", None)
        return config.get_text_config() if hasattr(config, "get_text_config") else None

    def _quadratic_length(self, data: MeasuredDataset) -> float | None:
        """The length at which attention costs as much as the rest of the model, if its configuration tells."""
        config = self._text_config()
        width = getattr(config, "hidden_size", None)
        if not (data.sequences_per_example and isinstance(width, int) and hasattr(config, "num_attention_heads")):
            return None
        return float(_QUADRATIC_LENGTH_PER_WIDTH * width * data.sequences_per_example)

    def _settle_packing(self, data: MeasuredDataset, collator: TrainerCollator, options: dict[str, Any]) -> None:
        """Budgets for the summed length if the collator packs, and refuses one that ignores a fixed shape."""
        with fixed_randomness():
            examples = [copy.deepcopy(data.first_example) for _ in range(2)]  # a collator may change them
            if options.get("buckets") is None and not np.ndim(options["max_tokens"]):
                options.setdefault("packed", flattens(collator, examples))
            if isinstance(options.get("buckets"), FixedShapes):
                batch = collator(Examples(examples, (3, int(data.lengths[0]) + 1), data.lengths[[0, 0]]))
                if len(batch.get("input_ids", range(3))) != 3:
                    raise ValueError(
                        "This trainer's collator does not pad to the shapes of FixedShapes, so there would be more "
                        "shapes than you asked for. Give the trainer data_collator=PadCollator()."
                    )

    def _settle_costs(
        self, data: MeasuredDataset, options: dict[str, Any], *, saved_choices: Mapping[str, Any]
    ) -> None:
        """Adds the model's `quadratic_length`, in such a way that it makes no example too long."""
        if self._keep is not None:
            options["oversize"] = "error" if isinstance(options.get("buckets"), FixedShapes) else "alone"
        # What is too long is judged by the user's own options. Ours only ever give an example a batch of its own.
        limits = {name: options[name] for name in _LIMITS if name in options}
        check_lengths(data.lengths, PlanOptions(**limits))
        may_go_alone = options.get("oversize") != "drop" and options.get("buckets") is None
        if may_go_alone:
            options["oversize"] = "alone"
        if "quadratic_length" not in options:
            from_model = self._quadratic_length(data) if may_go_alone else None
            self.choices = {"quadratic_length": saved_choices.get("quadratic_length", from_model)}
            options |= self.choices

    def _indexed_loader(self, data: MeasuredDataset, options: dict[str, Any]) -> Loader[Any]:
        return self._bound(BucketLoader(data.dataset, data.lengths, **options))

    def _stream_loader(self, dataset: Any, collator: TrainerCollator, options: dict[str, Any]) -> Loader[Any]:
        options.setdefault("packed", collator.is_known_to_flatten())
        sources = dataset.sources.values() if isinstance(dataset, Mix) else [dataset]
        if not all(isinstance(source, Shards) for source in sources):
            options.setdefault("sharded", False)  # as the Trainer takes a stream to be the whole data on every rank
        length = self._lengths.of_stream(collator)
        return self._bound(StreamBucketLoader(dataset, length=length, **options))

    def _bound(self, loader: Loader[Any]) -> Loader[Any]:
        accelerator = self._trainer.accelerator
        ranks = dataloader_ranks(accelerator)
        parts = self._trainer.get_tp_size()
        if parts > 1 and ranks[0] == accelerator.num_processes:  # the model was split without the Accelerator
            ranks = ranks[0] // parts, ranks[1] // parts
        loader.membership.bind(*ranks)
        return loader


def to_device(trainer: Any, batch: Any) -> Any:
    """Moves a batch as the Trainer's own loaders do."""
    accelerator = trainer.accelerator
    return send_to_device(batch, accelerator.device, non_blocking=accelerator.dataloader_config.non_blocking)


def _is_stream(dataset: Any) -> bool:
    if isinstance(dataset, Mix):
        return dataset.lengths is None
    is_lazy = getattr(dataset, "is_lazy", False) is True  # as a Lhotse manifest says of itself
    return is_lazy or isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__")
