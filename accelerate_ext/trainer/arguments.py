"""A bucketed trainer's options, as they are parsed, joined and saved."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any


@dataclass
class BucketingArguments:
    """A bucketed trainer's options, for `HfArgumentParser` and `TrlParser`. One that is None keeps its default.

    Give it to the trainer as `bucketing`. Training arguments that inherit from it are read too. Each field means what
    the keyword of `BucketTrainer`, `BucketLoader` or `StreamBucketLoader` means, and "none" stands for their None.

    Example:
        >>> arguments, bucketing = TrlParser((SFTConfig, BucketingArguments)).parse_args_and_config()
        >>> trainer = bucketed(SFTTrainer)(model, arguments, train_dataset=dataset, bucketing=bucketing)
    """

    max_tokens: list[float] | None = field(
        default=None, metadata={"help": "The most padded tokens in a batch, or a limit for each side."}
    )
    step_tokens: list[float] | None = field(
        default=None, metadata={"help": "The real tokens of an optimizer step, in place of the batch size."}
    )
    lengths: str | None = field(
        default=None, metadata={"help": "The column of the examples' lengths. By default they are measured."}
    )
    count: str | None = field(
        default=None, metadata={"help": "What the loss is a mean over: auto, examples, labels, or none for a sum."}
    )
    quadratic_length: str | None = field(
        default=None, metadata={"help": "The length at which attention is half the work: a number, auto or none."}
    )
    max_batch_size: int | None = field(default=None, metadata={"help": "The most examples in a batch."})
    oversize: str | None = field(
        default=None, metadata={"help": "For an example over max_tokens: error, drop, alone, split or truncate."}
    )
    order: str | None = field(
        default=None,
        metadata={"help": "Which batches meet in an optimizer step: stratified, synced, per_rank or fixed."},
    )
    groups: str | None = field(
        default=None, metadata={"help": "The column of the examples' groups. A batch holds one group."}
    )
    sync_groups: bool | None = field(
        default=None, metadata={"help": "Whether all ranks hold the same group at the same time."}
    )
    costliest_first: bool | None = field(
        default=None, metadata={"help": "Whether an epoch starts with the steps that need the most memory."}
    )
    skip_bad_examples: float | None = field(
        default=None, metadata={"help": "The largest share of the examples that may be skipped as unreadable."}
    )
    keep_step_size: bool | None = field(
        default=None, metadata={"help": "Whether a resume on other ranks keeps the saved optimizer steps."}
    )
    on_mismatch: str | None = field(
        default=None, metadata={"help": "For a saved position that does not fit the data: error or restart."}
    )
    sharded: bool | None = field(default=None, metadata={"help": "Whether a stream splits itself over the ranks."})
    buffer_size: int | None = field(
        default=None, metadata={"help": "How many of a stream's examples are held to make batches from."}
    )


def join_options(*places: Mapping[str, Any] | BucketingArguments | None) -> dict[str, Any]:
    """The options from all the places in which they can be given. It raises for one that is given twice."""
    options: dict[str, Any] = {}
    for place in places:
        given = _parsed(place) if isinstance(place, BucketingArguments) else place or {}
        for name, value in given.items():
            if name in options and _saved(options[name]) != _saved(value):
                raise ValueError(
                    f"{name} is given twice, as {_saved(options[name])!r} and as {_saved(value)!r}, and only one could "
                    "be obeyed. Give it once: as a keyword, in bucketing, or in the training arguments."
                )
            options[name] = value
    return options


def to_save(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options as plain data, which `bucketing=` takes again. Functions, arrays and the like are only named."""
    return {name: _saved(value) for name, value in options.items()}


def _parsed(arguments: BucketingArguments) -> dict[str, Any]:
    given = {option.name: getattr(arguments, option.name) for option in fields(BucketingArguments)}
    options = {name: value for name, value in given.items() if value is not None}
    for name in ("max_tokens", "step_tokens"):
        if isinstance(options.get(name), list) and len(options[name]) == 1:
            options[name] = options[name][0]
    for name in ("count", "quadratic_length"):
        if options.get(name) in ("none", "None"):
            options[name] = None
    if isinstance(text := options.get("quadratic_length"), str) and text != "auto":
        try:
            options["quadratic_length"] = float(text)
        except ValueError:
            raise ValueError(f"quadratic_length={text!r} cannot be used. Give a number, auto or none.") from None
    return options


def _saved(value: Any) -> Any:
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, Real):
        return float(value)
    is_budget = isinstance(value, (list, tuple)) and len(value) <= 3 and all(isinstance(side, Real) for side in value)
    if is_budget:
        return [float(side) for side in value]
    return f"<{getattr(value, '__name__', type(value).__name__)}>"
