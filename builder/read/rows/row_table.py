"""`RowTable`: which rows exist, in what order, and where their members are.

Reading a row has three steps. `RowTable.locate` gives its `Location` from the indexes, `read.fetching` gets the bytes
of its members, and `read.decoding` puts values in their place. Filtering, joining and grouping each give a new table.
"""

import copy
import enum
import hashlib
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...format import schema as schemas
from ...format.manifest import Manifest
from ...format.schema import Schema
from ...lazy import eager_state, lazy
from ...shards.frame_shard import Groups
from ...shards.indexing import checksum
from ...shards.shard import Shard
from ...shards.snapshot import Snapshot
from ...storage.source import Source
from .columns import Column, Location, Member
from .options import ReadOptions
from .table_lookup import Run, Wanted

Names = tuple[str, ...] | None


class RowKind(enum.Enum):
    """What one row of a table stands for."""

    VIEW = "view"  # One camera's files of one pose.
    POSE = "pose"  # All views of a pose.
    CLIP = "clip"  # Consecutive frames of one view, or of all views.
    INSTANCE = "instance"  # One person or animal of a view or a sample.
    SAMPLE = "sample"  # The files that share a name, in a tar that has no poses.

    @property
    def items(self) -> str | None:
        """The field that lists the items of such a row, or None if the row is a single image."""
        return {RowKind.POSE: "views", RowKind.CLIP: "frames"}.get(self)


class RowId(NamedTuple):
    """Equal for two rows of a table only if they are the same row. It does not depend on the epoch."""

    key: str
    pose_id: int | None = None
    sources: tuple[int, ...] = ()  # The position in each `concat` that the row has passed, from the outermost in.
    instance: int | None = None
    frame_keys: tuple[str, ...] = ()  # For a clip, the key of each of its frames.

    @property
    def pose(self) -> tuple[tuple[int, ...], int | str]:
        """Equal for the views and instances of one pose. A sample counts as a pose of its own."""
        return self.sources, self.key if self.pose_id is None else self.pose_id


class StoredSplit(Protocol):
    """What a table tells of a split that its rows come from. `StoredRows` is the one class that has it."""

    source: Source
    split: str
    options: ReadOptions

    @property
    def snapshot(self) -> Snapshot: ...

    @property
    def shards(self) -> Sequence[Shard]: ...

    @property
    def schema(self) -> Schema: ...

    @property
    def flat(self) -> bool: ...

    @property
    def manifest(self) -> Manifest: ...


class RowTable(ABC):
    """It never changes. It pickles without its lazy attributes, which each process computes again."""

    def __getstate__(self) -> dict[str, Any]:
        return eager_state(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "RowTable":
        return self

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def kind(self) -> RowKind: ...

    @abstractmethod
    def locate(self, number: int, epoch: int, names: Names = None) -> Location:
        """A row with its `columns`. A query gives the `names` of the `queryable` columns that it needs instead."""

    @abstractmethod
    def identify(self, number: int) -> RowId:
        """Which row this is. Whatever groups, matches or counts rows goes by this, and not by `key` alone."""

    @abstractmethod
    def name_of(self, number: int) -> Member | None:
        """The file that holds the name of a row's pose, if there is one."""

    @abstractmethod
    def shard_of(self, number: int) -> Shard:
        """The shard that a row starts in, found without loading an index."""

    @abstractmethod
    def shard_starts(self) -> np.ndarray:
        """The first row of each run of rows from one shard, and then the number of rows."""

    @abstractmethod
    def rows_of_pose(self, pose_id: int) -> Sequence[int]:
        """The rows with this pose id. After a `concat`, they may belong to several poses."""

    @abstractmethod
    def from_index(self, field: str) -> np.ndarray | None:
        """A field of every row, if the indexes have it as an array."""

    @abstractmethod
    def from_table(self, name: str, path: str, numbers: Wanted) -> list[Run]:
        """What the table of small fields has of these rows: a `fixed` field, or a path inside a `queryable` column."""

    @abstractmethod
    def groups(self) -> Groups:
        """Which rows are decoded together, as the frames after a keyframe are. An image is a group of its own."""

    @abstractmethod
    def without_drawn_views(self) -> "RowTable":
        """The same pose rows, with all the views that `views=2` would draw from."""

    @property
    @abstractmethod
    def fixed(self) -> tuple[str, ...]:
        """What every row has besides its columns, such as `key`."""

    @property
    @abstractmethod
    def columns(self) -> Mapping[str, Column]: ...

    @property
    @abstractmethod
    def queryable(self) -> Mapping[str, Column]:
        """The columns, and the stored ones that `columns=` left out."""

    @property
    @abstractmethod
    def sets(self) -> Sequence[StoredSplit]:
        """The splits that the rows and their columns come from."""

    @abstractmethod
    def order(self) -> tuple[Any, ...]:
        """What decides the rows and their order. Its last item is the tuple of the rules of all subsets.

        Saved sampler states hold a hash of its `repr`, so that must never change.
        """

    @abstractmethod
    def choices(self) -> tuple[Any, ...]:
        """The row numbers of those subsets whose rule in `order` could also have chosen other rows."""

    @abstractmethod
    def content(self) -> tuple[Any, ...]:
        """What decides the rows' values too, for the cache of `datasets`. It holds users' functions as they are."""

    @property
    def has_poses(self) -> bool:
        """Whether rows have a `pose_id`. In a `concat` of poses and samples, it is None for the samples."""
        return "pose_id" in self.fixed

    @property
    def has_views(self) -> bool:
        """Whether a row has all views of a pose, or of each pose of a clip."""
        return "views" in self.fixed

    @property
    def is_mixed(self) -> bool:
        """Whether the rows have passed a `concat`, so that two of them may have one key."""
        return "source" in self.fixed

    @lazy
    def has_takes(self) -> bool:
        return any(shard.holds_frames for stored in self.sets for shard in stored.shards[:1])

    @property
    def is_cropped(self) -> bool:
        return "crop" in self.queryable and self.queryable["crop"].computed

    @property
    def depends_on_epoch(self) -> bool:
        """Whether another epoch may give other values, as crops and drawn views do."""
        return self.is_cropped or self.is_random

    @lazy
    def is_random(self) -> bool:
        """Whether rows have random draws. A crop with no rotation, range of scales, shift or mirror has none."""
        drawn = (stored.options.chosen_views for stored in self.sets if stored.options.rows == "pose")
        return self.has_random_crops or any(views and views.count for views in drawn)

    @property
    def has_random_crops(self) -> bool:
        return False

    def rows_of_image(self, number: int) -> int:
        """Return how many rows were made from this row's image, as its instances are."""
        return 1

    @property
    def geometry(self) -> dict[str, Any] | None:
        """As a manifest declares it, if all sets that have one agree. Its fields name stored columns."""
        declared = [stored.manifest.geometry for stored in self.sets if stored.manifest.geometry]
        if declared and all(geometry == declared[0] for geometry in declared):
            return declared[0]
        return None

    @property
    def label(self) -> str:
        return " and ".join(dict.fromkeys(stored.source.label for stored in self.sets))

    @lazy
    def fingerprint(self) -> str:
        """Names the rows and their order, wherever the files are stored."""
        choices = self.choices()
        return _digest((self.order(), choices)) if choices else self.order_fingerprint

    @lazy
    def order_fingerprint(self) -> str:
        """The fingerprint without `choices`, as the states of earlier releases have it."""
        return _digest(self.order())


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


class Numbers:
    """Row numbers that pickle small: their differences repeat, and so compress well."""

    def __init__(self, numbers: Any) -> None:
        self.array = np.asarray(numbers, np.int64)

    def __getstate__(self) -> tuple[bytes, tuple[int, ...]]:
        differences = np.diff(self.array.ravel(), prepend=0)
        return zlib.compress(differences.tobytes(), 6), self.array.shape

    def __setstate__(self, state: tuple[bytes, tuple[int, ...]]) -> None:
        compressed, shape = state
        differences = np.frombuffer(zlib.decompress(compressed), np.int64)
        self.array = np.cumsum(differences).reshape(shape)

    def __repr__(self) -> str:
        return f"Numbers({self.array.shape}, {hashlib.sha256(self.array.astype('<i8').tobytes()).hexdigest()})"


UNNAMED = ...  # The rule of a subset that adds nothing to its parent's fingerprint.


class Subset(RowTable):
    """Rows of another table, in any order. Tables that group or change rows build on it.

    `rule` says how the rows were chosen, for the fingerprint. Without one, the numbers themselves do. If the same rule
    could choose other rows of the same parent, as one on a renamed column can, `ambiguous` adds the numbers too.
    """

    def __init__(self, parent: RowTable, numbers: Any, rule: object = None, ambiguous: bool = False) -> None:
        self.parent = parent
        self._numbers = Numbers(numbers)
        self.rule = self._numbers if rule is None else rule
        self._ambiguous = ambiguous

    @property
    def numbers(self) -> np.ndarray:
        """For each row, its row in the parent."""
        return self._numbers.array

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def kind(self) -> RowKind:
        return self.parent.kind

    @property
    def has_random_crops(self) -> bool:
        return self.parent.has_random_crops

    def locate(self, number: int, epoch: int, names: Names = None) -> Location:
        return self.parent.locate(self.numbers.item(number), epoch, names)

    def identify(self, number: int) -> RowId:
        return self.parent.identify(self.numbers.item(number))

    def name_of(self, number: int) -> Member | None:
        return self.parent.name_of(self.numbers.item(number))

    def shard_of(self, number: int) -> Shard:
        return self.parent.shard_of(self.numbers.item(number))

    def rows_of_image(self, number: int) -> int:
        return self.parent.rows_of_image(self.numbers.item(number))

    def shard_starts(self) -> np.ndarray:
        starts, numbers = self.parent.shard_starts(), self.numbers
        if (np.diff(numbers) >= 0).all():
            return np.searchsorted(numbers, starts)
        shards = np.searchsorted(starts, numbers, side="right")
        return np.append(np.flatnonzero(np.diff(shards, prepend=-1)), len(numbers))

    @lazy
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        """The parent's numbers in rising order, and the row of this table that each belongs to."""
        rows = np.argsort(self.numbers, kind="stable")
        return self.numbers[rows], rows

    def rows_of_pose(self, pose_id: int) -> Sequence[int]:
        in_parent = np.asarray(self.parent.rows_of_pose(pose_id), np.int64)
        numbers, rows = self._sorted
        starts = np.searchsorted(numbers, in_parent, "left")
        ends = np.searchsorted(numbers, in_parent, "right")
        return sorted(row for start, end in zip(starts, ends, strict=True) for row in rows[start:end].tolist())

    def from_index(self, field: str) -> np.ndarray | None:
        values = self.parent.from_index(field)
        return None if values is None else values[self.numbers]

    def groups(self) -> Groups:
        return self.parent.groups().take(self.numbers)

    def without_drawn_views(self) -> RowTable:
        table = copy.copy(self)
        table.parent = self.parent.without_drawn_views()
        return table

    def from_table(self, name: str, path: str, numbers: Wanted) -> list[Run]:
        """A table that changes a column's values has another `Column` for it, and then the stored values are no use."""
        column = self.queryable.get(name)
        is_unchanged = column is not None and column is self.parent.queryable.get(name) and not column.computed
        if not is_unchanged and name not in self.parent.fixed:
            return []
        return self.parent.from_table(name, path, self.numbers if numbers is None else self.numbers[numbers])

    @property
    def fixed(self) -> tuple[str, ...]:
        return self.parent.fixed

    @property
    def columns(self) -> Mapping[str, Column]:
        return self.parent.columns

    @property
    def queryable(self) -> Mapping[str, Column]:
        return self.parent.queryable

    @property
    def sets(self) -> Sequence[StoredSplit]:
        return self.parent.sets

    def order(self) -> tuple[Any, ...]:
        *origin, rules = self.parent.order()
        if self.rule is not UNNAMED:
            rules = (*rules, self.rule)
        return (*origin, rules)

    def choices(self) -> tuple[Any, ...]:
        earlier = self.parent.choices()
        return (*earlier, self._numbers) if self._ambiguous else earlier

    def content(self) -> tuple[Any, ...]:
        return self.parent.content(), type(self).__name__, repr(self._numbers), repr(self.rule)


def name_checksum(table: RowTable, number: int) -> int | None:
    """The checksum of the name of a row's pose, or None if it has no name."""
    member = table.name_of(number)
    if member is None:
        return None
    index = member.shard.index
    return index.checksums[member.number] if index.checked else checksum(member.shard.read(member.number))


def canonical_pose_ids(table: RowTable, pose_ids: np.ndarray) -> np.ndarray:
    """For each row, the id of the first pose with its name. In another set of a `concat`, that name may have another.

    A name.txt that the user packed as data, such as a species, identifies nothing.
    """
    canonical = pose_ids.copy()
    first_ids: dict[int | None, int] = {}
    for number, pose_id in enumerate(pose_ids.tolist()):
        member = table.name_of(number)
        if member is None or member.column.stored != "name" or pose_id in member.shard.index.unnamed:
            continue
        if member.shard.entry and schemas.is_shared(member.shard.schema["name"]):
            canonical[number] = first_ids.setdefault(name_checksum(table, number), pose_id)
    return canonical
