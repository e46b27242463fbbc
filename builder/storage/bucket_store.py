"""A prefix in an S3 bucket, with the writes that a target needs, through s3fs."""

import datetime
from collections.abc import Sequence
from typing import Any

from ..errors import MissingError, TransferError
from .fsspec_store import FsspecStore

_ONE_PART = 1 << 40  # An upload in several parts would ignore If-Match.
_FAILED_CONDITION = (409, 412)  # S3 answers the first when two conditional writes meet.
_NOT_IMPLEMENTED = 501
_LARGEST_SINGLE_COPY = 5 << 30


class BucketStore(FsspecStore):
    def read_with_etag(self, name: str) -> tuple[bytes | None, str | None]:
        def read(filesystem: Any, path: str) -> tuple[bytes, str]:
            filesystem.invalidate_cache(path)
            # s3fs asks for the bytes on the condition of this ETag, so the two belong together.
            with filesystem.open(path, "rb", cache_type="none") as file:
                return file.read(), file.details["ETag"]

        try:
            return self.call(name, read)
        except MissingError:
            return None, None

    def size(self, name: str) -> int | None:
        try:
            return self.open(name).size
        except MissingError:
            return None

    def times(self, folder: str) -> dict[str, datetime.datetime]:
        """When each file in and below a folder was written, by its path in the store."""

        def listed(filesystem: Any, path: str) -> dict[str, datetime.datetime]:
            filesystem.invalidate_cache()
            prefix = path.rstrip("/") + "/"
            files = filesystem.find(prefix, detail=True)
            return {folder + name.removeprefix(prefix): info["LastModified"] for name, info in files.items()}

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
                    raise MissingError(f"The bucket of {self.root} does not exist. Make it first.") from None
                return False
            except OSError as error:
                if _status(error) == _NOT_IMPLEMENTED:
                    raise TransferError(
                        f"The store of {self.root} has no conditional writes, so two writers could lose each other's "
                        "poses. Nothing was written. Pack into a folder, and copy that."
                    ) from None
                if isinstance(error, FileExistsError) or _status(error) in _FAILED_CONDITION:
                    return False
                raise
            return True

        return self.call(name, write, "Writing")

    def copy(self, name: str, new_name: str) -> None:
        self.call(name, lambda filesystem, path: filesystem.cp_file(path, self.label(new_name)), "Copying")

    def renew(self, name: str) -> None:
        """Give a file the present time, by a copy onto itself."""

        def renew(filesystem: Any, path: str) -> None:
            is_small = filesystem.size(path) < _LARGEST_SINGLE_COPY
            filesystem.cp_file(path, path, **({"MetadataDirective": "REPLACE"} if is_small else {}))

        self.call(name, renew, "Copying")

    def delete(self, names: Sequence[str]) -> None:
        for name in names:
            self.call(name, lambda filesystem, path: filesystem.rm_file(path), "Deleting")


def _status(error: OSError) -> int | None:
    """The HTTP status behind an error of s3fs, which has botocore's as its cause."""
    response = getattr(error.__cause__, "response", None) or {}
    status: int | None = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return status
