"""What a publish would take away from a remote set, and the rules that refuse it.

A folder may replace only what it holds or once held. Only indexes are read, where the tars have them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from ..errors import ConflictError, abbreviate, counted
from ..format import id_ranges
from ..format.manifest import Manifest
from ..format.versions import Manifests
from ..geometry import roles
from ..geometry.declaration import Geometry
from ..read import fetching
from ..shards import contents
from ..shards.contents import FileMark, PoseKey
from ..shards.scanned_shard import ScannedShard
from ..shards.shard import Shard
from .targets import former_contents


@dataclass(frozen=True)
class Rules:
    folder: str  # These two name the sides in messages.
    remote: str
    address: str  # The remote set as a destination.
    former: np.ndarray  # The digests of what the folder once held.
    replace: bool
    delete_missing: bool

    def once_held(self, digests: Sequence[int]) -> list[bool]:
        return list(np.isin(np.array(digests, np.uint64), self.former).tolist())


class _Pose(NamedTuple):
    digest: int
    name: FileMark | None
    parts: frozenset[str]  # Its columns and views.


@dataclass
class Losses:
    """What goes, with the user's consent."""

    ids: dict[str, list[int]] = field(default_factory=dict)  # Whole poses, by split.
    notes: list[str] = field(default_factory=list)  # The rest, in sentences.


def check_poses(remote: Mapping[str, Sequence[Shard]], local: Mapping[str, Sequence[Shard]], rules: Rules) -> Losses:
    """Both sides have their shards by split. Shards that they have in common are not looked into."""
    losses = Losses()
    for split, remote_shards in remote.items():
        local_shards = local.get(split, ())
        common = set(map(_sha256, remote_shards)) & set(map(_sha256, local_shards))
        theirs = _poses([shard for shard in remote_shards if _sha256(shard) not in common], split)
        if theirs:
            ours = _poses([shard for shard in local_shards if _sha256(shard) not in common], split, theirs.keys())
            _check_split(split, theirs, ours, rules, losses)
    return losses


def _sha256(shard: Shard) -> str | None:
    return shard.record.sha256 if shard.record else None


def _poses(shards: Sequence[Shard], split: str, only: Iterable[PoseKey] | None = None) -> dict[PoseKey, _Pose]:
    wanted = None if only is None else set(only)
    fetching.load_indexes(shards)
    poses = {}
    distinct_parts: dict[frozenset[str], frozenset[str]] = {}
    for shard in shards:
        index = shard.scan(deep=True).index if isinstance(shard, ScannedShard) else shard.index
        shard.release()
        names, parts = contents.name_marks(index), contents.columns_and_views(index)
        for key, digest in contents.pose_digests(index, split).items():
            if wanted is None or key in wanted:
                own_parts = distinct_parts.setdefault(frozenset(parts[key]), frozenset(parts[key]))
                poses[key] = _Pose(digest, names.get(key) if isinstance(key, int) else None, own_parts)
    return poses


def _check_split(
    split: str, theirs: Mapping[PoseKey, _Pose], ours: Mapping[PoseKey, _Pose], rules: Rules, losses: Losses
) -> None:
    # Two folders can give one id to two names, and then those are two poses.
    missing = [key for key, pose in theirs.items() if key not in ours or pose.name not in (None, ours[key].name)]
    if missing and not rules.delete_missing:
        raise ConflictError(
            f"{rules.remote} has {len(missing):,} poses in {split} that {rules.folder} lacks: {abbreviate(missing)}. "
            f"Nothing was changed. To add the folder's poses to those, run `pose-shards pack FOLDER {rules.address}`. "
            "To drop them, pass delete_missing=True (--delete-missing)."
        )
    gone = set(missing)
    changed = [key for key, pose in theirs.items() if key not in gone and pose.digest != ours[key].digest]
    held = rules.once_held([theirs[key].digest for key in changed])
    never_held = [key for key, was_held in zip(changed, held, strict=True) if not was_held]
    if never_held and not rules.replace:
        raise ConflictError(
            f"{rules.remote} has pose {abbreviate(never_held)} in {split} with other content, which {rules.folder} "
            "never held. Nothing was changed. To replace those poses with the folder's, pass replace=True (--replace). "
            f"If they are other poses, `pose-shards pack FOLDER {rules.address} --renumber` gives yours free ids."
        )
    losses.ids[split] = [key for key in missing if isinstance(key, int) and key not in ours]
    dropped = {key: theirs[key].parts - ours[key].parts for key in changed}
    dropped = {key: parts for key, parts in dropped.items() if parts}
    if dropped:
        losses.notes.append(
            f"Publishing drops {abbreviate(sorted(frozenset().union(*dropped.values())), 20)} from "
            f"{counted(len(dropped), 'pose')} in {split} of {rules.remote}, since {rules.folder} lacks them."
        )


def without_revived_ids(
    version: Manifests, remote: Manifests, local: Mapping[str, Sequence[Shard]], rules: Rules, losses: Losses
) -> dict[str, Manifest]:
    """A pose that somebody removed from the remote set comes back if the folder has it, which must not go unsaid."""
    version = dict(version)
    for split, manifest in version.items():
        removed = manifest.removed_ids
        in_use = [pose_id for shard in local[split] for pose_id in _ids_among(shard, removed)]
        version[split] = replace(manifest, removed_ids=id_ranges.without(removed, in_use))
        # `removed` also has the ids of a split that this publish drops, and those are other poses.
        removed_there = remote[split].removed_ids if split in remote else ()
        revived = [pose_id for pose_id in in_use if id_ranges.overlap(removed_there, pose_id, pose_id)]
        own = rules.once_held([former_contents.removal_digest(split, pose_id) for pose_id in revived])
        others = [pose_id for pose_id, is_own in zip(revived, own, strict=True) if not is_own]
        if others:
            losses.notes.append(
                f"Publishing brings back pose {abbreviate(others)} in {split}, which was removed from {rules.remote}. "
                f"If that is to stay, remove it from {rules.folder} too, and publish with --delete-missing."
            )
    return version


def _ids_among(shard: Shard, ranges: id_ranges.Ranges) -> list[int]:
    if not shard.pose_range or not id_ranges.overlap(ranges, *shard.pose_range):
        return []
    return [pose_id for pose_id in shard.index.pose_ids.tolist() if id_ranges.overlap(ranges, pose_id, pose_id)]


def with_remote_settings(local: Manifests, remote: Manifests, rules: Rules, losses: Losses) -> dict[str, Manifest]:
    """The folder's manifests, with the settings that only the remote set has."""
    version = dict(local)
    for split, theirs in remote.items():
        removed = id_ranges.union(theirs.removed_ids, id_ranges.of_ids(losses.ids.get(split, ())))
        if split not in version:
            version["train"] = replace(
                version["train"], removed_ids=id_ranges.union(version["train"].removed_ids, removed)
            )
            if theirs.metadata is not None:
                losses.notes.append(f"Publishing drops the split {split} of {rules.remote} with its metadata.")
            continue
        ours = version[split]
        version[split] = replace(
            ours,
            geometry=_setting(split, "geometry", ours.geometry, theirs.geometry, rules, losses),
            metadata=_setting(split, "metadata", ours.metadata, theirs.metadata, rules, losses),
            pose_prefix=theirs.pose_prefix if ours.pose_prefix is None else ours.pose_prefix,
            removed_ids=id_ranges.union(ours.removed_ids, removed),
            unknown=theirs.unknown | ours.unknown,
        )
    root = version["train"]
    if root.geometry and local["train"].geometry is None:
        columns = {name: name for manifest in version.values() for name in manifest.schema}
        geometry, gone = roles.in_columns(root.geometry, columns)
        if gone:
            version["train"] = replace(root, geometry=geometry)
            losses.notes.append(f"The geometry of {rules.remote} no longer names {abbreviate(gone, 20)}.")
    return version


def _setting(split: str, key: str, ours: Any, theirs: Any, rules: Rules, losses: Losses) -> Any:
    if ours is None or theirs is None:
        return theirs if ours is None else ours
    if ours == theirs or (key == "geometry" and Geometry.from_dict(ours) == Geometry.from_dict(theirs)):
        return ours
    if rules.once_held([former_contents.setting_digest(split, key, theirs)])[0]:
        return ours
    if not rules.replace:
        raise ConflictError(
            f"{rules.remote} has other {key} in {split}, which {rules.folder} never had. Nothing was changed. "
            "`pose-shards info --json` shows both. To replace it with the folder's, pass replace=True (--replace)."
        )
    losses.notes.append(f"Publishing replaces the {key} of {rules.remote} with that of {rules.folder}.")
    return ours
