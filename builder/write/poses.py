"""A pose on its way into a shard, wherever its bytes are: in loose files, in memory, or in another shard."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ..errors import UsageError
from ..format import layouts, takes
from ..format.layouts import Match, Place
from ..read import fetching
from ..read.rows.columns import Fetch
from ..shards import contents, indexing
from ..shards.shard import Shard
from ..storage.local import read_file
from .sources.discovery import Candidate

NO_ID = -1
NAME = Place("name", None, "txt")
Content = bytes | str | Callable[[], bytes]  # A str is a path. A function runs in the worker that writes the file.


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

    @property
    def frames(self) -> int:
        """The length of a segment, and 0 for any other pose."""
        frames = len(takes.span_in(self.name)) if self.name else 0
        return frames if frames and any(name.endswith(takes.FILE) for name in self.names) else 0

    @classmethod
    def of_files(cls, pose_id: int, files: Mapping[Place, tuple[str, Content]], name: str | None = None) -> "Pose":
        """From each file's name in the tree layout and its content. It is where its place says, whatever its name."""
        match, order = layouts.match_renamed({place: file for place, (file, _) in files.items()})
        contents = [content for _, content in files.values()]
        return cls(pose_id, match.names, ListedFiles([contents[at] for at in order]), name)


class ListedFiles(NamedTuple):
    contents: Sequence[Content]

    def read(self, number: int) -> bytes:
        content = self.contents[number]
        if isinstance(content, bytes):
            return content
        return read_file(content) if isinstance(content, str) else content()


class LooseFiles(NamedTuple):
    candidate: Candidate

    def read(self, number: int) -> bytes:
        return read_file(self.candidate.path(number))


@dataclass(frozen=True)
class FileOf:
    """One file of another pose, as a `Content`."""

    files: Files
    number: int

    def __call__(self) -> bytes:
        return self.files.read(self.number)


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
    numbers: Iterable[int] = range(shard.count(True))
    if ids is not None:
        numbers = [number for number in map(shard.pose_number, ids) if number is not None]
    shards = (shard,)
    places: dict[Match, tuple[Place, ...] | None] = {}
    poses = {}
    for pose_id, match, members in indexing.poses_of(shard.index, numbers):
        if match not in places:
            places[match] = _places_in_file_order(match) if match.is_tree else None
        poses[pose_id] = Pose(pose_id, match.names, StoredFiles(shards, members), None, places[match])
    return poses


@dataclass(frozen=True)
class StoredPoses:
    """The poses of a shard with their names. They are read in the worker that copies them."""

    shard: Shard

    def __iter__(self) -> Iterator[Pose]:
        names = stored_names(self.shard)
        return (pose._replace(name=names.get(pose.id)) for pose in stored_poses(self.shard).values())


def _places_in_file_order(match: Match) -> tuple[Place, ...]:
    numbers = match.places()
    return tuple(sorted(numbers, key=numbers.__getitem__))


def stored_names(shard: Shard) -> dict[int, str]:
    """The names that identify poses of a shard, read from its tar."""
    if NAME.column not in shard.schema:
        return {}
    ids = {member: pose_id for pose_id, member in contents.name_members(shard.index).items()}
    return {
        ids[member]: fetch(shard, member).decode(errors="replace") for member, fetch in fetching.members(shard, ids)
    }


def prefetched(poses: Iterable[Pose]) -> Iterator[Pose]:
    """The same poses, with the files of remote ones fetched ahead in long runs."""
    runs = itertools.groupby(poses, _is_remote)
    for is_remote, run in runs:
        yield from _fetched_ahead(run) if is_remote else run


def _is_remote(pose: Pose) -> bool:
    return isinstance(pose.files, StoredFiles) and any(shard.by_range for shard in pose.files.shards)


def _fetched_ahead(poses: Iterable[Any]) -> Iterator[Pose]:
    def wanted(files: StoredFiles) -> list[fetching.Wanted]:
        return [each for each in map(files.member, range(len(files.members))) if each[0].needs_request(each[1])]

    for pose, fetch in fetching.prefetched((pose, wanted(pose.files)) for pose in poses):
        yield pose._replace(files=pose.files._replace(fetch=fetch))


def file_checksum(files: Files, number: int) -> contents.FileChecksum:
    """The size and the checksum of a file. Those of a stored file come from its index, without its tar."""
    if isinstance(files, StoredFiles):
        shard, member = files.member(number)
        if shard.index.checked:
            return shard.index.sizes[member], shard.index.checksums[member]
    if isinstance(files, ListedFiles):
        content = files.contents[number]
        if isinstance(content, FileOf):
            return file_checksum(content.files, content.number)
    return contents.checksum_of(files.read(number))


def content_of(pose: Pose) -> frozenset[tuple[Place, contents.FileChecksum]]:
    """Equal for poses with the same files."""
    return frozenset((place, file_checksum(pose.files, number)) for place, number in pose.match.places().items())
