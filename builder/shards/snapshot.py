"""`Snapshot`: one version of a set, with the manifests and the shards of all its splits."""

import hashlib
import os
import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import (
    ConflictError,
    DamagedError,
    DecodeError,
    MissingError,
    RevisionError,
    ShardError,
    TransferError,
    UsageError,
    abbreviate,
)
from ..format import id_ranges, shards_csv, takes, versions
from ..format import manifest as manifests
from ..format.manifest import Entry, Manifest, folder_of
from ..format.matching import natural
from ..format.versions import Manifests
from ..lazy import eager_state, lazy
from ..storage.leases import Lease
from ..storage.source import Source
from ..storage.store import Store
from . import foreign_splits, frame_shard
from .frame_memory import FrameMemory
from .indexed_shard import IndexedShard
from .scanned_shard import ScannedShard
from .shard import Shard, TarRecord

ROOT_FOLDERS = ("", "data/")
_MOST_REREADS = 1000


@dataclass
class Split:
    folder: str
    shards: list[Shard]
    manifest: Manifest | None = None


@dataclass(eq=False)
class Snapshot:
    """One version of a set, for readers and writers alike. Making one opens no index and no tar."""

    source: Source
    manifests: Manifests = field(default_factory=dict)  # By split. There are none for one tar, bare tars or no set.
    folder: str = ""  # That of the split `train`.
    token: str | None = None  # What a writer's swap compares: a commit on the Hub, or an ETag in a bucket.
    lease: Lease | None = None  # It keeps the files of a local set on the disk.
    indexed: bool = True  # With False, the tars are scanned and checked against the manifests.
    unlisted: dict[str, Split] | None = None  # The splits where there are no `manifests`.

    def __getstate__(self) -> dict[str, Any]:
        return eager_state(self)

    @property
    def store(self) -> Store:
        return self.source.store

    @property
    def root(self) -> Manifest:
        return self.manifest("train")

    def manifest(self, split: str) -> Manifest:
        """Return a split's manifest as it is stored, or an empty one."""
        return self.manifests.get(split) or Manifest()

    def shards(self, split: str) -> dict[str, IndexedShard]:
        """Return the shards that a split's manifest lists, by name. Each is made once, and keeps its index."""
        if split not in self._shards:
            folder = self.folder + folder_of(split)
            entries = self.manifest(split).shards
            self._shards[split] = {each.name: IndexedShard(self.store, folder, each, self.lease) for each in entries}
        return self._shards[split]

    @lazy
    def _shards(self) -> dict[str, dict[str, IndexedShard]]:
        return {}

    @lazy
    def frame_memory(self) -> FrameMemory:
        return FrameMemory()

    def as_read(self, shard: Shard) -> Shard:
        """Return the shard whose rows readers get: for one of takes, that of their frames."""
        return frame_shard.as_read(shard, self.frame_memory)

    @property
    def has_poses(self) -> bool:
        return any(manifest.shards for manifest in self.manifests.values())

    @property
    def has_takes(self) -> bool:
        return any(takes.has_takes(manifest.schema) for manifest in self.manifests.values())

    @property
    def has_table(self) -> bool:
        return any(manifest.table is not None for manifest in self.manifests.values())

    @lazy
    def retired_ids(self) -> id_ranges.Ranges:
        """The ids that were removed from any split. They are never handed out again."""
        return id_ranges.union(*(manifest.removed_ids for manifest in self.manifests.values()))

    @lazy
    def splits(self) -> dict[str, Split]:
        """The splits as readers get them. The first is `train`, which has no shards if only others were packed."""
        if self.unlisted is not None:
            return self.unlisted
        splits = {}
        for name, manifest in _splits_in_root(self.root).items():
            splits[name] = _listed(self.store, self.folder, manifest, self.indexed, self.lease)
        for name in self.root.splits:
            manifest = replace(self.manifests[name], geometry=self.root.geometry)
            splits[name] = _listed(self.store, self.folder + folder_of(name), manifest, self.indexed, self.lease)
        return splits

    @lazy
    def identity(self) -> str:
        """A digest of the tars, for the keys of caches."""
        tars = [(name, shard.name, shard.version) for name, split in self.splits.items() for shard in split.shards]
        place = "" if self.splits["train"].manifest else self.source.label
        return hashlib.sha256(repr((place, tars)).encode()).hexdigest()[:32]

    @lazy
    def revision(self) -> str:
        """It names this exact version, and is a valid `revision=` for the same source."""
        if self.source.hub:
            return self.source.hub.commit
        if self.manifests:
            return versions.revision_of(self.manifests)
        return hashlib.sha256(self.identity.encode()).hexdigest()[:40]

    @property
    def format_version(self) -> int | None:
        return max((split.manifest.version for split in self.splits.values() if split.manifest), default=None)

    @property
    def filled(self) -> dict[str, Split]:
        return {name: split for name, split in self.splits.items() if split.shards}

    def etags(self) -> list[tuple[str, str]]:
        """Marks that change when a local tar or index is touched."""
        store = self.source.store
        if not store.local:
            return []
        etags = []
        for split in self.splits.values():
            for folder in (store.label(split.folder), store.label(split.folder + "index")):
                if os.path.isdir(folder):
                    etags += [(file.name, store.etag(file.path)) for file in os.scandir(folder) if file.is_file()]
        return sorted(etags)

    def split(self, name: str) -> Split:
        if name not in self.filled:
            raise UsageError(f"{self.source.label} has no split {name!r}. It has {abbreviate(list(self.filled))}.")
        return self.splits[name]

    def manifest_of(self, split: str | None) -> Manifest:
        """A split's manifest, or an empty one. A split with no metadata of its own has that of the root."""
        root = self.splits["train"].manifest or Manifest()
        own = (self.splits[split].manifest if split in self.splits else None) or root
        return replace(own, metadata=root.metadata) if own.metadata is None else own

    def per_shard(self) -> dict[str, Shard]:
        """The splits of the config `per_shard`."""
        listed = [(name, shard) for name, split in self.splits.items() for shard in split.shards]
        names = shard_split_names([(name, shard.name) for name, shard in listed])
        return {name: shard for name, (_, shard) in zip(names, listed, strict=True)}


def shard_split_names(shards: Sequence[tuple[str, str]]) -> list[str]:
    """For each split and tar, a name that `datasets` accepts and that no other tar has."""
    names: dict[str, None] = {}
    for split, file in shards:
        name = re.sub(r"[^\w.]|^\.|\.$|\.(?=\.)", "_", manifests.stem(file)) or "_"
        name = name if split == "train" else f"{split}.{name}"
        while name in names or name.lower() == "all":
            name += "_"
        names[name] = None
    return list(names)


def read_csv(store: Store, folder: str, known: Collection[str] = ()) -> dict[str, dict[str, str]]:
    """The rows of the CSV by tar. Older scripts listed paths, and kept the CSV above the folder of the tars.

    A path counts as its last part, unless it is `known` as a shard's name.
    """
    data = store.read(folder + shards_csv.NAME)
    if data is None and folder == "data/":
        data = store.read(shards_csv.NAME)
    rows = {} if data is None else shards_csv.loads(data)
    return {name if name in known else posixpath.basename(name.replace("\\", "/")): row for name, row in rows.items()}


def open_snapshot(source: Source, indexed: bool = True, unreadable: list[str] | None = None) -> Snapshot:
    """Open a set for reading: read its manifests, or else list its tars.

    With `unreadable`, a further split whose manifest cannot be read is left out, and that list gets the reason.
    """
    store = source.store
    if source.only:
        return _of_unlisted(source, {"train": _one_tar(store, source.only, indexed)})
    snapshot, tars = _read_latest(source, unreadable)
    if snapshot.manifests:
        snapshot = replace(_at_revision(snapshot, source.revision), indexed=indexed)
    else:
        snapshot = _of_unlisted(source, _bare_splits(store, snapshot.folder, tars))
    if not snapshot.filled:
        raise MissingError(
            f"{source.label} holds no shards: expected {manifests.NAME} or tar files, there or in data/. "
            "To make shards of renders, run `pose-shards pack`."
        )
    return snapshot


def read_snapshot(source: Source) -> Snapshot:
    """Return the version that `source` names. It may have no shards, or no manifests."""
    snapshot, _ = _read_latest(source)
    return _at_revision(snapshot, source.revision) if snapshot.manifests else snapshot


def _of_unlisted(source: Source, splits: dict[str, Split]) -> Snapshot:
    """One tar, or tars with no manifest, have no version but the present one."""
    snapshot = Snapshot(source, unlisted=splits)
    if source.revision not in (None, snapshot.revision):
        raise RevisionError(
            f"{source.label} has no revision {source.revision!r}. Only a whole set with a manifest keeps versions."
        )
    return snapshot


def _splits_in_root(root: Manifest) -> dict[str, Manifest]:
    """A manifest for `train`, and one for each split whose adopted tars the root's manifest lists."""
    adopted = sorted({entry.split for entry in root.shards if entry.split})
    if not adopted:
        return {"train": root}
    splits = {}
    for name in ("train", *adopted):
        entries = [replace(entry, split=None) for entry in root.shards if (entry.split or "train") == name]
        splits[name] = replace(root.only(entries), splits=(*adopted, *root.splits) if name == "train" else ())
    return splits


def _listed(store: Store, folder: str, manifest: Manifest, indexed: bool, lease: Lease | None = None) -> Split:
    shards = [IndexedShard(store, folder, entry, lease) for entry in manifest.shards]
    if indexed or takes.has_takes(manifest.schema):  # Only an index tells the frames of a segment.
        return Split(folder, list(shards), manifest)
    return Split(folder, [ScannedShard(store, folder, each.name, each.record, "", each) for each in shards], manifest)


def find_splits(store: Store, folder: str, tars: dict[str, str]) -> tuple[dict[str, list[str]], dict[str, str]]:
    """For a set with no manifest, whose root has these `tars`: the paths in each split, and all tars by path."""
    everything = {folder + name: etag for name, etag in tars.items()} | store.tars("", deep=True)
    inner_folders = {path.partition("/")[0] + "/" for path in everything if "/" in path} - set(ROOT_FOLDERS)
    other_sets = tuple(inner for inner in inner_folders if holds_own_set(store, inner))
    paths = []
    for path in sorted(everything, key=natural):
        is_hidden = re.search(r"(^|/)(\.|__)", posixpath.dirname(path))
        if not is_hidden and not path.startswith(other_sets):
            paths.append(path)
    return foreign_splits.find(store, paths, [folder + name for name in tars]) if paths else {}, everything


def _bare_splits(store: Store, folder: str, tars: dict[str, str]) -> dict[str, Split]:
    found, etags = find_splits(store, folder, tars)
    if not found:
        return {"train": bare_split(store, folder, tars, True)}
    shards = {}
    for inner in {path[: path.rfind("/") + 1] for paths in found.values() for path in paths}:
        there = {path[len(inner) :]: etag for path, etag in etags.items() if path[: path.rfind("/") + 1] == inner}
        for shard in bare_split(store, inner, there, True).shards:
            shards[shard.path] = shard
            if shard.path not in etags:
                raise store.missing(shard.path)
    splits = {name: Split(shards[paths[0]].folder, [shards[path] for path in paths]) for name, paths in found.items()}
    return {"train": Split(folder, [])} | splits


def bare_split(store: Store, folder: str, tars: dict[str, str], whole_folder: bool) -> Split:
    try:
        rows = read_csv(store, folder) if tars else {}
    except DecodeError as error:
        raise DecodeError(
            f"{store.label(folder)}: {error} The tars cannot be checked against it. Correct that file, or delete it."
        ) from None
    except TransferError:
        if whole_folder:
            raise
        rows = {}
    names = sorted({*tars, *(rows if whole_folder else ())}, key=natural)
    records = {name: TarRecord.of_row(row) for name, row in rows.items()}
    return Split(folder, [ScannedShard(store, folder, name, records.get(name), tars.get(name, "")) for name in names])


def _one_tar(store: Store, name: str, indexed: bool) -> Split:
    try:
        manifest = read_manifest(store, "")
    except ShardError:
        # An address that is signed for one file refuses its neighbours, or answers each with that file.
        if store.local:
            raise
        manifest = None
    if manifest and (entries := [entry for entry in manifest.shards if entry.name == name]):
        return _listed(store, "", replace(manifest, splits=()).only(entries), indexed)
    return bare_split(store, "", {name: store.etag(name)}, False)


def read_manifest(store: Store, folder: str) -> Manifest | None:
    """The manifest in one folder, or the one that is about to replace it."""
    pending = _load(store, folder + manifests.PENDING) if store.local else None
    manifest = _load(store, folder + manifests.NAME)
    if pending is None:
        return manifest
    # Earlier releases move their tars in one by one, so after a crash of theirs only some are there.
    old_entries = {entry.name: entry for entry in manifest.shards} if manifest else {}
    fitting = []
    for new in pending.shards:
        old = old_entries.get(new.name)
        if _has_arrived(store, folder, new, old):
            fitting.append(new)
        elif old:
            fitting.append(old)
    return pending.only(fitting)


def _load(store: Store, name: str) -> Manifest | None:
    data = store.read(name)
    return None if data is None else manifests.loads(data, store.label(name))


def _has_arrived(store: Store, folder: str, new: Entry, old: Entry | None) -> bool:
    if old is not None and old.sha256 == new.sha256:
        return True
    try:
        store.open(folder + versions.kept_name(new.sha256))
        return True
    except MissingError:
        pass
    try:
        file = store.open(folder + new.path)
    except MissingError:
        return False
    if file.size != new.bytes:
        return False
    return old is None or old.bytes != new.bytes or file.sha256() == new.sha256


def read_splits(
    store: Store, folder: str, root: Manifest | None, unreadable: list[str] | None = None
) -> dict[str, Manifest]:
    """The manifests of all splits, given that of the root, which is in `folder`. `open_snapshot` has `unreadable`."""
    if root is None:
        return {}
    splits = {}
    for name in root.splits:
        try:
            manifest = root.split_manifests.get(name) or read_manifest(store, f"{folder}{name}/")
            if manifest is None:
                raise store.missing(f"{folder}{name}/{manifests.NAME}")
            splits[name] = manifest
        except (DamagedError, MissingError) as error:
            if unreadable is None:
                raise
            unreadable.append(str(error))
    return {"train": replace(root, split_manifests={}, splits=tuple(splits)), **splits}


def find_root(store: Store) -> tuple[str, Manifest | None, dict[str, str]]:
    """The folder of the root split, and its manifest or else its tars."""
    for folder in ROOT_FOLDERS:
        manifest = read_manifest(store, folder)
        if manifest:
            return folder, manifest, {}
        tars = store.tars(folder)
        if tars:
            return folder, None, tars
    return "", None, {}


def holds_own_set(store: Store, folder: str) -> bool:
    """Return True if a folder holds another set, and not a split. Only a set's root has a card."""
    return store.read(folder + manifests.NAME) is not None and store.read(folder + "README.md") is not None


def _read_latest(source: Source, unreadable: list[str] | None = None) -> tuple[Snapshot, dict[str, str]]:
    """Return the latest version, and the tars in its folder if it has no manifest.

    A local set is read again if a writer changed it meanwhile, so that all splits are of one version.
    """
    store = source.store
    pointers = [folder + name for folder in ROOT_FOLDERS for name in (manifests.PENDING, manifests.NAME)]
    for _ in range(_MOST_REREADS):
        lease = Lease([store.label(name) for name in pointers]) if store.local else None
        try:
            folder, root, tars = find_root(store)
            snapshot = Snapshot(source, read_splits(store, folder, root, unreadable), folder, lease=lease)
        except MissingError:
            if lease is None or lease.is_current():
                raise
            continue
        if lease is None or lease.is_current():
            return snapshot, tars
    raise ConflictError(f"{source.label} changed each time that it was opened. Open a tag, or try again later.")


def read_tags(store: Store, folder: str) -> dict[str, str]:
    return versions.load_tags(store.read(folder + versions.TAGS), store.label(folder + versions.TAGS))


def _at_revision(latest: Snapshot, revision: str | None) -> Snapshot:
    """In a folder or a bucket, return the version that a tag or a revision names."""
    if revision is None or revision == latest.revision:
        return latest
    store = latest.store
    tags = read_tags(store, latest.folder)
    if revision not in tags and not versions.is_revision(revision):
        raise RevisionError(
            f"{store.label()} has no tag {revision!r}. Its tags are: {abbreviate(list(tags), 20) or 'none'}."
        )
    name = latest.folder + versions.snapshot_name(tags.get(revision, revision))
    lease = Lease([store.label(name)]) if store.local else None
    data = store.read(name)
    if data is None and revision in tags:
        raise store.missing(name)
    if data is None:
        raise RevisionError(
            f"{store.label()} has changed, and no longer has the revision {revision}. Open it again without a "
            "revision. To keep a version, name it with `pose-shards tag`."
        )
    return Snapshot(latest.source, versions.loads(data, store.label(name)), latest.folder, lease=lease)


def tags_of(source: Source, root: str | None = None) -> dict[str, str]:
    """The revision of each tag. `root` is the folder of the root split, if that is known."""
    if source.hub:
        from ..storage import hub_store

        return hub_store.read_tags(source.hub.repo_id, source.hub.token)
    return read_tags(source.store, find_root(source.store)[0] if root is None else root)


def tagged_snapshots(source: Source, root: str | None = None) -> dict[str, Snapshot]:
    """Return the version that each tag names."""
    snapshots = {}
    for name, revision in tags_of(source, root).items():
        if source.hub:
            store = replace(source.hub, commit=revision)
            snapshots[name] = read_snapshot(Source(store, hub=store))
        else:
            snapshots[name] = read_snapshot(replace(source, revision=revision))
    return snapshots
