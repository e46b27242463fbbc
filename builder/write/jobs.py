"""The work on one shard, as a value that any process can take."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from ..format import manifest as manifests
from ..format.manifest import folder_of
from ..shards.indexed_shard import IndexedShard
from .poses import Pose

# What happens when a pose comes whose id is taken by other content. With "add", that is a conflict.
Mode = Literal["add", "replace", "update", "renumber"]
JobKey = tuple[str, str]  # The split, and the name of the shard.


@dataclass
class Comparison:
    """The ids of a job's poses, by how each compares with what is stored."""

    new: list[int] = field(default_factory=list)
    same: list[int] = field(default_factory=list)
    different: list[int] = field(default_factory=list)
    other_poses: dict[int, str] = field(default_factory=dict)  # Ids that belong to a pose of another name.
    dropped: set[str] = field(default_factory=set)  # Columns and views that replacing the different poses would lose.
    stored: list[int] = field(default_factory=list)  # All ids that the shard has.
    has_damage: bool = False


@dataclass(frozen=True)
class Job:
    split: str
    name: str
    base: IndexedShard | None  # The version that is there now.
    layout: str
    mode: Mode = "add"
    poses: Iterable[Pose] = ()
    # For each stored pose that loses something: those columns, or none if the whole pose goes. This happens first.
    deletions: Mapping[int, frozenset[str]] = field(default_factory=dict)
    ignored: frozenset[int] = frozenset()  # Ids among `poses` that are to stay as they are.
    comparison: Comparison | None = None  # Of the poses with `base`, once they have been compared.
    compares_bytes: bool = False  # Without this, the comparison goes by the index alone, and misses damage.
    copy_of: str | None = None  # The sha256 of a tar whose poses are written in another layout.
    frames: Mapping[int, int] = field(default_factory=dict)  # The length of each segment among `poses`, by its id.

    @property
    def key(self) -> JobKey:
        return self.split, self.name

    @property
    def path(self) -> str:
        return folder_of(self.split) + self.name

    @property
    def base_sha256(self) -> str | None:
        return self.base.entry.sha256 if self.base else None

    @property
    def removed_ids(self) -> list[int]:
        return [pose_id for pose_id, columns in self.deletions.items() if not columns]

    @property
    def removed_runs(self) -> list[tuple[int, int]]:
        """The same ids, each with those of the other frames if it is that of a segment."""
        removed = set(self.removed_ids)
        return [run for run in self.base.index.id_runs() if run[0] in removed] if removed and self.base else []

    @property
    def number(self) -> int:
        return int(manifests.stem(self.name).rpartition("_")[2])

    @property
    def new_poses(self) -> Iterator[Pose]:
        return (pose for pose in self.poses if pose.id not in self.ignored)

    @property
    def has_work(self) -> bool:
        if self.deletions or (self.comparison and self.comparison.has_damage):
            return True
        if self.comparison is None:
            return not self.ignored or any(True for _ in self.new_poses)
        return not self.ignored.issuperset([*self.comparison.new, *self.comparison.different])

    @property
    def takes_away(self) -> bool:
        """Whether a stored file is deleted or replaced."""
        return bool(self.deletions or (self.comparison and set(self.comparison.different) - self.ignored))

    def ignoring(self, refused: Iterable[int]) -> "Job":
        """Return the job without the poses that are there already, and without these."""
        same = self.comparison.same if self.comparison else []
        return replace(self, ignored=frozenset([*same, *refused]))

    def count(self, ids: Collection[int]) -> int:
        """Return how many poses readers get for these ids: for that of a segment, one for each frame."""
        stored = self.base.index.segments if ids and self.base and self.base.entry.frames else {}
        frames = {pose_id: segment.frames for pose_id, segment in stored.items()} | dict(self.frames)
        return sum(frames.get(pose_id, 1) for pose_id in ids) if frames else len(ids)

    def is_same_work(self, other: "Job | None") -> bool:
        """Return True if both jobs surely write the same tar. Jobs that bring new poses are never compared."""
        if other is None or (self.copy_of is None and (any(self.poses) or any(other.poses))):
            return False
        return (self.base_sha256, self.deletions, self.copy_of) == (other.base_sha256, other.deletions, other.copy_of)
