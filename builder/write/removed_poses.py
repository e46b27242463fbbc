"""Recognising a pose by its content: one that was removed from the set, or that another split holds."""

import functools
import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from ..errors import ConflictError, DamagedError, abbreviate
from ..format import id_ranges, takes, versions
from ..format import removals as removal_format
from ..format.manifest import Manifest, RemovalsFile
from ..format.removals import Removal, Removals
from ..shards import contents
from ..shards.contents import PoseContent
from ..shards.indexed_shard import IndexedShard
from ..shards.prefetch_pool import load_indexes
from ..shards.shard import Shard
from ..shards.snapshot import Snapshot
from ..storage.store import NewFile
from .jobs import Job
from .poses import Pose, file_checksum, stored_poses

_parsed = functools.lru_cache(maxsize=2)(removal_format.loads)


def removals_of(snapshot: Snapshot) -> Removals:
    file = snapshot.root.removals
    if file is None:
        return Removals()
    store, path = snapshot.store, snapshot.folder + file.name
    data = store.read(path) or store.read(snapshot.folder + versions.kept_name(file.sha256))
    if data is None or hashlib.sha256(data).hexdigest() != file.sha256:
        raise DamagedError(
            f"{store.label(path)} is missing or damaged, so poses that were removed could come back. Copy it again, "
            "or let a folder forget them with `pose-shards index --force`."
        )
    return _parsed(data, store.label(path))


def with_removals(root: Manifest, head: Snapshot, new: Collection[Removal]) -> tuple[Manifest, list[NewFile]]:
    """Return a root manifest that lists the removals of `head` and the new ones, and the file to upload for it."""
    known = removals_of(head) if new else Removals()
    if all(record in known for record in new):
        return replace(root, removals=head.root.removals), []
    data = removal_format.dumps({*known, *new})
    file = RemovalsFile(hashlib.sha256(data).hexdigest())
    listed = versions.ListedFile("", file.name, file.sha256, None)
    return replace(root, removals=file), [NewFile(listed, len(data), data)]


def record_of(pose_id: int, content: PoseContent) -> Removal:
    return Removal(pose_id, content.name and content.name[1], tuple(sorted(content.columns.items())))


def column_digest(pose: Pose, column: str) -> int:
    """Return the digest that an index would give for this column of the pose."""
    match = pose.match
    files = []
    for view, number in zip(match.views, match.cells[column], strict=True):
        if number >= 0:
            files.append((view, match.extensions[number], *file_checksum(pose.files, number)))
    return contents.column_digest(files)


def digests_of(pose: Pose) -> Callable[[str], int]:
    """Return a function from a column to its digest, which reads the files of each column once at most."""
    return functools.cache(functools.partial(column_digest, pose))


def is_same(pose: Pose, digest_of: Callable[[str], int], columns: Mapping[str, int]) -> bool:
    """Return True if the pose equals these digests in every column that both have.

    So a pose is still recognised after one side has gained or lost a column. Files that all views share, such as a
    label, are not enough to go by.
    """
    match = pose.match
    common = [column for column in match.cells if column in columns]
    if pose.frames and takes.COLUMN in common:
        common.remove(takes.COLUMN)  # It lists the columns.
    if all(column in match.shared for column in common):
        return False
    return all(digest_of(column) == columns[column] for column in common)


def was_removed(pose: Pose, records: Iterable[Removal]) -> bool:
    digest_of = digests_of(pose)
    return any(is_same(pose, digest_of, dict(record.columns)) for record in records)


def stored_pose(shards: Iterable[Shard], pose_id: int) -> Pose | None:
    for shard in shards:
        if shard.pose_number(pose_id) is not None:
            return stored_poses(shard, [pose_id])[pose_id]
    return None


def is_stored(pose: Pose, shards: Iterable[Shard]) -> bool:
    """Return True if one of the shards holds this content under the pose's id."""
    stored = stored_pose(shards, pose.id)
    if stored is None:
        return False
    return is_same(pose, digests_of(pose), {column: column_digest(stored, column) for column in stored.match.cells})


def overlapping(shards: Iterable[IndexedShard], first: int, last: int) -> list[IndexedShard]:
    """Return the shards that may hold ids from `first` to `last`. No index is read for that."""
    return [each for each in shards if each.pose_range and each.pose_range[0] <= last and first <= each.pose_range[1]]


def in_other_splits(head: Snapshot, jobs: Sequence[Job], poses_per_shard: int, label: str) -> dict[int, ConflictError]:
    """Return an error for each new pose that another split holds already, by id. The jobs are of one split."""
    found: dict[str, list[Pose]] = {}
    for job in jobs:
        first = job.number * poses_per_shard
        stored_ids = set(job.comparison.same) if job.comparison else set()
        for split in head.manifests.keys() - {job.split}:
            others = overlapping(head.shards(split).values(), first, first + poses_per_shard - 1)
            for pose in job.poses if others else ():
                if pose.id not in stored_ids and is_stored(pose, others):
                    found.setdefault(split, []).append(pose)
    errors: dict[int, ConflictError] = {}
    for split, poses in sorted(found.items()):
        error = ConflictError(
            f"Pose {abbreviate([pose.name or pose.id for pose in poses])} is in the split {split} of {label} already, "
            f"and {jobs[0].split} would be scored on the same data. Give each split its own poses. To move one, "
            "remove it, and then pack it with replace=True (--replace)."
        )
        errors |= {pose.id: error for pose in poses}
    return errors


def ids_among(shards: Iterable[Shard], ranges: id_ranges.Ranges) -> list[int]:
    """Return the ids of these shards that lie in the ranges."""
    candidates = [shard for shard in shards if shard.pose_range and id_ranges.overlap(ranges, *shard.pose_range)]
    load_indexes(candidates)
    ids = [pose_id for shard in candidates for pose_id in shard.index.pose_ids.tolist()]
    return [pose_id for pose_id in ids if id_ranges.contains(ranges, pose_id)]


def ids_of(shards: Iterable[Shard]) -> id_ranges.Ranges:
    """Return the ids of these shards. Where an index is damaged, every id that its shard may hold counts."""
    runs: list[tuple[int, int]] = []
    with_gaps = []
    for shard in shards:
        if (
            shard.pose_range
            and not takes.has_takes(shard.schema)
            and shard.count(True) > shard.pose_range[1] - shard.pose_range[0]
        ):
            runs.append(shard.pose_range)
        elif shard.pose_range:
            with_gaps.append((shard, shard.pose_range))
    load_indexes(shard for shard, _ in with_gaps)
    for shard, whole_range in with_gaps:
        try:
            runs += shard.index.id_runs()
        except DamagedError:
            runs.append(whole_range)
    return id_ranges.union(runs)


def with_retired_ids(
    version: versions.Manifests, retired: Mapping[str, id_ranges.Ranges], shards: Mapping[str, Iterable[Shard]]
) -> dict[str, Manifest]:
    """Add ids that must not be handed out again, by split. `shards` hold the poses of `version`.

    The ids of a split that `version` lacks go to its root. No split lists an id that it uses itself.
    """
    result = {}
    for split, manifest in version.items():
        sources = [name for name in retired if name == split or (split == "train" and name not in version)]
        ranges = id_ranges.union(manifest.removed_ids, *(retired[name] for name in sources))
        result[split] = replace(manifest, removed_ids=id_ranges.without(ranges, ids_among(shards[split], ranges)))
    return result
