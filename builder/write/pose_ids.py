"""Ids for the poses of a transaction: their own numbers, or else free ids that stay with their names."""

import collections
import itertools
import re
from collections.abc import Iterator, Sequence

from ..errors import NamingError
from ..naming import layouts
from ..naming.discover_poses import constant_prefix, has_digits, number_after
from ..shards.indexed_shard import IndexedShard
from .poses import NO_ID, Pose, content_of, stored_names, stored_poses
from .split_folder import SplitFolder


def pose_number(title: str) -> int | None:
    """The id of a folder such as pose_000012."""
    return int(title[5:]) if layouts.POSE_FOLDER.fullmatch(title) else None


class PoseIds:
    """The ids and names in use. All splits count, so that a name has one id in the whole set."""

    def __init__(self, folder: SplitFolder) -> None:
        self._folder = folder
        self.prefix: str | None = None  # Folders with this prefix and a number keep that number as their id.
        self._shards: dict[tuple[str, str], tuple[list[int], dict[int, str]]] = {}
        self._taken: collections.Counter[int] = collections.Counter()
        self._named: dict[str, collections.Counter[int]] = {}
        self._own: list[IndexedShard] = []
        self._lowest_free = 0

    def refresh(self) -> None:
        """Read the shards that have changed since the last call. It needs the lock."""
        manifests = self._folder.manifests()
        shards = {
            (prefix + entry.name, entry.sha256): IndexedShard(self._folder.store, prefix, entry)
            for prefix, manifest in manifests.items()
            for entry in manifest.shards
        }
        self.prefix = next((each.pose_prefix for each in manifests.values() if each.pose_prefix is not None), None)
        self._own = [shard for shard in shards.values() if shard.folder == self._folder.prefix]
        for key in self._shards.keys() - shards.keys():
            self._count(*self._shards.pop(key), -1)
        for key in shards.keys() - self._shards.keys():
            self._shards[key] = shards[key].index.pose_ids.tolist(), stored_names(shards[key])
            self._count(*self._shards[key], 1)

    def _count(self, ids: list[int], names: dict[int, str], sign: int) -> None:
        self._taken.update(dict.fromkeys(ids, sign))
        for pose_id, name in names.items():
            self._named.setdefault(name, collections.Counter())[pose_id] += sign

    def id_of(self, name: str) -> int | None:
        """A text that several poses have is somebody's data, and no name."""
        ids = list(+self._named[name]) if name in self._named else []
        return ids[0] if len(ids) == 1 else None

    def by_title(self, pose: Pose) -> Pose:
        """A pose that is known by its title alone, with the id that follows from it, if any does."""
        title = pose.name or ""
        if (pose_id := pose_number(title)) is not None:
            return pose._replace(id=pose_id, name=None)
        if (pose_id := self.id_of(title)) is not None:
            return pose._replace(id=pose_id)
        if (pose_id := number_after(self.prefix, title)) is not None:
            return pose._replace(id=pose_id, name=title if has_digits(self.prefix or "") else None)
        # A merge names the poses of another prefix by the value of their numbers.
        if (plain := re.sub(r"(?<!\d)0+(?=\d+$)", "", title)) != title and (pose_id := self.id_of(plain)) is not None:
            return pose._replace(id=pose_id, name=plain)
        return pose

    def assign(self, poses: Sequence[Pose], renumber: bool, find_prefix: bool) -> list[Pose]:
        """The same poses, each with its id. A named pose keeps the id that it came with, if that is free."""
        titles = [pose.name or "" for pose in poses if pose.id == NO_ID]
        if find_prefix and self.prefix is None and all(self.id_of(name) is None for name in self._named):
            self.prefix = constant_prefix(titles)
        found = [self.by_title(pose) if pose.id == NO_ID else pose for pose in poses]
        settled = {
            at: pose_id for at, pose in enumerate(found) if pose.name and (pose_id := self.id_of(pose.name)) is not None
        }
        unnamed = [at for at, pose in enumerate(found) if pose.name is None]
        settled |= self._keeping_content(found, unnamed) if renumber else {at: found[at].id for at in unnamed}
        claimed = set(settled.values())
        for at, pose in enumerate(found):
            if at not in settled and pose.id != NO_ID and pose.id not in claimed and not self._taken[pose.id]:
                settled[at] = pose.id
                claimed.add(pose.id)
        free, first = self._free(claimed), dict[str, int]()
        for at, pose in enumerate(found):
            if at not in settled:
                settled[at] = first[pose.name] if pose.name in first else next(free)
            if pose.name:
                settled[at] = first.setdefault(pose.name, settled[at])
        numbered = [pose._replace(id=settled[at]) for at, pose in enumerate(found)]
        check_distinct(numbered, [pose.name for pose in poses])
        return numbered

    def _free(self, claimed: set[int]) -> Iterator[int]:
        while self._taken[self._lowest_free]:
            self._lowest_free += 1
        return (n for n in itertools.count(self._lowest_free) if not self._taken[n] and n not in claimed)

    def _keeping_content(self, poses: Sequence[Pose], positions: list[int]) -> dict[int, int]:
        """For a merge: the ids of the poses that the split has already, under whichever id."""
        stored: dict[object, list[int]] = {}
        for shard in self._own:
            for pose in stored_poses(shard).values():
                stored.setdefault(hash(content_of(pose)), []).append(pose.id)
        contents = {at: hash(content_of(poses[at])) for at in positions}
        found = {}
        for own_id_only in (True, False):
            for at in (at for at in positions if at not in found):
                equal = stored.get(contents[at], [])
                if poses[at].id in equal or (equal and not own_id_only and (self._taken[poses[at].id] > 0)):
                    found[at] = equal.pop(equal.index(poses[at].id) if poses[at].id in equal else 0)
        return found


def check_distinct(poses: Sequence[Pose], titles: Sequence[str | None]) -> None:
    seen: dict[int, int] = {}
    for at, pose in enumerate(poses):
        if (other := seen.setdefault(pose.id, at)) != at:
            both = f"{titles[other]} and {titles[at]}" if titles[other] and titles[at] else "Two poses of the source"
            raise NamingError(
                f"{both} are both pose {pose.id}, so nothing was written. Give one another number, "
                "or merge sets with renumber=True (--renumber)."
            )
