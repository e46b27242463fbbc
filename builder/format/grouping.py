"""Which members of a tar make a pose, or a sample of a flat tar."""

import functools
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..errors import NamingError, abbreviate
from . import matching
from .layouts import POSE_FOLDER, Match, duplicate_error, extension, is_junk, match_pose

_PAPERWORK = re.compile(r"(readme|licen[cs]e|notice|citation|changelog)(\.(md|txt|rst|cff))?", re.IGNORECASE)
_IN_POSE = re.compile(rf"((?:.*?/)??{POSE_FOLDER.pattern})/(.+)", re.IGNORECASE | re.DOTALL)


class Group(NamedTuple):
    """A pose, or one sample of a flat tar."""

    id: int
    match: Match
    members: list[int]  # For each file of the match, its number in the tar.


class _Folder(NamedTuple):
    numbers: list[int]  # In the tar.
    names: list[str]  # From the folder.


@dataclass
class Grouping:
    flat: bool
    groups: list[Group] = field(default_factory=list)
    strays: list[int] = field(default_factory=list)  # Members that are in no row and are not junk.
    doubt: str | None = None  # A warning that dots in the names have merged many samples into one row.


def in_pose(name: str) -> str:
    """The name of a pose's member, from the pose's folder."""
    match = _IN_POSE.fullmatch(posixpath.normpath(name).lstrip("/"))
    return match[3] if match else name


def group_members(names: Sequence[str]) -> Grouping:
    """Make rows of a tar's members: poses if any is in a folder pose_N, and otherwise flat samples."""
    folders, others = _by_pose_folder(names)
    poses: dict[int, Group] = {}
    folder_of_pose: dict[int, str] = {}
    for folder, (numbers, inside) in folders.items():
        files = tuple(inside)
        junk = _junk_among(files)
        if junk:
            numbers = [number for position, number in enumerate(numbers) if position not in junk]
            files = tuple(name for position, name in enumerate(files) if position not in junk)
        if not files:
            continue
        pose_id = int(folder[:-1].rpartition("_")[2])
        if folder_of_pose.setdefault(pose_id, folder) != folder:
            raise NamingError(
                f"{folder_of_pose[pose_id]} and {folder} are both pose {pose_id}. Give one another number"
            )
        try:
            poses[pose_id] = Group(pose_id, match_pose(files), numbers)
        except matching.UnmatchedError as error:
            raise NamingError(f"in {folder}, {error}. Rename the files, or pack them with a --pattern") from None
        except NamingError as error:
            raise NamingError(f"in {folder}, {error}") from None
    if not poses:
        return _flat(others)
    return Grouping(False, [poses[pose_id] for pose_id in sorted(poses)], [number for number, _ in others])


def _by_pose_folder(names: Sequence[str]) -> tuple[dict[str, _Folder], list[tuple[int, str]]]:
    """The members in each folder pose_N, and the number and name of each other member that is no junk."""
    folders: dict[str, _Folder] = {}
    others = []
    # Most members are in the same folder as the one before, and need no regular expression. No name starts with NUL.
    prefix, folder = "\0", _Folder([], [])
    for number, name in enumerate(names):
        if "/." in name or "//" in name or name.startswith((".", "/")):
            name = posixpath.normpath(name).lstrip("/")
        if not name.startswith(prefix):
            match = _IN_POSE.fullmatch(name)
            if is_junk(match[1] if match else name):
                continue
            if not match:
                others.append((number, name))
                continue
            prefix = match[1] + "/"
            folder = folders.setdefault(prefix, _Folder([], []))
        folder.numbers.append(number)
        folder.names.append(name[len(prefix) :])
    return folders, others


@functools.lru_cache(maxsize=256)
def _junk_among(names: tuple[str, ...]) -> frozenset[int]:
    return frozenset(position for position, name in enumerate(names) if is_junk(name))


def _flat(members: list[tuple[int, str]]) -> Grouping:
    grouping = Grouping(True)
    samples: dict[str, dict[str, tuple[int, str]]] = {}
    for number, name in members:
        folder, slash, base = name.rpartition("/")
        stem, _, column = base.partition(".")
        if not stem or not column or _PAPERWORK.fullmatch(base):
            grouping.strays.append(number)
            continue
        sample, column = samples.setdefault(folder + slash + stem, {}), column.lower()
        if column == "key":
            raise NamingError(f"{name} would make a column 'key', which rows already have. Rename it")
        if column in sample:
            raise duplicate_error(sample[column][1], name, column)
        sample[column] = number, name
    for position, (key, sample) in enumerate(samples.items()):
        numbers, names = zip(*sample.values(), strict=True)
        cells: dict[str, tuple[int, ...]] = {column: (file,) for file, column in enumerate(sample)}
        match = Match(names, views=(key,), cells=cells, shared=frozenset(), extensions=tuple(map(extension, names)))
        grouping.groups.append(Group(position, match, list(numbers)))
    grouping.doubt = _merged_by_dots([group.match for group in grouping.groups])
    return grouping


def _merged_by_dots(samples: Sequence[Match]) -> str | None:
    """Numbered columns are fine where they are a few frames that every sample has, as 0.jpg and 1.jpg are."""
    series: dict[str, list[str]] = {}
    uses = Counter(column for sample in samples for column in sample.cells)
    for column in uses:
        series.setdefault(re.sub(r"\d+", "0", column), []).append(column)
    for columns in series.values():
        suspect = [column for column in columns if uses[column] == 1 or re.search(r"[1-9]\d{3}", column)]
        if len(suspect) >= 3:
            widest = max(samples, key=lambda sample: len(sample.cells))
            return (
                f"A sample's key ends at the first dot of a file's name, so {abbreviate(widest.names, 3)} make the one "
                f"row {widest.views[0]!r}, and the rows have {len(uses):,} columns. If these are separate samples, "
                "extract the files and pack them with a --pattern such as 'rgb={pose}.jpg'."
            )
    return None
