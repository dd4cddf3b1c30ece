"""A diagnosis in words."""

import textwrap
from collections import defaultdict
from collections.abc import Callable

from rankwise.distributed.messages import name_ranks
from rankwise.watchdog.diagnosis import Diagnosis
from rankwise.watchdog.heartbeats import Wait

FAILED = "rankwise: the job has failed"
WAITING = "rankwise: the job is waiting"

_RANKS_IN_FULL = 3  # shown with a stack
_MOST_ROWS = 8


def write_report(found: Diagnosis, trace_of: Callable[[int], str], *, final: bool) -> str:
    """The report of a failed job, or with `final=False` the notice of a long wait.

    `trace_of` fetches a rank's traceback, or its stack if it has not raised.
    """
    lines = [f"{FAILED if final else WAITING}: {_cause(found)}."]
    not_waiting = sorted(set(found.heartbeats) - set(found.waits) - found.gave_up - found.left)
    for rank in (found.culprits or not_waiting)[:_RANKS_IN_FULL]:
        lines += _describe_rank(found, rank, trace_of)
    for rank in sorted(found.short_epoch)[:_RANKS_IN_FULL]:
        length = found.heartbeats[rank].location.epoch_length
        lines.append(f"  rank {rank} has {length} batches in its epoch, and other ranks have more.")
    if signalled := found.signalled - set(found.culprits):
        lines.append(f"  {name_ranks(signalled)} received SIGTERM.")
    lines += _describe_waits(found)[:_MOST_ROWS]
    if found.cause == "unknown":
        lines += _hints(found, trace_of)
    if not found.whole_view:
        lines.append("  The job's store is out of reach, so nothing is known of the other ranks.")
    if not final:
        limit = min(found.waits[rank].timeout for rank in found.waiting_long)
        lines.append(f"  The job fails if the wait reaches the timeout of {limit:g} s, plus any extension.")
    return "\n".join(lines)


def _cause(found: Diagnosis) -> str:
    who = name_ranks(found.culprits)
    if found.cause == "deadlock":
        groups = sorted({found.waits[rank].label for rank in found.culprits})
        return f"{who} wait for each other on {' and '.join(groups[:_MOST_ROWS])}. Ranks must use rings in one order"
    return {
        "late": f"held up by {who}",
        "short epoch": f"{who} ran out of batches before the others. Every rank must take the same steps",
        "other call": f"{who} made a different collective call. All ranks must make the same calls",
        "stalled GPU": f"held up by {who}, whose GPU has not come to the collective that its CPU launched",
        "unknown": "a collective does not finish, and the watchdog cannot tell which rank holds it up",
    }[found.cause]


def _describe_rank(found: Diagnosis, rank: int, trace_of: Callable[[int], str]) -> list[str]:
    heartbeat = found.heartbeats[rank]
    lines = [f"  rank {rank} (host {heartbeat.host}, pid {heartbeat.pid}) {_state(found, rank)}"]
    trace = trace_of(rank) if rank in found.answering | found.raised else ""
    if trace:
        lines.append(textwrap.indent(textwrap.dedent(trace).rstrip(), "    "))
    return lines


def _state(found: Diagnosis, rank: int) -> str:
    heartbeat = found.heartbeats[rank]
    place = ", ".join(filter(None, [heartbeat.location.text, heartbeat.activity]))
    if heartbeat.signalled:
        return f"received SIGTERM, and is at {place}"
    if heartbeat.raised:
        return f"raised an exception at {place}"
    if heartbeat.left:
        return f"finished at {place}, and left"
    if rank in found.dead:
        return f"has died: it was killed or it crashed. Last seen at {place}"
    if rank in found.stopped:
        return f"is stopped, as by SIGSTOP. Last seen at {place}"
    if rank in found.silent:
        return f"does not answer: it is frozen, dead or cut off. Last seen at {place}"
    return f"is at {place}"


def _describe_waits(found: Diagnosis) -> list[str]:
    """A line for each set of ranks that wait in the same way."""
    ranks_by_text = defaultdict(list)
    for rank in sorted(found.involved & set(found.waits)):
        wait = found.waits[rank]
        ranks_by_text[f"{_call(wait)} on {wait.label}, at {found.heartbeats[rank].location.text}"].append(rank)
    lines = []
    for text, ranks in ranks_by_text.items():
        longest = max(found.waits[rank].seconds for rank in ranks)
        lines.append(f"  {name_ranks(ranks)} waited {longest:.0f} s in {text}")
    return lines


def _call(wait: Wait) -> str:
    if wait.peers:
        preposition = {"send": "to", "recv": "from"}.get(wait.operation, "with")
        return f"{wait.operation} {preposition} {name_ranks(wait.peers)}"
    return f"{wait.operation} of {wait.shape}" if wait.shape else wait.operation


def _hints(found: Diagnosis, trace_of: Callable[[int], str]) -> list[str]:
    if any(wait.backend == "nccl" and not wait.started for wait in found.waits.values()):
        return ["  A GPU may hang. With TORCH_NCCL_ENABLE_TIMING=1 the watchdog can tell which one."]
    if not found.gave_up:
        return []
    last_line = trace_of(min(found.gave_up)).rpartition("\n")[2]
    return [f"  A collective failed on {name_ranks(found.gave_up)}: {textwrap.shorten(last_line, 200)}"]
