"""Reads and measures shards in chunks, ahead in workers or on demand in this process."""

import inspect
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count, cycle
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from rankwise.distributed.exchange import NotRepeatedError, StreamError
from rankwise.planning import as_lengths
from rankwise.planning.arrays import Floats
from rankwise.planning.groups import plain_label
from rankwise.progress import Bar, Tally, is_rank_zero
from rankwise.sources.collating import MOST_BAD_IN_A_ROW
from rankwise.sources.contents import describe, describe_example
from rankwise.sources.holding import compact, pack
from rankwise.sources.streams.datasets import Opened, Shard, Stream
from rankwise.sources.streams.items import Items, as_column, mixed_sides
from rankwise.sources.workers import (
    DatasetProxy,
    WorkerOptions,
    WorkerPool,
    seed_random_streams,
)
from rankwise.state.position import BadExample
from rankwise.state.randomness import random_state, set_random_state

_CPU = torch.device("cpu")
_CHUNKS_AHEAD = 3  # of each shard
# A chunk takes no further block once it has so many bytes, or has taken so long.
_FULL_CHUNK_BYTES = 2_000_000
_FULL_CHUNK_SECONDS = 0.1
_COLUMNS = 6  # of a row: the example as it is held, its length, fingerprint, size, number of examples, and group
_SKIP_WORTH_A_BAR = 256  # examples; a dataset's own state is seldom further back
_NUMBERS = count()  # for open shards, so that a worker that outlives a pass can tell its old ones


@dataclass(frozen=True)
class Measures:
    """The user's functions of an example."""

    length: Callable[[Any], Any]
    identify: Callable[[Any], Any] | None = None
    groups: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        for name, function in vars(self).items():
            if not callable(function) and (function is not None or name == "length"):
                raise TypeError(f"{name}={function!r:.60} is not a function. Give one that takes an example.")


class Chunk(NamedTuple):
    """Some consecutive items of a shard."""

    number: int
    items: Items
    ended: bool
    opening: Any
    state: Any  # the dataset's own, after these items
    error: Exception | None  # what stopped the shard after these items


class _Request(NamedTuple):
    """Asks for a shard's next chunk."""

    number: int
    shard: Shard | None  # given the first time
    first_live: int  # shards with a lower number belong to a pass that is over


class _OpenShard:
    def __init__(self, shard: Shard, worker: int) -> None:
        self.unsent: Shard | None = shard
        self.worker = worker
        self.chunks: deque[Chunk] = deque()
        self.ahead = 0  # chunks that are asked for and not yet taken


class Readers:
    """The workers that read for one pass. A shard stays in one worker, as that holds its iterator."""

    def __init__(self, pool: WorkerPool, server: "ChunkServer", options: WorkerOptions, seed_key: Sequence[int]):
        self.workers = options.num_workers
        self._server = server
        self._first_live = next(_NUMBERS)
        self._open: dict[int, _OpenShard] = {}
        self._unfinished: list[dict[int, _OpenShard]] = [{} for _ in range(max(1, self.workers))]
        requests = _requests(self._unfinished, self._first_live)
        self._answers = pool.answer(requests, lambda: server, replace(options, pin_memory=False), seed_key)

    def open(self, shard: Shard, *, worker: int | None) -> int:
        """Starts a shard in the given worker, or else in the one with the fewest, and gives it a number."""
        if worker is None:
            worker = min(range(len(self._unfinished)), key=lambda each: len(self._unfinished[each]))
        number = next(_NUMBERS)
        self._open[number] = self._unfinished[worker][number] = _OpenShard(shard, worker)
        return number

    def next_chunk(self, number: int) -> Chunk:
        """Waits for a shard's next chunk."""
        wanted = self._open[number]
        while not wanted.chunks:
            chunk = next(self._answers) if self.workers else self._server[_request(number, wanted, self._first_live)]
            if chunk is not None and chunk.number in self._open:
                own = self._open[chunk.number]
                own.chunks.append(chunk)
                if chunk.ended:
                    del self._unfinished[own.worker][chunk.number]
        wanted.ahead -= 1
        if wanted.chunks[0].ended:
            del self._open[number]
        return wanted.chunks.popleft()

    def forget_shards(self) -> None:
        """Lets go of all iterators now. Left as garbage, one that has threads would hang a worker forked later."""
        self._server.forget_shards()
        for shards in (self._open, *self._unfinished):
            shards.clear()

    def close(self) -> None:
        """Ends the workers, or leaves them to the pool if they are persistent."""
        self.forget_shards()
        self._answers.close()


def _requests(unfinished: list[dict[int, _OpenShard]], first_live: int) -> Iterator[_Request | None]:
    """A DataLoader gives its workers one request each in turn, so each of these reaches its shard's worker."""
    for shards in cycle(unfinished):
        neediest = min(shards, key=lambda number: shards[number].ahead, default=None)
        if neediest is None or shards[neediest].ahead >= _CHUNKS_AHEAD:
            yield None
        else:
            yield _request(neediest, shards[neediest], first_live)


def _request(number: int, own: _OpenShard, first_live: int) -> _Request:
    shard, own.unsent = own.unsent, None
    own.ahead += 1
    return _Request(number, shard, first_live)


class ChunkServer(DatasetProxy):
    """A dataset whose index is a request, and whose item is a `Chunk`."""

    def __init__(self, dataset: Any, streams: Sequence[Stream], measures: Measures) -> None:
        super().__init__(dataset, _streams=streams, _measures=measures, _readers={}, _shows_bar=is_rank_zero())

    def forget_shards(self) -> None:
        """Closes the shards that are open in this process."""
        self._readers.clear()

    def __getitem__(self, request: _Request | None) -> Chunk | None:
        if request is None:
            return None
        readers: dict[int, _ShardReader] = self._readers
        if request.shard is not None:
            for number in [number for number in readers if number < request.first_live]:
                del readers[number]
            stream = self._streams[request.shard.stream]
            readers[request.number] = _ShardReader(request.shard, stream, self._measures, shows_bar=self._shows_bar)
        if request.number not in readers:
            return None  # it was asked ahead, and has ended
        chunk = readers[request.number].next_chunk(request.number)
        if chunk.ended:
            del readers[request.number]
        return chunk


class _ShardReader:
    def __init__(self, shard: Shard, stream: Stream, measures: Measures, *, shows_bar: bool) -> None:
        self._shard = shard
        self._stream = stream
        self._measures = measures
        self._shows_bar = shows_bar and not shard.cursor.shard and stream.shards is None
        self._in_worker = get_worker_info() is not None
        self._is_seeded = self._in_worker or not shard.is_version_1
        self._has_other_fingerprints = measures.identify is not None or shard.cursor.is_version_2
        self._opened: Opened | None = None
        self._position = shard.cursor.read
        self._random_state: dict[str, Any] | None = None  # where a chunk ended inside a block
        self._unconfirmed: StreamError | None = None  # a skipped error, until the iterator shows that it outlived it
        self._latest_bad = -1
        self._bad_in_a_row = 0

    def next_chunk(self, number: int) -> Chunk:
        first = self._position
        cells: list[Any] = []  # row after row, as a tuple for each would keep the garbage collector busy
        ended, state, error = True, None, None
        try:
            with self._own_random_streams(), self._stream.surroundings():
                ended, state = self._read_chunk(cells, self._opened or self._open())
        except (StreamError, NotRepeatedError) as raised:
            error = raised.with_traceback(None)
        except Exception:
            error = self._failure()
        try:
            items = self._as_items(cells, first)
        except StreamError as raised:
            items, error = Items.none(), raised.with_traceback(None)
        opening = None if self._opened is None else self._opened.opening
        return Chunk(number, items, ended or error is not None, opening, state, error)

    @contextmanager
    def _own_random_streams(self) -> Iterator[None]:
        """A shard's shuffling and augmentation repeat on a resume, and take nothing from the user's random streams."""
        if not self._is_seeded:
            yield
            return
        users = None if self._in_worker else random_state(_CPU)
        if self._random_state is not None:
            set_random_state(self._random_state, _CPU)
        try:
            yield
        finally:
            self._random_state = random_state(_CPU) if self._position % self._shard.block else None
            if users is not None:
                set_random_state(users, _CPU)

    def _seed(self, position: int) -> None:
        if self._is_seeded and position % self._shard.block == 0:
            seed_random_streams(*self._shard.seed_key(position))

    def _open(self) -> Opened:
        """Goes to the shard's cursor, and checks that the example before it is the one that was there."""
        cursor = self._shard.cursor
        self._seed(0)
        opened = self._opened = self._stream.open(self._shard)
        distance = cursor.read - opened.position
        shown = self._shows_bar and distance >= _SKIP_WORTH_A_BAR
        last: list[Any] = []
        if distance:
            with Bar(Tally("Skipping to the saved position", distance, name="examples"), shown=shown) as bar:
                self._position = opened.position
                while self._position < cursor.read:
                    stop = min(self._block_end(), cursor.read)
                    last = self._skip_to(stop, opened)
                    bar.advance(stop - opened.position)
        if cursor.last and last and self._measured(last[0])[2] not in (cursor.last, 0):
            raise self._not_repeated()
        return opened

    def _skip_to(self, stop: int, opened: Opened) -> list[Any]:
        """Reads on within a block, and gives the last example if it could be read."""
        self._seed(self._position)
        last = []
        while self._position < stop:
            try:
                last = [opened.read()]
            except StopIteration:
                raise self._not_repeated() from None
            except Exception:
                if not self._shard.skips_bad:
                    raise
                last = []
            self._position += 1
        return last

    def _read_chunk(self, cells: list[Any], opened: Opened) -> tuple[bool, Any]:
        """Reads one block or several. It gives whether the shard has ended, and the dataset's own state."""
        shard, started, size = self._shard, time.monotonic(), 0
        while True:
            ended, block_size = self._read_block(cells, opened, room=shard.chunk_bytes - size)
            state, size = opened.state(), size + block_size
            is_full = (
                self._position % shard.chunk_examples < shard.block
                or size >= min(shard.chunk_bytes, _FULL_CHUNK_BYTES)
                or time.monotonic() - started > _FULL_CHUNK_SECONDS
            )
            # A resume reads on from the latest state, so none is passed over.
            if ended or is_full or state is not None:
                return ended, state

    def _read_block(self, cells: list[Any], opened: Opened, *, room: int) -> tuple[bool, int]:
        """Reads to the block's end, or until `room` bytes. It gives whether the shard has ended, and the bytes."""
        read, measured, size = opened.read, self._measured, 0
        self._seed(self._position)
        for _ in range(self._position, self._block_end()):
            try:
                example = read()
            except StopIteration:
                if self._unconfirmed is not None:
                    raise self._unconfirmed from None
                return True, size
            except Exception:
                self._note_failed_iterator(opened)
                row = self._failed_row()
            else:
                self._unconfirmed = None
                row = measured(example)
            cells += row
            self._position += 1
            size += row[3]
            if size >= room:
                break
        return False, size

    def _block_end(self) -> int:
        return self._position - self._position % self._shard.block + self._shard.block

    def _measured(self, example: Any) -> tuple[Any, ...]:
        """The example's row."""
        measures = self._measures
        try:
            length = measures.length(example)
            group = None if measures.groups is None else _as_label(measures.groups(example))
            held = compact(example)
            fingerprint, size = describe_example(held)
            if self._has_other_fingerprints:
                fingerprint = self._other_fingerprint(example)
            if self._in_worker:
                held = pack(held)
        except Exception:
            return self._failed_row()
        return held, length, fingerprint, size, len(example) if self._stream.has_ready_batches else 1, group

    def _other_fingerprint(self, example: Any) -> int:
        identify = self._measures.identify
        identity = example if identify is None else identify(example)
        return (describe if self._shard.cursor.is_version_2 else describe_example)(identity)[0]

    def _as_items(self, cells: list[Any], first: int) -> Items:
        if not cells:
            return Items.none()
        positions = range(first, first + len(cells) // _COLUMNS)
        try:
            lengths = np.array(as_lengths(cells[1::_COLUMNS]))
        except ValueError:  # one at a time shows which it is
            for start, position in zip(range(0, len(cells), _COLUMNS), positions, strict=True):
                cells[start : start + _COLUMNS] = self._with_checked_length(cells[start : start + _COLUMNS], position)
            lengths = _with_zeros(cells[1::_COLUMNS])
        examples, _, fingerprints, sizes, counts, groups = (cells[column::_COLUMNS] for column in range(_COLUMNS))
        return Items(
            lengths=lengths,
            counts=np.array(counts, dtype=np.int32),
            groups=None if self._measures.groups is None else as_column(groups),
            examples=as_column(examples),
            keys=self._stream.keys(self._shard, positions),
            positions=np.arange(positions.start, positions.stop),
            fingerprints=np.array(fingerprints, dtype=np.int64),
            sizes=np.array(sizes, dtype=np.int64),
        )

    def _with_checked_length(self, row: list[Any], position: int) -> Sequence[Any]:
        if isinstance(row[0], BadExample):
            return row
        try:
            return row[0], as_lengths([row[1]])[0], *row[2:]
        except ValueError as error:
            problem = cannot_be_batched(self._stream.name(self._shard, position), error)
            return self._bad_row(position, f"its length is {row[1]!r:.60}", problem)

    def _note_failed_iterator(self, opened: Opened) -> None:
        """A generator is dead once it has raised, and would seem merely to have ended."""
        frames = [frame for frame, _ in traceback.walk_tb(sys.exc_info()[2])]
        # Where the error came straight from the function of a `map`, what is being mapped over is unharmed.
        is_unharmed = isinstance(opened.iterator, map) and not any(
            frame.f_code.co_flags & inspect.CO_GENERATOR for frame in frames
        )
        if not is_unharmed:
            self._unconfirmed = StreamError(
                f"{self._failure()}It cannot be skipped, as the iterator ended with it and all later examples would be "
                "lost. Decode with map(decode, ...) or in collate_fn, not inside a generator."
            )

    def _failed_row(self) -> tuple[Any, ...]:
        """Stands for the example whose error is being handled."""
        reason = "".join(traceback.format_exception_only(sys.exception())).strip()
        return self._bad_row(self._position, reason, self._failure())

    def _bad_row(self, position: int, reason: str, error: StreamError) -> tuple[Any, ...]:
        shard, stream = self._shard, self._stream
        self._bad_in_a_row = self._bad_in_a_row + 1 if position == self._latest_bad + 1 else 1
        self._latest_bad = position
        if not shard.skips_bad:
            raise error
        if self._bad_in_a_row > MOST_BAD_IN_A_ROW:
            raise StreamError(f"More than {MOST_BAD_IN_A_ROW} examples in a row could not be read. {error}")
        rank = f" on rank {shard.rank}" if stream.sharded and shard.replicas > 1 else ""
        return BadExample(stream.name(shard, position) + rank, reason), None, 0, 0, 0, None

    def _failure(self) -> StreamError:
        name = self._stream.name(self._shard, self._position)
        return StreamError(f"Reading or measuring {name} failed:\n{traceback.format_exc()}")

    def _not_repeated(self) -> NotRepeatedError:
        return NotRepeatedError(self._shard.stream, None if self._stream.shards is None else self._shard.cursor.shard)


def cannot_be_batched(name: str, error: ValueError) -> StreamError:
    """Rewords what the planner says of one length, for the example of this name."""
    reason = str(error).replace("1 of 1 examples are", "it is").replace("and fit no", "and fits no")
    reason = reason.replace("the longest is lengths[0] =", "its length is").replace("lengths[0]", "its length")
    return StreamError(f"{name[0].upper()}{name[1:]} cannot be batched: {reason}")


def _with_zeros(lengths: list[Any]) -> Floats:
    """The lengths as an array, with zeros for those that are None."""
    shapes = {np.shape(length) for length in lengths if length is not None}
    if len(shapes) > 1:
        raise mixed_sides()
    zero = np.zeros(shapes.pop() if shapes else ())
    return np.array([zero if length is None else length for length in lengths])


def _as_label(group: Any) -> Any:
    label = plain_label(group)
    hash(label)  # so that the example is named where it cannot be
    return label
