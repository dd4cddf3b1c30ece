"""The "rankwise" entry of a Lightning checkpoint, and its migrations. docs/resume.md describes it."""

from dataclasses import asdict, dataclass, field
from typing import Any

from lightning_ext import internals

KEY = "rankwise"
VERSION = 2


@dataclass(frozen=True)
class Counters:
    """The Trainer's counters at an optimizer step."""

    epoch: int
    batches: int  # of this epoch
    total_batches: int
    logger_step: int


@dataclass(frozen=True)
class Owed:
    """What the Trainer had still to do for the last trained batch when the checkpoint was taken."""

    batch_end: bool = False  # a validation if one is due, and schedulers that follow a metric by the step
    validated: bool = False  # whether that validation has run
    epoch_end: bool = False  # schedulers that follow a metric by the epoch
    metrics: dict[str, float] = field(default_factory=dict)  # those that the schedulers follow


@dataclass(frozen=True)
class Entry:
    """Everything that `Bucketing` saves."""

    counters: Counters
    loaders: list[dict[str, Any]] | None  # None for a checkpoint that was saved without the callback
    accumulation: int | None = None
    loaded_in_epoch: int | None = None  # when the Trainer last asked for its train loaders
    owed: Owed = Owed()
    random_states: list[dict[str, Any]] | None = None  # one for each process
    schedules: dict[str, Any] | None = None
    interrupted: bool = False  # whether a checkpoint with no loaders is from the middle of an epoch


def write_entry(entry: Entry, checkpoint: dict[str, Any]) -> None:
    """Puts the entry in the checkpoint, as plain data."""
    plain = {name: value for name, value in vars(entry).items() if name != "interrupted"}
    checkpoint[KEY] = {**plain, "version": VERSION, "counters": asdict(entry.counters), "owed": asdict(entry.owed)}


def read_entry(checkpoint: dict[str, Any]) -> Entry | None:
    """The entry of any released version, or what Lightning's own counters say, or None for bare weights."""
    if KEY not in checkpoint:
        if "loops" not in checkpoint:
            return None
        epoch, interrupted, total_batches, logger_step = internals.saved_counters(checkpoint)
        return Entry(Counters(epoch, 0, total_batches, logger_step), loaders=None, interrupted=interrupted)
    version = None
    try:
        saved = dict(checkpoint[KEY])
        version = saved.pop("version")
        if version in range(1, VERSION + 1):
            # Version 1 has the counters and the loaders alone.
            return Entry(**{**saved, "counters": Counters(**saved["counters"]), "owed": Owed(**saved.get("owed", {}))})
    except (KeyError, TypeError, ValueError):
        pass
    raise ValueError(
        f"checkpoint[{KEY!r}] is damaged or from a later release: it has version {version}, and this one reads "
        f"versions 1 to {VERSION}. Upgrade rankwise, or delete that entry to start the epoch afresh."
    )
