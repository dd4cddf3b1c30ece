import pytest
import torch
from torch.utils.data import DataLoader

from accelerate_ext import predict, prepare_loader
from tests.accelerate.harness import accelerator_for
from tests.metrics import Scores, single_process_scores
from tests.ranks import run_ranks
from tests.toy import lengths_of, loader_for


def _evaluate(world):
    accelerator, found = accelerator_for(world), {}
    for count in (1, 3, 21):
        loader = prepare_loader(accelerator, loader_for(count))
        synced, gathered, names = Scores(), Scores(sync_on_compute=False), []
        for batch in loader:
            synced.update(batch["id"])
        for batch in loader:
            gathered.update(accelerator.gather_for_metrics({"id": batch["id"]})["id"])
            names += accelerator.gather_for_metrics(batch["id"].tolist())
        rows = predict(loader, lambda batch: (batch["id"], [row[row >= 0] for row in batch["tokens"]]))
        found[count] = synced.compute(), gathered.compute(), sorted(names), [int(index) for index, _ in rows]
    stock = accelerator.prepare(DataLoader(range(21), batch_size=2))
    assert sum(len(accelerator.gather_for_metrics(batch)) for batch in stock) == 21
    return found


@pytest.mark.filterwarnings("ignore:No negative samples")
@pytest.mark.parametrize("world", [1, 2, 4])
def test_metrics_and_predictions_equal_a_single_process(world):
    for rank in run_ranks(_evaluate, world, world, init=False):
        for count, (synced, gathered, names, predicted) in rank.items():
            assert synced == pytest.approx(single_process_scores(count))
            assert gathered == pytest.approx(synced)
            assert names == predicted == list(range(count))


def _gather_badly():
    accelerator = accelerator_for(2)
    for batch in prepare_loader(accelerator, loader_for([3, 9])):
        with pytest.raises(ValueError, match="pad_across_processes"):
            accelerator.gather_for_metrics(batch["tokens"])
        assert sorted(map(len, accelerator.gather_for_metrics(batch["tokens"], use_gather_object=True))) == [3, 9]
        assert [len(field) for field in accelerator.gather_for_metrics([batch["id"]] * 3)] == [2, 2, 2]
    with pytest.raises(RuntimeError, match="filler"):
        accelerator.gather_for_metrics(torch.cat([batch["id"] for batch in prepare_loader(accelerator, loader_for(1))]))
    own = torch.cat([batch["id"] for batch in prepare_loader(accelerator, loader_for(lengths_of(21)))])
    return sorted(accelerator.gather_for_metrics(own).tolist())


def test_gathering_is_right_or_refused():
    assert run_ranks(_gather_badly, 2, init=False) == [list(range(21))] * 2
