"""The watchdog on torch's NCCL backend, where CPUs run ahead and a failed collective raises nothing by itself."""

import ctypes
import os
import pickle
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rankwise import Ring, Watchdog, failure_mode, open_rings
from tests.rings.backends import needs_gpu, needs_stand_in, set_timeout, start_world
from tests.rings.faults import Scale, plain_job, shorten_timeout
from tests.rings.jobs import Job, run_job

pytestmark = [pytest.mark.gpu, needs_gpu]
TIMEOUT = 6


def one():
    return torch.ones(1, device="cuda")


def start_all(folder, function, cases):
    """The outcomes of jobs that wait out their timeouts side by side. Each case starts with its number of ranks."""
    jobs = [Job(folder, function, *case) for case in cases]
    return [job.finish() for job in jobs]


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_fault_under_ddp_is_named_and_ends_the_job(tmp_path, culprit):
    faults = ["sleep", "SIGSTOP", "SIGKILL", "raise", "short"]
    # A real failure must not need the timeout.
    cases = [(2, "nccl", fault, culprit, None if fault in ("SIGKILL", "raise") else TIMEOUT) for fault in faults]
    for outcome in start_all(tmp_path, plain_job, cases):
        assert f"held up by rank {culprit}." in outcome.report()
        assert None not in outcome.codes, outcome.text
        assert outcome.codes[1 - culprit] != 0
        assert not outcome.orphans


def _with_variables(variables):
    os.environ.update(variables)
    plain_job("nccl", "sleep", 1, TIMEOUT)


def test_the_report_comes_under_other_settings_of_torch(tmp_path):
    names = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "TORCH_NCCL_DUMP_ON_TIMEOUT": "0", "TORCH_NCCL_DESYNC_DEBUG": "1"}
    for outcome in start_all(tmp_path, _with_variables, [(2, {name: value}) for name, value in names.items()]):
        assert "held up by rank 1." in outcome.failed_cleanly()


def test_torch_finishes_its_flight_recorder_dump(tmp_path):
    job = Job(tmp_path, plain_job, 2, "nccl", "sleep", 1, TIMEOUT)
    job.finish().failed_cleanly()
    assert all(pickle.loads((job.folder / f"flight-recorder-{rank}").read_bytes())["entries"] for rank in range(2))


def _train(fault, read_every=1):
    model = DistributedDataParallel(Scale().cuda())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(40):
        if step == 2:
            shorten_timeout(TIMEOUT)
        if step == 3 and dist.get_rank() == 1:
            fault()
        loss = model(one()).sum()
        loss.backward()
        optimizer.step()
        Path(f"steps-{dist.get_rank()}").write_text(str(step + 1))
        if step % read_every == 0:
            loss.item()


def _sleep():
    time.sleep(600)


def _all_reduce(wait_explicitly):
    shorten_timeout(TIMEOUT)
    if dist.get_rank() == 1:
        _sleep()
    value = one()
    dist.all_reduce(value, async_op=True).wait() if wait_explicitly else dist.all_reduce(value)
    Path("a wrong value was used").write_text(str(value.item()))


WAITS = {
    "ddp": lambda: _train(_sleep, read_every=100),
    "killed": lambda: _train(lambda: os.kill(os.getpid(), signal.SIGKILL)),
    "synchronous": lambda: _all_reduce(wait_explicitly=False),
    "explicit wait": lambda: _all_reduce(wait_explicitly=True),
}


def _catch(case, variables):
    os.environ.update(variables)
    failure_mode("raise")
    start_world("nccl")
    try:
        with Watchdog():
            WAITS[case]()
    except RuntimeError as error:
        Path("caught").write_text(str(error))


@pytest.mark.parametrize("variables", [{}, {"TORCH_NCCL_BLOCKING_WAIT": "1"}], ids=["default", "blocking wait"])
def test_the_raise_mode_gives_an_error_with_the_report(tmp_path, variables):
    jobs = {case: Job(tmp_path, _catch, 2, case, variables) for case in WAITS}
    for case, (job, outcome) in {case: (job, job.finish()) for case, job in jobs.items()}.items():
        assert outcome.codes == [0, -signal.SIGKILL], (case, outcome.text)
        assert (job.folder / "caught").read_text().startswith("rankwise: the job has failed: held up by rank 1.")
        assert not (job.folder / "a wrong value was used").exists()
    assert (jobs["ddp"].folder / "steps-0").read_text() == "3"  # the failed step was never applied


def _catch_unwatched():
    failure_mode("raise")
    start_world("nccl")
    with pytest.raises(dist.DistBackendError):
        _train(lambda: (time.sleep(30), os._exit(0)))


def test_the_raise_mode_does_not_hang_without_the_watchdog(tmp_path):
    outcome = run_job(tmp_path, _catch_unwatched, 2)
    assert outcome.codes == [0, 0], outcome.text


def _hung_gpu(timing):
    """Only rank 0 reads the loss each step, as a logger does. The other CPUs run ahead."""
    os.environ["TORCH_NCCL_ENABLE_TIMING"] = timing
    start_world("nccl")
    with Watchdog():
        _train(ctypes.CDLL(None).stand_in_hang_gpu, read_every=10 if dist.get_rank() else 1)


@needs_stand_in
def test_a_hung_gpu_is_named_or_the_report_says_that_it_cannot_tell(tmp_path):
    timed, untimed = start_all(tmp_path, _hung_gpu, [(3, "1"), (3, "0")])
    assert "held up by rank 1, whose GPU has not come" in timed.failed_cleanly()
    assert "cannot tell which rank" in untimed.failed_cleanly()
    assert "TORCH_NCCL_ENABLE_TIMING=1" in untimed.report()


def _stuck_peer(case):
    """Rank 0 waits for rank 1 alone. Rank 2 is innocently busy."""
    start_world("nccl", bound=case != "first transfer")
    rank, value = dist.get_rank(), one()
    with open_rings({1: [1, 0]}) as rings, Watchdog():
        if case == "after a batch" and rank < 2:
            for work in dist.batch_isend_irecv(
                [dist.P2POp(dist.isend if rank else dist.irecv, value, 1 - rank, rings[1])]
            ):
                work.wait()
        if case in ("after collectives", "after a batch"):
            for _ in range(3):
                dist.all_reduce(value)
        shorten_timeout(TIMEOUT, rings.get(1))
        shorten_timeout(TIMEOUT)
        if rank != 0:
            _sleep()
        if case == "in a batch":
            dist.batch_isend_irecv([dist.P2POp(dist.irecv, value, 1, rings[1])])[0].wait()
        elif case == "after a batch":
            dist.all_reduce(value, group=rings[1])
        else:
            dist.recv(value, 1)
        value.item()


def test_a_transfer_blames_its_peer_alone(tmp_path):
    calls = {
        "at once": "recv from rank 1 on ring 0",
        "after collectives": "recv from rank 1 on ring 0",
        "first transfer": "recv from rank 1 on ring 0",
        "in a batch": "recv from rank 1 on ring 1",
        "after a batch": "all_reduce of [1] on ring 1",
    }
    outcomes = start_all(tmp_path, _stuck_peer, [(3, case) for case in calls])
    for call, outcome in zip(calls.values(), outcomes, strict=True):
        assert "held up by rank 1." in outcome.failed_cleanly()
        assert call in outcome.report()


def _first_use(case):
    start_world("nccl", bound=case != "world")
    with open_rings({1: Ring()}) as rings, Watchdog():
        for group in rings.values():
            set_timeout(TIMEOUT, group)
        if dist.get_rank() == 1 and case == "raised":
            raise torch.OutOfMemoryError("CUDA out of memory")
        if dist.get_rank() == 1:
            _sleep()
        value = one()
        dist.all_reduce(value, group=rings[0 if case == "world" else 1])
        value.item()


def test_the_first_use_of_a_ring_or_of_an_unbound_world_is_watched(tmp_path):
    for outcome in start_all(tmp_path, _first_use, [(2, "ring"), (2, "raised"), (2, "world")]):
        assert "held up by rank 1." in outcome.failed_cleanly()


def _healthy(case):
    start_world("nccl")
    rank, value = dist.get_rank(), one()
    with Watchdog():
        if case == "extended timeout":
            shorten_timeout(TIMEOUT)
            time.sleep(1)  # for torch to retire the barrier, which would end the extension
            dist.distributed_c10d._add_ephemeral_timeout_for_all_pgs(timedelta(seconds=90))
            time.sleep(2 * TIMEOUT * (rank == 1))
            dist.all_reduce(value)
        else:
            dist.barrier()
            if rank == 2 and case == "os._exit":
                os._exit(0)
            time.sleep(2 * TIMEOUT * (rank == 1))
            if rank < 2:
                dist.send(value, 0) if rank else dist.recv(value, 1)
        value.item()


def test_healthy_jobs_are_left_alone(tmp_path):
    for outcome in start_all(tmp_path, _healthy, [(2, "extended timeout"), (3, "return"), (3, "os._exit")]):
        assert set(outcome.codes) == {0}, outcome.text
