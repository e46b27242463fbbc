"""From a version of a set and a request to the work that is needed, and from finished work to the next version.

Nothing here writes. So the same request can be planned again when another writer has changed the set.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ..format import id_ranges
from ..format.manifest import Manifest
from ..format.versions import Manifests
from ..shards.shard import Shard
from . import pose_ids
from .jobs import Job, Mode
from .poses import Pose, stored_poses
from .request import Amendment, Deletion, Put, Request, ShardPoses, after_deletions
from .settings import Settings
from .staging import Staged
from .targets.target import Head


def jobs_of(
    head: Head, split: str, request: Request, puts: Sequence[Put], settings: Settings | None, mode: Mode
) -> list[Job]:
    """A job for each shard of a split that the request touches. `puts` are those of the split, with their ids."""
    poses = _poses_by_shard(split, request, puts, settings) if settings else {}
    shards = head.shards(split)
    deletions = [deletion for deletion in request.deletions if deletion.split == split]
    deleted = {name: _deleted_in(shard, deletions) for name, shard in shards.items()} if deletions else {}
    layout = settings.layout if settings else head.manifest(split).layout or "tree"
    names = sorted({*poses, *(name for name in deleted if deleted[name])})
    return [
        Job(split, name, shards.get(name), layout, mode, poses.get(name, ()), deleted.get(name, {})) for name in names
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
    head: Head, shards: Sequence[tuple[Job, Staged]], settings: Mapping[str, Settings], prefix: str | None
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
    removed = id_ranges.union(manifest.removed_ids, id_ranges.of_ids(n for job, _ in shards for n in job.removed_ids))
    return replace(manifest, removed_ids=id_ranges.without(removed, (n for _, staged in shards for n in staged.ids)))


def amended(version: Manifests, amendments: Iterable[Amendment]) -> dict[str, Manifest]:
    """An amendment of a split that the version does not have yet is left out."""
    version = dict(version)
    for amendment in amendments:
        if amendment.split in version:
            version[amendment.split] = amendment.apply(version)
    return version
