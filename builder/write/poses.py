"""A pose on its way into a shard, wherever its bytes are: in loose files, in memory, or in another shard."""

import os
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from .. import limits
from ..codecs import npy
from ..codecs.encoders import is_whole
from ..codecs.registry import codec_for
from ..errors import NamingError, UsageError, abbreviate
from ..naming import layouts, matching
from ..naming.discover_poses import Candidate
from ..naming.layouts import Match, Place
from ..read import fetching
from ..read.decoding import Fetch
from ..shards import indexing
from ..shards.shard import Shard
from ..storage.local import read_file

NO_ID = -1
NAME = Place("name", None, "txt")


class Files(Protocol):
    def read(self, number: int) -> bytes: ...


class Pose(NamedTuple):
    id: int  # NO_ID, if the transaction is to find one from the name.
    names: tuple[str, ...]  # Of its files, as `layouts.match_pose` takes them.
    files: Files
    name: str | None = None  # What identifies it besides its id. It is stored as name.txt.
    places: tuple[Place, ...] | None = None  # Of its files, where an index has settled them.

    @property
    def match(self) -> Match:
        return layouts.match_placed(self.names, self.places) if self.places else layouts.match_pose(self.names)

    def parts(self) -> dict[Place, "Part"]:
        match = self.match
        return {
            place: Part(match.names[at] if match.is_tree else layouts.tree_name(place), self.files, at)
            for place, at in match.places().items()
        }

    def of_parts(self, parts: Mapping[Place, "Part"]) -> "Pose":
        """This pose with other files."""
        if all(place.view is None for place in parts):
            raise UsageError(f"Pose {self.id} would have no file of any view. Keep one, or remove the whole pose.")
        match, order = layouts.match_renamed({place: part.name for place, part in parts.items()})
        listed = list(parts.values())
        return Pose(self.id, match.names, _Parts([listed[at] for at in order]), self.name if NAME in parts else None)


class Part(NamedTuple):
    """One file of a pose, with its name in the tree layout."""

    name: str
    files: Files
    number: int


class _Parts(NamedTuple):
    parts: Sequence[Part]

    def read(self, number: int) -> bytes:
        return self.parts[number].files.read(self.parts[number].number)


class HeldFiles(NamedTuple):
    contents: Sequence[bytes]

    def read(self, number: int) -> bytes:
        return self.contents[number]


class LooseFiles(NamedTuple):
    candidate: Candidate

    def read(self, number: int) -> bytes:
        return read_file(self.candidate.path(number))


class StoredFiles(NamedTuple):
    shards: Sequence[Shard]  # One for all files, or one for each.
    members: Sequence[int]
    fetch: Fetch = fetching.directly

    def member(self, number: int) -> tuple[Shard, int]:
        return self.shards[number % len(self.shards)], self.members[number]

    def read(self, number: int) -> bytes:
        return self.fetch(*self.member(number))


def checked_id(pose_id: Any) -> int:
    if isinstance(pose_id, bool) or not hasattr(pose_id, "__index__") or not 0 <= pose_id < 10**18:
        raise UsageError(f"A pose id must be a whole number from 0 to below 10**18, and this is {pose_id!r}.")
    return int(pose_id)


def stored_poses(shard: Shard, ids: Iterable[int] | None = None) -> dict[int, Pose]:
    """All poses of a shard, or those of these ids that it has. Their names are not read."""
    if shard.index.flat:
        raise UsageError(f"{shard.label} holds flat samples, not poses. Unpack it, and pack the files with a pattern.")
    numbers = range(shard.count(True)) if ids is None else [n for n in map(shard.pose_number, ids) if n is not None]
    shards, places = (shard,), dict[Match, tuple[Place, ...] | None]()
    poses = {}
    for pose_id, match, members in indexing.poses_of(shard.index, numbers):
        if match not in places:
            places[match] = tuple(sorted(found := match.places(), key=found.__getitem__)) if match.is_tree else None
        poses[pose_id] = Pose(pose_id, match.names, StoredFiles(shards, members), None, places[match])
    return poses


def stored_names(shard: Shard) -> dict[int, str]:
    """The names that identify poses of a shard. A name.txt that the user packed is data."""
    if NAME.column not in shard.schema or shard.index.flat:
        return {}
    index = shard.index
    column, names = index.column(NAME.column), index.names()
    ids = {
        member: index.pose_of[line]
        for line in index.pose_starts[:-1]
        if (member := column[line]) >= 0
        and index.pose_of[line] not in index.unnamed
        and names[member].endswith(("/name.txt", ".shared.name.txt"))
    }
    return {
        ids[member]: fetch(shard, member).decode(errors="replace") for member, fetch in fetching.members(shard, ids)
    }


def prefetched(poses: Iterable[Pose]) -> Iterator[Pose]:
    """The same poses, with the files of remote ones fetched ahead in long runs."""

    def remote(pose: Pose) -> list[fetching.Wanted]:
        if not isinstance(files := pose.files, StoredFiles) or not any(shard.by_range for shard in files.shards):
            return []
        return [each for each in map(files.member, range(len(files.members))) if each[0].needs_request(each[1])]

    for pose, fetch in fetching.prefetched((pose, remote(pose)) for pose in poses):
        yield pose._replace(files=pose.files._replace(fetch=fetch)) if isinstance(pose.files, StoredFiles) else pose


def with_name_file(pose: Pose) -> Pose:
    """The pose as it is stored, with its name among its files."""
    if pose.name is None or NAME.column in (match := pose.match).cells:
        return pose
    file = Part(
        "name.txt" if match.is_tree else f"{match.names[0].partition('.')[0]}.shared.name.txt",
        HeldFiles([pose.name.encode()]),
        0,
    )
    parts = [*(Part(name, pose.files, at) for at, name in enumerate(pose.names)), file]
    return Pose(pose.id, (*pose.names, file.name), _Parts(parts), pose.name, pose.places and (*pose.places, NAME))


def check_name_is_free(pose: Pose) -> None:
    """A named pose stores its name in the column `name`, so a file of its own cannot go there."""
    if pose.name is not None and not isinstance(pose.files, StoredFiles):
        own = [at for at, name in enumerate(pose.names) if name.startswith(("name.", "name/")) or ".name." in name]
        if own and NAME.column in pose.match.cells and pose.files.read(own[0]) != pose.name.encode():
            raise NamingError(
                f"{pose.name} has its own {pose.names[own[0]]}, and the column `name` holds the pose's name. "
                "Rename that file, give it another modality with a --pattern, or call the folders pose_N."
            )


def without(pose: Pose, columns: Collection[str]) -> Pose:
    parts = pose.parts()
    kept = {place: part for place, part in parts.items() if place.column not in columns}
    return pose if len(kept) == len(parts) else pose.of_parts(kept)


def updated(stored: Pose, pose: Pose) -> Pose:
    """A stored pose with the files of `pose`, whose names are those of the tree layout, added or replaced."""
    parts, match = stored.parts(), stored.match
    known = {view: view for view in match.views}
    known |= {
        _stem(part.name): place.view for place, part in parts.items() if place.view and _stem(part.name) not in known
    }
    stems: dict[str, list[str]] = {}
    for name in pose.names:
        if "/" in name:
            stems.setdefault(layouts.column_of(name), []).append(_stem(name))
    try:
        views = matching.match_to_views(
            {column: sorted(each, key=matching.natural) for column, each in stems.items()}, known
        )
    except NamingError as error:
        raise NamingError(f"In pose {pose.id}, {error}. Name the files after the stored views.") from None
    per_view, new = match.cells.keys() - match.shared, dict[tuple[str, str | None], tuple[Place, Part]]()
    for at, name in enumerate(pose.names):
        column = layouts.column_of(name, per_view | stems.keys())
        view = views[column][_stem(name)] if "/" in name else None
        if "/" in name and view is None and (column in per_view or re.search(r"\d(?![dD])", _stem(name))):
            raise NamingError(f"In pose {pose.id}, {name} fits none of the views {abbreviate(match.views)}. Rename it.")
        if view is not None and column in match.shared:
            raise NamingError(f"Pose {pose.id} has one {column} for all views, and {name} is for one. Remove it first.")
        if (column, view) in new:
            raise NamingError(
                f"In pose {pose.id}, {name} and {new[column, view][1].name} are the same file. Remove one."
            )
        new[column, view] = Place(column, view, layouts.extension(name)), Part(name, pose.files, at)
    for view in {view for _, view in new if view is not None} - set(match.views):
        if lacking := sorted(column for column in per_view if (column, view) not in new):
            raise NamingError(
                f"Pose {pose.id} has no view {view}: it has {abbreviate(match.views)}. Rename the file, or to add that "
                f"view, give its {abbreviate(lacking)} too."
            )
    return stored.of_parts({place: part for place, part in parts.items() if place[:2] not in new} | dict(new.values()))


def _stem(name: str) -> str:
    return posixpath.splitext(name)[0].partition("/")[2]


def content_of(pose: Pose) -> frozenset[tuple[Place, int]]:
    """Equal for poses with the same files. That of a stored pose comes from its index."""

    def checksum(number: int) -> int:
        if isinstance(pose.files, StoredFiles) and (found := pose.files.member(number))[0].index.checked:
            return found[0].index.checksums[found[1]]
        return indexing.checksum(pose.files.read(number))

    return frozenset((place, checksum(number)) for place, number in pose.match.places().items())


def encode(name: str, value: Any) -> bytes:
    """The bytes of a file. Bytes and paths are stored as they are, and other values go through the name's codec."""
    codec = codec_for(layouts.extension(name))
    if isinstance(value, (bytes, bytearray, memoryview)):
        data = bytes(value)
    elif isinstance(value, os.PathLike) or (isinstance(value, str) and not codec.holds_text):
        data = read_file(value)
    else:
        data = codec.encode(name, value)
    limits.check_member(name, len(data))
    return data


def label_file(label: Any) -> tuple[str, bytes]:
    if is_whole(label):
        return "label.cls", encode("label.cls", label)
    refusal = UsageError(f"A label is an integer or an array of numbers, and this is {label!r}.")
    if isinstance(label, (bool, bytes, os.PathLike)):
        raise refusal
    data = encode("label.npy", label)
    if npy.header(data).dtype.kind not in "biuf":
        raise refusal
    return "label.npy", data
