"""Finds a rank that steadily reaches the collectives after all others."""

from collections.abc import Mapping, Sequence

from rankwise.distributed.rings import internals

Arrivals = Mapping[str, Sequence[float]]  # for each group, when this rank launched its latest collectives

_SLICES = 4
_FEWEST_COLLECTIVES = 8
_SHARE = 0.1
_LEAST_SECONDS = 0.25  # less than this is the scheduler's noise
_CLOCK_ERROR = 0.003


def read_arrivals(since: float, limit: int) -> Arrivals:
    arrivals: dict[str, list[float]] = {}
    for record in internals.recent_collectives()[-limit:]:
        if record["launched_at"] >= since and not record["pairwise"]:
            arrivals.setdefault(record["group"], []).append(record["launched_at"])
    return arrivals


def find_straggler(arrivals: Sequence[Arrivals]) -> tuple[int, float] | None:
    """The rank, and the share of the time in which the others waited for it alone.

    Every rank's lists must end at the same point of the program, and use one clock.
    """
    gaps = []  # (when the last but one rank arrived, when the last did, which that was)
    for group in {group for groups in arrivals for group in groups}:
        members = {rank: groups[group] for rank, groups in enumerate(arrivals) if group in groups}
        for times in zip(*map(reversed, members.values()), strict=False) if len(members) > 1 else ():
            (before, _), (last, rank) = sorted(zip(times, members, strict=True))[-2:]
            gaps.append((before, last, rank))
    if len(gaps) < _FEWEST_COLLECTIVES:
        return None
    gaps.sort()
    cuts = [len(gaps) * i // _SLICES for i in range(_SLICES + 1)]
    # A checkpoint or a slow first step fills one slice only; jitter gives every rank a like share.
    leaders = [_leader(_shares(gaps[cuts[i] : cuts[i + 1]])) for i in range(_SLICES)]
    for rank, share in _shares(gaps).items():
        if leaders.count(rank) >= _SLICES - 1 and share * (gaps[-1][1] - gaps[0][0]) >= _LEAST_SECONDS:
            return rank, share
    return None


def _shares(gaps: Sequence[tuple[float, float, int]]) -> dict[int, float]:
    waited: dict[int, float] = {}
    counted_to: dict[int, float] = {}  # the buckets of one step overlap, and count once
    for start, end, rank in gaps:
        if end - start > _CLOCK_ERROR:
            waited[rank] = waited.get(rank, 0) + max(0, end - max(start, counted_to.get(rank, start)))
            counted_to[rank] = max(end, counted_to.get(rank, end))
    span = max(end for _, end, _ in gaps) - gaps[0][0]
    return {rank: seconds / span for rank, seconds in waited.items()}


def _leader(shares: Mapping[int, float]) -> int | None:
    first, second, *_ = [*sorted(shares.values(), reverse=True), 0.0, 0.0]
    return max(shares, key=lambda rank: shares[rank]) if first - second >= _SHARE else None
