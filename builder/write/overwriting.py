"""The rules by which a publish leaves alone what others did to the remote set since this folder last saw it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..errors import ConflictError, abbreviate, logger
from ..format import id_ranges
from ..format.manifest import Manifest
from ..format.removals import Removal, Removals
from ..format.versions import Manifests
from ..geometry import roles
from ..geometry.declaration import Geometry
from ..shards import contents
from ..shards.contents import Difference, PoseContent
from ..shards.shard import Shard
from . import merging, removed_poses
from .card import document
from .card.documents import LICENCE_KEYS, Contribution
from .targets.folder_history import SETTINGS, Sync, digest_of


@dataclass(frozen=True)
class Rules:
    folder: str  # These two name the sides in messages.
    remote: str
    url: str  # The remote set as a destination.
    sync: Sync | None
    former: set[int]  # The digests of what the folder once held.
    own_removals: Removals
    replace: bool
    delete_missing: bool

    def has_seen(self, tar: Shard) -> bool:
        """Return True if the folder's shards are this remote tar, or came from it by the folder's own edits."""
        if self.sync is not None:
            return tar.sha256 in self.sync.tars
        return digest_of(tar.sha256) in self.former

    def base_of(self, key: str, theirs: Any) -> int | None:
        """Return the digest of a setting when both sides last agreed."""
        if self.sync is not None:
            return self.sync.values.get(key)
        return digest_of(theirs) if digest_of(theirs) in self.former else None


@dataclass(frozen=True)
class Remote:
    """What a publish replaces."""

    manifests: Manifests
    shards: Mapping[str, Sequence[Shard]]
    removals: Removals


def check_poses(remote: Remote, local: Mapping[str, Sequence[Shard]], rules: Rules) -> dict[str, list[Removal]]:
    """Refuse to drop, overwrite or bring back a pose without consent. Returns the poses that go, by split."""
    going = {}
    equal = rules.sync.tars if rules.sync else {}
    for split in dict.fromkeys([*remote.shards, *local]):
        ours = {shard.sha256: shard for shard in local.get(split, ())}
        theirs = []
        for shard in remote.shards.get(split, ()):
            if ours.pop(equal.get(shard.sha256 or "", ""), None) is None:  # Else it is ours, in another layout.
                theirs.append(shard)
        if not theirs and not _has_lost_poses(remote, rules):
            continue
        difference = contents.difference(theirs, list(ours.values()))
        _check_missing(split, difference, rules)
        if not rules.replace:
            _check_changed(split, difference, theirs, rules)
            _check_added(split, difference, remote, rules)
        gone = [key for key in difference.removed if isinstance(key, int)]
        going[split] = [removed_poses.record_of(key, difference.old[key]) for key in gone]
    return going


def _has_lost_poses(remote: Remote, rules: Rules) -> bool:
    return rules.sync is not None or any(manifest.removed_ids for manifest in remote.manifests.values())


def _renamed(difference: Difference) -> list[Any]:
    """Two folders can give one id to two names, and then those are two poses."""
    return [key for key in difference.changed if difference.old[key].name not in (None, difference.new[key].name)]


def _check_missing(split: str, difference: Difference, rules: Rules) -> None:
    missing = [*difference.removed, *_renamed(difference)]
    if missing and not rules.delete_missing:
        raise ConflictError(
            f"{rules.remote} has {len(missing):,} poses in {split} that {rules.folder} lacks: {abbreviate(missing)}. "
            f"Nothing was changed. To add the folder's poses to those, run `pose-shards pack FOLDER {rules.url}`. "
            "To drop them, pass delete_missing=True (--delete-missing)."
        )


def _check_changed(split: str, difference: Difference, theirs: Sequence[Shard], rules: Rules) -> None:
    _refuse_reused_ids(_renamed(difference), rules)
    changed = difference.changed
    unseen: set[contents.PoseKey] = set()
    for shard in theirs if changed else ():
        if not rules.has_seen(shard):
            unseen |= contents.poses_in(shard.index).keys()
    edited = [key for key in changed if key in unseen]
    if edited:
        raise ConflictError(
            f"{rules.remote} has pose {abbreviate(edited)} in {split} with other content, which {rules.folder} "
            "has not seen. Nothing was changed. To replace those poses with the folder's, pass replace=True "
            f"(--replace). To take that content into the folder, run `pose-shards pack {rules.url} FOLDER --replace`. "
            f"If they are other poses, `pose-shards pack FOLDER {rules.url} --renumber` gives yours free ids."
        )


def _check_added(split: str, difference: Difference, remote: Remote, rules: Rules) -> None:
    retired = id_ranges.union(*(manifest.removed_ids for manifest in remote.manifests.values()))
    removed_here = remote.manifests.get(split, Manifest()).removed_ids
    # With no record of a sync, any id that the remote set has retired may have been lost since the folder saw it.
    lost = rules.sync.ids.get(split, ()) if rules.sync else removed_here
    returning, reused = [], []
    for key in difference.added:
        if not isinstance(key, int):
            continue
        content = difference.new[key]
        name = content.name and content.name[1]
        records = remote.removals.of_pose(key, name)
        is_known_under_id = any((record.pose_id, record.name) == (key, name) for record in records)
        unseen_removals = [record for record in records if record not in rules.own_removals]
        if name is not None and id_ranges.contains(retired, key) and not is_known_under_id:
            is_ours = rules.sync is not None and id_ranges.contains(lost, key)
            if is_ours:
                returning.append(key)
            else:
                reused.append(key)
        elif id_ranges.contains(lost, key) or any(_is_same(content, record) for record in unseen_removals):
            returning.append(key)
    if returning:
        raise ConflictError(
            f"Pose {abbreviate(returning)} in {split} was removed from {rules.remote}, and {rules.folder} still has "
            "it. Nothing was changed. Remove it from the folder too, or bring it back with replace=True (--replace)."
        )
    _refuse_reused_ids(reused, rules)


def _is_same(content: PoseContent, record: Removal) -> bool:
    common = [(column, digest) for column, digest in record.columns if column in content.columns]
    return bool(common) and all(content.columns[column] == digest for column, digest in common)


def _refuse_reused_ids(ids: Sequence[int], rules: Rules) -> None:
    if ids:
        raise ConflictError(
            f"In {rules.remote}, the id {abbreviate(ids)} has meant another pose than it does in {rules.folder}. "
            f"Nothing was changed. `pose-shards pack FOLDER {rules.url}` adds named poses under free ids. To give "
            "the ids a new meaning, pass replace=True (--replace)."
        )


def settings_of(version: Manifests) -> dict[str, Any]:
    """Return each setting that is set, by a key that names it in messages."""
    values = {f"{key} in {split}": getattr(manifest, key) for split, manifest in version.items() for key in SETTINGS}
    return {key: value for key, value in values.items() if value is not None}


def _chosen(key: str, ours: Any, theirs: Any, rules: Rules) -> Any:
    if rules.replace and ours is not None:
        return ours
    try:
        return merging.three_way(ours, theirs, rules.base_of(key, theirs))
    except ValueError:
        raise ConflictError(
            f"{rules.remote} has other {key}, which {rules.folder} has not seen. Nothing was changed. To replace it "
            "with the folder's, pass replace=True (--replace)."
        ) from None


def with_remote_settings(local: Manifests, remote: Manifests, rules: Rules) -> dict[str, Manifest]:
    """Return the folder's manifests, with the settings that were made or changed on the remote set."""
    version = dict(local)
    for split in local.keys() & remote.keys():
        ours, theirs = local[split], remote[split]
        is_same_geometry = Geometry.from_dict(ours.geometry or {}) == Geometry.from_dict(theirs.geometry or {})
        their_geometry = ours.geometry if is_same_geometry else theirs.geometry
        version[split] = replace(
            ours,
            geometry=_chosen(f"geometry in {split}", ours.geometry, their_geometry, rules),
            metadata=_chosen(f"metadata in {split}", ours.metadata, theirs.metadata, rules),
            pose_prefix=theirs.pose_prefix if ours.pose_prefix is None else ours.pose_prefix,
            unrecorded_removals=id_ranges.union(ours.unrecorded_removals, theirs.unrecorded_removals),
            unknown=theirs.unknown | ours.unknown,
        )
    root = version["train"]
    if root.geometry and root.geometry != local["train"].geometry:
        columns = {name: name for manifest in version.values() for name in manifest.schema}
        geometry, gone = roles.in_columns(root.geometry, columns)
        if gone:
            version["train"] = replace(root, geometry=geometry)
    return version


def documents_to_send(ours: Contribution, theirs: Contribution, rules: Rules) -> Contribution:
    """Return the part of the folder's card, licence and sheet that it has changed since both sides last agreed."""
    their_values = theirs.values()
    chosen = {}
    for key, value in ours.values().items():
        if key in ours.metadata:
            continue  # The caller has given it.
        other = their_values.get(key)
        if isinstance(value, list) and isinstance(other, list):
            if digest_of(value) != rules.base_of(key, other):
                chosen[key] = document.merged_list(key, other, value)
            continue
        try:
            if _chosen(key, value, other, rules) == value:
                chosen[key] = value
        except ConflictError:
            if key in LICENCE_KEYS:
                raise
            logger.info("%s keeps its own %s, which differs from that of %s.", rules.remote, key, rules.folder)
    return ours.with_values(chosen, frozenset(rules.sync.paragraphs if rules.sync else ()))
