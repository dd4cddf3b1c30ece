"""The workers that read and measure examples."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import count, cycle
from typing import Any

from torch.utils.data import DataLoader

from rankwise.sources.streams.cursors import LaneSpec
from rankwise.sources.streams.reader import Chunk, ChunkRequest, ChunkServer
from rankwise.sources.workers import WorkerOptions

_CHUNKS_AHEAD = 3  # of each lane


class Connection:
    """One lane as the reading pool sees it."""

    def __init__(self, number: int, spec: LaneSpec) -> None:
        self.number = number
        self.spec: LaneSpec | None = spec  # until it is sent
        self.chunks: deque[Chunk] = deque()
        self.ahead = 0  # chunks that are asked for and not yet taken


class Readers:
    """Reads lanes ahead in workers, or on demand in this process if there are none."""

    def __init__(self, server: ChunkServer, options: WorkerOptions, workers: int, seed_key: Sequence[int]) -> None:
        self.workers = workers
        self.has_failed = False
        self._server = server
        self._numbers = count()
        self._first_live_lane = 0
        self._live: list[dict[int, Connection]] = [{} for _ in range(max(1, workers))]
        self._answers: Iterator[Chunk | None] | None = None
        self._loader: DataLoader[Any] | None = None
        if workers:
            # The requests never end, so the workers last for as long as this pool, whatever the user's option.
            changes = {"num_workers": workers, "persistent_workers": False, "pin_memory": False}
            self._loader = options.data_loader(server, seed_key=seed_key, sampler=self._requests(), **changes)

    def open(self, spec: LaneSpec, *, worker: int | None) -> Connection:
        """Starts a lane in the given worker, or else in the one with the fewest lanes."""
        lanes = min(self._live, key=len) if worker is None else self._live[worker]
        connection = Connection(next(self._numbers), spec)
        lanes[connection.number] = connection
        return connection

    def next_chunk(self, connection: Connection) -> Chunk:
        while not connection.chunks:
            if self._loader is None:
                chunk = self._server[self._request(connection)]
            else:
                if self._answers is None:
                    self._answers = iter(self._loader)
                self.has_failed = True  # unless the next line returns
                chunk = next(self._answers)
                self.has_failed = False
            if chunk is not None:
                self._file(chunk)
        connection.ahead -= 1
        return connection.chunks.popleft()

    def drop_lanes(self) -> None:
        """Forgets all lanes, and keeps the workers."""
        self._first_live_lane = next(self._numbers)
        self._server.close_lanes()
        for lanes in self._live:
            lanes.clear()

    def drop(self, connection: Connection) -> None:
        for lanes in self._live:
            lanes.pop(connection.number, None)

    def close(self) -> None:
        self.drop_lanes()
        self._answers = self._loader = None

    def _file(self, chunk: Chunk) -> None:
        for lanes in self._live:
            if chunk.lane in lanes:
                lanes[chunk.lane].chunks.append(chunk)
                if chunk.ended:
                    del lanes[chunk.lane]

    def _requests(self) -> Iterator[ChunkRequest | None]:
        """A DataLoader gives its workers one request each in turn, so each of these reaches its lane's worker."""
        for lanes in cycle(self._live):
            neediest = min(lanes.values(), key=lambda connection: connection.ahead, default=None)
            has_room = neediest is not None and neediest.ahead < _CHUNKS_AHEAD
            yield self._request(neediest) if neediest is not None and has_room else None

    def _request(self, connection: Connection) -> ChunkRequest:
        spec, connection.spec = connection.spec, None
        connection.ahead += 1
        return ChunkRequest(connection.number, spec, self._first_live_lane)
