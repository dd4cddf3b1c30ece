"""Real ranks for tests, forked from a server that has the frameworks loaded."""

import multiprocessing
import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.preload"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun_variables(rank, world, nodes, port):
    per_node = world // nodes
    variables = {
        "RANK": rank,
        "WORLD_SIZE": world,
        "LOCAL_RANK": rank % per_node,
        "LOCAL_WORLD_SIZE": per_node,
        "GROUP_RANK": rank // per_node,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": "test",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": 1,
    }
    return {name: str(value) for name, value in variables.items()}


def _rank_main(function, args, variables, folder, init):
    os.environ.update(variables)
    os.chdir(folder)
    multiprocessing.set_start_method("fork", force=True)  # DataLoader workers start as in a user's script
    torch.set_num_threads(1)
    rank, world = int(variables["RANK"]), int(variables["WORLD_SIZE"])
    try:
        if init:
            store = dist.FileStore(f"{folder}/store", world)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timedelta(seconds=90))
        result = function(*args)
        if world > 1 and dist.is_initialized():
            assert dist.get_world_size() == world
        outcome = (True, result)
    except BaseException:
        outcome = (False, traceback.format_exc())
    Path(f"{rank}.result").write_bytes(pickle.dumps(outcome))
    if outcome[0]:
        # A rank that left early would cut off peers that are still in their last collective.
        while len(list(Path().glob("*.result"))) < world:
            time.sleep(0.005)
    sys.stdout.flush()
    sys.stderr.flush()
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(0)


def run_ranks(function, world, *args, init=True, nodes=1, timeout=120):
    """Return `function(*args)` from each of `world` processes, which see torchrun's variables.

    With `init=False` the function, or its framework, starts the process group.
    """
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            CONTEXT.Process(
                target=_rank_main,
                args=(function, args, torchrun_variables(rank, world, nodes, port), folder, init),
            )
            for rank in range(world)
        ]
        try:
            for process in processes:
                process.start()
            deadline = time.monotonic() + timeout
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
        paths = [Path(folder, f"{rank}.result") for rank in range(world)]
        outcomes = [pickle.loads(path.read_bytes()) if path.exists() else (False, "hung or died") for path in paths]
    failures = [f"rank {rank}: {value}" for rank, (ok, value) in enumerate(outcomes) if not ok]
    assert not failures, "\n".join(failures)
    return [value for _, value in outcomes]
