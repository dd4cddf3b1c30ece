"""What "ddp_rings" and its watchdog cost beside stock "ddp", in Lightning on loopback."""

import logging
import statistics
import threading
import time
import warnings
from typing import Any

import lightning as L
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from lightning_ext import RankWatchdog, RingDDPStrategy

_WARM_UP = 5


def _watchdog_cpu() -> float:
    ours = [thread.ident for thread in threading.enumerate() if thread.name.startswith("rankwise")]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(ident)) for ident in ours if ident)


class Timed(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        if batch_idx == _WARM_UP:
            self.began = time.perf_counter(), _watchdog_cpu()
        elif self.trainer.is_last_batch:
            elapsed = time.perf_counter() - self.began[0]
            self.seconds = elapsed / (batch_idx - _WARM_UP)
            self.thread_share = (_watchdog_cpu() - self.began[1]) / elapsed
        return self.layers(batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 1e-3)


def _fit(strategy: Any, steps: int) -> Timed:
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        max_epochs=1,
        use_distributed_sampler=False,
        enable_model_summary=False,
        **quiet,
    )
    model = Timed()
    trainer.fit(model, DataLoader([torch.randn(256, 256)] * steps, batch_size=None))
    return model


def _hook_seconds() -> float:
    """What Lightning spends, each step, on calling the hooks of one more callback that ignores them."""
    trainer = L.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False)
    callback, hooks_a_step, calls = RankWatchdog(), 6, 20_000
    began = time.perf_counter()
    for _ in range(calls):
        with trainer.profiler.profile(f"[Callback]{callback.state_key}.on_after_backward"):
            callback.on_after_backward(trainer, None)
    return (time.perf_counter() - began) / calls * hooks_a_step


def measure_overhead(rounds: int) -> dict[str, float]:
    """Every rank must call. The strategies take turns, so that drift in the machine's speed cancels."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    strategies = {
        "stock": lambda: "ddp",
        "rings": lambda: "ddp_rings",
        "bare": lambda: RingDDPStrategy(watchdog=False),
    }
    seconds: dict[str, list[float]] = {name: [] for name in strategies}
    for turn in range(rounds):
        names = list(strategies)
        for name in names[turn % 3 :] + names[: turn % 3]:
            seconds[name].append(_fit(strategies[name](), 150).seconds)
    # Too small for a difference of wall times to show, so it is also measured at the source.
    long_run = _fit("ddp_rings", 40 * rounds + 200)
    dist.barrier()

    def ratio(first: str, second: str) -> float:
        return statistics.median(a / b for a, b in zip(seconds[first], seconds[second], strict=True))

    return {
        "step": statistics.median(seconds["stock"]),
        "spread": statistics.pstdev(seconds["stock"]) / statistics.mean(seconds["stock"]),
        "rings": ratio("rings", "stock"),
        "watchdog": ratio("rings", "bare"),
        "threads": long_run.thread_share,
        "hooks": _hook_seconds() / long_run.seconds,
    }
