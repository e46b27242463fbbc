"""Where a set's files lie: a local folder, or any other place that can give ranges of bytes."""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import MissingError
from ..formats import tar
from .names import is_junk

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
        return io.BufferedReader(_Chunks(self.chunks(0, self.size)), CHUNK)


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


class LocalFile(File):
    """Owns a descriptor, and closes it when the last thread lets go. `pread` shares no position, even after a fork."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.descriptor)

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    @property
    def stamp(self) -> str:
        return _stamp(os.fstat(self.descriptor))

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self.descriptor, size, offset)

    def chunks(self, start: int, end: int) -> Iterator[bytes]:
        return (self.read(at, min(CHUNK, end - at)) for at in range(start, end, CHUNK))

    def stream(self) -> io.BufferedReader:
        return io.BufferedReader(_Positioned(self))


class _Positioned(io.RawIOBase):
    def __init__(self, file: LocalFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (self._file.size if whence == 2 else self._position if whence else 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._file.descriptor, [buffer], self._position)
        self._position += count
        return count


def _stamp(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"


class Store(ABC):
    """A folder. Stores hold no open resource, so they pickle."""

    local = False

    @abstractmethod
    def label(self, name: str = "") -> str:
        """How a message names a file."""

    @abstractmethod
    def read(self, name: str) -> bytes | None:
        """A small file, or None if it is not there."""

    @abstractmethod
    def open(self, name: str) -> File: ...

    @abstractmethod
    def tars(self, folder: str) -> dict[str, str]:
        """The tars directly in a folder ("" or "name/"), each with a stamp that changes when the tar does."""

    def stamp(self, name: str) -> str:
        folder, slash, base = name.rpartition("/")
        if (stamp := self.tars(folder + slash).get(base)) is None:
            raise self.missing(name)
        return stamp

    def missing(self, name: str) -> MissingError:
        return MissingError(f"{self.label(name)} is missing. Download or copy it again.")


def tar_names(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.lower().endswith(tar.SUFFIXES) and not is_junk(name)]


@dataclass(frozen=True)
class LocalStore(Store):
    root: str
    local = True

    def label(self, name: str = "") -> str:
        return os.path.join(self.root, name) if name else self.root

    def read(self, name: str) -> bytes | None:
        try:
            with open(self.label(name), "rb") as file:
                return file.read()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None
        except OSError as error:
            raise MissingError(f"{self.label(name)} cannot be read: {error.strerror}.") from None

    def open(self, name: str) -> LocalFile:
        try:
            return LocalFile(os.open(self.label(name), os.O_RDONLY))
        except FileNotFoundError:
            raise self.missing(name) from None
        except OSError as error:
            raise MissingError(f"{self.label(name)} cannot be opened: {error.strerror}.") from None

    def tars(self, folder: str) -> dict[str, str]:
        names = tar_names(os.listdir(self.label(folder))) if os.path.isdir(self.label(folder)) else []
        return {name: self.stamp(folder + name) for name in names if not os.path.isdir(self.label(folder + name))}

    def stamp(self, name: str) -> str:
        try:
            return _stamp(os.stat(self.label(name)))
        except FileNotFoundError:
            raise self.missing(name) from None
