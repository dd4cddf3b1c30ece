"""One choice in place of NCCL's error-handling variables."""

import os
from typing import Literal, get_args

import torch.distributed as dist

from rankwise.distributed.groups import uses_nccl
from rankwise.distributed.variables import Variables

FailureMode = Literal["exit", "raise"]

BLOCKING = "TORCH_NCCL_BLOCKING_WAIT"
ASYNC = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
DUMP_WAIT = "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"
# The values of ASYNC.
_NO_HANDLING, _ABORT_AND_EXIT, _ABORT_ONLY, _EXIT_ONLY = "0", "1", "2", "3"


def failure_mode(mode: FailureMode) -> Variables:
    """Choose what a failed collective does. Every rank should call, before the process group starts.

    The choice holds from this call on, or to the end of the block if it is used in a `with` statement.

    Args:
        mode: "exit" ends the process. "raise" gives the waiting ranks an error that they can catch.

    Example:
        failure_mode("raise")
        accelerator = Accelerator()
        with Watchdog():
            train()
    """
    values = variables_for(mode)
    if mode != current_mode() and dist.is_initialized() and uses_nccl():
        raise RuntimeError(
            f"The failure mode {mode!r} comes too late: NCCL read its variables when the process group "
            "started. Choose it before init_process_group(), Accelerator() or the first Trainer run."
        )
    return Variables(values)


def current_mode() -> FailureMode:
    return "raise" if is_on(BLOCKING) or _setting(ASYNC)[1] == _ABORT_ONLY else "exit"


def is_on(name: str, *, default: bool = False) -> bool:
    """Whether one of torch's NCCL switches is on."""
    _, value = _setting(name)
    return value in ("1", "y", "yes", "t", "true") if value else default


def variables_for(mode: FailureMode) -> dict[str, str]:
    """What to set for a mode. Raises if the user's own variables ask for something else."""
    if mode not in get_args(FailureMode):
        raise ValueError(f"The failure mode {mode!r} is not one of {get_args(FailureMode)}.")
    if conflict := _conflict_with(mode):
        wanted = "end the process" if mode == "exit" else "raise an error that can be caught"
        raise ValueError(
            f"The failure mode {mode!r} makes a failed collective {wanted}, but {'='.join(conflict)} in the "
            "environment asks for something else. Unset the variable, or drop the option."
        )
    if mode == "exit":
        return {BLOCKING: "0", ASYNC: _setting(ASYNC)[1] or _EXIT_ONLY}
    # Blocking wait stays off unless the user turned it on: under it nothing times out DDP's collectives.
    # Torch aborts four dump waits after a timeout, which by default is a minute.
    return {
        BLOCKING: "1" if is_on(BLOCKING) else "0",
        ASYNC: _ABORT_ONLY,
        DUMP_WAIT: os.environ.get(DUMP_WAIT, "2000"),
    }


def _conflict_with(mode: FailureMode) -> tuple[str, str] | None:
    """The user's variable that asks for the other mode, and its value."""
    if is_on(BLOCKING):  # it overrides the other variable
        return _setting(BLOCKING) if mode == "exit" else None
    name, handling = _setting(ASYNC)
    set_by_torchrun = handling == _ABORT_AND_EXIT and "TORCHELASTIC_RUN_ID" in os.environ
    if not handling or set_by_torchrun:
        return None
    asked_for = "raise" if handling in (_NO_HANDLING, _ABORT_ONLY) else "exit"
    return (name, handling) if asked_for != mode else None


def _setting(name: str) -> tuple[str, str]:
    """The variable that torch goes by, and its value. The name without TORCH_ is the older one."""
    if name not in os.environ:
        name = name.removeprefix("TORCH_")
    return name, os.environ.get(name, "").lower()
