"""Reads and measures lanes in chunks, in a worker or in the main process."""

import inspect
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from rankwise.planning import as_lengths
from rankwise.progress import Bar, is_rank_zero
from rankwise.sources.contents import pack
from rankwise.sources.streams.cursors import Item, LaneSpec
from rankwise.sources.streams.datasets import Opened, Stream
from rankwise.sources.streams.measuring import Measuring
from rankwise.sources.workers import DatasetProxy, ignore_inherited_objects, seed_random_streams
from rankwise.state.position import BadExample
from rankwise.state.randomness import random_state, set_random_state

_CPU = torch.device("cpu")
_SKIP_WORTH_A_BAR = 256  # examples; a dataset's own state is seldom further back
_MOST_BAD_IN_A_ROW = 10_000  # an iterator that only ever raises would never fill a batch


class Chunk(NamedTuple):
    """Some consecutive examples of a lane."""

    lane: int
    items: list[Item]
    ended: bool
    opening: Any
    state: Any  # the dataset's own, after these examples
    error: str | None = None  # what stopped the lane after these examples
    repeats_itself: bool = True  # False if the lane did not come back to where a checkpoint left it


class ChunkRequest(NamedTuple):
    """Asks for a lane's next chunk."""

    lane: int
    spec: LaneSpec | None  # given the first time
    first_live_lane: int  # those with a lower number belong to a pass that is over


class ChunkServer(DatasetProxy):
    """A dataset whose index is a `ChunkRequest`, and whose item is a `Chunk`."""

    def __init__(self, dataset: Any, streams: Sequence[Stream], measuring: Measuring) -> None:
        super().__init__(dataset, _streams=streams, _measuring=measuring, _readers={}, _shows_bar=is_rank_zero())

    def close_lanes(self) -> None:
        """Lets go of the iterators now. Left as garbage, one that has threads would hang a worker forked later."""
        self._readers.clear()

    def __getitem__(self, request: ChunkRequest | None) -> Chunk | None:
        ignore_inherited_objects()
        if request is None:
            return None
        readers: dict[int, _LaneReader] = self._readers
        if request.spec is not None:
            for lane in [lane for lane in readers if lane < request.first_live_lane]:
                del readers[lane]
            stream = self._streams[request.spec.stream]
            readers[request.lane] = _LaneReader(request.lane, request.spec, stream, self._measuring, self._shows_bar)
        if request.lane not in readers:
            return None  # it was asked ahead, and has ended
        chunk = readers[request.lane].next_chunk()
        if chunk.ended:
            del readers[request.lane]
        return chunk


class _UnreadableError(Exception):
    """An example that stops its lane. The message is ready for the user."""


class _LaneReader:
    def __init__(self, number: int, lane: LaneSpec, stream: Stream, measuring: Measuring, shows_bar: bool) -> None:
        self._number = number
        self._lane = lane
        self._stream = stream
        self._measuring = measuring
        self._shows_bar = shows_bar and not lane.worker and lane.cursor.shard is None
        self._in_worker = get_worker_info() is not None
        self._is_seeded = self._in_worker or not lane.is_released
        self._opened: Opened | None = None
        self._position = lane.cursor.read
        self._random_state: dict[str, Any] | None = None  # where a chunk ended inside a block
        self._unconfirmed: str | None = None  # a skipped error, until the iterator shows that it outlived it
        self._latest_bad = -1
        self._bad_in_a_row = 0

    def next_chunk(self) -> Chunk:
        items: list[Item] = []
        ended, state, error = True, None, None
        try:
            with self._own_random_streams(), self._stream.surroundings():
                if self._opened is None and not self._open():
                    return Chunk(self._number, [], ended=True, opening=self._opening, state=None, repeats_itself=False)
                assert self._opened is not None
                ended = self._read_into(items)
                state = self._opened.state()
        except _UnreadableError as unreadable:
            ended, error = True, str(unreadable)
        except Exception:
            ended, error = True, self._failure()
        items, length_error = self._with_checked_lengths(items)
        error = length_error or error
        return Chunk(self._number, items, ended or error is not None, self._opening, state, error)

    @property
    def _opening(self) -> Any:
        return None if self._opened is None else self._opened.opening

    @contextmanager
    def _own_random_streams(self) -> Iterator[None]:
        """A lane's shuffling and augmentation repeat on a resume, and take nothing from the user's random streams."""
        if not self._is_seeded:
            yield
            return
        users = None if self._in_worker else random_state(_CPU)
        if self._random_state is not None:
            set_random_state(self._random_state, _CPU)
        try:
            yield
        finally:
            self._random_state = random_state(_CPU) if self._position % self._lane.block else None
            if users is not None:
                set_random_state(users, _CPU)

    def _seed(self, position: int) -> None:
        if self._is_seeded and position % self._lane.block == 0:
            seed_random_streams(*self._lane.seed_key(position))

    def _open(self) -> bool:
        """Goes to the lane's cursor, and says whether the example before it is the one that was there."""
        cursor, block = self._lane.cursor, self._lane.block
        self._seed(0)
        opened = self._opened = self._stream.open(self._lane)
        self._position = opened.position
        distance = cursor.read - self._position
        if not distance:
            return True
        shown = self._shows_bar and distance >= _SKIP_WORTH_A_BAR
        last: list[Any] = []
        with Bar("Skipping to the saved position", distance, step_name="examples", shown=shown) as bar:
            while self._position < cursor.read:
                self._seed(self._position)
                count = min(block - self._position % block, cursor.read - self._position)
                for _ in range(count):
                    try:
                        last = [next(opened)]
                    except StopIteration:
                        return False
                    except Exception:
                        if not self._measuring.skips_bad:
                            raise
                        last = []
                    self._position += 1
                bar.update(steps=count)
        return cursor.last is None or not last or self._measuring.describe(last[0])[0] == cursor.last

    def _read_into(self, items: list[Item]) -> bool:
        """Reads to the end of the block or of the chunk's bytes, and says whether the lane has ended."""
        assert self._opened is not None
        lane, size = self._lane, 0
        self._seed(self._position)
        for _ in range(lane.block - self._position % lane.block):
            try:
                example = next(self._opened)
            except StopIteration:
                if self._unconfirmed is not None:
                    raise _UnreadableError(self._unconfirmed) from None
                return True
            except Exception:
                self._note_failed_iterator()
                item = self._failed_item()
            else:
                self._unconfirmed = None
                item = self._measured(example)
            items.append(item)
            self._position += 1
            size += item.size
            if size >= lane.chunk_bytes:
                break
        return False

    def _note_failed_iterator(self) -> None:
        """A generator is dead once it has raised, and would seem merely to have ended."""
        assert self._opened is not None
        frames = [frame for frame, _ in traceback.walk_tb(sys.exc_info()[2])]
        # Where the error came straight from the function of a `map`, what is being mapped over is unharmed.
        is_unharmed = isinstance(self._opened.iterator, map) and not any(
            frame.f_code.co_flags & inspect.CO_GENERATOR for frame in frames
        )
        if not is_unharmed:
            self._unconfirmed = (
                f"{self._failure()}It cannot be skipped, as the iterator ended with it and all later examples would be "
                "lost. Decode with map(decode, ...) or in collate_fn, not inside a generator."
            )

    def _measured(self, example: Any) -> Item:
        try:
            length = self._measuring.length(example)
            fingerprint, size = self._measuring.describe(example)
        except Exception:
            return self._failed_item()
        key = self._stream.key(self._lane, self._position)
        held = pack(example) if self._in_worker else example
        return Item(held, length, fingerprint, size, key, self._position, self._stream.examples_in(example))

    def _failed_item(self) -> Item:
        """Stands for the example whose error is being handled."""
        reason = "".join(traceback.format_exception_only(sys.exception())).strip()
        return self._bad_item(self._position, reason, message=self._failure())

    def _bad_item(self, position: int, reason: str, *, message: str) -> Item:
        self._bad_in_a_row = self._bad_in_a_row + 1 if position == self._latest_bad + 1 else 1
        self._latest_bad = position
        if not self._measuring.skips_bad:
            raise _UnreadableError(message)
        if self._bad_in_a_row > _MOST_BAD_IN_A_ROW:
            raise _UnreadableError(f"More than {_MOST_BAD_IN_A_ROW} examples in a row could not be read. {message}")
        problem = BadExample(self._stream.unique_name(self._lane, position), reason)
        return Item(None, None, 0, 0, None, position, examples=0, problem=problem)

    def _failure(self) -> str:
        name = self._stream.name(self._lane, self._position)
        return f"Reading or measuring {name} failed:\n{traceback.format_exc()}"

    def _with_checked_lengths(self, items: list[Item]) -> tuple[list[Item], str | None]:
        """The items with their lengths as plain floats, up to the first one that stops the lane, and its error."""
        if all(item.examples for item in items):
            try:
                lengths = self._measuring.checked([item.length for item in items]).tolist() if items else []
                return [item._replace(length=length) for item, length in zip(items, lengths, strict=True)], None
            except ValueError:
                pass  # one at a time shows which it is
        checked: list[Item] = []
        for item in items:
            try:
                checked.append(self._with_checked_length(item) if item.examples else item)
            except _UnreadableError as unreadable:
                return checked, str(unreadable)
        return checked, None

    def _with_checked_length(self, item: Item) -> Item:
        def problem(error: ValueError) -> str:
            reason = str(error).replace("lengths[0]", "its length").replace("1 of 1 examples are", "It is")
            name = self._stream.name(self._lane, item.position)
            return f"{name[0].upper()}{name[1:]} cannot be batched: {reason}"

        try:
            as_lengths([item.length])
        except ValueError as error:
            return self._bad_item(item.position, f"its length is {item.length!r:.60}", message=problem(error))
        try:
            return item._replace(length=self._measuring.checked([item.length]).tolist()[0])
        except ValueError as error:  # the options are at fault and not the example, so it is never skipped
            raise _UnreadableError(problem(error)) from None
