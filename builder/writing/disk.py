"""Durable writes and locks on a local or shared file system."""

import contextlib
import fcntl
import os
from collections.abc import Iterator

from ..errors import WriteError


@contextlib.contextmanager
def writing(path: str) -> Iterator[None]:
    """Turn the system's refusals, such as a full disk, into a WriteError."""
    try:
        yield
    except OSError as error:
        raise WriteError(
            f"Writing to {path} failed: {error.strerror or error}. What was there is whole. Mend that and run again."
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
