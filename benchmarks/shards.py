"""Shards beside Lhotse: speed on tar shards of audio, the time to resume, and the time to save on many ranks."""

import itertools
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from benchmarks import peers
from benchmarks.length_sets import long_tailed
from benchmarks.tables import heading, row
from rankwise import Shards, StreamBucketLoader
from rankwise.sources.streams.cursors import Cursor, Span
from rankwise.sources.streams.rounds import Dealing, Round, RoundSchedule
from rankwise.sources.streams.saved import Place, StreamProgress
from rankwise.sources.streams.supply import SupplyState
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
        for name, make in [("Lhotse", theirs), ("rankwise", ours)] * 2:  # the better of two turns each
            started = time.perf_counter()
            count = sum(len(batch["inputs"]) for batch in make(shards))
            rates[name] = max(rates.get(name, 0), count / (time.perf_counter() - started))
        for name, rate in rates.items():
            row(name, f"{rate:,.0f}", f"{rate / rates['Lhotse']:.2f}x")


def seconds_for(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def resume_time(position: int) -> None:
    """Both read cuts that cost nothing to store, so that the figure is the loaders' own."""
    from lhotse import CutSet

    lengths, budget = long_tailed(position + position // 5), 16_384
    shards = Shards(
        [range(first, min(first + 2000, len(lengths))) for first in range(0, len(lengths), 2000)],
        lambda ids: peers.cuts_for(lengths, ids),
    )

    class Cuts:
        def __iter__(self) -> Iterator:
            return iter(shards)

    def theirs() -> Any:
        return peers.lhotse_sampler(CutSet(Cuts()), budget, 30, 1, 0, 0)

    def ours() -> Any:
        return StreamBucketLoader(shards, length=lambda cut: cut.duration, max_tokens=budget, collate_fn=list)

    def resume(loader: Any, state: dict) -> None:
        loader.load_state_dict(state)
        next(iter(loader))

    heading(f"Resume at {position:,} examples", "Loader", "Seconds to the next batch", "Faster than Lhotse")
    seconds = {}
    for name, make in (("Lhotse", theirs), ("rankwise", ours)):
        first = make()
        next(total for total in itertools.accumulate(map(len, first)) if total >= position)
        seconds[name] = seconds_for(partial(resume, make(), first.state_dict()))
        row(name, f"{seconds[name]:.2f}", f"{seconds['Lhotse'] / seconds[name]:.0f}x")


def save_time(ranks: int, buffer: int = 10_000, rows: int = 400, open_shards: int = 12) -> None:
    """The round is made up, as one rank would hold it after the exchange: all ranks' lanes, and each example's row."""
    rng, items = np.random.default_rng(0), ranks * buffer
    round = Round(np.ones(items), np.ones(items, dtype=np.int32), np.arange(ranks + 1) * buffer, key=0, is_last=False)
    dealing = Dealing(rng.integers(rows, size=items), np.repeat(np.arange(ranks), buffer), rows, own=[])
    schedule = RoundSchedule(round, dealing, None, replicas=ranks, accumulation=1, padded=True)
    spans = [
        [
            Span(Cursor(read=777, last=2**61, shard=rank * open_shards + lane), buffer // open_shards, 2**61)
            for lane in range(open_shards)
        ]
        for rank in range(ranks)
    ]
    state = SupplyState(0, spans, rng.random(100_000) < 0.5)
    loader = StreamBucketLoader(Shards(range(100_000), range), length=int, max_tokens=1, num_replicas=ranks, rank=0)

    def save_once() -> float:
        place = Place({"": state}, {"": None}, round=0)  # a new one has nothing cached
        loader.move_to(Position(0, rows // 2, StreamProgress(place, schedule, rows // 2)))
        return seconds_for(loader.state_dict)

    heading(f"state_dict() in the middle of buffers of {buffer:,}", "Simulated ranks", "Milliseconds")
    row(ranks, f"{1000 * np.median([save_once() for _ in range(5)]):.0f}")


def run(scale: float = 1) -> None:
    audio_speed(int(2400 * scale))
    resume_time(int(1_000_000 * scale))
    save_time(512)
