"""What a transaction was asked to do, the jobs that follow from it, and the version that finished jobs make.

Nothing here writes. So the same request can be planned again when another writer has changed the set.
"""

import collections
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..errors import ConflictError, UsageError
from ..format import id_ranges, layouts, takes
from ..format.manifest import Manifest
from ..format.removals import Removal
from ..format.versions import Manifests
from ..shards.indexed_shard import IndexedShard
from ..shards.shard import Shard
from ..shards.snapshot import Snapshot
from . import pose_files, pose_ids
from .card.documents import Contribution
from .jobs import Job, JobKey, Mode
from .poses import Pose, stored_poses
from .settings import Settings
from .staging import Staged
from .targets.target import Change


class Deletion(NamedTuple):
    split: str
    ids: frozenset[int] | None  # None stands for every pose.
    columns: frozenset[str]  # With none, the poses go whole.


class Put(NamedTuple):
    split: str
    pose: Pose
    number: int  # It counts the poses of the transaction, so that the caller can tell which ones were refused.
    earlier_deletions: int  # Those that were asked for after it also apply to this pose.


class Batch(NamedTuple):
    """Poses of one shard, which are made only in the worker that needs them."""

    split: str
    shard: str
    poses: Iterable[Pose]
    earlier_deletions: int


class Amendment(NamedTuple):
    """A change to one split's settings. It gets the version that is being committed, so it undoes nobody's work."""

    split: str
    apply: Callable[[Manifests], Manifest]


class Replacement(NamedTuple):
    """A whole version that takes the place of the head."""

    change: Change
    jobs: Sequence[Job] = ()  # Each writes a shard that replaces the entry of its name in `change`.
    removals: Sequence[Removal] = ()
    local_shards: Sequence[IndexedShard] = ()  # The table can be made from these without a download.


class Request:
    """The work of one commit that is not done yet."""

    def __init__(self, replacement: Callable[[Snapshot], Replacement] | None = None) -> None:
        self.replacement = replacement
        self.is_indivisible = False
        self.batches: list[Batch] = []
        self.deletions: list[Deletion] = []
        self._puts: dict[int, Put] = {}

    @property
    def puts(self) -> Collection[Put]:
        return self._puts.values()

    @property
    def is_atomic(self) -> bool:
        """Half a removal could not be run again, and half a replacement would be no version at all."""
        return bool(self.deletions or self.replacement or self.is_indivisible)

    @property
    def is_done(self) -> bool:
        return not (self._puts or self.batches or self.is_atomic)

    @property
    def gaining_splits(self) -> list[str]:
        return list(dict.fromkeys([*(put.split for put in self.puts), *(batch.split for batch in self.batches)]))

    @property
    def splits(self) -> list[str]:
        return list(dict.fromkeys([*self.gaining_splits, *(deletion.split for deletion in self.deletions)]))

    def later_deletions(self, item: Put | Batch) -> list[Deletion]:
        return [deletion for deletion in self.deletions[item.earlier_deletions :] if deletion.split == item.split]

    def add_puts(self, puts: Iterable[Put]) -> None:
        self._puts |= {put.number: put for put in puts}

    def add_batch(self, batch: Batch) -> None:
        self.batches.append(batch)

    def add_deletion(self, deletion: Deletion) -> None:
        self.deletions.append(deletion)

    def unbatch(self, numbers: Iterator[int]) -> None:
        """Make the poses of all batches here, for a caller who has to look at each."""
        for batch in self.batches:
            self.add_puts(Put(batch.split, pose, next(numbers), batch.earlier_deletions) for pose in batch.poses)
        self.batches = []

    def finish(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._puts.pop(number, None)

    def finish_batches(self, key: JobKey) -> None:
        self.batches = [batch for batch in self.batches if (batch.split, batch.shard) != key]

    def finish_all(self) -> None:
        self.replacement, self.batches, self.deletions, self._puts = None, [], [], {}
        self.is_indivisible = False


PutsById = Mapping[int, Put]
StagedJobs = Sequence[tuple[Job, Staged]]


class Plan(NamedTuple):
    jobs: Sequence[Job]
    puts: Mapping[JobKey, PutsById]  # What the caller put into each shard, by the id that it got.

    @property
    def keys(self) -> set[JobKey]:
        return {job.key for job in self.jobs}

    def puts_of(self, job: Job) -> PutsById:
        return self.puts.get(job.key, {})


def after_deletions(pose: Pose, deletions: Sequence[Deletion]) -> Pose | None:
    for deletion in deletions:
        if deletion.ids is None or pose.id in deletion.ids:
            if not deletion.columns:
                return None
            pose = pose_files.without(pose, deletion.columns)
    return pose


@dataclass(frozen=True)
class ShardPoses:
    """The poses that go to one shard, from several sources, each with the deletions that came after it."""

    sources: list[tuple[Iterable[Pose], Sequence[Deletion]]] = field(default_factory=list)

    def __iter__(self) -> Iterator[Pose]:
        for poses, deletions in self.sources:
            for pose in poses:
                remaining = after_deletions(pose, deletions)
                if remaining is not None:
                    yield remaining


def plan(
    head: Snapshot, request: Request, with_ids: Mapping[int, Pose], settings: Mapping[str, Settings], mode: Mode
) -> Plan:
    """`with_ids` has the pose of each put with the id that it gets, by the put's number."""
    jobs = []
    by_shard: dict[JobKey, dict[int, Put]] = {}
    for split in request.splits:
        numbered = []
        for put in request.puts:
            if put.split == split:
                pose = with_ids[put.number]
                numbered.append(put._replace(pose=pose))
                by_shard.setdefault((split, settings[split].shard_of(pose.id)), {})[pose.id] = put
        jobs += _jobs_of(head, split, request, numbered, settings.get(split), mode)
    return Plan(jobs, by_shard)


def _jobs_of(
    head: Snapshot, split: str, request: Request, puts: Sequence[Put], settings: Settings | None, mode: Mode
) -> list[Job]:
    """A job for each shard of a split that the request touches. `puts` are those of the split, with their ids."""
    poses = _poses_by_shard(split, request, puts, settings) if settings else {}
    shards = head.shards(split)
    deletions = [deletion for deletion in request.deletions if deletion.split == split]
    deleted = {name: _deleted_in(shard, deletions) for name, shard in shards.items()} if deletions else {}
    layout = settings.layout if settings else head.manifest(split).layout or "tree"
    names = sorted({*poses, *(name for name in deleted if deleted[name])})
    frames: dict[str, dict[int, int]] = collections.defaultdict(dict)
    for put in puts:
        if settings and put.pose.frames:
            frames[settings.shard_of(put.pose.id)][put.pose.id] = put.pose.frames
    return [
        Job(
            split, name, shards.get(name), layout, mode, poses.get(name, ()), deleted.get(name, {}), frames=frames[name]
        )
        for name in names
    ]


def _poses_by_shard(split: str, request: Request, puts: Sequence[Put], settings: Settings) -> dict[str, ShardPoses]:
    listed: dict[str, list[Pose]] = {}
    for put in puts:
        pose = after_deletions(put.pose, request.later_deletions(put)) if request.deletions else put.pose
        if pose is not None:
            listed.setdefault(settings.shard_of(pose.id), []).append(pose)
    by_shard = {}
    for name, poses in listed.items():
        pose_ids.check_distinct(poses, [None] * len(poses))
        by_shard[name] = ShardPoses([(poses, ())])
    for batch in request.batches:
        if batch.split == split:
            by_shard.setdefault(batch.shard, ShardPoses()).sources.append((batch.poses, request.later_deletions(batch)))
    return by_shard


def _deleted_in(shard: Shard, deletions: Sequence[Deletion]) -> dict[int, frozenset[str]]:
    """For each pose of the shard that loses something: those columns, or none if it goes whole."""
    deleted: dict[int, frozenset[str]] = {}
    for deletion in deletions:
        for pose_id in _affected(shard, deletion):
            goes_whole = not deletion.columns or deleted.get(pose_id) == frozenset()
            deleted[pose_id] = frozenset() if goes_whole else deleted.get(pose_id, frozenset()) | deletion.columns
    return deleted


def _affected(shard: Shard, deletion: Deletion) -> list[int]:
    """The manifest rules out most shards, so that their indexes are not read."""
    if deletion.columns and deletion.columns.isdisjoint(shard.schema):
        return []
    ids = deletion.ids
    if ids is not None:
        low, high = shard.pose_range or (0, -1)
        in_range = range(low, high + 1)
        ids = ids.intersection(in_range) if high - low < len(ids) else frozenset(n for n in ids if n in in_range)
        if not ids:
            return []
    poses = stored_poses(shard, ids).values()
    return [pose.id for pose in poses if not deletion.columns or deletion.columns & pose.match.cells.keys()]


def next_version(
    head: Snapshot, shards: Sequence[tuple[Job, Staged]], settings: Mapping[str, Settings], prefix: str | None
) -> dict[str, Manifest]:
    """The head with these shards in the place of their bases. `settings` are those of the splits that get poses."""
    version = {"train": head.root, **head.manifests}
    for split in dict.fromkeys(job.split for job, _ in shards):
        manifest = version.get(split) or Manifest()
        own = [(job, staged) for job, staged in shards if job.split == split]
        if split in settings:
            manifest = replace(manifest, **vars(settings[split]))
            if manifest.pose_prefix is None:
                manifest = replace(manifest, pose_prefix=prefix)
        version[split] = _with_shards(manifest, own)
    root = version["train"]
    if "train" not in head.manifests and not root.shards and settings:
        root = replace(root, **vars(next(iter(settings.values()))))  # Later splits take their settings from the root.
    version["train"] = replace(root, splits=tuple(sorted(version.keys() - {"train"})))
    return version


def _with_shards(manifest: Manifest, shards: Sequence[tuple[Job, Staged]]) -> Manifest:
    emptied = {job.name for job, staged in shards if staged.entry is None}
    manifest = manifest.with_shards(staged.entry for _, staged in shards if staged.entry)
    if emptied:
        manifest = manifest.only(entry for entry in manifest.shards if entry.name not in emptied)
    removed = id_ranges.union(manifest.removed_ids, *(job.removed_runs for job, _ in shards))
    return replace(manifest, removed_ids=id_ranges.without(removed, (n for _, staged in shards for n in staged.ids)))


def amended(version: Manifests, amendments: Iterable[Amendment]) -> dict[str, Manifest]:
    """An amendment of a split that the version does not have yet is left out."""
    version = dict(version)
    for amendment in amendments:
        if amendment.split in version:
            version[amendment.split] = amendment.apply(version)
    return version


def kinds_in(version: Manifests) -> list[bool]:
    """Return for each shard whether it holds takes."""
    return [entry.frames is not None for manifest in version.values() for entry in manifest.shards]


def refuse_mix(are_takes: Iterable[bool], label: str) -> None:
    if len(set(are_takes)) > 1:
        raise UsageError(f"{label} would hold both takes and single poses. {takes.KEEP_APART}.")


def check_takes(version: Manifests, label: str) -> None:
    """Refuse a version that mixes takes and single poses, or in which two frames would have one pose id."""
    refuse_mix(kinds_in(version), label)
    for manifest in version.values():
        for one, other in itertools.pairwise(manifest.shards):
            if one.frames and one.frames["pose_end"] >= (other.pose_start or 0):
                raise ConflictError(f"In {label}, {one.name} and {other.name} {takes.OVERLAP}.")


def replaced(replacement: Replacement, shards: StagedJobs, brought: Contribution) -> Change:
    """Return the change of a replacement, with the shards that its jobs wrote in the place of their entries."""
    change = replacement.change
    version = dict(change.manifests)
    for split, manifest in change.manifests.items():
        entries = [staged.entry for job, staged in shards if job.split == split and staged.entry]
        if entries:
            version[split] = manifest.with_shards(entries)
    files = [*change.files, *(file for _, staged in shards for file in staged.files)]
    return replace(change, manifests=version, files=files, brought=brought | change.brought)


def with_former_splits(version: Manifests, head: Snapshot) -> dict[str, Manifest]:
    """A set remembers the folders of the splits that it has dropped, since tags may still keep files there."""
    former = {*head.root.former_splits, *head.root.splits} - version.keys()
    return {**version, "train": replace(version["train"], former_splits=tuple(sorted(former)))}


def recovered(job: Job, puts: PutsById, stored: Mapping[int, Pose]) -> list[Put]:
    """Return the puts of a job again, with the files that its tar holds."""
    result = []
    for pose_id, put in puts.items():
        if pose_id not in stored:
            continue
        pose = stored[pose_id]
        if job.mode == "update":  # The other columns may have been changed by the writer who came first.
            pose = pose_files.as_update(pose, set(map(layouts.column_of, put.pose.names)))
        result.append(put._replace(pose=pose._replace(id=put.pose.id, name=put.pose.name)))
    return result
