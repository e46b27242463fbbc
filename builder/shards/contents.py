"""What each pose holds, from an index alone, and how two lists of shards differ. Layout and shard size do not count."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from ..format.index import Index
from .prefetch_pool import load_indexes
from .scanned_shard import ScannedShard
from .shard import Shard

NAME_COLUMN = "name"
PoseKey = int | str  # A pose's id, or the key of a flat sample.
FileChecksum = tuple[int, int]  # The size and the checksum of a file.


def digest(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))


def checksum_of(data: bytes) -> FileChecksum:
    return len(data), xxhash.xxh3_64_intdigest(data)


def name_members(index: Index) -> dict[int, int]:
    """For each pose that has a name, the member that holds it. A name.txt that the user packed is data."""
    if index.flat or NAME_COLUMN not in index.columns:
        return {}
    column, names = index.column(NAME_COLUMN), index.names()
    members = {}
    for row in index.pose_starts[:-1]:
        pose_id, member = index.pose_of[row], column[row]
        if member >= 0 and pose_id not in index.unnamed and names[member].endswith(("/name.txt", ".shared.name.txt")):
            members[pose_id] = member
    return members


def name_checksums(index: Index) -> dict[int, FileChecksum]:
    """The names of the poses, as far as an index knows them. `checksum_of(name.encode())` compares with these."""
    return {pose_id: (index.sizes[member], index.checksums[member]) for pose_id, member in name_members(index).items()}


class PoseContent(NamedTuple):
    columns: dict[str, int]  # The `column_digest` of each.
    name: FileChecksum | None


def column_digest(files: Iterable[tuple[str, str, int, int]]) -> int:
    """Hash the view, extension, size and checksum of a column's file in each view of one pose.

    The records of removed poses hold this digest, so it must never change.
    """
    return digest(
        "\n".join(sorted(f"{view}\0{extension}\0{size}\0{checksum}" for view, extension, size, checksum in files))
    )


def poses_in(index: Index) -> dict[PoseKey, PoseContent]:
    files: dict[PoseKey, dict[str, list[tuple[str, str, int, int]]]] = {}
    for column in index.columns:
        for line, member in enumerate(index.column(column)):
            if member >= 0:
                view = index.views[index.view_of[line]]
                extension = index.extensions[index.extension_of[member]]
                of_pose = files.setdefault(view if index.flat else index.pose_of[line], {})
                of_pose.setdefault(column, []).append((view, extension, index.sizes[member], index.checksums[member]))
    names: Mapping[Any, FileChecksum] = name_checksums(index)
    return {
        key: PoseContent({column: column_digest(each) for column, each in columns.items()}, names.get(key))
        for key, columns in files.items()
    }


class Difference(NamedTuple):
    """The poses of the shards that only one of two sides has."""

    old: dict[PoseKey, PoseContent]
    new: dict[PoseKey, PoseContent]

    @property
    def added(self) -> list[Any]:
        return sorted(self.new.keys() - self.old.keys())

    @property
    def removed(self) -> list[Any]:
        return sorted(self.old.keys() - self.new.keys())

    @property
    def changed(self) -> dict[Any, list[str]]:
        """The columns that differ in each pose that both sides have."""
        changed = {}
        for key in sorted(self.old.keys() & self.new.keys()):
            differing = self.old[key].columns.items() ^ self.new[key].columns.items()
            if differing:
                changed[key] = sorted({column for column, _ in differing})
        return changed


def difference(old: Sequence[Shard], new: Sequence[Shard]) -> Difference:
    """Compare the shards of one split. Only a tar that has no index is read."""
    common = {shard.sha256 for shard in old} & {shard.sha256 for shard in new} - {None}
    old = [shard for shard in old if shard.sha256 not in common]
    new = [shard for shard in new if shard.sha256 not in common]
    return Difference(_poses_of(old), _poses_of(new))


def _poses_of(shards: Sequence[Shard]) -> dict[PoseKey, PoseContent]:
    load_indexes(shards)
    poses: dict[PoseKey, PoseContent] = {}
    for shard in shards:
        poses |= poses_in(shard.scan(deep=True).index if isinstance(shard, ScannedShard) else shard.index)
        shard.release()
    return poses
