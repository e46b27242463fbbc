"""`pack`: from a folder of renders, from other shards or from a reader, to a shard set."""

import os
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, Literal

from ..errors import MissingError, UsageError, abbreviate, counted, warn
from ..format import tar
from ..format.manifest import Manifest
from ..naming import discover_poses, gaps, layouts, templates
from ..naming.discover_poses import Candidate, Findings
from ..read import queries
from ..read.reader import ShardReader, epoch_of, tables_of
from ..rows.row_table import RowTable
from ..rows.skipping import Skipper
from ..shards import shard_set as shard_sets
from ..storage.local import PathLike
from ..storage.local_store import LocalStore
from ..storage.source import is_hub_id
from . import pose_ids, repacking
from .poses import NO_ID, LooseFiles, Pose, stored_poses
from .reports import PackReport
from .split_folder import SplitFolder
from .transaction import Transaction

Layout = Literal["tree", "webdataset"]


def pack(
    src: PathLike | ShardReader,
    dest: PathLike,
    poses_per_shard: int | None = None,
    layout: Layout | None = None,
    modalities: Collection[str] | None = None,
    pattern: Mapping[str, str] | None = None,
    split: str = "train",
    replace: bool = False,
    workers: int | None = None,
    executor: Executor | None = None,
    *,
    update: bool = False,
    renumber: bool = False,
    where: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    progress: bool | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> PackReport:
    """Add the poses of `src` to the shards in `dest`. A pose that is there already must be the same.

    `src` holds folders pose_N/{modality}/{file} or files that `pattern` describes, or is a shard set or a reader. Of
    shards, `where` keeps the rows with these values. `poses_per_shard` and `layout` default to what `dest` has, and
    else to 500 and "tree". Shards are written by `workers` processes, or on `executor`.

    For ids that are taken, `update` adds or replaces single files, `replace` replaces whole poses, and `renumber` gives
    the new poses free ids. `revision`, `token` and `storage_options` are for a remote `src`.
    """
    folder, report = SplitFolder(dest, split), PackReport()
    modalities = [modalities] if isinstance(modalities, str) else modalities

    def transaction(name: str, like: Manifest | None = None) -> Transaction:
        return Transaction(
            dest, name, poses_per_shard, layout, replace, update=update, renumber=renumber, like=like, workers=workers,
            executor=executor, progress=progress, dry_run=dry_run, report=report,
        )  # fmt: skip

    change = transaction(split)  # It refuses bad options before the source is searched.
    if isinstance(src, ShardReader) or (pattern is None and _is_shard_set(src)):
        access = {"revision": revision, "token": token, "storage_options": storage_options}
        for name, table in _source_tables(src, folder, modalities, pattern, where, access).items():
            with transaction(name, table.sets[0].manifest) as change:
                repacking.put_table(change, table, modalities, epoch_of(src))
                change.commit()
        return report
    if where or revision:
        raise UsageError(f"where and revision need shards as the source, and {src} holds loose files. Pack them first.")
    findings = _find(src, folder, modalities, pattern, update)
    report.junk, report.excluded, report.left_out = findings.junk, findings.excluded, findings.left_out
    poses = loose_poses(findings.poses, [pose_ids.pose_number(pose.title) for pose in findings.poses])
    seen = gaps.Survey() if update else survey(findings.poses, folder, layout)
    if not dry_run:
        _warn(src, findings, seen)
    with change:
        change.put(poses)
        change.commit(find_prefix=not update)
    if dry_run:
        matches = [] if update else [gaps.matches_text(findings.poses[0], change.first_id)]
        report.preview[:0] = [*matches, _notes(src, findings, seen)]
    return report


def loose_poses(candidates: Sequence[Candidate], ids: Sequence[int | None]) -> list[Pose]:
    """Those with no id are known by their titles."""
    poses = [
        Pose(NO_ID, each.names, LooseFiles(each), each.title)
        if pose_id is None
        else Pose(pose_id, each.names, LooseFiles(each))
        for each, pose_id in zip(candidates, ids, strict=True)
    ]
    numbered = [at for at, pose in enumerate(poses) if pose.id != NO_ID]
    pose_ids.check_distinct([poses[at] for at in numbered], [candidates[at].title for at in numbered])
    return poses


def survey(candidates: Sequence[Candidate], folder: SplitFolder, layout: str | None) -> gaps.Survey:
    """Refuses bad names before the destination is even made."""
    manifest = folder.manifest() or Manifest()
    stored = (pose.match for entry in manifest.shards for pose in stored_poses(folder.shard(entry)).values())
    return gaps.survey(candidates, layout or manifest.layout or "tree", manifest.schema, stored)


def _is_shard_set(src: PathLike) -> bool:
    path = os.path.expanduser(src)
    if not os.path.isdir(path):
        return os.path.isfile(path) or "://" in path or (is_hub_id(src) and not os.path.isdir(os.path.dirname(path)))
    store = LocalStore(path)
    inside, manifest, tars = shard_sets.find_root(store)
    if any(map(layouts.POSE_FOLDER.fullmatch, os.listdir(path))) or not (manifest or tars):
        return False
    if manifest and not inside:
        return True
    folders = (each for each in os.scandir(path) if each.is_dir() and each.name != inside[:-1])
    return not any(
        _holds_renders(each) for each in folders if not each.name.startswith(".") and not layouts.is_junk(each.name)
    )


def _holds_renders(folder: os.DirEntry[str]) -> bool:
    """Whether a folder beside a tar has folders of files that belong to no shard."""
    of_shards = (*tar.SUFFIXES, ".idx", "manifest.json", ".csv")
    names = (name for place, _, files in os.walk(folder) if place != folder.path for name in files)
    return any(not name.lower().endswith(of_shards) and not layouts.is_junk(name) for name in names)


def _source_tables(
    src: PathLike | ShardReader,
    dest: SplitFolder,
    modalities: Collection[str] | None,
    pattern: Mapping[str, str] | None,
    where: Mapping[str, Any] | None,
    access: dict[str, Any],
) -> dict[str, RowTable]:
    """The rows to copy, by the split that they go to."""
    if isinstance(src, ShardReader) and (pattern or src.transform):
        raise UsageError("pack copies a reader's stored files, so it takes no pattern and no transform.")
    tables = tables_of(src, dest.split) if isinstance(src, ShardReader) else tables_of(src, **access)
    label = next(iter(tables.values())).label
    if dest.split != "train":
        if (chosen := dest.split if dest.split in tables else "train") not in tables:
            raise UsageError(f"{label} has no split {dest.split!r} and no 'train'. It has {abbreviate(list(tables))}.")
        if others := [name for name in tables if name != chosen]:
            warn(f"Only the split {chosen} of {label} is packed, not {abbreviate(others)}. Without split=, all are.")
        tables = {dest.split: tables[chosen]}
    for shard in (shard for table in tables.values() for each in table.sets for shard in each.opened.shards[:1]):
        if shard.store.local and os.path.realpath(shard.store.label(shard.folder)) == os.path.realpath(dest.path):
            raise UsageError(f"{label} cannot be packed into itself. Give a new folder.")
    if absent := [name for name in modalities or () if not any(name in table.columns for table in tables.values())]:
        raise UsageError(f"No pose in {label} has the modality {abbreviate(absent)}.")
    tables = {
        name: queries.where(table, where, None, epoch_of(src), Skipper("error")) if where else table
        for name, table in tables.items()
    }
    if not any(map(len, tables.values())):
        raise MissingError(f"No row of {label} is chosen, so there is nothing to pack.")
    return {name: table for name, table in tables.items() if len(table)}


def _find(
    src: PathLike,
    dest: SplitFolder,
    modalities: Collection[str] | None,
    pattern: Mapping[str, str] | None,
    update: bool,
) -> Findings:
    source = os.path.abspath(os.path.expanduser(src))
    if not os.path.isdir(source):
        raise MissingError(f"{src} is no folder. {discover_poses.EXPECTED}")
    if os.path.isdir(dest.root) and os.path.samefile(source, dest.root):
        raise UsageError(f"The shards need a folder of their own, and {src} holds the renders.")
    findings = Findings(skipped_folder=dest.root, updating=update)
    if pattern is None:
        discover_poses.find_in_folders(source, modalities, findings)
    else:
        templates.find_by_pattern(source, pattern, modalities, findings)
    names = {name for each in {pose.names for pose in findings.poses} for name in each}
    present = set(pattern or map(layouts.column_of, names))
    if absent := [name for name in modalities or () if name not in present and name.rpartition("_")[0] not in present]:
        raise UsageError(f"No pose in {src} has the modality {abbreviate(absent)}.")
    if not findings.poses:
        raise MissingError(f"{src} holds no poses. {discover_poses.EXPECTED}")
    return findings


def _warn(src: PathLike, findings: Findings, seen: gaps.Survey) -> None:
    if findings.left_out:
        files = counted(len(findings.left_out), "file")
        warn(f"Left out {files} of {src} that no pose has: {abbreviate(findings.left_out)}.")
    if seen.doubt:
        warn(seen.doubt)
    if seen.gaps:
        warn(f"{'; '.join(seen.gaps_text())}. Those rows have None there. `pose-shards pack --dry-run` shows more.")


def _notes(src: PathLike, findings: Findings, seen: gaps.Survey) -> str:
    lone = [os.path.relpath(path, src) for path in seen.orphans]
    notes = [
        f"Orphans, which fit no pose or template and are left out: {abbreviate(findings.left_out, 20) or 'none'}",
        f"Orphans, which are the only file of their view: {abbreviate(lone, 20) or 'none'}",
        f"Gaps: {'; '.join(seen.gaps_text()) or 'none'}",
        f"Skipped: {findings.junk} junk files, {findings.excluded} files of other modalities",
        *([f"Warning: {seen.doubt}"] if seen.doubt else []),
    ]
    return "\n".join(notes)
