"""A folder behind an fsspec URL as a store, and a prefix in an S3 bucket as one that can also be written to."""

import datetime
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import fsspec

from ..errors import MissingError, ShardError, TransferError, UsageError
from ..lazy import lazy
from . import retry
from .address import without_passwords
from .file import CHUNK, File
from .store import Store, is_optional, tar_names

T = TypeVar("T")

_ONE_PART = 1 << 40  # An upload in several parts would ignore If-Match.
_FAILED_CONDITION = (409, 412)  # S3 answers the first when two conditional writes meet.
_NOT_IMPLEMENTED = 501
LARGEST_COPY = 5 << 30


@dataclass(frozen=True)
class FsspecStore(Store):
    root: str = field(repr=False)
    options: dict[str, Any] = field(default_factory=dict, repr=False, hash=False)

    def label(self, name: str = "") -> str:
        return without_passwords(self._url(name))

    @property
    def _default_options(self) -> dict[str, Any]:
        """To read a file in parallel parts, s3fs would first ask for the size of each small one."""
        return {"max_concurrency": 1} if self.root.startswith("s3") else {}

    def _url(self, name: str) -> str:
        return f"{self.root}/{name}" if name else self.root

    def call(self, name: str, action: Callable[[Any, str], T], doing: str = "Reading") -> T:
        """Run `action(filesystem, path)`. fsspec keeps one filesystem for each process and thread."""
        try:
            # A listing that fsspec remembers would hide the files that another writer has added since.
            options = {"use_listings_cache": False, **self._default_options, **self.options}
            filesystem, path = fsspec.core.url_to_fs(self._url(name), **options)
        except ImportError as error:
            extra = " Install pose-shards with the extra `s3`." if self.root.startswith("s3") else ""
            raise TransferError(f"{self.label()} cannot be reached: {error}.{extra}") from None
        except ValueError as error:
            raise UsageError(f"{self.label()} cannot be reached: {error}.") from None
        what = f"{doing} {self.label(name)}"

        def once() -> T:
            try:
                return action(filesystem, path)
            except (FileNotFoundError, NotADirectoryError):
                raise self.missing(name) from None
            except PermissionError as error:
                raise TransferError(f"{what} is refused ({error}). Check your credentials and their rights.") from None
            except ShardError:
                raise
            except OSError as error:
                raise retry.Transient(error) from error
            except Exception as error:  # Each filesystem has errors of its own, and has done its own retries.
                retry.refuse_bad_certificate(what, error)
                raise TransferError(f"{what} failed: {retry.first_line(error)}") from error

        return retry.call(what, once)

    def read(self, name: str) -> bytes | None:
        def read(filesystem: Any, path: str) -> bytes | None:
            try:
                return bytes(filesystem.cat_file(path))
            except PermissionError:
                if is_optional(name):
                    return None
                raise

        try:
            return self.call(name, read)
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


class StoredObject(NamedTuple):
    size: int
    written: datetime.datetime


class BucketStore(FsspecStore):
    @property
    def _default_options(self) -> dict[str, Any]:
        return {}  # Large tars are uploaded in parallel parts.

    def read_with_etag(self, name: str) -> tuple[bytes | None, str | None]:
        """The ETag is asked for first. If the file changes in between, a write on that condition fails, as it must."""

        def read(filesystem: Any, path: str) -> tuple[bytes, str]:
            filesystem.invalidate_cache(path)
            etag = filesystem.info(path)["ETag"]
            return filesystem.cat_file(path), etag

        try:
            return self.call(name, read)
        except MissingError:
            return None, None

    def size(self, name: str) -> int | None:
        try:
            return self.open(name).size
        except MissingError:
            return None

    def listing(self, folder: str) -> dict[str, StoredObject]:
        """Return each file in and below a folder, by its path in the store."""

        def listed(filesystem: Any, path: str) -> dict[str, StoredObject]:
            filesystem.invalidate_cache()
            prefix = path.rstrip("/") + "/"
            return {
                folder + name.removeprefix(prefix): StoredObject(info["size"], info["LastModified"])
                for name, info in filesystem.find(prefix, detail=True).items()
            }

        try:
            return self.call(folder, listed, "Listing")
        except MissingError:
            return {}

    def write(self, name: str, source: str | bytes) -> None:
        """`source` is a local path, or the content."""
        if isinstance(source, bytes):
            self.call(name, lambda filesystem, path: filesystem.pipe_file(path, source), "Writing")
        else:
            self.call(name, lambda filesystem, path: filesystem.put_file(source, path), "Writing")

    def write_if(self, name: str, data: bytes, etag: str | None) -> bool:
        """Write a file if it still has this ETag, or with None, if it is not there. Returns whether it was written."""
        condition = {"IfNoneMatch": "*"} if etag is None else {"IfMatch": etag}

        def write(filesystem: Any, path: str) -> bool:
            try:
                filesystem.pipe_file(path, data, chunksize=_ONE_PART, **condition)
            except FileNotFoundError:
                if etag is None:
                    raise MissingError(f"The bucket of {self.label()} does not exist. Make it first.") from None
                return False
            except OSError as error:
                if _status(error) == _NOT_IMPLEMENTED:
                    raise TransferError(
                        f"The store of {self.label()} has no conditional writes, so two writers could lose each "
                        "other's poses. Nothing was written. Pack into a folder, and copy that."
                    ) from None
                if isinstance(error, FileExistsError) or _status(error) in _FAILED_CONDITION:
                    return False
                raise
            return True

        return self.call(name, write, "Writing")

    def copy(self, name: str, new_name: str) -> None:
        """Copy a file of up to `LARGEST_COPY` bytes. A copy onto itself gives a file the present time.

        s3fs would copy a large one in parts, which the gateway of the Hub's buckets cannot do.
        """

        def copy(filesystem: Any, path: str) -> None:
            bucket, key, _ = filesystem.split_path(path)
            _, new_key, _ = filesystem.split_path(self._url(new_name))
            source = {"Bucket": bucket, "Key": key}
            filesystem.call_s3(
                "copy_object", Bucket=bucket, Key=new_key, CopySource=source, MetadataDirective="REPLACE"
            )

        self.call(name, copy, "Copying")

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            self.call(name, lambda filesystem, path: filesystem.rm_file(path), "Deleting")


def _status(error: OSError) -> int | None:
    """The HTTP status behind an error of s3fs, which has botocore's as its cause."""
    response = getattr(error.__cause__, "response", None) or {}
    status: int | None = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status
