"""Two hosts on one machine: network namespaces joined by rate-limited links. Needs root and iproute2."""

import contextlib
import ctypes
import json
import multiprocessing
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

LINKS = ("link0", "link1")


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True, capture_output=True)


@contextlib.contextmanager
def two_hosts(megabits: int) -> Iterator[list[str]]:
    hosts = [f"rankwise-{os.getpid()}-{number}" for number in range(2)]
    with contextlib.ExitStack() as cleanup:
        for host in hosts:
            _run(f"ip netns add {host}")
            cleanup.callback(_run, f"ip netns delete {host}")
            _run(f"ip -n {host} link set lo up")
        for subnet, link in enumerate(LINKS):
            _run(f"ip -n {hosts[0]} link add {link} type veth peer name {link} netns {hosts[1]}")
            for number, host in enumerate(hosts):
                _run(f"ip -n {host} address add 10.77.{subnet}.{number + 1}/24 dev {link}")
                _run(f"ip -n {host} link set {link} up")
                limit = f"rate {megabits}mbit burst 128kb latency 100ms"
                _run(f"tc -n {host} qdisc add dev {link} root tbf {limit}")
        yield hosts


def _rank(function: Callable[[], Any], rank: int, hosts: Sequence[str | None], folder: str) -> None:
    host = hosts[rank]
    if host is not None:
        with open(f"/run/netns/{host}") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"Cannot enter the namespace {host}")
    os.environ.update(
        GLOO_SOCKET_IFNAME=LINKS[0] if host else "lo",
        GROUP_RANK=str(sorted(set(hosts), key=hosts.index).index(host)),
        LOCAL_RANK=str(hosts[:rank].count(host)),
    )
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", len(hosts))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=len(hosts), timeout=timedelta(minutes=2))
    result = function()
    if rank == 0:
        Path(folder, "result").write_text(json.dumps(result))
    dist.barrier()
    dist.destroy_process_group()


def run_on_hosts(function: Callable[[], Any], hosts: Sequence[str | None]) -> Any:
    """Rank 0's result, with rank i in the namespace `hosts[i]`, or on this machine's loopback for None."""
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=_rank, args=(function, r, hosts, folder)) for r in range(len(hosts))]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        if any(process.exitcode for process in ranks):
            raise RuntimeError("A rank of the benchmark failed.")
        return json.loads(Path(folder, "result").read_text())
