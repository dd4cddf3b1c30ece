import contextlib
import io
import re
import time

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

from accelerate_ext import TokenMeanLoss, prepare_loader, print_once, progress
from lightning_ext import GlobalProgressBar
from rankwise.progress import Tally
from tests.accelerate.harness import accelerator_for
from tests.lightning.harness import Recorder, SaveEachBatch, trainer_for
from tests.ranks import run_ranks
from tests.streams.sources import Stream, stream_loader
from tests.toy import Sequences, collate, count_labels, loader_for, mean_loss, network


def output_of(function, *args, **options):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        function(*args, **options)
    assert not re.search("[\r\x1b]", output.getvalue())
    return output.getvalue().splitlines()


def test_time_left_after_a_resume_leaves_out_a_slow_first_step():
    tally = Tally("Training", total=100, count=50)
    tally.reach(51, tally.started + 60)
    assert tally.timing(finished=False) == "49m00s left"
    tally.reach(53, tally.started + 62)
    assert tally.timing(finished=False) == "47s left"


class Logging(Recorder):
    def training_step(self, batch, batch_idx):
        self.log("answer", 42.0, prog_bar=True)
        return super().training_step(batch, batch_idx)


def fit_lines(loader, checkpoint=None, callbacks=(), **options):
    trainer = trainer_for(callbacks=[GlobalProgressBar(), *callbacks], **options)
    return output_of(trainer.fit, Logging(), loader, ckpt_path=checkpoint)


@pytest.mark.parametrize(
    ("options", "total", "steps"),
    [
        ({}, 100, 100),
        ({"max_steps": 30}, 30, 30),
        ({"max_steps": 10, "accumulate_grad_batches": 2}, 20, 10),
        ({"limit_train_batches": 0.1, "accumulate_grad_batches": 3}, 10, 4),
    ],
)
@pytest.mark.parametrize("ours", [True, False])
def test_totals(options, total, steps, ours):
    loader = (
        loader_for([10, 5] * 100, 20, max_batch_size=2)
        if ours
        else DataLoader(Sequences([3] * 100), collate_fn=collate)
    )
    lines = fit_lines(loader, **options)
    assert 2 <= len(lines) < 10
    assert re.match(rf"Epoch 0: 1/{total}, step [01]/{steps}, ", lines[0])
    rates = r"elapsed(, \S+ tokens/s, 0.0% padding)?"
    assert re.fullmatch(
        rf"Epoch 0: {total}/{total}, step {steps}/{steps}, .*{rates}, step_loss=\S+, answer=42", lines[-1]
    )
    assert ("padding" in lines[-1]) == ours


def test_a_resumed_bar_counts_on_to_the_new_total(tmp_path):
    fit_lines(loader_for([10] * 40, 20), callbacks=[SaveEachBatch(tmp_path, only=10)])
    lines = fit_lines(loader_for([10] * 40, 10, keep_step_size=False), tmp_path / "10.ckpt", max_epochs=2)
    assert lines[0].startswith("Epoch 0: 11/30, step 11/")
    assert lines[-1].startswith("Epoch 1: 40/40, step 70/70, ")


def test_a_stream_has_rates_but_no_total():
    assert re.fullmatch(
        r"Epoch 0: step \d+, \S+ steps/s, \S+ elapsed, \S+ tokens/s, .*", fit_lines(stream_loader(Stream(50)))[-1]
    )


def run_positions(lines):
    return [tuple(map(int, found)) for line in lines for found in re.findall(r"step (\d+)/(\d+)", line)]


def accelerate_lines(loader, epochs, accumulation=1, **limits):
    accelerator = accelerator_for(1, gradient_accumulation_steps=accumulation)
    model = network()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    loader = accelerator.prepare(loader) if type(loader) is DataLoader else prepare_loader(accelerator, loader)
    token_mean = TokenMeanLoss(accelerator, count=count_labels)

    def loop():
        steps = 0
        for _ in range(epochs):
            for batch in progress(loader, **limits):
                with accelerator.accumulate(model):
                    token_mean.backward(mean_loss(model, batch), batch)
                    optimizer.step()
                steps += accelerator.sync_gradients
                if steps == limits.get("max_steps"):
                    return

    return output_of(loop)


def _lines_over_a_stream(framework):
    loader = stream_loader(Stream(50))
    if framework == "lightning":
        return fit_lines(loader, max_steps=40, max_epochs=-1, accumulate_grad_batches=2)
    return accelerate_lines(loader, 100, accumulation=2, max_steps=40)


@pytest.mark.parametrize("framework", ["lightning", "accelerate"])
def test_max_steps_over_a_stream_is_one_count_through_all_epochs(framework):
    (lines,) = run_ranks(_lines_over_a_stream, 1, framework, init=False)
    counts, totals = zip(*run_positions(lines), strict=True)
    assert set(totals) == {40}
    assert list(counts) == sorted(counts)
    assert counts[-1] == 40
    assert not lines[-1].startswith(("Epoch 0", "Epoch 1"))


def _lines_of_three_epochs(ours):
    loader = loader_for([10] * 14, 20) if ours else DataLoader(Sequences([3] * 7), collate_fn=collate)
    return accelerate_lines(loader, 3, accumulation=2, max_epochs=3)


@pytest.mark.parametrize("ours", [True, False])
def test_accelerate_counts_optimizer_steps_over_epochs(ours):
    (lines,) = run_ranks(_lines_of_three_epochs, 1, ours, init=False)
    ends = [line.split(", ")[:2] for line in lines if " 7/7" in line]
    assert ends == [["Epoch 0: 7/7", "step 4/12"], ["Epoch 1: 7/7", "step 8/12"], ["Epoch 2: 7/7", "step 12/12"]]


def test_two_optimizers_reach_their_total():
    class Adversarial(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = network(), False

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(layer.parameters(), lr=0.1) for layer in self.net]

    trainer = trainer_for(callbacks=[GlobalProgressBar()], bucketing=False, weighted=False, max_epochs=2)
    positions = run_positions(output_of(trainer.fit, Adversarial(), DataLoader(range(5))))
    assert (positions[0], positions[-1]) == ((2, 20), (20, 20))


def test_an_epochs_line_holds_the_values_of_the_whole_epoch():
    class ByEpoch(Recorder):
        def on_train_epoch_end(self):
            self.log("ended", float(self.current_epoch), prog_bar=True)

    trainer = trainer_for(callbacks=[GlobalProgressBar()], max_epochs=2)
    lines = output_of(trainer.fit, ByEpoch(), loader_for([10] * 8, 20))
    assert [line.split(", ")[-1] for line in lines if " 4/4" in line] == ["ended=0", "ended=1"]


def _lightning_on_two_nodes(per_node):
    trainer = trainer_for(2, [GlobalProgressBar(per_node=per_node)], num_nodes=2)
    lines = output_of(trainer.fit, Recorder(), loader_for(60), loader_for(9))
    assert trainer.world_size == 4
    return lines


def _accelerate_on_two_nodes(per_node):
    loader = prepare_loader(accelerator_for(4), loader_for([0.5, 1.5] * 20, 3))
    return output_of(lambda: [list(progress(loader, per_node=per_node)), print_once("once")])


@pytest.mark.parametrize("per_node", [False, True])
def test_one_bar_for_two_nodes(per_node):
    for job in (_lightning_on_two_nodes, _accelerate_on_two_nodes):
        lines = run_ranks(job, 4, per_node, nodes=2, init=False)
        assert [bool(rank) for rank in lines] == [True, False, per_node, False]
    assert "seconds/s" in lines[0][0]
    assert sum("once" in rank for rank in lines) == 1


def test_the_rate_is_of_real_tokens_on_all_ranks():
    def loop():
        bar = progress(loader_for([10, 6] * 2, 20, num_replicas=2, rank=0, seed=0))
        for _ in bar:
            bar.log(loss=torch.tensor(2.0, requires_grad=True))
            time.sleep(0.01)

    steps, tokens, scale = re.search(
        r"(\S+) steps/s, .* ([\d.]+)(k?) tokens/s, .*loss=2$", output_of(loop)[-1]
    ).groups()
    assert float(tokens) * (1000 if scale else 1) / float(steps) == pytest.approx(32, rel=0.02)
