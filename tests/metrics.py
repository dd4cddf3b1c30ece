"""Four kinds of torchmetrics state, fed from example ids."""

import torch
import torchmetrics
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC, BinaryPrecision, BinaryRecall
from torchmetrics.text import WordErrorRate


class Scores(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        binary = [BinaryAccuracy, BinaryAUROC, BinaryPrecision, BinaryRecall]
        self.binary = torchmetrics.MetricCollection([metric(**options) for metric in binary])
        self.unregistered = {"mean": torchmetrics.MeanMetric(**options), "wer": WordErrorRate(**options)}

    def update(self, ids):
        self.binary.update((ids * 37 % 101 + 20) / 125, (ids % 3 != 1).long())
        self.unregistered["mean"](ids.float() + 1)
        self.unregistered["wer"].update(
            [f"a b {i % 2}" for i in ids.tolist()], [f"a b 0{' c' * (i % 3)}" for i in ids.tolist()]
        )

    def compute(self):
        values = self.binary.compute() | {name: metric.compute() for name, metric in self.unregistered.items()}
        return {name: float(value) for name, value in values.items()}


def single_process_scores(count):
    scores = Scores()
    scores.update(torch.arange(count))
    return scores.compute()
