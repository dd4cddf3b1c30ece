"""A tiny task whose batches say which examples they hold."""

import copy

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from rankwise import BucketLoader, PadCollator

VOCABULARY = 7
collate = PadCollator()


def lengths_of(count, longest=20, seed=0):
    return np.random.default_rng(seed).integers(1, longest + 1, count)


def example(index, length, unlabelled=False):
    tokens = (torch.arange(length) * (index % 3 + 1) + index) % VOCABULARY
    labels = (tokens * 2 + index) % VOCABULARY
    labels[(torch.arange(length) + index) % 4 == 3] = -100  # so that counts differ from lengths
    return {"id": index, "tokens": tokens, "labels": torch.full_like(labels, -100) if unlabelled else labels}


class Sequences(torch.utils.data.Dataset):
    def __init__(self, lengths, unlabelled=()):
        self.lengths, self.unlabelled, self.loaded = lengths, unlabelled, []

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        self.loaded.append(index)
        return example(index, int(self.lengths[index]), index in self.unlabelled)


def loader_for(lengths, max_tokens=40, unlabelled=(), **options):
    lengths = lengths_of(lengths) if isinstance(lengths, int) else lengths
    return BucketLoader(Sequences(lengths, unlabelled), lengths, max_tokens=max_tokens, collate_fn=collate, **options)


def network(dtype=torch.float64):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(VOCABULARY, 4), nn.Linear(4, VOCABULARY)).to(dtype)


def count_labels(batch):
    return (batch["labels"] != -100).sum()


def mean_loss(model, batch):
    """Written as a quotient, so that a batch with no labels gives 0/0."""
    logits = model(batch["tokens"]).flatten(0, 1)
    return functional.cross_entropy(logits, batch["labels"].flatten(), reduction="sum") / count_labels(batch)


def flat(tensors):
    return torch.cat([(t.full_tensor() if hasattr(t, "full_tensor") else t).detach().flatten() for t in tensors])


def true_gradient(dataset, indices, dtype=torch.float64):
    """The gradient of the summed loss of these examples, from one process that takes one example at a time."""
    model = network(dtype)
    total = flat(model.parameters()) * 0
    for row in (dataset[index] for index in indices):
        loss = functional.cross_entropy(model(row["tokens"]), row["labels"], reduction="sum")
        total += flat(torch.autograd.grad(loss, list(model.parameters())))
    return total


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm().clamp(min=1e-30))


def ids_in(batches):
    return sorted(index for batch in batches for index in batch)


def epoch_ids(records, epoch):
    return sorted(index for record in records for at, _, ids in record if at == epoch for index in ids)


# Lengths, examples with no labels, and the accumulation window.
GRADIENT_CASES = {
    "plain": (lengths_of(50), (), 1),
    "partial last window": (lengths_of(50), (), 4),
    "zero counts": (lengths_of(50), range(0, 46), 2),
    "fillers": ([40] * 7, (), 1),
    "fillers in a window": ([40] * 7, (), 2),
}


def worst_error(ranks, lengths, unlabelled=()):
    """How far any step's gradient is from its summed loss's over one constant, in runs whose weights stood still."""
    data = Sequences(lengths, unlabelled)
    steps = [
        {index for trained, _ in ranks for _, at, ids in trained if at == step for index in ids}
        for step in range(len(ranks[0][1]))
    ]
    summed = [true_gradient(data, indices) for indices in steps]
    divisor = torch.stack(summed).norm() / torch.stack(ranks[0][1]).norm()
    if not unlabelled:  # the gradient has its usual size
        mean_count = np.mean([sum(int(count_labels(data[index])) for index in indices) for indices in steps])
        assert 0.5 < divisor / mean_count < 2, (divisor, mean_count)
    errors = [
        relative_error(found * divisor, expected)
        for _, gradients in ranks
        for found, expected in zip(gradients, summed, strict=True)
    ]
    return torch.tensor(errors).max().item()  # NaN wins


class ReadAhead:
    """Like a CUDA prefetcher, it holds copies of the next batches while the loop works on one."""

    def __init__(self, loader, depth=1):
        self.loader, self.depth = loader, depth

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        held = []
        for batch in self.loader:
            held.append(copy.deepcopy(batch))
            if len(held) > self.depth:
                yield held.pop(0)
        yield from held
