"""Runs a page's recipe as it is printed, and then again in one process that takes one batch at a time.

A page has two blocks of code: the data with the model, and the training.
"""

import os
import re
import sys
from collections import defaultdict

import torch
from torch.nn.utils import parameters_to_vector
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.launches.commands import ROOT


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text(encoding="utf-8"), re.DOTALL)


def set_up(page, **given):
    """The names that a page's first block defines."""
    names = {"__name__": "__main__", **given}
    exec(blocks_of(page)[0], names)
    return names


def train(page, names, *, watched, notes=lambda: None, edit=("", "")):
    """This rank's weights after the second block, and the batches that the module `watched` was called for."""
    batches, steps = [], []

    def record(*_):
        step = names["trainer"].train_dataloader.step if "trainer" in names else names["loader"].step
        batches.append({"step": len(steps), "indices": [] if step.filler else step.indices, "notes": notes()})

    os.environ["ACCELERATE_USE_CPU"] = "true"
    model = names["unet" if "unet" in names else "model"]
    watched.register_forward_hook(record)
    code = blocks_of(page)[1]
    assert edit[0] in code
    with register_optimizer_step_post_hook(lambda *_: steps.append(None)):
        exec(code.replace(*edit), names)
    return {"batches": batches, "weights": parameters_to_vector(model.parameters()).detach()}


def check_against_one_process(ranks, model, optimizer, summed_loss, *, examples):
    """Every example was trained once, and the weights are those of each step's summed loss over a mean step's size."""
    by_step = defaultdict(list)
    for batch in (batch for rank in ranks for batch in rank["batches"] if batch["indices"]):
        by_step[batch["step"]].append(batch)
    trained = [index for step in by_step.values() for batch in step for index in batch["indices"]]
    assert sorted(trained) == list(range(examples))

    start = parameters_to_vector(model.parameters()).detach()
    divisor = examples / len(by_step)
    for number in sorted(by_step):
        for batch in by_step[number]:
            (summed_loss(batch["indices"], batch["notes"]) / divisor).backward()
        optimizer.step()
        optimizer.zero_grad()
    change = parameters_to_vector(model.parameters()).detach() - start
    assert change.norm() > 0.01
    for rank in ranks:
        assert (rank["weights"] - start - change).norm() < 1e-4 * change.norm()


if __name__ == "__main__":  # under `accelerate launch`
    page_names = set_up("images")
    result = train(
        "images", page_names, watched=page_names["unet"], notes=lambda: (page_names["noise"], page_names["times"])
    )
    torch.save(result, f"{sys.argv[1]}/{page_names['accelerator'].process_index}.pt")
    page_names["accelerator"].end_training()
