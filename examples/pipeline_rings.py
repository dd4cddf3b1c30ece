"""A two-stage pipeline times two replicas, checked against one process: `python examples/pipeline_rings.py`.

Activations travel on the stage ring. The data ring joins the replicas of a stage: DDP averages over it, and
both stages of a replica read the same batches. It runs on four GPUs if there are that many, else on the CPU.
"""

import itertools

import lightning as L
import torch
import torch.distributed as dist
from torch import nn

from lightning_ext import (
    Bucketing,
    BucketLoader,
    DistributedBucketSampler,
    PadCollator,
    RingDDPStrategy,
    TokenMeanLoss,
)

STAGES, DATA = 1, 2
# A rank's place in its stage ring is its stage. Rank 0 gets the last one, which has the loss to print.
LAYOUT = {STAGES: [[1, 0], [3, 2]], DATA: [[0, 2], [1, 3]]}
VOCABULARY, WIDTH, STEPS, RATE = 50, 32, 12, 1.0
PLAN = {"max_tokens": 256, "seed": 0}


def make_examples() -> list[dict[str, torch.Tensor]]:
    """Runs of consecutive numbers, of many lengths. The task is to predict the next one."""
    lengths = torch.randint(3, 60, (300,), generator=torch.Generator().manual_seed(0))
    runs = [torch.arange(start, start + length) % VOCABULARY for start, length in enumerate(lengths.tolist())]
    return [{"tokens": run[:-1], "labels": run[1:]} for run in runs]


def make_stages() -> list[nn.Module]:
    torch.manual_seed(0)
    first = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Tanh())
    return [first, nn.Linear(WIDTH, VOCABULARY)]


def mean_loss(logits: torch.Tensor, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


def count_labels(batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return (batch["labels"] != -100).sum()


class Pipeline(L.LightningModule):
    def setup(self, stage: str) -> None:
        self.place = self.trainer.strategy.rings[STAGES].rank()
        # A name for each stage lets a checkpoint's state_dict hold the whole model.
        self.stages = nn.ModuleDict({str(self.place): make_stages()[self.place]})
        self.losses: list[float] = []

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        rings, layers = self.trainer.strategy.rings, self.stages[str(self.place)]

        def receive(source: int) -> torch.Tensor:
            tensor = torch.empty(*batch["tokens"].shape, WIDTH, device=self.device)
            dist.recv(tensor, group=rings[STAGES], group_src=source)
            return tensor

        if self.place == 0:
            hidden = layers(batch["tokens"])
            dist.send(hidden.detach(), group=rings[STAGES], group_dst=1)
            hidden.register_hook(lambda _: receive(1))  # the real gradient, already weighted by the last stage
            return hidden.mean()

        hidden = receive(0).requires_grad_()
        hidden.register_hook(lambda grad: dist.send(grad.contiguous(), group=rings[STAGES], group_dst=0))
        loss = mean_loss(layers(hidden), batch)
        totals = torch.stack([loss.detach(), torch.ones_like(loss)]) * count_labels(batch)
        dist.all_reduce(totals, group=rings[DATA])
        self.losses.append(float(totals[0] / totals[1]))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), RATE)


def one_process_losses(examples: list[dict[str, torch.Tensor]], lengths: list[int]) -> list[float]:
    """The whole model, on both replicas' batches joined."""
    model, losses = nn.Sequential(*make_stages()), []
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    samplers = [DistributedBucketSampler(lengths, num_replicas=2, rank=rank, **PLAN) for rank in range(2)]
    labels_in_a_mean_step = sum(lengths) / len(samplers[0])  # what TokenMeanLoss divides a step's summed loss by
    for first, second in itertools.islice(zip(*samplers, strict=True), STEPS):
        batch = PadCollator()([examples[index] for index in first + second])
        loss = mean_loss(model(batch["tokens"]), batch)
        optimizer.zero_grad()
        (loss * count_labels(batch) / labels_in_a_mean_step).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    examples = make_examples()
    lengths = [len(example["tokens"]) for example in examples]
    trainer = L.Trainer(
        accelerator="cuda" if torch.cuda.device_count() >= 4 else "cpu",
        devices=4,
        strategy=RingDDPStrategy(rings=LAYOUT, data_ring=DATA),
        callbacks=[Bucketing(), TokenMeanLoss(count="labels")],
        max_steps=STEPS,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    model = Pipeline()
    trainer.fit(model, BucketLoader(examples, lengths, collate_fn=PadCollator(), **PLAN))
    if trainer.is_global_zero:
        expected = one_process_losses(examples, lengths)
        print("step  pipeline  one process")
        for step, (ours, theirs) in enumerate(zip(model.losses, expected, strict=True)):
            print(f"{step:4}  {ours:8.5f}  {theirs:11.5f}")
        torch.testing.assert_close(model.losses, expected, rtol=1e-4, atol=0)
        print("The losses match.")


if __name__ == "__main__":
    main()
