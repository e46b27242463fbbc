"""A folder behind an fsspec URL, such as s3://, as a store."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import fsspec

from ..errors import MissingError, ShardError, TransferError, UsageError
from ..lazy import lazy
from . import retry
from .file import CHUNK, File
from .store import Store, tar_names

T = TypeVar("T")


@dataclass(frozen=True)
class FsspecStore(Store):
    root: str
    options: dict[str, Any] = field(default_factory=dict, repr=False, hash=False)

    def label(self, name: str = "") -> str:
        return f"{self.root}/{name}" if name else self.root

    def call(self, name: str, action: Callable[[Any, str], T], doing: str = "Reading") -> T:
        """Run `action(filesystem, path)`. fsspec keeps one filesystem for each process and thread."""
        try:
            # A listing that fsspec remembers would hide the files that another writer has added since.
            options = {"use_listings_cache": False, **self.options}
            filesystem, path = fsspec.core.url_to_fs(self.label(name), **options)
        except ImportError as error:
            extra = " Install pose-shards with the extra `s3`." if self.root.startswith("s3") else ""
            raise TransferError(f"{self.root} cannot be reached: {error}.{extra}") from None
        except ValueError as error:
            raise UsageError(f"{self.root} cannot be reached: {error}.") from None
        what = f"{doing} {self.label(name)}"
        tries = retry.Tries(what)
        while True:
            try:
                return action(filesystem, path)
            except (FileNotFoundError, NotADirectoryError):
                raise self.missing(name) from None
            except PermissionError as error:
                raise TransferError(f"{what} is refused ({error}). Check your credentials and their rights.") from None
            except ShardError:
                raise
            except OSError as error:
                retry.refuse_bad_certificate(what, error)
                tries.failed(error)
            except Exception as error:  # Each filesystem has errors of its own, and has done its own retries.
                retry.refuse_bad_certificate(what, error)
                raise TransferError(f"{what} failed: {retry.first_line(error)}") from error

    def read(self, name: str) -> bytes | None:
        try:
            return self.call(name, lambda filesystem, path: filesystem.cat_file(path))
        except MissingError:
            return None

    def open(self, name: str) -> File:
        return _FsspecFile(self, name)

    def tars(self, folder: str, deep: bool = False) -> dict[str, str]:
        def listed(filesystem: Any, path: str) -> dict[str, dict[str, Any]]:
            filesystem.invalidate_cache(path)
            infos = filesystem.find(path, detail=True).values() if deep else filesystem.ls(path, detail=True)
            return {info["name"].removeprefix(path).lstrip("/"): info for info in infos if info["type"] == "file"}

        try:
            found = self.call(folder, listed)
        except MissingError:
            return {}
        return {name: fsspec.utils.tokenize(found[name]) for name in tar_names(found)}


class _FsspecFile(File):
    def __init__(self, store: FsspecStore, name: str) -> None:
        self._store, self._name = store, name

    @lazy
    def size(self) -> int:
        def measure(filesystem: Any, path: str) -> int:
            filesystem.invalidate_cache(path)
            return int(filesystem.size(path))

        return self._store.call(self._name, measure)

    def chunks(self, start: int, end: int) -> Iterator[bytes]:
        for at in range(start, end, 8 * CHUNK):
            yield self._store.call(self._name, functools.partial(_range, at, min(at + 8 * CHUNK, end)))


def _range(start: int, end: int, filesystem: Any, path: str) -> bytes:
    data: bytes = filesystem.cat_file(path, start=start, end=end)
    if len(data) != end - start:
        raise OSError(f"asked for {end - start:,} bytes and got {len(data):,}")
    return data
