"""Runs the batching benchmarks and prints their tables as Markdown. docs/benchmarks.md has the method."""

import argparse
from pathlib import Path

from benchmarks import (
    auto,
    finetuning,
    groups,
    learning,
    mixing,
    noise,
    overhead,
    packing,
    planning,
    shards,
    streams,
    training,
    waste,
)
from benchmarks.length_sets import length_sets

PARTS = (
    "learning",
    "noise",
    "auto",
    "waste",
    "packing",
    "groups",
    "planning",
    "streams",
    "shards",
    "mixing",
    "training",
    "overhead",
    "finetuning",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--lengths", type=Path, metavar="FOLDER", help=".npy files to use beside the made-up sets")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="where to draw waste against skew")
    parser.add_argument("--learning-plot", type=Path, metavar="FILE", help="where to draw extra data against noise")
    parser.add_argument(
        "--learning-results",
        type=Path,
        default=learning.DEFAULT_RESULTS,
        metavar="FILE",
        help="where the learning runs are kept (default: %(default)s)",
    )
    parser.add_argument("--huge", action="store_true", help="also plan 100M lengths, which takes 3 GB")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {', '.join(PARTS)}")
    sets = length_sets(options.lengths)
    runs = {
        "learning": lambda: learning.run(options.learning_results, options.learning_plot),
        "noise": noise.run,
        "auto": auto.run,
        "waste": lambda: waste.run(sets, options.plot),
        "packing": lambda: packing.run(sets),
        "groups": lambda: groups.run(sets),
        "planning": lambda: planning.run(options.huge),
        "streams": lambda: streams.run(sets),
        "shards": shards.run,
        "mixing": lambda: mixing.run(sets),
        "training": training.run,
        "overhead": overhead.run,
        "finetuning": finetuning.run,
    }
    for part in options.parts or PARTS:
        runs[part]()


if __name__ == "__main__":
    main()
