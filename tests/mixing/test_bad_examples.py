"""Examples that cannot be read, and those that collate_fn drops."""

import logging

import pytest
import torch
from torch.utils.data import Subset, default_collate

from rankwise import BadExampleError, BucketLoader, FixedShapes, Mix, PadCollator
from tests.mixing.faulty import LENGTHS, Faulty, dropping, faulty_loader


def trained_ids(loader):
    """The examples of a pass, after checking what the loader says of each batch."""
    ids = []
    for batch in loader:
        step = loader.step
        assert batch["id"][: len(step.indices)].tolist() == step.indices
        assert len(batch["id"]) == step.rows
        assert step.own_length == (0 if step.filler else sum(LENGTHS[index] for index in step.indices))
        ids += [] if step.filler else step.indices
    return sorted(ids)


def all_but(*bad):
    return [index for index in range(len(LENGTHS)) if index not in bad]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: Subset(data, range(len(data)))], ids=["one", "many"])
def test_by_default_an_unreadable_example_raises_with_its_index(workers, wrap):
    loader = BucketLoader(wrap(Faulty([17])), LENGTHS, max_tokens=40, collate_fn=PadCollator(), num_workers=workers)
    with pytest.raises(BadExampleError, match=r"example 17 \(OSError: corrupt file\).*skip_bad_examples"):
        list(loader)


def test_in_a_mix_the_error_names_the_source():
    mix = Mix({"good": Faulty([]), "torn": Faulty([17])}, lengths={"good": LENGTHS, "torn": LENGTHS})
    with pytest.raises(BadExampleError, match="example 17 of the source 'torn'"):
        list(BucketLoader(mix, mix.lengths, max_tokens=40, collate_fn=PadCollator()))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"buckets": FixedShapes(2)}], ids=str)
def test_skipped_examples_are_counted_and_logged(options, caplog):
    bad = [0, 1, 17]  # the first two are alone in their batches
    loader = faulty_loader(bad, skip_bad_examples=0.1, **options)
    for _ in range(2):
        caplog.clear()
        with caplog.at_level(logging.WARNING, "rankwise"):
            assert trained_ids(loader) == all_but(*bad)
        assert loader.skipped_examples == 3
        assert sorted(int(message.split()[3]) for message in caplog.messages) == bad


def test_more_than_the_stated_share_raises():
    assert len(list(faulty_loader(range(4), skip_bad_examples=0.1)))
    with pytest.raises(BadExampleError, match=r"5 examples could not be read.*0\.1 of 40"):
        list(faulty_loader(range(5), skip_bad_examples=0.1))
    with pytest.raises(BadExampleError, match="none of 40 other examples"):
        list(faulty_loader(range(40), skip_bad_examples=1))


def test_in_a_mix_the_share_is_of_the_epochs_examples():
    mix = Mix({"torn": Faulty(range(20))}, lengths={"torn": LENGTHS}, epoch_size=10)
    with pytest.raises(BadExampleError, match=r"0\.2 of 10"):
        list(BucketLoader(mix, mix.lengths, max_tokens=40, collate_fn=PadCollator(), skip_bad_examples=0.2))


@pytest.mark.parametrize("share", [True, -0.1, 5, "1%", float("nan")])
def test_what_is_no_share_is_refused(share):
    with pytest.raises(ValueError, match="is not a share"):
        faulty_loader([], skip_bad_examples=share)


def test_an_example_that_fails_in_collate_fn_is_named_or_skipped():
    def decode(examples):
        if any(example["id"] == 17 for example in examples):
            raise EOFError("torn audio")
        return PadCollator()(examples)

    with pytest.raises(EOFError, match="raises on example 17"):
        list(faulty_loader([], collate_fn=decode))
    assert trained_ids(faulty_loader([], collate_fn=decode, skip_bad_examples=0.1)) == all_but(17)


def test_an_error_that_no_single_example_causes_is_not_skipped():
    with pytest.raises(RuntimeError, match="on none of them alone"):
        list(faulty_loader([], collate_fn=default_collate, skip_bad_examples=1))


@pytest.mark.parametrize("empty", [None, {}, [], (None, None), {"id": torch.empty(0), "text": []}], ids=repr)
@pytest.mark.parametrize("as_none", [False, True], ids=["by a field", "as None"])
def test_examples_that_collate_fn_drops_are_left_out_of_the_step(empty, as_none):
    bad = [0, 1, 17, 23]
    data = Faulty(bad if as_none else [], gives_none=True)
    loader = BucketLoader(data, LENGTHS, max_tokens=40, collate_fn=dropping(bad, empty))
    assert trained_ids(loader) == all_but(*bad)


def test_a_drop_is_seen_in_a_batch_of_as_many_fields_as_examples():
    data = [(index, -index) for index in range(4)]
    loader = BucketLoader(
        data, [1] * 4, max_tokens=2, collate_fn=lambda rows: default_collate([r for r in rows if r[0]])
    )
    assert all(batch[0].tolist() == loader.step.indices for batch in loader)


def test_a_collate_fn_whose_rows_are_not_examples_drops_nothing_and_is_soon_left_alone():
    calls = []

    def time_major(examples):
        calls.append(len(examples))
        return PadCollator()(examples).T

    loader = BucketLoader([[1, 2]] * 400, [2] * 400, max_tokens=8, collate_fn=time_major)
    assert sum(len(loader.step.indices) for _ in loader) == 400
    assert len(calls) <= 100 + 3 * 4


def test_a_resume_after_the_repair_loses_nothing():
    loader, ids = faulty_loader([17]), []
    with pytest.raises(BadExampleError):  # noqa: PT012
        for batch in loader:
            ids += batch["id"].tolist()
    repaired = faulty_loader([])
    repaired.load_state_dict(loader.state_dict())
    assert sorted(ids + trained_ids(repaired)) == all_but()
