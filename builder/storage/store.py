"""Where a set's files are stored: a local folder, or any other place that can give ranges of bytes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from ..errors import MissingError
from ..format import tar
from ..format.layouts import is_junk
from .cache import Scratch, SetCache
from .file import File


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
