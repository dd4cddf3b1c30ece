"""The training loop that users write, recording what it is given."""

import os

import torch
from accelerate import Accelerator

from accelerate_ext import TokenMeanLoss, prepare_loader
from tests.toy import count_labels, flat, mean_loss, network


def accelerator_for(world, **options):
    os.environ["ACCELERATE_USE_CPU"] = "true"
    accelerator = Accelerator(cpu=True, **options)
    assert accelerator.num_processes == world
    return accelerator


def train(accelerator, loader, epochs=1, lr=0.1, load=None, save=None, dtype=torch.float64):
    """With `save`, a checkpoint follows every batch, named by the count of batches."""
    model = network(dtype)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=lr, momentum=0.5))
    loader, token_mean = prepare_loader(accelerator, loader), TokenMeanLoss(accelerator, count=count_labels)
    if load:
        accelerator.load_state(load)
    trained, gradients = [], []
    for epoch in range(loader.epoch, epochs):
        loader.set_epoch(epoch)
        for batch in loader:
            trained.append(
                (epoch, len(gradients), [] if loader.filler else batch["id"][: len(loader.step.indices)].tolist())
            )
            with accelerator.accumulate(model):
                token_mean.backward(mean_loss(model, batch), batch)
                if accelerator.sync_gradients:
                    gradients.append(flat(p.grad for p in model.parameters()).clone())
                optimizer.step()
                optimizer.zero_grad()
            if save:
                accelerator.save_state(f"{save}/{len(trained)}")
        if save:
            accelerator.save_state(f"{save}/end{epoch}")
    accelerator.wait_for_everyone()
    return trained, gradients, flat(model.parameters())
