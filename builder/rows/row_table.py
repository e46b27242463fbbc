"""`RowTable`: which rows exist, in what order, and where their members are.

Reading a row has three steps. `RowTable.locate` gives its `Location` from the indexes, `fetching` gets the bytes of
its members, and `decoding` puts values in their place. Filtering, joining and grouping each give a new table.
"""

import hashlib
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..lazy import eager_state, lazy
from ..shards.shard import Shard
from .columns import Column

Row = dict[str, Any]
Names = tuple[str, ...] | None


class Member(NamedTuple):
    """A file that stands in a row until it is decoded."""

    shard: Shard
    number: int
    column: Column


class Location(NamedTuple):
    """A row with a `Member` in the place of each value, and the steps, such as a crop, that follow decoding."""

    row: Row
    steps: tuple[Callable[[Row], Row], ...] = ()

    def members(self) -> Iterator[Member]:
        for value in self.row.values():
            for item in value if type(value) is list else (value,):
                if type(item) is Member:
                    yield item


class RowTable(ABC):
    """It never changes. It pickles without its lazy attributes, which each process computes again."""

    def __getstate__(self) -> dict[str, Any]:
        return eager_state(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "RowTable":
        return self

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def locate(self, number: int, epoch: int, names: Names = None) -> Location:
        """A row with its `columns`. A query gives the `names` of the `queryable` columns that it needs instead."""

    @abstractmethod
    def shard_of(self, number: int) -> Shard:
        """The shard that a row starts in, found without loading an index."""

    @abstractmethod
    def shard_starts(self) -> np.ndarray:
        """The first row of each run of rows from one shard, and then the number of rows."""

    @abstractmethod
    def rows_of_pose(self, pose_id: int) -> Sequence[int]: ...

    @abstractmethod
    def from_index(self, field: str) -> np.ndarray | None:
        """A field of every row, if the indexes have it as an array."""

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
    def sets(self) -> Sequence[Any]:
        """The `StoredRows` that the rows come from."""

    @abstractmethod
    def order(self) -> tuple[Any, ...]:
        """What decides the rows and their order. Saved sampler states hold a hash of its `repr`, so that is fixed."""

    @abstractmethod
    def content(self) -> tuple[Any, ...]:
        """What decides the rows' values too, for the cache of `datasets`."""

    @property
    def geometry(self) -> dict[str, Any] | None:
        """As a manifest declares it, if all sets that have one agree. Its fields name stored columns."""
        declared = [each.manifest.geometry for each in self.sets if each.manifest.geometry]
        return declared[0] if declared and all(each == declared[0] for each in declared) else None

    @property
    def label(self) -> str:
        return " and ".join(dict.fromkeys(each.source.label for each in self.sets))

    @lazy
    def fingerprint(self) -> str:
        """Names the rows and their order, wherever the files are stored."""
        return hashlib.sha256(repr(self.order()).encode()).hexdigest()[:16]


class Numbers:
    """Row numbers that pickle small: their differences repeat, and so compress well."""

    def __init__(self, numbers: Any) -> None:
        self.array = np.asarray(numbers, np.int64)

    def __getstate__(self) -> tuple[bytes, tuple[int, ...]]:
        return zlib.compress(np.diff(self.array.ravel(), prepend=0).tobytes(), 6), self.array.shape

    def __setstate__(self, state: tuple[bytes, tuple[int, ...]]) -> None:
        self.array = np.cumsum(np.frombuffer(zlib.decompress(state[0]), np.int64)).reshape(state[1])

    def __repr__(self) -> str:
        return f"Numbers({self.array.shape}, {hashlib.sha256(self.array.astype('<i8').tobytes()).hexdigest()})"


class Subset(RowTable):
    """Rows of another table, in any order. Tables that group or change rows build on it.

    `rule` says how the rows were chosen, for the fingerprint. Without one, the numbers themselves do.
    """

    def __init__(self, parent: RowTable, numbers: Any, rule: object = None) -> None:
        self.parent, self._numbers = parent, Numbers(numbers)
        self.rule = self._numbers if rule is None else rule

    @property
    def numbers(self) -> np.ndarray:
        """For each row, its row in the parent."""
        return self._numbers.array

    def __len__(self) -> int:
        return len(self.numbers)

    def locate(self, number: int, epoch: int, names: Names = None) -> Location:
        return self.parent.locate(self.numbers.item(number), epoch, names)

    def shard_of(self, number: int) -> Shard:
        return self.parent.shard_of(self.numbers.item(number))

    def shard_starts(self) -> np.ndarray:
        starts, numbers = self.parent.shard_starts(), self.numbers
        if (np.diff(numbers) >= 0).all():
            return np.searchsorted(numbers, starts)
        shards = np.searchsorted(starts, numbers, side="right")
        return np.append(np.flatnonzero(np.diff(shards, prepend=-1)), len(numbers))

    @lazy
    def _sorter(self) -> np.ndarray:
        return np.argsort(self.numbers, kind="stable")

    def rows_of_pose(self, pose_id: int) -> Sequence[int]:
        wanted = self.parent.rows_of_pose(pose_id)
        starts, ends = (np.searchsorted(self.numbers, wanted, side, self._sorter) for side in ("left", "right"))
        return sorted(row for start, end in zip(starts, ends, strict=True) for row in self._sorter[start:end].tolist())

    def from_index(self, field: str) -> np.ndarray | None:
        values = self.parent.from_index(field)
        return None if values is None else values[self.numbers]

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
    def sets(self) -> Sequence[Any]:
        return self.parent.sets

    def order(self) -> tuple[Any, ...]:
        *origin, rules = self.parent.order()
        return (*origin, rules if self.rule is UNNAMED else (*rules, self.rule))

    def content(self) -> tuple[Any, ...]:
        return self.parent.content(), type(self).__name__, repr(self._numbers), repr(self.rule)


UNNAMED = ...  # The rule of a subset that adds nothing to its parent's fingerprint.
