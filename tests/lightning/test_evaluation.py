import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter

from lightning_ext import FixedShapes
from tests.lightning.harness import Recorder, trainer_for
from tests.metrics import Scores, single_process_scores
from tests.ranks import run_ranks
from tests.toy import lengths_of, loader_for

COUNTS = (1, 3, 21)


class Scoring(Recorder):
    def __init__(self):
        super().__init__()
        self.scores = Scores()

    def validation_step(self, batch, batch_idx):
        ids = batch["id"].float()
        self.log("one", 1.0, on_step=True, on_epoch=True, sync_dist=True)
        self.log("mean", ids.mean(), sync_dist=True)
        self.log("sum", ids.sum() + len(ids), reduce_fx="sum", sync_dist=True)

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        self.scores.update(batch["id"])

    def on_validation_epoch_end(self):
        self.log_dict(self.scores.compute(), sync_dist=True)

    def training_step(self, batch, batch_idx):
        self.log("trained", batch["id"].float().mean(), on_step=False, on_epoch=True, sync_dist=True)
        return super().training_step(batch, batch_idx)

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        ragged = [
            row[: int(length)]
            for row, length in zip(batch["tokens"], lengths_of(21)[batch["id"]].reshape(-1), strict=True)
        ]
        return {"id": batch["id"], "pair": (ragged, [f"#{index}" for index in batch["id"].tolist()])}


def _evaluate(world):
    found = {}
    for count in COUNTS:
        trainer = trainer_for(world)
        logged = trainer.validate(Scoring(), loader_for(count), verbose=False)[0]
        trainer.fit(Scoring(), loader_for(count))
        logged["trained"] = float(trainer.callback_metrics["trained"])
        found[count] = logged, trainer.predict(Scoring(), loader_for(count))
        assert trainer.world_size == world
    return found


@pytest.mark.filterwarnings("ignore:No negative samples")
@pytest.mark.parametrize("world", [1, 2, 3, 4])
def test_metrics_and_predictions_equal_a_single_process(world):
    for rank in run_ranks(_evaluate, world, world, init=False):
        for count, (logged, predictions) in rank.items():
            mean = (count - 1) / 2
            expected = {"one_epoch": 1, "mean": mean, "trained": mean, "sum": count * (count + 1) / 2}
            assert logged == pytest.approx(expected | single_process_scores(count))
            assert [(int(row["id"]), len(row["pair"][0]), row["pair"][1]) for row in predictions] == [
                (index, length, f"#{index}") for index, length in enumerate(lengths_of(count))
            ]


class Writer(BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, indices, *_):
        assert prediction["id"][: len(indices)].tolist() == indices

    def write_on_epoch_end(self, trainer, module, predictions, indices):
        self.indices = indices


def test_several_predict_loaders_fixed_shapes_and_writers():
    writer = Writer("batch_and_epoch")
    loaders = [loader_for(21, buckets=FixedShapes(2)), loader_for([5, 50, 5], oversize="drop")]
    first, second = trainer_for(callbacks=[writer]).predict(Scoring(), loaders)
    assert (
        [int(row["id"]) for row in first] == sorted(i for batch in writer.indices[0] for i in batch) == list(range(21))
    )
    assert [row and int(row["id"]) for row in second] == [0, None, 2]


def test_an_output_that_is_not_by_example_is_refused():
    module = Recorder()
    module.predict_step = lambda batch, batch_idx: torch.tensor(1.0)
    with pytest.raises(ValueError, match="one entry for each example"):
        trainer_for().predict(module, loader_for(21))
