"""The work on one shard, which any process can do: compare poses with it, and write its next version to one side."""

import contextlib
import functools
import hashlib
import os
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ..errors import ConflictError, DamagedError, MissingError, NamingError, abbreviate
from ..format import tar
from ..format.manifest import Entry
from ..naming import layouts
from ..shards.indexing import Listing
from ..shards.shard import Shard
from ..storage import local
from .poses import NAME_FILE, Pose, StoredPose, stored_poses

_BLOCK_BYTES = 1 << 20
_PADDING = bytes(tar.BLOCK)
_NAME = layouts.Place("name", None, layouts.extension(NAME_FILE))


@dataclass(frozen=True)
class Job:
    name: str
    base: Shard | None  # The version that is there now.
    poses: Iterable[Pose]
    layout: str
    replace: bool
    staging: str
    unchanged: frozenset[int] = frozenset()


@dataclass
class Comparison:
    new: int = 0
    same: list[int] = field(default_factory=list)
    different: list[int] = field(default_factory=list)


@dataclass
class Staged:
    """A tar and its index, synced, in the staging folder under the names that `staged_paths` gives."""

    entry: Entry
    base_sha256: str | None
    unreadable: list[str]


def staged_paths(staging: str, entry: Entry) -> tuple[str, str]:
    stem = os.path.join(staging, hashlib.sha256((entry.name + entry.sha256).encode()).hexdigest())
    return stem + ".tar", stem + ".idx"


def compare(job: Job) -> Comparison:
    found = Comparison()
    stored = stored_poses(job.base)[0] if job.base else {}
    for pose in job.poses:
        if pose.id not in stored:
            found.new += 1
        elif is_same(pose, stored[pose.id], job.layout, job.replace):
            found.same.append(pose.id)
        else:
            found.different.append(pose.id)
    return found


def is_same(pose: Pose, stored: Pose, layout: str, replace: bool) -> bool:
    """Whether two poses of one id make the same members. With `replace`, damage counts as a difference."""
    try:
        ours, theirs = _in_layout(pose.names, layout), _in_layout(stored.names, layout)
        if [name for name, _ in ours] == [name for name, _ in theirs]:
            pairs = dict.fromkeys((one, other) for (_, one), (_, other) in zip(ours, theirs, strict=True))
            if all(pose.read(one) == stored.read(other) for one, other in pairs):
                return True
        titles = [_title(each) for each in (pose, stored)]
    except (DamagedError, MissingError):
        if replace:
            return False
        raise
    if titles[0] != titles[1] and titles[1] is not None:
        raise ConflictError(
            f"The id {pose.id} was given to the pose named {titles[1]!r}, and this is another pose. "
            "Give it another number."
        )
    return False


def _title(pose: Pose) -> str | None:
    number = layouts.match_pose(pose.names).places().get(_NAME)
    return None if number is None else pose.read(number).decode(errors="replace")


def conflict(where: str, ids: list[int]) -> ConflictError:
    return ConflictError(
        f"{where} already has pose {abbreviate(sorted(ids))} with other content. "
        "Pass replace=True (--replace) to replace just those poses, or give the new ones other numbers."
    )


def stage(job: Job) -> Staged:
    poses: dict[int, Pose] = {}
    strays: list[int] = []
    if job.base:
        stored: dict[int, StoredPose]
        stored, strays = stored_poses(job.base)
        poses |= stored
    poses |= {pose.id: pose for pose in job.poses if pose.id not in job.unchanged}
    # A task that a cluster runs twice must not meet itself.
    part = os.path.join(job.staging, uuid.uuid4().hex + ".part")
    with local.writing(job.staging):
        try:
            listing = Listing(checked=True)
            digest, size = _write(part, _members(job, poses, strays), listing)
            indexed = listing.finish(digest)
            index_bytes = indexed.index.dumps()
            entry = indexed.entry(job.name, size, index_bytes)
            tar_path, index_path = staged_paths(job.staging, entry)
            os.replace(part, tar_path)
            local.write_synced(part, index_bytes)
            os.replace(part, index_path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(part)
    return Staged(entry, job.base.entry.sha256 if job.base and job.base.entry else None, indexed.unreadable)


def _members(job: Job, poses: dict[int, Pose], strays: list[int]) -> Iterator[tuple[str, bytes, str]]:
    """Each member's name, bytes and extension. A file that the layout repeats is read once."""
    for pose_id in sorted(poses):
        pose, folder = poses[pose_id], layouts.pose_key(pose_id) + "/"
        try:
            members = _in_layout(pose.names, job.layout)
        except NamingError as error:
            raise NamingError(f"In pose {pose_id}, {error}.") from None
        extensions, read = layouts.match_pose(pose.names).extensions, pose.read
        if len({number for _, number in members}) < len(members):
            read = functools.cache(read)
        for name, number in members:
            yield folder + name, read(number), extensions[number]
    if job.base:
        for member in strays:
            name = job.base.index.names()[member]
            yield name, job.base.read(member), layouts.extension(name)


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


def _in_layout(names: tuple[str, ...], layout: str) -> list[tuple[str, int]]:
    stored, numbers = layouts.in_layout(layouts.match_pose(names), layout)
    return list(zip(stored.names, numbers, strict=True))
