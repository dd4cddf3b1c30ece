"""The bar as a person sees it, in a terminal emulator and in a notebook."""

import contextlib
import logging
import os
import re
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from rich.cells import cell_len
from torch.utils.data import DataLoader

from accelerate_ext import TokenMeanLoss, prepare_loader, progress
from lightning_ext import GlobalProgressBar
from rankwise.progress import Tally
from rankwise.progress.frame import Frame
from tests.accelerate.harness import accelerator_for
from tests.lightning.harness import Recorder, trainer_for
from tests.terminal import record, screens, snapshot
from tests.toy import count_labels, loader_for, mean_loss, network

VALUES = {f"train/a_rather_long_name_{number}": number + 0.125 for number in range(7)}
LONGER_THAN_A_REDRAW = 0.55


def _lightning():
    class Module(Recorder):
        def training_step(self, batch, batch_idx):
            self.log_dict(VALUES, prog_bar=True)
            return super().training_step(batch, batch_idx)

        def validation_step(self, batch, batch_idx):
            self.log("val_loss", 0.5, prog_bar=True, batch_size=1)
            if (self.current_epoch, batch_idx) == (1, 1):
                snapshot()

    trainer = trainer_for(callbacks=[GlobalProgressBar()], max_epochs=3, accumulate_grad_batches=2)
    trainer.fit(Module(), loader_for([10] * 16, 20), loader_for([10] * 6, 20))


def _accelerate():
    accelerator, model = accelerator_for(1, gradient_accumulation_steps=2), network()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    loader, held_out = (prepare_loader(accelerator, loader_for([10] * count, 20)) for count in (16, 6))
    token_mean = TokenMeanLoss(accelerator, count=count_labels)
    for epoch in range(3):
        for batch in (bar := progress(loader, max_epochs=3)):
            with accelerator.accumulate(model):
                token_mean.backward(mean_loss(model, batch), batch)
                optimizer.step()
            bar.log(**VALUES)
        with torch.no_grad():
            for number, _ in enumerate(bar := progress(held_out)):
                bar.log(val_loss=0.5)
                if (epoch, number) == (1, 1):
                    snapshot()


@pytest.mark.parametrize("columns", [60, 80, 120])
@pytest.mark.parametrize("job", [_lightning, _accelerate])
def test_the_run_the_epoch_validation_and_every_value(job, columns):
    during, after = screens(job, columns=columns)
    first = next(number for number, line in enumerate(during) if line.startswith("Training"))
    run, epoch, validation, rates, *values = during[first:]
    assert re.fullmatch(r"Training +━{10,}─{5,} +8/12 steps +\d+s left", run)
    assert re.fullmatch(r"Epoch 1 +━{15,} +8/8 batches", epoch)
    assert re.fullmatch(r"Validation +━+─+ +1/3 batches.*", validation)
    assert re.fullmatch(r"\S+ steps/s  \S+ tokens/s  0.0% padding", rates)
    assert {f"{name}={value}" for name, value in VALUES.items()} | {"val_loss=0.5"} <= set(" ".join(values).split())
    (final,) = (line for line in after if line.startswith("Training"))
    assert re.fullmatch(r"Training +━+ +12/12 steps +\d+s elapsed", final)


class Talkative(torch.utils.data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        print(f"worker {os.environ['RANK']} {index}")
        return index


def _everyone_writes():
    rank = accelerator_for(2).process_index
    logger = logging.getLogger("made before the bar")
    logger.addHandler(logging.StreamHandler())
    warnings.simplefilter("always")
    warnings.showwarning = lambda message, *_: sys.stderr.write(f"{message}\n")
    streams = sys.stdout, sys.stderr, logger.handlers[0].stream
    for step, _ in enumerate(bar := progress(DataLoader(Talkative(), num_workers=1), max_epochs=1)):
        dist.barrier()
        bar.log(**VALUES)
        print(f"print {rank} {step}\n[/bold] {rank} {step}")
        logger.warning(f"log {rank} {step}")
        warnings.warn(f"warning {rank} {step}", stacklevel=1)
        dist.barrier()
        if step == 10:
            if rank == 1:
                print("during a long step")
                time.sleep(2 * LONGER_THAN_A_REDRAW)
                snapshot()
            dist.barrier()
    assert (sys.stdout, sys.stderr, logger.handlers[0].stream) == streams


def test_no_text_of_any_rank_or_worker_is_lost_or_tears_the_bar():
    during, after = screens(_everyone_writes, world=2, rows=16)
    assert sum(line.startswith("Training") for line in during) == 1
    kinds = ("print", "[/bold]", "log", "warning", "worker")
    expected = [f"{kind} {rank} {step}" for kind in kinds for rank in range(2) for step in range(20)]
    text = [line for line in after if line.startswith(kinds)]
    assert sorted(text) == sorted(expected)
    assert sum("━" in line for line in after) == 2


def _unfinished_lines_and_redirected_errors():
    with open("errors", "w") as errors, contextlib.redirect_stderr(errors):
        for step in progress(range(3)):
            print(f"[/{step}]", end="", flush=True)
            print("an error", file=sys.stderr)
    assert Path("errors").read_text() == "an error\n" * 3


def test_an_unfinished_line_stays_whole_and_errors_stay_on_their_stream():
    text, row, _ = screens(_unfinished_lines_and_redirected_errors)[-1]
    assert text == "[/0][/1][/2]"
    assert re.fullmatch(r"Steps +━+ +3/3 batches +\d+s elapsed", row)


def _native_code_warns():
    for step in progress(range(3)):
        os.write(2, f"[W] past Python {step}\n".encode())
        time.sleep(LONGER_THAN_A_REDRAW / 2)


def test_a_line_from_native_code_stays_whole():
    *text, row, _ = screens(_native_code_warns)[-1]
    assert text == [f"[W] past Python {step}" for step in range(3)]
    assert row.startswith("Steps")


def _hostile_names():
    for _ in (bar := progress(loader_for(4), "[red]\x1b[2J:smile:", unit="[/]\x07")):
        bar.log(**{"[bold]a\n": "\x1b]0;title\x07[/x]"})


def test_users_text_is_neither_markup_nor_escape_codes():
    shown = "\n".join(screens(_hostile_names)[-1])
    for text in (r"[red]\x1b[2J:smile:", r"[/]\x07/s", r"[bold]a\n=\x1b]0;title\x07[/x]"):
        assert text in shown


def _more_values_than_rows():
    for step in (bar := progress(range(2))):
        bar.log(**{f"{'x' * 50}{number}": number for number in range(30)})
        if step:
            snapshot()


def test_a_bar_that_is_taller_than_the_screen_is_whole_at_its_end():
    during, after = screens(_more_values_than_rows, rows=12)
    assert (len(during), during[-1]) == (10, "(23 more lines)")
    assert len(after) == 32


def _on_a_dumb_terminal():
    os.environ["TERM"] = "dumb"
    list(progress(range(3)))


def test_a_terminal_that_cannot_move_its_cursor_gets_plain_lines():
    assert re.fullmatch(r"(Steps: \d/3, [^\x1b]*\r\n)+", record(_on_a_dumb_terminal))


@pytest.mark.parametrize("width", [8, 25, 40, 59, 200])
def test_nothing_is_cut_off_at_any_width(width):
    rows = [(Tally.of_run(123_456, 1_000_000), "100h03m left"), (Tally("検証" * 12, None, 7), "")]
    frame = Frame(rows, ["35.4k tokens/s"], ["損失" * 20 + "=1", "b=2"])
    lines = ["".join(part.text for part in line) for line in frame.lines(width)]
    assert max(map(cell_len, lines)) <= width
    for text in ("123456/1000000steps", "100h03mleft", "検証" * 12, "35.4ktokens/s", "損失" * 20 + "=1", "b=2"):
        assert text in "".join(lines).replace(" ", "")


@pytest.mark.slow
def test_a_notebook_gets_one_output_that_is_updated():
    from jupyter_client.manager import start_new_kernel

    cell = """
from accelerate_ext import progress
for epoch in range(2):
    for step in (bar := progress(range(3), max_epochs=2)):
        bar.log(note="<b>[red]")
    print("printed")
"""
    messages = []
    manager, client = start_new_kernel(cwd=Path(__file__).parents[1], startup_timeout=120)
    try:
        assert client.execute_interactive(cell, output_hook=messages.append, timeout=150)["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    kinds = [message["msg_type"] for message in messages]
    assert kinds.count("display_data") == 1
    printed = [message["content"] for message in messages if message["msg_type"] == "stream"]
    assert "".join(content["text"] for content in printed if content["name"] == "stdout") == "printed\n" * 2
    last = [message for message in messages if message["msg_type"] == "update_display_data"][-1]
    html = last["content"]["data"]["text/html"]
    assert "6/6 steps" in html
    assert "note=&lt;b&gt;[red]" in html
