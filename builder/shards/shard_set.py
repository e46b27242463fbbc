"""From what a user names as a source to its splits and their shards."""

import hashlib
import os
import posixpath
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from ..errors import DecodeError, MissingError, RevisionError, ShardError, TransferError, UsageError, abbreviate, warn
from ..format import manifest as manifests
from ..format import shards_csv, versions
from ..format.manifest import Manifest, folder_of
from ..format.matching import natural
from ..storage.leases import Lease
from ..storage.source import Source
from ..storage.store import Store
from . import foreign_splits
from .indexed_shard import IndexedShard
from .manifests import Version, read_manifest, read_version
from .scanned_shard import ScannedShard
from .shard import Shard, TarRecord


@dataclass
class Split:
    folder: str
    shards: list[Shard]
    manifest: Manifest | None = None


@dataclass
class ShardSet:
    source: Source
    splits: dict[str, Split]  # The first is the root, `train`. It has no shards if only other splits were packed.
    version: Version | None = None  # As it is stored. None for one tar, or for tars with no manifest.
    revision: str = field(init=False)  # It names this exact version, and is a valid `revision=` for the same source.
    identity: str = field(init=False)

    def __post_init__(self) -> None:
        marks = [(name, shard.name, shard.version) for name, split in self.splits.items() for shard in split.shards]
        place = "" if self.splits["train"].manifest else self.source.label
        self.identity = hashlib.sha256(repr((place, marks)).encode()).hexdigest()[:32]
        if self.source.hub:
            self.revision = self.source.hub.commit
        elif self.version:
            self.revision = versions.revision_of(self.version.manifests)
        else:
            self.revision = hashlib.sha256(self.identity.encode()).hexdigest()[:40]

    @property
    def filled(self) -> dict[str, Split]:
        return {name: split for name, split in self.splits.items() if split.shards}

    def stamps(self) -> list[tuple[str, str]]:
        """Marks that change when a local tar or index is touched."""
        store = self.source.store
        if not store.local:
            return []
        stamps = []
        for split in self.splits.values():
            for folder in (store.label(split.folder), store.label(split.folder + "index")):
                if os.path.isdir(folder):
                    stamps += [(file.name, store.stamp(file.path)) for file in os.scandir(folder) if file.is_file()]
        return sorted(stamps)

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


def open_set(source: Source, indexed: bool = True) -> ShardSet:
    """Read the manifests, or list the tars. No index and no tar is opened yet."""
    store = source.store
    if source.only:
        return _checked_revision(ShardSet(source, {"train": _one_tar(store, source.only, indexed)}))
    version = read_version(store, source.revision)
    if version.manifests:
        shard_set = ShardSet(source, _listed_splits(store, version, indexed), version)
    else:
        shard_set = _checked_revision(ShardSet(source, _bare_splits(store, version.root, version.tars)))
    if not shard_set.filled:
        raise MissingError(
            f"{source.label} holds no shards: expected {manifests.NAME} or tar files, there or in data/. "
            "To make shards of renders, run `pose-shards pack`."
        )
    return shard_set


def _checked_revision(shard_set: ShardSet) -> ShardSet:
    """One tar, or tars with no manifest, have no version but the present one."""
    asked = shard_set.source.revision
    if asked not in (None, shard_set.revision):
        raise RevisionError(
            f"{shard_set.source.label} has no revision {asked!r}. Only a whole set with a manifest keeps versions."
        )
    return shard_set


def _listed_splits(store: Store, version: Version, indexed: bool) -> dict[str, Split]:
    root = version.manifests["train"]
    splits = {
        name: _listed(store, version.root, manifest, indexed, version.lease)
        for name, manifest in _splits_in_root(root).items()
    }
    for name in root.splits:
        manifest = replace(version.manifests[name], geometry=root.geometry)
        splits[name] = _listed(store, version.root + folder_of(name), manifest, indexed, version.lease)
    return splits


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
    if indexed:
        return Split(folder, list(shards), manifest)
    return Split(folder, [ScannedShard(store, folder, each.name, each.record, "", each) for each in shards], manifest)


def find_splits(store: Store, folder: str, tars: dict[str, str]) -> tuple[dict[str, list[str]], dict[str, str]]:
    """For a set with no manifest, whose root has these `tars`: the paths in each split, and all tars by path."""
    everything = {folder + name: stamp for name, stamp in tars.items()} | store.tars("", deep=True)
    paths = sorted(
        (path for path in everything if not re.search(r"(^|/)(\.|__)", posixpath.dirname(path))), key=natural
    )
    return foreign_splits.find(store, paths, [folder + name for name in tars]) if paths else {}, everything


def _bare_splits(store: Store, folder: str, tars: dict[str, str]) -> dict[str, Split]:
    found, stamps = find_splits(store, folder, tars)
    if not found:
        return {"train": bare_split(store, folder, tars, True)}
    shards = {}
    for inner in {path[: path.rfind("/") + 1] for paths in found.values() for path in paths}:
        there = {path[len(inner) :]: stamp for path, stamp in stamps.items() if path[: path.rfind("/") + 1] == inner}
        for shard in bare_split(store, inner, there, True).shards:
            shards[shard.path] = shard
            if shard.path not in stamps:
                raise store.missing(shard.path)
    splits = {name: Split(shards[paths[0]].folder, [shards[path] for path in paths]) for name, paths in found.items()}
    return {"train": Split(folder, [])} | splits


def bare_split(store: Store, folder: str, tars: dict[str, str], whole_folder: bool) -> Split:
    try:
        rows = read_csv(store, folder) if tars else {}
    except DecodeError as error:
        warn(f"{store.label(folder)}: {error} The tars are read without being checked against it.")
        rows = {}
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
    return bare_split(store, "", {name: store.stamp(name)}, False)
