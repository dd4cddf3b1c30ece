"""Datasets and runs at the edges of what streams take, each of which once lost examples or changed the steps."""

import itertools
import json
import multiprocessing
import random
import re
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import datasets
import numpy as np
import psutil
import pytest
import torch
import webdataset
from lhotse import CutSet
from lhotse.dataset import CutMix
from lhotse.testing.dummies import dummy_cut, dummy_recording

from rankwise import BucketLoader, FixedShapes, Mix, PositionError, Shards, StreamBucketLoader, StreamError
from rankwise.distributed.membership import Membership
from rankwise.loading.loader import Loader
from rankwise.planning import PlanOptions, TimeRates
from rankwise.sources.streams.datasets import Opened, Stream
from rankwise.sources.streams.layout import Layout
from rankwise.sources.streams.reading import Measures
from rankwise.sources.streams.source import StreamSource
from rankwise.sources.workers import WorkerOptions
from tests.lightning.harness import Recorder, trainer_for
from tests.ranks import run_ranks
from tests.streams import sources
from tests.streams.sources import as_batch, length_of, resumed, saved, shard_loader, shards_of, stream_loader, take
from tests.streams.test_steps import LENGTHS, Numbers, joined, optimizer_steps
from tests.toy import example, ids_in


def _examples(shard):
    return (example(index, length_of(index)) for index in shard)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_mix_that_lightning_builds_anew_each_epoch_goes_on_through_its_sources(workers):
    loaders, children = [], []

    class Reloading(Recorder):
        def train_dataloader(self):
            parts = {
                name: Shards(shards_of([20] * 5, first).shards, _examples) for name, first in (("a", 0), ("b", 100))
            }
            mix = Mix(parts, weights={"a": 1, "b": 1}, epoch_size=40)
            loaders.append(stream_loader(mix, sharded=None, max_tokens=200, num_workers=workers))
            children.append(len(multiprocessing.active_children()))
            return loaders[-1]

    module = Reloading()
    trainer_for(1, max_epochs=5, reload_dataloaders_every_n_epochs=1).fit(module)
    assert len(loaders) == 5
    assert ids_in(ids for _, _, ids in module.trained) == list(range(200))
    assert max(children) <= children[0] + 2 * workers


@pytest.mark.parametrize("first", [0, 1000], ids=["the same data", "other data"])
def test_a_new_loader_goes_on_from_an_epoch_that_was_cut_short_if_its_data_is_the_same(first):
    earlier = shard_loader(Numbers(range(100)), sharded=False)
    before = take(earlier, 7)
    later = shard_loader(Numbers(range(first, first + 100)), sharded=False)
    later.continue_from(earlier)
    assert ids_in((before if not first else []) + take(later)) == list(range(first, first + 100))


def test_a_new_loader_goes_on_with_the_same_iterator():
    numbers = iter(range(1000))
    earlier, later = (shard_loader(numbers, sharded=False) for _ in range(2))
    take(earlier, 3)
    later.continue_from(earlier)
    assert ids_in(take(later))[-900:] == list(range(100, 1000))


def test_only_the_source_that_has_changed_starts_afresh_under_a_new_loader(capsys):
    def make(first):
        parts = {"same": Numbers(range(100)), "other": Numbers(range(first, first + 100))}
        return shard_loader(Mix(parts, weights={"same": 1, "other": 1}, epoch_size=100), sharded=False)

    earlier, later = make(1000), make(2000)
    take(earlier)
    later.continue_from(earlier)
    assert ids_in(take(later)) == [*range(50, 100), *range(2000, 2050)]
    assert "'other' gives other examples" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name",
    ["{}/day={}/part-0.jsonl".format, lambda root, day: {"cuts": [f"{root}/{day}/cuts.gz"]}, "host/get?{1}".format],
)
def test_shards_that_share_a_file_name_cannot_trade_places_but_may_move(name):
    def loader(root, days):
        rows = {repr(name(root, day)): range(50 * day, 50 * day + 50) for day in days}
        return shard_loader(Shards([name(root, day) for day in days], lambda shard: rows[repr(shard)]))

    first = loader("/here", range(8))
    before = take(first, 50)
    assert ids_in(before + take(resumed(loader("/there", range(8)), saved(first)))) == list(range(400))
    with pytest.raises(PositionError, match="other data"):
        resumed(loader("/here", [7, 1, 2, 3, 4, 5, 6, 0]), saved(first))


class Faulty:
    def __init__(self, error, at=(63,)):
        self.error, self.at = error, at

    def __len__(self):
        return 300

    def __getitem__(self, index):
        if index in self.at:
            raise self.error
        return index


@pytest.mark.parametrize("error", [StopIteration, IndexError])
@pytest.mark.parametrize("in_shard", [False, True])
def test_an_example_cannot_end_an_indexed_dataset(error, in_shard):
    dataset, sharded = (Shards([error], Faulty), None) if in_shard else (Faulty(error), False)
    with pytest.raises(StreamError, match=error.__name__):
        take(shard_loader(dataset, sharded=sharded))
    assert len(ids_in(take(shard_loader(dataset, sharded=sharded, skip_bad_examples=0.01)))) == 299


@pytest.mark.parametrize(("before", "after"), [(range(0, 300, 10), ()), ((), range(0, 300, 10))])
def test_a_resume_goes_on_where_a_read_error_has_come_or_gone(before, after):
    first, second = (
        shard_loader(Faulty(OSError, at), sharded=False, shuffle=False, skip_bad_examples=0.2) for at in (before, after)
    )
    trained = ids_in(take(first, 9) + take(resumed(second, saved(first))))
    assert len(set(trained)) == len(trained)
    assert set(trained) >= set(range(300)) - {*before, *after}


@pytest.mark.parametrize("share_of", ["examples", "length"])
def test_a_first_epoch_that_learns_its_sources_sizes_has_one_size(share_of):
    def sizes(buffer_size):
        parts = {"small": Numbers(range(30)), "large": Numbers(range(100, 700))}
        mix = Mix(parts, weights={"small": 1, "large": 2}, share_of=share_of)
        loader = shard_loader(mix, sharded=False, buffer_size=buffer_size, max_tokens=300)
        return [len(ids_in(take(loader))) for _ in range(2)]

    found = [sizes(buffer_size) for buffer_size in (50, 333, 5000)]
    assert found == [[900 if share_of == "examples" else found[0][0], 630]] * 3


@pytest.mark.parametrize("size", [{"step_tokens": 1000, "max_tokens": 1000}, {"batch_size": 50}])
def test_a_tiny_source_leaves_the_steps_their_size(size):
    def make():
        mix = Mix(
            {"tiny": shards_of([5]), "large": shards_of([400] * 2, 100)},
            weights={"tiny": 1, "large": 2},
            epoch_size=1200,
        )
        return shard_loader(mix, **{"buffer_size": 1000, "max_tokens": None} | size)

    steps, first = optimizer_steps(make()), make()
    times = Counter(ids_in(steps))
    assert [times[index] for index in range(5)] == [80] * 5
    assert len(steps) == 24 if "batch_size" in size else len(steps) <= 1.25 * sum(map(length_of, ids_in(steps))) / 1000
    assert optimizer_steps(first, 6) + optimizer_steps(resumed(make(), saved(first))) == steps


def _small_buffers(state, steps):
    options = {"length": LENGTHS.__getitem__, "max_tokens": 8000, "step_tokens": 16_000, "buffer_size": 200}
    loader = resumed(shard_loader(shards_of([250] * 12), **options), state)
    return optimizer_steps(loader, steps), saved(loader)


def _whole_and_begun():
    return _small_buffers(None, None)[0], *_small_buffers(None, 3)


def test_shards_keep_their_steps_on_ranks_whose_one_buffer_could_not_hold_them():
    whole, before, (state, *_) = zip(*run_ranks(_whole_and_begun, 3), strict=True)
    steps = joined(before) + _small_buffers(state, None)[0]
    assert ids_in(steps) == list(range(3000))
    assert len(steps) == pytest.approx(len(joined(whole)), abs=1)


def test_step_tokens_at_max_tokens_takes_as_many_batches_from_any_source():
    options = {"max_tokens": 8000, "step_tokens": 8000}
    streams = [(shards_of([500] * 6), None), (Numbers(range(3000)), False)]
    found = [shard_loader(data, sharded=sharded, **options).accumulation for data, sharded in streams]
    assert found == [BucketLoader(range(3000), LENGTHS[:3000], **options).accumulation] * 2


def test_the_sample_that_settles_the_accumulation_takes_nothing_from_the_data():
    for dataset in (iter(sources.Stream(300)), sources.Stateful(300)):
        loader = stream_loader(dataset, step_tokens=400, max_batch_size=2, buffer_size=100)
        assert loader.accumulation >= 15
        assert ids_in(take(loader)) == list(range(300))


def test_the_steps_of_an_indexed_mix_that_drops_do_not_depend_on_max_tokens():
    def steps(max_tokens):
        mix = Mix(
            {"a": range(600), "b": range(600, 800)}, lengths={"a": LENGTHS[:600], "b": LENGTHS[600:800]}, temperature=3
        )
        options = {"step_tokens": 4000, "max_tokens": max_tokens, "oversize": "drop", "collate_fn": as_batch}
        return [sorted(i for i in step if LENGTHS[i] <= 200) for step in optimizer_steps(BucketLoader(mix, **options))]

    assert steps(200) == steps(4000)


class Rows:
    """It can be iterated and read by index."""

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return range(200)[index]

    def __iter__(self):
        return iter(range(200))


class Reshuffling(Rows):
    def __iter__(self):
        return iter(random.sample(range(200), 200))

    def __getitem__(self, index):
        return next(itertools.islice(self, index, None))


@pytest.mark.parametrize("kind", [Rows, Reshuffling])
def test_an_object_that_can_be_read_both_ways_is_shuffled_and_whole(kind):
    loader = shard_loader(kind(), sharded=False)
    epochs = [take(loader), take(loader)]
    assert [ids_in(epoch) for epoch in epochs] == [list(range(200))] * 2
    assert ids_in(epochs[0][:12]) != ids_in(epochs[1][:12])
    assert max(ids_in(epochs[0][:4])) > 100
    before = take(loader, 5)
    assert ids_in(before + take(resumed(shard_loader(kind(), sharded=False), saved(loader)))) == list(range(200))


@pytest.mark.parametrize("version", ["1", "2"])
def test_such_an_object_resumes_as_an_earlier_release_read_it(version):
    """Each release wrote its state after `take(shard_loader(Rows(), sharded=False), 9)`."""
    fixture = json.loads((Path(__file__).parent / "both_ways.json").read_text())[version]
    first = resumed(shard_loader(Rows(), sharded=False), fixture["state"])
    before = take(first, 9)
    second = resumed(shard_loader(Rows(), sharded=False), saved(first))
    assert ids_in(fixture["trained"] + before + take(second)) == list(range(200))
    assert max(ids_in(take(second, 4))) > 100


@pytest.mark.parametrize("is_closed", [True, False])
def test_a_state_from_before_the_first_batch_rewinds_a_stream_that_keeps_its_place(is_closed):
    loader = stream_loader(sources.Stateful(60), buffer_size=16)
    state, batches = saved(loader), iter(loader)
    next(batches), next(batches)
    if is_closed:
        batches.close()
    assert ids_in(take(resumed(loader, state))) == list(range(60))


class StateAfterIter(torch.utils.data.IterableDataset):
    start = 0

    def __iter__(self):
        self.place, self.start = self.start, 0
        while self.place < 100:
            self.place += 1
            yield self.place - 1

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.start = state["place"]


def test_a_state_may_need_what_iter_makes():
    first = shard_loader(StateAfterIter(), sharded=False)
    before = take(first, 12)
    second = resumed(shard_loader(StateAfterIter(), sharded=False), saved(first))
    assert [ids_in(before + take(second)), ids_in(take(second))] == [list(range(100))] * 2


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("size", [{"batch_size": 8}, {"max_tokens": 1000}, {"max_tokens": 2000, "step_tokens": 4000}])
def test_a_measured_time_replans_the_rest_of_a_buffer_in_as_many_steps(size, workers):
    def run(rates):
        options = {"length": LENGTHS.__getitem__, "sharded": False, "buffer_size": 1000, "collate_fn": as_batch}
        options |= {"num_replicas": 2, "seed": 0, "quadratic_length": "auto", "num_workers": workers, **size}
        ranks = []
        for rank in range(2):
            loader = StreamBucketLoader(iter(range(1000)), rank=rank, **options)  # which cannot be read again
            loader.set_epoch(0)
            before = optimizer_steps(loader, 3)
            loader.source.revise(measured_time=rates)
            loader.move_to(loader.state.tracker.trained)
            ranks.append(before + optimizer_steps(loader))
        return joined(ranks)

    plain, timed = run(None), run(TimeRates(token=1, pair=0.05))
    assert ids_in(timed) == list(range(1000))
    assert timed[:3] == plain[:3]
    assert timed[3:] != plain[3:]
    assert len(timed) == len(plain)


def test_fixed_shapes_hold_an_example_longer_than_any_in_the_first_buffer():
    options = {
        "sharded": False,
        "buckets": FixedShapes(3),
        "collate_fn": lambda examples: (list(examples), examples.shape),
    }
    batches = list(
        shard_loader(Numbers(range(200)), length=lambda index: 55 if index == 150 else length_of(index), **options)
    )
    assert ids_in(ids for ids, _ in batches) == list(range(200))
    assert len({shape for _, shape in batches}) == 3
    assert ([150], (1, 60)) in batches


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_filler_for_a_batch_of_bad_examples_is_of_its_group(is_stream):
    def collate(indices):
        return [index + 0 // (index % 11) for index in indices]

    options = {"batch_size": 1, "sync_groups": True, "skip_bad_examples": 0.2, "collate_fn": collate}
    if is_stream:
        loader = StreamBucketLoader(
            Numbers(range(100)), groups=lambda index: torch.tensor(index % 4), sharded=False, **options
        )
    else:
        loader = BucketLoader(range(100), groups=np.arange(100) % 4, **options)
    found = [(batch[0] % 4, loader.step.group, loader.filler) for batch in loader]
    assert all(group == named for group, named, _ in found)
    assert Counter(group for group, _, _ in found) == dict.fromkeys(range(4), 25)
    assert sum(is_filler for *_, is_filler in found) == 10


@pytest.mark.parametrize("groups", ["sources", {"a": ["a"] * 20, "b": ["b"] * 12}, "streamed"])
def test_a_mix_with_no_lengths_is_batched_by_its_sources(groups):
    mix, options = Mix({"a": range(20), "b": range(20, 32)}), {"batch_size": 4, "max_batch_size": 4, "collate_fn": list}
    if groups == "streamed":
        loader = StreamBucketLoader(mix, groups="sources", sharded=False, **options)
    else:
        loader = BucketLoader(mix, groups=groups, **options)
    found = [(loader.step.group, {"ab"[index >= 20] for index in batch}, len(batch)) for batch in loader]
    assert sorted(found) == [("a", {"a"}, 4)] * 5 + [("b", {"b"}, 4)] * 3


def test_a_mix_within_a_mix_divides_its_share_and_follows_new_weights():
    inner = Mix(
        {"en": range(90), "de": range(30)}, lengths={"en": [3] * 90, "de": [4] * 30}, weights={"en": 2, "de": 1}
    )
    mix = Mix({"speech": inner, "text": range(40)}, lengths={"text": [5] * 40}, weights={"speech": 3, "text": 1})
    loader = BucketLoader(mix, max_tokens=40, collate_fn=list)
    assert Counter(name for _ in loader for name in loader.step.sources) == {
        "speech/en": 80,
        "speech/de": 40,
        "text": 40,
    }
    inner.weights = {"en": 1, "de": 0}
    assert Counter(name for _ in loader for name in loader.step.sources) == {"speech/en": 120, "text": 40}


class Table(Stream):
    """A new kind of source, which goes straight to a saved row. docs/architecture.md shows it."""

    def open(self, shard):
        first = shard.cursor.read - shard.cursor.read % shard.block
        return Opened(iter(self.dataset.rows_from(first)), position=first)


def test_a_new_kind_of_source_only_says_how_to_open_a_shard():
    class Database:
        def rows_from(self, first):
            starts.append(first)
            return range(first, 200)

    def make():
        table = Table(Database(), sharded=False)
        layout = Layout({"": table}, sharded=False, buffer_size=64, buffer_bytes=10**9, shuffle=True)
        source = StreamSource(table.dataset, layout, Measures(length_of), PlanOptions(batch_size=4))
        options = {"collate_fn": as_batch, "on_mismatch": "error", "keep_step_size": True}
        return Loader(source, Membership(None, None, 0), WorkerOptions(), **options)

    starts, first = [], make()
    assert ids_in(take(first, 20) + take(resumed(make(), saved(first)))) == list(range(200))
    assert starts == [0, 64]


@pytest.mark.parametrize("kind", ["stateful", "shards", "mix"])
def test_a_groups_remainder_waits_for_the_next_buffer_across_any_resume(kind):
    def make():
        options = {"groups": lambda index: index % 7, "batch_size": 6, "max_batch_size": 6, "max_tokens": None}
        if kind == "stateful":
            return shard_loader(StateAfterIter(), sharded=False, buffer_size=70, **options)
        parts = {"a": shards_of([20, 15]), "b": shards_of([9, 40, 16], 35)}
        mix = Mix(parts, weights={"a": 1, "b": 1}, epoch_size=280)
        return shard_loader(mix if kind == "mix" else shards_of([30] * 8), buffer_size=100, **options)

    whole, broken, state = take(make()), [], None
    while len(broken) < len(whole):
        loader = resumed(make(), state)
        broken, state = broken + take(loader, 5), saved(loader)
    assert broken == whole
    assert max(Counter(batch[0] % 7 for batch in whole if len(batch) < 6).values()) == 1
    times = Counter(ids_in(whole))
    assert set(times.values()) == {1} if kind != "mix" else [times[index] for index in range(35)] == [4] * 35


def test_a_group_that_never_fills_a_batch_is_not_held_for_ever():
    options = {"groups": lambda index: index == 3, "batch_size": 4, "max_tokens": None, "sharded": False}
    assert [3] in take(shard_loader(itertools.count(), **options), 100)


@pytest.mark.parametrize("by_count", [False, True])
def test_the_recipes_skip_a_corrupt_record(tmp_path, by_count):
    (tmp_path / "0.jsonl").write_bytes(b'{"id": 0}\n{"id": \xff\n{"id": 1}\n')
    (tmp_path / "0.txt").write_text('{"id": 2}\n{"id": \n{"id": 3}\n')
    with webdataset.TarWriter(str(tmp_path / "0.tar")) as tar:
        for key, data in enumerate([b'{"id": 4}', b'{"id": ', b'{"id": 5}']):
            tar.write({"__key__": str(key), "json": data})
    text = datasets.load_dataset("text", data_files=str(tmp_path / "0.txt"), split="train", streaming=True)
    names = {"json": json, "webdataset": webdataset, "stream": text}
    page = (Path(__file__).parents[2] / "docs/shards.md").read_text(encoding="utf-8")
    for function in re.findall(r"^def .*\n(?:    .*\n)+", page, re.MULTILINE):
        exec(function, names)
    parts = {
        "lines": Shards([tmp_path / "0.jsonl"], names["read_lines"]),
        "datasets": Shards([0], names["read_part"]),
        "tar": Shards([tmp_path / "0.tar"], names["read_tar"]),
    }
    mix = Mix(parts, weights=None if by_count else dict.fromkeys(parts, 1))
    loader = StreamBucketLoader(mix, length=len, batch_size=2, skip_bad_examples=0.5, collate_fn=list)
    assert sorted(row.get("json", row)["id"] for batch in loader for row in batch) == list(range(6))
    assert loader.skipped_examples == 3


@pytest.mark.slow
def test_the_recipe_for_cut_mix_draws_anew_in_each_batch_and_alike_on_a_resume():
    cuts = [dummy_cut(number, duration=1.0, recording=dummy_recording(number, with_data=False)) for number in range(40)]

    def collate(indices):
        noise = CutMix(CutSet.from_cuts(cuts), p=1, seed=random.getrandbits(31), pad_to_longest=False)
        return [cut.tracks[1].snr for cut in noise(CutSet.from_cuts(cuts[index] for index in indices))]

    def make():
        return shard_loader(shards_of([20, 20]), length=lambda _: 15, collate_fn=collate, num_workers=2)

    whole, first = make(), make()
    epochs = [list(whole), list(whole)]
    assert len({tuple(batch) for epoch in epochs for batch in epoch}) == 20
    assert list(itertools.islice(first, 3)) + list(resumed(make(), saved(first))) == epochs[0]


KILLED = """
import multiprocessing, os, signal, time, torch
from rankwise import Shards, StreamBucketLoader

def collate(examples):
    if torch.utils.data.get_worker_info().id == 1:
        time.sleep(600)  # stuck for certain, as a worker is by chance when a request is only half sent
    return len(examples)

shards = Shards(range(8), lambda shard: (os.urandom(100_000) for _ in range(500)))
loader = StreamBucketLoader(shards, length=len, batch_size=4, buffer_size=200, collate_fn=collate, num_workers=2)
batches = iter(loader)
next(batches)
print(*(worker.pid for worker in multiprocessing.active_children()), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_workers_that_are_stuck_or_hold_unsent_examples_end_when_their_rank_is_killed():
    def is_running(worker):
        with suppress(psutil.NoSuchProcess):
            return worker.status() != psutil.STATUS_ZOMBIE
        return False

    with subprocess.Popen([sys.executable, "-c", KILLED], stdout=subprocess.PIPE) as rank:
        workers = [psutil.Process(int(pid)) for pid in rank.stdout.readline().split()]
    deadline = time.monotonic() + 30
    while any(map(is_running, workers)) and time.monotonic() < deadline:
        time.sleep(0.1)
    left = list(filter(is_running, workers))
    for worker in left:
        worker.kill()
    assert (len(workers), left) == (4, [])
