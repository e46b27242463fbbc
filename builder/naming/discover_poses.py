"""Finding the poses among loose files, and accounting for every file that is in none."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..errors import MissingError, NamingError, abbreviate
from ..format import shards_csv
from . import layouts, suggestions
from .matching import natural
from .patterns import POSE_MARK

EXPECTED = "Expected pose_N/{modality}/{file}, such as pose_000012/rgb/view_03.png."
_NUMBERED = re.compile(r"([^/]*?)([0-9]{1,18})")


class Candidate(NamedTuple):
    """A pose in loose files, which has no id yet."""

    names: tuple[str, ...]  # As `layouts.match_pose` takes them.
    folder: str
    paths: tuple[str | None, ...]  # For each name, its path from the folder.
    title: str  # What the source calls this pose.

    def path(self, number: int) -> str:
        return f"{self.folder}/{self.paths[number]}".replace(POSE_MARK, self.title)


@dataclass
class Findings:
    poses: list[Candidate] = field(default_factory=list)
    junk: int = 0
    excluded: int = 0
    left_out: list[str] = field(default_factory=list)
    skipped_folder: str = ""  # The destination, if it is among the renders.
    updating: bool = False  # The files join stored poses, so a pose may have shared files alone.
    _shared: dict[tuple[str, ...], tuple[str, ...]] = field(default_factory=dict)

    def shared(self, texts: Iterable[str]) -> tuple[str, ...]:
        """Most poses have the same names, and one copy of them is enough."""
        ordered = tuple(sorted(texts))
        return self._shared.setdefault(ordered, ordered)

    def walk(self, folder: str, inside: str = "", above: tuple[str, ...] = ()) -> Iterator[str]:
        """The files under a folder, through links, without junk."""
        try:
            with os.scandir(folder) as listing:
                entries = list(listing)
        except OSError as error:
            raise MissingError(f"{folder} cannot be listed: {error.strerror}.") from None
        for entry in entries:
            yield from self.files_at(entry, inside, above)

    def files_at(self, entry: os.DirEntry[str], inside: str, above: tuple[str, ...] = ()) -> Iterator[str]:
        name = entry.name
        if layouts.is_junk(name):
            self.junk += sum(len(files) for _, _, files in os.walk(entry)) if entry.is_dir() else 1
        elif not name.isascii() and name.encode(errors="replace").decode() != name:
            raise NamingError(f"The name {os.fsencode(entry)!r} is not UTF-8. Rename it.")
        elif entry.is_file():
            yield inside + name
        elif not entry.is_dir():
            what = (
                "a link that leads nowhere" if entry.is_symlink() and not os.path.exists(entry) else "no regular file"
            )
            raise MissingError(f"{entry.path} is {what}. Fix or remove it.")
        elif entry.path != self.skipped_folder:
            if entry.is_symlink():
                if (target := os.path.realpath(entry)) in above:
                    raise NamingError(f"{entry.path} is a link to a folder that holds it. Remove the link.")
                above += (target,)
            yield from self.walk(entry.path, f"{inside}{name}/", above)

    def add_folder(self, folder: str, files: Collection[str], modalities: Collection[str] | None) -> None:
        folders = {layouts.column_of(name) for name in files if "/" in name} if modalities is not None else ()
        kept = [name for name in files if modalities is None or layouts.column_of(name, folders) in modalities]
        self.excluded += len(files) - len(kept)
        if not files:
            raise MissingError(f"{folder} is empty, so nothing was written. Render that pose again, or remove it.")
        if not kept:
            asked, there = abbreviate(list(modalities or ())), abbreviate(sorted(set(map(layouts.column_of, files))))
            raise MissingError(f"{folder} has {there}, and none of the modalities {asked}. Nothing was written.")
        if not self.updating and not any("/" in name for name in kept):
            raise no_modalities(folder, {os.path.basename(folder): kept})
        shared = self.shared(kept)
        self.poses.append(Candidate(shared, folder, shared, os.path.basename(folder)))


def find_in_folders(source: str, modalities: Collection[str] | None, findings: Findings) -> None:
    """Each folder in `source` is a pose. Beside folders pose_N, another is one if it has a modality of theirs."""
    folders: dict[str, tuple[str, ...]] = {}
    with os.scandir(source) as listing:
        for entry in sorted(listing, key=lambda entry: natural(entry.name)):
            found = list(findings.files_at(entry, ""))
            if not entry.is_dir():
                findings.left_out += found
            elif not layouts.is_junk(entry.name) and entry.path != findings.skipped_folder:
                folders[entry.name] = findings.shared(name[len(entry.name) + 1 :] for name in found)
    numbered = {name for name in folders if layouts.POSE_FOLDER.fullmatch(name)}
    inner = {files: {name.partition("/")[0] for name in files if "/" in name} for files in set(folders.values())}
    usual = set().union(*(inner[folders[name]] for name in numbered))
    if not numbered and not any(inner.values()) and not (findings.updating and inner):
        first = next((name for name in folders if folders[name]), None)
        if first is None:
            held = (
                f"It holds {abbreviate(sorted([*findings.left_out, *(name + '/' for name in folders)])) or 'nothing'}."
            )
            raise MissingError(f"{source} holds no poses. {held} {EXPECTED} {_flat_hint(findings.left_out)}")
        raise no_modalities(os.path.join(source, first), {name: files for name, files in folders.items() if files})
    prefix = constant_prefix(folders)
    for name, files in folders.items():
        if deeper := sorted(filter(layouts.POSE_FOLDER.fullmatch, inner[files])):
            if not numbered:
                raise NamingError(f"{source} holds no poses itself: {deeper[0]} is in {name}/. Pack {source}/{name}.")
            findings.left_out += [f"{name}/{file}" for file in files]
        elif name not in numbered and any(file.endswith(shards_csv.NAME) for file in files):
            findings.left_out += [f"{name}/{file}" for file in files]  # Shards that an earlier pack wrote here.
        elif name in numbered or (
            inner[files] & usual
            if numbered
            else findings.updating or inner[files] or not files or number_after(prefix, name) is not None
        ):
            findings.add_folder(os.path.join(source, name), files, modalities)
        else:
            findings.left_out += [f"{name}/{file}" for file in files]


def number_after(prefix: str | None, title: str) -> int | None:
    found = _NUMBERED.fullmatch(title)
    return int(found[2]) if found and found[1] == prefix else None


def constant_prefix(titles: Collection[str]) -> str | None:
    """The one prefix that most of these names have before a number, if no other is in use."""
    prefixes = Counter(found[1] for title in titles if (found := _NUMBERED.fullmatch(title)))
    if len(prefixes) != 1 or 2 * prefixes.total() <= len(titles):
        return None
    prefix = next(iter(prefixes))
    return None if len(titles) == 1 and has_digits(prefix) else prefix


def has_digits(prefix: str) -> bool:
    """Such a prefix may be the start of a hash or a date, and the next folder may have another."""
    return any(map(str.isdigit, prefix))


def no_modalities(folder: str, poses: Mapping[str, Collection[str]]) -> NamingError:
    """`poses` has the files of this folder and of those beside it."""
    files, pattern = poses[os.path.basename(folder)], suggestions.suggest(poses.items())
    return NamingError(
        f"{folder} has no folders for modalities: it holds {abbreviate(sorted(files, key=natural))}. {EXPECTED} "
        "If this folder is one pose, say how its files are named"
        + (f", such as {suggestions.as_options(pattern)}" if pattern else " with a --pattern for each modality.")
    )


def _flat_hint(files: Collection[str]) -> str:
    pattern = suggestions.suggest([("0", files)]) if files else None
    if not pattern or any("{view+" in text for text in pattern.values()):
        return "For other namings, give a --pattern."
    flat = {name: text.removeprefix("{pose}/").replace("{view}", "{pose}") for name, text in pattern.items()}
    return f"If each image is a pose of its own, give {suggestions.as_options(flat)}"
