"""Lightning's DDP strategy with rings."""

from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.strategies import DDPStrategy, StrategyRegistry
from torch.distributed import default_pg_timeout
from torch.nn.parallel import DistributedDataParallel

from lightning_ext import internals
from lightning_ext.preemption import SaveOnPreemption
from lightning_ext.watchdog import RankWatchdog
from rankwise.distributed.failure_modes import FailureMode
from rankwise.distributed.rings import Ring, Rings
from rankwise.distributed.rings.gradients import GradientMode
from rankwise.distributed.rings.job import RingJob
from rankwise.distributed.rings.parts import gather_parts, merge_weights, own_part

_PARTS = "rankwise_parts"
_PART_ONLY = ("state_dict", "optimizer_states", "lr_schedulers")


class RingDDPStrategy(DDPStrategy):
    """`DDPStrategy` with process groups by ring id, a watchdog, and a checkpoint when the job is preempted.

    Every rank must get the same options. The rings open with the first run, stay open for later ones, and
    close with `close_rings` or the program.

    Args:
        rings: The layout, as for `open_rings`. Look a ring up as `trainer.strategy.rings[id]`.
        data_ring: The ring of replicas: DDP averages over it, and a rank's place in it decides its batches.
        gradient_rings: Rings that carry the gradients, as for `reduce_over_rings`.
        gradient_mode: How they share the work: "split", "deal" or "hierarchical".
        on_failure: "exit" ends the processes of a failed job; "raise" gives an error that can be caught.
            Unset, it is "exit" unless NCCL's variables in the environment ask for the other.
        watchdog: Whether to add a `RankWatchdog` callback.
        preemption: Whether to add a `SaveOnPreemption` callback when checkpointing is on.
        timeout: How long a collective may wait before the job fails.
        process_group_backend: "nccl" or "gloo"; by default the one that suits the device.
        start_method: How Lightning starts the ranks, when no launcher has.
        **kwargs: The other options of `DDPStrategy` and of `DistributedDataParallel`.

    Example:
        trainer = Trainer(strategy=RingDDPStrategy(rings={1: Ring(backend="gloo")}, timeout=timedelta(minutes=10)))
    """

    strategy_name = "ddp_rings"

    def __init__(
        self,
        rings: dict[int, Ring | list[int] | list[list[int]] | str] | None = None,
        data_ring: int | None = None,
        gradient_rings: list[int] | None = None,
        gradient_mode: GradientMode = "split",
        on_failure: FailureMode | None = None,
        watchdog: bool = True,
        *,
        preemption: bool = True,
        timeout: timedelta | None = default_pg_timeout,
        process_group_backend: str | None = None,
        start_method: Literal["popen", "spawn", "fork", "forkserver"] = "popen",
        **kwargs: Any,
    ) -> None:
        super().__init__(
            timeout=timeout, process_group_backend=process_group_backend, start_method=start_method, **kwargs
        )
        internals.check_strategy_names(self, has_comm_hook=True)
        self._job = RingJob(
            rings,
            data_ring=data_ring,
            gradient_rings=gradient_rings,
            gradient_mode=gradient_mode,
            on_failure=on_failure,
        )
        self._watched = watchdog
        self._saves_on_preemption = preemption
        if kwargs.get("ddp_comm_hook") is not None:
            self._job.refuse_other_hook("ddp_comm_hook")

    @property
    def rings(self) -> Rings:
        return self._job.rings

    def close_rings(self) -> None:
        """Close the rings early, as between the Trainers of a sweep. Every rank should call."""
        self._job.close()

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return self._job.sampler_kwargs(self.global_rank, self.num_nodes, self.num_processes)

    def setup_distributed(self) -> None:
        self._job.start(super().setup_distributed)

    def setup_environment(self) -> None:
        super().setup_environment()
        if self.lightning_module is None:
            return
        trainer: Any = self.lightning_module.trainer
        if self._watched and not _callbacks_of(trainer, RankWatchdog):
            trainer.callbacks.insert(0, RankWatchdog())
        if self._saves_on_preemption and trainer.checkpoint_callbacks and not _callbacks_of(trainer, SaveOnPreemption):
            trainer.callbacks.append(SaveOnPreemption())
        # Ahead of the hook, so that `prepare_data` and the DataModule's `setup` are covered too.
        for callback in _callbacks_of(trainer, SaveOnPreemption) + _callbacks_of(trainer, RankWatchdog):
            callback.setup(trainer, self.lightning_module, trainer.state.fn)

    def setup(self, trainer: Trainer) -> None:
        if not self._job.in_parts or trainer.state.fn == "fit" or not self.accelerator or self.model is None:
            return super().setup(trainer)
        # Outside `fit`, DDPStrategy copies rank 0's weights to the world, and so over the other parts.
        self.accelerator.setup(trainer)
        self.precision_plugin.convert_module(self.model)
        self.model_to_device()
        self._job.sync_replicas(self.model)
        self.setup_precision_plugin()

    def configure_ddp(self) -> None:
        with internals.ddp_options(self, self._job.ddp_kwargs()):
            super().configure_ddp()
        if isinstance(self.model, DistributedDataParallel):
            if self.root_device.type != "cuda":
                internals.register_users_comm_hook(self, self.model)  # DDPStrategy skips it off CUDA
            self._job.attach(self.model)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any | None = None
    ) -> None:
        """Write one file, which holds every part of the model. Every rank must call."""
        if self._job.in_parts and (parts := gather_parts(checkpoint, self.rings)):
            # Another strategy must not take rank 0's part for the whole.
            checkpoint = {key: value for key, value in checkpoint.items() if key not in _PART_ONLY}
            checkpoint[_PARTS] = parts
            if (weights := merge_weights([part["state_dict"] for part in parts])) is not None:
                checkpoint["state_dict"] = weights
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_checkpoint(self, checkpoint_path: str | Path, *args: Any, **kwargs: Any) -> dict[str, Any]:
        checkpoint = super().load_checkpoint(checkpoint_path, *args, **kwargs)
        if _PARTS not in checkpoint or (not self._job.in_parts and "state_dict" in checkpoint):
            return checkpoint
        return own_part(checkpoint[_PARTS], self.rings)

    def teardown(self) -> None:
        super().teardown()
        self._job.pause()

    @classmethod
    def register_strategies(cls, strategy_registry: Any) -> None:
        # The inherited method would take over the stock "ddp" names.
        strategy_registry.register(cls.strategy_name, cls, description="DDP with rings", override=True)


def _callbacks_of(trainer: Any, kind: type[Callback]) -> list[Callback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]


RingDDPStrategy.register_strategies(StrategyRegistry)
