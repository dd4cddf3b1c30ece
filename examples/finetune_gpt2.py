"""Fine-tunes distilgpt2 on Python functions. Stop it, then start it again on another number of processes.

    export ACCELERATE_USE_CPU=true    # leave this out on GPUs
    accelerate launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 examples/finetune_gpt2.py --stop-after 5
    accelerate launch --multi_gpu --num_processes 3 --main_process_ip 127.0.0.1 examples/finetune_gpt2.py

Ctrl-C or a crash does as well as --stop-after: the next run goes on from the last whole checkpoint.
"""

import argparse
import shutil
from pathlib import Path

import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import set_seed
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from accelerate_ext import PadCollator, prepare_loader, print_once, progress
from rankwise.demo import standard_library_texts


class Tally:
    """How often each example was trained, kept in the checkpoint to show that each was trained once."""

    def __init__(self, examples: int) -> None:
        self.times = torch.zeros(examples, dtype=torch.long)

    def state_dict(self) -> dict:
        return {"times": self.times}

    def load_state_dict(self, state: dict) -> None:
        self.times = state["times"]


def save(accelerator: Accelerator, folder: Path, step: int) -> None:
    """Renames a finished checkpoint into place, so that an interruption never leaves half of one."""
    accelerator.save_state(folder / "partial")
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        older = list(folder.glob("step-*"))
        (folder / "partial").rename(folder / f"step-{step:08}")
        for path in older:
            shutil.rmtree(path)
    accelerator.wait_for_everyone()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--checkpoints", type=Path, default=Path("checkpoints/gpt2"))
    parser.add_argument("--examples", type=int, default=120)
    parser.add_argument("--batch-size", type=int, default=3)
    parser.add_argument("--stop-after", type=int, metavar="STEPS")
    options = parser.parse_args()

    accelerator = Accelerator()
    set_seed(0)
    tokenizer, model = AutoTokenizer.from_pretrained(options.model), AutoModelForCausalLM.from_pretrained(options.model)
    rows = tokenizer(standard_library_texts(options.examples), truncation=True, max_length=256)["input_ids"]
    data = [{"input_ids": row, "labels": row, "attention_mask": [1] * len(row)} for row in rows]

    model, optimizer = accelerator.prepare(model.train(), torch.optim.AdamW(model.parameters(), lr=5e-5))
    loader = DataLoader(data, batch_size=options.batch_size, shuffle=True, collate_fn=PadCollator())
    loader = prepare_loader(accelerator, loader, lengths=lambda example: len(example["input_ids"]))
    tally = Tally(len(data))
    accelerator.register_for_checkpointing(tally)
    if saved := max(options.checkpoints.glob("step-*"), default=None):
        accelerator.load_state(saved)

    for epoch in range(loader.epoch, 1):
        loader.set_epoch(epoch)
        for batch in progress(loader):
            with accelerator.accumulate(model):  # on fewer processes, a step needs several batches on each
                accelerator.backward(model(**batch).loss)
                optimizer.step()
                optimizer.zero_grad()
            tally.times[accelerator.gather_for_metrics(loader.step.indices)] += 1
            if not loader.ends_step:
                continue
            step = loader.step.after.optimizer_steps
            stop = step == options.stop_after
            if stop or loader.step.last or step % 10 == 0:
                save(accelerator, options.checkpoints, step)
            if stop:
                break
    once, more = int((tally.times == 1).sum()), int((tally.times > 1).sum())
    print_once(f"Of {len(data)} examples, {once} have been trained once and {more} more than once.")


if __name__ == "__main__":
    main()
    # Only now that the model is gone: on gloo, torch can hang as it frees a model that has outlived its group.
    PartialState().destroy_process_group()
