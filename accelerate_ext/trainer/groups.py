"""Which of a trainer's examples must not share a batch."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from accelerate_ext.trainer import embeddings
from accelerate_ext.trainer.lengths import MeasuredDataset
from accelerate_ext.trainer.measuring import CollatedLength, column_values, media_in
from rankwise.planning.groups import as_groups
from rankwise.sources.mix import Mix
from rankwise.takeover.randomness import fixed_randomness


def group_options(
    trainer: Any, data: MeasuredDataset, options: Mapping[str, Any], batch_size: int, *, is_given_dataset: bool
) -> dict[str, Any]:
    """The loader's `groups` and `sync_groups`: the user's groups, split by what the model and the loss need."""
    users = _users_groups(trainer, options.get("groups"), is_given_dataset=is_given_dataset)
    kinds = [one for one in (users, data.modalities, embeddings.groups_of(trainer, batch_size)) if one is not None]
    if not kinds:
        return {}
    groups = kinds[0] if len(kinds) == 1 else list(zip(*(as_groups(kind).numbers for kind in kinds), strict=True))
    # A rank without images skips the vision tower, whose collectives the other ranks would wait for.
    return {"groups": groups, "sync_groups": options.get("sync_groups", data.modalities is not None)}


def stream_group_options(options: Mapping[str, Any], length: CollatedLength | None) -> dict[str, Any]:
    """The same for a stream. `length` collates an example, and is given if the model takes images or sounds."""
    users = options.get("groups")
    if isinstance(users, str) and users != "sources":
        users = itemgetter(users)
    if length is None:
        return {"groups": users}
    # A stream cannot be searched for examples that lack a modality, so each is looked at as it is read.
    groups = users if users == "sources" else _StreamGroup(users, length)
    return {"groups": groups, "sync_groups": options.get("sync_groups", True)}


@dataclass(frozen=True)
class _StreamGroup:
    """An example's kinds of media, with the user's label for it if there is one."""

    users: Any
    length: CollatedLength

    def __call__(self, example: Any) -> Hashable:
        media = "+".join(sorted(media_in(self.length.collate(example))))
        return media if self.users is None else (self.users(example), media)


def can_skip_modules(trainer: Any) -> bool:
    """Whether DDP can be told to look for unused parameters, which a batch without images leaves."""
    handler = trainer.accelerator.ddp_handler
    names = ("activation_checkpointing_kwargs", "gradient_checkpointing_kwargs")  # the second is the older name
    is_reentrant = any((getattr(trainer.args, name, None) or {}).get("use_reentrant") for name in names)
    return handler is not None and not handler.static_graph and not is_reentrant


def _users_groups(trainer: Any, given: Any, *, is_given_dataset: bool) -> Any:
    """A label for each example. A column or a function sees the fields that the model does not take too."""
    dataset = embeddings.as_one_dataset(trainer.train_dataset)
    if isinstance(given, str):
        if isinstance(dataset, Mix) and given == "sources":
            return [name for name, source in dataset.sources.items() for _ in range(len(source))]
        return column_values(dataset, given)
    if callable(given):
        with fixed_randomness():
            return [given(dataset[index]) for index in range(len(dataset))]
    if given is not None and not is_given_dataset:
        raise ValueError(
            "The trainer has made a new dataset, which it may have shuffled or filtered, so an array of groups could "
            "belong to other examples. Give groups a column's name, or a function of an example."
        )
    return given
