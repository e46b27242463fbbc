"""Where a set's files are stored: a local folder, or any other place that can give ranges of bytes."""

import glob
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..errors import DamagedError, MissingError, unreadable
from ..format import manifest as manifests
from ..format import shards_csv, tar
from ..format.layouts import is_junk
from ..format.versions import TAGS, ListedFile
from .cache import Scratch, SetCache
from .file import File
from .local import LocalFile, etag_of, read_if_present

_OPTIONAL_FILES = (
    manifests.NAME, shards_csv.NAME, "data/" + manifests.NAME, TAGS,
    "README.md", "LICENSE", "LICENSE.md", "LICENSE.txt", "sheet.png",
)  # fmt: skip


class Store(ABC):
    """A folder. Stores hold no open resource, so they pickle."""

    local = False
    cache: SetCache | None = None
    scratch: Scratch | None = None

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
        """The tars in a folder ("" or "name/"), and if `deep` below it, each with an ETag that changes with the tar."""

    def etag(self, name: str) -> str:
        folder, slash, base = name.rpartition("/")
        if (etag := self.tars(folder + slash).get(base)) is None:
            raise self.missing(name)
        return etag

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
        return read_if_present(self.label(name))

    def open(self, name: str) -> LocalFile:
        try:
            return LocalFile.open(self.label(name))
        except FileNotFoundError:
            raise self.missing(name) from None
        except OSError as error:
            raise unreadable(f"{self.label(name)} cannot be opened: {error.strerror}.", error) from None

    def tars(self, folder: str, deep: bool = False) -> dict[str, str]:
        pattern = "**/*" if deep else "*"
        names = tar_names(
            path.replace(os.sep, "/") for path in glob.iglob(pattern, root_dir=self.label(folder), recursive=deep)
        )
        return {name: self.etag(folder + name) for name in names if not os.path.isdir(self.label(folder + name))}

    def etag(self, name: str) -> str:
        try:
            return etag_of(os.stat(self.label(name)))
        except FileNotFoundError:
            raise self.missing(name) from None


def is_optional(name: str) -> bool:
    """Return True for a file that a set may lack. S3 answers 403 for a missing file unless the reader may list.

    The CSV in data/ is not among them. It is asked for last, so a server that refuses everything is reported as that.
    """
    return name in _OPTIONAL_FILES


@dataclass(frozen=True)
class NewFile:
    """A file of the next version, before or after its upload."""

    listed: ListedFile
    size: int
    source: str | bytes | None  # A local path, or the content. It is None once a server has the file.
    receipt: Any = None  # What the target needs to use the upload in a version.
    mends: bool = False  # The target has a file of this name and hash, but it is damaged.


def check_local_file(file: NewFile, sha256: str | None = None) -> None:
    """Refuse to send a file that is not the one that its manifest lists. `sha256` is its hash, if that is known."""
    if isinstance(file.source, str):
        if sha256 is None:
            sha256 = LocalStore("").open(file.source).sha256()
        if sha256 != file.listed.sha256:
            raise DamagedError(
                f"{file.listed.path} is not what its manifest says, so it was not published. Run `pose-shards verify`."
            )
