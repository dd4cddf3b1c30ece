"""A diagnosis in words."""

import textwrap
from collections.abc import Sequence

from rankwise.distributed.rings.layout import name_ranks
from rankwise.watchdog.diagnosis import Diagnosis
from rankwise.watchdog.processes import Process

_IN_FULL = 3  # culprits shown with a stack
_ROWS = 8


def write_report(found: Diagnosis, processes: Sequence[Process], final: bool, whole_view: bool) -> str:
    lines = [f"rankwise: {'the job has failed' if final else 'the job is waiting'}: {_cause(found)}."]
    for rank in found.culprits[:_IN_FULL]:
        beat, process = found.beats[rank], processes[rank]
        lines.append(f"  rank {rank} (host {process.host}, pid {process.pid}) {_state(found, rank)}")
        trace = beat.error or (beat.stack if rank in found.answering else "")
        if trace:
            lines.append(textwrap.indent(textwrap.dedent(trace).rstrip(), "    "))
    for rank in sorted(found.short_epoch)[:_IN_FULL]:
        length = found.beats[rank].position.epoch_length
        lines.append(f"  rank {rank} has {length} batches in its epoch, and other ranks have more.")
    if signalled := found.signalled - set(found.culprits):
        lines.append(f"  {name_ranks(signalled)} received SIGTERM.")
    lines += _waiting(found)[:_ROWS]
    if not whole_view:
        lines.append("  The job's store is out of reach, so nothing is known of the other ranks.")
    if not final:
        limit = min(wait.timeout for waits in found.waits.values() for wait in waits)
        lines.append(f"  The job fails if the wait reaches the timeout of {limit:g} s.")
    return "\n".join(lines)


def _cause(found: Diagnosis) -> str:
    who = name_ranks(found.culprits)
    if found.kind == "deadlock":
        rings = " and ".join(sorted({wait.label for rank in found.culprits for wait in found.waits[rank]}))
        return f"{who} wait for each other on {rings}. Ranks must use rings in one order"
    return {
        "late": f"held up by {who}",
        "short": f"{who} ran out of batches before the others. Every rank must take the same steps",
        "astray": f"{who} made a different collective call. All ranks must make the same calls",
        "unknown": "a collective does not finish, and no rank is known to be missing from it",
    }[found.kind]


def _state(found: Diagnosis, rank: int) -> str:
    beat = found.beats[rank]
    place = ", ".join(filter(None, [beat.position.text, beat.activity]))
    if beat.signalled:
        return f"received SIGTERM, and is at {place}"
    if rank in found.raised:
        return f"raised an exception at {place}"
    if beat.left:
        return f"finished at {place}, and left"
    if rank in found.dead:
        return f"has died: it was killed or it crashed. Last seen at {place}"
    if rank in found.stopped:
        return f"is stopped, as by SIGSTOP. Last seen at {place}"
    if beat.silent or not (beat.stack or beat.error):  # a rank that heard the alert adds its stack
        return f"does not answer: it is frozen, dead or cut off. Last seen at {place}"
    return f"is at {place}"


def _waiting(found: Diagnosis) -> list[str]:
    rows: dict[tuple[str, str, str], dict[int, float]] = {}
    for rank, waits in found.waits.items():
        for wait in waits:
            key = wait.operation, wait.label, found.beats[rank].position.text
            rows.setdefault(key, {})[rank] = wait.seconds
    lines = [
        f"  {name_ranks(ranks)} waited {max(ranks.values()):.0f} s in {operation} on {label}, at {position}"
        for (operation, label, position), ranks in rows.items()
    ]
    if unseen := found.lost - set(found.waits) or (found.lost if found.kind == "unknown" else set()):
        error = found.beats[min(unseen)].error.splitlines()[-1]
        lines.append(f"  A collective failed on {name_ranks(unseen)}: {textwrap.shorten(error, 200)}")
    return lines
