"""One choice in place of NCCL's two error-handling variables."""

import os
from typing import Literal, get_args

import torch.distributed as dist

from rankwise.distributed.rings.variables import Variables

FailureMode = Literal["exit", "raise"]
BLOCKING, ASYNC = "TORCH_NCCL_BLOCKING_WAIT", "TORCH_NCCL_ASYNC_ERROR_HANDLING"


def failure_mode(mode: FailureMode) -> Variables:
    """Choose what a failed collective does. Every rank should call, before the process group starts.

    "exit" ends the process; "raise" gives the waiting ranks an error that they can catch. The choice
    holds from this call on, or to the end of the block if it is used in a `with` statement.
    """
    values = variables_for(mode)
    if mode != current_mode() and dist.is_initialized() and "nccl" in str(dist.get_backend()):
        raise RuntimeError(
            f"The failure mode {mode!r} comes too late: NCCL read its variables when the process group "
            "started. Choose it before init_process_group(), Accelerator() or the first Trainer run."
        )
    return Variables(values)


def current_mode() -> FailureMode:
    _, value = _effective(BLOCKING)
    return "raise" if value in ("1", "y", "yes", "t", "true") else "exit"


def variables_for(mode: FailureMode) -> dict[str, str]:
    """What to set for a mode. Raises if the user's own variables ask for something else."""
    if mode not in get_args(FailureMode):
        raise ValueError(f"The failure mode {mode!r} is not one of {get_args(FailureMode)}.")
    (blocking_name, blocking), (async_name, handling) = _effective(BLOCKING), _effective(ASYNC)
    ends_process = handling in ("1", "3")
    # Blocking wait overrides this variable, and torchrun sets it to 1 without being asked.
    moot = current_mode() == "raise" or (handling == "1" and "TORCHELASTIC_RUN_ID" in os.environ)
    if blocking and current_mode() != mode:
        conflict = f"{blocking_name}={blocking}"
    elif handling and not moot and ends_process != (mode == "exit"):
        conflict = f"{async_name}={handling}"
    elif mode == "exit":
        return {BLOCKING: "0", ASYNC: handling or "3"}
    else:
        return {BLOCKING: "1", ASYNC: "0"}
    wanted = "end the process" if mode == "exit" else "raise an error that can be caught"
    raise ValueError(
        f"The failure mode {mode!r} makes a failed collective {wanted}, but {conflict} in the environment "
        "asks for something else. Unset the variable, or drop the option."
    )


def _effective(name: str) -> tuple[str, str]:
    """The variable that torch goes by and its value: the name without TORCH_ is the older one."""
    if name not in os.environ:
        name = name.removeprefix("TORCH_")
    return name, os.environ.get(name, "").lower()
