"""Finding rows by number, by key, or by their pose's id or name."""

import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...errors import NamingError, UsageError, abbreviate
from ...lazy import lazy
from ...shards.indexing import checksum
from .row_table import RowKind, RowTable, Subset, name_checksum

_POSE_KEY = re.compile(r"pose_([0-9]{1,18})(/.+)?", re.DOTALL)
_FEW_VIEWS = 16  # The keys of a pose with more rows than this are remembered, and not searched again.


class Keys:
    """The lookups of one table. What it has to search for, it indexes once, so many lookups take linear time."""

    def __init__(self, table: RowTable) -> None:
        self._table = table
        self._length = len(table)
        self._large_poses: dict[int, dict[str, list[int]]] = {}

    def number(self, item: Any) -> int:
        """The row with this key or this number, which may count from the end."""
        if not hasattr(item, "__index__"):
            key = as_python(item)
            if isinstance(key, str):
                return self._of_key(key)
        number = operator.index(item)
        if not -self._length <= number < self._length:
            raise IndexError(f"Row {number} is out of range: there are {self._length}.")
        return number % self._length

    def _of_key(self, key: str) -> int:
        table = self._table
        numbers = self._rows_with_key(key)
        if not numbers:
            rows = "pose" if table.kind is RowKind.POSE else "view"
            raise KeyError(f"There is no row {key!r} with rows={rows!r}.")
        if len(numbers) > 1:
            places = {(table.shard_of(number), table.identify(number).sources): None for number in numbers}
            if len(places) > 1:
                shards = [shard.label for shard, _ in places]
                raise NamingError(f"The key {key} is in {abbreviate(shards)}. Ask by row number.")
            if len({table.identify(number).instance for number in numbers}) > 1:
                raise NamingError(f"{key} has several instances. Ask by row number, or use where({{'key': ...}}).")
        return numbers[0]

    def _rows_with_key(self, key: str) -> list[int]:
        if self._has_samples:
            return self._all_keys.get(key, [])
        match = _POSE_KEY.fullmatch(key)
        if match is None:
            return []
        pose_id = int(match[1])
        keys = self._large_poses.get(pose_id)
        if keys is None:
            numbers = self._table.rows_of_pose(pose_id)
            keys = self._by_key(numbers)
            if len(numbers) > _FEW_VIEWS:
                self._large_poses[pose_id] = keys
        return keys.get(f"pose_{pose_id:06d}{match[2] or ''}", [])

    @lazy
    def _has_samples(self) -> bool:
        return any(stored.flat for stored in self._table.sets)

    @lazy
    def _all_keys(self) -> dict[str, list[int]]:
        return self._by_key(range(self._length))

    def _by_key(self, numbers: Iterable[int]) -> dict[str, list[int]]:
        keys: dict[str, list[int]] = {}
        for number in numbers:
            keys.setdefault(self._table.identify(number).key, []).append(number)
        return keys

    def of_pose(self, pose: int | str) -> Sequence[int]:
        """The rows of the pose with this id or name."""
        if not hasattr(pose, "__index__"):
            pose = as_python(pose)
        numbers = self._named(pose) if isinstance(pose, str) else self._table.rows_of_pose(operator.index(pose))
        if not numbers:
            raise KeyError(f"There is no pose {pose} in these rows.")
        if len({self._table.identify(number).pose for number in numbers}) > 1:
            raise NamingError(f"Several poses are called {pose}. Choose one with where(), or by its id.")
        return numbers

    @lazy
    def _name_checksums(self) -> tuple[np.ndarray, np.ndarray]:
        """The checksums of all rows' names in rising order, and the row of each."""
        checksums, numbers = [], []
        if "name" in self._table.queryable and self._table.has_poses:
            for number in range(self._length):
                digest = name_checksum(self._table, number)
                if digest is not None:
                    checksums.append(digest)
                    numbers.append(number)
        array = np.array(checksums, np.uint64)
        order = np.argsort(array, kind="stable")
        return array[order], np.array(numbers, np.int64)[order]

    @lazy
    def _names_in_table(self) -> dict[str | None, list[int]] | None:
        """The rows of each name, if the table of small fields has the names of all rows."""
        column = self._table.queryable.get("name")
        if column is None or column.many or column.inside or list(column.codecs) != ["txt"]:
            return None
        runs = self._table.from_table("name", "", None)
        if sum(len(run.values) for run in runs) < self._length or not self._table.has_poses:
            return None
        rows: dict[str | None, list[int]] = {}
        for run in runs:
            for number, name in zip(run.position_array().tolist(), run.python_values(), strict=True):
                rows.setdefault(name, []).append(number)
        return rows

    def _named(self, name: str) -> list[int]:
        in_table = self._names_in_table
        numbers = self._named_in_tars(name) if in_table is None else sorted(in_table.get(name, ()))
        if not numbers:
            raise KeyError(
                f"No pose is named {name!r}. Give a name, an id such as 12, or to the command a range such as 12-15."
            )
        return numbers

    def _named_in_tars(self, name: str) -> list[int]:
        wanted = name.encode(errors="replace")
        digest = np.uint64(checksum(wanted))
        checksums, numbers = self._name_checksums
        likely = numbers[np.searchsorted(checksums, digest, "left") : np.searchsorted(checksums, digest, "right")]
        members = {number: self._table.name_of(number) for number in likely.tolist()}
        right = {member for member in set(members.values()) if member and member.shard.read(member.number) == wanted}
        return [number for number, member in members.items() if member in right]


def as_python(value: Any) -> Any:
    """An array or a scalar of Arrow, numpy, pandas or torch as a list or a plain value."""
    convert = getattr(value, "to_pylist", None) or getattr(value, "as_py", None) or getattr(value, "tolist", None)
    return convert() if convert else value


def _is_id_or_text(item: Any) -> bool:
    return isinstance(item, (int, str)) and not isinstance(item, bool)


def listed(poses: Any) -> list[Any]:
    """One id or name, or several in any container, each once."""
    poses = as_python(poses)
    is_container = isinstance(poses, Iterable) and not isinstance(poses, str)
    items = list(map(as_python, poses)) if is_container else [poses]
    for item in items:
        if not _is_id_or_text(item):
            raise UsageError(f"A pose is given by its id, a whole number, or by its name, and {item!r} is neither.")
    return list(dict.fromkeys(items))


def select(table: RowTable, chosen: Any, keys: Keys) -> Subset:
    """The rows with these keys or numbers, or those where a mask is true."""
    chosen = as_python(chosen)
    if not isinstance(chosen, Iterable) or isinstance(chosen, str):
        raise UsageError(f"select takes a list of keys or of row numbers, or a boolean mask, and this is {chosen!r}.")
    items = list(map(as_python, chosen))
    if items and all(isinstance(item, bool) for item in items):
        if len(items) != len(table):
            raise UsageError(f"The mask has {len(items):,} values, and there are {len(table):,} rows.")
        return Subset(table, np.flatnonzero(items))
    for item in items:
        if not _is_id_or_text(item):
            raise UsageError(f"select takes keys, row numbers or a mask of booleans, and {item!r} fits none.")
    try:
        return Subset(table, [keys.number(item) for item in items])
    except LookupError as error:
        raise NoSuchRow(error.args[0]) from None


class NoSuchRow(UsageError, KeyError, IndexError):
    """Also the errors that `reader[...]` raises for the same row."""

    __str__ = UsageError.__str__
