"""Ids for the poses of a transaction: their own numbers, or else free ids that stay with their names."""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..errors import NamingError
from ..format import id_ranges, layouts
from ..format.index import Index
from ..format.manifest import Entry, folder_of
from ..format.takes import Segment
from ..shards import contents
from ..shards.contents import FileChecksum
from ..shards.indexed_shard import IndexedShard
from ..shards.prefetch_pool import load_indexes
from ..shards.snapshot import Snapshot
from .poses import NO_ID, Pose, content_of, stored_poses
from .sources.discovery import constant_prefix, has_digits, number_after

_INDEXES_AT_ONCE = 64
_ShardKey = tuple[str, str, str]  # The split, the name and the sha256 of a shard.


class _Holding(NamedTuple):
    ids: Sequence[int]
    names: Mapping[int, FileChecksum]  # Names are known by their checksums, so that no tar is read for them.
    runs: Sequence[tuple[int, int]] = ()  # The first and the last id of each segment.
    segments: Mapping[int, Segment] = {}


def pose_number(title: str) -> int | None:
    """The id of a folder such as pose_000012."""
    return int(title[5:]) if layouts.POSE_FOLDER.fullmatch(title) else None


def name_checksum(name: str) -> FileChecksum:
    return contents.checksum_of(name.encode(errors="surrogatepass"))


class PoseIds:
    """The ids and names in use. All splits count, so that a name has one id in the whole set."""

    def __init__(self) -> None:
        self.prefix: str | None = None  # Folders with this prefix and a number keep that number as their id.
        self._known: dict[_ShardKey, _Holding] = {}
        self._counted: set[_ShardKey] = set()
        self._reserved: list[_Holding] = []
        self._taken: collections.Counter[int] = collections.Counter()
        self._named: dict[FileChecksum, collections.Counter[int]] = {}
        self._removed: id_ranges.Ranges = ()
        self._lowest_free = 0
        self._head: Snapshot | None = None
        self.are_in_use = False  # Whether this writer has handed out ids.

    def learn(self, split: str, entry: Entry, index: Index) -> None:
        """Note what a shard holds, so that its index need not be fetched."""
        ids = [] if index.flat else index.pose_ids.tolist()
        runs = index.id_runs() if index.segments else ()
        holding = _Holding(ids, contents.name_checksums(index), runs, index.segments)
        self._known[split, entry.name, entry.sha256] = holding

    def refresh(self, head: Snapshot, waiting: Iterable[tuple[str, Entry]] = ()) -> None:
        """Count the shards of `head`, and those that are `waiting` for a commit. Only new indexes are read."""
        shards = {}
        for split, manifest in head.manifests.items():
            for entry in manifest.shards:
                # These are not the head's own shards, which would keep all their indexes in memory.
                shards[split, entry.name, entry.sha256] = IndexedShard(head.store, folder_of(split), entry)
        unknown = [key for key in shards if key not in self._known]
        for start in range(0, len(unknown), _INDEXES_AT_ONCE):
            batch = {key: shards.pop(key) for key in unknown[start : start + _INDEXES_AT_ONCE]}
            load_indexes(batch.values())
            for (split, _, _), shard in batch.items():
                self.learn(split, shard.entry, shard.index)
        wanted = {*shards, *unknown, *((split, entry.name, entry.sha256) for split, entry in waiting)}
        for holding in (*self._reserved, *(self._known[key] for key in self._counted - wanted)):
            self._count(holding, -1)
            self._lowest_free = min([self._lowest_free, *holding.ids])
        for key in wanted - self._counted:
            self._count(self._known[key], 1)
        self._counted, self._reserved = wanted, []
        self._removed = head.retired_ids
        self._head = head
        self.prefix = stored_prefix(head)

    def is_counted(self, head: Snapshot) -> bool:
        return head is self._head

    def segments_of(self, take: str, split: str) -> dict[int, Segment]:
        holdings = (self._known[key] for key in self._counted if key[0] == split)
        return {
            pose_id: each for holding in holdings for pose_id, each in holding.segments.items() if each.take == take
        }

    def _frame_ids(self) -> id_ranges.Ranges:
        """Return the ids of the frames of all segments."""
        return id_ranges.union(
            *(holding.runs for holding in (*self._reserved, *map(self._known.__getitem__, self._counted)))
        )

    def _ids_of_segments(self, poses: Sequence[Pose], known: Mapping[int, int]) -> dict[int, int]:
        """By position, give each new segment an id for each frame: its own, or else ones above all others."""
        new = [position for position, pose in enumerate(poses) if pose.frames and position not in known]
        taken = id_ranges.union(self._frame_ids(), self._removed) if new else ()
        ids = {}
        for position in new:
            first, frames = poses[position].id, poses[position].frames
            if first == NO_ID or id_ranges.overlap(taken, first, first + frames - 1):
                first = taken[-1][1] + 1 if taken else 0
            ids[position] = first
            taken = id_ranges.union(taken, [(first, first + frames - 1)])
        return ids

    def _count(self, holding: _Holding, sign: int) -> None:
        self._taken.update(dict.fromkeys(holding.ids, sign))
        for pose_id, name in holding.names.items():
            self._named.setdefault(name, collections.Counter())[pose_id] += sign

    def id_of(self, name: str) -> int | None:
        return self._id_of_checksum(name_checksum(name))

    def _id_of_checksum(self, mark: FileChecksum) -> int | None:
        """A text that several poses have is somebody's data, and no name."""
        ids = list(+self._named[mark]) if mark in self._named else []
        return ids[0] if len(ids) == 1 else None

    def still_fits(self, pose: Pose) -> bool:
        """Whether no other writer has given this pose's name another id, or its id to another pose."""
        if pose.name is None:
            return True
        known_id = self.id_of(pose.name)
        if known_id is None and pose.frames:
            return not id_ranges.overlap(self._frame_ids(), pose.id, pose.id + pose.frames - 1)
        return known_id == pose.id or (known_id is None and not self._taken[pose.id])

    def by_title(self, pose: Pose) -> Pose:
        """A pose that is known by its title alone, with the id that follows from it, if any does."""
        title = pose.name or ""
        if (pose_id := pose_number(title)) is not None:
            return pose._replace(id=pose_id, name=None)
        if (pose_id := self.id_of(title)) is not None:
            return pose._replace(id=pose_id)
        if pose.frames:
            return pose
        if (pose_id := number_after(self.prefix, title)) is not None:
            return pose._replace(id=pose_id, name=title if has_digits(self.prefix or "") else None)
        # A merge names the poses of another prefix by the value of their numbers.
        without_zeros = re.sub(r"(?<!\d)0+(?=\d+$)", "", title)
        if (pose_id := self.id_of(without_zeros)) is not None:
            return pose._replace(id=pose_id, name=without_zeros)
        return pose

    def assign(
        self, poses: Sequence[Pose], head: Snapshot, split: str, renumber: bool, find_prefix: bool
    ) -> list[Pose]:
        """The same poses, each with its id. Those ids count as taken until the next `refresh`."""
        self.are_in_use = True
        if find_prefix and self.prefix is None and all(self._id_of_checksum(mark) is None for mark in self._named):
            self.prefix = constant_prefix([pose.name or "" for pose in poses if pose.id == NO_ID])
        titled = [self.by_title(pose) if pose.id == NO_ID else pose for pose in poses]
        ids = self._known_ids(titled, head, split, renumber)
        ids |= self._ids_of_segments(titled, ids)
        claimed = set(ids.values())
        for position, pose in enumerate(titled):
            # A pose keeps the id that it came with, if that is free. That of a removed pose is free only for a title
            # which spells it out, since it must not come to mean another pose.
            is_free = not self._taken[pose.id] and (poses[position].id == NO_ID or not self._was_removed(pose.id))
            if position not in ids and pose.id != NO_ID and pose.id not in claimed and is_free:
                ids[position] = pose.id
                claimed.add(pose.id)
        free_ids = self._free_ids(claimed)
        by_name: dict[str, int] = {}
        numbered = []
        for position, pose in enumerate(titled):
            if pose.name in by_name:
                pose_id = by_name[pose.name]
            else:
                pose_id = ids[position] if position in ids else next(free_ids)
            if pose.name:
                by_name[pose.name] = pose_id
            numbered.append(pose._replace(id=pose_id))
        check_distinct(numbered, [pose.name for pose in poses])
        names = {pose_id: name_checksum(name) for name, pose_id in by_name.items()}
        runs = [(pose.id, pose.id + pose.frames - 1) for pose in numbered if pose.frames]
        self._reserved.append(_Holding([pose.id for pose in numbered], names, runs))
        self._count(self._reserved[-1], 1)
        return numbered

    def _known_ids(self, poses: Sequence[Pose], head: Snapshot, split: str, renumber: bool) -> dict[int, int]:
        """By position: the ids that follow from a stored name, from a pose's own number, or from its content."""
        ids = {}
        unnamed = []
        for position, pose in enumerate(poses):
            if pose.name is None:
                unnamed.append(position)
            elif (pose_id := self.id_of(pose.name)) is not None:
                ids[position] = pose_id
        if renumber:
            return ids | self._ids_by_content(poses, unnamed, head, split)
        return ids | {position: poses[position].id for position in unnamed}

    def _was_removed(self, pose_id: int) -> bool:
        return id_ranges.contains(self._removed, pose_id)

    def _next_free(self, pose_id: int) -> int:
        while self._taken[pose_id] or self._was_removed(pose_id):
            pose_id = id_ranges.first_outside(self._removed, pose_id + 1)
        return pose_id

    @property
    def lowest_free(self) -> int:
        self._lowest_free = self._next_free(self._lowest_free)
        return self._lowest_free

    def _free_ids(self, claimed: set[int]) -> Iterator[int]:
        pose_id = self.lowest_free
        while True:
            if pose_id not in claimed:
                yield pose_id
            pose_id = self._next_free(pose_id + 1)

    def _ids_by_content(
        self, poses: Sequence[Pose], positions: list[int], head: Snapshot, split: str
    ) -> dict[int, int]:
        """For a merge: the ids of the poses that the split has already, under whichever id."""
        stored_ids: dict[int, list[int]] = {}
        for shard in head.shards(split).values():
            for pose in stored_poses(shard).values():
                stored_ids.setdefault(hash(content_of(pose)), []).append(pose.id)
        equal_ids = {position: stored_ids.get(hash(content_of(poses[position])), []) for position in positions}
        ids = {}
        for position, equal in equal_ids.items():
            if poses[position].id in equal:
                ids[position] = poses[position].id
                equal.remove(poses[position].id)
        for position, equal in equal_ids.items():
            own_id = poses[position].id
            if position not in ids and equal and (self._taken[own_id] or self._was_removed(own_id)):
                ids[position] = equal.pop(0)
        return ids


def stored_prefix(head: Snapshot) -> str | None:
    return next((each.pose_prefix for each in head.manifests.values() if each.pose_prefix is not None), None)


def check_distinct(poses: Sequence[Pose], titles: Sequence[str | None]) -> None:
    seen: dict[int, int] = {}
    for at, pose in enumerate(poses):
        other = seen.setdefault(pose.id, at)
        if other != at:
            both = f"{titles[other]} and {titles[at]}" if titles[other] and titles[at] else "Two poses of the source"
            raise NamingError(
                f"{both} are both pose {pose.id}, so nothing was written. Give one another number, "
                "or merge sets with renumber=True (--renumber)."
            )
