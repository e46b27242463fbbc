"""Finding the files that an annotation file lists, and collecting all that is wrong with the list."""

import os
import re
from collections.abc import Sequence
from typing import Any

from ..errors import MissingError, NamingError, abbreviate, counted, warn
from ..storage.local import PathLike

_FOREIGN = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*:/")  # It starts with a drive or with a URL's scheme.
_MANY_FILES = 100


class FileList:
    """Collects every problem, so that one run shows them all. With `skip_missing`, a missing file is none."""

    def __init__(self, source: PathLike, root: PathLike, skip_missing: bool = False) -> None:
        self.source = source
        self.root = os.path.abspath(os.path.expanduser(root))
        self._skip_missing = skip_missing
        self._problems: list[str] = []
        self._missing: list[str] = []
        self._listed = 0
        self._leaves_root = False
        self._claims: dict[str, str] = {}  # For each file that was found, the path that the list gave for it.
        self._by_folded_name: dict[str, dict[str, list[str]]] = {}
        if not os.path.isdir(self.root):
            raise MissingError(f"{root} is no folder. Give the folder that the paths in {source} start from.")

    def problem(self, where: str, text: str) -> None:
        self._problems.append(f"{where}: {text}")

    def missing(self, where: str, name: str) -> None:
        self._missing.append(name)
        if not self._skip_missing:
            self.problem(where, f"{name} is missing")

    def path(self, where: str, name: Any, folder: str = "", extensions: Sequence[str] = ()) -> str:
        """The file that `name` stands for, from `folder` in the root. Without one, this notes why, and gives ""."""
        if not isinstance(name, str) or not name.strip() or "\0" in name:
            self.problem(where, f"{name!r} is no file name")
            return ""
        self._listed += 1
        if name != name.strip() and not self.candidates(name, folder, extensions):
            name = name.strip()
        listed = self._as_listed(name, folder)
        files = self.candidates(name, folder, extensions)
        if len(files) == 1:
            if self._claims.setdefault(files[0], listed) != listed and not self._are_alike(files[0], listed):
                self.problem(where, f"{name} and {self._claims[files[0]]} would both be {files[0]}")
            return files[0]
        if files:
            self.problem(where, f"{name} may be any of {', '.join(files)}")
        elif self._is_inside(listed) or (self._skip_missing and not os.path.exists(listed)):
            self.missing(where, name)
        else:
            self._leaves_root = True
            self.problem(where, f"{name} is outside {self.root}")
        return ""

    def _are_alike(self, file: str, listed: str) -> bool:
        """Two spellings of one path are, but not two paths that only end alike."""
        one, other = (os.path.dirname(path).casefold() for path in (self._claims[file], listed))
        return one == other

    def _as_listed(self, name: str, folder: str) -> str:
        """Windows' separators count too."""
        name = name.replace("\\", "/")
        return os.path.normpath(name if _FOREIGN.match(name) else os.path.join(self.root, folder, name))

    def _is_inside(self, path: str) -> bool:
        return path.startswith(os.path.join(self.root, ""))

    def candidates(self, name: str, folder: str = "", extensions: Sequence[str] = ()) -> list[str]:
        """The files in the root that a name may stand for. `extensions` are tried after it.

        Tools write the folders of the machine that they ran on. So if a path leads to no folder here, the longest end
        of it that leads to a file counts. If it leads to a file outside the root, no other takes that one's place.
        """
        listed = self._as_listed(name, folder)
        if self._is_inside(listed):
            files = self._files_at(listed, extensions)
            if files or os.path.isdir(os.path.dirname(listed)):
                return files
        elif os.path.isfile(listed):
            return []
        parts = [part for part in name.replace("\\", "/").split("/") if part not in ("", ".", "..")]
        for first in range(len(parts)):
            path = os.path.normpath(os.path.join(self.root, folder, *parts[first:]))
            files = self._files_at(path, extensions) if self._is_inside(path) else []
            is_in_a_folder_here = first < len(parts) - 1 and os.path.isdir(os.path.dirname(path))
            if files or is_in_a_folder_here:
                return files
        return []

    def _files_at(self, path: str, extensions: Sequence[str]) -> list[str]:
        """A list that was made on Windows or macOS may have a file's name in another letter case."""
        if os.path.isfile(path):
            return [path]
        files = [path + extension for extension in extensions if os.path.isfile(path + extension)]
        folder, name = os.path.split(path)
        if files or not os.path.isdir(folder):
            return files
        if folder not in self._by_folded_name:
            self._by_folded_name[folder] = {}
            for entry in os.scandir(folder):
                if entry.is_file():
                    self._by_folded_name[folder].setdefault(entry.name.casefold(), []).append(entry.path)
        for extension in ("", *extensions):
            files += self._by_folded_name[folder].get((name + extension).casefold(), [])
        return sorted(files)

    def finish(self, remedy: str) -> None:
        """Raise if there are problems, and warn of skipped files. `remedy` says how to give another root."""
        none_found = len(self._missing) >= self._listed > 0
        if self._missing and not self._skip_missing:
            advice = f"Paths start from {self.root}; {remedy}"
            if not none_found:
                advice += " To import the rest without the missing files, pass skip_missing=True (--skip-missing)."
            elif self._listed > _MANY_FILES:
                advice += f" None of the {self._listed:,} files is there. The first are:"
                raise MissingError(self._message(advice, self._problems[:5]))
            raise MissingError(self._message(advice, self._problems))
        if self._leaves_root:
            raise NamingError(self._message(f"Paths must stay in {self.root}; {remedy}", self._problems))
        self.refuse_problems()
        if none_found:
            raise MissingError(f"None of the files that {self.source} lists is in {self.root}; {remedy}")
        if self._missing:
            files = counted(len(self._missing), "missing file")
            warn(f"Left out {files} of {self.source}, with what belongs to them: {abbreviate(self._missing)}.")

    def refuse_problems(self) -> None:
        if self._problems:
            raise NamingError(self._message("Fix these and run it again:", self._problems))

    def _message(self, advice: str, problems: Sequence[str]) -> str:
        lines = "".join(f"\n  {problem}" for problem in problems)
        return f"{self.source} has {counted(len(self._problems), 'problem')}, so nothing was written. {advice}{lines}"
