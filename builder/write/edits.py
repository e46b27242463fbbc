"""The calls that change a set in place: `declare`, `remove` and `index`."""

import bisect
import contextlib
import os
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

from ..errors import DamagedError, MissingError, UsageError, abbreviate, warn
from ..format import id_ranges, takes
from ..format.manifest import Manifest
from ..format.versions import Manifests
from ..geometry import roles
from ..geometry.declaration import Geometry
from ..read.reader import tables_of
from ..read.rows.keys import listed
from ..read.views import check_fields
from ..shards import contents
from ..shards import snapshot as snapshots
from ..shards.indexed_shard import IndexedShard
from ..shards.prefetch_pool import load_indexes
from ..shards.snapshot import Snapshot
from ..storage.local import PathLike
from . import merging, removed_poses
from .pose_ids import name_checksum
from .poses import checked_id, stored_poses
from .reports import PackReport
from .targets.destinations import Destination, refuse_bare_hub_id
from .targets.target import Target
from .transaction import Transaction

_Splits = Mapping[str, list[IndexedShard]]


def declare(
    folder: Destination,
    geometry: Geometry,
    *,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Store the geometry of a set, for all its splits, in the place of an earlier one. No tar is rewritten.

    Args:
        folder: The set: a local path, hf://datasets/user/repo[@branch] or s3://bucket/prefix.
        geometry: The roles, the conventions and the skeleton.
        token: The token for the Hub.
        storage_options: The options of s3fs.

    Raises:
        UsageError: No row has a field that the geometry names, or its shape does not fit its role.
        MissingError: There is no set.
    """
    refuse_bare_hub_id(folder)
    change = Transaction(folder, token=token, storage_options=storage_options)
    check_fields_in(change.target, geometry)
    with change:
        change.adopt_bare_tars("train")
        change.target.existing_head()
        merging.set_geometry(change, geometry)
        change.commit()


def check_fields_in(target: Target, geometry: Geometry) -> None:
    check_fields(list(tables_of(target.source()).values()), geometry, epoch=0)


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

    The removal is committed whole or not at all. The ids of removed poses are not handed out again, and later writes
    pass the same content over until they are given `replace`.

    Args:
        folder: The set: a local path, hf://datasets/user/repo[@branch] or s3://bucket/prefix.
        poses: Ids or names. In a set of takes, the names of whole takes.
        columns: Names of columns, such as "depth".
        split: By default, columns go from every split, and a pose from the one split that has it.
        dry_run: Fill the report, and write nothing.
        workers: The number of processes. By default, one for each core.
        progress: Whether to show a progress bar. By default, only on a terminal.
        token: The token for the Hub.
        storage_options: The options of s3fs.

    Returns:
        The counts, the shards that were rewritten, and what still holds the removed data.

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
    if not dry_run:
        change.target.finish_interrupted_write()
    head = change.head
    splits = _editable_splits(change.target, head, split)
    ids: Mapping[str, set[int] | None] = (
        dict.fromkeys(splits) if poses is None else _ids_by_split(splits, listed(poses))
    )
    if columns:
        _check_columns(splits, ids, columns)
        if head.has_takes:
            columns = [*columns, *map(takes.table_column, columns)]
        change.amend("train", _without_gone_roles)
    with change:
        for name, chosen in ids.items():
            change.delete(chosen, columns or (), name)
        change.commit()
    if dry_run:
        return change.report
    change.report.still_held_by = _holders(change.target, ids, columns or ())
    if columns and head.root.geometry:
        _, gone = _geometry_in(head.root.geometry, change.head.manifests)
        if gone:
            warn(f"The geometry no longer names {abbreviate(gone, 20)}, which the set does not have any more.")
    return change.report


def _holders(target: Target, ids: Mapping[str, set[int] | None], columns: Collection[str]) -> list[str]:
    """Say what still has the poses or the columns that were just removed."""
    tagged = snapshots.tagged_snapshots(target.source()) if target.tags() else {}
    tags = [name for name, snapshot in tagged.items() if _has_any(snapshot, ids, columns)]
    of_tags = [f"the tag {abbreviate(tags, 20)}"] if tags else []
    return [*of_tags, *target.what_keeps_old_versions()]


def _has_any(snapshot: Snapshot, ids: Mapping[str, set[int] | None], columns: Collection[str]) -> bool:
    for split, chosen in ids.items():
        shards = [shard for shard in snapshot.shards(split).values() if not columns or shard.schema.keys() & columns]
        if chosen is None and shards:
            return True
        with contextlib.suppress(DamagedError):  # The removal is done, whatever is wrong with a tag.
            if chosen and removed_poses.ids_among(shards, id_ranges.of_ids(chosen)):
                return True
    return False


def _editable_splits(target: Target, head: Snapshot, split: str | None) -> _Splits:
    entries = [entry for manifest in head.manifests.values() for entry in manifest.shards]
    if not entries:
        snapshots.open_snapshot(target.source())  # It raises if there are no tars either.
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
            if shard.entry.frames:
                present -= {contents.NAME_COLUMN, *(shard.schema.keys() - takes.frame_schema(shard.schema).keys())}
    absent = [name for name in columns if name not in present]
    if absent:
        raise UsageError(
            f"Those poses have no column {abbreviate(absent)}. They have {abbreviate(sorted(present), 20)}."
        )


def _ids_by_split(splits: _Splits, poses: list[int | str]) -> dict[str, set[int]]:
    if any(shards[0].entry.frames for shards in splits.values()):
        return _ids_of_takes(splits, poses)
    homes = _homes(splits, poses)
    absent = [f"named {pose!r}" if isinstance(pose, str) else pose for pose in homes if not homes[pose]]
    if absent:
        hint = " If the same removal was interrupted before, it was done." if len(absent) == len(homes) else ""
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


def _ids_of_takes(splits: _Splits, names: list[int | str]) -> dict[str, set[int]]:
    homes: dict[int | str, dict[str, list[int]]] = {}
    for split, shards in splits.items():
        load_indexes(shards)
        for pose_id, segment in (item for shard in shards for item in shard.index.segments.items()):
            homes.setdefault(segment.take, {}).setdefault(split, []).append(pose_id)
    ids: dict[str, set[int]] = {}
    for name in names:
        if name not in homes:
            raise UsageError(
                f"{name!r} is no take, so nothing was removed. A frame cannot be taken out of its video: name a whole "
                f"take, of {abbreviate(list(homes))}. To leave frames out of training, use where() on the reader."
            )
        if len(homes[name]) > 1:
            raise UsageError(f"The take {name} is in {abbreviate(list(homes[name]))}. Say which with split= (--split).")
        [(split, of_take)] = homes[name].items()
        ids.setdefault(split, set()).update(of_take)
    return ids


def _homes(splits: _Splits, poses: list[int | str]) -> dict[int | str, list[tuple[str, int]]]:
    """For each id or name, the split and the id of every pose that it may mean."""
    names = {name_checksum(pose): pose for pose in poses if isinstance(pose, str)}
    ids = sorted({checked_id(pose) for pose in poses if not isinstance(pose, str)})
    homes: dict[int | str, list[tuple[str, int]]] = {pose if isinstance(pose, str) else int(pose): [] for pose in poses}
    for split, shards in splits.items():
        if names:
            load_indexes(shard for shard in shards if contents.NAME_COLUMN in shard.schema)
        for shard in shards:
            low, high = shard.pose_range or (0, -1)
            for pose_id in ids[bisect.bisect_left(ids, low) : bisect.bisect_right(ids, high)]:
                if shard.pose_number(pose_id) is not None:
                    homes[pose_id].append((split, pose_id))
            if names and contents.NAME_COLUMN in shard.schema:
                for pose_id, mark in contents.name_checksums(shard.index).items():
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


def index(
    folder: PathLike,
    force: bool = False,
    *,
    table: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> int:
    """Adopt or repair a folder of tars, with its splits. No tar changes.

    Args:
        folder: A local folder. With `table`, it can also be hf://datasets/user/repo[@branch] or s3://bucket/prefix,
            where only the table is made.
        force: Accept tars that contradict the manifest or the CSV, and forget missing ones.
        table: Also make the table of small fields. One that exists is rebuilt in a local folder in any case.
        workers: The number of processes. By default, one for each core.
        executor: Runs the work in the place of those processes.
        progress: Whether to show a progress bar. By default, only on a terminal.
        token: The token for the Hub.
        storage_options: The options of s3fs.

    Returns:
        The number of shards.

    Raises:
        DamagedError: A tar is missing, or contradicts the manifest or the CSV.
        MissingError: There are no tars.
    """
    refuse_bare_hub_id(folder)
    change = Transaction(
        folder, workers=workers, executor=executor, progress=progress, token=token, storage_options=storage_options
    )
    if change.target.local:
        if not os.path.isdir(change.target.label):
            raise MissingError(f"{folder} does not exist.")
    elif not table or force:
        raise UsageError(f"{folder} is remote, so only its table can be rebuilt there. Pass --table, and no --force.")
    else:
        change.target.existing_head()
    with change:
        if change.target.local:
            change.adopt(force)
        if not change.head.has_poses:
            change.commit()
            raise MissingError(
                f"{folder} holds no tar files, there or in data/. To make shards, run `pose-shards pack`."
            )
        if table or change.has_table(change.head):
            change.rebuild_table()
        change.commit()
    return sum(len(manifest.shards) for manifest in change.head.manifests.values())
