"""`tag`, `tags` and `restore`: naming the versions of a set, and going back to one."""

import functools
from dataclasses import replace
from typing import Any

from ..errors import UsageError, logger
from ..format import id_ranges, versions
from ..format.manifest import Manifest
from ..shards.snapshot import Snapshot, tags_of
from ..storage.local import PathLike
from ..storage.source import locate
from . import removed_poses
from .card import sheets
from .card.documents import NO_SHEET, SHEET, Contribution
from .planning import Replacement
from .targets.destinations import refuse_bare_hub_id, target_at
from .targets.target import Target
from .transaction import Transaction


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
    target = target_at(dest, {"token": token, "storage_options": storage_options})
    target.existing_head()
    with target, target.exclusive():
        if delete:
            target.delete_tag(name)
            return None
        version = target.version(revision) if revision else target.existing_head()
        target.create_tag(name, version)
        return version.revision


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
    return tags_of(locate(source, None, token, storage_options))


def restore(
    dest: PathLike,
    revision: str,
    *,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> str:
    """Make a set equal to an earlier version, in all its splits, by a new change. No tar is downloaded or rewritten.

    The poses, the geometry and the metadata go back, and files that were lost or overwritten are mended. The tags,
    and what you wrote in the card, stay. The replaced version gets a tag `before-restore-...` unless it has one.

    Args:
        dest: The set: a local path, hf://datasets/user/repo[@branch] or s3://bucket/prefix.
        revision: A tag or a revision.
        token: The token for the Hub.
        storage_options: The options of s3fs.

    Returns:
        The revision that the set has afterwards.

    Raises:
        MissingError: There is no set or no such revision, or a file of that version has gone. Nothing is changed then.
    """
    refuse_bare_hub_id(dest)
    change = Transaction(dest, token=token, storage_options=storage_options)
    before = change.target.existing_head()
    origin = change.target.version(revision)
    with change, change.target.exclusive():
        change.replace_all(functools.partial(_restoration, change.target, origin, f"Restore {revision}"))
        change.commit()
    if before.has_table and not origin.has_table:
        logger.warning(
            "%s had no table, so the set has none now. `pose-shards index --table` makes it again.", revision
        )
    return change.head.revision


def _restoration(target: Target, origin: Snapshot, message: str, head: Snapshot) -> Replacement:
    # What was removed stays on record, so the head's record takes the place of the origin's.
    root = replace(origin.root, removals=None)
    origin = replace(origin, manifests={**origin.manifests, "train": root})
    change = target.restoration(origin, head)
    version = _with_retired_ids(change.manifests, origin, head)
    if versions.revision_of(head.manifests) != versions.revision_of(version):
        _tag_replaced_version(target, head)
    brought = Contribution()
    if sheets.has_our_sheet(head):
        brought = Contribution(drawn_sheet=origin.store.read(SHEET) if sheets.has_our_sheet(origin) else NO_SHEET)
    return Replacement(replace(change, manifests=version, message=message, brought=brought))


def _with_retired_ids(version: versions.Manifests, origin: Snapshot, head: Snapshot) -> dict[str, Manifest]:
    """The ids that a restore takes away must not be handed out again, since they meant other poses."""
    retired = {}
    for split, manifest in head.manifests.items():
        staying = {entry.sha256 for entry in origin.manifest(split).shards}
        going = [shard for shard in head.shards(split).values() if shard.sha256 not in staying]
        retired[split] = id_ranges.union(manifest.removed_ids, removed_poses.ids_of(going))
    return removed_poses.with_retired_ids(version, retired, {split: origin.shards(split).values() for split in version})


def _tag_replaced_version(target: Target, head: Snapshot) -> None:
    name = next((name for name, revision in target.tags().items() if revision == head.revision), None)
    if name is None:
        name = f"before-restore-{head.revision[:8]}"
        target.create_tag(name, head, may_be_damaged=True)
    logger.info("The version that is replaced has the tag %s.", name)
