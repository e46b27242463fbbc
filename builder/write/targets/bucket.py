"""A prefix in an S3 bucket as a target. docs/format.md has the steps by which a change lands there.

No two objects change together, so the root's manifest is the one pointer, and nothing that it lists is overwritten.
"""

import contextlib
import datetime
import functools
import itertools
import os
import posixpath
import re
import uuid
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from ...errors import MissingError, TransferError, UsageError
from ...format import manifest as manifests
from ...format import shards_csv, versions
from ...format.manifest import Entry, folder_of
from ...format.versions import KEPT, Manifests
from ...shards.indexed_shard import IndexedShard
from ...shards.manifests import ROOT_FOLDERS, read_splits, read_tags, read_version
from ...storage.bucket_store import BucketStore
from ...storage.progress import progress_bar
from ...storage.source import Source
from ..card import documents
from ..card.documents import Contribution
from ..card.subject import Address
from .target import (
    Change,
    Head,
    NewFile,
    RemoteTarget,
    Uploader,
    back_off,
    check_local_file,
    check_tag_exists,
    check_tag_is_free,
    foreign_manifest_error,
    unlisted_tars_error,
)

TARS = "shard-data/"  # No split can have this name.
_KEEP_VARIABLE = "POSE_SHARDS_KEEP_HOURS"
_KEEP_HOURS = 24.0  # How long a replaced version stays for its readers.
_UNLISTED_UPLOADS_STAY = datetime.timedelta(days=7)  # One may belong to a long write that is still running.
_UPLOAD_THREADS = 4


class BucketTarget(RemoteTarget):
    def __init__(self, url: str, storage_options: dict[str, Any] | None, progress: bool | None) -> None:
        super().__init__(Address(url.rstrip("/")), url.rstrip("/"))
        self.store = BucketStore(self.label, dict(storage_options or {}))
        self._progress = progress
        self._new_parts: set[str] = set()  # They are copied to table/ also if a file of that name is there.

    def check_access(self) -> None:
        """Some stores take the conditions of a write and ignore them. There, two writers would lose poses."""
        _keep_time()
        name = f"{KEPT}probe-{uuid.uuid4().hex}"
        self.store.write_if(name, b"first", None)
        try:
            overwritten = self.store.write_if(name, b"second", None) or self.store.write_if(name, b"third", '"0"')
        finally:
            self.store.delete([name])
        if overwritten:
            raise TransferError(
                f"The store of {self.label} ignores conditional writes (If-Match and If-None-Match), so two writers "
                "could lose each other's poses. Nothing was written. Pack into a folder, and copy that."
            )

    def head(self) -> Head:
        data, etag = self.store.read_with_etag(manifests.NAME)
        if data is None:
            return Head(self.store, {})
        root = manifests.loads(data, self.store.label(manifests.NAME))
        if root is None:
            raise foreign_manifest_error(self.store.label(manifests.NAME))
        return Head(self.store, read_splits(self.store, "", root), etag)

    def source(self, revision: str | None = None) -> Source:
        return Source(self.store, revision=revision)

    def version(self, revision: str) -> Head:
        return Head(self.store, read_version(self.store, revision).manifests)

    @staticmethod
    def tar_location(entry: Entry) -> str:
        stem = manifests.stem(entry.name)
        extension = posixpath.basename(entry.name).removeprefix(stem)
        return f"{TARS}{stem}.{entry.sha256[:16]}{extension}"

    def restored_location(self, entry: Entry) -> str | None:
        return entry.stored_at

    def check_paths(self, head: Head, paths: Collection[str]) -> None:
        if head.manifests:
            return
        tars = [folder + name for folder in ROOT_FOLDERS for name in self.store.tars(folder)]
        if tars:
            remedy = f"Pack them to another prefix with `pose-shards pack {self.label} s3://...`, and write there."
            raise unlisted_tars_error(self.label, tars, remedy)

    def uploader(self) -> Uploader:
        return functools.partial(_upload_all, self.store)

    def uploaded_shard(self, split: str, entry: Entry, tar: NewFile) -> IndexedShard:
        return IndexedShard(self.store, folder_of(split), entry)

    def swap(self, head: Head, change: Change) -> bool:
        self._new_parts.update(file.listed.path for file in change.files if file.listed.is_table_part)
        if change.manifests == head.manifests:
            return True
        self._upload_lacking(head, change)
        if change.origin:
            self._write_snapshot(change.origin.manifests)  # It counts as new, so nobody deletes its files now.
        if head.manifests:
            self._write_snapshot(head.manifests)
        landed = self.store.write_if(manifests.NAME, versions.dumps(change.manifests), head.token)
        if landed:
            self.sent.commits += 1
        return landed

    def preview(self, head: Head, change: Change) -> None:
        self.sent.files |= {file.listed.path: file.size for file in self._lacking(head, change)}
        if change.manifests != head.manifests:
            self.sent.commits += 1

    def _lacking(self, head: Head, change: Change) -> list[NewFile]:
        present = versions.files_of(head.manifests)
        return [file for file in change.files if present.get(file.listed.path) != file.listed]

    def _upload_lacking(self, head: Head, change: Change) -> None:
        lacking = self._lacking(head, change)
        files = [file for file in lacking if file.source is not None and file.listed.path not in self.sent.files]
        with (
            progress_bar("Publishing", "B", sum(file.size for file in files), self._progress) as bar,
            ThreadPoolExecutor(_UPLOAD_THREADS) as threads,
        ):
            for file in threads.map(self._checked_upload, files):
                bar.update(file.size)
        self.sent.files |= {file.listed.path: file.size for file in lacking}

    def _checked_upload(self, file: NewFile) -> NewFile:
        """A rerun of a publish that was killed finds some files there. A copy on the server makes them count as new."""
        if self.store.size(_upload_path(file)) == file.size:
            self.store.renew(_upload_path(file))
            return file
        check_local_file(file)
        return _upload(self.store, file)

    def _write_snapshot(self, version: Manifests) -> None:
        self.store.write(versions.snapshot_name(versions.revision_of(version)), versions.dumps(version))

    def tidy(self, brought: Contribution) -> None:
        # Another writer's documents may be overwritten with older ones, so whoever comes last looks again.
        head = self.head()
        while head.manifests:
            self._write_documents(head.manifests, brought)
            self._copy_table(head.manifests)
            written, head = head, self.head()
            if head.token == written.token:
                self._collect()
                return

    def _write_documents(self, version: Manifests, brought: Contribution) -> None:
        names = [name for name in documents.NAMES if self.store.size(name) is not None]
        files = documents.documents_of(version, self.store, names, brought, self.address)
        # The root's manifest holds those of the splits. These copies are for whoever opens a split's folder.
        files |= {f"{split}/{manifests.NAME}": manifests.dumps(version[split]) for split in version["train"].splits}
        for path, data in files.items():
            if self.store.read(path) != data:
                self.store.write(path, data)

    def _copy_table(self, version: Manifests) -> None:
        """Parts are uploaded among the kept files, so that table/ can hold just those of the latest version."""
        wanted = {path: file for path, file in versions.files_of(version).items() if file.is_table_part}
        present = {path for split in version for path in self.store.times(folder_of(split) + "table/")}
        for path in wanted:
            if path not in present or path in self._new_parts:
                with contextlib.suppress(MissingError):  # Readers warn of it, and `index --table` makes it again.
                    self.store.copy(wanted[path].kept_path, path)
        self._new_parts.clear()
        self.store.delete([path for path in present - wanted.keys() if versions.is_derived_file(path)])

    def _collect(self) -> None:
        """Delete what only versions need that were replaced long enough ago. All times are those of the server."""
        kept = self.store.times(KEPT)
        tagged = set(map(versions.snapshot_name, self.tags().values()))
        snapshots = {path: time for path, time in kept.items() if _is_snapshot(path)}
        if not snapshots.keys() - tagged:
            return
        now = max(kept.values())
        ages = {path: now - time for path, time in snapshots.items() if path not in tagged}
        # Reading every snapshot is slow, so it waits until the oldest is well past its time.
        if max(ages.values()) < 1.25 * _keep_time():
            return
        expired = {path for path, age in ages.items() if age >= _keep_time()}
        times = self.store.times("")
        # These are read after the listing, so they know of each version that could need a listed file.
        needed = _paths_of(self.head().manifests)
        expired -= set(map(versions.snapshot_name, self.tags().values()))
        for path, time in self.store.times(KEPT).items():
            if _is_snapshot(path) and (path not in expired or time > snapshots[path]):
                expired.discard(path)
                needed |= self._paths_in(path)
        retired_at: dict[str, datetime.datetime] = {}
        for path in sorted(expired, key=snapshots.__getitem__):
            retired_at |= dict.fromkeys(self._paths_in(path), snapshots[path])
        for path in needed & times.keys():
            del times[path]
        # A file that is newer than the version that listed it was uploaded again, by a write that may still be running.
        self.store.delete([path for path in times.keys() & retired_at.keys() if times[path] <= retired_at[path]])
        self.store.delete([path for path in times if _is_upload(path) and now - times[path] > _UNLISTED_UPLOADS_STAY])
        self.store.delete(sorted(expired))

    def _paths_in(self, snapshot: str) -> set[str]:
        data = self.store.read(snapshot)
        return set() if data is None else _paths_of(versions.loads(data, self.store.label(snapshot)))

    def tags(self) -> dict[str, str]:
        return read_tags(self.store, "")

    def create_tag(self, name: str, revision: str | None) -> str:
        version = self.version(revision) if revision else self.existing_head()
        tagged = self.revision_of(version)

        def with_tag(tags: dict[str, str]) -> dict[str, str]:
            check_tag_is_free(self.label, name, tags.get(name), tagged)
            self._write_snapshot(version.manifests)
            return tags | {name: tagged}

        self._change_tags(with_tag)
        return tagged

    def delete_tag(self, name: str) -> None:
        tags = self.tags()
        check_tag_exists(self.label, name, tags)
        with contextlib.suppress(MissingError):  # Written again, its snapshot stays for those who are reading it.
            self._write_snapshot(self.version(name).manifests)
        self._change_tags(lambda tags: {other: tags[other] for other in tags if other != name})
        self._collect()

    def _change_tags(self, changed: Callable[[dict[str, str]], dict[str, str]]) -> None:
        for attempt in itertools.count():
            data, etag = self.store.read_with_etag(versions.TAGS)
            tags = changed(versions.load_tags(data, self.store.label(versions.TAGS)))
            if self.store.write_if(versions.TAGS, versions.dump_tags(tags), etag):
                return
            back_off(attempt)


def _upload_path(file: NewFile) -> str:
    return file.listed.kept_path if file.listed.is_table_part else file.listed.path


def _upload_all(store: BucketStore, files: Sequence[NewFile]) -> list[NewFile]:
    return [_upload(store, file) for file in files]


def _upload(store: BucketStore, file: NewFile) -> NewFile:
    if file.source is not None:
        store.write(_upload_path(file), file.source)
    return replace(file, source=None)


def _paths_of(version: Manifests) -> set[str]:
    paths = {path for file in versions.files_of(version).values() for path in (file.path, file.kept_path)}
    return paths | {folder_of(split) + name for split in version for name in (manifests.NAME, shards_csv.NAME)}


def _is_snapshot(path: str) -> bool:
    return path.startswith(KEPT) and versions.is_revision(path.removeprefix(KEPT).removesuffix(".json"))


def _is_upload(path: str) -> bool:
    """Whether a file is one that a write of ours uploads before it lands."""
    pattern = rf"(\w+/)?({TARS}[^/]*\.[0-9a-f]{{16}}\.[^/]*|{re.escape(KEPT)}[0-9a-f]{{64}})"
    return versions.is_derived_file(path) or re.fullmatch(pattern, path) is not None


def _keep_time() -> datetime.timedelta:
    text = os.environ.get(_KEEP_VARIABLE, _KEEP_HOURS)
    with contextlib.suppress(ValueError, OverflowError):
        if float(text) >= 0:
            return datetime.timedelta(hours=float(text))
    raise UsageError(f"{_KEEP_VARIABLE} is {text!r}, but must be a number of hours, such as 24 or 0.")
