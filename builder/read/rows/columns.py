"""The columns of a row, and the fields inside them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...codecs.fields import MOST_FIELDS
from ...codecs.registry import Codec, Decoders, codec_for, codecs_for
from ...errors import UsageError, abbreviate
from ...format import schema as schemas
from ...format.layouts import RESERVED
from ...format.schema import Schema

Columns = Sequence[str] | Mapping[str, str] | None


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

    @property
    def has_own_decoders(self) -> bool:
        return any(codec is not codec_for(extension) for extension, codec in self.codecs.items())

    def at(self, path: str) -> "Column":
        """The decoded value at a dotted path inside this column."""
        fields = []
        for field in self.fields:
            for depth in range(len(field["path"]) + 1):
                if ".".join(map(str, field["path"][:depth])) == path:
                    fields.append({**field, "path": field["path"][depth:]})
        return replace(self, inside=".".join(filter(None, (self.inside, path))), decode=True, fields=fields)

    def may_have(self, path: str) -> bool:
        """False only if the schema lists every key of the column, and not this one."""
        is_opaque = any(field["dtype"] in ("object", "exr") for field in self.fields)
        is_complete = 0 < len(self.fields) < MOST_FIELDS and not is_opaque
        return not is_complete or bool(self.at(path).fields)


def stored_columns(schema: Schema, by_pose: bool, decode: bool, decoders: Decoders | None) -> dict[str, Column]:
    columns = {}
    for name, stored in schema.items():
        many = by_pose and not schemas.is_shared(stored)
        column = Column(name, "", many, decode, codecs_for(stored["endings"], decoders), stored["fields"])
        columns[name] = replace(column, fields=()) if column.has_own_decoders else column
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
