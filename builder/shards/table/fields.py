"""Which fields of a shard the table can hold, and which the shard surely lacks, by its schema."""

import math
from collections.abc import Iterator

from ...codecs.fields import MOST_FIELDS, PICKLE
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


def lacks(schema: Schema, name: str) -> bool:
    """Whether it is certain that no row has a value for this field."""
    for column_name, column in schema.items():
        if name == column_name:
            return False
        if name.startswith(column_name + ".") and _may_have(column, name[len(column_name) + 1 :]):
            return False
    return True


def _may_have(column: schemas.Column, path: str) -> bool:
    if len(column["fields"]) >= MOST_FIELDS:
        return True
    for field in column["fields"]:
        is_opaque = field["dtype"] in ("object", "exr", schemas.UNREADABLE) or len(field["path"]) > _DEEPEST_PATH
        if is_opaque or ".".join(map(str, field["path"])) == path:
            return True
    return False
