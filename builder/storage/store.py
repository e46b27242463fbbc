"""Where a set's files are stored: a local folder, or any other place that can give ranges of bytes."""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ..errors import MissingError
from ..format import tar
from ..naming.layouts import is_junk

if TYPE_CHECKING:
    from .cache import Scratch, SetCache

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


class Store(ABC):
    """A folder. Stores hold no open resource, so they pickle."""

    local = False
    cache: "SetCache | None" = None
    scratch: "Scratch | None" = None

    @abstractmethod
    def label(self, name: str = "") -> str:
        """How a message names a file."""

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """A small file, or None if it is not there."""

    @abstractmethod
    def open(self, name: str) -> File: ...

    @abstractmethod
    def tars(self, folder: str, deep: bool = False) -> dict[str, str]:
        """The tars in a folder ("" or "name/"), and if `deep` below it, each with a stamp that changes with the tar."""

    def stamp(self, name: str) -> str:
        folder, slash, base = name.rpartition("/")
        if (stamp := self.tars(folder + slash).get(base)) is None:
            raise self.missing(name)
        return stamp

    def missing(self, name: str) -> MissingError:
        return MissingError(f"{self.label(name)} is missing. Download or copy it again.")


def tar_names(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.lower().endswith(tar.SUFFIXES) and not is_junk(name)]
