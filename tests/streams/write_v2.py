"""Wrote streams_v2.json, from a checkout of commit 10aec52: `python -m tests.streams.write_v2 FILE`."""

import itertools
import json
import sys
from pathlib import Path

from rankwise import Mix, Shards
from tests.ranks import run_ranks
from tests.streams.sources import Stream, resumed, shard_loader, shards_of, stream_loader, take
from tests.streams.write_v1 import LOADERS as VERSION_1_LOADERS

UNEVEN = [90, 3, 40, 0, 7, 60]


def read_file(path):
    first = int(Path(path).stem) * 50
    return range(first, first + 50)


class Numbers:
    def __init__(self, *bounds):
        self.numbers = range(*bounds)

    def __iter__(self):
        return iter(self.numbers)


def mix(large, small, **options):
    return shard_loader(
        Mix({"large": large, "small": small}, weights={"large": 2, "small": 1}, epoch_size=240), **options
    )


LOADERS = {
    **VERSION_1_LOADERS,
    "step_tokens": lambda: stream_loader(Stream(200), step_tokens=240, buffer_size=64),
    "shards": lambda: shard_loader(shards_of(UNEVEN)),
    "files": lambda: shard_loader(Shards([f"corpus/{number}.tar" for number in range(4)], read_file)),
    "mix of shards": lambda: mix(shards_of([40] * 4), shards_of([20] * 2, first=1000)),
    "mix of streams": lambda: mix(Numbers(160), Numbers(1000, 1040), sharded=False),
    "mix of both": lambda: mix(shards_of([40] * 4), Numbers(1000, 1040), sharded=False),
}


def _run(name, state, steps):
    loader = resumed(LOADERS[name](), state)
    return take(loader, steps), loader.state_dict()


def record(name, *runs):
    """The state after some runs, each of (ranks, steps), and the ids that those trained in the last one's epoch."""
    trained, state = [], None
    for ranks, steps in runs:
        shares, (state, *_) = zip(*run_ranks(_run, ranks, name, state, steps), strict=True)
        trained = [] if steps is None else [*trained, *itertools.chain(*itertools.chain(*shares))]
    return {"loader": name, "trained": trained, "state": state}


if __name__ == "__main__":
    records = {name: record(name, (2, None), (2, 9)) for name in LOADERS}
    records["shards, dealt again"] = record("shards", (3, 2), (2, 2))
    records["mix, between epochs"] = record("mix of shards", (2, None))
    records["state, between epochs"] = record("sharded with state", (2, None))
    Path(sys.argv[1]).write_text(json.dumps(records))
