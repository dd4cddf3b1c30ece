"""Checkpoints, loss weights and the last-batch signal behind a wrapper that reads ahead."""

import gc
import queue
import threading

import pytest
import torch
import torchmetrics

from accelerate_ext import TokenMeanLoss, prepare_loader
from tests.accelerate.harness import accelerator_for
from tests.lightning.harness import Recorder, SaveEachBatch, trainer_for
from tests.ranks import run_ranks
from tests.toy import ReadAhead, flat, loader_for, mean_loss, network


class ReadInThread(ReadAhead):
    def __iter__(self):
        held = queue.Queue(self.depth)

        def read():
            try:
                for batch in self.loader:
                    held.put(batch)
                held.put(None)
            except Exception as error:
                held.put(error)

        threading.Thread(target=read, daemon=True).start()
        return map(raise_if_error, iter(held.get, None))  # it has begun to read, as most prefetchers have by now


def raise_if_error(item):
    if isinstance(item, Exception):
        raise item
    return item


WRAPPERS = [ReadAhead, lambda loader: ReadAhead(loader, depth=9), lambda loader: ReadInThread(loader, depth=2)]
WITH_A_FILLER = [40] * 9


def accelerate(wrap, save=None, load=None):
    accelerator, model, seen = accelerator_for(2, gradient_accumulation_steps=2), network(), []
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.5))
    loader = prepare_loader(accelerator, loader_for(WITH_A_FILLER))
    token_mean = TokenMeanLoss(accelerator, count="labels")
    if load:
        accelerator.load_state(load)
    for epoch in range(loader.epoch, 2):
        loader.set_epoch(epoch)
        for batch in wrap(loader):
            with accelerator.accumulate(model):
                token_mean.backward(mean_loss(model, batch), batch)
                optimizer.step()
                optimizer.zero_grad()
            seen.append(batch["id"].tolist())
            assert loader.step.indices == seen[-1]
            if save:
                accelerator.save_state(save / f"{len(seen)}.ckpt")
    accelerator.wait_for_everyone()
    return seen, flat(model.parameters())


def lightning(wrap, save=None, load=None):
    module = Recorder(lr=0.5)
    trainer = trainer_for(2, [SaveEachBatch(save)] if save else [], accumulate_grad_batches=2, max_epochs=2)
    trainer.fit(module, wrap(loader_for(WITH_A_FILLER)), ckpt_path=load)
    return [ids for *_, ids in module.trained], flat(module.parameters())


def _compare(framework, folder):
    seen, weights = framework(lambda loader: loader)
    for wrap in WRAPPERS:
        assert torch.equal(framework(wrap, save=folder)[1], weights)
        for saved, trained in [(1, 0), (2, 2), (4, 4), (5, 5), (8, 7)]:
            resumed = framework(wrap, load=folder / f"{saved}.ckpt")
            assert resumed[0] == seen[trained:]
            assert torch.equal(resumed[1], weights)
    return len(seen)


@pytest.mark.parametrize("framework", [accelerate, lightning])
def test_training_and_resume_are_as_without_the_wrapper(framework, tmp_path):
    assert run_ranks(_compare, 2, framework, tmp_path, init=False) == [10, 10]


def _skipping():
    accelerator, model = accelerator_for(1), network()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.5))
    loader, token_mean = prepare_loader(accelerator, loader_for([40] * 6)), TokenMeanLoss(accelerator, count="labels")
    saved = []
    for number, batch in enumerate(loader):
        if number % 2:
            token_mean.backward(mean_loss(model, batch), dict(batch))
            optimizer.step()
            saved.append(loader.state_dict()["steps"])
    return saved


def test_a_loop_that_skips_batches_is_not_taken_for_one_that_reads_ahead():
    assert run_ranks(_skipping, 1, init=False) == [[2, 4, 0]]


class Summing(Recorder):
    def validation_step(self, batch):
        self.total.update(batch["id"] + 1)


def _metrics():
    accelerator = accelerator_for(2)

    def total(wrap, examples, gather=False):
        metric = torchmetrics.SumMetric(sync_on_compute=not gather)
        gc.freeze()  # as servers and forking jobs do, which hides objects from the collector
        for batch in wrap(prepare_loader(accelerator, loader_for([40] * examples))):
            metric.update(accelerator.gather_for_metrics(batch["id"] + 1) if gather else batch["id"] + 1)
        return int(metric.compute())

    totals = [total(iter, 3), total(ReadAhead, 4)]
    for wrap in WRAPPERS:
        for examples, gather in [(1, False), (3, False), (9, False), (3, True)]:
            with pytest.raises(RuntimeError, match=r"read ahead|filler batches"):
                total(wrap, examples, gather)
        module = Summing()
        module.total = torchmetrics.SumMetric()
        trainer_for(2).validate(module, wrap(loader_for([40] * 3)), verbose=False)
        totals.append(int(module.total.compute()))
    return totals


def test_metrics_are_right_or_refused():
    assert run_ranks(_metrics, 2, init=False) == [[6, 10, 6, 6, 6]] * 2


def test_a_wrapper_that_hides_the_loader_from_lightning_is_refused():
    loader = loader_for(20)
    with pytest.raises(RuntimeError, match="keep it in an attribute"):
        trainer_for().fit(Recorder(), (batch for batch in loader))
