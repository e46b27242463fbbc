"""A pose on its way into a shard, wherever its bytes are: in loose files, in a spool, or in another shard."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from .. import limits
from ..codecs import npy
from ..codecs.encoders import is_whole
from ..codecs.registry import codec_for
from ..errors import MissingError, UsageError, abbreviate
from ..naming import layouts
from ..naming.discover_poses import POSE_MARK
from ..shards.shard import Shard
from ..storage.local import read_file

NAME_FILE = "name.txt"


class Pose(Protocol):
    @property
    def id(self) -> int: ...

    @property
    def names(self) -> tuple[str, ...]:
        """As `layouts.match_pose` takes them."""

    def read(self, number: int) -> bytes: ...


def checked_id(pose_id: Any) -> int:
    if isinstance(pose_id, bool) or not hasattr(pose_id, "__index__") or not 0 <= pose_id < 10**18:
        raise UsageError(f"A pose id must be a whole number from 0 to below 10**18, and this is {pose_id!r}.")
    return int(pose_id)


class LoosePose(NamedTuple):
    id: int
    names: tuple[str, ...]
    folder: str
    paths: tuple[str | None, ...]  # From the folder. None is the file that holds the pose's own name.
    title: str  # What the source calls this pose.

    def path(self, number: int) -> str:
        return f"{self.folder}/{self.paths[number]}".replace(POSE_MARK, self.title)

    def read(self, number: int) -> bytes:
        return self.title.encode() if self.paths[number] is None else read_file(self.path(number))


class SpooledPose(NamedTuple):
    id: int
    names: tuple[str, ...]
    spool: str
    edges: tuple[int, ...]  # Where each file starts, and where the last ends.

    def read(self, number: int) -> bytes:
        with open(self.spool, "rb", buffering=0) as file:
            return os.pread(file.fileno(), self.edges[number + 1] - self.edges[number], self.edges[number])


class HeldPose(NamedTuple):
    id: int
    names: tuple[str, ...]
    files: list[bytes]

    def read(self, number: int) -> bytes:
        return self.files[number]


class StoredPose(NamedTuple):
    id: int
    names: tuple[str, ...]
    shard: Shard
    members: list[int]

    def read(self, number: int) -> bytes:
        return self.shard.read(self.members[number])


def stored_poses(shard: Shard) -> tuple[dict[int, StoredPose], list[int]]:
    """The poses of a shard by id, and its members that belong to none."""
    grouping = layouts.group(shard.index.names())
    if grouping.flat:
        raise UsageError(f"{shard.label} holds flat samples, not poses. Unpack it, and pack the files with a pattern.")
    return {
        each.id: StoredPose(each.id, each.match.names, shard, each.members) for each in grouping.groups
    }, grouping.strays


@dataclass(frozen=True)
class PosesOfShards:
    """The poses with these ids, looked up in the worker that needs them."""

    ids: dict[Shard, list[int]]
    modalities: tuple[str, ...] | None

    def __iter__(self) -> Iterator[Pose]:
        for shard, ids in self.ids.items():
            if 2 * len(ids) >= shard.count(True):
                shard.local()  # One transfer of a remote shard costs less than a request for each file.
            stored = stored_poses(shard)[0]
            yield from (self._narrowed(stored[pose_id]) for pose_id in ids)

    def _narrowed(self, pose: StoredPose) -> StoredPose:
        if self.modalities is None:
            return pose
        places = {
            place: at
            for place, at in layouts.match_pose(pose.names).places().items()
            if place.column in self.modalities
        }
        if all(place.view is None for place in places):
            raise MissingError(f"Pose {pose.id} of {pose.shard.label} has no view in {abbreviate(self.modalities)}.")
        members, numbers = layouts.webdataset_names(list(places)), list(places.values())
        return pose._replace(
            names=tuple(name for name, _ in members), members=[pose.members[numbers[at]] for _, at in members]
        )


def encode(name: str, value: Any) -> bytes:
    """The bytes of a file. Bytes and paths are stored as they are, and other values go through the name's codec."""
    codec = codec_for(layouts.extension(name))
    if isinstance(value, (bytes, bytearray, memoryview)):
        data = bytes(value)
    elif isinstance(value, os.PathLike) or (isinstance(value, str) and not codec.holds_text):
        data = read_file(value)
    else:
        data = codec.encode(name, value)
    limits.check_member(name, len(data))
    return data


def label_file(label: Any) -> tuple[str, bytes]:
    if is_whole(label):
        return "label.cls", encode("label.cls", label)
    refusal = UsageError(f"A label is an integer or an array of numbers, and this is {label!r}.")
    if isinstance(label, (bool, bytes, os.PathLike)):
        raise refusal
    data = encode("label.npy", label)
    if npy.header(data).dtype.kind not in "biuf":
        raise refusal
    return "label.npy", data
