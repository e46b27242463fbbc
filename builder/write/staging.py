"""Writing the next version of one shard to one side, with its index and its rows of the table."""

import contextlib
import functools
import hashlib
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from ..errors import NamingError
from ..format import layouts, tar
from ..format.grouping import Group, Grouping
from ..format.manifest import Entry, folder_of
from ..format.removals import Removal
from ..format.versions import ListedFile
from ..shards import contents, indexing
from ..shards.indexed_shard import IndexedShard
from ..shards.indexing import Listing
from ..storage import local
from ..storage.source import Source
from ..storage.store import LocalStore, NewFile
from . import photos, pose_files, removed_poses
from .card import sheets
from .jobs import Job
from .photos import PhotoRules
from .poses import NAME, Pose, StoredFiles, prefetched, stored_poses
from .targets.target import Uploader

_BLOCK_BYTES = 1 << 20
_PADDING = bytes(tar.BLOCK)
_Member = tuple[str, bytes, str]  # Its name, its bytes and its extension.


@dataclass(frozen=True)
class Staged:
    """The result of a job. With no pose left, there is no entry and no file."""

    entry: Entry | None
    files: tuple[NewFile, ...] = ()  # The index and the tar.
    index: bytes = b""
    ids: list[int] = field(default_factory=list)  # Of the poses that the job brought.
    table_rows: bytes | None = None
    sheet: bytes | None = None
    unreadable: list[str] = field(default_factory=list)
    removals: list[Removal] = field(default_factory=list)  # The records of the poses that the job removed.


@dataclass(frozen=True)
class Stager:
    """Runs jobs, in any process."""

    folder: str | None  # None stands for a temporary folder on the machine that runs the job.
    tar_location: Callable[[Entry], str | None]
    upload: Uploader | None  # None if the caller uploads the files itself.
    makes_table: bool
    sheet_from: str | None  # The path of the shard to draw a contact sheet from.
    photo_rules: PhotoRules

    def __call__(self, job: Job) -> Staged:
        if self.folder is not None:
            return self._stage(job, self.folder)
        with tempfile.TemporaryDirectory(prefix="pose-shards-") as folder:
            return self._stage(job, folder)

    def _stage(self, job: Job, folder: str) -> Staged:
        content = _ShardContent(job, self.photo_rules)
        if not content.poses:
            return Staged(None, removals=content.removals())
        path = os.path.join(folder, f"{uuid.uuid4().hex}.tar")  # A task that a cluster runs twice must not meet itself.
        try:
            with local.writing(folder):
                staged = self._written(job, content, path)
            return uploaded(staged, self.upload) if self.upload else staged
        except BaseException:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            raise

    def _written(self, job: Job, content: "_ShardContent", path: str) -> Staged:
        listing = Listing(checked=True)
        sha256, size = _write_tar(path, content.members(listing), listing)
        indexed = listing.finish(sha256, content.grouping, content.unnamed_with_a_name_file())
        index = indexed.index.dumps()
        entry = indexed.entry(job.name, size, index)
        store, name = LocalStore(os.path.dirname(path)), os.path.basename(path)
        rows = sheet = None
        if self.makes_table:
            from . import table_upkeep  # pyarrow takes long to import.

            shard = IndexedShard(store, "", replace(entry, stored_at=name)).with_index(index)
            rows = table_upkeep.serialized_rows_of(shard)
        if job.path == self.sheet_from:
            sheet = sheets.draw(Source(store, name), "train")
        entry = replace(entry, stored_at=self.tar_location(entry))
        folder = folder_of(job.split)
        mends = bool(job.comparison and job.comparison.has_damage)
        files = (
            NewFile(ListedFile(folder, entry.index_name, entry.index_sha256, None), len(index), index, mends=mends),
            NewFile(ListedFile(folder, entry.path, sha256, size), size, path, mends=mends),
        )
        return Staged(entry, files, index, list(content.given), rows, sheet, indexed.unreadable, content.removals())


def uploaded(staged: Staged, upload: Uploader) -> Staged:
    """A tar leaves the disk as soon as a server has it."""
    files = tuple(upload(staged.files))
    for before, after in zip(staged.files, files, strict=True):
        if isinstance(before.source, str) and after.source is None:
            os.unlink(before.source)
    return replace(staged, files=files)


class _ShardContent:
    """The poses of a shard after a job, and the members that they make."""

    def __init__(self, job: Job, photo_rules: PhotoRules) -> None:
        self._job = job
        self._photo_rules = photo_rules
        self._stored = stored_poses(job.base) if job.base else {}
        for pose_id in job.removed_ids:
            del self._stored[pose_id]
        self.given: dict[int, Pose] = {}
        for pose in job.poses:
            if pose.id in self.given:
                raise NamingError(f"Pose {pose.id} is put twice, so its shard was not written.")
            if pose.id not in job.ignored:
                self.given[pose.id] = pose
        self.poses = self._stored | self.given
        self._unnamed = set(job.base.index.unnamed) if job.base else set()
        self.grouping = Grouping(False)

    def removals(self) -> list[Removal]:
        job = self._job
        if job.base is None or not job.removed_ids:
            return []
        stored = contents.poses_in(job.base.index)
        return [
            removed_poses.record_of(pose_id, stored[pose_id])
            for pose_id in job.removed_ids
            if pose_id not in self.given
        ]

    def members(self, listing: Listing) -> Iterator[_Member]:
        """The caller adds each member to `listing` before it takes the next."""
        job = self._job
        for pose in prefetched(self.poses[pose_id] for pose_id in sorted(self.poses)):
            is_given = pose.id in self.given
            # Files that come from a set, or that join a stored pose, had their orientation settled there.
            has_labels = (
                is_given
                and not isinstance(pose.files, StoredFiles)
                and job.mode != "update"
                and photos.has_labels(pose)
            )
            for name, data, extension in self._members_of(self._as_stored(pose), len(listing.names)):
                if is_given:
                    self._photo_rules.check(name, data, extension, has_labels)
                yield name, data, extension
        if job.base:
            for stray in indexing.strays_of(job.base.index):
                self.grouping.strays.append(len(listing.names))
                name = job.base.index.names()[stray]
                yield name, job.base.read(stray), layouts.extension(name)

    def _as_stored(self, pose: Pose) -> Pose:
        deleted_columns = self._job.deletions.get(pose.id)
        if pose.id not in self.given:
            return pose_files.without(pose, deleted_columns) if deleted_columns else pose
        old = self._stored.get(pose.id)
        if old and deleted_columns:
            old = pose_files.without(old, deleted_columns)
        was_named = old is not None and NAME.column in old.match.cells and pose.id not in self._unnamed
        if pose.name is None and not was_named:
            self._unnamed.add(pose.id)
        else:
            self._unnamed.discard(pose.id)
        if old and self._job.mode == "update":
            return pose_files.updated(old, pose)
        return pose_files.with_name_file(pose)

    def _members_of(self, pose: Pose, first_member: int) -> Iterator[_Member]:
        """A file that the layout repeats is read once."""
        try:
            match, numbers = layouts.in_layout(pose.match, self._job.layout)
        except NamingError as error:
            raise NamingError(f"In pose {pose.id}, {error}.") from None
        self.grouping.groups.append(Group(pose.id, match, list(range(first_member, first_member + len(numbers)))))
        folder = layouts.pose_key(pose.id) + "/"
        read = functools.cache(pose.files.read) if len(set(numbers)) < len(numbers) else pose.files.read
        for name, number, extension in zip(match.names, numbers, match.extensions, strict=True):
            yield folder + name, read(number), extension

    def unnamed_with_a_name_file(self) -> set[int]:
        """The poses whose name.txt is the user's data. It is known once all members are made."""
        return self._unnamed & {group.id for group in self.grouping.groups if NAME.column in group.match.cells}


def _write_tar(path: str, members: Iterator[_Member], listing: Listing) -> tuple[str, int]:
    """Write and sync a tar, hashing it on the way. Returns its sha256 and its size."""
    digest = hashlib.sha256()
    with open(path, "wb") as file:

        def flush() -> None:
            block = b"".join(parts)
            digest.update(block)
            file.write(block)
            parts.clear()

        parts: list[bytes] = []
        size = flushed = 0
        for name, data, extension in members:
            length = len(data)
            header = tar.header(name, length)
            padding = _PADDING[: -length % tar.BLOCK]
            listing.add(name, size + len(header), length, data, extension)
            parts += (header, data, padding)
            size += len(header) + length + len(padding)
            if size - flushed >= _BLOCK_BYTES:
                flush()
                flushed = size
        parts.append(tar.END)
        flush()
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest(), size + len(tar.END)
