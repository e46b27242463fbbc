"""How a writer knows that a version of a local set is still open: its readers hold a shared lock on its manifest.

Such a lock needs no write access, and ends with the last process that has it. Where the system has none, as on Windows,
no version counts as open.
"""

import contextlib
import os
import weakref
from collections.abc import Sequence

from .local import LocalFile, open_file_limit

try:
    import fcntl
except ImportError:
    fcntl = None  # type: ignore[assignment]

FileMark = tuple[int, int, int]  # Device, inode and time of the last write.

_held: weakref.WeakValueDictionary[FileMark, LocalFile] = weakref.WeakValueDictionary()


class Lease:
    """A shared lock on the first of some files that exists. It lasts for as long as this object does."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._paths = paths
        self._marks = [_mark(path) for path in paths]
        self._file: LocalFile | None = None
        self.path: str | None = None  # The file that is locked.
        for path, mark in zip(paths, self._marks, strict=True):
            if mark is not None:
                self.path = path
                self._file = _held.get(mark) or _lock_shared(path)
                break

    def is_current(self) -> bool:
        """Whether none of the files has been made, replaced or removed since the lease was taken."""
        return self._marks == [_mark(path) for path in self._paths]

    def __getstate__(self) -> dict[str, object]:
        """A copy in a worker process relies on the lock of the process that it came from."""
        return vars(self) | {"_file": None}


def _mark(path: str | int) -> FileMark | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_mtime_ns


def _lock_shared(path: str) -> LocalFile | None:
    # A process that opens thousands of sets must keep most of its descriptors for their tars.
    if fcntl is None or len(_held) >= open_file_limit() // 2:
        return None
    with contextlib.suppress(OSError):
        file = LocalFile.open(path)
        fcntl.flock(file.descriptor, fcntl.LOCK_SH)
        if mark := _mark(file.descriptor):
            _held[mark] = file
        return file
    return None


def is_leased(path: str) -> bool:
    """Whether any process holds a lease on this file, under any of its names."""
    if fcntl is None:
        return False
    try:
        # On NFS, only a file that is open for writing can be locked exclusively.
        with open(path, "r+b" if os.access(path, os.W_OK) else "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
