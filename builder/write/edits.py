"""`remove` and `index`: changes to a set that bring no new poses."""

import os
from collections.abc import Collection, Iterable
from concurrent.futures import Executor

from ..errors import MissingError, UsageError, abbreviate, warn
from ..geometry import roles
from ..rows.keys import listed
from ..shards import shard_set as shard_sets
from ..shards.shard import Shard
from ..storage.local import PathLike, local_folder
from ..storage.source import locate
from . import adopting
from .poses import checked_id, stored_names, stored_poses
from .reports import PackReport
from .transaction import Transaction


def remove(
    folder: PathLike,
    poses: Iterable[int | str] | int | str | None = None,
    columns: Collection[str] | None = None,
    *,
    split: str | None = None,
    dry_run: bool = False,
    workers: int | None = None,
    progress: bool | None = None,
) -> PackReport:
    """Remove poses, by id or name, or columns, or those columns of those poses. Only their shards are rewritten.

    Without `split`, columns go from every split, and a pose from the one split that has it.
    """
    columns = [columns] if isinstance(columns, str) else columns
    if poses is None and not columns:
        raise UsageError("Say which poses or columns to remove.")
    if columns is not None and not columns:
        raise UsageError("columns is empty. To remove whole poses, leave it out.")
    shard_set = shard_sets.open_set(locate(local_folder(folder)))
    splits = {name: shard_set.split(name).shards for name in ([split] if split else shard_set.filled)}
    for name, shards in splits.items():
        home = shard_set.splits["train"].folder + shard_sets.folder_of(name)
        if not all(it.entry and not it.entry.compressed and it.pose_range and it.folder == home for it in shards):
            raise UsageError(f"{folder} has tars that cannot be edited in place. Pack it into a new folder first.")
    ids: dict[str, set[int] | None] = dict.fromkeys(splits)
    if poses is not None:
        ids = dict(_by_split(splits, listed(poses)))
    there = {
        column
        for name, chosen in ids.items()
        for shard in (splits[name] if columns else ())
        for column in (shard.schema if chosen is None else _columns_of(shard, chosen))
    }
    if absent := [name for name in columns or () if name not in there]:
        raise UsageError(f"Those poses have no column {abbreviate(absent)}. They have {abbreviate(sorted(there), 20)}.")
    report = PackReport()
    # Every split is checked before the first is written.
    for checking in (True, False) if len(ids) > 1 and not dry_run else (dry_run,):
        for name, chosen in ids.items():
            own_report = report if checking == dry_run else None
            with Transaction(
                folder, name, workers=workers, progress=progress, dry_run=checking, report=own_report
            ) as change:
                change.delete(chosen, columns or ())
                change.commit()
    if columns and not dry_run:
        _forget_roles(folder)
    return report


def _columns_of(shard: Shard, ids: set[int]) -> set[str]:
    return {column for pose in stored_poses(shard, ids).values() for column in pose.match.cells}


def _by_split(splits: dict[str, list[Shard]], poses: list[int | str]) -> dict[str, set[int]]:
    homes: dict[int | str, list[tuple[str, int]]] = {
        pose if isinstance(pose, str) else checked_id(pose): [] for pose in poses
    }
    by_name = any(isinstance(pose, str) for pose in homes)
    for split, shard in ((split, shard) for split, shards in splits.items() for shard in shards):
        names = stored_names(shard) if by_name else {}
        numbered: dict[int | str, int] = {
            pose: pose for pose in homes if isinstance(pose, int) and shard.pose_number(pose) is not None
        }
        for pose, pose_id in [*numbered.items(), *((name, pose_id) for pose_id, name in names.items())]:
            homes.get(pose, []).append((split, pose_id))
    if absent := [f"named {pose!r}" if isinstance(pose, str) else pose for pose in homes if not homes[pose]]:
        raise UsageError(f"There is no pose {abbreviate(absent)}, so nothing was removed.")
    ids: dict[str, set[int]] = {}
    for pose, found in homes.items():
        if len(found) > 1:
            remedy = "its id" if len({split for split, _ in found}) == 1 else "split= (--split)"
            places = abbreviate([f"{split} as {pose_id}" for split, pose_id in found])
            raise UsageError(f"Pose {pose} is in {places}. Say which with {remedy}.")
        ids.setdefault(found[0][0], set()).add(found[0][1])
    return ids


def _forget_roles(folder: PathLike) -> None:
    """A geometry must not name a column that is gone."""
    with Transaction(folder) as change:
        manifests = change.folder.manifests()
        if geometry := manifests[""].geometry:
            kept, gone = roles.in_columns(geometry, {name: name for each in manifests.values() for name in each.schema})
            if gone:
                change.declare(geometry=kept)
                change.commit()
                warn(f"The geometry no longer names {abbreviate(gone, 20)}, which the set does not have any more.")


def index(
    folder: PathLike,
    force: bool = False,
    *,
    workers: int | None = None,
    executor: Executor | None = None,
    progress: bool | None = None,
) -> int:
    """Adopt or repair a folder of tars, with its splits. Returns the number of shards.

    A tar that is missing, or that contradicts the manifest or the CSV, is an error unless `force` is set.
    """
    if not os.path.isdir(local_folder(folder)):
        raise MissingError(f"{folder} does not exist.")
    with Transaction(folder, workers=workers, executor=executor, progress=progress) as change:
        with change.folder.lock():
            count = adopting.adopt(change.folder, change.runner, force)
        change.commit()
    if not count:
        raise MissingError(f"{folder} holds no tar files, there or in data/. To make shards, run `pose-shards pack`.")
    return count
