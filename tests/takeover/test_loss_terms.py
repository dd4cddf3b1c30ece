"""With no `count`, what a loss is a mean of is read from it, or the loss is refused."""

import pytest
import torch
from torch.nn import functional

from rankwise.takeover.loss_terms import CountReader
from tests.takeover.scripts import collate
from tests.toy import example, network


def batch_of(*lengths):
    batch = collate([example(index, length) for index, length in enumerate(lengths)])
    lengths = torch.tensor(lengths)
    return batch | {"lengths": lengths, "mask": torch.arange(max(lengths)) < lengths[:, None]}


def label_losses(logits, batch, **options):
    return functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), **options)


def labels(batch):
    return (batch["labels"] != -100).sum()


def by_row(logits, batch):
    return (logits.square().sum(-1) * batch["mask"]).sum(1)


def ctc(logits, batch):
    targets = torch.ones(len(logits), 1, dtype=torch.long)
    return functional.ctc_loss(logits.log_softmax(-1).transpose(0, 1), targets, batch["lengths"], targets[:, 0])


# Each loss, and what it is a mean over.
MEANS = {
    "cross-entropy": (label_losses, labels),
    "divided for accumulation": (lambda x, b: label_losses(x, b).float().mean() / 4, labels),
    "a sum over its count": (lambda x, b: label_losses(x, b, reduction="sum") / labels(b), labels),
    "kept terms": (lambda x, b: label_losses(x, b, reduction="none")[b["labels"].flatten() >= 0].mean(), labels),
    "shifted": (
        lambda x, b: label_losses(x[:, :-1], {"labels": b["labels"][:, 1:]}),
        lambda b: (b["labels"][:, 1:] != -100).sum(),
    ),
    "masked": (lambda x, b: by_row(x, b).sum() / b["mask"].sum().clamp(min=1) / 2, lambda b: b["lengths"].sum()),
    "by example": (lambda x, b: -(by_row(x, b) / b["lengths"]).mean(), lambda b: len(b["id"])),
    "ctc": (ctc, lambda b: len(b["id"])),
    "padding and all": (lambda x, b: functional.mse_loss(x[..., 0], b["tokens"].double()), lambda b: b["mask"].numel()),
}
OTHERS = {
    "a sum": lambda x, b: label_losses(x, b, reduction="sum"),
    "a sum over a constant": lambda x, b: label_losses(x, b, reduction="sum") / 3,
    "two parts": lambda x, b: label_losses(x, b) + by_row(x, b).mean(),
    "class weights": lambda x, b: label_losses(x, b, weight=torch.linspace(1, 2, 7).double()),
    "a mean over its rows again": lambda x, b: label_losses(x, b) / len(x),
}
# The first has no padding, and so fits several readings.
BATCHES = [batch_of(3, 3, 3), batch_of(9, 7), batch_of(12, 10, 11, 5), batch_of(20)]


@pytest.mark.parametrize("name", MEANS)
def test_a_mean_is_counted_as_it_was_divided(name):
    (loss_of, count), reader, model = MEANS[name], CountReader(), network()
    for batch in BATCHES:
        assert reader.learn(loss_of(model(batch["tokens"]), batch), batch)
        assert reader(batch) == count(batch)
    unseen = batch_of(17, 2, 8)
    assert reader(unseen) == count(unseen)


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_loss_is_refused(name):
    reader, model = CountReader(), network()
    assert [reader.learn(OTHERS[name](model(batch["tokens"]), batch), batch) for batch in BATCHES][1:] == [False] * 3
