"""The work on one shard, which any process can do: compare poses with it, and write its next version to one side."""

import contextlib
import functools
import hashlib
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from ..codecs import images
from ..errors import DamagedError, MissingError, NamingError
from ..format import tar
from ..format.manifest import Entry
from ..naming import layouts
from ..naming.grouping import Group, Grouping
from ..shards import indexing
from ..shards.indexed_shard import IndexedShard
from ..shards.indexing import Listing
from ..storage import local
from . import pose_files
from .poses import NAME, Pose, prefetched, stored_poses

Mode = Literal["add", "replace", "update"]  # What happens to a stored pose when another with its id comes.
_BLOCK_BYTES = 1 << 20
_PADDING = bytes(tar.BLOCK)


@dataclass
class Comparison:
    new: int = 0
    same: list[int] = field(default_factory=list)
    different: list[int] = field(default_factory=list)
    other_poses: dict[int, str] = field(default_factory=dict)  # Ids that belong to a pose of another name.
    dropped: set[str] = field(default_factory=set)  # Columns and views that replacing the different poses would lose.


@dataclass(frozen=True)
class Job:
    name: str
    base: IndexedShard | None  # The version that is there now.
    layout: str
    staging: str
    mode: Mode = "add"
    poses: Iterable[Pose] = ()
    ignored: frozenset[int] = frozenset()  # Ids among `poses` that are to stay as they are.
    deleted: frozenset[int] = frozenset()  # Poses that go, or that lose just `deleted_columns`.
    deleted_columns: frozenset[str] = frozenset()
    found: Comparison | None = None  # Of the poses with `base`, once they have been compared.


@dataclass
class Staged:
    """A tar and its index, synced, under the names that `staged_paths` gives. With no pose left, there is neither."""

    entry: Entry | None
    unreadable: list[str]
    rotated: list[str]


def staged_paths(staging: str, entry: Entry) -> tuple[str, str]:
    stem = os.path.join(staging, hashlib.sha256((entry.name + entry.sha256).encode()).hexdigest())
    return stem + ".tar", stem + ".idx"


def compare(job: Job) -> Comparison:
    found = Comparison()
    stored = stored_poses(job.base) if job.base else {}
    for pose_id in job.deleted if job.deleted_columns else ():
        pose_files.without(stored[pose_id], job.deleted_columns)  # It raises if nothing would be left.
    for pose in prefetched(job.poses):
        if job.base and pose.id in stored:
            compare_pose(pose, stored[pose.id], pose.id not in job.base.index.unnamed, job.layout, job.mode, found)
        else:
            found.new += 1
    return found


def compare_pose(pose: Pose, stored: Pose, named: bool, layout: str, mode: Mode, found: Comparison) -> None:
    """Note in `found` whether two poses of one id make the same members. For "replace", damage is a difference."""
    new = pose_files.updated(stored, pose) if mode == "update" else pose_files.with_name_file(pose)
    try:
        (ours, mine), (theirs, others) = (layouts.in_layout(each.match, layout) for each in (new, stored))
        pairs = dict.fromkeys(zip(mine, others, strict=False))
        if ours.names == theirs.names and all(new.files.read(one) == stored.files.read(other) for one, other in pairs):
            found.same.append(pose.id)
            return
        if named and (name := _name_file(stored)) is not None and name != _name_file(new):
            found.other_poses[pose.id] = name
            return
    except (DamagedError, MissingError):
        if mode != "replace":
            raise
    found.different.append(pose.id)
    found.dropped |= stored.match.cells.keys() - new.match.cells.keys()
    found.dropped |= {f"view {view}" for view in stored.match.views if view not in new.match.views}


def _name_file(pose: Pose) -> str | None:
    number = pose.match.places().get(NAME)
    return None if number is None else pose.files.read(number).decode(errors="replace")


def stage(job: Job) -> Staged:
    stored = stored_poses(job.base) if job.base else {}
    unnamed = set(job.base.index.unnamed) if job.base else set()
    poses = {pose_id: pose for pose_id, pose in stored.items() if pose_id not in job.deleted or job.deleted_columns}
    poses |= (given := {pose.id: pose for pose in job.poses if pose.id not in job.ignored})
    if not poses:
        return Staged(None, [], [])

    def as_stored(pose: Pose) -> Pose:
        old = stored.get(pose.id)
        if pose.id in job.deleted:
            return pose_files.without(pose, job.deleted_columns)
        if pose.id not in given:
            return pose
        was_named = old is not None and NAME.column in old.match.cells and pose.id not in unnamed
        if pose.name is None and not was_named:
            unnamed.add(pose.id)
        else:
            unnamed.discard(pose.id)
        return pose_files.updated(old, pose) if old and job.mode == "update" else pose_files.with_name_file(pose)

    listing, grouping, rotated = Listing(checked=True), Grouping(False), list[str]()

    def members() -> Iterator[tuple[str, bytes, str]]:
        for pose in map(as_stored, prefetched(poses[pose_id] for pose_id in sorted(poses))):
            for member in _members_of(pose, job.layout, len(listing.names), grouping.groups.append):
                if member[2] in images.FORMATS and not rotated and pose.id not in stored:
                    rotated.extend([member[0]] * images.is_rotated(member[1]))
                yield member
        for stray in indexing.strays_of(job.base.index) if job.base else ():
            grouping.strays.append(len(listing.names))
            name = job.base.index.names()[stray]  # type: ignore[union-attr]
            yield name, job.base.read(stray), layouts.extension(name)  # type: ignore[union-attr]

    # A task that a cluster runs twice must not meet itself.
    part = os.path.join(job.staging, uuid.uuid4().hex + ".part")
    with local.writing(job.staging):
        try:
            digest, size = _write(part, members(), listing)
            with_file = {group.id for group in grouping.groups if NAME.column in group.match.cells}
            indexed = listing.finish(digest, grouping, unnamed & with_file)
            index_bytes = indexed.index.dumps()
            entry = indexed.entry(job.name, size, index_bytes)
            tar_path, index_path = staged_paths(job.staging, entry)
            os.replace(part, tar_path)
            local.write_synced(part, index_bytes)
            os.replace(part, index_path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(part)
    return Staged(entry, indexed.unreadable, rotated)


def _members_of(pose: Pose, layout: str, first: int, note: Callable[[Group], None]) -> Iterator[tuple[str, bytes, str]]:
    """Each member's name, bytes and extension. A file that the layout repeats is read once."""
    try:
        match, numbers = layouts.in_layout(pose.match, layout)
    except NamingError as error:
        raise NamingError(f"In pose {pose.id}, {error}.") from None
    note(Group(pose.id, match, list(range(first, first + len(numbers)))))
    folder = layouts.pose_key(pose.id) + "/"
    read = functools.cache(pose.files.read) if len(set(numbers)) < len(numbers) else pose.files.read
    for name, number, extension in zip(match.names, numbers, match.extensions, strict=True):
        yield folder + name, read(number), extension


def _write(path: str, members: Iterator[tuple[str, bytes, str]], listing: Listing) -> tuple[str, int]:
    """Write a tar, hashing it on the way. Gives its sha256 and its size."""
    digest = hashlib.sha256()
    with open(path, "wb") as file:
        parts: list[bytes] = []
        size = written = 0
        for name, data, extension in members:
            header, length = tar.header(name, len(data)), len(data)
            listing.add(name, size + len(header), length, data, extension)
            parts += (header, data, _PADDING[: -length % tar.BLOCK])
            size += len(header) + length + -length % tar.BLOCK
            if size - written >= _BLOCK_BYTES:
                digest.update(block := b"".join(parts))
                file.write(block)
                parts, written = [], size
        digest.update(block := b"".join([*parts, tar.END]))
        file.write(block)
        file.flush()
        os.fsync(file.fileno())
    return digest.hexdigest(), size + len(tar.END)
