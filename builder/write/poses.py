"""A pose on its way into a shard, wherever its bytes are: in loose files, in memory, or in another shard."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ..errors import UsageError
from ..naming import layouts
from ..naming.discover_poses import Candidate
from ..naming.layouts import Match, Place
from ..read import fetching
from ..rows.locations import Fetch
from ..shards import indexing
from ..shards.shard import Shard
from ..storage.local import read_file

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
        return content if isinstance(content, bytes) else read_file(content) if isinstance(content, str) else content()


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
    runs = itertools.groupby(poses, _is_remote)
    return itertools.chain.from_iterable(_fetched_ahead(run) if remote else run for remote, run in runs)


def _is_remote(pose: Pose) -> bool:
    return isinstance(pose.files, StoredFiles) and any(shard.by_range for shard in pose.files.shards)


def _fetched_ahead(poses: Iterable[Any]) -> Iterator[Pose]:
    def wanted(files: StoredFiles) -> list[fetching.Wanted]:
        return [each for each in map(files.member, range(len(files.members))) if each[0].needs_request(each[1])]

    for pose, fetch in fetching.prefetched((pose, wanted(pose.files)) for pose in poses):
        yield pose._replace(files=pose.files._replace(fetch=fetch))


def content_of(pose: Pose) -> frozenset[tuple[Place, int]]:
    """Equal for poses with the same files. That of a stored pose comes from its index."""

    def checksum(number: int) -> int:
        if isinstance(pose.files, StoredFiles) and (found := pose.files.member(number))[0].index.checked:
            return found[0].index.checksums[found[1]]
        return indexing.checksum(pose.files.read(number))

    return frozenset((place, checksum(number)) for place, number in pose.match.places().items())
