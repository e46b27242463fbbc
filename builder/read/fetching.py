"""The bytes of located rows. From a server, neighbouring ranges are merged and prefetched within a bound on memory."""

import collections
import contextlib
import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from ..errors import ShardError, warn
from ..shards.prefetch_pool import load_indexes, pool
from ..shards.shard import DATA_FAULTS, Shard
from ..storage.cache import Scratch
from .rows.columns import Fetch, Location
from .rows.row_table import Names, RowTable

AHEAD_BYTES = 16 << 20
_BATCH_BYTES = 1 << 20
_BATCH_ITEMS = 1024
_ITEM_BYTES = 4096  # What an item is taken to cost besides its members, so that empty rows are bounded too.
_LONGEST_RUN = 4 << 20
_WIDEST_GAP = 4096  # This is enough for the headers and the padding between neighbours.

Wanted = tuple[Shard, int]  # A member, by its number in its shard.
Fetched = tuple[int, Location | ShardError, Fetch]  # A row's number, its location or why it has none, and its bytes.

T = TypeVar("T")

directly: Fetch = Shard.read

_WINDOWS_AHEAD = 2
_FRAMES_AHEAD = 64
_MOST_UNREAD_ROWS = 4096  # A DataLoader prefetches fewer. Past this, nobody is reading the rows.

_Entries = list[tuple[Scratch, str]]  # The rows of one window in the scratch folder.


class Download:
    """Members on their way. `fetch` waits for the one that it is asked for, and reads any other from its shard.

    `arrived` has members whose bytes are here already.
    """

    def __init__(self, members: Iterable[Wanted], arrived: Mapping[Wanted, bytes] | None = None) -> None:
        self._arrived = arrived or {}
        self._requests: dict[
            Wanted, tuple[Future[bytes], int]
        ] = {}  # For each member, its range and where that starts.
        self.size = 0
        by_shard: dict[Shard, set[int]] = {}
        for shard, member in members:
            if (shard, member) not in self._arrived:
                by_shard.setdefault(shard, set()).add(member)
        for shard, wanted in by_shard.items():
            shard.remote()  # Make the handle here, so that the threads share one.
            for run, start, end in _runs(shard, wanted):
                self._request(shard, run, start, end)

    def _request(self, shard: Shard, run: list[int], start: int, end: int) -> None:
        future = pool().submit(shard.read_range, start, end - start)
        self._requests |= {(shard, member): (future, start) for member in run}
        self.size += end - start

    def fetch(self, shard: Shard, member: int) -> bytes:
        if (shard, member) in self._arrived:
            return shard.checked(member, self._arrived[shard, member])
        if (shard, member) not in self._requests:
            return shard.read(member)
        future, start = self._requests[shard, member]
        offset = shard.index.offsets[member] - start
        return shard.fetched(member, future.result()[offset : offset + shard.index.sizes[member]])

    def cancel(self) -> None:
        for future, _ in self._requests.values():
            future.cancel()


def _runs(shard: Shard, members: Iterable[int]) -> Iterator[tuple[list[int], int, int]]:
    """Groups of members that lie close enough for one request, each with its start and its end in the tar."""
    offsets, sizes = shard.index.offsets, shard.index.sizes
    run: list[int] = []
    end = 0
    for member in sorted(members, key=offsets.__getitem__):
        if run and (offsets[member] - end > _WIDEST_GAP or end - offsets[run[0]] > _LONGEST_RUN):
            yield run, offsets[run[0]], end
            run = []
        run.append(member)
        end = max(end, offsets[member] + sizes[member])
    yield run, offsets[run[0]], end


def is_remote(table: RowTable) -> bool:
    return not all(stored.source.store.local for stored in table.sets)


def _locate(table: RowTable, number: int, epoch: int, names: Names) -> Location | ShardError:
    try:
        return table.locate(number, epoch, names)
    except DATA_FAULTS as error:
        return error  # It is raised in the row's turn, where `on_bad_files` applies.


def remote_members(location: Location | ShardError) -> list[Wanted]:
    """The members of a row that need a request, each once."""
    if isinstance(location, ShardError):
        return []
    return list(
        dict.fromkeys((shard, number) for shard, number, _ in location.members() if shard.needs_request(number))
    )


def _prefetch_frames(location: Location | ShardError) -> None:
    if not isinstance(location, ShardError):
        for shard, number, _ in location.members():
            shard.prefetch(number)


def _with_frames_ahead(rows: Iterable[Fetched]) -> Iterator[Fetched]:
    waiting: collections.deque[Fetched] = collections.deque()
    for count, row in enumerate(rows):
        _prefetch_frames(row[1])
        waiting.append(row)
        # The lead grows as the caller reads on, so that a look at one row stays cheap.
        if len(waiting) > min(count // 2, _FRAMES_AHEAD):
            yield waiting.popleft()
    yield from waiting


def together(table: RowTable, numbers: Sequence[int], epoch: int, names: Names = None) -> list[Fetched]:
    """The rows of one batch, with all their downloads started at once."""
    if not is_remote(table):
        return list(in_order(table, numbers, epoch, names))
    load_indexes(map(table.shard_of, numbers))
    locations = [_locate(table, number, epoch, names) for number in numbers]
    wanted: list[Wanted] = []
    arrived: dict[Wanted, bytes] = {}
    for location in locations:
        _prefetch_frames(location)
        of_row = remote_members(location)
        wanted += of_row
        arrived |= _take_from_scratch(of_row)
    download = Download(wanted, arrived)
    return [(number, location, download.fetch) for number, location in zip(numbers, locations, strict=True)]


def in_order(table: RowTable, numbers: Iterable[int], epoch: int, names: Names = None) -> Iterator[Fetched]:
    """Any number of rows, prefetched if they are remote."""
    if not is_remote(table):
        return ((number, _locate(table, number, epoch, names), directly) for number in numbers)

    def with_members(number: int) -> tuple[tuple[int, Location | ShardError], list[Wanted]]:
        location = _locate(table, number, epoch, names)
        return (number, location), remote_members(location)

    runs = (run for _, run in itertools.groupby(numbers, table.shard_of))
    batches = itertools.chain.from_iterable(_batched(map(with_members, run)) for run in runs)
    rows = ((number, location, fetch) for (number, location), fetch in _prefetched(batches))
    return _with_frames_ahead(rows) if table.has_takes else rows


def members(shard: Shard, numbers: Iterable[int]) -> Iterator[tuple[int, Fetch]]:
    """Members of one shard by number, prefetched if they are remote."""
    return prefetched((number, [(shard, number)] if shard.needs_request(number) else []) for number in numbers)


def prefetched(items: Iterable[tuple[T, list[Wanted]]]) -> Iterator[tuple[T, Fetch]]:
    """Any items, each given with the members to fetch for it."""
    return _prefetched(_batched(items))


def _batched(items: Iterable[tuple[T, list[Wanted]]]) -> Iterator[tuple[list[T], list[Wanted]]]:
    """A batch ends between poses where it can: in the tree layout, a pose's rows are interleaved."""
    batch: list[T] = []
    wanted: list[Wanted] = []
    size = last_offset = 0
    for item, of_item in items:
        offsets = [shard.index.offsets[member] for shard, member in of_item]
        between_poses = min(offsets, default=last_offset) >= last_offset
        if len(batch) >= _BATCH_ITEMS or size >= _LONGEST_RUN or (size >= _BATCH_BYTES and between_poses):
            yield batch, wanted
            batch, wanted = [], []
            size = last_offset = 0
        last_offset = max([last_offset, *offsets])
        size += sum(shard.index.sizes[member] for shard, member in of_item)
        batch.append(item)
        wanted += of_item
    if batch:
        yield batch, wanted


def _prefetched(batches: Iterator[tuple[list[T], list[Wanted]]]) -> Iterator[tuple[T, Fetch]]:
    """Each item with the function that gives its members. The first item waits for one batch only."""
    in_flight: collections.deque[tuple[list[T], Download]] = collections.deque()
    allowed_bytes = 4 * _BATCH_BYTES  # It grows as the caller reads on, so that a look at one row stays cheap.
    held_bytes = 0

    def start_next() -> bool:
        nonlocal held_bytes
        batch = next(batches, None)
        if batch is None:
            return False
        items, wanted = batch
        download = Download(wanted)
        in_flight.append((items, download))
        held_bytes += _ITEM_BYTES * len(items) + download.size
        return True

    try:
        while in_flight or start_next():
            items, download = in_flight[0]
            for item in items:
                yield item, download.fetch
                while download.size and held_bytes < allowed_bytes:
                    if not start_next():
                        break
            in_flight.popleft()
            held_bytes -= _ITEM_BYTES * len(items) + download.size
            allowed_bytes = min(allowed_bytes + _BATCH_BYTES, AHEAD_BYTES)
    finally:
        for _, download in in_flight:
            download.cancel()


def scratch_entry(wanted: list[Wanted]) -> tuple[Scratch | None, str]:
    """Where `read_ahead` leaves the members of one row for a worker, and under which key."""
    if not wanted:
        return None, ""
    first_shard, _ = wanted[0]
    return first_shard.store.scratch, " ".join(shard.content_key(member) for shard, member in wanted)


def _take_from_scratch(wanted: list[Wanted]) -> dict[Wanted, bytes]:
    scratch, key = scratch_entry(wanted)
    data = None if scratch is None else scratch.get(key)
    if scratch is None or data is None:
        return {}
    scratch.remove(key)
    edges = itertools.accumulate((shard.index.sizes[member] for shard, member in wanted), initial=0)
    spans = itertools.pairwise(edges)
    return {member: bytes(data[start:end]) for member, (start, end) in zip(wanted, spans, strict=True)}


def ahead_of_workers(table: RowTable, windows: Iterable[np.ndarray], epoch: int) -> Iterator[np.ndarray]:
    """Pass each window of row numbers on once its rows are here, and meanwhile fetch the next."""
    stop = threading.Event()
    coming: collections.deque[tuple[np.ndarray, Future[_Entries]]] = collections.deque()
    handed_out: collections.deque[_Entries] = collections.deque()
    windows = iter(windows)
    with ThreadPoolExecutor(1) as thread:
        try:
            while True:
                for window in itertools.islice(windows, _WINDOWS_AHEAD - len(coming)):
                    coming.append((window, thread.submit(_store, table, window, epoch, stop)))
                if not coming:
                    return
                window, entries = coming.popleft()
                handed_out.append(entries.result())
                yield window
                while sum(map(len, handed_out)) - len(handed_out[0]) > _MOST_UNREAD_ROWS:
                    was_unread = [scratch.remove(key) for scratch, key in handed_out.popleft()]
                    if was_unread and all(was_unread):
                        stop.set()
        finally:
            stop.set()


def _store(table: RowTable, window: np.ndarray, epoch: int, stop: threading.Event) -> _Entries:
    entries: _Entries = []
    if stop.is_set():
        return entries
    for _, location, fetch in in_order(table, np.unique(window).tolist(), epoch):
        if stop.is_set():
            break
        with contextlib.suppress(*DATA_FAULTS):  # The worker that reads this row meets the fault itself.
            data = {member: fetch(*member) for member in remote_members(location)}
            uncached = remote_members(location)  # Fetching may have put some members in the cache.
            scratch, key = scratch_entry(uncached)
            if scratch is None:
                continue
            if scratch.put(key, *(data[member] for member in uncached if member in data)):
                entries.append((scratch, key))
            else:
                warn(f"Rows are fetched one batch at a time, since {scratch.folder} cannot hold a window.")
                stop.set()
    return entries
