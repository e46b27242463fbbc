"""The bytes of located rows. From a server, neighbouring ranges are merged and prefetched within a bound on memory."""

import collections
import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from ..errors import ShardError, warn
from ..rows.row_table import Location, Names, RowTable
from ..shards.shard import DATA_FAULTS, Shard
from ..storage.cache import Scratch
from .decoding import Fetch

THREADS = 32
AHEAD_BYTES = 16 << 20
_BATCH_BYTES = 1 << 20
_LONGEST_RUN = 4 << 20
_WIDEST_GAP = 4096  # Enough for the headers and the padding between neighbours.
_MOST_UNREAD_ROWS = 4096  # A DataLoader prefetches fewer. Past this, nobody is reading the rows.

Wanted = tuple[Shard, int]  # A member, by its number in its shard.
Fetched = tuple[int, Location | ShardError, Fetch]  # A row's number, its location or why it has none, and its bytes.

T = TypeVar("T")

directly: Fetch = Shard.read


@functools.cache
def _threads(process: int) -> ThreadPoolExecutor:
    """One for each process: threads do not survive a fork."""
    return ThreadPoolExecutor(THREADS, thread_name_prefix="pose-shards")


def load_indexes(shards: Iterable[Shard]) -> None:
    """Fetch remote indexes side by side. A fault in one is raised again where that index is used."""

    def load(shard: Shard) -> None:
        with contextlib.suppress(*DATA_FAULTS):
            _ = shard.index

    if remote := {shard for shard in shards if shard.by_range and not shard.has_index}:
        list(_threads(os.getpid()).map(load, remote))


class Download:
    """Members on their way. `fetch` waits for the one that it is asked for, and reads any other from its shard."""

    def __init__(self, members: Iterable[Wanted]) -> None:
        self._runs: dict[Wanted, tuple[Future[bytes], int]] = {}
        self.held: dict[Wanted, bytes] = {}
        self.size = 0
        by_shard: dict[Shard, set[int]] = {}
        for shard, member in members:
            by_shard.setdefault(shard, set()).add(member)
        for shard, wanted in by_shard.items():
            shard.remote()
            offsets, sizes = shard.index.offsets, shard.index.sizes
            run: list[int] = []
            end = 0
            for member in sorted(wanted, key=offsets.__getitem__):
                if run and (offsets[member] - end > _WIDEST_GAP or end - offsets[run[0]] > _LONGEST_RUN):
                    self._start(shard, run, offsets[run[0]], end)
                    run = []
                run.append(member)
                end = max(end, offsets[member] + sizes[member])
            self._start(shard, run, offsets[run[0]], end)

    def _start(self, shard: Shard, run: list[int], start: int, end: int) -> None:
        future = _threads(os.getpid()).submit(lambda: shard.raw().read(start, end - start))
        self._runs |= {(shard, member): (future, start) for member in run}
        self.size += end - start

    def fetch(self, shard: Shard, member: int) -> bytes:
        if (shard, member) in self.held:
            return shard.checked(member, self.held[shard, member])
        if (shard, member) not in self._runs:
            return shard.read(member)
        future, start = self._runs[shard, member]
        at = shard.index.offsets[member] - start
        return shard.fetched(member, future.result()[at : at + shard.index.sizes[member]])

    def cancel(self) -> None:
        for future, _ in self._runs.values():
            future.cancel()


def is_remote(table: RowTable) -> bool:
    return not all(each.source.store.local for each in table.sets)


def _locate(table: RowTable, number: int, epoch: int, names: Names) -> Location | ShardError:
    try:
        return table.locate(number, epoch, names)
    except DATA_FAULTS as error:
        return error  # It is raised in the row's turn, where `on_bad_files` applies.


def _remote(location: Location | ShardError) -> list[Wanted]:
    members = () if isinstance(location, ShardError) else location.members()
    return list(dict.fromkeys((shard, number) for shard, number, _ in members if shard.needs_request(number)))


def together(table: RowTable, numbers: Sequence[int], epoch: int, names: Names = None) -> list[Fetched]:
    """The rows of one batch, with all their downloads started at once."""
    if not is_remote(table):
        return list(in_order(table, numbers, epoch, names))
    load_indexes(map(table.shard_of, numbers))
    locations = [_locate(table, number, epoch, names) for number in numbers]
    wanted = list(map(_remote, locations))
    held = {member: data for members in wanted for member, data in _take(members).items()}
    download = Download(member for members in wanted for member in members if member not in held)
    download.held = held
    return [(number, location, download.fetch) for number, location in zip(numbers, locations, strict=True)]


def in_order(table: RowTable, numbers: Iterable[int], epoch: int, names: Names = None) -> Iterator[Fetched]:
    """Any number of rows, prefetched if they are remote."""
    if not is_remote(table):
        return ((number, _locate(table, number, epoch, names), directly) for number in numbers)

    def batches() -> Iterator[tuple[list[tuple[int, Location | ShardError]], list[Wanted]]]:
        for _, run in itertools.groupby(numbers, table.shard_of):
            located = ((number, _locate(table, number, epoch, names)) for number in run)
            yield from _batched((each, _remote(each[1])) for each in located)

    return ((*located, fetch) for located, fetch in _prefetched(batches()))


def members(shard: Shard, numbers: Iterable[int]) -> Iterator[tuple[int, Fetch]]:
    """Members of one shard by number, prefetched if they are remote."""
    return prefetched((number, [(shard, number)] * shard.needs_request(number)) for number in numbers)


def prefetched(items: Iterable[tuple[T, list[Wanted]]]) -> Iterator[tuple[T, Fetch]]:
    """Any items, each given with the members to fetch for it."""
    return _prefetched(_batched(items))


def _batched(items: Iterable[tuple[T, list[Wanted]]]) -> Iterator[tuple[list[T], list[Wanted]]]:
    """A batch ends between poses where it can: in the tree layout, a pose's rows are interleaved."""
    batch: list[T] = []
    wanted: list[Wanted] = []
    size = end = 0
    for item, more in items:
        offsets = [shard.index.offsets[member] for shard, member in more]
        if len(batch) >= 1024 or size >= _LONGEST_RUN or (size >= _BATCH_BYTES and min(offsets, default=end) >= end):
            yield batch, wanted
            batch, wanted, size, end = [], [], 0, 0
        end = max([end, *offsets])
        size += sum(shard.index.sizes[member] for shard, member in more)
        batch.append(item)
        wanted += more
    if batch:
        yield batch, wanted


def _prefetched(batches: Iterator[tuple[list[T], list[Wanted]]]) -> Iterator[tuple[T, Fetch]]:
    """Each item with the function that gives its members. The first item waits for one batch only."""
    flying: collections.deque[tuple[list[T], Download]] = collections.deque()
    allowed = 4 * _BATCH_BYTES
    size = 0

    def start_one() -> bool:
        nonlocal size
        if batch := next(batches, None):
            flying.append((batch[0], Download(batch[1])))
            size += 4096 * len(batch[0]) + flying[-1][1].size
        return batch is not None

    try:
        while flying or start_one():
            items, download = flying[0]
            for item in items:
                yield item, download.fetch
                while download.size and size < allowed and start_one():
                    pass
            flying.popleft()
            size -= 4096 * len(items) + download.size
            allowed = min(allowed + _BATCH_BYTES, AHEAD_BYTES)
    finally:
        for _, download in flying:
            download.cancel()


# A DataLoader deals batches to its workers in turn, so each worker alone could only make small, scattered reads. With
# a window, the sampler's process fetches long runs instead, and leaves each row in the cache's scratch folder.


def _scratch_entry(wanted: list[Wanted]) -> tuple[Scratch | None, str]:
    return wanted[0][0].store.scratch if wanted else None, " ".join(shard.content_key(n) for shard, n in wanted)


def _take(wanted: list[Wanted]) -> dict[Wanted, bytes]:
    scratch, key = _scratch_entry(wanted)
    if scratch is None or (data := scratch.get(key)) is None:
        return {}
    scratch.remove(key)
    edges = itertools.accumulate((shard.index.sizes[member] for shard, member in wanted), initial=0)
    return {member: bytes(data[a:b]) for member, (a, b) in zip(wanted, itertools.pairwise(edges), strict=True)}


def ahead_of_workers(table: RowTable, windows: Iterable[np.ndarray], epoch: int) -> Iterator[np.ndarray]:
    """Pass each window of row numbers on once its rows are here, and meanwhile fetch the next."""
    stop = threading.Event()

    def store(window: np.ndarray) -> list[tuple[Scratch, str]]:
        stored = []
        for _, location, fetch in in_order(table, np.unique(window).tolist(), epoch):
            if stop.is_set():
                break
            with contextlib.suppress(*DATA_FAULTS):  # The worker that reads this row meets the fault itself.
                data = {member: fetch(*member) for member in _remote(location)}
                scratch, key = _scratch_entry(uncached := _remote(location))
                if scratch and scratch.put(key, *(data[member] for member in uncached if member in data)):
                    stored.append((scratch, key))
                elif scratch:
                    warn(f"Rows are fetched one batch at a time, since {scratch.folder} cannot hold a window.")
                    stop.set()
        return stored

    coming: collections.deque[tuple[np.ndarray, Future[list[tuple[Scratch, str]]]]] = collections.deque()
    handed: collections.deque[list[tuple[Scratch, str]]] = collections.deque()
    windows = iter(windows)
    with ThreadPoolExecutor(1) as thread:
        try:
            while True:
                while len(coming) < 2 and (window := next(windows, None)) is not None:
                    coming.append((window, thread.submit(lambda rows: [] if stop.is_set() else store(rows), window)))
                if not coming:
                    return
                window, stored = coming.popleft()
                handed.append(stored.result())
                yield window
                while sum(map(len, handed)) - len(handed[0]) > _MOST_UNREAD_ROWS:
                    if (unread := [scratch.remove(key) for scratch, key in handed.popleft()]) and all(unread):
                        stop.set()
        finally:
            stop.set()
