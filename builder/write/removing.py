"""`remove`: taking poses or columns out of a set."""

import bisect
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from ..errors import UsageError, abbreviate, warn
from ..format.manifest import Manifest
from ..format.versions import Manifests
from ..geometry import roles
from ..read import fetching
from ..read.rows.keys import listed
from ..shards import contents
from ..shards import shard_set as shard_sets
from ..shards.indexed_shard import IndexedShard
from ..storage.local import PathLike
from .pose_ids import name_mark
from .poses import checked_id, stored_poses
from .reports import PackReport
from .targets.destinations import refuse_bare_hub_id
from .targets.folder import FolderTarget
from .targets.target import Head, Target
from .transaction import Transaction

_Splits = Mapping[str, list[IndexedShard]]


def remove(
    folder: PathLike,
    poses: Iterable[int | str] | int | str | None = None,
    columns: Collection[str] | None = None,
    *,
    split: str | None = None,
    dry_run: bool = False,
    workers: int | None = None,
    progress: bool | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> PackReport:
    """Remove poses, or columns, or those columns of those poses. Only their shards are rewritten.

    The removal lands whole or not at all. The ids of removed poses are not handed out again.

    Args:
        folder: The set: a local path, hf://datasets/user/repo[@branch] or s3://bucket/prefix.
        poses: Ids or names.
        columns: Names of columns, such as "depth".
        split: By default, columns go from every split, and a pose from the one split that has it.
        dry_run: Fill the report, and write nothing.
        workers: The number of processes. By default, one for each core.
        progress: Whether to show a progress bar. By default, only on a terminal.
        token: The token for the Hub.
        storage_options: The options of s3fs.

    Returns:
        The counts, and the shards that were rewritten.

    Raises:
        UsageError: A pose or a column is not there, or a pose would have no view left. Nothing is removed then.
        MissingError: There is no set.
    """
    columns = [columns] if isinstance(columns, str) else columns
    if poses is None and not columns:
        raise UsageError("Say which poses or columns to remove.")
    if columns is not None and not columns:
        raise UsageError("columns is empty. To remove whole poses, leave it out.")
    refuse_bare_hub_id(folder)
    change = Transaction(
        folder, workers=workers, progress=progress, dry_run=dry_run, token=token, storage_options=storage_options
    )
    head = change.target.head()
    if isinstance(change.target, FolderTarget) and change.target.was_interrupted and not dry_run:
        with change.target:  # This finishes the other write, also if this one is then refused.
            head = change.target.head()
    splits = _editable_splits(change.target, head, split)
    ids: Mapping[str, set[int] | None] = (
        dict.fromkeys(splits) if poses is None else _ids_by_split(splits, listed(poses))
    )
    if columns:
        _check_columns(splits, ids, columns)
        change.amend("train", _without_gone_roles)
    with change:
        for name, chosen in ids.items():
            change.delete(chosen, columns or (), name)
        change.commit()
    if columns and head.root.geometry and not dry_run:
        _, gone = _geometry_in(head.root.geometry, change.target.head().manifests)
        if gone:
            warn(f"The geometry no longer names {abbreviate(gone, 20)}, which the set does not have any more.")
    return change.report


def _editable_splits(target: Target, head: Head, split: str | None) -> _Splits:
    entries = [entry for manifest in head.manifests.values() for entry in manifest.shards]
    if not entries:
        shard_sets.open_set(target.source())  # It raises if there are no tars either.
    if not entries or any(
        each.compressed or each.split or each.pose_start is None or "/" in each.name for each in entries
    ):
        raise UsageError(f"{target.label} has tars that cannot be edited in place. Pack it into a new folder first.")
    splits = {name: list(head.shards(name).values()) for name in head.manifests if head.manifest(name).shards}
    if split and split not in splits:
        raise UsageError(f"{target.label} has no split {split!r}. It has {abbreviate(list(splits))}.")
    return {split: splits[split]} if split else splits


def _check_columns(splits: _Splits, ids: Mapping[str, set[int] | None], columns: Collection[str]) -> None:
    present: set[str] = set()
    for split, chosen in ids.items():
        for shard in splits[split]:
            if chosen is None:
                present.update(shard.schema)
            else:
                present.update(column for pose in stored_poses(shard, chosen).values() for column in pose.match.cells)
    absent = [name for name in columns if name not in present]
    if absent:
        raise UsageError(
            f"Those poses have no column {abbreviate(absent)}. They have {abbreviate(sorted(present), 20)}."
        )


def _ids_by_split(splits: _Splits, poses: list[int | str]) -> dict[str, set[int]]:
    homes = _homes(splits, poses)
    absent = [f"named {pose!r}" if isinstance(pose, str) else pose for pose in homes if not homes[pose]]
    if absent:
        hint = " If the same removal was interrupted before, it had landed." if len(absent) == len(homes) else ""
        raise UsageError(f"There is no pose {abbreviate(absent)}, so nothing was removed.{hint}")
    ids: dict[str, set[int]] = {}
    for pose, places in homes.items():
        if len(places) > 1:
            remedy = "its id" if len({split for split, _ in places}) == 1 else "split= (--split)"
            listing = abbreviate([f"{split} as {pose_id}" for split, pose_id in places])
            raise UsageError(f"Pose {pose} is in {listing}. Say which with {remedy}.")
        split, pose_id = places[0]
        ids.setdefault(split, set()).add(pose_id)
    return ids


def _homes(splits: _Splits, poses: list[int | str]) -> dict[int | str, list[tuple[str, int]]]:
    """For each id or name, the split and the id of every pose that it may mean."""
    names = {name_mark(pose): pose for pose in poses if isinstance(pose, str)}
    ids = sorted({checked_id(pose) for pose in poses if not isinstance(pose, str)})
    homes: dict[int | str, list[tuple[str, int]]] = {pose if isinstance(pose, str) else int(pose): [] for pose in poses}
    for split, shards in splits.items():
        if names:
            fetching.load_indexes(shard for shard in shards if contents.NAME_COLUMN in shard.schema)
        for shard in shards:
            low, high = shard.pose_range or (0, -1)
            for pose_id in ids[bisect.bisect_left(ids, low) : bisect.bisect_right(ids, high)]:
                if shard.pose_number(pose_id) is not None:
                    homes[pose_id].append((split, pose_id))
            if names and contents.NAME_COLUMN in shard.schema:
                for pose_id, mark in contents.name_marks(shard.index).items():
                    if mark in names:
                        homes[names[mark]].append((split, pose_id))
    return homes


def _geometry_in(geometry: dict[str, Any], version: Manifests) -> tuple[dict[str, Any], list[str]]:
    return roles.in_columns(geometry, {name: name for manifest in version.values() for name in manifest.schema})


def _without_gone_roles(version: Manifests) -> Manifest:
    """A geometry must not name a column that is gone."""
    root = version["train"]
    if not root.geometry:
        return root
    geometry, gone = _geometry_in(root.geometry, version)
    return replace(root, geometry=geometry) if gone else root
