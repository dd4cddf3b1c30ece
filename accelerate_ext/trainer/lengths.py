"""Decides where the lengths of a trainer's datasets come from: the user's `lengths`, or measuring."""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from accelerate_ext.trainer import internals, measuring
from accelerate_ext.trainer.collators import TrainerCollator, collator_for, removes_columns
from accelerate_ext.trainer.embeddings import as_one_dataset
from accelerate_ext.trainer.losses import bare_model
from accelerate_ext.trainer.measuring import CollatedLength, ColumnLength, Lengths, UnknownInputError
from rankwise.planning import as_lengths
from rankwise.planning.arrays import Floats, Ints
from rankwise.progress import print_once
from rankwise.sources.mix import Mix
from rankwise.sources.pieces import Pieces
from rankwise.sources.workers import Examples
from rankwise.takeover.randomness import fixed_randomness

Cut = tuple[Literal["all", "first"], int]  # what to keep of a long document, and the length of the longest piece

_SAMPLE = 32  # examples on which the user's lengths are compared with the collator's
_MEDIA_ARGUMENTS = ("pixel_values", "image", "video", "audio", "input_features", "input_values")


@dataclass(frozen=True)
class MeasuredDataset:
    """A dataset that is ready for a loader."""

    dataset: Any
    lengths: Floats
    first_example: Any  # to try the collator on
    first_batch: Any  # of that example alone
    inputs_per_length: float | None  # the tokens or frames for each unit of the lengths, where that is known
    sequences_per_example: int  # of tokens, as two for a pair; 0 unless the lengths count tokens
    modalities: Ints | None = None  # a label for each example, if some lack a kind of input that others have


class DatasetLengths:
    """Finds the lengths of one trainer's datasets, and measures each of its own datasets only once."""

    def __init__(self, trainer: Any, given: Lengths | None, *, skips_bad_examples: bool) -> None:
        self._skips_bad_examples = skips_bad_examples
        self._trainer = trainer
        self._given = given
        self._is_array = not (given is None or isinstance(given, str) or callable(given))
        self._known: dict[Any, tuple[Any, MeasuredDataset]] = {}

    def of_training(self, collator: TrainerCollator, *, is_given_dataset: bool, cut: Cut | None) -> MeasuredDataset:
        """The training dataset with its lengths."""

        def find() -> MeasuredDataset:
            dataset = as_one_dataset(self._trainer.train_dataset)
            if not self._is_array:
                return self._measured(dataset, collator, self._by_row(dataset), cut)
            given = as_lengths(self._given)
            if is_given_dataset or self._still_match(given, self._readable(dataset), collator):
                return self._measured(dataset, collator, given, cut)
            print_once(
                "rankwise: the trainer has changed its dataset since `lengths` was made, so it is measured anew."
            )
            return self._measured(dataset, collator, None, cut)

        return self._remembered("training", self._trainer.train_dataset, find)

    def of_evaluation(
        self, dataset: Any, collator: TrainerCollator, *, is_given_dataset: bool, cut: Cut | None
    ) -> MeasuredDataset:
        """Another dataset with its lengths, in the unit of the training lengths."""

        def find() -> MeasuredDataset:
            try:
                by_row = self._by_row(dataset)
            except (KeyError, ValueError):  # rows to predict on may lack what the user's lengths are made from
                by_row = None
            data = self._measured(dataset, collator, by_row, cut)
            if by_row is not None or self._given is None or data.sequences_per_example:
                return data
            scale = None
            if self._trainer.train_dataset is not None:
                training_collator = collator_for(self._trainer, self._trainer.data_collator, generates=False)
                scale = self.of_training(
                    training_collator, is_given_dataset=is_given_dataset, cut=cut
                ).inputs_per_length
            if scale is None:
                raise UnknownInputError
            return replace(data, lengths=data.lengths.reshape(len(data.lengths), -1)[:, 0] / scale)

        own = self._trainer.eval_dataset
        is_own = any(dataset is one for one in (own.values() if isinstance(own, Mapping) else [own]))
        return self._remembered((id(dataset), cut), dataset, find) if is_own else find()

    def model_takes_media(self) -> bool:
        """Whether the model takes images or sounds beside its tokens."""
        names = inspect.signature(bare_model(self._trainer).forward).parameters
        return "input_ids" in names and any(word in name for name in names for word in _MEDIA_ARGUMENTS)

    @property
    def are_measured(self) -> bool:
        """Whether the lengths are those of collated examples, and so hold all that the collator adds."""
        return self._given is None

    def can_measure_streams(self) -> bool:
        """Whether a stream's examples can be measured in the unit of the budget."""
        return not self._is_array

    def of_stream(self, collator: TrainerCollator) -> Callable[[Any], Any]:
        """The function that measures a stream's examples."""
        if self._is_array:
            raise TypeError(
                "An array of lengths cannot be matched to the examples of a stream. Leave lengths out, or give a "
                "column's name or a function of an example."
            )
        if isinstance(self._given, str):
            return ColumnLength(self._given)
        return self._given if callable(self._given) else self.collated_length(collator)

    def collated_length(self, collator: TrainerCollator) -> CollatedLength:
        """The function that measures an example as this collator makes it."""
        config = getattr(bare_model(self._trainer), "config", None)
        return CollatedLength(collator, has_decoder=bool(getattr(config, "is_encoder_decoder", False)))

    def _remembered(self, key: Any, dataset: Any, find: Callable[[], MeasuredDataset]) -> MeasuredDataset:
        known, version = self._known.get(key), (id(dataset), len(dataset), id(self._trainer.data_collator))
        if known is None or known[0][1] != version:
            self._known[key] = (dataset, version), find()  # the dataset is kept so that its id stays its own
        return self._known[key][1]

    def _by_row(self, dataset: Any) -> Floats | None:
        """The lengths by the user's column or function, or those that come with a dataset of ours."""
        if isinstance(dataset, (Mix, Pieces)):
            return as_lengths(dataset.lengths)
        if isinstance(self._given, str):
            return measuring.column_lengths(dataset, self._given)
        if callable(self._given):
            return measuring.apply_to_rows(self._to_measure(dataset), self._given, range(len(dataset)))
        return None

    def _to_measure(self, dataset: Any) -> Any:
        return measuring.WithStandIns(dataset) if self._skips_bad_examples else dataset

    def _readable(self, dataset: Any) -> Any:
        if measuring.is_table(dataset) and removes_columns(self._trainer):
            return internals.without_unused_columns(self._trainer, dataset)
        return dataset

    def _still_match(self, given: Floats, dataset: Any, collator: TrainerCollator) -> bool:
        if len(given) != len(dataset):
            return False
        sample = _sample(len(given))
        return np.array_equal(given[sample], measuring.apply_to_rows(dataset, self.collated_length(collator), sample))

    def _measured(
        self, dataset: Any, collator: TrainerCollator, given: Floats | None, cut: Cut | None
    ) -> MeasuredDataset:
        dataset = self._readable(dataset)
        if cut is not None:
            dataset, given = self._in_pieces(dataset, cut), None
        length = self.collated_length(collator)
        readable = self._to_measure(dataset)
        lengths, kinds = measuring.measure(readable, length) if given is None else (given, None)
        with fixed_randomness():
            (first,) = measuring.read_rows(readable, [0])
            batch = collator(Examples([copy.deepcopy(first)]))
        if not measuring.input_sizes(batch) or len(lengths) != len(dataset):  # the loader reports the second
            return MeasuredDataset(dataset, lengths, first, batch, inputs_per_length=None, sequences_per_example=0)
        if given is not None and given.ndim > 1:
            kinds = np.unique(given == 0, axis=0, return_inverse=True)[1].ravel()
        elif given is not None and "input_ids" in batch and (measuring.media_in(batch) or self.model_takes_media()):
            _, kinds = measuring.measure(readable, length)  # a sample could miss the few examples that differ
        modalities = kinds if kinds is not None and kinds.any() else None
        counts_tokens = "input_ids" in batch and not measuring.media_in(batch) and modalities is None
        if given is None:
            scale: float | None = 1.0
        elif "input_ids" in batch and not counts_tokens:
            scale = None  # the user's lengths may count an image as any number of tokens
        else:
            scale = _inputs_per_length(readable, given, length)
        is_in_tokens = counts_tokens and scale is not None and 0.5 < scale < 2
        sequences = batch["input_ids"].shape[:-1].numel() if is_in_tokens else 0
        return MeasuredDataset(dataset, lengths, first, batch, scale, sequences, modalities)

    def _in_pieces(self, dataset: Any, cut: Cut) -> Pieces:
        keep, max_length = cut
        first = dataset[0]
        has_decoder = getattr(getattr(bare_model(self._trainer), "config", None), "is_encoder_decoder", False)
        if not isinstance(first, Mapping) or "input_ids" not in first or "seq_lengths" in first or has_decoder:
            raise ValueError(
                "oversize='split' and 'truncate' cut examples that are one sequence under 'input_ids'. These are not, "
                "so a piece would lose its meaning. Cut them yourself, or use oversize='drop' or 'alone'."
            )
        lengths = measuring.column_lengths(dataset, "input_ids")
        trainers_limit = getattr(self._trainer.args, "max_length", None)
        if keep == "all" and trainers_limit is not None and lengths.max() == trainers_limit:
            raise ValueError(
                f"The trainer has truncated its examples to max_length={trainers_limit}, so oversize='split' cannot "
                "train all of their tokens. Set max_length=None in its arguments."
            )
        return Pieces(dataset, lengths, max_length=max_length, keep=keep)


def _sample(examples: int) -> list[int]:
    return np.unique(np.linspace(0, examples - 1, _SAMPLE).astype(int)).tolist()


def _inputs_per_length(dataset: Any, given: Floats, length: CollatedLength) -> float | None:
    """The unit of the user's lengths, in tokens or frames. Inputs of a fixed size, as Whisper's, do not show it."""
    sample = _sample(len(given))
    inputs = measuring.apply_to_rows(dataset, length, sample).reshape(len(sample), -1)[:, 0]
    own = given[sample].reshape(len(sample), -1)[:, 0]
    if not own.sum() or (np.ptp(inputs) == 0 and np.ptp(own) > 0):
        return None
    return float(inputs.sum() / own.sum())
