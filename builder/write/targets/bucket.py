"""A prefix in an S3 bucket as a target. docs/format.md has the steps by which a change is committed there.

No two objects change together, so the root's manifest is the one pointer, and nothing that it lists is overwritten.
"""

import contextlib
import datetime
import functools
import hashlib
import os
import posixpath
import re
import time
import uuid
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from ...errors import MissingError, ShardError, TransferError, UsageError
from ...format import manifest as manifests
from ...format import shards_csv, versions
from ...format.manifest import Entry, folder_of
from ...format.versions import KEPT, ListedFile, Manifests
from ...shards.indexed_shard import IndexedShard
from ...shards.snapshot import ROOT_FOLDERS, Snapshot, read_manifest, read_snapshot, read_splits, read_tags
from ...storage.address import Address
from ...storage.fsspec_store import LARGEST_COPY, BucketStore, StoredObject
from ...storage.source import Source
from ...storage.store import NewFile, check_local_file
from ...storage.workers import progress_bar
from ..card import documents
from ..card.documents import Contribution
from .target import (
    Backoff,
    Change,
    RemoteTarget,
    Uploader,
    check_tag_exists,
    check_tag_is_free,
    foreign_manifest_error,
    split_folder_error,
    unlisted_tars_error,
)

TARS = "shard-data/"  # No split can have this name.
_KEEP_VARIABLE = "POSE_SHARDS_KEEP_HOURS"
_KEEP_HOURS = 24.0  # How long a replaced version stays for its readers.
_UNLISTED_UPLOADS_STAY = datetime.timedelta(days=7)  # One may belong to a long write that is still running.
_UPLOAD_THREADS = 4


class BucketTarget(RemoteTarget):
    def __init__(self, address: Address, storage_options: dict[str, Any] | None, progress: bool | None) -> None:
        super().__init__(address)
        self.store = BucketStore(address.location, dict(storage_options or {}))
        self._progress = progress
        self._new_parts: set[str] = set()  # They are copied to table/ also if a file of that name is there.
        self._wants_bare_etags = False

    def check_access(self) -> None:
        _keep_time()
        self._refuse_split_folder()
        name = f"{KEPT}probe-{uuid.uuid4().hex}"
        self.store.write_if(name, b"first", None)
        try:
            self._probe_conditions(name)
        finally:
            self.store.delete([name])

    def _probe_conditions(self, name: str) -> None:
        """Some stores take the conditions of a write and ignore them. There, two writers would lose poses."""
        if self.store.write_if(name, b"second", None) or self.store.write_if(name, b"third", '"0"'):
            raise self._unsafe("ignores conditional writes (If-Match and If-None-Match)")
        _, etag = self.store.read_with_etag(name)
        if self._write_if(name, b"fourth", etag):
            return
        self._wants_bare_etags = True  # Ceph refuses an ETag in quotes.
        if self._write_if(name, b"fifth", "0") or not self._write_if(name, b"sixth", etag):
            raise self._unsafe("does not honour If-Match")

    def _unsafe(self, fault: str) -> TransferError:
        return TransferError(
            f"The store of {self.label} {fault}, so two writers could lose each other's poses. Nothing was written. "
            "Pack into a folder, and copy that."
        )

    def _write_if(self, name: str, data: bytes, etag: str | None) -> bool:
        start = time.monotonic()
        is_written = self.store.write_if(name, data, etag.strip('"') if etag and self._wants_bare_etags else etag)
        self.commit_seconds = time.monotonic() - start
        return is_written

    def _refuse_split_folder(self) -> None:
        parent, _, name = self.store.root.rpartition("/")
        if parent.endswith(":/"):
            return
        above = replace(self.store, root=parent)
        root = None
        with contextlib.suppress(ShardError):  # The credentials may be for this prefix alone.
            root = read_manifest(above, "")
        if root and name in (*root.splits, *root.former_splits):
            raise split_folder_error(above.label(), name)

    def head(self) -> Snapshot:
        data, etag = self.store.read_with_etag(manifests.NAME)
        if data is None:
            return Snapshot(Source(self.store))
        root = manifests.loads(data, self.store.label(manifests.NAME))
        if root is None:
            raise foreign_manifest_error(self.store.label(manifests.NAME))
        return Snapshot(Source(self.store), read_splits(self.store, "", root), token=etag)

    def source(self, revision: str | None = None) -> Source:
        return Source(self.store, revision=revision)

    def version(self, revision: str) -> Snapshot:
        return read_snapshot(Source(self.store, revision=revision))

    @staticmethod
    def tar_location(entry: Entry) -> str:
        stem = manifests.stem(entry.name)
        extension = posixpath.basename(entry.name).removeprefix(stem)
        return f"{TARS}{stem}.{entry.sha256[:16]}{extension}"

    def what_keeps_old_versions(self) -> list[str]:
        hours = _keep_time().total_seconds() / 3600
        return [
            f"the replaced version, until a write comes after {hours:g} hours ({_KEEP_VARIABLE})",
            "the bucket's own versioning, if that is on",
        ]

    def restoration(self, origin: Snapshot, head: Snapshot) -> Change:
        self._hold(origin)
        return Change(origin.manifests, "", origin=origin)

    def _hold(self, version: Snapshot, may_be_damaged: bool = False) -> None:
        """Write a version's snapshot, which counts as new and so keeps its files, and then see that all are there."""
        self._write_snapshot(version.manifests)
        if may_be_damaged:
            return
        stored = self.store.listing("")
        for file in versions.files_of(version.manifests).values():
            if not _has(stored, file.path, file) and not _has(stored, file.kept_path, file):
                raise MissingError(
                    f"{self.store.label(file.path)} of that version is missing or damaged, so nothing was changed."
                )

    def check_paths(self, head: Snapshot, paths: Collection[str]) -> None:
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

    def swap(self, head: Snapshot, change: Change) -> bool:
        self._new_parts.update(file.listed.path for file in change.files if file.listed.is_table_part)
        self._upload_lacking(head, change)
        if change.manifests == head.manifests:
            return True
        if head.manifests:
            self._write_snapshot(head.manifests)
        is_committed = self._write_if(manifests.NAME, versions.dumps(change.manifests), head.token)
        if is_committed:
            self.sent.commits += 1
        return is_committed

    def preview(self, head: Snapshot, change: Change) -> None:
        self.sent.files |= {file.listed.path: file.size for file in self._lacking(head, change)}
        if change.manifests != head.manifests:
            self.sent.commits += 1

    def _lacking(self, head: Snapshot, change: Change) -> list[NewFile]:
        """A file that the head lists counts as lacking if it has gone, and the change can send it again."""
        present = versions.files_of(head.manifests)
        can_resend = any(isinstance(file.source, str) and file.listed.path in present for file in change.files)
        stored = self.store.listing("") if can_resend else None
        lacking = []
        for file in change.files:
            has_gone = stored is not None and not _has(stored, _upload_path(file), file.listed)
            if present.get(file.listed.path) != file.listed or has_gone:
                lacking.append(file)
        return lacking

    def _upload_lacking(self, head: Snapshot, change: Change) -> None:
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
        if file.size < LARGEST_COPY and self.store.size(_upload_path(file)) == file.size:
            self.store.copy(_upload_path(file), _upload_path(file))
            return file
        check_local_file(file)
        return _upload(self.store, file)

    def _write_snapshot(self, version: Manifests) -> None:
        self.store.write(versions.snapshot_name(versions.revision_of(version)), versions.dumps(version))

    def tidy(self, brought: Contribution) -> Snapshot | None:
        written = self.head()
        if not written.manifests:
            return written
        self._write_documents(written.manifests, brought)
        self._copy_table(written.manifests)
        # Another writer's documents may have been overwritten with older ones, so whoever comes last looks again.
        if self.head().token != written.token:
            return None
        self._collect()
        return written

    def _write_documents(self, version: Manifests, brought: Contribution) -> None:
        names = [name for name in documents.NAMES if self.store.size(name) is not None]
        files = documents.documents_of(version, self.store, names, brought, self.address)
        # The root's manifest holds those of the splits. These copies are for whoever opens a split's folder.
        files |= {f"{split}/{manifests.NAME}": manifests.dumps(version[split]) for split in version["train"].splits}
        for path, data in files.items():
            if data is None:
                self.store.delete([path])
            elif self.store.read(path) != data:
                self.store.write(path, data)

    def _copy_table(self, version: Manifests) -> None:
        """Parts are uploaded among the kept files, so that table/ can hold just those of the latest version."""
        wanted = {path: file for path, file in versions.files_of(version).items() if file.is_table_part}
        present = {path for split in version for path in self.store.listing(folder_of(split) + "table/")}
        for path in wanted:
            if path not in present or path in self._new_parts:
                with contextlib.suppress(MissingError):  # Readers warn of it, and `index --table` makes it again.
                    self.store.copy(wanted[path].kept_path, path)
        self._new_parts.clear()
        unwanted = sorted(filter(versions.is_derived_file, present - wanted.keys()))
        for path in unwanted:
            self._keep_part(path)
        self.store.delete(unwanted)

    def _keep_part(self, path: str) -> None:
        """A folder that was copied here has its parts in table/ alone, and a tag may need them."""
        folder = path[: path.rindex("table/")]
        start_of_hash = path.split(".")[-2]
        if not any(name.startswith(folder + KEPT + start_of_hash) for name in self.store.listing(folder + KEPT)):
            data = self.store.read(path)
            if data is not None:
                self.store.write(folder + versions.kept_name(hashlib.sha256(data).hexdigest()), data)

    def _collect(self) -> None:
        """Delete files that only expired snapshots refer to. All times are those of the server."""
        expired, now = self._expired_snapshots()
        if not expired:
            return
        retired_at: dict[str, datetime.datetime] = {}
        for path in sorted(expired, key=expired.__getitem__):
            retired_at |= dict.fromkeys(self._paths_in(path), expired[path])
        stored = self.store.listing("")
        # The snapshots go first, so that no version seems to exist without its files. A restore or a tag that has
        # read one writes it again before it looks at its files.
        still_expired, _ = self._expired_snapshots()
        self.store.delete(sorted(expired.keys() & still_expired.keys()))
        head = self.head()
        needed = _paths_of(head.manifests)
        for path in filter(_is_snapshot, self.store.listing(KEPT)):
            needed |= self._paths_in(path)
        own_folders = {"", *map(folder_of, (*head.root.splits, *head.root.former_splits))}
        unneeded = []
        for path in sorted(stored.keys() - needed):
            written = stored[path].written
            # A file that is newer than the version that listed it was uploaded again, by a write that may still run.
            is_retired = path in retired_at and written <= retired_at[path]
            if is_retired or (_is_upload(path, own_folders) and now - written > _UNLISTED_UPLOADS_STAY):
                unneeded.append(path)
        self.store.delete(unneeded)

    def _expired_snapshots(self) -> tuple[dict[str, datetime.datetime], datetime.datetime]:
        """Return when each was written, and the server's time. None counts until the oldest is well past its time."""
        written = {path: each.written for path, each in self.store.listing(KEPT).items()}
        now = max(written.values(), default=datetime.datetime.min)
        tagged = set(map(versions.snapshot_name, self.tags().values())) if written else set()
        untagged = {path: time for path, time in written.items() if _is_snapshot(path) and path not in tagged}
        if not untagged or now - min(untagged.values()) < 1.25 * _keep_time():
            return {}, now
        return {path: time for path, time in untagged.items() if now - time >= _keep_time()}, now

    def _paths_in(self, snapshot: str) -> set[str]:
        data = self.store.read(snapshot)
        return set() if data is None else _paths_of(versions.loads(data, self.store.label(snapshot)))

    def tags(self) -> dict[str, str]:
        return read_tags(self.store, "")

    def create_tag(self, name: str, version: Snapshot, may_be_damaged: bool = False) -> None:
        def with_tag(tags: dict[str, str]) -> dict[str, str]:
            check_tag_is_free(self.label, name, tags.get(name), version.revision)
            self._hold(version, may_be_damaged)
            return tags | {name: version.revision}

        self._change_tags(with_tag)

    def delete_tag(self, name: str) -> None:
        tags = self.tags()
        check_tag_exists(self.label, name, tags)
        with contextlib.suppress(MissingError):  # Written again, its snapshot stays for those who are reading it.
            self._write_snapshot(self.version(name).manifests)
        self._change_tags(lambda tags: {other: tags[other] for other in tags if other != name})
        self._collect()

    def _change_tags(self, changed: Callable[[dict[str, str]], dict[str, str]]) -> None:
        backoff = Backoff(self)
        while True:
            data, etag = self.store.read_with_etag(versions.TAGS)
            tags = changed(versions.load_tags(data, self.store.label(versions.TAGS)))
            if self._write_if(versions.TAGS, versions.dump_tags(tags), etag):
                return
            backoff.wait_after_refusal(etag)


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


def _has(stored: Mapping[str, StoredObject], path: str, file: ListedFile) -> bool:
    return path in stored and file.size in (None, stored[path].size)


def _is_upload(path: str, own_folders: Collection[str]) -> bool:
    """Return True for a file that a write to this set uploads before its commit. Another set may lie below it."""
    pattern = rf"(\w+/)?({TARS}[^/]*\.[0-9a-f]{{16}}\.[^/]*|{re.escape(KEPT)}[0-9a-f]{{64}})"
    is_of_that_kind = versions.is_derived_file(path) or re.fullmatch(pattern, path) is not None
    return is_of_that_kind and versions.split_folder_of(path) in own_folders


def _keep_time() -> datetime.timedelta:
    text = os.environ.get(_KEEP_VARIABLE, _KEEP_HOURS)
    with contextlib.suppress(ValueError, OverflowError):
        if float(text) >= 0:
            return datetime.timedelta(hours=float(text))
    raise UsageError(f"{_KEEP_VARIABLE} is {text!r}, but must be a number of hours, such as 24 or 0.")
