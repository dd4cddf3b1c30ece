import weakref

import numpy as np
import pytest
import torch

from rankwise import BucketLoader, FixedShapes, find_max_tokens
from tests.ranks import run_ranks
from tests.toy import lengths_of, loader_for, mean_loss, network

LENGTHS = lengths_of(2000)


def search(room, margin=0, **options):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())

    def step(batch):
        if batch["tokens"].numel() > room:
            torch.empty(2**60, dtype=torch.uint8)  # a real allocation failure
        mean_loss(model, batch).backward()
        optimizer.step()

    found = find_max_tokens(loader_for(LENGTHS, **options), step, model, optimizer, margin=margin)
    untouched = all(map(torch.equal, model.parameters(), network().parameters()))
    assert (untouched, optimizer.state, model[0].weight.grad) == (True, {}, None)
    options["max_tokens"] = found
    assert max(batch["tokens"].numel() for batch in loader_for(LENGTHS, **options)) <= room
    return found


def _search_in_unequal_memory():
    rank = torch.distributed.get_rank()
    with pytest.raises(MemoryError, match="On rank 1 even max_tokens=20"):
        search(10 if rank else 500, max_batch_size=2)
    return search(500 - 100 * rank)


def test_the_ranks_agree_on_the_largest_budget_that_fits():
    first, second = run_ranks(_search_in_unequal_memory, 2)
    assert 380 <= first == second <= 400


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"step_tokens": 3000}, {"max_tokens": 9000}, {"buckets": FixedShapes(3)}], ids=str)
def test_the_budget_that_is_found_fits_under_other_options(options):
    assert 370 <= search(400, **options) <= 400


@pytest.mark.slow
def test_the_margin_is_taken_off():
    assert search(400, margin=0.25) == int(search(400) * 0.75)


@pytest.mark.parametrize("zeroes_first", [False, True])
def test_room_is_left_for_the_gradients_that_accumulation_keeps(zeroes_first):
    model, gradients = network(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(batch):
        gradients.extend(weakref.ref(each.grad) for each in model.parameters() if each.grad is not None)
        if zeroes_first:
            optimizer.zero_grad()
        alive = {reference() for reference in gradients} - {None}
        if batch["tokens"].numel() + sum(gradient.numel() for gradient in alive) > 200:
            raise torch.OutOfMemoryError
        mean_loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    room = 200 - sum(parameter.numel() for parameter in model.parameters())
    assert 0.9 * room <= find_max_tokens(loader_for(LENGTHS[:300]), step, model, optimizer, margin=0) <= room


SIDES = np.stack([LENGTHS[:600] * 5, lengths_of(600, seed=1)], axis=1)
THIRDS = np.arange(600) % 3
MEMORY = {
    "a cost": (SIDES, {"max_tokens": 4000, "cost": np.multiply}, lambda ids: SIDES[ids].max(axis=0).prod() / 20),
    "a batch size": (LENGTHS[:600], {"batch_size": 64}, lambda ids: LENGTHS[ids].max()),
    "attention": (LENGTHS[:600], {"max_tokens": 40, "quadratic_length": 5}, lambda ids: LENGTHS[ids].max()),
    "a costlier group": (
        LENGTHS[:600],
        {"max_tokens": 40, "groups": THIRDS},
        lambda ids: LENGTHS[ids].max() * (1, 3, 1)[THIRDS[ids[0]]],
    ),
    "groups alone": ([1] * 600, {"batch_size": 64, "groups": THIRDS}, lambda ids: (5, 20, 10)[THIRDS[ids[0]]]),
}


@pytest.mark.parametrize("case", MEMORY)
def test_the_budget_fits_and_is_used_whatever_memory_goes_by(case):
    lengths, options, of_a_row = MEMORY[case]

    def loader(**changes):
        return BucketLoader(range(600), lengths, collate_fn=list, **options | changes)

    def step(ids):
        assert "groups" not in options or len(set(THIRDS[ids])) == 1
        if len(ids) * of_a_row(ids) > 600:
            raise torch.OutOfMemoryError

    found = find_max_tokens(loader(), step, network(), margin=0)
    assert 400 <= max(len(ids) * of_a_row(ids) for ids in loader(max_tokens=found)) <= 600


def test_another_error_of_the_step_is_raised():
    with pytest.raises(RuntimeError, match="shape"):
        find_max_tokens(loader_for(50), lambda batch: torch.ones(2).view(3), network())


def test_a_loader_with_no_lengths_is_refused():
    with pytest.raises(TypeError, match="Give it a BucketLoader"):
        find_max_tokens(torch.utils.data.DataLoader([1]), print, network())
