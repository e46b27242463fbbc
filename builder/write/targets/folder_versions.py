"""The folder .versions/ of a local set: the tags, and the files that tags and open readers still need.

Kept files are hard links, so a file that several versions share is on the disk once. The caller holds the set's lock.
"""

import contextlib
import os
from collections.abc import Iterable

from ...errors import MissingError, WriteError
from ...format import manifest as manifests
from ...format import versions
from ...format.manifest import folder_of
from ...format.versions import KEPT, ListedFile, Manifests
from ...shards.manifests import read_tags
from ...storage import leases, local
from ...storage.local_store import LocalStore

_LEASE = ".lease"


class FolderVersions:
    def __init__(self, store: LocalStore, staging: str) -> None:
        self._store = store
        self._staging = staging
        self._path = store.label

    def kept_path(self, file: ListedFile) -> str:
        """Where to keep a file. The folder for it is made."""
        os.makedirs(self._path(file.folder + KEPT), exist_ok=True)
        return self._path(file.kept_path)

    def is_kept(self, file: ListedFile) -> bool:
        return os.path.exists(self._path(file.kept_path))

    def keep_for_readers(self, version: Manifests, leaving: Iterable[ListedFile]) -> None:
        """Keep what a change takes away from `version`. `collect` lets go of it at once if no reader has it open."""
        os.makedirs(self._path(KEPT), exist_ok=True)
        revision = versions.revision_of(version)
        snapshot = self._path(versions.snapshot_name(revision))
        if not os.path.exists(snapshot):
            local.replace(snapshot, versions.dumps(version), self._staging)
        for file in leaving:
            _link_if_possible(self._path(file.path), self.kept_path(file))
        self.watch_leases(manifests.NAME, revision)

    def watch_leases(self, name: str, revision: str) -> None:
        """Readers lock the file that they opened a version from. A link lets us see their locks after it is gone."""
        with contextlib.suppress(FileNotFoundError):
            inode = os.stat(self._path(name)).st_ino
            _link_if_possible(self._path(name), self._path(f"{KEPT}{revision}.{inode}{_LEASE}"))

    def keep_for_tag(self, version: Manifests, latest: Manifests) -> None:
        """Link every file at once, so that the tag also outlives a write by a release that knows no tags."""
        present = versions.files_of(latest)
        folders = set()
        for file in versions.files_of(version).values():
            folders.add(file.folder)
            if self.is_kept(file):
                continue
            if present.get(file.path) != file or not os.path.exists(self._path(file.path)):
                raise MissingError(f"{self._path(file.path)} is missing, so this version cannot be tagged.")
            try:
                os.link(self._path(file.path), self.kept_path(file))
            except OSError as error:
                raise WriteError(
                    f"A tag keeps files by hard links, and {self._path(file.path)} cannot be linked: {error.strerror}. "
                    "Move the set to a file system that has them, or publish it and tag it there."
                ) from None
        for folder in folders:
            local.sync_folder(self._path(folder + KEPT))
        os.makedirs(self._path(KEPT), exist_ok=True)
        snapshot = versions.with_tar_locations(version, lambda entry: versions.kept_name(entry.sha256))
        name = versions.snapshot_name(versions.revision_of(version))
        self.watch_leases(name, versions.revision_of(version))
        local.replace(self._path(name), versions.dumps(snapshot), self._staging)

    def write_tags(self, tags: dict[str, str]) -> None:
        if tags:
            local.replace(self._path(versions.TAGS), versions.dump_tags(tags), self._staging)
        else:
            os.unlink(self._path(versions.TAGS))
        local.sync_folder(self._path(KEPT))

    def collect(self, latest: Manifests) -> None:
        """Delete the snapshots and the kept files that no tag and no open reader needs."""
        live = self._live_revisions()
        splits = set(latest)
        needed = set()
        for name in _listing(self._path(KEPT)):
            revision = name.removesuffix(".json")
            if versions.is_revision(revision):
                version = versions.loads(self._store.read(KEPT + name) or b"", self._path(KEPT + name))
                splits |= version.keys()
                if revision in live:
                    needed |= {KEPT + name, *(file.kept_path for file in versions.files_of(version).values())}
        # The root comes last, since its snapshots say which other folders there are.
        folders = sorted({"", *map(folder_of, splits)}, reverse=True)
        for folder in folders:
            for name in _listing(self._path(folder + KEPT)):
                if versions.is_kept_file(name) and folder + KEPT + name not in needed:
                    os.unlink(self._path(folder + KEPT + name))
            with contextlib.suppress(OSError):
                os.rmdir(self._path(folder + KEPT))
                if folder:
                    os.rmdir(self._path(folder))  # That of a split which only an earlier version had.

    def _live_revisions(self) -> set[str]:
        live = set(read_tags(self._store, "").values())
        for name in _listing(self._path(KEPT)):
            revision = name.partition(".")[0]
            if versions.is_revision(revision):
                if leases.is_leased(self._path(KEPT + name)):
                    live.add(revision)
                elif name.endswith(_LEASE):
                    os.unlink(self._path(KEPT + name))
        return live


def _link_if_possible(path: str, link: str) -> None:
    """Without hard links, a reader of a replaced file gets an error that says so."""
    with contextlib.suppress(OSError):
        os.link(path, link)


def _listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
