"""A plain loop that copies its batches, as to a device, and skips some."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from rankwise import TokenMeanLoss
from tests.toy import ReadAhead, collate, lengths_of, loader_for


@dataclass
class Fields:
    id: np.ndarray
    tokens: np.ndarray


def as_fields(rows):
    batch = collate(rows)
    return Fields(batch["id"].numpy(), batch["tokens"].numpy())


COPIES = {
    "the same type": lambda batch: {name: tensor.clone() for name, tensor in batch.items()},
    "another type": lambda batch: [tensor.double() for tensor in reversed(batch.values())],
    "some fields": lambda batch: {"id": batch["id"].clone(), "tokens": batch["tokens"][:, :-1] + 0.5},
    "meta": lambda batch: {name: tensor.to("meta") for name, tensor in batch.items()},
    "from numpy": lambda batch: (torch.tensor(batch.id), torch.tensor(batch.tokens)),
}


def check_followed(loader, batches, copy, is_skipped):
    token_mean = TokenMeanLoss(loader, count="examples")
    for number, batch in enumerate(batches, 1):
        if not is_skipped(number):
            loss = torch.ones((), requires_grad=True, device="meta" if copy is COPIES["meta"] else "cpu")
            token_mean(loss, copy(batch)).backward()
            assert loader.step.number == number
            assert loader.state_dict()["steps"] == number % len(loader)


@pytest.mark.parametrize("skipped", [1, 12])
@pytest.mark.parametrize("lengths", [lengths_of(120), [10] * 120], ids=["many shapes", "one shape"])
@pytest.mark.parametrize("copy", [name for name in COPIES if name != "meta"])
def test_a_loop_that_skips_its_first_batches(copy, lengths, skipped):
    loader = loader_for(lengths, seed=0)
    if copy == "from numpy":
        loader.collate_fn = as_fields
    check_followed(loader, loader, COPIES[copy], lambda number: number <= skipped or number == 20)


def test_a_copy_with_no_values_is_told_by_its_shapes():
    loader = loader_for([21 + index for index in range(19)], seed=0)
    check_followed(loader, loader, COPIES["meta"], lambda number: number <= 3)


@pytest.mark.parametrize("copy", ["the same type", "some fields", "meta"])
@pytest.mark.parametrize("lengths", [lengths_of(120), [10] * 120], ids=["many shapes", "one shape"])
def test_it_is_not_confused_with_a_wrapper_that_reads_ahead(copy, lengths):
    loader = loader_for(lengths, seed=0)
    check_followed(loader, ReadAhead(loader, depth=2), COPIES[copy], lambda number: False)


def test_a_loop_that_skips_behind_such_a_wrapper():
    loader = loader_for([21 + index for index in range(19)], seed=0)
    check_followed(loader, ReadAhead(loader, depth=2), COPIES["the same type"], lambda number: number % 3 == 1)
