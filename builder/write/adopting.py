"""Giving tars their indexes and manifests where they are stored. No tar changes."""

import contextlib
import functools
import glob
import os
import posixpath
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from ..errors import DamagedError, DecodeError, SetupError, UsageError, abbreviate, warn
from ..format import manifest as manifests
from ..format import tar
from ..format.manifest import Entry, Manifest, RemovalsFile, folder_of
from ..format.matching import natural
from ..format.versions import ListedFile
from ..read.rows.stored_rows import check_together
from ..shards import snapshot as snapshots
from ..shards.indexed_shard import IndexedShard
from ..shards.scanned_shard import ScannedShard
from ..shards.shard import DATA_FAULTS, TarRecord
from ..shards.snapshot import Snapshot, holds_own_set, read_manifest
from ..storage.source import Source
from ..storage.store import LocalStore, NewFile
from ..storage.workers import Runner
from . import removed_poses
from .settings import is_split_name
from .targets.folder import FolderTarget
from .targets.target import Change, Target, Uploader

_FORCE = "If the tars are right as they are, accept them with `pose-shards index --force`."


class _IndexedTar(NamedTuple):
    entry: Entry
    index_file: NewFile
    layout: str | None
    pose_ids: list[int]
    remarks: list[str]


def is_needed(target: Target, head: Snapshot, split: str) -> bool:
    """Return True for a folder in which the root, or this split, has tars and no manifest."""
    return target.local and any(
        name not in head.manifests and head.store.tars(folder_of(name)) for name in ("train", split)
    )


def plan(target: FolderTarget, runner: Runner, force: bool, also: str) -> tuple[Snapshot, Change] | None:
    """Index the tars of every split, with `also` among them. Returns what is left of the head, and the change."""
    inner = set()
    for folder in os.scandir(target.root):
        # A split that has lost its manifest still has its indexes.
        has_our_files = any(os.path.exists(os.path.join(folder, name)) for name in (manifests.NAME, "index"))
        if is_split_name(folder.name) and has_our_files:
            inner.add(folder.name)
    own_splits = _listed_splits(target)
    inner = {name for name in inner if name in own_splits or not holds_own_set(target.store, name + "/")}
    split_of = _foreign_splits(target, inner)
    if all(posixpath.dirname(path) == folder_of(split).rstrip("/") for path, split in split_of.items()):
        inner |= set(split_of.values())  # Each tar is in the folder of its split, as ours are.
        split_of = {}
    adoptions = [_Adoption(target, "train", split_of, force)]
    adoptions += [_Adoption(target, split, {}, force) for split in sorted((inner | {also}) - {"train"})]
    old = {each.split: each.old for each in adoptions if each.old}
    version = {each.split: manifest for each in adoptions if (manifest := each.run(runner))}
    if not version:
        return None
    first = next(iter(version.values()))
    root = version.pop("train", None) or Manifest(first.layout, first.poses_per_shard)
    lost = [name for name in root.splits if name not in version]
    if lost and not force:
        raise DamagedError(
            f"The split {abbreviate(lost)} is missing, and the manifest lists it.\nNothing was changed. {_FORCE}"
        )
    root = replace(root, splits=tuple(version), removals=_removals(target, root, force))
    head = Snapshot(Source(target.store), {"train": Manifest(), **old} if old else {})
    return head, Change({"train": root, **version}, "Index", [file for each in adoptions for file in each.indexes])


def _listed_splits(target: FolderTarget) -> tuple[str, ...]:
    with contextlib.suppress(DamagedError):
        return (read_manifest(target.store, "") or Manifest()).splits
    return ()


def _removals(target: FolderTarget, root: Manifest, force: bool) -> RemovalsFile | None:
    """The record of removed poses outlives a lost manifest, and only `force` forgets a damaged one."""
    if root.removals is None:
        for path in glob.glob("index/poses.*.removed", root_dir=target.root):
            file = RemovalsFile(target.store.open(path).sha256())
            if os.path.basename(file.name) == os.path.basename(path):
                return file
        return None
    try:
        removed_poses.removals_of(Snapshot(Source(target.store), {"train": root}))
    except DamagedError:
        if not force:
            raise
        return None
    return root.removals


def _foreign_splits(target: FolderTarget, own: Collection[str]) -> dict[str, str]:
    """The split of each tar that a reader would find without a manifest, by its path from the root."""
    try:
        root = read_manifest(target.store, "")
    except DamagedError:
        return {}
    if root and root.poses_per_shard:
        return {}
    store = LocalStore(target.given)
    inside = "" if target.root == target.given else "data/"
    paths_of, _ = snapshots.find_splits(store, inside, store.tars(inside))
    own_folders = tuple(f"{inside}{name}/" for name in own)
    split_of = {path: split for split, paths in paths_of.items() for path in paths if not path.startswith(own_folders)}
    if len(split_of) < sum(map(len, paths_of.values())) and not own:
        raise UsageError(f"A tar of {store.label()} is in two splits. Fix the card, so that each is in one.")
    outside = [path for path in split_of if not path.startswith(inside)]
    if outside:
        raise UsageError(f"{abbreviate(outside)} are outside {target.root}, with the other tars. Move them into it.")
    return {path.removeprefix(inside): split for path, split in split_of.items()}


class _Adoption:
    """The tars of one folder. `split_of` names them, each with its split, where they are other people's."""

    def __init__(self, target: FolderTarget, split: str, split_of: Mapping[str, str], force: bool) -> None:
        self.split = split
        self.indexes: list[NewFile] = []
        self._target = target
        self._store = target.store
        self._folder = folder_of(split)
        self._split_of = split_of
        self._force = force
        self._was_damaged = False
        self.old: Manifest | None = None
        try:
            self.old = read_manifest(self._store, self._folder)
        except DamagedError:
            self._was_damaged = True
        if self.old:
            self.old = replace(self.old, split_manifests={})
        self._listed = {entry.name: entry for entry in self.old.shards} if self.old else {}

    def run(self, runner: Runner) -> Manifest | None:
        """The folder's new manifest, or None if it needs none."""
        present = {name for name, entry in self._listed.items() if self._exists(entry.path)}
        names = sorted({*present, *(self._split_of or self._store.tars(self._folder))}, key=natural)
        records = self._records(names)
        faults = [
            f"{self._store.label(self._folder + name)} is missing, and {record.by} lists it."
            for name, record in records.items()
            if not self._force and not self._exists(record.stored_at or name)
        ]
        tars = self._index_all(names, records, runner, faults)
        if faults:
            remedy = "Nothing was changed." if self._force else f"Nothing was changed. {_FORCE}"
            raise DamagedError("\n".join([*sorted(faults), remedy]))
        if not (tars or self.old or self._was_damaged):
            return None
        for split in {each.entry.split for each in tars}:
            own = [each for each in tars if each.entry.split == split]
            check_together({self._store.label(self._folder + each.entry.name): each.pose_ids for each in own})
        manifest = self.old or Manifest()
        if tars:
            layouts = {each.layout for each in tars}
            manifest = replace(manifest, layout=layouts.pop() if len(layouts) == 1 else None)
        if self._was_damaged:
            place = self._target.split_label(self.split)
            warn(f"The manifest of {place} was damaged. If it had geometry or metadata, declare those again.")
        self.indexes = [each.index_file for each in tars]
        return manifest.only(each.entry for each in tars)

    def _exists(self, name: str) -> bool:
        return os.path.exists(self._store.label(self._folder + name))

    def _records(self, names: Collection[str]) -> dict[str, TarRecord]:
        """What the manifest, or else the CSV, says of each tar."""
        rows = {}
        try:
            rows = snapshots.read_csv(self._store, self._folder, names)
            above, root_name = os.path.split(self._target.root)
            if not rows and not self._folder and root_name == "data":
                rows = snapshots.read_csv(LocalStore(above), "data/")
        except DecodeError as error:
            if not (self._force or self.old):
                raise DecodeError(f"{self._target.split_label(self.split)}: {error} {_FORCE}") from None
        records = {name: TarRecord.of_row(row) for name, row in rows.items() if not self.old or name in names}
        return records | {name: TarRecord.of_entry(entry) for name, entry in self._listed.items()}

    def _index_all(
        self, names: list[str], records: Mapping[str, TarRecord], runner: Runner, faults: list[str]
    ) -> list[_IndexedTar]:
        shards = []
        for name in names:
            known = self._listed.get(name)
            record = records.get(name)
            if record and self._force:
                record = TarRecord(record.by, None, None, stored_at=record.stored_at)
            elif record:
                record = replace(record, rows=None)  # The checksum decides. A count can be stale.
            listed = IndexedShard(self._store, self._folder, known) if known else None
            shards.append(ScannedShard(self._store, self._folder, name, record, "", listed))
        index_one = functools.partial(_index_one, self._target.uploader(), self._force)
        tars = {}
        for shard, result in runner.run(index_one, shards, "Indexing"):
            try:
                indexed = result()
            except SetupError:
                raise
            except DATA_FAULTS as error:
                faults.append(str(error))
                continue
            tars[shard.name] = indexed._replace(entry=self._with_known_keys(indexed.entry))
            for remark in indexed.remarks:
                warn(remark)
        return [tars[name] for name in names if name in tars]

    def _with_known_keys(self, entry: Entry) -> Entry:
        known = self._listed.get(entry.name) or entry
        split = self._split_of.get(entry.name) or known.split
        return replace(
            entry, split=None if split == "train" else split, stored_at=known.stored_at, unknown=known.unknown
        )


def _index_one(upload: Uploader, force: bool, shard: ScannedShard) -> _IndexedTar:
    remarks: list[str] = []
    scanned = shard.scan(True, remarks.append, trusted=force)
    shard.check_sha256(scanned.index.tar)
    file, data = shard.raw(), scanned.index.dumps()
    entry = scanned.entry(shard.name, file.size, data, tar.is_compressed(file.read(0, tar.BLOCK)))
    [index] = upload([NewFile(ListedFile(shard.folder, entry.index_name, entry.index_sha256, None), len(data), data)])
    if scanned.unreadable:
        remarks.append(f"{shard.label}: {abbreviate(scanned.unreadable)} cannot be decoded.")
    pose_ids = [] if scanned.index.flat else scanned.index.pose_ids.tolist()
    return _IndexedTar(entry, index, scanned.layout, pose_ids, remarks)
