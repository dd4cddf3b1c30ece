"""DDP's gradient all-reduce, spread over several rings."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, get_args

import torch
import torch.distributed as dist
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from rankwise.distributed.groups import backend_of
from rankwise.distributed.rings.agreement import agree
from rankwise.distributed.rings.layout import Groups, RingLayoutError, show_groups
from rankwise.distributed.rings.registry import RingLookupError, Rings

GradientMode = Literal["split", "deal", "hierarchical"]
# One bucket's reduction: it launches collectives, and yields those that must end before it goes on.
Stages = Iterator[list[Any]]


def reduce_over_rings(
    model: torch.nn.Module, rings: Rings, ring_ids: Sequence[int], mode: GradientMode = "split"
) -> None:
    """Make a DDP model average its gradients over the given rings. Every rank must call, once.

    The gradients equal stock DDP's to rounding, and a failed collective raises from `backward`.

    Args:
        model: A `DistributedDataParallel`, or a wrapper around one from Fabric or `torch.compile`.
        rings: From `open_rings`. Its data ring must hold the ranks of the model's process group.
        ring_ids: For "split" and "deal", rings that each hold the data ring's ranks. For
            "hierarchical", the ring within nodes and then the ring across them.
        mode: "split" cuts each bucket into a piece for each ring. "deal" sends bucket k over ring
            k mod K. "hierarchical" sums within nodes, then across them, and hands the sums back.

    Example:
        rings = open_rings({1: Ring(interface="eth0"), 2: Ring(interface="eth1")})
        reduce_over_rings(ddp_model, rings, [1, 2], mode="split")
    """
    problem, overlap = None, False
    try:
        check_gradient_options(ring_ids, mode)
        _check_rings(rings, ring_ids, mode)
        ddp = _find_ddp(model, rings)
        overlap = may_overlap([backend_of(rings[ring_id]) for ring_id in ring_ids])
    except (RingLayoutError, RingLookupError) as error:
        problem = str(error)
    settings = {"the gradient rings": f"{mode} over {ring_ids}", "NCCL_LAUNCH_ORDER_IMPLICIT": str(overlap)}
    agree("reduce_over_rings", settings, problem)
    ddp.register_comm_hook(None, RingReducer(rings, ring_ids, mode, overlap=overlap).reduce_bucket)


def check_gradient_options(ring_ids: Sequence[int], mode: str) -> None:
    if mode not in get_args(GradientMode):
        raise RingLayoutError(f"The gradient mode {mode!r} is not one of {get_args(GradientMode)}.")
    is_list = isinstance(ring_ids, Sequence) and all(isinstance(ring_id, int) for ring_id in ring_ids)
    if mode == "hierarchical" and not (is_list and len(ring_ids) == 2):
        raise RingLayoutError(
            f"A hierarchical all-reduce needs two gradient rings, got {ring_ids!r}. Declare "
            "{1: Ring.within_nodes(), 2: Ring.across_nodes()} and give [1, 2]."
        )
    if not is_list or not ring_ids or len(set(ring_ids)) < len(ring_ids):
        raise RingLayoutError(f"The gradient rings must be a list of different ring ids, got {ring_ids!r}.")


def may_overlap(backends: Sequence[str]) -> bool:
    """Whether collectives on these rings may be in flight beside each other and DDP's own."""
    if not any("nccl" in backend for backend in backends):
        return True
    # Without the implicit order, GPUs may start two communicators' kernels in different orders and deadlock.
    return os.environ.get("NCCL_LAUNCH_ORDER_IMPLICIT") == "1" and torch.cuda.nccl.version() >= (2, 26)


class _BucketInFlight(NamedTuple):
    stages: Stages
    launched: list[Any]  # the collectives of its present stage
    future: Future[torch.Tensor]
    gradients: torch.Tensor


class RingReducer:
    """The communication hook.

    DDP offers buckets in one order on all ranks, and every collective is launched from that call, never
    from a completion callback. So all ranks launch in one order, and `wait` raises any failure.
    """

    def __init__(self, rings: Rings, ring_ids: Sequence[int], mode: GradientMode, *, overlap: bool) -> None:
        self._data_group = rings[rings.data_ring]
        self._groups = [rings[ring_id] for ring_id in ring_ids]
        self._stages = {"split": self._split, "deal": self._deal, "hierarchical": self._hierarchical}[mode]
        self._overlap = overlap
        self._pending: list[_BucketInFlight] = []
        if mode == "hierarchical":
            node = rings.ranks(ring_ids[0])
            bridges = _bridges(rings.lists(ring_ids[0]), rings.lists(ring_ids[1]), rings.ranks(rings.data_ring))
            self._owners = [next(rank for rank in bridge if rank in node) for bridge in bridges]

    def reduce_bucket(self, _state: object, bucket: dist.GradBucket) -> Future[torch.Tensor]:
        if bucket.index() == 0:
            self._pending = []  # left over if the last backward pass raised
        buffer = bucket.buffer().div_(self._data_group.size())  # first, so that a half-precision sum fits
        future: Future[torch.Tensor] = Future(devices=[] if buffer.is_cpu else [buffer.device])
        stages = self._whole(buffer) if buffer.is_sparse else self._stages(buffer, bucket.index())
        self._pending.append(_BucketInFlight(stages, next(stages), future, buffer))
        while bucket.is_last() and self._pending:
            self._advance()
        return future

    def _advance(self) -> None:
        """Finish the oldest bucket's present stage, and launch its next."""
        bucket = self._pending.pop(0)
        for work in bucket.launched:
            work.wait()
        launched = next(bucket.stages, None)
        if launched is None:
            bucket.future.set_result(bucket.gradients)
        else:
            self._pending.append(bucket._replace(launched=launched))

    def _launched(self, work: Any) -> Any:
        if not self._overlap:
            work.wait()  # on a GPU this holds the stream, and with it any later collective, not the CPU
        return work

    def _sum(self, tensor: torch.Tensor, group: dist.ProcessGroup) -> Any:
        return self._launched(dist.all_reduce(tensor, group=group, async_op=True))

    def _whole(self, buffer: torch.Tensor) -> Stages:
        yield [self._sum(buffer, self._data_group)]

    def _deal(self, buffer: torch.Tensor, index: int) -> Stages:
        yield [self._sum(buffer, self._groups[index % len(self._groups)])]

    def _split(self, buffer: torch.Tensor, index: int) -> Stages:
        pieces = zip(buffer.chunk(len(self._groups)), self._groups, strict=False)  # a tiny bucket has fewer
        yield [self._sum(piece, group) for piece, group in pieces]

    def _hierarchical(self, buffer: torch.Tensor, index: int) -> Stages:
        within, across = self._groups
        self._sum(buffer, within).wait()
        # Each piece crosses the nodes on one rank of this node, its owner, which then hands it back.
        pieces = list(zip(buffer.chunk(len(self._owners)), self._owners, strict=False))
        yield [self._sum(piece, across) for piece, owner in pieces if owner == dist.get_rank()]
        yield [self._launched(dist.broadcast(piece, owner, within, async_op=True)) for piece, owner in pieces]


def _bridges(within: Groups, across: Groups, replicas: Sequence[int]) -> list[tuple[int, ...]]:
    """The lists of the ring across nodes that have exactly one rank on each of the replicas' nodes."""
    nodes = _lists_inside(within, replicas)
    node_of = {rank: number for number, node in enumerate(nodes) for rank in node}
    every_node = list(range(len(nodes)))
    return [ranks for ranks in across if sorted(node_of.get(rank, -1) for rank in ranks) == every_node]


def _lists_inside(lists: Groups, replicas: Sequence[int]) -> list[tuple[int, ...]]:
    return list(filter(set(replicas).issuperset, lists))


def _check_rings(rings: Rings, ring_ids: Sequence[int], mode: str) -> None:
    for replicas in rings.lists(rings.data_ring):
        for ring_id in ring_ids:
            lists = rings.lists(ring_id)
            inside = _lists_inside(lists, replicas)
            covers_replicas = sum(map(len, inside)) == len(replicas)
            if not covers_replicas or (mode != "hierarchical" and len(inside) > 1):
                rule = "lists that add up to" if mode == "hierarchical" else "a list of exactly"
                raise RingLayoutError(
                    f"Gradients are averaged over ranks {list(replicas)}, but ring {ring_id} is "
                    f"{show_groups(lists)}, so its sums would be wrong. Give it {rule} those ranks."
                )
        if mode == "hierarchical":
            within, across = map(rings.lists, ring_ids)
            if not _bridges(within, across, replicas):
                raise RingLayoutError(
                    f"No list of ring {ring_ids[1]}, {show_groups(across)}, has one rank from each list of "
                    f"ring {ring_ids[0]}, {show_groups(within)}, so no sum could cross all nodes. Use "
                    "Ring.within_nodes() and Ring.across_nodes()."
                )


def _find_ddp(model: torch.nn.Module, rings: Rings) -> DistributedDataParallel:
    ddp = next((module for module in model.modules() if isinstance(module, DistributedDataParallel)), None)
    if ddp is None:
        raise RingLayoutError(
            f"{type(model).__name__} holds no DistributedDataParallel, so it has no gradient buckets. Pass "
            "the model that DDP, accelerator.prepare or fabric.setup returned."
        )
    ranks, replicas = dist.get_process_group_ranks(ddp.process_group), rings.ranks(rings.data_ring)
    if set(ranks) != set(replicas):
        raise RingLayoutError(
            f"DDP averages over ranks {ranks}, but the data ring is {replicas}. Give open_rings a "
            "data_ring, and DDP that ring as its process_group."
        )
    if getattr(ddp, "skip_all_reduce_unused_params", False):
        raise RingLayoutError(
            "skip_all_reduce_unused_params=True can skip the last bucket, on which the rings finish their "
            "work. Leave it off."
        )
    return ddp
