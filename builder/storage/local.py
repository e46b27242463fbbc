"""The local file system: reads at an offset, and writes that survive a crash."""

import contextlib
import errno
import io
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .. import limits
from ..errors import ConflictError, UsageError, WriteError, unreadable
from .file import CHUNK, File

PathLike = str | os.PathLike[str]

_BINARY = getattr(os, "O_BINARY", 0)  # Without it, Windows translates line ends.
_seeking = threading.Lock()


def _seek_and_read(descriptor: int, size: int, offset: int) -> bytes:
    """For Windows, where only threads can share a position, since it has no fork."""
    with _seeking:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.read(descriptor, size)


pread = getattr(os, "pread", _seek_and_read)


class LocalFile(File):
    """Owns a descriptor, and closes it when the last thread lets go. `pread` shares no position, even after a fork."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    def open(cls, path: PathLike) -> "LocalFile":
        return cls(os.open(path, os.O_RDONLY | _BINARY))

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.descriptor)

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    @property
    def etag(self) -> str:
        return etag_of(os.fstat(self.descriptor))

    def read(self, offset: int, size: int) -> bytes:
        return pread(self.descriptor, size, offset)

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
        if whence == os.SEEK_END:
            offset += self._file.size
        elif whence == os.SEEK_CUR:
            offset += self._position
        self._position = offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def etag_of(status: os.stat_result) -> str:
    return f"{status.st_size}-{status.st_mtime_ns}"


def read_if_present(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None
    except OSError as error:
        raise unreadable(f"{path} cannot be read: {error.strerror}.", error) from None


def read_file(path: str | os.PathLike[str]) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY | _BINARY)
        try:
            size = os.fstat(descriptor).st_size
            limits.check_member(str(path), size)
            data = os.read(descriptor, size + 1)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise unreadable(f"{path} cannot be read: {error.strerror}.", error) from None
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
    try:
        import resource
    except ImportError:
        return 128  # Windows has no such module. Its C library allows 8,192 descriptors.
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


def create(path: str) -> io.BufferedWriter:
    """Open a new file for writing. What had that name is removed first, so a link there is never followed."""
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    return open(path, "xb")


def write_inside(path: str, data: bytes, root: str, replace: bool) -> None:
    """Write a file of an export, never outside `root`. One that is there must be the same, unless `replace`."""
    real = os.path.realpath(root)
    if os.path.commonpath([real, os.path.realpath(path)]) != real:
        raise ConflictError(f"{path} leads through a link to a place outside {root}. Remove the link.")
    with writing(path):
        if os.path.lexists(path) and not replace:
            with open(path, "rb") as file:
                if file.read() == data:
                    return
            raise ConflictError(f"{path} exists with other content. Use an empty folder, or pass --replace.")
        os.makedirs(os.path.dirname(path), exist_ok=True)
        # A file that a kill cut short must not pass for a whole one.
        part = os.path.join(os.path.dirname(path), f"._{os.getpid()}.part")
        with create(part) as out:
            out.write(data)
        os.replace(part, path)


def sync_folder(path: str) -> None:
    if not hasattr(os, "O_DIRECTORY"):
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def link(path: str, new_path: str) -> None:
    """Give a file a second name. If `path` is a symbolic link, the new name leads to its target."""
    real = os.path.realpath(path)
    try:
        os.link(real, new_path)
    except OSError as error:
        if error.errno != errno.EXDEV or not os.path.islink(path):
            raise
        os.symlink(real, new_path)  # We replace only the link, and never its target on the other disk.


@contextlib.contextmanager
def holding_ctrl_c() -> Iterator[None]:
    """Ctrl-C waits until the block ends, and never reaches a process that starts in it. Windows cannot do that."""
    mask = getattr(signal, "pthread_sigmask", lambda *_: None)
    before = mask(getattr(signal, "SIG_BLOCK", 0), {signal.SIGINT})
    try:
        yield
    finally:
        mask(getattr(signal, "SIG_SETMASK", 0), before)
