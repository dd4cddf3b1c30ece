"""Metrics on a gloo ring of their own, beside training, with Accelerate and the watchdog.

    accelerate launch --multi_gpu --num_processes 2 examples/metrics_ring.py

On the CPU, put ACCELERATE_USE_CPU=true before that line. A second thread sums the metrics, so a step never
waits for them, and they never queue between the gradients' collectives.
"""

import builtins
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from accelerate.utils import set_seed

from accelerate_ext import BucketLoader, Ring, TokenMeanLoss, Watchdog, prepare_loader, prepare_rings

METRICS = 1


def collate(texts: list[bytes]) -> tuple[torch.Tensor, torch.Tensor]:
    rows = [torch.tensor(list(text)) for text in texts]
    padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
    return padded[:, :-1].clamp(min=0), padded[:, 1:]


def job_totals(own: torch.Tensor, ring: dist.ProcessGroup) -> torch.Tensor:
    totals = own.double().cpu()
    dist.all_reduce(totals, group=ring)
    return totals


def main() -> None:
    accelerator = Accelerator()
    set_seed(0)
    texts = [doc.encode()[:512] for value in vars(builtins).values() if len(doc := value.__doc__ or "") > 1]
    lengths = [len(text) for text in texts]
    rings = prepare_rings(accelerator, {METRICS: Ring(backend="gloo")})
    loader = prepare_loader(accelerator, BucketLoader(texts, lengths, max_tokens=1024, collate_fn=collate))
    model = torch.nn.Sequential(torch.nn.Embedding(256, 32), torch.nn.Linear(32, 256))
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.03))
    token_mean = TokenMeanLoss(accelerator, count=lambda batch: (batch[1] != -100).sum())

    # One worker, because only one thread at a time may use a ring.
    with rings, ThreadPoolExecutor(1) as reporter, Watchdog() as watchdog:
        for epoch in range(3):
            loader.set_epoch(epoch)
            steps = []
            for inputs, labels in loader:
                logits = model(inputs)
                loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
                token_mean.backward(loss, (inputs, labels))
                optimizer.step()
                optimizer.zero_grad()
                count = (labels != -100).sum()
                own = torch.stack([count, loss.detach() * count, (logits.argmax(-1) == labels).sum()])
                steps.append(reporter.submit(job_totals, own, rings[METRICS]))
            count, loss_sum, correct = sum(step.result() for step in steps).tolist()
            if accelerator.is_main_process:
                print(f"epoch {epoch}: {count:.0f} labels, loss {loss_sum / count:.3f}, {correct / count:.1%} right")
            watchdog.end_epoch()


if __name__ == "__main__":
    main()
    # Only now that the model is gone: on gloo, torch can hang as it frees a model that has outlived its group.
    PartialState().destroy_process_group()
