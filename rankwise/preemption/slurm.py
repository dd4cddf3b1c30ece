"""Putting a SLURM job back in the queue."""

import os
import subprocess

_COMMAND_SECONDS = 30


def job_id() -> str | None:
    """The job's id as SLURM's commands take it, or None outside SLURM."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def is_being_ended(job: str) -> bool:
    """Whether SLURM says that it is already ending the job, as after `scancel`."""
    try:
        state = _run("squeue", "--noheader", "--format=%T", f"--jobs={job}").stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return False
    return state not in ("", "RUNNING")


def requeue(job: str) -> str:
    """Ask SLURM to run the job again. Returns what happened, in a sentence."""
    try:
        _run("scontrol", "requeue", job)
    except subprocess.CalledProcessError as error:
        return f"SLURM did not requeue job {job}: {error.stderr.strip()}. Submit it again."
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"SLURM job {job} could not be requeued: {error}. Submit it again."
    return f"SLURM job {job} is requeued."


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=_COMMAND_SECONDS)
