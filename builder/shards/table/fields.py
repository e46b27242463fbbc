"""Which fields of a shard the table can hold, and which the shard surely lacks, by its schema."""

import math
from collections.abc import Iterator
from typing import Any

from ...codecs.fields import PICKLE
from ...codecs.registry import codec_for
from ...format import schema as schemas
from ...format.schema import Schema
from .values import MOST_BYTES

ROW_COLUMNS = ("key", "pose_id", "view", "shard")  # They say which row it is. No field may take their place.
NAME = "name"
_SMALL_CODECS = ("npz", "npy", "json", "txt", "cls")
_DEEPEST_PATH = 31  # A schema does not list what is nested deeper.


def field_name(column: str, path: str) -> str:
    return f"{column}.{path}" if path else column


def candidates(schema: Schema) -> dict[str, list[str]]:
    """For each column, the dotted paths inside it whose values may be small. "" is the whole file."""
    found = {}
    for name, column in schema.items():
        is_decoded = all(codec_for(extension).name in _SMALL_CODECS for extension in column["endings"])
        # With the columns `a` and `a.b`, the field a.b would mean two things.
        is_ambiguous = any(other.startswith(name + ".") or name.startswith(other + ".") for other in schema)
        if is_decoded and not is_ambiguous and not schemas.has_unreadable(column):
            paths = [path for path in _small_paths(column) if field_name(name, path) not in ROW_COLUMNS]
            if paths:
                found[name] = paths
    return found


def _small_paths(column: schemas.Column) -> Iterator[str]:
    is_small: dict[str, bool] = {}
    for field in column["fields"]:
        if all(field["path"]) and field["dtype"] != PICKLE:  # The items of a list, and an empty key, have no path.
            path = ".".join(field["path"])
            fits = field["dtype"] not in ("dict", "object") and math.prod(field["max_shape"]) <= MOST_BYTES
            is_small[path] = is_small.get(path, True) and fits
    return (path for path in is_small if is_small[path])


class KnownFields:
    """Tells from the schema of a shard which fields none of its rows can have."""

    def __init__(self, schema: Schema) -> None:
        self._names = set(schema)
        self._open_columns = []  # Those whose files may hold anything.
        for name, column in schema.items():
            if (
                schemas.may_be_incomplete(column)
                or any(map(_is_opaque, column["fields"]))
                or "pyd" in column["endings"]
            ):
                self._open_columns.append(name + ".")
            for field in column["fields"]:
                self._names.add(".".join([name, *(key for key in field["path"] if key is not None)]))

    def lacks(self, name: str) -> bool:
        return name not in self._names and not name.startswith(tuple(self._open_columns))


def _is_opaque(field: dict[str, Any]) -> bool:
    return field["dtype"] in ("object", "exr", schemas.UNREADABLE) or len(field["path"]) > _DEEPEST_PATH
