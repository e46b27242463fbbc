"""The threads that wait for a server, and the fetching of many indexes at once."""

import contextlib
import functools
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from .shard import DATA_FAULTS, Shard

THREADS = 32


@functools.cache
def _pool_of(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREADS, thread_name_prefix="pose-shards")


def pool() -> ThreadPoolExecutor:
    """Each process has its own, since threads do not survive a fork."""
    return _pool_of(os.getpid())


def load_indexes(shards: Iterable[Shard]) -> None:
    """Fetch remote indexes side by side. A fault in one is raised again where that index is used."""

    def load(shard: Shard) -> None:
        with contextlib.suppress(*DATA_FAULTS):
            _ = shard.index

    remote = {shard for shard in shards if shard.by_range and not shard.has_index}
    if remote:
        list(pool().map(load, remote))
