"""Fabric's DDP strategy with rings."""

from datetime import timedelta
from typing import Any, Literal

from lightning.fabric.strategies import STRATEGY_REGISTRY, DDPStrategy
from torch.distributed import default_pg_timeout
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from lightning_ext import internals
from rankwise.distributed.failure_modes import FailureMode
from rankwise.distributed.rings import Rings
from rankwise.distributed.rings.gradients import GradientMode
from rankwise.distributed.rings.job import RingJob
from rankwise.distributed.rings.layout import RingLayout
from rankwise.distributed.rings.parts import partial_save_error
from rankwise.watchdog.watchdog import Watchdog


class FabricRingStrategy(DDPStrategy):
    """`RingDDPStrategy` for Fabric. The rings and the watchdog start in `launch`.

    The arguments are those of `RingDDPStrategy`, and every rank must get the same. Call
    `fabric.strategy.watchdog.end_epoch()` on every rank for the straggler line. For preemption, use `Preemption`.

    Example:
        fabric = Fabric(strategy=FabricRingStrategy(rings={1: Ring.within_nodes()}))
        fabric.launch()
        dist.all_reduce(tensor, group=fabric.strategy.rings[1])
    """

    def __init__(
        self,
        rings: RingLayout | None = None,
        data_ring: int | None = None,
        gradient_rings: list[int] | None = None,
        gradient_mode: GradientMode = "split",
        on_failure: FailureMode | None = None,
        watchdog: bool = True,
        *,
        timeout: timedelta | None = default_pg_timeout,
        process_group_backend: str | None = None,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        **kwargs: Any,
    ) -> None:
        super().__init__(
            timeout=timeout, process_group_backend=process_group_backend, start_method=start_method, **kwargs
        )
        internals.check_strategy_names(self, has_comm_hook=False)
        self._job = RingJob(
            rings,
            data_ring=data_ring,
            gradient_rings=gradient_rings,
            gradient_mode=gradient_mode,
            on_failure=on_failure,
        )
        self._watched = watchdog
        self.watchdog = Watchdog()

    @property
    def rings(self) -> Rings:
        return self._job.rings

    def close_rings(self) -> None:
        """Stop the watchdog and close the rings before the program ends. Every rank should call."""
        self.watchdog.stop()
        self._job.close()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return self._job.sampler_kwargs(self.global_rank, self.num_nodes, self.num_processes)

    def setup_environment(self) -> None:
        self._job.start(super().setup_environment)
        if self._watched:
            self.watchdog.start()

    def setup_module(self, module: Module) -> DistributedDataParallel:
        with internals.ddp_options(self, self._job.ddp_kwargs()):
            ddp = super().setup_module(module)
        self._job.attach(ddp)
        return ddp

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if self._job.in_parts:
            raise partial_save_error("fabric.save", self.rings)
        super().save_checkpoint(*args, **kwargs)

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register("ddp_rings", cls, description="DDP with rings for Fabric", override=True)


FabricRingStrategy.register_strategies(STRATEGY_REGISTRY)
