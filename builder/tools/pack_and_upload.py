"""Packing renders and publishing them in one go, which is what scripts/pack_and_upload.py does."""

import os
import tempfile
from dataclasses import dataclass
from typing import Any

from ..errors import ConflictError, MissingError, UsageError, warn
from ..format import versions
from ..write import publish as publishing
from ..write import settings
from ..write.card import documents
from ..write.card.documents import Contribution
from ..write.pack import pack, pack_with
from ..write.publish import PublishReport
from ..write.reports import PackReport
from ..write.targets.folder import FolderTarget
from ..write.targets.hub import HubTarget
from ..write.targets.target import RemoteTarget
from ..write.transaction import Transaction


@dataclass(frozen=True)
class Publishing:
    """The arguments of `publish`."""

    repo_id: str
    private: bool
    script_branch: bool
    revision: str | None
    license: str | None
    delete_missing: bool
    dry_run: bool
    table: bool
    token: str | None


def pack_and_upload(
    src: str, shard_dir: str | None, how: Publishing, options: dict[str, Any]
) -> tuple[PackReport, PublishReport | None]:
    """`options` are those of `pack`. A dry run that has no shards yet has no second report."""
    settings.check_options(options["layout"], options["poses_per_shard"])
    target = publishing.remote_target(how.repo_id, how.revision, how.private, how.script_branch, how.token, None, True)
    if not os.path.isdir(src):
        raise MissingError(f"{src} is no folder.")
    # Hours of packing must not end at a wrong licence or a missing token.
    if isinstance(target, HubTarget):
        target.check_card(Contribution(license=how.license))
    if shard_dir is None and _can_append(target, options):
        return _pack_straight(src, target, how, options)
    if not how.dry_run:
        target.check_access()
    if shard_dir is not None:
        return _pack_and_publish(src, shard_dir, how, options)
    with tempfile.TemporaryDirectory() as folder:
        return _pack_and_publish(src, folder, how, options)


def _can_append(target: RemoteTarget, options: dict[str, Any]) -> bool:
    """Bare tars, or a set of another layout or shard size, can only be replaced whole, from a folder."""
    head = target.head()
    try:
        target.check_paths(head, ())
        settings.settings_of(head, options["split"], options["layout"], options["poses_per_shard"])
    except (ConflictError, UsageError):
        return False
    return True


def _pack_and_publish(
    src: str, folder: str, how: Publishing, options: dict[str, Any]
) -> tuple[PackReport, PublishReport | None]:
    stored = FolderTarget(folder).head()
    options = options | {"layout": options["layout"] or stored.root.layout or "webdataset"}
    packed = pack(src, folder, **options, dry_run=how.dry_run, progress=not how.dry_run)
    if how.dry_run and not stored.manifests:
        return packed, None
    return packed, publishing.publish(folder, **vars(how), replace=options["replace"], progress=True)


def _pack_straight(
    src: str, target: RemoteTarget, how: Publishing, options: dict[str, Any]
) -> tuple[PackReport, PublishReport | None]:
    head = target.head()
    options = options | {"layout": options["layout"] or head.root.layout or "webdataset"}
    choice = {name: options.pop(name) for name in ("modalities", "pattern", "where")}
    change = Transaction(
        target, **options, table=None if how.table else False, dry_run=how.dry_run, progress=not how.dry_run
    )
    brought = Contribution(license=how.license)
    change.bring(brought)
    stored = documents.contribution_of(head.store, "") if head.token else Contribution()
    for note in documents.licence_notes(stored, brought, target.label):
        warn(note)
    packed = pack_with(change, src, **choice, access={})
    if how.delete_missing:
        _remove_other_poses(change, target, how.dry_run)
    if how.dry_run:
        return packed, None
    version: versions.Manifests = target.head().manifests
    if target.sent.commits:
        publishing.note_tree_layout(version, how.repo_id)
    return packed, publishing.report_of(target, version, how.script_branch, dry_run=False)


def _remove_other_poses(change: Transaction, target: RemoteTarget, dry_run: bool) -> None:
    """Those that the renders do not have, in any split."""
    head = target.head()
    removal = Transaction(target, dry_run=dry_run, progress=not dry_run)
    for split in head.manifests:
        stored = {pose_id for shard in head.shards(split).values() for pose_id in shard.index.pose_ids.tolist()}
        others = stored - {pose_id for home, pose_id in change.assigned_ids.values() if home == split}
        if others:
            removal.delete(others, split=split)
    with removal:
        removal.commit()
    change.report.removed = removal.report.removed
    change.report.shards += removal.report.shards
    change.report.preview += removal.report.preview
