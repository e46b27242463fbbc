"""A local folder as a store."""

import glob
import os
from dataclasses import dataclass

from ..errors import unreadable
from .local import LocalFile, read_if_present, stamp_of
from .store import Store, tar_names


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
        return {name: self.stamp(folder + name) for name in names if not os.path.isdir(self.label(folder + name))}

    def stamp(self, name: str) -> str:
        try:
            return stamp_of(os.stat(self.label(name)))
        except FileNotFoundError:
            raise self.missing(name) from None
