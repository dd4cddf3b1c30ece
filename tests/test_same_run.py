"""The run does not depend on the hardware: not under `step_tokens`, and not through a resume."""

from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler

import accelerate_ext
import lightning_ext
import rankwise
from tests.accelerate.harness import accelerator_for
from tests.lightning.harness import Recorder, trainer_for
from tests.ranks import run_ranks
from tests.toy import flat, loader_for, mean_loss, network, relative_error

EXAMPLES, EPOCHS, STOP = 150, 2, 3


def linear(step, *, warmup, total):
    """As in transformers, which makes each of its schedules a partial of such a function."""
    return (step + 1) / warmup if step < warmup else max(0, (total - step) / (total - warmup))


SCHEDULES = {
    "one cycle": lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=steps),
    "lambda": lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / steps)),
    "partial": lambda optimizer, steps: lr_scheduler.LambdaLR(optimizer, partial(linear, warmup=2, total=steps)),
}


class Scheduled(Recorder):
    def __init__(self, schedule, save):
        super().__init__()
        self.schedule, self.save, self.rates = schedule, save, []

    def on_before_optimizer_step(self, optimizer):
        self.rates.append(optimizer.param_groups[0]["lr"])

    def on_train_batch_start(self, batch, batch_idx):
        if self.save and self.global_step == STOP:
            self.trainer.save_checkpoint(self.save)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.5, momentum=0.5)
        scheduler = SCHEDULES[self.schedule](optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def lightning(world, loader, schedule, save=None, load=None, accumulation=1):
    module, callbacks = Scheduled(schedule, save), [lightning_ext.TokenMeanLoss("labels")]
    trainer = trainer_for(world, callbacks, max_epochs=EPOCHS, accumulate_grad_batches=accumulation)
    trainer.fit(module, loader, ckpt_path=load)
    return module.rates, flat(module.parameters())


def accelerate(world, loader, schedule, save=None, load=None, accumulation=1):
    accelerator, model, rates = accelerator_for(world, gradient_accumulation_steps=accumulation), network(), []
    loader = accelerate_ext.prepare_loader(accelerator, loader)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    scheduler = SCHEDULES[schedule](optimizer, loader.steps_per_epoch * EPOCHS * world)  # Accelerate's convention
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    token_mean = accelerate_ext.TokenMeanLoss(accelerator, count="labels")
    if load:
        accelerator.load_state(load)
    for epoch in range(loader.epoch, EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            with accelerator.accumulate(model):
                token_mean.backward(mean_loss(model, batch), batch)
                rates += [optimizer.param_groups[0]["lr"]] * accelerator.sync_gradients
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if save and len(rates) == STOP:
                accelerator.save_state(save)
    accelerator.wait_for_everyone()
    return rates, flat(model.parameters())


def plain(world, loader, schedule, save=None, load=None, accumulation=1):
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    model, rates = torch.nn.parallel.DistributedDataParallel(network()), []
    loader.accumulation = accumulation
    parts = {"loader": loader, "model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.5, momentum=0.5)}
    saved = torch.load(load, weights_only=True) if load else {}
    if load:
        loader.load_state_dict(saved["loader"])
    parts["scheduler"] = SCHEDULES[schedule](parts["optimizer"], loader.steps_per_epoch * EPOCHS)
    for name, state in saved.items():
        parts[name].load_state_dict(state)
    token_mean = rankwise.TokenMeanLoss(loader, count="labels")
    for _ in range(loader.epoch, EPOCHS):
        for batch in loader:
            token_mean(mean_loss(model, batch), batch).backward()
            if loader.ends_step:
                rates.append(parts["optimizer"].param_groups[0]["lr"])
                parts["optimizer"].step()
                parts["scheduler"].step()
                parts["optimizer"].zero_grad()
            if save and len(rates) == STOP and torch.distributed.get_rank() == 0:
                torch.save({name: part.state_dict() for name, part in parts.items()}, save)
    return rates, flat(model.parameters())


FRAMEWORKS = (lightning, accelerate, plain)


def _each_framework(world, folder, loader_options, options):
    found = {}
    for framework in FRAMEWORKS:
        paths = {name: folder / framework.__name__ for name in ("save", "load") if options.get(name)}
        found[framework.__name__] = framework(world, loader_for(EXAMPLES, **loader_options), **options | paths)
    return found


def run(world, folder, loader_options, **options):
    return run_ranks(_each_framework, world, world, folder, loader_options, options, init=False)[0]


def assert_same(found, expected, skipped=0):
    for name, (rates, weights) in expected.items():
        assert found[name][0] == pytest.approx(rates[skipped:], rel=1e-12), name
        assert relative_error(found[name][1], weights) < 1e-9, name


@pytest.mark.parametrize("worlds", [(3,), pytest.param((2, 4), marks=pytest.mark.slow)], ids=str)
def test_step_tokens_gives_one_run_on_any_ranks_and_budget(tmp_path, worlds):
    options = {"step_tokens": 200, "max_tokens": 60}
    alone = run(1, tmp_path, options, schedule="lambda", save=True)
    assert_same(dict.fromkeys(alone, alone["plain"]), alone)
    for world in worlds:
        assert_same(run(world, tmp_path, options, schedule="lambda"), alone)
    assert_same(run(2, tmp_path, options | {"max_tokens": 30}, schedule="lambda", load=True), alone, skipped=STOP)


@pytest.mark.parametrize(
    ("schedule", "before", "after", "budget", "accumulation"),
    [
        ("lambda", 1, 2, 60, 1),
        ("one cycle", 2, 1, 40, 2),
        pytest.param("partial", 2, 3, 60, 1, marks=pytest.mark.slow),
        pytest.param("partial", 1, 1, 25, 2, marks=pytest.mark.slow),
    ],
)
def test_a_resume_keeps_the_steps_and_the_rates(tmp_path, schedule, before, after, budget, accumulation):
    options = {"schedule": schedule, "accumulation": accumulation}
    whole = run(before, tmp_path, {"max_tokens": 60}, save=True, **options)
    assert_same(run(after, tmp_path, {"max_tokens": budget}, load=True, **options), whole, skipped=STOP)


def _loops_that_do_not_accumulate():
    def loader():
        return loader_for(EXAMPLES, step_tokens=200)

    with pytest.raises(ValueError, match="accumulate_grad_batches=2 conflicts with step_tokens=200"):
        trainer_for(accumulate_grad_batches=2).fit(Recorder(), loader())
    with pytest.raises(ValueError, match="gradient_accumulation_steps=2 conflicts with step_tokens=200"):
        accelerate_ext.prepare_loader(accelerator_for(1, gradient_accumulation_steps=2), loader())
    accelerator, model = accelerator_for(1), network()
    batch = next(batches := iter(accelerate_ext.prepare_loader(accelerator, loader())))
    with pytest.raises(RuntimeError, match=r"does not accumulate.*accelerator\.accumulate"):
        accelerate_ext.TokenMeanLoss(accelerator, count="labels").backward(mean_loss(model, batch), batch)
    batches.close()
    next(batches := iter(loader()))
    with pytest.raises(RuntimeError, match=r"does not accumulate.*loader\.ends_step"):
        torch.optim.SGD(model.parameters()).step()
    return True


def test_a_conflicting_setting_and_a_loop_that_cannot_accumulate_are_refused():
    assert run_ranks(_loops_that_do_not_accumulate, 1, init=False) == [True]


def test_keeping_the_step_is_said_once_and_can_be_turned_off(capsys):
    first = loader_for(EXAMPLES, 60)
    next(iter(first))
    kept, free = loader_for(EXAMPLES, 30), loader_for(EXAMPLES, 30, keep_step_size=False)
    for loader in (kept, free):
        loader.load_state_dict(first.state_dict())
        assert list(loader) != []
        assert list(loader) != []
    assert (kept.steps_per_epoch, free.accumulation) == (len(first), 1)
    (line,) = capsys.readouterr().out.splitlines()
    assert "keeping the saved optimizer step (ranks 1, accumulation 1, max_tokens 60)" in line
