"""An open file that gives ranges of bytes, wherever it is stored."""

import hashlib
import io
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

CHUNK = 1 << 20


class File(ABC):
    """An open file that many threads may read at once."""

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def chunks(self, start: int, end: int) -> Iterator[bytes]: ...

    def read(self, offset: int, size: int) -> bytes:
        return b"".join(self.chunks(offset, offset + size))

    def sha256(self) -> str:
        digest = hashlib.sha256()
        for chunk in self.chunks(0, self.size):
            digest.update(chunk)
        return digest.hexdigest()

    def stream(self) -> io.BufferedReader:
        return as_stream(self.chunks(0, self.size))


def as_stream(chunks: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Chunks(chunks), CHUNK)


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
