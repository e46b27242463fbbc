"""Windows of a remote set, fetched in long runs by the sampler's process and left in files for the workers.

A DataLoader deals batches to its workers in turn, so each worker alone could only make small, scattered reads, or
else fetch all of a window that the others fetch too. A row that is not in the spool is fetched as usual.
"""

import collections
import contextlib
import os
import shutil
import tempfile
import threading
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from ..errors import warn
from ..shards.shard import DATA_FAULTS, Shard
from . import fetching
from .rows import Getter

_MOST_UNREAD_ROWS = 4096  # A DataLoader reads ahead by less. Past this, nobody is reading the rows.


class Spool:
    def __init__(self, folder: str | None = None) -> None:
        self.folder = folder or os.path.join(tempfile.gettempdir(), f"pose-shards-{uuid.uuid4().hex}")
        if folder is None:
            weakref.finalize(self, _remove, self.folder, os.getpid())

    def __reduce__(self) -> tuple[type["Spool"], tuple[str]]:
        return Spool, (self.folder,)

    def _path(self, shard: Shard, members: list[int]) -> str:
        return os.path.join(self.folder, f"{shard.index.tar[:16]}-{hash(tuple(members)):x}")

    def take(self, shard: Shard, members: list[int]) -> Getter | None:
        """The getter for a row in the spool, whose file is then gone."""
        if not members:
            return None
        path = self._path(shard, members)
        try:
            with open(path, "rb") as file:
                parts = {member: file.read(shard.index.sizes[member]) for member in members}
            os.unlink(path)
        except FileNotFoundError:
            return None
        return lambda member: shard.checked(member, parts[member])

    def fill(
        self, windows: Iterable[np.ndarray], locate: Callable[[int], fetching.Request], members_of: fetching.MembersOf
    ) -> Iterator[np.ndarray]:
        """Pass each window on once its rows are here, and meanwhile fetch the next."""
        stop = threading.Event()

        def store(window: np.ndarray) -> list[str]:
            paths: list[str] = []
            for shard, number, get in fetching.ahead(map(locate, np.unique(window).tolist()), members_of):
                if stop.is_set():
                    break
                try:
                    members = members_of(shard, number)
                    data, path = b"".join(map(get, members)), self._path(shard, members)
                    with open(path + ".part", "wb") as file:
                        file.write(data)
                    os.replace(path + ".part", path)
                    paths.append(path)
                except DATA_FAULTS:
                    continue  # The worker that reads this row meets the fault itself.
                except OSError as error:
                    warn(f"Rows are fetched one batch at a time, since {self.folder} cannot hold a window: {error}.")
                    stop.set()
            return paths

        shutil.rmtree(self.folder, ignore_errors=True)
        os.makedirs(self.folder, 0o700, exist_ok=True)
        coming: collections.deque[tuple[np.ndarray, Future[list[str]] | None]] = collections.deque()
        handed: collections.deque[list[str]] = collections.deque()
        windows = iter(windows)
        with ThreadPoolExecutor(1) as thread:
            try:
                while True:
                    while len(coming) < 2 and (window := next(windows, None)) is not None:
                        coming.append((window, None if stop.is_set() else thread.submit(store, window)))
                    if not coming:
                        return
                    window, stored = coming.popleft()
                    handed.append(stored.result() if stored else [])
                    yield window
                    while sum(map(len, handed)) - len(handed[0]) > _MOST_UNREAD_ROWS:
                        if _discard(handed.popleft()):
                            stop.set()
            finally:
                stop.set()


def _discard(paths: list[str]) -> bool:
    """Remove the files that are still there, and tell whether all were."""
    removed = 0
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
            removed += 1
    return 0 < removed == len(paths)


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
