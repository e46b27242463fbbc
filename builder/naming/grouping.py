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


@dataclass
class Grouping:
    flat: bool
    groups: list[Group] = field(default_factory=list)
    strays: list[int] = field(default_factory=list)  # Members that are in no row and are not junk.
    doubt: str | None = None  # That dots in the names have merged many samples into one row.


def in_pose(name: str) -> str:
    """The name of a pose's member, from the pose's folder."""
    found = _IN_POSE.fullmatch(posixpath.normpath(name).lstrip("/"))
    return found[3] if found else name


def group_members(names: Sequence[str]) -> Grouping:
    """Make rows of a tar's members: poses if any is in a folder pose_N, and otherwise flat samples."""
    folders: dict[str, tuple[list[int], list[str]]] = {}
    others = []
    folder, members = "\0", ([0], [""])
    for number, name in enumerate(names):
        if "/." in name or "//" in name or name.startswith((".", "/")):
            name = posixpath.normpath(name).lstrip("/")
        if not name.startswith(folder):
            found = _IN_POSE.fullmatch(name)
            if is_junk(found[1] if found else name):
                continue
            if not found:
                others.append((number, name))
                continue
            folder = found[1] + "/"
            members = folders.setdefault(folder, ([], []))
        members[0].append(number)
        members[1].append(name[len(folder) :])
    poses: dict[int, tuple[str, Group]] = {}
    for folder, (numbers, inside) in folders.items():
        pose_id, files = int(folder[:-1].rpartition("_")[2]), tuple(inside)
        if junk := _junk_among(files):
            numbers = [number for at, number in enumerate(numbers) if at not in junk]
            files = tuple(name for at, name in enumerate(files) if at not in junk)
        if not files:
            continue
        if pose_id in poses:
            raise NamingError(f"{poses[pose_id][0]} and {folder} are both pose {pose_id}. Give one another number")
        try:
            poses[pose_id] = folder, Group(pose_id, match_pose(files), numbers)
        except matching.UnmatchedError as error:
            raise NamingError(f"in {folder}, {error}. Rename the files, or pack them with a --pattern") from None
        except NamingError as error:
            raise NamingError(f"in {folder}, {error}") from None
    if not poses:
        return _flat(others)
    return Grouping(False, [poses[pose_id][1] for pose_id in sorted(poses)], [number for number, _ in others])


@functools.lru_cache(maxsize=256)
def _junk_among(names: tuple[str, ...]) -> frozenset[int]:
    return frozenset(at for at, name in enumerate(names) if is_junk(name))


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
        match = Match(
            names, (key,), {name: (at,) for at, name in enumerate(sample)}, frozenset(), tuple(map(extension, names))
        )
        grouping.groups.append(Group(position, match, list(numbers)))
    grouping.doubt = _merged_by_dots([each.match for each in grouping.groups])
    return grouping


def _merged_by_dots(samples: Sequence[Match]) -> str | None:
    """Numbered columns are fine where they are a few frames that every sample has, as 0.jpg and 1.jpg are."""
    series: dict[str, list[str]] = {}
    uses = Counter(column for sample in samples for column in sample.cells)
    for column in uses:
        series.setdefault(re.sub(r"\d+", "0", column), []).append(column)
    for columns in series.values():
        if sum(uses[column] == 1 or re.search(r"[1-9]\d{3}", column) is not None for column in columns) >= 3:
            widest = max(samples, key=lambda sample: len(sample.cells))
            return (
                f"A sample's key ends at the first dot of a file's name, so {abbreviate(widest.names, 3)} make the one "
                f"row {widest.views[0]!r}, and the rows have {len(uses):,} columns. If these are separate samples, "
                "extract the files and pack them with a --pattern such as 'rgb={pose}.jpg'."
            )
    return None
