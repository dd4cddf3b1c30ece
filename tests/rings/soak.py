"""Seeded random jobs under the watchdog. Healthy ones must be left alone, and faulty ones must name the right rank.

python -m tests.rings.soak --jobs 200
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import torch.distributed as dist

from rankwise import Watchdog, open_rings
from tests.rings.backends import device, set_timeout, start_world
from tests.rings.jobs import Job

COLLECTIVES = ("all_reduce", "all_gather", "barrier")
ROOTED = ("broadcast", "reduce", "gather", "scatter")
FAULTS = ("sleep", "raise", "SIGKILL", "SIGSTOP", "leave")
WAYS_OUT = ("stop", "return", "sys.exit", "os._exit")
# A healthy job's longest delay outlasts the watchdog's patience of a quarter of the timeout, and all its graces.
HEALTHY_TIMEOUT, LONGEST_DELAY, FAULTY_TIMEOUT = 24, 11, 6


class Step(NamedTuple):
    operation: str
    ring: int
    members: list  # the root or the sender comes first
    delays: dict  # seconds, by rank


class Program(NamedTuple):
    world: int
    nodes: int
    ring: list
    steps: list
    ways_out: list
    fault: str | None = None
    culprit: int | None = None
    fault_step: int | None = None


def draw_step(rng, world, ring, operations):
    operation, ring_id = rng.choice(operations), rng.choice([0, 0, 1])
    ranks = ring if ring_id else range(world)
    members = rng.sample(ranks, 2 if operation == "transfer" else len(ranks))
    return Step(operation, ring_id, members, {rank: rng.choice([0, 0, rng.uniform(0, 0.15)]) for rank in members})


def draw_program(seed, faulty):
    rng = random.Random(f"{seed} {faulty}")
    world = rng.choice([2, 3, 3, 4])
    ring = rng.sample(range(world), rng.randint(2, world))
    operations = [*COLLECTIVES, *ROOTED, "transfer", "transfer"]
    steps = [draw_step(rng, world, ring, operations) for _ in range(rng.randint(3, 8))]
    program = Program(world, rng.choice([1, world]), ring, steps, rng.choices(WAYS_OUT, k=world))
    if faulty:
        fault_step = rng.randrange(len(steps))
        culprit = rng.choice(steps[fault_step].members)
        steps.append(Step("all_reduce", 0, list(range(world)), {}))  # so that the job does need the culprit
        return program._replace(fault=rng.choice(FAULTS), culprit=culprit, fault_step=fault_step)
    # It ends with steps that some ranks are done with, and gone from, long before the others.
    steps += [draw_step(rng, world, ring, [*ROOTED, "gather", "transfer", "transfer"]) for _ in range(2)]
    slow_step = rng.choice([*steps[-2:] * 3, *steps])
    slow_step.delays[rng.choice(slow_step.members)] = rng.uniform(1, LONGEST_DELAY)
    return program


def take_step(step, group):
    rank, root = dist.get_rank(), step.members[0]
    value = torch.ones(4, device=device())
    pieces = [value.clone() for _ in step.members]
    if step.operation == "transfer":
        dist.send(value, step.members[1], group) if rank == root else dist.recv(value, root, group)
    elif step.operation in ("gather", "scatter"):
        getattr(dist, step.operation)(value, pieces if rank == root else None, root, group)
    elif step.operation in ROOTED:
        getattr(dist, step.operation)(value, root, group=group)
    else:
        arguments = {"all_reduce": [value], "all_gather": [pieces, value], "barrier": []}[step.operation]
        getattr(dist, step.operation)(*arguments, group=group)
    value.cpu()


def go_wrong(fault):
    if fault == "sleep":
        time.sleep(600)
    elif fault == "raise":
        raise ValueError("a corrupt sample")
    elif fault == "leave":
        sys.exit(0)
    os.kill(os.getpid(), getattr(signal, fault))


def run_program(backend, program):
    start_world(backend, timeout=40)  # gloo's transfers keep this one
    rank, rings = dist.get_rank(), open_rings({1: program.ring})
    watchdog = Watchdog().start()
    dist.barrier()
    for group in rings.values():
        set_timeout(FAULTY_TIMEOUT if program.fault else HEALTHY_TIMEOUT, group)
    for number, step in enumerate(program.steps):
        if (rank, number) == (program.culprit, program.fault_step):
            go_wrong(program.fault)
        if rank in step.members:
            time.sleep(step.delays.get(rank, 0))
            take_step(step, rings[step.ring])
    time.sleep(0.3)  # gloo can lose the last message of a process that exits at once
    way_out = program.ways_out[rank]
    if way_out == "stop":
        watchdog.stop()
    elif way_out == "sys.exit":
        sys.exit(0)
    elif way_out == "os._exit":
        os._exit(0)


def mistake_in(backend, seed, faulty):
    """What went wrong with one job, or None."""
    program = draw_program(seed, faulty)
    with tempfile.TemporaryDirectory() as folder:
        outcome = Job(folder, run_program, program.world, backend, program, nodes=program.nodes).finish()
    if faulty:
        headlines = [line for line in outcome.text.splitlines() if line.startswith("rankwise: the job has failed")]
        named = len(headlines) == 1 and f"held up by rank {program.culprit}." in headlines[0]
        is_right = named and None not in outcome.codes and not outcome.orphans
    else:
        is_right = outcome.codes == [0] * program.world and "has failed" not in outcome.text
    return None if is_right else f"seed {seed}: {program}\nexit codes {outcome.codes}\n{outcome.text[-3000:]}"


def soak(backend, seeds, faulty, at_once=8):
    with ThreadPoolExecutor(at_once) as pool:
        return list(filter(None, pool.map(lambda seed: mistake_in(backend, seed, faulty), seeds)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200, help="healthy jobs, and as many faulty ones")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--backend", choices=["gloo", "nccl"], default="gloo")
    parser.add_argument("--at-once", type=int, default=12)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.jobs)
    any_mistakes = False
    for faulty, good in ((False, "healthy jobs were left alone"), (True, "faulty jobs named the right rank and ended")):
        mistakes = soak(options.backend, seeds, faulty, options.at_once)
        print(*mistakes, f"{len(seeds) - len(mistakes)} of {len(seeds)} {good}.", sep="\n\n", flush=True)
        any_mistakes |= bool(mistakes)
    sys.exit(any_mistakes)


if __name__ == "__main__":
    from tests.rings import soak as module  # so that the ranks can import what they are sent

    module.main()
