"""Where the roles of a geometry are in the rows of a table, whatever `columns=`, `join` and `concat` have done."""

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ...codecs import fields as inside
from ...codecs import images
from ...codecs.registry import Codec, photo_codec
from ...errors import UsageError, abbreviate
from ...geometry import shapes
from ...geometry.arguments import Key, role_name
from ...geometry.arrays import Arrays
from ...geometry.declaration import Geometry, checked
from ...lazy import lazy
from .columns import Column, Location, Member, Row, change_items, resolve
from .combined_rows import Concat, Join
from .row_table import Names, RowTable, Subset


class FieldPath(NamedTuple):
    """A queryable column, and a path of keys inside it, or "" for the whole column."""

    column: str
    inside: str

    @property
    def dotted(self) -> str:
        return f"{self.column}.{self.inside}" if self.inside else self.column


class ResolvedRoles:
    """One set's geometry, with the path in a row of each of its fields.

    A field that `columns=` reaches twice has several paths, and those in visible columns come first.
    """

    def __init__(
        self, geometry: Geometry, field_paths: Mapping[Key, Sequence[FieldPath]], visible_columns: Iterable[str]
    ) -> None:
        self.geometry = geometry
        self.visible_columns = frozenset(visible_columns)
        self.field_paths = {
            key: sorted(paths, key=lambda path: path.column not in self.visible_columns)
            for key, paths in field_paths.items()
            if paths
        }
        self._passed_shapes: set[Any] = set()
        self._subsets: dict[tuple[str, ...], ResolvedRoles] = {}

    def within(self, columns: Iterable[str]) -> "ResolvedRoles":
        """Only the paths in these columns."""
        kept = set(columns)
        field_paths = {key: [path for path in paths if path.column in kept] for key, paths in self.field_paths.items()}
        return ResolvedRoles(self.geometry, field_paths, self.visible_columns & kept)

    def only(self, roles: tuple[str, ...]) -> "ResolvedRoles":
        """Only the fields with these roles."""
        if roles not in self._subsets:
            field_paths = {key: paths for key, paths in self.field_paths.items() if role_name(key) in roles}
            self._subsets[roles] = ResolvedRoles(self.geometry, field_paths, self.visible_columns)
        return self._subsets[roles]

    def columns(self) -> list[str]:
        """Every column that holds a field with a role."""
        return list(dict.fromkeys(path.column for paths in self.field_paths.values() for path in paths))

    def columns_to_read(self) -> list[str]:
        """One column for each field."""
        return list(dict.fromkeys(paths[0].column for paths in self.field_paths.values()))

    def values(self, row: Row) -> dict[Key, Any]:
        """Each field's value, from the first of its columns that the row has."""
        values = {}
        for key, paths in self.field_paths.items():
            for column, path in paths:
                whole = row.get(column)
                if whole is None:
                    continue
                if type(whole) is dict and path in whole:
                    values[key] = whole[path]
                else:
                    values[key] = inside.pick(whole, path)
                break
        return values

    def arrays(self, row: Row) -> Arrays:
        try:
            return shapes.shaped(self.geometry, self.values(row), self._passed_shapes)
        except UsageError as error:
            raise UsageError(f"In {row['key']}, {error}") from None

    def write(self, row: Row, values: Mapping[Key, Any]) -> None:
        """Put values at all their paths. A dict in the row is copied first, since other views may share it."""
        copied = set()
        for key, value in values.items():
            for column, path in self.field_paths[key]:
                whole = row.get(column)
                if whole is None:
                    continue
                if not path:
                    row[column] = value
                elif type(whole) is not dict or path not in whole:
                    row[column] = _replaced(whole, path, value)
                elif column in copied:
                    whole[path] = value
                else:
                    row[column] = {**whole, path: value}
                    copied.add(column)


def _replaced(whole: Any, path: str, value: Any) -> Any:
    """A copy of nested dicts with another value at a dotted path. Each dict of a list gets its item of the value."""
    if isinstance(whole, list):
        return [_replaced(record, path, item) for record, item in zip(whole, value, strict=True)]
    if path in whole:
        return {**whole, path: value}
    key = inside.first_key(whole, path)
    return {**whole, key: _replaced(whole[key], path[len(key) + 1 :], value)}


class Part(NamedTuple):
    """The rows of one set of a `concat`, or all rows if there is none."""

    roles: list[ResolvedRoles]  # One for each geometry: none, one, or after a `join` several.
    stored_columns: Mapping[str, Column]  # The visible columns as they are stored, with what the schema says of them.


class Bindings(NamedTuple):
    parts: list[Part]
    part_numbers: np.ndarray | None  # For each row, if there are several parts.

    def part_number(self, row_number: int) -> int:
        return 0 if self.part_numbers is None else int(self.part_numbers.item(row_number))

    def roles_of(self, row_number: int) -> list[ResolvedRoles]:
        return self.parts[self.part_number(row_number)].roles

    def all_roles(self) -> list[ResolvedRoles]:
        return [roles for part in self.parts for roles in part.roles]

    def columns_to_read(self, only: tuple[str, ...] | None = None) -> list[str]:
        """One column for each field of each part, or for each with one of the roles `only`."""
        chosen = (roles if only is None else roles.only(only) for roles in self.all_roles())
        return list(dict.fromkeys(column for roles in chosen for column in roles.columns_to_read()))


class Changing(Subset):
    """A table that changes values by their roles. `given` takes the place of the declared geometry."""

    given: Geometry | None

    def changed_parts(self, parts: list[Part]) -> list[Part]:
        """The parent's parts, with the geometries that describe this table's rows."""
        return parts


class ChangingViews(Changing):
    """A table that changes the fields with `changed_roles` in each view, and needs no other field for that."""

    changed_roles: tuple[str, ...]
    verb: ClassVar[str]

    @abstractmethod
    def view_change(self, part: Part) -> Callable[[Row], None]:
        """Return the function that changes one view of this part's rows in place."""

    @lazy
    def _bindings(self) -> Bindings:
        return required_bindings(self.parent, self.given, self.verb)

    @lazy
    def _changed(self) -> dict[str, Column]:
        names = [name for roles in self._bindings.all_roles() for name in roles.only(self.changed_roles).columns()]
        return {name: as_computed(self.parent.queryable[name]) for name in names}

    @lazy
    def queryable(self) -> Mapping[str, Column]:
        return {**self.parent.queryable, **self._changed}

    @lazy
    def columns(self) -> Mapping[str, Column]:
        return {name: self.queryable[name] for name in self.parent.columns}

    @lazy
    def _steps(self) -> list[Callable[[Row], Row]]:
        changes = map(self.view_change, self._bindings.parts)
        return [functools.partial(change_items, change, self.parent.kind.items, self._changed) for change in changes]

    def locate(self, number: int, epoch: int, names: Names = None) -> Location:
        parent_number = self.numbers.item(number)
        row, steps = self.parent.locate(parent_number, epoch, names)
        if self._changed.keys().isdisjoint(row):
            return Location(row, steps)
        return Location(row, (*steps, self._steps[self._bindings.part_number(parent_number)]))


def bindings(table: RowTable, given: Geometry | None = None) -> Bindings:
    """The fields of `given` are those of the rows, and must exist."""
    if given is not None:
        for field in checked(given).fields().values():
            resolve(field, table.queryable)
    return _bind(table, given)


def required_bindings(table: RowTable, given: Geometry | None, verb: str) -> Bindings:
    """For a query that cannot work unless every row has a geometry, and decoded values."""
    bound = bindings(table, given)
    if not all(part.roles for part in bound.parts):
        undeclared = [stored.source.label for stored in table.sets if not stored.manifest.geometry]
        raise UsageError(
            f"{verb} needs to know which field is which, and {abbreviate(undeclared) or table.label} declares no "
            "geometry. Run `pose-shards check --save` or ps.declare, or pass geometry=."
        )
    if not all(table.queryable[column].decode for roles in bound.all_roles() for column in roles.columns()):
        raise UsageError(f"{verb} works on decoded values. Leave out decode=False.")
    return bound


def _bind(table: RowTable, given: Geometry | None) -> Bindings:
    if isinstance(table, Concat):
        return _bind_concat(table, given)
    if not isinstance(table, Subset):
        return Bindings([_bind_stored(table, given)], None)

    if isinstance(table, Changing) and given is None:
        parts, part_numbers = _bind(table.parent, table.given)
        parts = table.changed_parts(parts)
    else:
        parts, part_numbers = _bind(table.parent, given)
    if isinstance(table, Join):
        parts = _bind_join(table, parts, given)
    return Bindings(parts, None if part_numbers is None else part_numbers[table.numbers])


def _bind_concat(table: Concat, given: Geometry | None) -> Bindings:
    parts: list[Part] = []
    part_numbers = []
    for inner_table in table.parts:
        inner = _bind(inner_table, given)
        inner_numbers = np.zeros(len(inner_table), np.int32) if inner.part_numbers is None else inner.part_numbers
        part_numbers.append(len(parts) + inner_numbers)
        parts += inner.parts
    return Bindings(parts, np.concatenate(part_numbers))


def _bind_join(table: Join, left_parts: list[Part], given: Geometry | None) -> list[Part]:
    right_parts = _bind(table.right, given).parts
    if len(right_parts) > 1 and any(part.roles for part in right_parts):
        raise UsageError("The geometry of a join to a concat is not clear. Join each set, and concat them then.")
    right_roles = [roles.within(table.added) for roles in right_parts[0].roles]
    left_columns = table.queryable.keys() - table.added.keys()
    parts = []
    for part in left_parts:
        both = [*(roles.within(left_columns) for roles in part.roles), *right_roles]
        joined = [_merged(both, given)] if given else [roles for roles in both if roles.field_paths]
        parts.append(Part(joined, {**part.stored_columns, **table.right.columns}))
    return parts


def _merged(joined: list[ResolvedRoles], given: Geometry) -> ResolvedRoles:
    """One given geometry holds for the columns of both sides."""
    field_paths = {key: [path for roles in joined for path in roles.field_paths.get(key, ())] for key in given.fields()}
    return ResolvedRoles(given, field_paths, [column for roles in joined for column in roles.visible_columns])


def _bind_stored(table: RowTable, given: Geometry | None) -> Part:
    if given is None and not table.geometry:
        return Part([], table.columns)
    geometry = given or Geometry.from_dict(table.geometry)
    stored_names = {name: FieldPath(column.stored, column.inside).dotted for name, column in table.queryable.items()}
    field_paths = {}
    for key, field in geometry.fields().items():
        if given:
            # A given geometry names the columns of the rows, and a declared one names stored columns.
            try:
                column, path = resolve(field, table.queryable)
            except UsageError:
                continue  # Another set of the table has this field.
            field = FieldPath(stored_names[column], path).dotted
        field_paths[key] = _paths_of(field, stored_names)
    return Part([ResolvedRoles(geometry, field_paths, table.columns)], table.columns)


def _paths_of(stored_field: str, stored_names: Mapping[str, str]) -> list[FieldPath]:
    """The field's path in each column that holds it."""
    return [
        FieldPath(column, stored_field[len(stored_name) + 1 :])
        for column, stored_name in stored_names.items()
        if f"{stored_field}.".startswith(f"{stored_name}.")
    ]


def geometry_of(table: RowTable) -> Geometry | None:
    """The geometry with the fields as the rows have them, if all sets that declare one agree."""
    geometries = set()
    for part in bindings(table).parts:
        for roles in part.roles[:1]:
            visible = roles.within(roles.visible_columns).field_paths
            geometries.add(roles.geometry.with_fields({key: paths[0].dotted for key, paths in visible.items()}))
    return geometries.pop() if len(geometries) == 1 else None


def as_computed(column: Column) -> Column:
    """A column whose values a step changes. Only its data can tell their dtypes and shapes then."""
    return dataclasses.replace(column, computed=True, fields=())


BLANK = "blank"  # The name of the codec that gives a `blank_image`.
ImageReader = Callable[[str, bytes], Any]  # Gets an image's extension and bytes, in the place of its decoder.


def blank_image(extension: str, data: bytes) -> np.ndarray:
    """Zeros of an image's size, from its header alone."""
    return np.broadcast_to(np.uint8(0), images.describe(data)[1])


def as_photo(extension: str, data: bytes) -> Any:
    """An image as people see it, with RGB in the place of a palette or of CMYK."""
    return images.decode_photo(data, as_rgb=False)


def read_by(cell: Any, read: ImageReader) -> Any:
    """A cell of a `Location`, whose images `read` gets in the place of their decoder."""
    if type(cell) is list:
        return [read_by(item, read) for item in cell]
    if type(cell) is Member:
        return cell._replace(column=_with_image_reader(cell.column, read))
    return cell


@functools.lru_cache(maxsize=64)
def _with_image_reader(column: Column, read: ImageReader) -> Column:
    codecs = dict(column.codecs)
    for extension, codec in column.codecs.items():
        if codec.is_image and read is as_photo:
            codecs[extension] = photo_codec(as_rgb=False)  # With this, a video's frame need not become a file.
        elif codec.is_image:
            codecs[extension] = Codec(BLANK if read is blank_image else "header", functools.partial(read, extension))
    return dataclasses.replace(column, codecs=codecs)


def with_changed_geometry(parts: list[Part], **changes: Any) -> list[Part]:
    def changed(roles: ResolvedRoles) -> ResolvedRoles:
        return ResolvedRoles(dataclasses.replace(roles.geometry, **changes), roles.field_paths, roles.visible_columns)

    return [part._replace(roles=list(map(changed, part.roles))) for part in parts]
