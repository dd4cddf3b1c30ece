import contextlib
import io
import os
import pty
import re
import time

import pytest
import torch
from torch.utils.data import DataLoader

from accelerate_ext import prepare_loader, print_once, progress
from lightning_ext import GlobalProgressBar
from rankwise.progress.tally import Tally
from tests.accelerate.harness import accelerator_for
from tests.lightning.harness import Recorder, SaveEachBatch, trainer_for
from tests.ranks import run_ranks
from tests.streams.sources import Stream, stream_loader
from tests.toy import Sequences, collate, loader_for


def output_of(function, *args, **options):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        function(*args, **options)
    assert not re.search("[\r\x1b]", output.getvalue())
    return output.getvalue().splitlines()


def test_figures_after_a_resume():
    tally = Tally(total=100, count=51, taken=1, seconds=1.0, real=1500, padded=2000)
    assert tally.text({"lo\x1bss\n": torch.tensor(0.5)}, finished=False).split(", ") == [
        "51/100", "1 steps/s", "49s left", "1.5k tokens/s", "25.0% padding", r"lo\x1bss\n=0.5",
    ]  # fmt: skip


class Logging(Recorder):
    def training_step(self, batch, batch_idx):
        self.log("answer", 42.0, prog_bar=True)
        return super().training_step(batch, batch_idx)


def fit_lines(loader, checkpoint=None, callbacks=(), **options):
    trainer = trainer_for(callbacks=[GlobalProgressBar(), *callbacks], **options)
    return output_of(trainer.fit, Logging(), loader, ckpt_path=checkpoint)


@pytest.mark.parametrize(
    ("options", "total"),
    [
        ({}, 100),
        ({"max_steps": 30}, 30),
        ({"max_steps": 10, "accumulate_grad_batches": 2}, 20),
        ({"limit_train_batches": 0.1}, 10),
    ],
)
@pytest.mark.parametrize("ours", [True, False])
def test_totals(options, total, ours):
    loader = (
        loader_for([10, 5] * 100, 20, max_batch_size=2)
        if ours
        else DataLoader(Sequences([3] * 100), collate_fn=collate)
    )
    lines = fit_lines(loader, **options)
    assert 2 <= len(lines) < 10
    assert lines[0].startswith(f"Epoch 0: 1/{total}, ")
    rates = r"elapsed(, \S+ tokens/s, 0.0% padding)?"
    assert re.fullmatch(rf"Epoch 0: {total}/{total}, .*{rates}, step_loss=\S+, answer=42", lines[-1])
    assert ("padding" in lines[-1]) == ours


def test_a_resumed_bar_counts_on_to_the_new_total(tmp_path):
    fit_lines(loader_for([10] * 40, 20), callbacks=[SaveEachBatch(tmp_path, only=10)])
    lines = fit_lines(loader_for([10] * 40, 10, keep_step_size=False), tmp_path / "10.ckpt", max_epochs=2)
    assert lines[0].startswith("Epoch 0: 11/30, ")
    assert lines[-1].startswith("Epoch 1: 40/40, ")


def test_a_stream_has_rates_but_no_total():
    assert re.fullmatch(
        r"Epoch 0: step \d+, \S+ steps/s, \S+ elapsed, \S+ tokens/s, .*", fit_lines(stream_loader(Stream(50)))[-1]
    )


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


def test_a_terminal_gets_a_bar():
    reader, writer = pty.openpty()
    with open(writer, "w") as terminal, contextlib.redirect_stdout(terminal):
        assert list(progress(range(3), "{Fit}")) == [0, 1, 2]
        print("end", flush=True)
        shown = ""
        while "end" not in shown:
            shown += os.read(reader, 10_000).decode()
    os.close(reader)
    assert re.search(r"\r\{Fit\}: +33%\|.*\| 1/3, ", shown)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("columns", "rates"), [(80, []), (100, ["elapsed", "tokens/s"]), (140, ["steps/s", "padding"])]
)
def test_a_narrow_terminal_keeps_the_bar_and_the_metrics(columns, rates):
    os.environ["COLUMNS"] = str(columns)
    with contextlib.redirect_stdout(Terminal()) as terminal:
        for _ in (bar := progress(loader_for(300))):
            bar.log(loss=3.683, acc=0.91)
    line = terminal.getvalue().split("\r")[-1].rstrip()
    assert len(line) < columns
    assert re.fullmatch(r"Epoch 0: 100%\|.{10,}\| .*, loss=3.683, acc=0.91", line)
    assert all(rate in line for rate in rates)
