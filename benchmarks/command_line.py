"""Times `rankwise plan` from launch to exit: `python -m benchmarks.command_line`."""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SENTENCE = "the quick brown fox jumps over the lazy dog "


def write_manifest(path: Path, rows: int, sentences: int) -> None:
    """A speech manifest with long-tailed durations, in the format that the suffix names."""
    rng, text = random.Random(0), SENTENCE * sentences
    with path.open("w") as file:
        file.write({".csv": "audio_filepath,duration,text\n", ".json": "["}.get(path.suffix, ""))
        for row in range(rows):
            audio, seconds = f"/data/{row}.wav", round(rng.lognormvariate(1.5, 0.6), 3)
            if path.suffix == ".csv":
                file.write(f'{audio},{seconds},"{text}"\n')
            else:
                end = "" if path.suffix == ".jsonl" else "," if row < rows - 1 else "]"
                file.write(f'{{"audio_filepath": "{audio}", "duration": {seconds}, "text": "{text}"}}{end}\n')


def run_plan(path: Path, rows: int) -> tuple[float, float]:
    """Seconds and peak megabytes of one run."""
    words = ["-m", "rankwise", "plan", str(path), "--max-tokens", "600", "--ranks", "8", "--json"]
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE) as process:
        output = process.stdout.read() if process.stdout else b""
        _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    if status or json.loads(output)["examples"] != rows:
        raise RuntimeError(f"rankwise plan did not read the {rows} rows of {path}.")
    return seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=5, help="the median of this many is shown")
    arguments = parser.parse_args()
    cases = [
        ("Start-up: JSON Lines", ".jsonl", 100, 2),
        ("Start-up: CSV", ".csv", 100, 2),
        ("JSON Lines", ".jsonl", arguments.rows, 2),
        ("JSON Lines, ten times the text", ".jsonl", arguments.rows, 20),
        ("CSV", ".csv", arguments.rows, 2),
        ("JSON array", ".json", arguments.rows, 2),
    ]
    print("| Manifest | Rows | File, MB | Seconds | Peak memory, MB |\n|---|---|---|---|---|")
    for name, suffix, rows, sentences in cases:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "manifest" + suffix)
            write_manifest(path, rows, sentences)
            runs = [run_plan(path, rows) for _ in range(arguments.runs)]
            seconds, peak = map(statistics.median, zip(*runs, strict=True))
            size = path.stat().st_size / 2**20
        print(f"| {name} | {rows:,} | {size:.0f} | {seconds:.2f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
