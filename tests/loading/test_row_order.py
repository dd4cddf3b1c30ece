"""`step.indices` follows the rows of a batch, whatever the collator does to their order."""

import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence

from rankwise import BucketLoader, FixedShapes, Mix, PadCollator, StreamBucketLoader

LENGTHS = np.random.default_rng(0).integers(2, 12, 300)
DATA = [{"id": index, "tokens": torch.full((length,), index + 1)} for index, length in enumerate(LENGTHS)]


def size(example):
    return len(example["tokens"])


def padded(examples, **options):
    return pad_sequence([example["tokens"] for example in examples], batch_first=True, **options)


def picked(examples, order):
    return [examples[place] for place in order]


@dataclass
class TimeFirst:
    tokens: torch.Tensor


def pops_and_sorts(examples):
    return padded(sorted([{"tokens": example.pop("tokens")} for example in examples], key=size))


COLLATORS = {
    "keeps": padded,
    "ascending": lambda examples: padded(sorted(examples, key=size)),
    "descending": lambda examples: padded(sorted(examples, key=size, reverse=True)),
    "ties reversed": lambda examples: padded(sorted(examples, key=size)[::-1], padding_side="left"),
    "unstable": lambda examples: padded(picked(examples, np.argsort([-size(example) for example in examples]))),
    "by id": lambda examples: padded(sorted(examples, key=lambda example: example["id"])),
    "reversed": lambda examples: padded(examples[::-1]),
    "shuffled": lambda examples: padded(random.sample(examples, len(examples))),
    "time first": lambda examples: TimeFirst(padded(sorted(examples, key=size)).T),
    "packed sequence": lambda examples: pack_sequence([each["tokens"] for each in sorted(examples, key=size)[::-1]]),
    "changes its examples": pops_and_sorts,
}


def ids_of(batch):
    if isinstance(batch, TimeFirst):
        batch = batch.tokens.T
    elif not isinstance(batch, torch.Tensor):
        batch = pad_packed_sequence(batch, batch_first=True)[0]
    return (batch.amax(dim=1) - 1).tolist()


def loader_of(kind, collate_fn, **options):
    data = [dict(example) for example in DATA]
    options = {"max_tokens": 150, "collate_fn": collate_fn} | options
    if kind == "indexed":
        return BucketLoader(data, LENGTHS, **options)
    return StreamBucketLoader(iter(data), length=size, sharded=False, **options)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", ["indexed", "stream"])
@pytest.mark.parametrize("name", COLLATORS)
def test_indices_go_row_by_row(name, kind, training):
    loader = loader_of(kind, COLLATORS[name], shuffle=training)
    with torch.set_grad_enabled(training):
        pairs = [(ids_of(batch), loader.step.indices) for batch in loader]
    assert all(ids == indices for ids, indices in pairs)
    assert sorted(index for ids, _ in pairs for index in ids) == list(range(300))


def test_sources_and_fixed_shapes_follow_too():
    def collate(examples):
        examples.sort(key=size, reverse=True)
        return PadCollator()(examples)

    mix = Mix({"a": DATA[:200], "b": DATA[200:]}, lengths={"a": LENGTHS[:200], "b": LENGTHS[200:]})
    loader = BucketLoader(mix, mix.lengths, max_tokens=150, buckets=FixedShapes(2), collate_fn=collate)
    for batch in loader:
        ids = batch["id"][: len(loader.step.indices)].tolist()
        assert (loader.step.indices, loader.step.sources) == (ids, ["ab"[index >= 200] for index in ids])


def masked(examples):
    tokens = padded(examples)
    is_masked = torch.rand(tokens.shape) < 0.15
    return {
        "tokens": tokens.masked_fill(is_masked, -1),
        "labels": tokens.masked_fill(~is_masked, -100),
        "row": torch.arange(len(examples)),
        "coin": torch.rand(len(examples)) < 0.5,
    }


@pytest.mark.parametrize("max_tokens", [12, 24, 150])
def test_a_random_collator_is_not_taken_to_reorder_and_draws_as_it_would_alone(max_tokens):
    def run(collate_fn, seed):
        torch.manual_seed(seed)
        loader = loader_of("indexed", collate_fn, max_tokens=max_tokens, seed=seed)
        return [(loader.step.indices, batch["tokens"].tolist()) for batch in loader]

    def trusted(examples):
        return masked(examples)

    trusted.keeps_order = True
    with torch.random.fork_rng():
        assert all(run(masked, seed) == run(trusted, seed) for seed in range(5))


@pytest.mark.parametrize("name", ["keeps", "descending"])
def test_checking_costs_a_small_part_of_a_pass(name):
    collated = []

    def collate(examples):
        collated.extend(examples)
        return COLLATORS[name](examples)

    list(BucketLoader(DATA * 20, np.tile(LENGTHS, 20), max_tokens=150, collate_fn=collate))
    assert 6000 < len(collated) < 6000 * 1.03


@pytest.mark.parametrize("seed", range(10))
def test_a_collator_that_drops_and_sorts_is_followed(seed):
    def collate(examples):
        kept = [example for example in examples if example["id"] % 4]
        return COLLATORS["ties reversed"](kept) if kept else None

    loader = loader_of("indexed", collate, max_tokens=60, seed=seed)
    pairs = [(ids_of(batch), loader.step.indices) for batch in loader if not loader.filler]
    assert all(ids == indices for ids, indices in pairs)


def test_ties_that_no_batch_can_settle_cost_few_collations():
    collated = []

    def collate(examples):
        collated.extend(examples)
        return COLLATORS["descending"](examples)

    data = [{"tokens": torch.ones(length)} for length in np.random.default_rng(0).integers(2, 40, 400)]
    list(BucketLoader(data, list(map(size, data)), batch_size=20, collate_fn=collate))
    assert len(collated) < len(data) + 50


HIDDEN = {
    "joined": lambda examples: torch.cat([example["tokens"] for example in sorted(examples, key=size)]),
    "shuffled and noisy": lambda examples: (
        lambda tokens: {"noisy": tokens + torch.rand(tokens.shape), "mask": tokens > 0}
    )(padded(random.sample(examples, len(examples)))),
}


@pytest.mark.parametrize("kind", ["indexed", "stream"])
@pytest.mark.parametrize("name", HIDDEN)
def test_an_order_that_cannot_be_followed_trains_and_is_refused_where_it_matters(name, kind):
    loader = loader_of(kind, HIDDEN[name])
    steps = [loader.step for _ in loader]
    assert sum(len(step.indices) for step in steps) == 300
    with pytest.raises(RuntimeError, match="Keep the order in collate_fn"):
        list(steps[-1].indices)


def test_lhotses_dataset_is_followed(tmp_path):
    lhotse, soundfile = pytest.importorskip("lhotse"), pytest.importorskip("soundfile")
    cuts = []
    for number in range(24):
        soundfile.write(tmp_path / f"{number}.wav", np.full(800 * (1 + number % 5), number / 100), 16_000)
        cut = lhotse.Recording.from_file(tmp_path / f"{number}.wav").to_cut()
        cut.supervisions = [lhotse.SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, text=str(number))]
        cuts.append(cut)
    dataset = lhotse.dataset.K2SpeechRecognitionDataset(input_strategy=lhotse.dataset.AudioSamples())
    durations = [cut.duration for cut in cuts]
    loader = BucketLoader(cuts, durations, max_tokens=1, collate_fn=lambda cuts: dataset[lhotse.CutSet.from_cuts(cuts)])
    for batch in loader:
        assert list(map(int, batch["supervisions"]["text"])) == loader.step.indices


@pytest.mark.parametrize("workers", [0, 1])
def test_stop_iteration_from_a_collator_does_not_end_the_pass(workers):
    with pytest.raises(RuntimeError, match="collate_fn raised StopIteration"):
        list(loader_of("indexed", lambda _: next(iter(())), num_workers=workers))
