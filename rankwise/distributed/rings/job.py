"""The ring options of a training job, and their life cycle, which every framework adapter shares."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from rankwise.distributed import internals
from rankwise.distributed.failure_modes import FailureMode, failure_mode, variables_for
from rankwise.distributed.groups import connect_world
from rankwise.distributed.rings.gradients import GradientMode, check_gradient_options, reduce_over_rings
from rankwise.distributed.rings.layout import RingLayout, check_data_ring, group_holding, groups_of, parse_layout
from rankwise.distributed.rings.registry import Rings, open_rings
from rankwise.distributed.variables import Variables


class RingJob:
    """Opens the rings once, and fits DDP to them. Can be built and pickled before the job starts."""

    def __init__(
        self,
        layout: RingLayout | None,
        *,
        data_ring: int | None = None,
        gradient_rings: Sequence[int] | None = None,
        gradient_mode: GradientMode = "split",
        on_failure: FailureMode | None = None,
    ) -> None:
        self._reduces = gradient_rings is not None or gradient_mode != "split"
        self._gradient_rings = [] if gradient_rings is None else gradient_rings
        if self._reduces:
            check_gradient_options(self._gradient_rings, gradient_mode)
        if on_failure is not None:
            variables_for(on_failure)  # raises now, before any process has started
        self._layout, self._data_ring = layout, data_ring
        self._gradient_mode, self._on_failure = gradient_mode, on_failure
        self._rings: Rings | None = None
        self._variables = Variables({})

    @property
    def rings(self) -> Rings:
        if self._rings is None:
            raise RuntimeError(
                "The rings are not open: they open in each rank when the job's processes start. Use them in "
                "setup() or a later hook, or after fabric.launch()."
            )
        return self._rings

    @property
    def in_parts(self) -> bool:
        """Whether the ranks hold different parts of one model."""
        return bool(self._data_ring) and self.rings.parts > 1

    def start(self, start_world: Callable[[], None] = lambda: None) -> None:
        """Set the failure mode, start the world and open the rings, unless they are. Every rank must call."""
        is_open = self._rings is not None and not self._rings.closed
        self.pause()
        if self._on_failure is not None:
            mode = self._on_failure
            self._variables = Variables(variables_for(mode)) if is_open else failure_mode(mode)
        try:
            start_world()
            if not is_open:
                connect_world("open_rings")
                self._rings = open_rings(self._layout, data_ring=self._data_ring)
        except BaseException:
            self.pause()
            raise

    def pause(self) -> None:
        """Put the environment back, and leave the rings open for the next run."""
        self._variables.restore()

    def close(self) -> None:
        self.pause()
        if self._rings is not None:
            self._rings.close()
            self._rings = None

    def sampler_kwargs(self, rank: int, nodes: int, per_node: int) -> dict[str, int]:
        """The dataloader rank, also before the rings are open, when it comes from the layout."""
        if self._rings is not None and not self._rings.closed:
            return self._rings.sampler_kwargs
        world = nodes * per_node
        if not self._data_ring:
            return {"num_replicas": world, "rank": rank}
        node_of = [other // per_node for other in range(world)]
        rings = parse_layout(self._layout, world)
        lists = {ring_id: groups_of(ring, node_of) for ring_id, ring in rings.items()}
        check_data_ring(self._data_ring, lists, world)
        replicas = group_holding(rank, lists[self._data_ring]) or ()
        return {"num_replicas": len(replicas), "rank": replicas.index(rank)}

    def ddp_kwargs(self) -> dict[str, Any]:
        return {"process_group": self.rings[self._data_ring]} if self._data_ring else {}

    def refuse_other_hook(self, name: str) -> None:
        """Call if the user gave the framework a communication hook of their own."""
        if self._reduces:
            raise ValueError(f"DDP takes one communication hook, and both {name} and gradient_rings set it.")
        if self._data_ring:
            raise ValueError(
                f"{name} would average over the whole world, not over data_ring={self._data_ring}. Call "
                "register_comm_hook on the DDP model yourself, with that ring as the hook's group."
            )

    def attach(self, ddp: DistributedDataParallel) -> None:
        """Every rank must call, on a model that was wrapped with `ddp_kwargs`."""
        if self.in_parts:
            for module in ddp.modules():
                if isinstance(module, torch.nn.SyncBatchNorm) and module.process_group is None:
                    module.process_group = ddp.process_group
        if self._reduces:
            reduce_over_rings(ddp, self.rings, self._gradient_rings, self._gradient_mode)

    def sync_replicas(self, module: torch.nn.Module) -> None:
        """Copy weights within the data ring, as DDP does when it wraps a model. Every rank must call."""
        internals.copy_module_from_first_rank(module, self.rings[self.rings.data_ring])

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_rings": None, "_variables": Variables({})}
