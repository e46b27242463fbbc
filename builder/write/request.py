"""What a transaction has been asked to do, before it is compared with any version of the set."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..format.manifest import Manifest
from ..format.versions import Manifests
from . import pose_files
from .poses import Pose


class Deletion(NamedTuple):
    split: str
    ids: frozenset[int] | None  # None stands for every pose.
    columns: frozenset[str]  # With none, the poses go whole.


class Put(NamedTuple):
    split: str
    pose: Pose
    number: int  # It counts the poses of the transaction, so that the caller can tell which ones were refused.
    earlier_deletions: int  # Those that were asked for after it also apply to this pose.


class Batch(NamedTuple):
    """Poses of one shard, which are made only in the worker that needs them."""

    split: str
    shard: str
    poses: Iterable[Pose]
    earlier_deletions: int


class Amendment(NamedTuple):
    """A change to one split's settings. It gets the version that is about to land, so it undoes nobody's work."""

    split: str
    apply: Callable[[Manifests], Manifest]


@dataclass
class Request:
    puts: list[Put] = field(default_factory=list)
    batches: list[Batch] = field(default_factory=list)
    deletions: list[Deletion] = field(default_factory=list)

    @property
    def gaining_splits(self) -> list[str]:
        return list(dict.fromkeys([*(put.split for put in self.puts), *(batch.split for batch in self.batches)]))

    @property
    def splits(self) -> list[str]:
        return list(dict.fromkeys([*self.gaining_splits, *(deletion.split for deletion in self.deletions)]))

    def later_deletions(self, item: Put | Batch) -> list[Deletion]:
        return [deletion for deletion in self.deletions[item.earlier_deletions :] if deletion.split == item.split]


def after_deletions(pose: Pose, deletions: Sequence[Deletion]) -> Pose | None:
    for deletion in deletions:
        if deletion.ids is None or pose.id in deletion.ids:
            if not deletion.columns:
                return None
            pose = pose_files.without(pose, deletion.columns)
    return pose


@dataclass(frozen=True)
class ShardPoses:
    """The poses that go to one shard, from several sources, each with the deletions that came after it."""

    sources: list[tuple[Iterable[Pose], Sequence[Deletion]]] = field(default_factory=list)

    def __iter__(self) -> Iterator[Pose]:
        for poses, deletions in self.sources:
            for pose in poses:
                remaining = after_deletions(pose, deletions)
                if remaining is not None:
                    yield remaining
