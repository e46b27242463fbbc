"""The folder .versions/ of a local set: the tags, and the files that tags and open readers still need.

Kept files are hard links, so a file that several versions share is on the disk once. The caller holds the set's lock.
"""

import contextlib
import json
import os
from collections.abc import Iterable
from typing import NamedTuple

from ...errors import MissingError, WriteError
from ...format import manifest as manifests
from ...format import versions
from ...format.manifest import Manifest, folder_of
from ...format.versions import KEPT, ListedFile, Manifests
from ...shards.snapshot import read_tags
from ...storage import leases, local
from ...storage.store import LocalStore

_LEASE = ".lease"
_TAGGED = KEPT + "tagged_files.json"


class _Needs(NamedTuple):
    """What some versions need."""

    revisions: list[str]
    splits: list[str]
    kept_paths: list[str]
    own_paths: list[str]  # Those of files that have no link among the kept ones.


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

    def keep_for_tag(self, version: Manifests, latest: Manifests, may_be_damaged: bool) -> None:
        """Link every file of the version, so that a restore can bring back a tar that was deleted by accident."""
        present = versions.files_of(latest)
        folders = set()
        for file in versions.files_of(version).values():
            folders.add(file.folder)
            if self.is_kept(file):
                continue
            has_own_path = present.get(file.path) == file or file.sha256[:16] in file.name
            if not has_own_path or not os.path.exists(self._path(file.path)):
                if may_be_damaged:
                    continue
                raise MissingError(f"{self._path(file.path)} is missing, so this version cannot be tagged.")
            try:
                local.link(self._path(file.path), self.kept_path(file))
            except OSError as error:
                raise WriteError(
                    f"A tag keeps files by hard links, and {self._path(file.path)} cannot be linked: {error.strerror}. "
                    "Move the set to a file system that has them, or publish it and tag it there."
                ) from None
        for folder in {"", *folders}:
            os.makedirs(self._path(folder + KEPT), exist_ok=True)
            local.sync_folder(self._path(folder + KEPT))
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path(_TAGGED))  # A revision that has a tag already may come with another table now.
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
        tagged = self._needs_of_tags()
        untagged = self._snapshots() - set(tagged.revisions)
        leased = self._needs_of(untagged & self._leased_revisions(set(tagged.revisions)))
        needed = {*tagged.kept_paths, *leased.kept_paths}
        splits = {
            *latest,
            *tagged.splits,
            *self._needs_of(untagged).splits,
            *latest.get("train", Manifest()).former_splits,
        }
        # The root comes last, since its snapshots say which other folders there are.
        for folder in sorted({"", *map(folder_of, splits)}, reverse=True):
            for name in _listing(self._path(folder + KEPT)):
                if versions.is_kept_file(name) and folder + KEPT + name not in needed:
                    os.unlink(self._path(folder + KEPT + name))
            with contextlib.suppress(OSError):
                os.rmdir(self._path(folder + KEPT))
                if folder:
                    os.rmdir(self._path(folder))  # That of a split which only an earlier version had.

    def tagged_paths_without_link(self) -> set[str]:
        """In a set that was copied from a bucket, the files of a tag stay under their own names."""
        return set(self._needs_of_tags().own_paths)

    def has_untagged_version(self) -> bool:
        return bool(self._snapshots() - set(read_tags(self._store, "").values()))

    def _snapshots(self) -> set[str]:
        names = (name.removesuffix(".json") for name in _listing(self._path(KEPT)))
        return set(filter(versions.is_revision, names))

    def _needs_of_tags(self) -> _Needs:
        """The answer is stored, since every write asks, and parsing each tag's snapshot would take ever longer."""
        revisions = set(read_tags(self._store, "").values())
        with contextlib.suppress(ValueError, TypeError):
            stored = _Needs(*json.loads(self._store.read(_TAGGED) or b""))
            if set(stored.revisions) == revisions:
                return stored
        needs = self._needs_of(revisions & self._snapshots())._replace(revisions=sorted(revisions))
        if revisions:
            local.replace(self._path(_TAGGED), json.dumps(needs).encode(), self._staging)
        else:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path(_TAGGED))
        return needs

    def _needs_of(self, revisions: set[str]) -> _Needs:
        splits: set[str] = set()
        files: set[ListedFile] = set()
        for revision in revisions:
            name = versions.snapshot_name(revision)
            version = versions.loads(self._store.read(name) or b"", self._path(name))
            splits |= version.keys()
            files |= set(versions.files_of(version).values())
        kept_paths = {*map(versions.snapshot_name, revisions), *(file.kept_path for file in files)}
        own_paths = {file.path for file in files if not self.is_kept(file)}
        return _Needs(sorted(revisions), sorted(splits), sorted(kept_paths), sorted(own_paths))

    def _leased_revisions(self, tagged: set[str]) -> set[str]:
        """Return the revisions that readers have open, and delete the links to leases that have ended."""
        leased = set()
        for name in _listing(self._path(KEPT)):
            revision = name.partition(".")[0]
            if versions.is_revision(revision) and (revision not in tagged or name.endswith(_LEASE)):
                if leases.is_leased(self._path(KEPT + name)):
                    leased.add(revision)
                elif name.endswith(_LEASE):
                    os.unlink(self._path(KEPT + name))
        return leased


def _link_if_possible(path: str, link: str) -> None:
    """Without hard links, a reader of a replaced file gets an error that says so."""
    with contextlib.suppress(OSError):
        local.link(path, link)


def _listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
