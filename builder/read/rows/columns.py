"""The columns of a row, and the fields inside them."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ...codecs.registry import Codec, Decoders, codec_for, codecs_for
from ...errors import UsageError, abbreviate
from ...format import schema as schemas
from ...format.layouts import RESERVED
from ...format.schema import Schema, may_be_incomplete
from ...shards.shard import Shard

Columns = Sequence[str] | Mapping[str, str] | None

Row = dict[str, Any]
Fetch = Callable[[Shard, int], bytes]  # From a member's number in its shard to its checked bytes.


@dataclass(frozen=True, eq=False)
class Column:
    """What a row holds under one name."""

    stored: str  # The column in the shards.
    inside: str  # A path of keys, joined by dots, or "" for the whole file.
    many: bool  # A row has a list: an item for each view of a pose, or for each frame of a clip.
    decode: bool
    codecs: Mapping[str, Codec]  # By extension.
    fields: Sequence[dict[str, Any]]  # As the schema has them, with paths from here. Empty if they are not known.
    computed: bool = False  # Its values are not simply those of the stored files, as after a crop.
    borrowed: bool = False  # It has another name in the shards, or comes from a joined set.
    nested: bool = False  # In a clip of poses, each frame's item is a list with one for each view.

    @property
    def has_own_decoders(self) -> bool:
        return any(codec is not codec_for(extension) for extension, codec in self.codecs.items())

    def at(self, path: str) -> "Column":
        """The decoded value at a dotted path inside this column."""
        fields = []
        for field in self.fields:
            for depth in range(len(field["path"]) + 1):
                start = field["path"][:depth]
                if ".".join(key for key in start if key is not None) == path and start[-1:] != [None]:
                    lists = [key for key in start if key is None]
                    fields.append({**field, "path": [*lists, *field["path"][depth:]]})
        return replace(self, inside=".".join(filter(None, (self.inside, path))), decode=True, fields=fields)

    def may_have(self, path: str) -> bool:
        """False only if the schema lists every key of the column, and not this one."""
        is_opaque = any(field["dtype"] in ("object", "exr") for field in self.fields)
        is_complete = bool(self.fields) and not may_be_incomplete({"fields": self.fields}) and not is_opaque
        return not is_complete or bool(self.at(path).fields)


def stored_columns(schema: Schema, by_pose: bool, decode: bool, decoders: Decoders | None) -> dict[str, Column]:
    columns = {}
    for name, stored in schema.items():
        many = by_pose and not schemas.is_shared(stored)
        column = Column(name, "", many, decode, codecs_for(stored["endings"], decoders), stored["fields"])
        # Earlier releases described a pickle as bytes.
        is_outdated = "pyd" in stored["endings"] and any(field["dtype"] == "bytes" for field in stored["fields"][:1])
        columns[name] = replace(column, fields=()) if column.has_own_decoders or is_outdated else column
    return columns


def as_mapping(columns: Iterable[str] | Mapping[str, str]) -> dict[str, str]:
    """From each name in a row to its field."""
    if isinstance(columns, Mapping):
        return dict(columns)
    if isinstance(columns, str):
        return {columns: columns}
    return {name: name for name in columns}


def resolve(field: str, columns: Mapping[str, Column], others: Iterable[str] = ()) -> tuple[str, str]:
    """A field's column, and its path inside that. A mistyped field must not give a column of None."""
    fitting = [name for name in columns if field == name or str(field).startswith(name + ".")]
    if fitting:
        name = max(fitting, key=len)
        path = field[len(name) + 1 :]
        if not path or columns[name].may_have(path):
            return name, path
    known = [*others, *columns]
    for name in fitting or columns:
        paths = (inner["path"] for inner in columns[name].fields)
        known += [schemas.field_name(name, path) for path in paths if path and None not in path]
    raise UsageError(f"There is no field {field!r}. The fields are {abbreviate(list(dict.fromkeys(known)), 40)}.")


def chosen_columns(stored: Mapping[str, Column], wanted: Columns) -> dict[str, Column]:
    """The columns that `columns=` asks for."""
    columns = {}
    for name, field in as_mapping(list(stored) if wanted is None else wanted).items():
        if name in RESERVED and name not in stored:
            if name == field:
                continue
            raise UsageError(f"A column cannot be called {name!r}: rows already have that.")
        source, path = resolve(field, stored)
        if path and not stored[source].decode:
            raise UsageError(f"The column {name!r} reaches inside a file, which needs decode=True.")
        column = stored[source].at(path) if path else stored[source]
        columns[name] = column if name == field else replace(column, borrowed=True)
    return columns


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
        for cell in self.row.values():
            if type(cell) is Member:
                yield cell
            elif type(cell) is list:
                yield from _members_in(cell)


def _members_in(items: list[Any]) -> Iterator[Member]:
    for item in items:
        if type(item) is Member:
            yield item
        elif type(item) is list:
            yield from _members_in(item)


class SharedList(list[Any]):
    """In a pose row, a list that is the value of one file that all views share, and not an item for each view."""


def as_shared(value: Any) -> Any:
    """The value of a file that the views of a pose share, marked so that `collate` does not take it for their list."""
    return SharedList(value) if type(value) is list else value


def absent(column: Column, row: Row, items: str | None) -> Any:
    """Return the cell of a row that has no file in this column."""
    if items is None or not column.many:
        return None
    return [[None] * len(row["views"]) if column.nested else None for _ in row[items]]


def _is_clip_of_poses(row: Row, items: str | None) -> bool:
    return items == "frames" and type(row.get("views")) is list


def split_items(row: Row, items: str | None, per_item: Iterable[str]) -> list[Row]:
    """A pose row as its views, or a clip as its frames. Any other row is its own only item, and is not copied.

    `items` is the field that lists them, and `per_item` are the columns with a value for each. A clip of poses gives
    the views of its first frame, then those of its second, and so on.
    """
    if items is None:
        return [row]
    per_item = list(per_item)
    parts = [row | {column: row[column][at] for column in per_item} for at in range(len(row[items]))]
    if not _is_clip_of_poses(row, items):
        return parts
    return [view for pose in parts for view in split_items(pose, "views", _per_view(pose, per_item))]


def _per_view(pose: Row, columns: Iterable[str]) -> list[str]:
    return [column for column in columns if type(pose[column]) is list]


def names_of_items(row: Row, items: str | None) -> list[tuple[int | None, str | None]]:
    """Return the frame and the view of each of `split_items`. Each is None unless the row has several."""
    views = row["views"] if items == "views" or _is_clip_of_poses(row, items) else [None]
    return [(frame, view) for frame in (row["frames"] if items == "frames" else [None]) for view in views]


def join_items(row: Row, items: str, item_rows: list[Row], columns: Iterable[str], per_item: Container[str]) -> None:
    """The inverse of `split_items` for these columns. One that the items share takes the value of the first."""
    if _is_clip_of_poses(row, items):
        count = len(row["views"])
        for column in columns:
            values = [item[column] for item in item_rows]
            if type(row[column][0]) is list:
                row[column] = [values[start : start + count] for start in range(0, len(values), count)]
            else:
                row[column] = list(map(as_shared, values[::count]))
        return
    for column in columns:
        if column in per_item:
            row[column] = [item[column] for item in item_rows]
        elif type(item_rows[0][column]) is not SharedList:
            row[column] = as_shared(item_rows[0][column])


def change_items(change: Callable[[Row], Any], items: str | None, columns: Mapping[str, Column], row: Row) -> Row:
    """A step that lets `change` edit these columns in each view or frame of a row."""
    if items is None:
        change(row)
        return row
    present = [name for name in columns if name in row]
    per_item = [name for name in present if columns[name].many]
    item_rows = split_items(row, items, per_item)
    for item in item_rows:
        change(item)
    join_items(row, items, item_rows, present, per_item)
    return row
