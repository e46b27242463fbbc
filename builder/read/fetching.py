"""Members from a server: neighbouring ranges merged, and fetched ahead on threads within a bound on memory."""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from ..shards.shard import DATA_FAULTS, Shard
from .rows import Getter

THREADS = 32
AHEAD_BYTES = 16 << 20
_BATCH_BYTES = 1 << 20
_LONGEST_RUN = 4 << 20
_WIDEST_GAP = 4096  # Enough for the headers and the padding between neighbours.

Request = tuple[Shard, int]  # A row, by its number in its shard.
MembersOf = Callable[[Shard, int], list[int]]


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """One for each process: threads do not survive a fork."""
    return ThreadPoolExecutor(THREADS, thread_name_prefix="pose-shards")


def load_indexes(shards: Iterable[Shard]) -> None:
    """Fetch remote indexes side by side. A fault in one is raised again where that index is used."""

    def load(shard: Shard) -> None:
        with contextlib.suppress(*DATA_FAULTS):
            _ = shard.index

    list(_threads(os.getpid()).map(load, {shard for shard in shards if shard.by_range}))


class Download:
    """Members of one shard on their way. `get` waits for the one that it is asked for."""

    def __init__(self, shard: Shard, members: Iterable[int]) -> None:
        self._shard = shard
        self._runs: dict[int, tuple[Future[bytes], int]] = {}
        self.size = 0
        wanted = set(members)
        if not wanted:
            return
        shard.remote()
        offsets, sizes = shard.index.offsets, shard.index.sizes
        run: list[int] = []
        end = 0
        for member in sorted(wanted, key=offsets.__getitem__):
            if run and (offsets[member] - end > _WIDEST_GAP or end - offsets[run[0]] > _LONGEST_RUN):
                self._start(run, offsets[run[0]], end)
                run = []
            run.append(member)
            end = max(end, offsets[member] + sizes[member])
        self._start(run, offsets[run[0]], end)

    def _start(self, run: list[int], start: int, end: int) -> None:
        shard = self._shard
        future = _threads(os.getpid()).submit(lambda: shard.raw().read(start, end - start))
        self._runs |= dict.fromkeys(run, (future, start))
        self.size += end - start

    def get(self, member: int) -> bytes:
        future, start = self._runs[member]
        index = self._shard.index
        at = index.offsets[member] - start
        return self._shard.checked(member, future.result()[at : at + index.sizes[member]])

    def cancel(self) -> None:
        for future, _ in self._runs.values():
            future.cancel()


def wanted(members_of: MembersOf, shard: Shard, number: int) -> list[int]:
    try:
        return members_of(shard, number)
    except DATA_FAULTS:
        return []  # Making the row raises it again, where `on_bad_files` applies.


def getter(shard: Shard, members: Iterable[int]) -> Getter:
    """For these members of a shard. If it is remote, their download starts now."""
    return Download(shard, members).get if shard.by_range else shard.read


def together(requests: list[Request], members_of: MembersOf) -> dict[Shard, Getter]:
    """For the rows of one batch: start all their downloads at once."""
    load_indexes(shard for shard, _ in requests)
    members: dict[Shard, list[int]] = {}
    for shard, number in requests:
        members.setdefault(shard, []).extend(wanted(members_of, shard, number))
    return {shard: getter(shard, each) for shard, each in members.items()}


def ahead(requests: Iterable[Request], members_of: MembersOf) -> Iterator[tuple[Shard, int, Getter]]:
    """Each request, in order, with the getter of its members. The first row waits for one batch only."""
    batches = _batches(requests, members_of)
    flying: collections.deque[tuple[Shard, list[int], Download | None]] = collections.deque()
    size = allowed = 0

    def start_one() -> bool:
        nonlocal size
        if (batch := next(batches, None)) is None:
            return False
        shard, numbers, members = batch
        download = Download(shard, members) if shard.by_range else None
        flying.append((shard, numbers, download))
        size += _weight(numbers, download)
        return True

    try:
        while flying or start_one():
            shard, numbers, download = flying[0]
            for number in numbers:
                yield shard, number, download.get if download else shard.read
                if download:
                    allowed = allowed or 4 * _BATCH_BYTES
                    while size < allowed and start_one():
                        pass
            flying.popleft()
            size -= _weight(numbers, download)
            allowed = min(allowed + _BATCH_BYTES, AHEAD_BYTES)
    finally:
        for _, _, download in flying:
            if download:
                download.cancel()


def _weight(numbers: list[int], download: Download | None) -> int:
    return 256 * len(numbers) + (download.size if download else 0)


def _batches(requests: Iterable[Request], members_of: MembersOf) -> Iterator[tuple[Shard, list[int], list[int]]]:
    """A batch ends between poses where it can: in the tree layout, a pose's rows lie interleaved."""
    current: Shard | None = None
    numbers: list[int] = []
    members: list[int] = []
    size = end = 0
    for shard, number in requests:
        if current is not None and (shard is not current or len(numbers) >= 1024):
            yield current, numbers, members
            numbers, members, size = [], [], 0
        current = shard
        more = wanted(members_of, shard, number) if shard.by_range else []
        if more:
            offsets, sizes = shard.index.offsets, shard.index.sizes
            if size >= _LONGEST_RUN or (size >= _BATCH_BYTES and min(offsets[member] for member in more) >= end):
                yield shard, numbers, members
                numbers, members, size = [], [], 0
            end = max(end if size else 0, *(offsets[member] for member in more))
            size += sum(sizes[member] for member in more)
        numbers.append(number)
        members += more
    if current is not None:
        yield current, numbers, members
