"""Packing renders and publishing them in one go, which is what scripts/pack_and_upload.py does."""

import contextlib
import os
import shlex
import tempfile
from dataclasses import dataclass
from typing import Any

from ..errors import ConflictError, MissingError, ShardError, UsageError, logger
from ..write import publish, settings
from ..write.card import documents
from ..write.card.documents import Contribution
from ..write.edits import declare
from ..write.pack import Choice, pack, pack_with
from ..write.publish import PublishReport
from ..write.reports import PackReport
from ..write.targets.folder import FolderTarget
from ..write.targets.target import RemoteTarget, Target
from ..write.transaction import Transaction
from .check import check

_CHECKED_ROWS = 128


@dataclass(frozen=True)
class Publishing:
    """The arguments of `publish`."""

    repo_id: str
    private: bool | None
    script_branch: bool
    revision: str | None
    license: str | None
    delete_missing: bool
    dry_run: bool
    table: bool
    allow_gps: bool
    token: str | None


def pack_and_upload(
    src: str, shard_dir: str | None, how: Publishing, options: dict[str, Any]
) -> tuple[PackReport, PublishReport | None]:
    """`options` are those of `pack`. A dry run that has no shards yet has no second report."""
    settings.check_options(options["layout"], options["poses_per_shard"])
    target = publish.remote_target(
        how.repo_id, how.revision, how.script_branch, {"private": how.private, "token": how.token, "progress": True}
    )
    if not os.path.isdir(src):
        raise MissingError(f"{src} is no folder.")
    # Hours of packing must not end at a wrong licence or a missing token.
    target.check_card(Contribution.of_licence(how.license))
    if shard_dir is None and _can_append(target, options):
        return _pack_straight(src, target, how, options)
    if not how.dry_run:
        target.check_access()
    has_geometry = bool(target.head().root.geometry)
    if shard_dir is not None:
        return _pack_and_publish(src, shard_dir, how, options, has_geometry)
    with tempfile.TemporaryDirectory() as folder:
        return _pack_and_publish(src, folder, how, options, has_geometry)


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
    src: str, folder: str, how: Publishing, options: dict[str, Any], target_has_geometry: bool
) -> tuple[PackReport, PublishReport | None]:
    stored = FolderTarget(folder).head()
    options = options | {"layout": options["layout"] or stored.root.layout or "webdataset"}
    packed = pack(src, folder, **options, dry_run=how.dry_run, progress=not how.dry_run)
    if how.dry_run and not stored.manifests:
        return packed, None
    if not how.dry_run and not target_has_geometry:
        _declare_if_proved(FolderTarget(folder), how.repo_id)
    return packed, publish.publish(
        folder, **vars(how), layout=options["layout"], replace=options["replace"], progress=True
    )


def _pack_straight(
    src: str, target: RemoteTarget, how: Publishing, options: dict[str, Any]
) -> tuple[PackReport, PublishReport | None]:
    head = target.head()
    options = options | {"layout": options["layout"] or head.root.layout or "webdataset"}
    choice = Choice(*(options.pop(name) for name in Choice._fields))
    table = None if how.table else False
    change = Transaction(
        target, **options, table=table, allow_gps=how.allow_gps, dry_run=how.dry_run, progress=not how.dry_run
    )
    brought = Contribution.of_licence(how.license)
    change.bring(brought)
    stored = documents.contribution_of(head.store, "") if head.token else Contribution()
    documents.warn_of_missing_terms(stored | brought, target.label)
    packed = pack_with(change, src, choice, access={})
    if how.delete_missing:
        _remove_other_poses(change, target, how.dry_run)
    if how.dry_run:
        return packed, None
    _declare_if_proved(target, target.address.url)
    head = target.head()
    packed.revision = head.revision
    if target.sent.commits:
        publish.note_tree_layout(head.manifests, how.repo_id)
    return packed, publish.report_of(target, head, head.manifests, how.script_branch, dry_run=False)


def _declare_if_proved(target: Target, place: str) -> None:
    """Without a geometry, the first `crop` of whoever loads the set would fail. `place` names the set in a command."""
    if target.head().root.geometry:
        return
    report = None
    with contextlib.suppress(ShardError):  # The poses are stored, and the command below names the fault.
        report = check(target.source(), sample=_CHECKED_ROWS, progress=False)
    if report and report.ok and report.geometry:
        declare(target, report.geometry)
        logger.info("Declared the geometry that the data shows: %s.", ", ".join(report.geometry.fields().values()))
    else:
        logger.info(
            "The data proves no geometry, which `crop` needs. To see a proposal and declare it, run "
            "`pose-shards check %s --save`, with `--geometry FILE` for roles of your own.",
            shlex.quote(place),
        )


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
