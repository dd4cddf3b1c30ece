"""The demo's job under Accelerate.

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

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed

from accelerate_ext import BucketLoader, PadCollator, TokenMeanLoss, prepare_loader, print_once, progress
from rankwise.demo import LanguageModel, TokenDataset, standard_library_texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--examples", type=int, default=5000)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--accumulate", type=int, default=1)
    options = parser.parse_args()

    accelerator = Accelerator(gradient_accumulation_steps=options.accumulate)
    set_seed(0)
    data, model = TokenDataset(standard_library_texts(options.examples)), LanguageModel()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=3e-3))
    loader = prepare_loader(accelerator, BucketLoader(data, data.lengths, max_tokens=4096, collate_fn=PadCollator()))
    token_mean = TokenMeanLoss(accelerator, count="labels")

    losses = []
    for epoch in range(loader.epoch, options.epochs):
        loader.set_epoch(epoch)
        for batch in (bar := progress(loader)):
            with accelerator.accumulate(model):
                loss = model(batch)
                token_mean.backward(loss, batch)
                optimizer.step()
                optimizer.zero_grad()
            bar.log(loss=loss)
            losses.append(loss.detach())
    print_once(f"Loss fell from {losses[0]:.2f} to {losses[-1]:.2f} on {accelerator.num_processes} ranks")
    accelerator.end_training()


if __name__ == "__main__":
    main()
