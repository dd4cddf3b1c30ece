import itertools
import json
import random
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch.distributed as dist
import webdataset
from datasets.distributed import split_dataset_by_node

from rankwise import BucketChainLoader, PositionError, StreamBucketLoader, StreamError
from tests.ranks import run_ranks
from tests.streams.sources import Stateful, Stream, ids_only, length_of, measure, saved, stream_loader, take
from tests.toy import Sequences, collate, ids_in

LENGTHS = np.array([length_of(index) for index in range(200)])
SOURCES = {
    "common": lambda: Stream(200),
    "common, with state": lambda: Stateful(200),
    "even shards": lambda: Stream(counts=[67, 66, 67]),
    "uneven shards, with state": lambda: Stateful(counts=[150, 0, 50]),
    "indexed": lambda: Sequences(LENGTHS),
}
QUICK = ("common", "uneven shards, with state")
OPTIONS = [{}, {"order": "per_rank"}, {"order": "fixed", "packed": True, "collate_fn": ids_only}, {"num_workers": 2}]


def check_epoch(shares, count=200):
    assert len({len(share) for share in shares}) == 1
    assert ids_in(batch for share in shares for batch in share) == list(range(count))


def _whole_and_broken(name):
    found = []
    for options in OPTIONS:

        def make(state=None, **more):
            loader = stream_loader(SOURCES[name](), **options | more)  # noqa: B023
            if state:
                loader.load_state_dict(state)
            return loader

        whole, first = take(make()), make()
        before = take(first, len(whole) // 2)
        state = [saved(first)]
        dist.broadcast_object_list(state)  # rank 0's state serves all
        second = make(state[0], max_tokens=45)
        middle = take(second, 2)
        found.append((whole, before + take(make(state[0])), before + middle + take(make(saved(second)))))
    return found, [thread for thread in dist.distributed_c10d._world.pg_map if thread is not dist.group.WORLD]


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in SOURCES]
)
def test_each_example_once_in_equal_steps_with_and_without_resume(name):
    ranks, open_groups = zip(*run_ranks(_whole_and_broken, 3, name), strict=True)
    assert open_groups == ([], [], [])
    for options, runs in zip(OPTIONS, zip(*ranks, strict=True), strict=True):
        whole, resumed, rebudgeted = zip(*runs, strict=True)
        check_epoch(whole)
        check_epoch(rebudgeted)
        assert resumed == whole
        for batch in filter(None, itertools.chain(*whole)):
            assert (LENGTHS[batch].sum() if "packed" in options else len(batch) * LENGTHS[batch].max()) <= 60


def _costs(order):
    lengths = np.random.default_rng(dist.get_rank()).lognormal(4, 0.6, 12_000).astype(int).tolist()
    options = {"max_tokens": 4000, "buffer_size": 4000, "sharded": True, "order": order, "collate_fn": list}
    return [(sum(b), len(b) * max(b), max(b)) for b in StreamBucketLoader(lengths, length=int, **options)]


@pytest.mark.parametrize("order", ["synced", "per_rank"])
def test_the_ranks_of_a_step_match_in_cost(order):
    real, padded, longest = np.array(run_ranks(_costs, 2, order)).transpose(2, 0, 1)
    assert 1 - real.sum() / (2 * padded.max(axis=0).sum()) < 0.06
    assert (np.corrcoef(np.log(longest))[0, 1] > 0.95) == (order == "synced")


@pytest.mark.parametrize("kind", [Stream, Stateful])
def test_resume_uses_the_datasets_state_or_skips_forward_with_a_bar(kind, capsys):
    first, second = stream_loader(kind(2000)), stream_loader(kind(2000))
    before = take(first, 200)
    assert len(str(first.state_dict())) < 1000
    second.load_state_dict(saved(first))
    check_epoch([before + take(second)], 2000)
    assert (second.dataset.made == 2000) == ("Skipping" in capsys.readouterr().out) == (kind is Stream)
    check_epoch([take(first)], 2000)  # a pass that was left early took nothing from the next


def test_a_common_stream_resumes_on_other_ranks():
    def ranks(world):
        return [stream_loader(Stream(200), num_replicas=world, rank=rank, seed=0) for rank in range(world)]

    before, after = ranks(2), ranks(3)
    taken = [batch for loader in before for batch in take(loader, 7)]
    for loader in after:
        loader.load_state_dict(saved(before[0]))
    check_epoch([taken + [batch for loader in after for batch in take(loader)]])


def test_a_state_saved_by_format_version_1_still_resumes():
    fixture = json.loads((Path(__file__).parent / "position_v1.json").read_text())
    loader = stream_loader(Stateful(counts=[200]))
    loader.load_state_dict(fixture["state"])
    check_epoch([fixture["trained"] + take(loader)])


class Unrepeatable(Stream):
    def indices(self):
        return random.SystemRandom().sample(range(200), 200)


def test_a_resume_that_cannot_be_exact_is_refused():
    first = stream_loader(Stream(counts=[200]))
    take(first, 3)
    with pytest.raises(PositionError, match="workers: saved 1, current 2"):
        stream_loader(Stream(counts=[200]), num_workers=2).load_state_dict(saved(first))
    first, second, third = (stream_loader(Unrepeatable(), on_mismatch=way) for way in ("error", "error", "restart"))
    take(first, 3)
    second.load_state_dict(saved(first))
    with pytest.raises(PositionError, match="did not repeat itself"):
        take(second)
    third.load_state_dict(saved(first))
    with pytest.warns(UserWarning, match="afresh"):
        check_epoch([take(third)])


def _failures():
    cases = [
        (Stream(counts=[100, 100], fail_at=170), {}, r"(?s)On rank 1: .*position 70 of the stream.*bad shard"),
        (Stream(counts=[100, 100], fail_at=171), {"num_workers": 2}, "position 35 of worker 1"),
        (Stream(200), {"length": lambda item: 1 / (item["id"] - 90) ** 2}, r"(?s)position 90.*ZeroDivisionError"),
        (Stream(200), {"length": lambda item: 99 if item["id"] == 5 else 1}, r"position 5 .*99.*oversize='drop'"),
        (Stream(200), {"length": lambda item: None if item["id"] == 7 else 1}, "position 7 .*its length is nan"),
        (Stream(200), {"sharded": True}, "pass sharded=False"),
        (Stream(counts=[101, 99]), {"sharded": False}, "pass sharded=True"),
    ]
    for dataset, options, message in cases:
        with pytest.raises(StreamError, match=message):
            take(stream_loader(dataset, **options))
    return len(cases)


def test_errors_reach_every_rank_with_the_position():
    assert run_ranks(_failures, 2) == [7, 7]


def test_edge_cases():
    assert take(stream_loader(Stream(0))) == []
    assert (
        ids_in(take(stream_loader(Stream(200), max_tokens=5, oversize="drop", buffer_size=2)))
        == np.flatnonzero(LENGTHS <= 5).tolist()
    )
    check_epoch([take(stream_loader(Stream(counts=[200]), length=lambda item: (measure(item), 3)))])
    with pytest.raises(TypeError, match="sharded"):
        stream_loader(Stream(1), sharded=None)
    once = stream_loader(iter(Stream(5)))
    check_epoch([take(once)], 5)
    with pytest.raises(RuntimeError, match="only once"):
        take(once)


def _real_libraries(folder):
    def hugging_face(sharded, shuffled=False):
        files = sorted(map(str, folder.glob("*.jsonl")))
        stream = datasets.load_dataset(
            "json", data_files=files, split="train", streaming=True, cache_dir=folder / "cache"
        )
        stream = stream.shuffle(seed=1, buffer_size=20) if shuffled else stream
        return split_dataset_by_node(stream, dist.get_rank(), 2) if sharded else stream

    def tar_shards(sharded):
        files, splitter = sorted(map(str, folder.glob("*.tar"))), webdataset.split_by_node if sharded else None
        return (
            webdataset.WebDataset(files, shardshuffle=False, nodesplitter=splitter)
            .decode()
            .map(lambda item: item["json"])
        )

    found = []
    for make in (hugging_face, lambda sharded: hugging_face(sharded, shuffled=True), tar_shards):
        for sharded, workers in itertools.product((True, False), (0, 2)):
            options = {"length": lambda row: row["length"], "sharded": sharded, "num_workers": workers}
            first, second = (stream_loader(make(sharded), **options) for _ in range(2))
            before = take(first, 12)
            second.load_state_dict(saved(first))
            found += [before + take(second), take(second)]
    return found


def test_a_pass_left_early_after_a_whole_one_takes_nothing_from_the_next():
    loader = stream_loader(datasets.Dataset.from_dict({"id": range(200)}).to_iterable_dataset(), length=lambda _: 9)
    for steps in (None, 2, None):  # as with trainer.validate, then the sanity check, then validation
        loader.set_epoch(0)
        taken = take(loader, steps)
    check_epoch([taken])


@pytest.mark.slow
def test_hugging_face_streaming_and_webdataset(tmp_path):
    for shard in range(4):
        rows = [{"id": index, "length": length_of(index)} for index in range(shard * 50, shard * 50 + 50)]
        datasets.Dataset.from_list(rows).to_json(tmp_path / f"{shard}.jsonl")
        with webdataset.TarWriter(str(tmp_path / f"{shard}.tar")) as tar:
            for row in rows:
                tar.write({"__key__": str(row["id"]), "json": row})
    for shares in zip(*run_ranks(_real_libraries, 2, tmp_path), strict=True):
        check_epoch(shares)


class Bucket(Stream):
    def __init__(self, number, sharded):
        super().__init__()
        self.number, self.sharded = number, sharded

    def indices(self):
        whole = range(self.number * 25, self.number * 25 + 25)
        return whole[dist.get_rank() :: 2] if self.sharded else whole


def _chain(order, sharded):
    def make():
        options = {
            "length": measure,
            "batch_size": 1,
            "repeats": [1, 1, 1, 1, 2],
            "collate_fn": collate,
            "buffer_size": 8,
        }
        return BucketChainLoader(
            [Bucket(n, sharded) for n in range(5)], sharded=sharded, order=order, seed=3, **options
        )

    loader, first, second = make(), make(), make()
    epochs, before = [take(loader), take(loader)], take(first, 11)
    second.load_state_dict(saved(first))
    assert before + take(second) == epochs[0]
    return epochs


@pytest.mark.parametrize(
    ("order", "sharded"), [("fixed", True), ("synced", True), ("synced", False), ("per_rank", True)]
)
def test_pre_bucketed_shards(order, sharded):
    ranks, orders = run_ranks(_chain, 2, order, sharded), []
    for shares in zip(*ranks, strict=True):
        assert len(shares[0]) == len(shares[1])
        assert ids_in(itertools.chain(*shares)) == sorted([*range(125), *range(100, 125)])
        assert all(
            len(batch) <= 5 - batch[0] // 25 and batch[0] // 25 == batch[-1] // 25
            for batch in filter(None, itertools.chain(*shares))
        )
        orders += [tuple(dict.fromkeys(batch[0] // 25 for batch in share if batch)) for share in shares]
    assert len(set(orders)) == {"fixed": 1, "synced": 2, "per_rank": 4}[order]
    assert order != "fixed" or orders[0] == (0, 1, 2, 3, 4)
