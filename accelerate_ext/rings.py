"""Rings for an Accelerator's DDP."""

from collections.abc import Sequence
from typing import Any, NoReturn

from accelerate import Accelerator, DDPCommunicationHookType, DistributedDataParallelKwargs, DistributedType
from torch.nn.parallel import DistributedDataParallel

from accelerate_ext import internals
from rankwise.distributed.rings import Rings
from rankwise.distributed.rings.gradients import GradientMode
from rankwise.distributed.rings.job import RingJob
from rankwise.distributed.rings.layout import RingLayout
from rankwise.distributed.rings.parts import partial_save_error


def prepare_rings(
    accelerator: Accelerator,
    layout: RingLayout,
    *,
    data_ring: int | None = None,
    gradient_rings: Sequence[int] | None = None,
    gradient_mode: GradientMode = "split",
) -> Rings:
    """Open rings, and have `accelerator.prepare` fit DDP to them. Every rank must call, before `prepare`.

    The rings are also kept as `accelerator.rings`. For rings that DDP need not know of, `open_rings` is enough.

    Args:
        accelerator: The job's Accelerator.
        layout: The rings by id, as for `open_rings`.
        data_ring: The ring of replicas: DDP averages over it, and a rank's place in it decides its batches.
        gradient_rings: Rings that carry the gradients, as for `reduce_over_rings`.
        gradient_mode: How they share the work: "split", "deal" or "hierarchical".

    Example:
        rings = prepare_rings(accelerator, {1: Ring(), 2: Ring()}, gradient_rings=[1, 2])
        model = accelerator.prepare(model)
    """
    internals.check_private_names(accelerator)
    job = RingJob(layout, data_ring=data_ring, gradient_rings=gradient_rings, gradient_mode=gradient_mode)
    if data_ring or gradient_rings is not None:
        handler = accelerator.ddp_handler or DistributedDataParallelKwargs()
        _check_uses_ddp(accelerator, handler)
        if handler.comm_hook != DDPCommunicationHookType.NO:
            job.refuse_other_hook("comm_hook")
        accelerator.ddp_handler = _RingHandler(handler, job)
    job.start()
    accelerator.rings = job.rings
    if job.in_parts:
        _guard_parts(accelerator, job.rings)
    return job.rings


class _RingHandler:
    """Stands in for the user's `DistributedDataParallelKwargs`, whose fields are deep-copied."""

    def __init__(self, handler: DistributedDataParallelKwargs, job: RingJob) -> None:
        self._handler, self._job = handler, job

    def to_kwargs(self) -> dict[str, Any]:
        return {**self._handler.to_kwargs(), **self._job.ddp_kwargs()}

    def register_comm_hook(self, model: DistributedDataParallel) -> None:
        self._job.attach(model)


def _check_uses_ddp(accelerator: Accelerator, handler: object) -> None:
    kind = accelerator.distributed_type
    if kind != DistributedType.NO and not kind.value.startswith("MULTI_"):
        raise ValueError(
            f"data_ring and gradient_rings act on DDP, and this Accelerator uses {kind.value}, which would "
            "ignore them. Leave them out, or launch with plain DDP."
        )
    if internals.has_prepared_model(accelerator) or isinstance(handler, _RingHandler):
        raise RuntimeError(
            "prepare_rings comes too late to decide how gradients are averaged. Call it once, before "
            "accelerator.prepare(model); open further rings with rings.add."
        )


def _guard_parts(accelerator: Accelerator, rings: Rings) -> None:
    """Refuse what takes every rank for a replica of the whole model."""

    def check_loaders() -> None:
        if internals.has_sharded_loader(accelerator):
            raise RuntimeError(
                "accelerator.prepare deals a loader's batches over all ranks, so the parts of one model "
                "would read different batches. Use prepare_loader with a BucketLoader, or leave the loader "
                "unprepared and give it DistributedSampler(dataset, **rings.sampler_kwargs)."
            )

    def prepare_data_loader(*args: Any, **kwargs: Any) -> Any:
        loader = Accelerator.prepare_data_loader(accelerator, *args, **kwargs)
        check_loaders()
        return loader

    def refuse_save_state(*_: object) -> NoReturn:
        raise partial_save_error("accelerator.save_state", rings)

    def refuse_save_model(*_: object, **__: object) -> NoReturn:
        raise partial_save_error("accelerator.save_model", rings)

    check_loaders()
    accelerator.register_save_state_pre_hook(refuse_save_state)
    # Accelerate has no hook for these two, so they are replaced on this one object.
    accelerator.prepare_data_loader, accelerator.save_model = prepare_data_loader, refuse_save_model
