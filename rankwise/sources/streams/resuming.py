"""Sets up a pass's buffers at the start of the data or at a saved place, on the saved ranks or on others."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rankwise.sources.base import ReadContext
from rankwise.sources.planned import saved_bits
from rankwise.sources.streams.assignment import Layout
from rankwise.sources.streams.blend import Blend
from rankwise.sources.streams.buffers import BufferOptions, Buffers
from rankwise.sources.streams.cursors import Cursor, Span
from rankwise.sources.streams.exchange import NotRepeatedError
from rankwise.sources.streams.reading_pool import Readers
from rankwise.sources.streams.saved import Place, items_in, read_place
from rankwise.sources.streams.selection import Selection
from rankwise.sources.streams.shard_supply import dealt_again
from rankwise.sources.streams.supply import SupplyState, WorkerSupply
from rankwise.state.position import PositionError


def open_buffers(
    layout: Layout,
    selection: Selection,
    readers: Readers,
    context: ReadContext,
    place: Place,
    epoch: int,
    *,
    has_own_seed: bool,
) -> Buffers:
    """Buffers whose supplies are yet to be started. In a mix each source is in a pass of its own."""
    saved_epochs = {name: state.epoch for name, state in place.supplies.items() if state.epoch is not None}
    epochs = {name: saved_epochs.get(name, epoch) for name in layout.streams}
    supplies = layout.supplies(
        readers, context, epochs=epochs, has_own_seed=has_own_seed, is_released=place.is_released
    )
    options = BufferOptions(
        count=layout.capacity(context),
        size=layout.buffer_bytes,
        is_common=layout.is_common(context),
        identities=layout.identities(context),
        must_not_overlap=layout.self_splitting(context),
    )
    return Buffers(supplies, selection, readers, options)


def go_to_place(buffers: Buffers, place: Place, saved: Mapping[str, Any], openings: Mapping[str, list[Any]]) -> bool:
    """Starts the supplies at `place`, unless its buffer is to be read again as it was. It says which.

    `openings` are the states with which stateful datasets began their latest pass, for those that start afresh.
    """
    supplies, selection = buffers.supplies, buffers.selection
    states = dict(place.supplies)
    if place.round is None:  # between epochs, a dataset that has changed starts afresh
        states = {name: own for name, own in states.items() if place.identities[name] == buffers.identities.get(name)}
    if isinstance(selection, Blend) and place.blend is not None:
        selection.load(place.blend, list(states))

    holders = next(iter(supplies.values())).spec.replicas
    has_other_ranks = any(len(state.spans) != holders for state in states.values())
    if place.round is not None:
        buffers.number = place.round + 1 if has_other_ranks else place.round
        if not has_other_ranks:
            return True
    if has_other_ranks:
        states = _for_other_ranks(states, place, saved, holders, selection)
    for name, supply in supplies.items():
        can_rewind = isinstance(supply, WorkerSupply) and len(openings.get(name, ())) == supply.spec.workers
        if name not in states and can_rewind:
            states[name] = SupplyState(None, [[Span(Cursor(opening=state)) for state in openings[name]]] * holders)
        supply.start(states.get(name))
    selection.prepare_next(list(supplies.values()))
    return False


def explain_not_repeated(error: NotRepeatedError, saved: Mapping[str, Any], *, workers: int) -> PositionError:
    """The error for a stream that gave other examples than were saved. `workers` is how many read it now."""
    what = "The stream" if error.shard is None else f"Shard {error.shard}"
    was_in_worker = bool(read_place(saved).workers) if "stream" in saved else bool(workers)
    if error.shard is None and was_in_worker != bool(workers):
        cause = (
            f"It was read {'in a worker' if was_in_worker else 'with num_workers=0'} before, and some streams, such "
            "as shuffled ones from `datasets`, take another order in a worker. Restore num_workers."
        )
    else:
        cause = (
            "Either its data has changed, or its order depends on more than a seed and set_epoch: on the clock, as "
            "with webdataset's unseeded .shuffle and resampled=True, or on earlier passes, as with a random.Random "
            "of its own. Shards(...) shuffles repeatably. If the examples are the same but for some random field, "
            "train with identify=."
        )
    return PositionError(
        f"{what} did not repeat itself: it gives other examples at the saved position, so resuming would lose and "
        f"repeat some. {cause}"
    )


def _for_other_ranks(
    states: dict[str, SupplyState], place: Place, saved: Mapping[str, Any], holders: int, selection: Selection
) -> dict[str, SupplyState]:
    """Splits the saved buffer by shard, and deals the open shards to the present ranks."""
    done = np.zeros(0, dtype=bool) if place.round is None else saved_bits(saved, items_in(place))[0]
    sizes = np.array([[sum(span.taken for span in own) for own in state.spans] for state in states.values()])
    pieces = np.split(done, np.cumsum(sizes.T.ravel())[:-1])  # rank by rank, and within each source by source
    dealt = {}
    for source, (name, state) in enumerate(states.items()):
        own = pieces[source :: len(states)]
        dealt[name] = dealt_again(state, own, holders)
        if isinstance(selection, Blend):
            selection.give_back(name, sum(int(np.count_nonzero(~piece)) for piece in own))
    return dealt
