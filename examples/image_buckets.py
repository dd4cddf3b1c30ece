"""Trains a small diffusers model on made-up images in aspect-ratio buckets.

Two CPU ranks (`--cpu` alone would start one process):
    ACCELERATE_USE_CPU=true accelerate launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 \
        examples/image_buckets.py
The GPUs of one machine:
    accelerate launch --multi_gpu --num_processes 4 examples/image_buckets.py
"""

import argparse

import torch
from accelerate import Accelerator, PartialState
from accelerate.utils import set_seed
from diffusers import DDPMScheduler, UNet2DModel

from accelerate_ext import BucketLoader, prepare_loader, print_once, progress

# Each bucket's height and width, with its share of the images.
BUCKETS = {(16, 16): 0.4, (12, 20): 0.25, (20, 12): 0.2, (8, 8): 0.14, (8, 32): 0.01}


def made_up_images(count: int) -> list[torch.Tensor]:
    """Smooth patches of color. Real images would each be resized and cropped to the nearest bucket."""
    shapes = list(BUCKETS)
    buckets = torch.multinomial(torch.tensor(list(BUCKETS.values())), count, replacement=True)
    corners = torch.rand(count, 1, 3, 2, 2) * 2 - 1
    return [
        torch.nn.functional.interpolate(colors, shapes[bucket], mode="bilinear")[0]
        for colors, bucket in zip(corners, buckets.tolist(), strict=True)
    ]


def small_unet() -> UNet2DModel:
    return UNet2DModel(
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--accumulate", type=int, default=1)
    options = parser.parse_args()

    accelerator = Accelerator(gradient_accumulation_steps=options.accumulate)
    set_seed(0)
    images, unet, scheduler = made_up_images(options.images), small_unet(), DDPMScheduler()
    set_seed(0, device_specific=True)  # the ranks share the images, and each draws its own noise
    unet, optimizer = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters(), lr=3e-3))

    shapes = [image.shape[1:] for image in images]
    pixels = [height * width for height, width in shapes]
    loader = BucketLoader(images, pixels, groups=shapes, batch_size=options.batch_size, seed=0)
    loader = prepare_loader(accelerator, loader, count="examples")

    losses = []
    for epoch in range(options.epochs):
        loader.set_epoch(epoch)
        for clean in (bar := progress(loader)):
            with accelerator.accumulate(unet):
                noise = torch.randn_like(clean)
                times = torch.randint(scheduler.config.num_train_timesteps, (len(clean),), device=clean.device)
                predicted = unet(scheduler.add_noise(clean, noise, times), times).sample
                loss = torch.nn.functional.mse_loss(predicted, noise)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            bar.log(loss=loss)
            losses.append(loss.detach())
    print_once(f"Loss fell from {losses[0]:.2f} to {losses[-1]:.2f} on {accelerator.num_processes} ranks")


if __name__ == "__main__":
    main()
    # Only now that the model is gone: on gloo, torch can hang as it frees a model that has outlived its group.
    PartialState().destroy_process_group()
