"""The one loader. `BucketLoader` and its siblings only give it a source."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import fields, replace
from typing import Any, Generic, TypeVar

from torch.utils.data import DataLoader, DistributedSampler, default_collate

from rankwise.distributed.membership import Membership
from rankwise.hooks.metrics import FillerGuard
from rankwise.loading.bad_examples import SkippedExamples
from rankwise.loading.guards import LOADER_MISUSE, refuse_callers
from rankwise.loading.loader_collator import LoaderCollator
from rankwise.loading.loop import Loop, UserLoop
from rankwise.loading.open_passes import closed_at_exit
from rankwise.loading.opening import Opening
from rankwise.loading.reading import read_epoch
from rankwise.loading.run_state import RunState
from rankwise.loading.step_size import recount
from rankwise.planning.arrays import divide_up
from rankwise.planning.options import one_of, whole_number
from rankwise.sources.base import Batches, OnMismatch, ReadContext, Source, restart_or_raise
from rankwise.sources.indexed import IndexedSource
from rankwise.sources.workers import WorkerOptions
from rankwise.state.format import read_state, write_state
from rankwise.state.position import Horizon, Position, PositionError, StepInfo

Batch = TypeVar("Batch")


class Loader(DataLoader[Any], Generic[Batch]):
    """Reads a source epoch by epoch, and resumes exactly. Every rank must iterate.

    It is a DataLoader so that code which asks for one, such as Fabric's, takes it. Its `state` says where the run
    stands, and its `loop` is whoever drives it. Its first methods are for users, and the rest for the adapters.
    """

    dataset: Any

    def __init__(
        self,
        source: Source,
        membership: Membership,
        workers: WorkerOptions,
        *,
        collate_fn: Callable[[list[Any]], Batch] | None,
        on_mismatch: OnMismatch,
        keep_step_size: bool,
        skip_bad_examples: float = 0,
    ) -> None:
        one_of("on_mismatch", on_mismatch, ("error", "restart"))
        super().__init__(source.dataset, batch_size=None, collate_fn=collate_fn or default_collate, **vars(workers))
        self.source = source
        self.membership = membership
        self.on_mismatch = on_mismatch
        self.state = RunState(source, keep_step_size=keep_step_size)
        self.skipped = SkippedExamples(skip_bad_examples)
        self.opening: Opening | None = None  # of a stream's pass in progress
        self.loop: Loop = UserLoop(self)

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        return closed_at_exit(self.loop.batches())

    def __len__(self) -> int:
        """One rank's batches in a whole epoch."""
        length = self.source.length(self.context())
        if length is None:
            raise TypeError(f"A {type(self).__name__} has no length, as its batches are cut while it reads.")
        self.state.revisions.is_length_known = True
        return length

    @property
    def epoch(self) -> int:
        """The epoch of the pass in progress, or else of the next."""
        return self.state.start.epoch

    @property
    def step(self) -> StepInfo | None:
        """What is known of the batch in hand."""
        return self.loop.step

    @property
    def filler(self) -> bool:
        """Whether the batch in hand only repeats an example. Leave it out of any sum that you keep yourself."""
        step = self.step
        return step is not None and step.filler

    @property
    def skipped_examples(self) -> int:
        """How many examples all ranks have skipped so far in the latest epoch, under `skip_bad_examples`."""
        return self.skipped.count

    @property
    def ends_step(self) -> bool:
        """Whether the batch in hand is the last of an optimizer step. A plain loop steps when this is true."""
        self.state.loop_accumulates = True
        step = self.step
        return step is not None and step.ends_step

    @property
    def accumulation(self) -> int:
        """How many of a rank's batches make an optimizer step. A plain loop may set it, except with `step_tokens`."""
        return self.source.accumulation(self.context())

    @accumulation.setter
    def accumulation(self, batches: int) -> None:
        self.state.sizing.set_accumulation(whole_number("accumulation", batches))
        self.state.sizing.check_no_conflict("loader.accumulation", batches, needed=self.accumulation)

    @property
    def steps_per_epoch(self) -> int:
        """The optimizer steps of a whole epoch, which is what a learning-rate schedule counts."""
        return divide_up(len(self), self.accumulation)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the next pass. A loaded position is kept if it is in that epoch."""
        epoch = whole_number("epoch", epoch, least=0)
        if epoch != self.epoch:
            self.move_to(self.state.start_of(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last trained batch, as plain data. It is the same on every rank."""
        context = self.context(needs_ranks=False)
        data = self.source.data(context)
        return write_state(self.state.saved(replicas=context.replicas, seed=self.membership.known_seed, data=data))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass go on from a saved position, on any number of ranks. It ends any pass in progress.

        Raises:
            PositionError: If the state is damaged, or the data has changed within its epoch.
        """
        try:
            saved = read_state(state)
            self.source.check_saved(saved.position, saved.data, self.context(needs_ranks=False))
        except PositionError as error:
            epoch = state.get("epoch") if isinstance(state, Mapping) else None
            position = Position(epoch % (1 << 32) if isinstance(epoch, int) and epoch >= 0 else 0)
            restart_or_raise(error, position.epoch, self.on_mismatch)
        else:
            position = saved.position
            self.membership.adopt(saved.seed)
            self.state.load(saved)
        self.state.resumed_epoch = position.epoch
        self.state.times_resumed += 1
        self.move_to(position)

    # The rest is for the adapters.

    def move_to(self, position: Position) -> None:
        """Puts the run at `position`. Any batches that were read ahead no longer count."""
        self.state.move_to(position)
        self.loop.forget_batches()

    def continue_from(self, earlier: "Loader[Any]") -> None:
        """Takes over from the loader that this one replaces between two epochs of a run."""
        if earlier is not self:
            position = self.state.follow(earlier.state)
            earlier.source.close()  # its workers would otherwise last as long as anything refers to it
            self.move_to(position)

    def horizon(self, *, processes: int) -> Horizon:
        """The numbers from which a script may work out the length of its learning-rate schedule."""
        batches = self.source.length(self.context()) or 1
        return Horizon(batches, divide_up(batches, self.accumulation), processes)

    def batches_before(self, position: Position) -> int:
        """The batches of the epoch up to `position`, counted as if its steps had been cut as they are now."""
        return recount(position.batches, before=position.accumulation, now=self.accumulation)

    def batches_left(self, position: Position) -> int | None:
        """The batches of the epoch that follow `position`, if that is known. Every rank must call."""
        context = self.context() if position.progress is None else self._agreed_context()
        return self.source.batches_left(position, context)

    def read(self, position: Position, *, evaluation: bool = False) -> Batches:
        """The rest of an epoch, each batch with what is known of it. It changes no position of the loader's."""
        FillerGuard.release_earlier_passes()
        context = replace(self._agreed_context(), evaluation=evaluation)
        accumulation = self.source.accumulation(context)
        if not evaluation:
            self.state.sizing.announce(context.replicas, accumulation)
        position = replace(position, batches=self.batches_before(position), accumulation=accumulation)
        times_resumed = self.state.times_resumed
        batches = read_epoch(self.source, position, context, revisions=self.state.revisions, skipped=self.skipped)
        is_sampled_in_turn = not evaluation and not isinstance(self.source, IndexedSource)
        if is_sampled_in_turn:
            self.opening = Opening(batches, accumulation=accumulation)
        with closing(batches):
            for step, batch in self.opening if is_sampled_in_turn and self.opening else batches:
                yield step, batch
                if self.state.times_resumed != times_resumed:
                    return

    def check_loop_accumulates(self, step: StepInfo | None) -> None:
        """Call as an optimizer steps. It raises if the loop is cutting one of our optimizer steps in two."""
        if step is not None and not step.ends_step and not self.state.loop_accumulates:
            fix = "Step the optimizer only `if loader.ends_step:`."
            self.state.sizing.refuse_unaccumulated(self.membership.ranks()[0], self.accumulation, fix=fix)

    @property
    def sampler(self) -> Any:
        """Frameworks look here for `set_epoch`."""
        refuse_callers(LOADER_MISUSE, depth=1)
        return _EpochSetter(self)

    @sampler.setter
    def sampler(self, _: Any) -> None:
        """DataLoader's constructor sets one."""

    def context(self, *, needs_ranks: bool = True) -> ReadContext:
        """Who reads the source, and how. No communication."""
        replicas, rank = self.membership.ranks(required=needs_ranks)
        # Read anew each time, as users and frameworks set these on a DataLoader after making it.
        workers = WorkerOptions(**{field.name: getattr(self, field.name) for field in fields(WorkerOptions)})
        kept = self.state.sizing.kept(replicas)
        return ReadContext(
            replicas=replicas,
            rank=rank,
            seed=self.membership.known_seed or 0,
            accumulation=self.state.sizing.planned_accumulation,
            kept=kept,
            evaluation=False,
            collate_fn=LoaderCollator(self.collate_fn, self.source.options),
            workers=workers,
            on_mismatch=self.on_mismatch,
            skips_bad_examples=self.skipped.share > 0,
        )

    def _agreed_context(self) -> ReadContext:
        """The first call in a job compares the ranks' settings, so every rank must make it."""
        context = self.context()
        steps = {"accumulation": context.accumulation, "resumed step size": context.kept}
        share = self.membership.agree(lambda: {**self.source.settings(context), **steps})
        return replace(context, seed=share.seed)


class _EpochSetter(DistributedSampler[int]):
    """A loader's `sampler`. Frameworks leave a loader with this type of sampler unsharded."""

    def __init__(self, loader: Loader[Any]) -> None:
        self._loader = loader

    def set_epoch(self, epoch: int) -> None:
        # Fabric counts its passes from 0 again after a resume, which must not send the loader back.
        if epoch >= self._loader.epoch or not self._loader.state.resumed_epoch:
            self._loader.set_epoch(epoch)
