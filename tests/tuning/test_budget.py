import pytest
import torch

from rankwise import FixedShapes, find_max_tokens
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


def test_another_error_of_the_step_is_raised():
    with pytest.raises(RuntimeError, match="shape"):
        find_max_tokens(loader_for(50), lambda batch: torch.ones(2).view(3), network())


def test_a_loader_with_no_lengths_is_refused():
    with pytest.raises(TypeError, match="Give it a BucketLoader"):
        find_max_tokens(torch.utils.data.DataLoader([1]), print, network())
