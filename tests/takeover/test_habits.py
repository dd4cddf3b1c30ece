"""Ways in which ordinary scripts are written, each with the one line and no other change."""

import itertools
import os
from functools import partial

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, WeightedRandomSampler

from accelerate_ext import prepare_loader
from tests.accelerate.harness import accelerator_for
from tests.ranks import run_ranks
from tests.takeover.scripts import cross_entropy, dataloader, length, lightning_script
from tests.toy import epoch_ids, example, flat, lengths_of, mean_loss, network, relative_error, worst_error


def _set_up(make_loader=dataloader, model=None, accumulation=1, **line):
    torch.manual_seed(0)
    accelerator = accelerator_for(int(os.environ["WORLD_SIZE"]), gradient_accumulation_steps=accumulation)
    model = model or network()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0))
    return accelerator, model, optimizer, prepare_loader(accelerator, make_loader(), **{"lengths": length, **line})


def _accumulate_by_hand():
    accelerator, model, optimizer, loader = _set_up(partial(dataloader, 48, num_workers=1))
    next(iter(loader))  # a look at one batch
    trained, gradients = [], []
    for number, batch in enumerate(loader, start=1):
        trained.append((0, len(gradients), batch["id"].tolist()))
        accelerator.backward(mean_loss(model, batch) / 3)
        if number % 3 == 0:
            gradients.append(flat(p.grad for p in model.parameters()).clone())
            optimizer.step()
            optimizer.zero_grad()
    return trained, gradients


def test_accumulation_by_hand_with_a_loss_of_the_scripts_own():
    ranks = run_ranks(_accumulate_by_hand, 2, init=False)
    assert epoch_ids([trained for trained, _ in ranks], 0) == list(range(48))
    assert worst_error(ranks, lengths_of(48)) < 1e-9


def _causal_language_model(line):
    from tokenizers import Tokenizer, models
    from transformers import DataCollatorForSeq2Seq, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel({"_": 0}, "_")), pad_token="_")
    tokens = [example(index, size + 1)["tokens"].tolist() for index, size in enumerate(lengths_of(24))]
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    stock = partial(DataLoader, rows, 4, shuffle=True, collate_fn=DataCollatorForSeq2Seq(tokenizer, padding=True))
    model = LlamaForCausalLM(LlamaConfig(vocab_size=7, **sizes))
    accelerator, model, _, loader = _set_up(stock, model, lengths=list(map(len, tokens)), **line)
    for batch in loader:
        accelerator.backward(model(**batch).loss)
    found = flat(p.grad for p in model.parameters()).clone()

    model.zero_grad()
    for row in map(torch.tensor, tokens):
        (model(input_ids=row[None], labels=row[None]).loss * (len(row) - 1)).backward()
    mean_count = sum(len(row) - 1 for row in tokens) / len(loader)
    return relative_error(found, flat(p.grad for p in model.parameters()) / mean_count)


@pytest.mark.parametrize("line", [{}, {"count": "labels"}])
def test_a_model_of_transformers_gets_the_gradient_of_one_example_at_a_time(line):
    assert run_ranks(_causal_language_model, 1, line, init=False)[0] < 1e-4


def _break_off_each_epoch():
    accelerator, model, optimizer, loader = _set_up(model=network().eval())
    epochs = []
    for _ in range(2):
        epochs.append([])
        for batch in itertools.islice(loader, 3):
            epochs[-1] += batch["id"].tolist()
            accelerator.backward(cross_entropy(model, {"labels": batch.pop("labels"), **batch}))
            optimizer.step()
    return epochs


def test_an_epoch_that_is_broken_off_is_followed_by_other_batches():
    ((first, second),) = run_ranks(_break_off_each_epoch, 1, init=False)
    assert set(first) != set(second)


def _train_on(wrap, loss=cross_entropy):
    accelerator, model, _, loader = _set_up()
    for batch in itertools.islice(wrap(loader), 30):
        accelerator.backward(loss(model, batch))


def _refusals():
    with pytest.raises(RuntimeError, match="add count= to prepare_loader"):
        _train_on(iter, lambda model, batch: cross_entropy(model, batch) + model(batch["tokens"]).mean())
    with pytest.raises(RuntimeError, match="after the pass over the bucketed loader had ended"):
        _train_on(itertools.cycle)
    with pytest.raises(RuntimeError, match="skips its first ones"):
        _train_on(lambda loader: itertools.islice(loader, 2, None))
    accelerator, _, _, loader = _set_up()
    len(loader)
    with pytest.raises(RuntimeError, match="Move the line"):
        accelerator.prepare(loader)


def test_what_would_be_weighted_or_scheduled_wrongly_is_refused():
    run_ranks(_refusals, 2, init=False)


def _two_loaders_in_turn():
    accelerator, model, optimizer, tight = _set_up(max_tokens=24)
    loaders = [tight, prepare_loader(accelerator, dataloader(), lengths=length)]
    steps = [0, 0]
    for place, loader in enumerate(loaders):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(cross_entropy(model, batch))
                optimizer.step()
                steps[place] += accelerator.sync_gradients
    return steps


def test_a_loader_does_not_inherit_the_accumulation_of_another():
    assert run_ranks(_two_loaders_in_turn, 1, init=False) == [[14, 14]]


def _change_the_weights():
    sampler = WeightedRandomSampler([1.0] * 20 + [0.0] * 33, num_samples=20)

    def later_examples():
        sampler.weights = sampler.weights.flip(0)

    callback = L.pytorch.callbacks.LambdaCallback(on_train_epoch_end=lambda *_: later_examples())
    run = lightning_script(1, {}, partial(dataloader, sampler=sampler), callbacks=[callback])
    epochs = [epoch_ids([run.trained], epoch) for epoch in (0, 1)]
    loader = _set_up(partial(dataloader, sampler=sampler))[-1]
    for _ in range(2):
        epochs.append(sorted(index for batch in loader for index in batch["id"].tolist()))
        later_examples()
    return epochs


def test_a_samplers_weights_may_change_between_epochs():
    assert run_ranks(_change_the_weights, 1, init=False) == [[list(range(20)), list(range(33, 53))] * 2]


def _skip(line, *, loads_state):
    """The examples of an epoch after each number of batches, unbroken and after skipping that many."""

    def train(skipped=None, load=None):
        accelerator, model, optimizer, loader = _set_up(partial(dataloader, 20), accumulation=2, **line)
        if load is not None:
            accelerator.load_state(load)
        batches = []
        for batch in loader if skipped is None else accelerator.skip_first_batches(loader, skipped):
            with accelerator.accumulate(model):
                accelerator.backward(cross_entropy(model, batch))
                optimizer.step()
            batches.append(batch["id"].tolist())
            if skipped is None and accelerator.sync_gradients:
                accelerator.save_state(f"after {len(batches)}")
                saved.append(len(batches))
        return batches

    saved = []
    unbroken = train()
    return [(unbroken[count:], train(count, f"after {count}" if loads_state else None)) for count in saved]


@pytest.mark.parametrize(("line", "loads_state"), [({}, True), ({"max_tokens": 24}, True), ({}, False)])
def test_skipping_the_batches_that_a_script_has_counted(line, loads_state):
    (pairs,) = run_ranks(partial(_skip, line, loads_state=loads_state), 1, init=False)
    assert len(pairs) == 3
    for rest, resumed in pairs:
        assert resumed == rest


def test_skipping_alone_is_refused_where_steps_are_cut_into_other_batches():
    with pytest.raises(AssertionError, match="cannot be told which are meant"):
        run_ranks(partial(_skip, {"max_tokens": 24}, loads_state=False), 1, init=False)
