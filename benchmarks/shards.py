"""Shards: speed on tar shards of audio and on Parquet, the time to resume, and the time to save on many ranks."""

import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmarks import peers
from benchmarks.length_sets import long_tailed
from benchmarks.tables import heading, row
from rankwise import PadCollator, Shards, StreamBucketLoader
from rankwise.planning import EpochPlan
from rankwise.sources.planned import Schedule
from rankwise.sources.streams.checkpoint import Cursor, Place, Span, StreamProgress, StreamState
from rankwise.state.position import Position

RATE, SECONDS_A_BATCH, WORKERS = 16_000, 200, 2


def write_shar(folder: Path, examples: int) -> list[dict[str, list[str]]]:
    """Utterances of 2 to 16 seconds as FLAC, in Lhotse's tar shards."""
    import soundfile
    from lhotse import CutSet, Recording, SupervisionSegment

    rng, cuts = np.random.default_rng(0), []
    for number in range(64):
        path = folder / f"{number}.wav"
        soundfile.write(path, rng.normal(0, 0.01, int(RATE * rng.uniform(2, 16))), RATE)
        cut = Recording.from_file(path).to_cut()
        cut.supervisions = [SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, text="a word")]
        cuts.append(cut)
    many = CutSet.from_cuts(cuts[index % len(cuts)].with_id(f"cut{index}") for index in range(examples))
    paths = many.to_shar(folder, fields={"recording": "flac"}, shard_size=max(1, examples // 16))
    return [{"cuts": [cuts], "recording": [tar]} for cuts, tar in zip(paths["cuts"], paths["recording"], strict=True)]


def audio_speed(examples: int) -> None:
    from lhotse import CutSet, Fbank
    from lhotse.dataset import IterableDatasetWrapper, K2SpeechRecognitionDataset, OnTheFlyFeatures

    dataset = K2SpeechRecognitionDataset(input_strategy=OnTheFlyFeatures(Fbank()))

    def theirs(shards: list[dict[str, list[str]]]) -> DataLoader:
        fields = {field: [shard[field][0] for shard in shards] for field in shards[0]}
        cuts = CutSet.from_shar(fields, split_for_dataloading=True, shuffle_shards=True)
        sampler = peers.lhotse_sampler(
            cuts, SECONDS_A_BATCH, 30, 1, 0, 0, duration_bins=list(np.linspace(2, 16, 31)[1:-1])
        )
        return DataLoader(IterableDatasetWrapper(dataset, sampler), batch_size=None, num_workers=WORKERS)

    def ours(shards: list[dict[str, list[str]]]) -> StreamBucketLoader:
        return StreamBucketLoader(
            Shards(shards, CutSet.from_shar),
            length=lambda cut: cut.duration,
            max_tokens=SECONDS_A_BATCH,
            collate_fn=lambda cuts: dataset[CutSet.from_cuts(cuts)],
            num_workers=WORKERS,
        )

    heading(f"Tar shards of FLAC to filterbanks, {WORKERS} workers", "Loader", "Examples a second", "Over Lhotse")
    with tempfile.TemporaryDirectory() as folder:
        shards = write_shar(Path(folder), examples)
        rates: dict[str, float] = {}
        for name, make in [("Lhotse", theirs), ("rankwise", ours)] * 3:  # the best of three turns each
            started = time.perf_counter()
            count = sum(len(batch["inputs"]) for batch in make(shards))
            rates[name] = max(rates.get(name, 0), count / (time.perf_counter() - started))
        for name, rate in rates.items():
            row(name, f"{rate:,.0f}", f"{rate / rates['Lhotse']:.2f}x")


def read_parquet(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet

    for batch in pyarrow.parquet.ParquetFile(path).iter_batches(batch_size=1024):
        yield from batch.to_pylist()


class ParquetRows(IterableDataset):
    """The same files for a stock DataLoader, split among its workers."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = get_worker_info()
        own = self.paths if worker is None else self.paths[worker.id :: worker.num_workers]
        return itertools.chain.from_iterable(map(read_parquet, own))


def parquet_speed(examples: int) -> None:
    """Both loaders read with one function and pad with one collator, and their batches are as many."""
    import pyarrow
    import pyarrow.parquet

    rng, lengths, batch_size = np.random.default_rng(0), long_tailed(examples), 32
    heading("Tokenized Parquet to padded batches", "Workers", "Stock, examples a second", "rankwise", "Over stock")
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder) / f"{number}.parquet" for number in range(16)]
        for path, own in zip(paths, np.array_split(lengths.astype(int), len(paths)), strict=True):
            tokens = [rng.integers(50_000, size=length, dtype=np.int32) for length in own]
            pyarrow.parquet.write_table(pyarrow.table({"input_ids": tokens}), path)
        for workers in (0, WORKERS):
            options = {"batch_size": batch_size, "collate_fn": PadCollator(), "num_workers": workers}
            stock = DataLoader(ParquetRows(paths), **options)
            ours = StreamBucketLoader(Shards(paths, read_parquet), length=lambda row: len(row["input_ids"]), **options)
            theirs, own = (
                examples / min(seconds_for(partial(drain, each)) for _ in range(2)) for each in (stock, ours)
            )
            row(workers, f"{theirs:,.0f}", f"{own:,.0f}", f"{own / theirs:.2f}x")


def drain(loader: DataLoader) -> None:
    for _ in loader:
        pass


def seconds_for(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def resume_time(position: int) -> None:
    """Both read the same cuts as JSON Lines: Lhotse from one file with its index, which it needs, and we by shard."""
    from lhotse import CutSet

    lengths, budget = long_tailed(position + position // 5), 16_384

    def theirs() -> Any:
        return peers.lhotse_sampler(CutSet.from_file(whole, indexed=True), budget, 30, 1, 0, 0)

    def ours() -> Any:
        shards = Shards(paths, CutSet.from_jsonl_lazy)
        return StreamBucketLoader(shards, length=lambda cut: cut.duration, max_tokens=budget, collate_fn=list)

    def resume(loader: Any, state: dict) -> None:
        loader.load_state_dict(state)
        next(iter(loader))

    heading(f"Resume at {position:,} examples", "Loader", "Seconds to the next batch", "Faster than Lhotse")
    with tempfile.TemporaryDirectory() as folder:
        whole, paths = Path(folder) / "cuts.jsonl", []
        for start in range(0, len(lengths), 2000):
            paths.append(Path(folder) / f"{start}.jsonl")
            CutSet.from_cuts(peers.cuts_for(lengths, range(start, min(start + 2000, len(lengths))))).to_file(paths[-1])
        whole.write_bytes(b"".join(path.read_bytes() for path in paths))
        seconds = {}
        for name, make in (("Lhotse", theirs), ("rankwise", ours)):
            first = make()
            next(total for total in itertools.accumulate(map(len, first)) if total >= position)
            seconds[name] = seconds_for(partial(resume, make(), first.state_dict()))
            row(name, f"{seconds[name]:.2f}", f"{seconds['Lhotse'] / seconds[name]:.1f}x")


def save_time(ranks: int, buffer: int = 10_000, rows: int = 400, open_shards: int = 12) -> None:
    """The buffer is made up, as one rank would hold it after the exchange: all ranks' shards, and their plan."""
    rng, items = np.random.default_rng(0), ranks * buffer
    members, table = rng.permutation(items), np.arange(rows * ranks).reshape(rows, ranks)
    bounds = np.linspace(0, items, table.size + 1).astype(np.int64)
    plan = EpochPlan(members, members, bounds, 0, None, table, np.arange(rows), seed=0, epoch=0)
    nothing = np.zeros(items, dtype=bool)
    schedule = Schedule(plan, np.ones(items), items, accumulation=1, mean_step=(1, 1), packed=False, unusable=nothing)
    spans = [
        [
            Span(Cursor(rank * open_shards + shard, epoch=0, read=777, last=2**61), buffer // open_shards, 2**61)
            for shard in range(open_shards)
        ]
        for rank in range(ranks)
    ]
    state = StreamState(0, spans, rng.random(100_000) < 0.5)
    loader = StreamBucketLoader(Shards(range(100_000), range), length=int, max_tokens=1, num_replicas=ranks, rank=0)

    def save_once() -> float:
        place = Place({"": state}, {"": None}, number=0)  # a new one has nothing cached
        loader.move_to(Position(0, rows // 2, StreamProgress(place, schedule, rows // 2)))
        return seconds_for(loader.state_dict)

    heading(f"state_dict() in the middle of buffers of {buffer:,}", "Simulated ranks", "Milliseconds")
    row(ranks, f"{1000 * np.median([save_once() for _ in range(5)]):.0f}")


def run(scale: float = 1) -> None:
    audio_speed(int(2400 * scale))
    parquet_speed(int(40_000 * scale))
    resume_time(int(100_000 * scale))
    save_time(512)
