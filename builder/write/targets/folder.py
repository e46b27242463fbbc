"""A local folder as a target. docs/format.md has the steps by which a change is committed there."""

import contextlib
import functools
import glob
import os
import re
import threading
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from ...errors import DamagedError, DecodeError, MissingError, ShardError
from ...format import manifest as manifests
from ...format import shards_csv, versions
from ...format.manifest import Manifest, folder_of
from ...format.versions import ListedFile, Manifests
from ...shards.snapshot import ROOT_FOLDERS, Snapshot, read_manifest, read_snapshot, read_splits, read_tags
from ...storage import local, locks
from ...storage.local import PathLike, local_folder
from ...storage.locks import Lock, OwnedFolder
from ...storage.source import Source
from ...storage.store import LocalStore, NewFile
from ..card import documents
from ..card.documents import Contribution
from . import folder_history
from .folder_versions import FolderVersions
from .target import (
    Change,
    Target,
    Uploader,
    check_tag_exists,
    check_tag_is_free,
    foreign_manifest_error,
    split_folder_error,
    unlisted_tars_error,
)

STAGING = ".staging"
_LOCK = ".writer"
_NAMES_LOCK = ".names"


def root_of(folder: str) -> str:
    """The folder of the root split: `folder`, or its data/ if the shards are there."""
    for inner in ROOT_FOLDERS:
        root = os.path.normpath(os.path.join(folder, inner))
        has_manifest = any(os.path.exists(os.path.join(root, name)) for name in (manifests.NAME, manifests.PENDING))
        if has_manifest or LocalStore(root).tars(""):
            return root
    return folder


class FolderTarget(Target):
    local = True

    def __init__(self, path: PathLike) -> None:
        self.given = local_folder(path)
        self.root = root_of(self.given)
        super().__init__(self.root, OwnedFolder(os.path.join(self.root, STAGING)))
        self.store = LocalStore(self.root)
        self._versions = FolderVersions(self.store, self.staging)
        self._is_open = False
        self._made_root = False
        self._lock: Lock | None = None
        self._lock_owner: int | None = None  # The thread that holds the lock.

    def __enter__(self) -> "FolderTarget":
        if self.is_split_folder:
            raise split_folder_error(*os.path.split(os.path.realpath(self.root)))
        self._made_root = not os.path.lexists(self.root)
        with local.writing(self.root):
            os.makedirs(self.root, exist_ok=True)
        self._is_open = True
        try:
            with self.exclusive():
                self._staging.make()
                self._recover()
                if locks.sweep(self.store.label(STAGING)):
                    with contextlib.suppress(ShardError):  # `index` may be about to repair it.
                        self.tidy(Contribution())  # A writer has died, perhaps just after its commit.
        except BaseException:
            self.__exit__(True)
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self._staging.give_up()
        self._is_open = False
        with contextlib.suppress(OSError):
            with Lock(self.store.label(_LOCK)):
                locks.sweep(self.store.label(STAGING))
            if any(error) and self._made_root:
                os.rmdir(self.root)

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        if not self._is_open or self._lock_owner == threading.get_ident():
            yield
            return
        with local.writing(self.root), Lock(self.store.label(_LOCK)) as self._lock:
            self._lock_owner = threading.get_ident()
            try:
                yield
            finally:
                self._lock_owner = None

    def finish_interrupted_write(self) -> None:
        if any(self._exists(name) for name in (STAGING, manifests.PENDING, _LOCK)):
            with self:
                pass

    @property
    def is_split_folder(self) -> bool:
        """Whether the folder above is a set that has, or had, a split of this folder's name."""
        parent, name = os.path.split(os.path.realpath(self.root))
        with contextlib.suppress(ShardError):
            above = read_manifest(LocalStore(parent), "")
            return above is not None and name in (*above.splits, *above.former_splits)
        return False

    @contextlib.contextmanager
    def naming(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with local.writing(self.root):
                stack.enter_context(Lock(self.store.label(_NAMES_LOCK)))
            yield

    def head(self) -> Snapshot:
        with self.exclusive():
            if self._is_open:
                self._recover()
            return Snapshot(Source(self.store), self._read_splits())

    def _read_splits(self) -> dict[str, Manifest]:
        return read_splits(self.store, "", read_manifest(self.store, ""))

    def source(self, revision: str | None = None) -> Source:
        return Source(LocalStore(self.given), revision=revision)

    def version(self, revision: str) -> Snapshot:
        return read_snapshot(Source(self.store, revision=revision))

    def what_keeps_old_versions(self) -> list[str]:
        has_readers = self._versions.has_untagged_version()
        return ["readers that have the set open, until they end and the next write comes"] if has_readers else []

    def restoration(self, origin: Snapshot, head: Snapshot) -> Change:
        version = versions.with_tar_locations(origin.manifests, lambda entry: None)
        present = versions.files_of(head.manifests)
        # In a set that was copied from a bucket, the files of a tag are where the bucket had them.
        own_paths = {file.sha256: file.path for file in versions.files_of(origin.manifests).values()}
        restored = []
        for path, file in versions.files_of(version).items():
            kept = self.store.label(file.kept_path)
            is_listed = present.get(path) == file
            has_copy = (
                os.path.exists(kept) and self._exists(path) and not os.path.samefile(kept, self.store.label(path))
            )
            if is_listed and self._holds(path, file, by_hash=has_copy):
                continue
            if not self._versions.is_kept(file) and self._holds(own_paths[file.sha256], file, by_hash=True):
                local.link(self.store.label(own_paths[file.sha256]), self._versions.kept_path(file))
            if not self._holds(file.kept_path, file, by_hash=is_listed):
                raise MissingError(
                    f"{self.store.label(path)} of that version is missing or damaged, so nothing was restored."
                )
            restored.append(file)
        return Change(version, "", origin=origin, restored=restored)

    def _holds(self, path: str, file: ListedFile, by_hash: bool) -> bool:
        """Return True if a path has this file. A tar is only measured unless `by_hash`, since it may be large."""
        if not self._exists(path):
            return False
        opened = self.store.open(path)
        if file.size is not None and opened.size != file.size:
            return False
        return (file.size is not None and not by_hash) or opened.sha256() == file.sha256

    def check_paths(self, head: Snapshot, paths: Collection[str]) -> None:
        self._check_manifests_are_ours({"", *(path[: path.rfind("/") + 1] for path in paths)})
        if not head.manifests and not self._is_open:
            return  # This is a dry run. The real one adopts the tars first.
        listed = versions.files_of(head.manifests)
        unlisted = [path for path in paths if path not in listed and os.path.lexists(self.store.label(path))]
        if unlisted:
            raise unlisted_tars_error(self.root, unlisted, "Add it with `pose-shards index`, or move it away.")

    def _check_manifests_are_ours(self, folders: Iterable[str]) -> None:
        for folder in folders:
            for name in (manifests.NAME, manifests.PENDING):
                if _is_foreign(self.store.read(folder + name)):
                    raise foreign_manifest_error(self.store.label(folder + name))

    def shard_paths(self, split: str) -> list[str]:
        """The tars of a split, listed or not, that have the name of a shard."""
        names = self.store.tars(folder_of(split))
        return [folder_of(split) + name for name in names if re.fullmatch(r"shard_\d{5,}\.tar", name)]

    def uploader(self) -> Uploader:
        return functools.partial(_stage_all, self.staging)

    def swap(self, head: Snapshot, change: Change) -> bool:
        """The caller has held `exclusive` since it read `head`, so this cannot come too late."""
        self._check_manifests_are_ours(map(folder_of, change.manifests))
        old_files = versions.files_of(head.manifests)
        arriving = self._keep_arriving(change)
        if head.manifests:
            new_files = versions.files_of(change.manifests)
            replaced = {file.path for file in arriving}
            leaving = [file for path, file in old_files.items() if path not in new_files or path in replaced]
            self._versions.keep_for_readers(head.manifests, leaving)
            folder_history.note_change(self.store, head.manifests, change.manifests, change.appended_to, self.staging)
        for folder in {file.folder for file in arriving}:
            local.sync_folder(self.store.label(folder + versions.KEPT))
        changed = {
            split: manifest
            for split, manifest in change.manifests.items()
            if split != "train" and manifest != head.manifests.get(split)
        }
        pending = manifests.dumps(replace(change.manifests["train"], split_manifests=changed))
        if self._lock:
            self._lock.check_held()
        local.replace(self.store.label(manifests.PENDING), pending, self.staging)
        local.sync_folder(self.root)  # From here on, readers get the new version, and a crash does not undo it.
        self._complete(head.manifests, change.manifests, arriving)
        return True

    def _keep_arriving(self, change: Change) -> list[ListedFile]:
        """Put the new files among the kept ones, where readers find them by their hashes."""
        for file in change.files:
            os.replace(str(_stage(self.staging, file).source), self._versions.kept_path(file.listed))
        listed = versions.files_of(change.manifests)
        return [file for file in (*(file.listed for file in change.files), *change.restored) if file.path in listed]

    def _complete(self, old: Manifests, new: Manifests, arriving: Collection[ListedFile]) -> None:
        """Make the folder what pending.json says. Each step can be done again."""
        for file in arriving:
            self._put_in_place(file)
        new_files = versions.files_of(new)
        for path in versions.files_of(old).keys() - new_files.keys():
            if not path.startswith(versions.KEPT):
                _remove(self.store.label(path))
        for folder in {os.path.dirname(self.store.label(file.path)) for file in arriving}:
            local.sync_folder(folder)
        for split in old.keys() - new.keys():
            self._remove_split(split)
        for split, manifest in new.items():
            if split != "train":
                os.makedirs(self.store.label(split), exist_ok=True)
                if manifest != old.get(split):
                    local.replace(
                        self.store.label(f"{split}/{manifests.NAME}"), manifests.dumps(manifest), self.staging
                    )
                    local.sync_folder(self.store.label(split))
                _remove(self.store.label(f"{split}/{manifests.PENDING}"))
        for path, data in documents.csv_files(new).items():
            local.replace(self.store.label(path), data, self.staging)
        # The root's manifest is a new file after every change, since readers hold their leases on the old one.
        staged = os.path.join(self.staging, manifests.NAME)
        local.write_synced(staged, manifests.dumps(new["train"]))
        os.replace(staged, self.store.label(manifests.NAME))
        local.sync_folder(self.root)
        os.makedirs(self.store.label(versions.KEPT), exist_ok=True)
        self._versions.watch_leases(manifests.PENDING, versions.revision_of(new))
        _remove(self.store.label(manifests.PENDING))
        self._versions.collect({**old, **new})

    def _put_in_place(self, file: ListedFile) -> None:
        kept, path = self.store.label(file.kept_path), self.store.label(file.path)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        link = os.path.join(self.staging, uuid.uuid4().hex)
        try:
            local.link(kept, link)
        except OSError:
            link = kept  # There are no hard links here, and so no tag that needs the kept file.
        os.replace(link, path)

    def _remove_split(self, split: str) -> None:
        for name in (manifests.NAME, shards_csv.NAME):
            _remove(self.store.label(f"{split}/{name}"))
        for folder in ("index", "table", ""):
            with contextlib.suppress(OSError):
                os.rmdir(self.store.label(f"{split}/{folder}"))

    def _recover(self) -> None:
        """Complete the change of a writer that died."""
        root = glob.escape(self.root)
        found = glob.glob(f"{root}/{manifests.PENDING}") + glob.glob(f"{root}/*/{manifests.PENDING}")
        if all(_is_foreign(local.read_if_present(path)) for path in found):
            return
        new = self._read_splits()
        if not any(self.store.label(folder_of(split) + manifests.PENDING) in found for split in new):
            return  # It is in a folder that is no split of this set.
        old = self._last_manifests(new)
        old_files = versions.files_of(old)
        arriving = [
            file
            for path, file in versions.files_of(new).items()
            if self._versions.is_kept(file) and (old_files.get(path) != file or not self._exists(path))
        ]
        self._complete(old, new, arriving)
        with contextlib.suppress(DecodeError):  # The write that follows names a card that cannot be read.
            self.tidy(Contribution())

    def _exists(self, path: str) -> bool:
        return os.path.exists(self.store.label(path))

    def _last_manifests(self, new: Manifests) -> dict[str, Manifest]:
        """What the files manifest.json say, without regard to pending.json. A damaged one is left out."""
        found: dict[str, Manifest] = {}
        splits = list(new)
        for split in splits:
            name = folder_of(split) + manifests.NAME
            with contextlib.suppress(DamagedError):
                manifest = manifests.loads(self.store.read(name) or b"{}", name)
                if manifest:
                    found[split] = manifest
                    splits += [name for name in manifest.splits if name not in splits]
        return found

    def tidy(self, brought: Contribution) -> Snapshot:
        with self.exclusive():
            head = self.head()
            if not head.manifests:
                return head
            names = [name for name in documents.NAMES if self._exists(name)]
            for path, data in documents.documents_of(head.manifests, self.store, names, brought).items():
                if data is None:
                    _remove(self.store.label(path))
                else:
                    local.replace(self.store.label(path), data, self.staging)
            self._remove_unlisted(head.manifests)
            self._versions.collect(head.manifests)
            return head

    def _remove_unlisted(self, version: Manifests) -> None:
        """Delete the indexes and the parts of the table that neither a manifest nor a tag lists."""
        listed = versions.files_of(version).keys() | self._versions.tagged_paths_without_link()
        for split in version:
            for inner in ("index/", "table/"):
                folder = folder_of(split) + inner
                for path in glob.glob(glob.escape(folder) + "*", root_dir=self.root):
                    path = path.replace(os.sep, "/")
                    if versions.is_derived_file(path) and path not in listed:
                        _remove(self.store.label(path))
                with contextlib.suppress(OSError):
                    os.rmdir(self.store.label(folder))

    def tags(self) -> dict[str, str]:
        return read_tags(self.store, "")

    def create_tag(self, name: str, version: Snapshot, may_be_damaged: bool = False) -> None:
        with self.exclusive():
            latest = self.head()
            tags = self.tags()
            check_tag_is_free(self.label, name, tags.get(name), version.revision)
            try:
                self._versions.keep_for_tag(version.manifests, latest.manifests, may_be_damaged)
                self._versions.write_tags(tags | {name: version.revision})
            finally:
                if not may_be_damaged:  # Else a restore is under way, and has just linked the files that it needs.
                    self._versions.collect(latest.manifests)

    def delete_tag(self, name: str) -> None:
        with self.exclusive():
            tags = self.tags()
            check_tag_exists(self.label, name, tags)
            del tags[name]
            self._versions.write_tags(tags)
            self._versions.collect(self.head().manifests)


def _stage_all(staging: str, files: Sequence[NewFile]) -> list[NewFile]:
    return [_stage(staging, file) for file in files]


def _stage(staging: str, file: NewFile) -> NewFile:
    """A file that is in the staging folder already is synced already."""
    if not isinstance(file.source, bytes):
        return file
    path = os.path.join(staging, uuid.uuid4().hex)
    with local.writing(staging):
        local.write_synced(path, file.source)
    return replace(file, source=path)


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _is_foreign(data: bytes | None) -> bool:
    """Whole JSON that is not our manifest. A file that is no JSON at all is taken for ours, damaged."""
    if data is None or b'"format": "pose-shards"' in data[:40]:
        return False
    try:
        return manifests.loads(data, "") is None
    except DamagedError:
        return False
