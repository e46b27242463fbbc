"""`tag`, `tags` and `restore`: naming the versions of a set, and going back to one."""

import contextlib
from dataclasses import replace
from typing import Any

from ..errors import DamagedError, UsageError, warn
from ..format import id_ranges, versions
from ..format.manifest import Manifest
from ..read import fetching
from ..shards import tags as stored_tags
from ..storage.local import PathLike
from ..storage.source import locate
from .card.documents import Contribution
from .targets.destinations import refuse_bare_hub_id, target_at
from .targets.target import Change, Head


def tag(
    dest: PathLike,
    name: str,
    delete: bool = False,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> str | None:
    """Give the latest version of a set a name, which keeps that version whatever is written later.

    No file is copied. On the Hub, this is a git tag.

    Args:
        dest: The set: a local path, hf://datasets/user/repo[@branch] or s3://bucket/prefix.
        name: A name such as "v1", which is then a valid `revision=`.
        delete: Delete the tag, and with it the files that only it kept. The Hub keeps those in its history.
        revision: Tag this version, and not the latest.
        token: The token for the Hub.
        storage_options: The options of s3fs.

    Returns:
        The revision that was tagged, or None with `delete`.

    Raises:
        ConflictError: The tag exists, and names another version.
        MissingError: There is no set, or no such revision.
        UsageError: The name cannot be a tag, or there is no such tag to delete.
    """
    if delete and revision:
        raise UsageError("A tag is deleted by its name alone. Leave the revision out.")
    if not delete:
        versions.check_tag_name(name)
    refuse_bare_hub_id(dest)
    target = target_at(dest, token, storage_options)
    target.existing_head()
    with target:
        if delete:
            target.delete_tag(name)
            return None
        return target.create_tag(name, revision)


def tags(
    source: PathLike, *, token: str | bool | None = None, storage_options: dict[str, Any] | None = None
) -> dict[str, str]:
    """List the tags of a set.

    Args:
        source: A folder, a Hub id or a URL.
        token: The token for the Hub.
        storage_options: The options for an fsspec URL.

    Returns:
        The revision of each tag, by its name.

    Raises:
        MissingError: The source does not exist.
    """
    return stored_tags.tags_of(locate(source, None, token, storage_options))


def restore(
    dest: PathLike,
    revision: str,
    *,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> str:
    """Make a set equal to an earlier version, in all its splits, by a new change. No tar is downloaded or rewritten.

    The poses, the geometry and the metadata go back. The tags, and what you wrote in the card, stay. To keep the
    version that is replaced, tag it first.

    Args:
        dest: The set: a local path, hf://datasets/user/repo[@branch] or s3://bucket/prefix.
        revision: A tag or a revision.
        token: The token for the Hub.
        storage_options: The options of s3fs.

    Returns:
        The revision that the set has afterwards.

    Raises:
        MissingError: There is no set, or no such revision.
    """
    refuse_bare_hub_id(dest)
    target = target_at(dest, token, storage_options)
    before = target.existing_head()
    origin = target.version(revision)
    version = versions.with_tar_locations(origin.manifests, target.restored_location)

    def plan(head: Head) -> Change | None:
        restored = _with_removed_ids(version, origin, head)
        return None if restored == head.manifests else Change(restored, f"Restore {revision}", origin=origin)

    with target:
        target.land(plan)
        target.tidy(Contribution())
    if _has_table(before) and not _has_table(origin):
        warn(f"{revision} had no table, so {target.label} has none now. `pose-shards index --table` makes it again.")
    return target.revision_of(target.head())


def _has_table(head: Head) -> bool:
    return any(manifest.table is not None for manifest in head.manifests.values())


def _with_removed_ids(version: versions.Manifests, origin: Head, head: Head) -> dict[str, Manifest]:
    """The ids that a restore takes away must not be handed out again, since they meant other poses."""
    restored = dict(version)
    for split, manifest in head.manifests.items():
        going = _ids_in_other_shards(head, origin, split)
        coming = _ids_in_other_shards(origin, head, split)
        removed = id_ranges.without(id_ranges.union(manifest.removed_ids, id_ranges.of_ids(going)), coming)
        home = split if split in restored else "train"
        restored[home] = replace(restored[home], removed_ids=id_ranges.union(restored[home].removed_ids, removed))
    return restored


def _ids_in_other_shards(version: Head, other: Head, split: str) -> list[int]:
    """The ids in those shards of `version` that `other` does not have."""
    shared = {entry.sha256 for entry in other.manifest(split).shards}
    shards = [shard for shard in version.shards(split).values() if shard.version not in shared and shard.pose_range]
    fetching.load_indexes(shards)
    ids = []
    for shard in shards:
        with contextlib.suppress(DamagedError):  # A restore is also a way to repair a set.
            ids += shard.index.pose_ids.tolist()
    return ids
