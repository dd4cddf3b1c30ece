"""Serves `auto_find_batch_size`: decides, on all ranks together, whether to go on with smaller batches."""

from typing import Any

import torch
from accelerate.utils.memory import should_reduce_batch_size

from accelerate_ext.trainer.internals import is_loaded_sharded
from accelerate_ext.trainer.steps import needs_full_batches
from rankwise.distributed.collectives import gather_objects
from rankwise.state.position import StepInfo


class _PeerOutOfMemory(RuntimeError):
    """Calls this rank back from its step."""


class MemoryWatch:
    """A rank that runs out of memory never reaches the step's next collective, so the ranks meet before each one."""

    def __init__(self, trainer: Any) -> None:
        self.is_reducing = False  # whether a backward pass that reduces gradients over the ranks is under way
        self._is_on = trainer.args.auto_find_batch_size
        self._has_peers = trainer.accelerator.num_processes > 1
        self._is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or is_loaded_sharded(trainer)
        self._has_full_batches = needs_full_batches(trainer)
        self._problems: list[str | None] = []

    def meet(self) -> None:
        """Raises if another rank has run out of memory. Every rank must call, unless it has."""
        if self._is_on and self._has_peers and not self._is_sharded:
            self._problems = gather_objects(None)
            if any(problem is not None for problem in self._problems):
                raise _PeerOutOfMemory

    def may_lower_budget(self, error: RuntimeError, in_hand: StepInfo | None) -> bool:
        """Whether to go on with smaller batches. It raises for a lack of memory that those would not cure."""
        is_out_of_memory = isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)
        if isinstance(error, _PeerOutOfMemory):
            problems = self._problems
        elif not (self._is_on and is_out_of_memory):
            return False
        elif in_hand is None:
            problems = ["It was not in a batch, so a smaller max_tokens would not help."]
        elif self._has_full_batches:
            problems = ["The loss compares the examples of a batch, so none is cut. Lower the batch size."]
        elif self._has_peers and (self._is_sharded or self.is_reducing):
            problems = ["The other ranks cannot be called back from this step. Resume with a smaller max_tokens."]
        else:
            alone = "The batch held one example. Cut the longest, as with bucketing={'oversize': 'split'}."
            problems = gather_objects(alone if len(in_hand.indices) == 1 else "")
        for problem in filter(None, problems):
            # With this message the Trainer does not start over, which would train examples twice.
            raise RuntimeError(f"Memory ran out, and auto_find_batch_size cannot help. {problem}") from error
        return True
