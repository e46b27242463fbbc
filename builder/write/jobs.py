"""The work on one shard, as a value that any process can take."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from ..format.manifest import folder_of
from ..shards.indexed_shard import IndexedShard
from .poses import Pose

Mode = Literal["add", "replace", "update"]  # What happens to a stored pose when another with its id comes.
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
    def changes_nothing(self) -> bool:
        comparison = self.comparison
        if comparison is None or self.deletions:
            return False
        return not comparison.new and (not comparison.different or self.mode == "add")
