"""Where the roles of a geometry are in the rows of a table, whatever `columns=`, `join` and `concat` have done."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..codecs import fields as inside
from ..codecs import images
from ..codecs.registry import Codec
from ..errors import UsageError
from ..geometry import arrays as views
from ..geometry.arrays import Arrays
from ..geometry.declaration import Geometry, checked
from .columns import Column, resolve
from .combined_rows import Concat, Join
from .row_table import Member, Row, RowTable, Subset

Place = tuple[str, str]  # A queryable column, and a path inside it.


class Bound:
    """One set's geometry, with the places of each role. A field that `columns=` reaches twice has several."""

    def __init__(self, geometry: Geometry, places: Mapping[str, Sequence[Place]], shown: Iterable[str]) -> None:
        self.declared, self.shown = geometry, frozenset(shown)
        self.places = {
            role: sorted(each, key=lambda place: place[0] not in self.shown) for role, each in places.items() if each
        }
        self._fitting: set[Any] = set()
        self._only: dict[tuple[str, ...], Bound] = {}

    def within(self, names: Iterable[str]) -> "Bound":
        kept = set(names)
        places = {role: [place for place in each if place[0] in kept] for role, each in self.places.items()}
        return Bound(self.declared, places, self.shown & kept)

    def only(self, roles: tuple[str, ...]) -> "Bound":
        if roles not in self._only:
            places = {role: each for role, each in self.places.items() if role.startswith(roles)}
            self._only[roles] = Bound(self.declared, places, self.shown)
        return self._only[roles]

    def values(self, row: Row) -> dict[str, Any]:
        found = {}
        for role, places in self.places.items():
            for name, path in places:
                if (value := row.get(name)) is not None:
                    direct = type(value) is dict and path in value
                    found[role] = value[path] if direct else inside.pick(value, path) if path else value
                    break
        return found

    def arrays(self, row: Row) -> Arrays:
        try:
            return views.shaped(self.declared, self.values(row), self._fitting)
        except UsageError as error:
            raise UsageError(f"In {row['key']}, {error}") from None

    def write(self, row: Row, values: Mapping[str, Any]) -> None:
        for role, value in values.items():
            for name, path in self.places[role]:
                if type(whole := row.get(name)) is dict and path in whole:
                    row[name] = {**whole, path: value}
                elif whole is not None:
                    row[name] = _replaced(whole, path, value) if path else value

    def columns(self, roles: tuple[str, ...] | None = None, most: int | None = None) -> list[str]:
        """Those that hold these roles, or any."""
        chosen = (each[:most] for role, each in self.places.items() if roles is None or role.startswith(roles))
        return list(dict.fromkeys(name for places in chosen for name, _ in places))


def _replaced(whole: Any, path: str, value: Any) -> Any:
    key = path if path in whole else inside.first_key(whole, path)
    return {**whole, key: value if key == path else _replaced(whole[key], path[len(key) + 1 :], value)}


class Bindings(NamedTuple):
    """Each part of a `concat` has its own geometries: none, one, or after a `join` several."""

    parts: list[list[Bound]]
    part_of: np.ndarray | None  # For each row, if there are several parts.

    def at(self, number: int) -> int:
        return 0 if self.part_of is None else int(self.part_of.item(number))

    def bounds(self) -> list[Bound]:
        return [bound for part in self.parts for bound in part]


class Changing(Subset):
    """A table that changes values by their roles. `given` takes the place of the declared geometry."""

    given: Geometry | None


def bindings(table: RowTable, given: Geometry | None = None) -> Bindings:
    """The fields of `given` are those of the rows, and must exist."""
    for field in checked(given).fields().values() if given is not None else ():
        resolve(field, table.queryable)
    return _bindings(table, given)


def _bindings(table: RowTable, given: Geometry | None) -> Bindings:
    if isinstance(table, Concat):
        parts, offsets = list[list[Bound]](), []
        for each in table.parts:
            found = _bindings(each, given)
            offsets.append(len(parts) + (np.zeros(len(each), np.int32) if found.part_of is None else found.part_of))
            parts += found.parts
        return Bindings(parts, np.concatenate(offsets))
    if not isinstance(table, Subset):
        return Bindings([_bound(table, given)], None)
    given = given or (table.given if isinstance(table, Changing) else None)
    parts, part_of = _bindings(table.parent, given)
    if isinstance(table, Join):
        theirs = _bindings(table.right, given).parts
        if len(theirs) > 1 and any(theirs):
            raise UsageError("The geometry of a join to a concat is not clear. Join each set, and concat them then.")
        added = [bound.within(table.added) for bound in theirs[0]]
        own = table.queryable.keys() - table.added.keys()
        parts = [_joined([*(bound.within(own) for bound in part), *added], given) for part in parts]
    return Bindings(parts, None if part_of is None else part_of[table.numbers])


def _joined(bounds: list[Bound], given: Geometry | None) -> list[Bound]:
    if given is None:
        return [bound for bound in bounds if bound.places]
    places = {role: [place for bound in bounds for place in bound.places.get(role, ())] for role in given.fields()}
    return [Bound(given, places, [name for bound in bounds for name in bound.shown])]


def _bound(table: RowTable, given: Geometry | None) -> list[Bound]:
    if given is None and not table.geometry:
        return []
    geometry = given or Geometry.from_dict(table.geometry)
    stored = {name: _dotted(column.stored, column.inside) for name, column in table.queryable.items()}
    places: dict[str, list[Place]] = {}
    for role, field in geometry.fields().items():
        with contextlib.suppress(UsageError):  # Another set of the table has it.
            if given:
                name, path = resolve(field, table.queryable)
                field = _dotted(stored[name], path)
            places[role] = [(n, field[len(at) + 1 :]) for n, at in stored.items() if f"{field}.".startswith(f"{at}.")]
    return [Bound(geometry, places, table.columns)]


def _dotted(*parts: str) -> str:
    return ".".join(filter(None, parts))


def of_rows(table: RowTable) -> Geometry | None:
    """With the fields as the rows have them, if all sets that declare one agree."""
    found = set()
    for part in filter(None, bindings(table).parts):
        first = part[0]
        fields = {role: _dotted(*each[0]) for role, each in first.places.items() if each[0][0] in first.shown}
        found.add(first.declared.with_fields(fields))
    return found.pop() if len(found) == 1 else None


def split(row: Row, by: str | None, many: Iterable[str]) -> list[Row]:
    """A pose row as its views, and a clip as its frames. `many` are the columns with an item for each."""
    return [row | {name: row[name][at] for name in many} for at in range(len(row[by]))] if by else [row]


ImageReader = Callable[[str, bytes], Any]  # Gets an image's extension and bytes, in the place of its decoder.


def blank(extension: str, data: bytes) -> np.ndarray:
    """Zeros of an image's size, from its header alone."""
    return np.broadcast_to(np.uint8(0), images.describe(data)[1])


@functools.lru_cache(maxsize=64)
def _read_by(column: Column, read: ImageReader) -> Column:
    own = {
        end: Codec("header", functools.partial(read, end))
        for end, codec in column.codecs.items()
        if codec.name == "image"
    }
    return dataclasses.replace(column, codecs={**column.codecs, **own})


def read_by(cell: Any, read: ImageReader) -> Any:
    if type(cell) is list:
        return [read_by(item, read) for item in cell]
    return cell._replace(column=_read_by(cell.column, read)) if type(cell) is Member else cell


def with_changes(table: RowTable, name: str, **changes: Any) -> Column:
    """A column whose values a step changes. Only its data can tell their dtypes and shapes then."""
    return dataclasses.replace(table.queryable[name], computed=True, fields=(), **changes)
