"""The local file system: reads, durable writes and locks. Every call that differs between systems is here."""

import contextlib
import fcntl
import glob
import io
import os
import resource
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .. import limits
from ..errors import ConflictError, MissingError, UsageError, WriteError
from .store import CHUNK, File, Store, tar_names

PathLike = str | os.PathLike[str]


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

    def tars(self, folder: str, deep: bool = False) -> dict[str, str]:
        pattern = "**/*" if deep else "*"
        names = tar_names(
            path.replace(os.sep, "/") for path in glob.iglob(pattern, root_dir=self.label(folder), recursive=deep)
        )
        return {name: self.stamp(folder + name) for name in names if not os.path.isdir(self.label(folder + name))}

    def stamp(self, name: str) -> str:
        try:
            return _stamp(os.stat(self.label(name)))
        except FileNotFoundError:
            raise self.missing(name) from None


def read_file(path: str | os.PathLike[str]) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            size = os.fstat(descriptor).st_size
            limits.check_member(str(path), size)
            data = os.read(descriptor, size + 1)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise MissingError(f"{path} cannot be read: {error.strerror}.") from None
    if len(data) != size:
        raise ConflictError(f"{path} changed while it was being read. Wait until it is written, and run again.")
    return data


def local_folder(path: PathLike) -> str:
    if "://" in os.fspath(path):
        raise UsageError(f"{path} is no local folder. Write to a folder, and then publish or copy it.")
    folder = os.path.abspath(os.path.expanduser(path))
    if os.path.lexists(folder) and not os.path.isdir(folder):
        raise UsageError(f"{path} is a file, and a folder is needed.")
    return folder


def open_file_limit() -> int:
    """How many tars a process may keep open."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return min(limit // 4, 4096) if limit > 0 else 4096


@contextlib.contextmanager
def writing(path: str) -> Iterator[None]:
    """Turn the system's refusals, such as a full disk, into a WriteError."""
    try:
        yield
    except OSError as error:
        raise WriteError(
            f"Writing to {path} failed: {error.strerror or error}. The existing shards are intact. Fix the cause and "
            f"run the command again."
        ) from error


def write_synced(path: str, data: bytes) -> None:
    with open(path, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def replace(path: str, data: bytes, staging: str) -> None:
    """Give a file this content in one step. A file that has it already is not touched."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        if file.read() == data:
            return
    staged = os.path.join(staging, os.path.basename(path))
    write_synced(staged, data)
    os.replace(staged, path)


def sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked(path: str, wait: bool = True) -> Iterator[None]:
    """Hold a lock that ends with the process, and leave no file behind. Without `wait`, raises BlockingIOError."""
    while True:
        with open(path, "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            try:
                if not os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                    continue  # The holder before us removed this file, and somebody has made the next.
            except FileNotFoundError:
                continue
            owner = os.getpid()
            try:
                yield
            finally:
                if os.getpid() == owner:
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(path)
                    fcntl.flock(file, fcntl.LOCK_UN)  # Forked children have the file open too.
            return


def is_running(process: int) -> bool:
    """Whether a process of this machine exists. Windows cannot be asked this way, but has no node-local locks."""
    if os.name != "posix":
        return False
    try:
        os.kill(process, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True
