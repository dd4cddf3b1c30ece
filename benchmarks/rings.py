"""Gradient rings against stock DDP, and the watchdog's cost: `python -m benchmarks.rings`.

The model has almost no compute, so the speed-ups are the most that a link can give.
"""

import argparse
import statistics
import subprocess
import time
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from benchmarks.rings_network import LINKS, run_on_hosts, two_hosts
from benchmarks.rings_overhead import measure_overhead
from rankwise.distributed.rings import Ring, open_rings, reduce_over_rings

COLUMNS = {
    "interfaces": "Stock, two interfaces",
    "deal": "Deal",
    "split": "Split",
    "hierarchical": "Hierarchical",
}
BUCKET_MEGABYTES = {"one bucket": 100, "16 buckets": 1}


def time_steps(modes: list[str], links: tuple[str, str], bucket_mb: int, steps: int) -> dict[str, float]:
    """The median step of each mode, on 17 MB of gradients. The modes take turns step by step."""
    layout = {
        1: Ring(interface=links[0]),
        2: Ring(interface=links[1]),
        3: Ring(interface=",".join(links)),
        4: Ring.within_nodes(),
        5: Ring.across_nodes(),
    }
    with open_rings(layout) as rings:
        models = {}
        for mode in ["stock", *modes]:
            layers = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(16)))
            group = rings[3 if mode == "interfaces" else 0]
            models[mode] = DistributedDataParallel(layers, process_group=group, bucket_cap_mb=bucket_mb)
            if mode not in ("stock", "interfaces"):
                reduce_over_rings(models[mode], rings, [4, 5] if mode == "hierarchical" else [1, 2], mode)
        seconds: dict[str, list[float]] = {mode: [] for mode in models}
        for _ in range(2 + steps):  # DDP settles its buckets in the first two
            for mode, model in models.items():
                dist.barrier()
                began = time.perf_counter()
                model(torch.ones(1, 512)).sum().backward()
                dist.barrier()
                seconds[mode].append(time.perf_counter() - began)
    return {mode: statistics.median(times[2:]) for mode, times in seconds.items()}


def print_rows(name: str, hosts: list, modes: list[str], links: tuple[str, str], steps: int) -> None:
    for buckets, megabytes in BUCKET_MEGABYTES.items():
        seconds = run_on_hosts(partial(time_steps, modes, links, megabytes, steps), hosts)
        cells = [f"{seconds['stock'] / seconds[mode]:.2f}x" if mode in seconds else "" for mode in COLUMNS]
        print(f"| {name}, {buckets} | {seconds['stock'] * 1e3:.0f} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabits", type=int, default=400, help="the rate of each link")
    parser.add_argument("--steps", type=int, default=7, help="the median of this many is shown")
    parser.add_argument("--rounds", type=int, default=15, help="runs of each strategy on loopback")
    arguments = parser.parse_args()
    striped, steps, rate = ["interfaces", "deal", "split"], arguments.steps, arguments.megabits

    print(f"| Network | Stock step, ms | {' | '.join(COLUMNS.values())} |\n|{'---|' * 6}", flush=True)
    print_rows("Loopback, 2 ranks", [None] * 2, striped, ("lo", "lo"), 4 * steps)
    print_rows("Loopback, 4 ranks", [None] * 4, ["hierarchical"], ("lo", "lo"), steps)
    try:
        with two_hosts(rate) as (a, b):
            print_rows(f"Two {rate} Mbit links, 2 ranks", [a, b], striped, LINKS, steps)
            one_link = LINKS[0], LINKS[0]
            print_rows(f"One {rate} Mbit link, 2 x 2 ranks", [a, a, b, b], ["split", "hierarchical"], one_link, steps)
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        print(f"\nThe rate-limited links were left out. They need root and iproute2: {error}")

    cost = run_on_hosts(partial(measure_overhead, arguments.rounds), [None] * 2)
    print(f"\n| Lightning on loopback, 2 ranks, {cost['step'] * 1e3:.1f} ms a step | |\n|---|---|")
    print(f'| Step time of "ddp_rings" over "ddp" | {cost["rings"]:.3f} |')
    print(f"| Step time with the watchdog over without | {cost['watchdog']:.3f} |")
    print(f'| Spread between runs of "ddp" | {cost["spread"]:.1%} |')
    print(f"| CPU time of the watchdog's threads | {cost['threads']:.2%} |")
    print(f"| Lightning's calls to the watchdog's hooks | {cost['hooks']:.2%} |")


if __name__ == "__main__":
    main()
