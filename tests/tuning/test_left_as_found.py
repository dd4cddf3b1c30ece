"""Checks and searches leave a model exactly as they found it, sharded and quantized ones too."""

import copy
import random

import numpy as np
import pytest
import torch
from torch.distributed.fsdp import fully_shard

from rankwise import check_packing, find_max_tokens, find_quadratic_length
from rankwise.training import timer
from tests.ranks import run_ranks
from tests.toy import flat, loader_for, mean_loss, network
from tests.trainers.harness import VOCABULARY, llama, make
from tests.tuning.clock import Clock


class Stateful(torch.nn.Module):
    """It has a counter, running means, random draws, and a cache that grows with the longest batch."""

    def __init__(self):
        super().__init__()
        self.net, self.norm = network(torch.bfloat16), torch.nn.BatchNorm1d(1)
        self.calls, self.cached = 0, 1
        self.register_buffer("cache", torch.ones(1), persistent=False)

    def forward(self, tokens):
        self.calls += 1
        if tokens.shape[1] > self.cached:
            self.cached, self.cache = tokens.shape[1], torch.ones(tokens.shape[1])
        self.norm(torch.rand(2, 1) + random.random() + np.random.rand())
        return self.net(tokens) * self.cache[: tokens.shape[1], None]


def everything_of(model, optimizer):
    tensors = [*model.parameters(), *model.buffers(), *(each.grad for each in model.net.parameters())]
    tensors += [value for state in optimizer.state.values() for value in state.values()]
    streams = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    values = [(id(tensor), tensor.dtype, tensor.tolist()) for tensor in tensors]
    return values, streams, model.calls, model.cached, model.training, optimizer.param_groups[0]["lr"]


@pytest.mark.parametrize("search", [find_max_tokens, find_quadratic_length])
def test_a_search_in_the_middle_of_a_run(search, monkeypatch):
    model, loader, clock = Stateful().eval(), loader_for(30, max_batch_size=3), Clock(fixed=1e5)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    monkeypatch.setattr(timer, "time", clock)
    mean_loss(model, {"tokens": torch.tensor([[1]]), "labels": torch.tensor([[2]])}).backward()
    for parameter in model.net.parameters():  # in a wider type than the weights, as some optimizers keep it
        optimizer.state[parameter]["momentum_buffer"] = torch.rand(parameter.shape)

    def step(batch):
        clock.forward(batch)
        mean_loss(model.train(), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] *= 0.9

    before = everything_of(model, optimizer)
    search(loader, step, model, optimizer)
    assert everything_of(model, optimizer) == before


def _sharded():
    timer.time = Clock(fixed=1e5)
    model = llama()
    fully_shard(model.model.layers[0])
    fully_shard(model)
    before = copy.deepcopy([flat([parameter]) for parameter in model.parameters()])

    def step(batch):
        timer.time.forward(batch)
        model(input_ids=batch["tokens"], labels=batch["tokens"]).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def changed():
        return {not torch.equal(flat([now]), then) for now, then in zip(model.parameters(), before, strict=True)}

    check_packing(model)
    optimizer, loader = torch.optim.Adam(model.parameters()), loader_for([5, 9] * 2)
    find_quadratic_length(loader, step, model, optimizer)
    after_checks = changed()
    step(next(iter(loader)))
    return after_checks, changed()


def test_every_weight_of_a_sharded_model_trains_after_the_checks():
    assert run_ranks(_sharded, 2) == [({False}, {True})] * 2


class EightBit(torch.nn.Module):
    """As in LLM.int8, a feature is computed in full precision if it has an outlier anywhere in the batch."""

    def __init__(self, linear):
        super().__init__()
        self.scale = linear.weight.detach().abs().max() / 127
        self.weight = torch.nn.Parameter((linear.weight / self.scale).round().to(torch.int8), requires_grad=False)

    def forward(self, inputs):
        has_outlier = (inputs.abs() > 2).flatten(0, -2).any(dim=0)
        step = (inputs * ~has_outlier).abs().amax(dim=-1, keepdim=True).clamp(min=1e-9) / 127
        return torch.where(has_outlier, inputs, (inputs / step).round() * step) @ (self.weight * self.scale).T


def in_eight_bits(model):
    for module in list(model.base_model.modules()):
        for name, child in module.named_children():
            if isinstance(child, torch.nn.Linear):
                setattr(module, name, EightBit(child))
    return model


def test_outliers_of_an_eight_bit_model_are_not_taken_for_a_leak():
    check_packing(in_eight_bits(llama(initializer_range=0.3)))
    leaking = make(
        "BloomForCausalLM", vocab_size=VOCABULARY, hidden_size=16, n_layer=1, n_head=2, initializer_range=0.3
    )
    with pytest.raises(ValueError, match="padded batches"):
        check_packing(in_eight_bits(leaking), lambda rows: {"input_ids": torch.tensor([sum_of(rows)])})


def sum_of(rows):
    return [token for row in rows for token in row["input_ids"]]
