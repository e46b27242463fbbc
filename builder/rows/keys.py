"""Finding rows by number, by key, or by their pose's id or name."""

import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..errors import NamingError, UsageError, abbreviate
from ..shards.indexing import checksum
from .row_table import Member, RowTable, Subset


class Keys:
    def __init__(self, table: RowTable) -> None:
        self._table, self._rows = table, len(table)
        self._all: dict[str, list[int]] | None = None

    def number(self, item: Any) -> int:
        if not hasattr(item, "__index__") and isinstance(key := as_python(item), str):
            return self._of_key(key)
        if not -self._rows <= (at := operator.index(item)) < self._rows:
            raise IndexError(f"Row {at} is out of range: there are {self._rows}.")
        return at % self._rows

    def _of_key(self, item: str) -> int:
        table = self._table
        pose = re.fullmatch(r"pose_([0-9]{1,18})(/.+)?", item, re.DOTALL)
        if pose and not any(each.opened.flat for each in table.sets):
            key = f"pose_{int(pose[1]):06d}{pose[2] or ''}"
            found = [n for n in table.rows_of_pose(int(pose[1])) if table.locate(n, 0, ()).row["key"] == key]
        else:
            found = self._by_key().get(item, [])
        if len({(table.shard_of(number), table.locate(number, 0, ()).row.get("source")) for number in found}) > 1:
            shards = [table.shard_of(number).label for number in found]
            raise NamingError(f"The key {item} is in {abbreviate(shards)}. Ask by row number.")
        if "instance" in table.fixed and len({table.locate(n, 0, ()).row["instance"] for n in found}) > 1:
            raise NamingError(f"{item} has several instances. Ask by row number, or use where({{'key': ...}}).")
        if not found:
            raise KeyError(f"There is no row {item!r} with rows={'pose' if 'views' in table.fixed else 'view'!r}.")
        return found[0]

    def _by_key(self) -> dict[str, list[int]]:
        if self._all is None:
            keys: dict[str, list[int]] = {}
            for number in range(len(self._table)) if any(each.opened.flat for each in self._table.sets) else ():
                keys.setdefault(self._table.locate(number, 0, ()).row["key"], []).append(number)
            self._all = keys
        return self._all

    def of_pose(self, pose: int | str) -> Sequence[int]:
        """The rows of the pose with this id or name."""
        table, pose = self._table, pose if hasattr(pose, "__index__") else as_python(pose)
        numbers = self._named(pose) if isinstance(pose, str) else table.rows_of_pose(operator.index(pose))
        if not numbers:
            raise KeyError(f"There is no pose {pose} in these rows.")
        rows = [table.locate(number, 0, ()).row for number in numbers]
        if len({(row["pose_id"], row.get("source")) for row in rows}) > 1:
            raise NamingError(f"Several poses are called {pose}. Choose one with where(), or by its id.")
        return numbers

    def _named(self, name: str) -> list[int]:
        """The checksums spare reading the other names."""
        table, wanted = self._table, name.encode(errors="replace")
        digest, found = checksum(wanted), []
        for number in range(len(table)) if "name" in table.queryable and "pose_id" in table.fixed else ():
            cell = table.locate(number, 0, ("name",)).row["name"]
            if type(cell := cell[0] if type(cell) is list else cell) is Member:
                index = cell.shard.index
                likely = not index.checked or index.checksums[cell.number] == digest
                found += [number] * (likely and cell.shard.read(cell.number) == wanted)
        if not found:
            raise KeyError(
                f"No pose is named {name!r}. Give a name, an id such as 12, or to the command a range such as 12-15."
            )
        return found


def as_python(value: Any) -> Any:
    """An array or a scalar of Arrow, numpy, pandas or torch as a list or a plain value."""
    convert = getattr(value, "to_pylist", None) or getattr(value, "as_py", None) or getattr(value, "tolist", None)
    return convert() if convert else value


def listed(poses: Any) -> list[Any]:
    """One id or name, or several in any container, each once."""
    poses = as_python(poses)
    items = list(map(as_python, poses)) if isinstance(poses, Iterable) and not isinstance(poses, str) else [poses]
    if wrong := [item for item in items if isinstance(item, bool) or not isinstance(item, (int, str))]:
        raise UsageError(f"A pose is given by its id, a whole number, or by its name, and {wrong[0]!r} is neither.")
    return list(dict.fromkeys(items))


def select(table: RowTable, chosen: Any, keys: Keys) -> Subset:
    chosen = as_python(chosen)
    if not isinstance(chosen, Iterable) or isinstance(chosen, str):
        raise UsageError(f"select takes a list of keys or of row numbers, or a boolean mask, and this is {chosen!r}.")
    items = list(map(as_python, chosen))
    if items and all(isinstance(item, bool) for item in items):
        if len(items) != len(table):
            raise UsageError(f"The mask has {len(items):,} values, and there are {len(table):,} rows.")
        return Subset(table, np.flatnonzero(items))
    if wrong := [item for item in items if isinstance(item, bool) or not isinstance(item, (str, int))]:
        raise UsageError(f"select takes keys, row numbers or a mask of booleans, and {wrong[0]!r} fits none.")
    try:
        return Subset(table, [keys.number(item) for item in items])
    except LookupError as error:
        raise NoSuchRow(error.args[0]) from None


class NoSuchRow(UsageError, KeyError, IndexError):
    """Also the errors that `reader[...]` raises for the same row."""

    __str__ = UsageError.__str__
