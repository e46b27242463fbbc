"""`pack`: from a folder of renders, from other shards or from a reader, to a shard set."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

from ..codecs.registry import codec_for
from ..codecs.video.files import EXTENSIONS as VIDEO_EXTENSIONS
from ..errors import MissingError, NamingError, UsageError, abbreviate, counted, warn
from ..format import layouts, takes, tar
from ..format.manifest import folder_of
from ..read import queries
from ..read.reader import ShardReader, epoch_of, tables_of
from ..read.rows.options import Skipper
from ..read.rows.row_table import RowTable
from ..shards.snapshot import Snapshot, find_root
from ..storage.address import Address, looks_like_hub_id
from ..storage.local import PathLike
from ..storage.store import LocalStore
from . import pose_ids, publish
from .options import Layout
from .photos import Exif
from .poses import NO_ID, LooseFiles, Pose, stored_poses
from .reports import PackReport
from .sources import discovery, gaps, readers
from .sources.discovery import Candidate, Findings
from .targets.folder import FolderTarget
from .targets.target import Target
from .transaction import Transaction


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
    table: bool | None = None,
    private: bool | None = None,
    allow_gps: bool = False,
    exif: Exif = None,
    skip_unmatched: bool = False,
) -> PackReport:
    """Add the poses of `src` to the set at `dest`, which is made if need be. A pose that is there must be the same.

    Args:
        src: A folder of pose_N/{modality}/{file}, or of files that `pattern` describes. Or a shard set, or a reader.
        dest: A local path, hf://datasets/user/repo[@branch] or s3://bucket/prefix.
        poses_per_shard: By default, what `dest` has, or else 500.
        layout: By default, what `dest` has, or else "webdataset" on the Hub and "tree" elsewhere.
        modalities: Pack only these.
        pattern: For each modality, a template of its paths, such as "{pose}/{view}.png".
        split: The split to write. From a shard set, the default copies all splits.
        replace: Replace whole poses that are there with other content, mend damaged ones, and bring removed ones back.
        workers: The number of processes. By default, one for each core.
        executor: Writes the shards in the place of those processes, as on a Dask cluster.
        update: Add or replace single files of poses that are there, and keep the rest.
        renumber: Give free ids to poses whose ids are taken.
        where: Of shards, keep only the rows with these values.
        dry_run: Fill the report, and write nothing.
        progress: Whether to show a progress bar. By default, only on a terminal.
        revision: The version of `src` to read.
        token: The token for the Hub, for `src` and `dest`.
        storage_options: The options of fsspec, for `src` and `dest`.
        table: Whether to make the table of small fields. By default, a new remote set gets one. A table that exists
            is kept current in any case.
        private: A new repo is private, unless this is False. True also refuses an existing repo that is public.
        allow_gps: Write photos with a GPS position to a public repo.
        exif: For photos with an EXIF orientation: "upright" if their masks and keypoints were made on the photo as
            viewers show it, which is then stored that way as PNG. "stored" if they were made on the stored pixels.
        skip_unmatched: Leave out files that look like poses or are of a packed kind, and that no pose has.

    Returns:
        The counts, and the shards that were written.

    Raises:
        ConflictError: A pose is there with other content or in another split, or the two sets differ in their
            geometry, metadata or licence. Nothing is written then.
        NamingError: The file names make no poses, or could make them in several ways, or leave files out.
        MissingError: `src` does not exist, or holds no poses.
        WriteError: The disk failed. What was there still reads.
        TransferError: The server failed, or refused the write.
    """
    change = Transaction(
        dest,
        split,
        exif,
        poses_per_shard=poses_per_shard,
        layout=layout,
        replace=replace,
        private=private,
        allow_gps=allow_gps,
        update=update,
        renumber=renumber,
        table=table,
        workers=workers,
        executor=executor,
        progress=progress,
        dry_run=dry_run,
        token=token,
        storage_options=storage_options,
    )
    access = {"revision": revision, "token": token, "storage_options": storage_options}
    return pack_with(change, src, Choice(modalities, pattern, where, skip_unmatched), access)


class Choice(NamedTuple):
    """The arguments of `pack` that choose among the files of its source."""

    modalities: Collection[str] | None
    pattern: Mapping[str, str] | None
    where: Mapping[str, Any] | None
    skip_unmatched: bool


def pack_with(change: Transaction, src: PathLike | ShardReader, choice: Choice, access: dict[str, Any]) -> PackReport:
    """`access` has the keywords with which to open a source of shards."""
    if isinstance(choice.modalities, str):
        choice = choice._replace(modalities=[choice.modalities])
    if isinstance(src, ShardReader) or (choice.pattern is None and _is_shard_set(src)):
        tables = _source_tables(src, change, choice.modalities, choice.pattern, choice.where, access)
        with change:
            readers.put_tables(change, tables, choice.modalities, epoch_of(src), choice.skip_unmatched)
            change.commit()
            is_whole = not (choice.modalities or choice.where or access.get("revision")) and change.split == "train"
            if is_whole and not isinstance(src, ShardReader):
                _note_fetch(change, Address.parse(src), next(iter(tables.values())).sets[0].snapshot)
    elif choice.where or access.get("revision"):
        raise UsageError(f"where and revision need shards as the source, and {src} holds loose files. Pack them first.")
    else:
        _pack_loose_files(change, src, choice)
    return change.report


def _note_fetch(change: Transaction, address: Address, source: Snapshot) -> None:
    """A folder that has taken in a whole remote set may publish its own edits there."""
    is_fetch = change.target.local and (address.on_hub or address.is_bucket) and bool(source.manifests)
    if is_fetch and change.mode in ("add", "replace") and not change.dry_run:
        assert isinstance(change.target, FolderTarget)
        publish.note_fetch(change.target, address, source)


def _pack_loose_files(change: Transaction, src: PathLike, choice: Choice) -> None:
    report, updating = change.report, change.mode == "update"
    findings = _find(src, change.target, choice.modalities, choice.pattern, updating)
    report.junk, report.excluded, report.left_out = findings.junk, findings.excluded, findings.left_out
    poses = loose_poses(findings.poses, [pose_ids.pose_number(pose.title) for pose in findings.poses])
    surveyed = gaps.Survey() if updating else survey(findings.poses, change)
    try:
        _refuse_doubts(src, choice, findings, surveyed)
    except NamingError as error:
        if not change.dry_run:
            raise
        report.preview.append(f"The real run would stop: {error}")
    if findings.left_out and not choice.skip_unmatched and not change.dry_run:
        files = counted(len(findings.left_out), "file")
        warn(f"Left out {files} of {src} that no pose has: {abbreviate(findings.left_out)}.")
    if surveyed.gaps and not change.dry_run:
        warn(f"{'; '.join(surveyed.gaps_text())}. Those rows have None there. `pose-shards pack --dry-run` shows more.")
    with change:
        numbers = change.put(poses)
        change.commit(find_prefix=not updating)
    if change.dry_run:
        _, first_id = change.assigned_ids.get(numbers[0], (None, poses[0].id))
        matches = [] if updating else [gaps.matches_text(findings.poses[0], first_id)]
        report.preview[:0] = [*matches, _notes(src, findings, surveyed)]


def _refuse_doubts(src: PathLike, choice: Choice, findings: Findings, surveyed: gaps.Survey) -> None:
    if not choice.skip_unmatched:
        all_names = {pose.names for pose in findings.poses}
        extensions = {layouts.extension(name) for names in all_names for name in names}
        discovery.refuse_left_out(src, findings.left_out, extensions)
    if surveyed.doubt:
        raise NamingError(surveyed.doubt)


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


def survey(candidates: Sequence[Candidate], change: Transaction) -> gaps.Survey:
    """Refuse bad names before the destination is even made."""
    shards = change.head.shards(change.split).values()
    stored = (pose.match for shard in shards for pose in stored_poses(shard).values())
    return gaps.survey(candidates, change.layout(), change.head.manifest(change.split).schema, stored)


def _is_shard_set(src: PathLike) -> bool:
    path = os.path.expanduser(src)
    if not os.path.isdir(path):
        return (
            os.path.isfile(path)
            or "://" in path
            or (looks_like_hub_id(src) and not os.path.isdir(os.path.dirname(path)))
        )
    store = LocalStore(path)
    inside, manifest, tars = find_root(store)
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
    change: Transaction,
    modalities: Collection[str] | None,
    pattern: Mapping[str, str] | None,
    where: Mapping[str, Any] | None,
    access: dict[str, Any],
) -> dict[str, RowTable]:
    """The rows to copy, by the split that they go to."""
    if isinstance(src, ShardReader) and (pattern or src.transform):
        raise UsageError("pack copies a reader's stored files, so it takes no pattern and no transform.")
    split = change.split
    tables = tables_of(src, split) if isinstance(src, ShardReader) else tables_of(src, **access)
    label = next(iter(tables.values())).label
    if split != "train":
        chosen = split if split in tables else "train"
        if chosen not in tables:
            raise UsageError(f"{label} has no split {split!r} and no 'train'. It has {abbreviate(list(tables))}.")
        others = [name for name in tables if name != chosen]
        if others:
            warn(f"Only the split {chosen} of {label} is packed, not {abbreviate(others)}. Without split=, all are.")
        tables = {split: tables[chosen]}
    if _reads_destination(tables.values(), change):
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


def _reads_destination(tables: Iterable[RowTable], change: Transaction) -> bool:
    """Whether the source is the latest version of the split that is written. An earlier version may be packed back."""
    if not isinstance(change.target, FolderTarget):
        return False
    destination = os.path.realpath(change.target.store.label(folder_of(change.split)))
    for stored in (stored for table in tables for stored in table.sets if stored.source.revision is None):
        for shard in stored.shards[:1]:
            if shard.store.local and os.path.realpath(shard.store.label(shard.folder)) == destination:
                return True
    return False


def _find(
    src: PathLike,
    dest: Target,
    modalities: Collection[str] | None,
    pattern: Mapping[str, str] | None,
    update: bool,
) -> Findings:
    source = os.path.abspath(os.path.expanduser(src))
    if not os.path.isdir(source):
        raise MissingError(f"{src} is no folder. {discovery.EXPECTED}")
    dest_folder = dest.root if isinstance(dest, FolderTarget) else ""
    if os.path.isdir(dest_folder) and os.path.samefile(source, dest_folder):
        raise UsageError(f"The shards need a folder of their own, and {src} holds the renders.")
    findings = Findings(skipped_folder=dest_folder, updating=update)
    if pattern is None:
        _refuse_videos(src, source)
        discovery.find_in_folders(source, modalities, findings)
    else:
        discovery.find_by_pattern(source, pattern, modalities, findings)
    names = {name for each in {pose.names for pose in findings.poses} for name in each}
    present = set(pattern or map(layouts.column_of, names))
    if absent := [name for name in modalities or () if name not in present and name.rpartition("_")[0] not in present]:
        raise UsageError(f"No pose in {src} has the modality {abbreviate(absent)}.")
    if not findings.poses:
        raise MissingError(f"{src} holds no poses. {discovery.EXPECTED}")
    return findings


def _refuse_videos(src: PathLike, folder: str) -> None:
    """Videos beside images are files of their poses. Videos alone are recordings, unless `unpack` wrote them."""
    video = None
    for _, _, names in os.walk(folder):
        for name in names:
            if name == takes.FILE or codec_for(layouts.extension(name)).gives_pixels:
                return
            if layouts.extension(name) in VIDEO_EXTENSIONS and not layouts.is_junk(name):
                video = video or name
    if video:
        raise UsageError(
            f"{src} holds videos such as {video} and no images, and pack would give each as bytes. To read them as "
            "frames, run `pose-shards import-capture`, or call ShardWriter.add_take. To store them as files, name them "
            "with a --pattern."
        )


def _notes(src: PathLike, findings: Findings, surveyed: gaps.Survey) -> str:
    lone = [os.path.relpath(path, src) for path in surveyed.orphans]
    notes = [
        f"Orphans, which fit no pose or template and are left out: {abbreviate(findings.left_out, 20) or 'none'}",
        f"Orphans, which are the only file of their view: {abbreviate(lone, 20) or 'none'}",
        f"Gaps: {'; '.join(surveyed.gaps_text()) or 'none'}",
        f"Skipped: {findings.junk} junk files, {findings.excluded} files of other modalities",
    ]
    return "\n".join(notes)
