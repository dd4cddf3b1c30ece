"""What this rank waits for. It is read from torch's records, so a step pays nothing."""

import re
import time
import traceback
import weakref
from collections.abc import Hashable
from dataclasses import replace
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist

from rankwise.distributed import internals
from rankwise.distributed.check_in import check_ins_of
from rankwise.distributed.failure_modes import BLOCKING, is_on
from rankwise.distributed.groups import backends_by_device
from rankwise.distributed.internals import Record
from rankwise.watchdog.heartbeats import CHECK_INS, Wait

_PEER_ARGUMENT = {"send": "dst", "isend": "dst", "recv": "src", "irecv": "src"}
_RECORDED_TRANSFER = re.compile(r"(send|recv) \d+(?:->|<-)(\d+)")
_END_OF_BATCH = "coalesced"

_group_keys: "weakref.WeakKeyDictionary[dist.ProcessGroup, str]" = weakref.WeakKeyDictionary()


class _Operation(NamedTuple):
    record: Record
    transfers: list[Record]  # empty for a collective


class _Sighting(NamedTuple):
    wait: Wait
    identity: Hashable  # differs for the next wait, however alike
    age: float = 0  # how long the wait is known to have lasted
    timed_by_torch: bool = True


class WaitFinder:
    """Call `update` once a heartbeat, and then read the attributes.

    Attributes:
        wait: The oldest operation that has not ended.
        finished: For each group, how many collectives had ended when the records were last read.
        is_overdue: Whether the wait has passed its timeout, and is of a kind that torch never times out.
    """

    def __init__(self, world: dist.ProcessGroup) -> None:
        self.wait: Wait | None = None
        self.finished: dict[str, int] = {}
        self.is_overdue = False
        self._check_ins = check_ins_of(world)
        self._blocking_wait = is_on(BLOCKING)
        self._created_at = time.time()
        self._stalled_since: dict[Hashable, float] = {}
        self._sighting: _Sighting | None = None  # the latest, which may have ended
        self._began = 0.0
        self._last_launched: Wait | None = None

    def update(self, now: float, frame: FrameType | None, *, patience: float, urgent: bool) -> None:
        """Reading the records is slow. Unless `urgent`, it is done after `patience` seconds without progress."""
        groups = {str(group.group_name): group for group in internals.open_groups()}
        if groups:  # once the world is destroyed, the last counts stand
            self.finished = {key: self.finished.get(key, 0) for key in map(group_key, groups.values())}
        self.finished[CHECK_INS] = self._check_ins.finished

        in_call = self._in_check_in() or _in_transfer(frame)
        recorded = None
        if self._has_stalled(now, patience) or urgent or self.wait:
            recorded = self._read_records(groups)
        # A call on NCCL may block only because of something that was launched before it.
        sighting = recorded if in_call is None or (recorded and in_call.wait.backend == "nccl") else in_call
        if sighting is None:
            self.wait, self.is_overdue = None, False
            return
        if self._sighting is None or self._sighting.identity != sighting.identity:
            self._began = now - min(sighting.age, patience + 1)  # whatever the wall clock has done meanwhile
        self._sighting = sighting
        self.wait = replace(sighting.wait, seconds=now - self._began)
        self.is_overdue = not sighting.timed_by_torch and self.wait.seconds > self.wait.timeout

    def failed_wait(self, error: BaseException, now: float) -> Wait | None:
        """The wait that has ended in `error`. It has no seconds if it failed before it was seen."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        transfer = next(filter(None, map(_in_transfer, frames)), None)
        guess = transfer.wait if transfer else self._last_launched
        if self._sighting is None:
            return guess
        seen = replace(self._sighting.wait, seconds=now - self._began)
        # A framework may swallow a timeout, so that the next collective is the one that raises.
        just_timed_out = abs(seen.seconds - seen.timeout) < 2
        is_the_guess = guess is not None and replace(guess, seconds=seen.seconds) == seen
        return seen if self.wait or is_the_guess or (just_timed_out and transfer is None) else guess

    def _has_stalled(self, now: float, patience: float) -> bool:
        """True once every `patience` seconds, while some group or all of them make no progress."""
        counters = internals.collective_counters()
        # The counters are only a hint. Gloo's threads finish out of order, and NCCL mixes transfers in.
        stalls: list[Hashable] = [(key, ended) for key, (launched, ended) in counters.items() if launched != ended]
        stalls.append(tuple(counters.items()))
        self._stalled_since = {stall: self._stalled_since.get(stall, now) for stall in stalls}
        if now - min(self._stalled_since.values()) < patience:
            return False
        self._stalled_since = dict.fromkeys(stalls, now)
        return True

    def _in_check_in(self) -> _Sighting | None:
        pending, number = self._check_ins.pending, self._check_ins.finished + 1
        if pending is None:
            return None
        wait = Wait(CHECK_INS, "the store", pending.caller, number, backend="store", timeout=pending.timeout)
        return _Sighting(wait, (CHECK_INS, number))

    def _read_records(self, groups: dict[str, dist.ProcessGroup]) -> _Sighting | None:
        """Bring `finished` up to date, and find the oldest pending operation."""
        records = [record for record in internals.recent_records() if record.group_name in groups]
        operations = sorted(_merge_batches(records), key=lambda operation: operation.record.launched_at)
        pending = [operation for operation in operations if self._is_pending(operation, newest=operations[-1])]

        finished = {record.group_name: record.number for record in records}
        for record, transfers in reversed(pending):
            if not transfers:
                finished[record.group_name] = record.number - 1
        self.finished.update({group_key(groups[name]): count for name, count in finished.items()})
        self._last_launched = _recorded_wait(operations[-1], groups) if operations else None
        if not pending:
            return None
        oldest = pending[0].record
        return _Sighting(
            _recorded_wait(pending[0], groups),
            identity=oldest.launched_at,
            age=max(0.0, time.time() - oldest.launched_at),
            timed_by_torch=not (self._blocking_wait and oldest.backend == "nccl"),
        )

    def _is_pending(self, operation: _Operation, *, newest: _Operation) -> bool:
        record = operation.record
        if record.launched_at < self._created_at:
            return False  # an earlier world that failed may have left records under the same names
        if self._blocking_wait and record.backend == "nccl" and operation is not newest:
            return False  # no thread of torch's then retires records, and only the newest one tells the truth
        return record.pending


def group_key(group: dist.ProcessGroup) -> str:
    """The same on all members. The name alone is not enough, since the groups of one split may share it."""
    if group not in _group_keys:
        _group_keys[group] = f"{group.group_name[-24:]}@{dist.get_global_rank(group, 0)}"
    return _group_keys[group]


def shortest_timeout() -> float:
    timeouts = map(internals.timeout_of, internals.open_groups())
    return min(timeouts, default=dist.default_pg_timeout).total_seconds()


def _label(group: dist.ProcessGroup) -> str:
    if group is dist.group.WORLD:
        return "ring 0 (the world)"
    return f"process group {group.group_name}" if group.group_desc == "undefined" else group.group_desc


def _merge_batches(records: list[Record]) -> list[_Operation]:
    """The records of a batch's parts are never retired. The one that closes the batch stands for them all."""
    operations: list[_Operation] = []
    for record in records:
        if record.operation != _END_OF_BATCH:
            operations.append(_Operation(record, [record] if record.is_transfer else []))
            continue
        parts = []
        while operations and _is_part_of_batch(operations[-1].record, record):
            parts.append(operations.pop().record)
        operations.append(_Operation(record, [part for part in parts if part.is_transfer]))
    return operations


def _is_part_of_batch(record: Record, closing: Record) -> bool:
    same_numbers = (record.number, record.transfer_number) == (closing.number, closing.transfer_number)
    return record.group_name == closing.group_name and same_numbers and record.operation != _END_OF_BATCH


def _recorded_wait(operation: _Operation, groups: dict[str, dist.ProcessGroup]) -> Wait:
    record, transfers = operation
    group = groups[record.group_name]
    wait = Wait(
        group_key(group),
        _label(group),
        record.operation,
        backend=record.backend,
        started=record.started,
        timeout=record.timeout,
    )
    if not transfers:
        has_one_shape = len(record.sizes) == 1 and record.sizes[0]
        return replace(wait, number=record.number, shape=str(record.sizes[0]) if has_one_shape else "")
    matches = list(filter(None, (_RECORDED_TRANSFER.match(transfer.operation) for transfer in transfers)))
    directions = {match[1] for match in matches}
    peers = {dist.get_global_rank(group, int(match[2])) for match in matches}
    return replace(wait, operation=directions.pop() if len(directions) == 1 else "send and recv", peers=sorted(peers))


def _in_transfer(frame: FrameType | None) -> _Sighting | None:
    """The transfer, if the frame is one of torch's calls for one.

    Gloo does not record transfers. NCCL blocks unrecorded, and with no timeout, while two ranks first connect.
    """
    if frame is None or frame.f_code.co_filename != dist.distributed_c10d.__file__:
        return None
    call, arguments = frame.f_code.co_name, frame.f_locals
    group: Any = arguments.get("group") or dist.group.WORLD
    if call not in _PEER_ARGUMENT or not internals.is_alive(group):
        return None
    peer, group_peer = arguments[_PEER_ARGUMENT[call]], arguments[f"group_{_PEER_ARGUMENT[call]}"]
    if group_peer is not None:
        peer = dist.get_global_rank(group, group_peer)
    backend = backends_by_device(group).get(arguments["tensor"].device.type, "")
    wait = Wait(
        group_key(group),
        _label(group),
        call.removeprefix("i"),
        peers=[] if peer is None else [peer],
        backend=backend,
        timeout=internals.timeout_of(group).total_seconds(),
    )
    # Frames are reused, so a mark tells this call from the next. Holding the frame would hold its tensor.
    mark = arguments.setdefault("rankwise_mark", object())
    return _Sighting(wait, identity=mark, timed_by_torch=backend != "nccl")
