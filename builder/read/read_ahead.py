"""Fetching the windows of a sampler ahead of a DataLoader's workers.

A DataLoader deals batches to its workers in turn, so each worker alone could only make small, scattered reads. With a
window, the sampler's process fetches long runs instead, and leaves each row in the cache's scratch folder.
"""

import collections
import contextlib
import itertools
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from ..errors import warn
from ..shards.shard import DATA_FAULTS
from ..storage.cache import Scratch
from . import fetching
from .rows.row_table import RowTable

_WINDOWS_AHEAD = 2
_MOST_UNREAD_ROWS = 4096  # A DataLoader prefetches fewer. Past this, nobody is reading the rows.

_Entries = list[tuple[Scratch, str]]  # The rows of one window in the scratch folder.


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
    for _, location, fetch in fetching.in_order(table, np.unique(window).tolist(), epoch):
        if stop.is_set():
            break
        with contextlib.suppress(*DATA_FAULTS):  # The worker that reads this row meets the fault itself.
            data = {member: fetch(*member) for member in fetching.remote_members(location)}
            uncached = fetching.remote_members(location)  # Fetching may have put some members in the cache.
            scratch, key = fetching.scratch_entry(uncached)
            if scratch is None:
                continue
            if scratch.put(key, *(data[member] for member in uncached if member in data)):
                entries.append((scratch, key))
            else:
                warn(f"Rows are fetched one batch at a time, since {scratch.folder} cannot hold a window.")
                stop.set()
    return entries
