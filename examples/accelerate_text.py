"""An ordinary Accelerate script with the one line. Compare it with --stock, which leaves the line out.

Two CPU ranks (`--cpu` alone would start one process):
    ACCELERATE_USE_CPU=true accelerate launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 \
        examples/accelerate_text.py
The GPUs of one machine:
    accelerate launch --multi_gpu --num_processes 4 examples/accelerate_text.py
Two machines of four GPUs, with NODE set to 0 on the one at HOST and to 1 on the other:
    accelerate launch --multi_gpu --num_machines 2 --num_processes 8 --machine_rank $NODE \
        --main_process_ip $HOST --main_process_port 29500 examples/accelerate_text.py
"""

import argparse
import time

import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

from accelerate_ext import PadCollator, prepare_loader, print_once
from rankwise.demo import LanguageModel, TokenDataset, standard_library_texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--examples", type=int, default=5000)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--stock", action="store_true")
    options = parser.parse_args()

    accelerator = Accelerator(gradient_accumulation_steps=options.accumulate)
    set_seed(0)
    data, model = TokenDataset(standard_library_texts(options.examples)), LanguageModel()
    loader = DataLoader(data, batch_size=8, shuffle=True, collate_fn=PadCollator())
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=3e-3), loader)
    if not options.stock:
        loader = prepare_loader(accelerator, loader, lengths=data.lengths, count="labels")

    losses, started_at = [], time.perf_counter()
    for _ in range(options.epochs):
        for batch in loader:
            with accelerator.accumulate(model):
                loss = model(batch)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.detach())
    first, last = torch.stack(losses[:10]).mean(), torch.stack(losses[-10:]).mean()
    print_once(
        f"Loss fell from {first:.2f} to {last:.2f} on {accelerator.num_processes} ranks, "
        f"in {len(losses)} batches and {time.perf_counter() - started_at:.1f} s"
    )


if __name__ == "__main__":
    main()
    # Only now that the model is gone: on gloo, torch can hang as it frees a model that has outlived its group.
    PartialState().destroy_process_group()
