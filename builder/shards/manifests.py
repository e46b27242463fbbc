"""Reading the manifests of one whole version, also in the middle of a change or after a crash in one."""

from dataclasses import replace
from typing import NamedTuple

from ..errors import MissingError, RevisionError, abbreviate
from ..format import manifest as manifests
from ..format import versions
from ..format.manifest import Entry, Manifest
from ..storage.leases import Lease
from ..storage.store import Store
from .shard import sha256_of

ROOT_FOLDERS = ("", "data/")


class Version(NamedTuple):
    root: str  # The folder of the split `train`.
    manifests: dict[str, Manifest]  # By split. It is empty where there are only tars, or nothing.
    tars: dict[str, str]  # Where there is no manifest: the tars in `root`, each with its stamp.
    lease: Lease | None = None  # It keeps the files of a local set on the disk.
    is_one_file: bool = False  # The root's manifest holds those of the other splits.

    @property
    def format_version(self) -> int | None:
        if self.is_one_file:
            return Manifest(split_manifests=self.manifests).version
        return max((manifest.version for manifest in self.manifests.values()), default=None)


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
    return old is None or old.bytes != new.bytes or sha256_of(file) == new.sha256


def read_splits(store: Store, folder: str, root: Manifest | None) -> dict[str, Manifest]:
    """The manifests of all splits, given that of the root, which is in `folder`."""
    if root is None:
        return {}
    splits = {"train": replace(root, split_manifests={})}
    for name in root.splits:
        manifest = root.split_manifests.get(name) or read_manifest(store, f"{folder}{name}/")
        if manifest is None:
            raise store.missing(f"{folder}{name}/{manifests.NAME}")
        splits[name] = manifest
    return splits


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


def _read_latest(store: Store) -> Version:
    """A local set is read again if a writer changed it meanwhile, so that all splits are of one version."""
    pointers = [folder + name for folder in ROOT_FOLDERS for name in (manifests.PENDING, manifests.NAME)]
    while True:
        lease = Lease([store.label(name) for name in pointers]) if store.local else None
        try:
            folder, root, tars = find_root(store)
            version = Version(
                folder, read_splits(store, folder, root), tars, lease, bool(root and root.split_manifests)
            )
        except MissingError:
            if lease is None or lease.is_current():
                raise
            continue
        if lease is None or lease.is_current():
            return version


def read_tags(store: Store, folder: str) -> dict[str, str]:
    return versions.load_tags(store.read(folder + versions.TAGS), store.label(folder + versions.TAGS))


def read_version(store: Store, revision: str | None) -> Version:
    """The latest version, or in a folder or a bucket, the one that a tag or a revision names."""
    latest = _read_latest(store)
    if revision is None or not latest.manifests or revision == versions.revision_of(latest.manifests):
        return latest
    tags = read_tags(store, latest.root)
    if revision not in tags and not versions.is_revision(revision):
        raise RevisionError(
            f"{store.label()} has no tag {revision!r}. Its tags are: {abbreviate(list(tags), 20) or 'none'}."
        )
    name = latest.root + versions.snapshot_name(tags.get(revision, revision))
    lease = Lease([store.label(name)]) if store.local else None
    data = store.read(name)
    if data is None and revision in tags:
        raise store.missing(name)
    if data is None:
        raise RevisionError(
            f"{store.label()} has changed, and no longer has the revision {revision}. Open it again without a "
            "revision. To keep a version, name it with `pose-shards tag`."
        )
    return Version(latest.root, versions.loads(data, store.label(name)), {}, lease)
