"""What a process keeps of one set's takes between two rows: decoders, parsed files, and ranges from a server."""

import collections
import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from ..codecs.video.decoders import Decoders

T = TypeVar("T")
_MOST_BYTES_ON_DISK = 1 << 30


class Recent:
    """The values that were last asked for. Each is loaded once, also if several threads ask at the same time."""

    def __init__(self, most_bytes: int, most_values: int) -> None:
        self._most_bytes, self._most_values = most_bytes, most_values
        self._lock = threading.Lock()
        self._values: collections.OrderedDict[Hashable, tuple[Future[Any], int]] = collections.OrderedDict()
        self._bytes = 0

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values

    def get(self, key: Hashable, size: int, load: Callable[[], T]) -> T:
        with self._lock:
            is_new = key not in self._values
            if is_new:
                self._values[key] = Future(), size
                self._bytes += size
            self._values.move_to_end(key)
            future = self._values[key][0]
            while len(self._values) > 1 and (self._bytes > self._most_bytes or len(self._values) > self._most_values):
                self._bytes -= self._values.popitem(last=False)[1][1]
        if is_new:
            try:
                future.set_result(load())
            except BaseException as error:
                with self._lock:
                    self._bytes -= self._values.pop(key, (None, 0))[1]
                future.set_exception(error)
        value: T = future.result()
        return value


class Kept(NamedTuple):
    decoders: Decoders
    files: Recent
    tables: Recent
    ranges: Recent


class FrameMemory:
    """Each process has its own, since neither a lock nor a download survives a fork."""

    def __init__(self) -> None:
        self._by_process: dict[int, Kept] = {}
        self._bytes_on_disk = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return FrameMemory, ()

    def clear(self) -> None:
        self._by_process = {}

    def admits_to_disk(self, size: int) -> bool:
        self._bytes_on_disk += size
        return self._bytes_on_disk <= _MOST_BYTES_ON_DISK

    @property
    def kept(self) -> Kept:
        kept = self._by_process.get(os.getpid())
        if kept is None:
            kept = Kept(Decoders(), Recent(256 << 20, 1 << 16), Recent(64 << 20, 256), Recent(256 << 20, 256))
            self._by_process = {os.getpid(): kept}
        return kept
