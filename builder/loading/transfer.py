"""The bytes of a whole remote tar, fetched a little ahead of the one who reads them."""

import queue
import threading
from collections.abc import Iterator

from ..shards.shard import Shard

CHUNK_BYTES = 1 << 18
_CHUNKS_AHEAD = 24


class Transfer:
    """Fetches on a thread what follows `head`. Once all has arrived and is being read, the transfer `then` starts."""

    def __init__(self, shard: Shard, head: list[bytes], then: "Transfer | None") -> None:
        self._shard = shard
        self._head = head
        self._then = then
        self._queue: queue.Queue[bytes | BaseException | None] = queue.Queue(_CHUNKS_AHEAD)
        self._started = threading.Lock()  # Whoever takes it first starts the thread.
        self._is_being_read = threading.Event()
        self._stopped = False

    def _start(self) -> None:
        if self._started.acquire(blocking=False):
            threading.Thread(target=self._run, name="pose-shards transfer", daemon=True).start()

    def _run(self) -> None:
        try:
            for chunk in chunks_of(self._shard, sum(map(len, self._head))):
                if self._stopped:
                    return
                self._queue.put(chunk)
            self._queue.put(None)
        except BaseException as error:
            self._queue.put(error)
        self._is_being_read.wait()
        if self._then and not self._stopped:
            self._then._start()

    def __iter__(self) -> Iterator[bytes]:
        self._start()
        self._is_being_read.set()
        yield from self._head
        for chunk in iter(self._queue.get, None):
            if isinstance(chunk, BaseException):
                raise chunk
            yield chunk

    def stop(self) -> None:
        self._stopped = True
        self._is_being_read.set()
        while not self._queue.empty():
            self._queue.get_nowait()


def chunks_of(shard: Shard, start: int) -> Iterator[bytes]:
    file = shard.raw()
    for chunk in file.chunks(start, file.size):
        for offset in range(0, len(chunk), CHUNK_BYTES):
            yield chunk[offset : offset + CHUNK_BYTES]
