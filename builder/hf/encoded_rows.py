"""The features of a table, and its rows in the encoded form that `datasets` takes from a builder."""

import contextlib
from collections.abc import Callable
from typing import Any

import datasets
import numpy as np

from .. import limits
from ..codecs import images, registry
from ..codecs.fields import UNREADABLE
from ..errors import LimitError, UsageError, abbreviate
from ..format import arrow_types
from ..read import decoding
from ..read.decoding import OpenFiles
from ..rows.columns import Column
from ..rows.locations import Fetch
from ..rows.row_table import Location, Member, Row, RowTable
from ..shards.shard import DATA_FAULTS
from . import pil_images
from .features import PoseMember, stored

_PLAIN = {"str": "string", "int": "int64", "float": "float64", "bool": "bool"}
_LIST = getattr(datasets, "List", datasets.Sequence)
_FIXED = {
    "key": "string",
    "pose_id": "int64",
    "view": "string",
    "views": ["string"],
    "frames": ["int64"],
    "source": "int64",
}


class RowEncoder:
    """Each column has a form: "bytes", "value" (a plain Arrow value), "image" (datasets.Image) or "member"."""

    def __init__(self, table: RowTable, images: str, arrays: str, skipping: bool) -> None:
        self._columns, self._skipping = table.columns, skipping
        self._forms: dict[str, str] = {}
        self._has_lists = any(column.many for column in table.columns.values())
        self._suspect = {
            name
            for name, column in table.columns.items()
            if any(field["dtype"] == UNREADABLE for field in column.fields)
        }
        features = {name: _feature(_FIXED.get(name, "int64")) for name in table.fixed}
        for name, column in table.columns.items():
            as_pil = images == "pil" and _fits_pil(table, column)
            self._forms[name], feature = _form(name, column, as_pil, arrays)
            if column.many:
                feature = (
                    PoseMember(True, True, feature.python_paths)
                    if isinstance(feature, PoseMember)
                    else _list_of(feature)
                )
            features[name] = feature
        self.features = datasets.Features(features)

    def encode(self, location: Location, fetch: Fetch) -> Row:
        if self._has_lists:
            _check_size(location)
        # Steps, such as a crop, work on values, so those rows are decoded now and encoded again.
        row = decoding.row(location, fetch) if location.steps else dict(location.row)
        cell: Callable[..., Any] = self._value if location.steps else self._member
        files: OpenFiles = {}
        for name, column in self._columns.items():
            if column.many:
                row[name] = [cell(name, each, fetch, files) for each in row[name]]
            else:
                row[name] = cell(name, row[name], fetch, files)
        return row

    def _value(self, name: str, value: Any, *_: object) -> Any:
        form = self._forms[name]
        if value is None or form == "member":
            return stored(value)
        if form == "image":
            return _image(pil_images.from_pixels(value), f"A {name}")
        if type(value) is int and not -(1 << 63) <= value < 1 << 63:
            raise UsageError(f"{name} holds {value}, which Arrow's 64 bits cannot. Load its whole file instead.")
        return _native(value, self._columns[name].many)

    def _member(self, name: str, member: Member | None, fetch: Fetch, files: OpenFiles) -> Any:
        if member is None:
            return None
        form, (shard, number, column) = self._forms[name], member
        if form == "bytes":
            return fetch(shard, number)
        if form == "value" or column.inside or column.has_own_decoders:
            return self._value(name, decoding.value(member, fetch, files))
        data, codec = fetch(shard, number), decoding.codec_of(member)
        # `datasets` decodes later, where a row can no longer be left out, and where Pillow does not name the member.
        if name in self._suspect or (self._skipping and shard.entry is None):
            decoding.parsed(member, codec.decode, data)
        path = f"{shard.folder}{shard.name}: {shard.index.names()[number]}"
        if form == "image":
            return _image(decoding.parsed(member, pil_images.from_file, data), path)
        if self._skipping and codec.feature == "image":
            decoding.parsed(member, images.check, data)
        return {"bytes": data, "path": path}


def _image(data: bytes | None, title: str) -> dict[str, Any]:
    if data is None:
        raise UsageError(f"{title} has values that no PIL image can hold. Load with images='numpy'.")
    return {"bytes": data, "path": None}


def _check_size(location: Location) -> None:
    for name, cell in location.row.items():
        if type(cell) is list:
            size = sum(each.shard.index.sizes[each.number] for each in cell if type(each) is Member)
            if size > limits.MEMBER_BYTES:
                raise LimitError(
                    f"{location.row['key']} has {size:,} bytes of {name}, and Arrow holds {limits.MEMBER_BYTES:,} "
                    "in one column of a row. Read it with rows='view', with fewer views=, or with ShardReader."
                )


def _fits_pil(table: RowTable, column: Column) -> bool:
    """Whether a column holds images, and PIL can hold their values."""
    if column.inside or column.has_own_decoders or registry.feature_of(column.codecs.values()) != "image":
        return False
    fields = [field for field in column.fields if field["dtype"] != UNREADABLE]
    if not all(pil_images.fits(each["dtype"], each[end]) for each in fields for end in ("min_shape", "max_shape")):
        return False
    # The first release's schemas call 16-bit colour uint8 and give a TIFF one page, and a tar alone has no schema.
    # So the first file has a say.
    doubtful = {"tif", "tiff", "gif", "webp"}
    doubtful |= {"png", "ppm"} if not fields or any(len(field["min_shape"]) == 3 for field in fields) else set()
    shards = (
        shard for each in table.sets for shard in each.opened.shards if column.decode and doubtful & {*column.codecs}
    )
    with contextlib.suppress(*DATA_FAULTS):
        for shard in shards:
            if (shard.has_index or (shard.entry and not shard.entry.compressed)) and column.stored in shard.schema:
                first = next(member for member in shard.index.column(column.stored) if member >= 0)
                return pil_images.fits(*images.describe(shard.read(first)))
    return True


def _form(name: str, column: Column, as_pil: bool, arrays: str) -> tuple[str, Any]:
    whole = "member" if column.inside else registry.feature_of(column.codecs.values())
    if not column.decode or whole == "binary":
        return "bytes", datasets.Value("binary")
    if as_pil:
        return "image", datasets.Image()
    if whole in ("string", "int64"):
        return "value", datasets.Value(whole)
    is_json = column.codecs.keys() == {"json"}
    # In an npz, only text comes as a Python value. A number there is an array, and keeps its dtype.
    kinds = {(field["dtype"], *field["path"], *field["min_shape"]) for field in column.fields} - {("null",)}
    if (
        column.inside
        and len(kinds) == 1
        and len(kind := kinds.pop()) == 1
        and kind[0] in (_PLAIN if is_json else ["str"])
    ):
        return "value", datasets.Value(_PLAIN[kind[0]])
    if arrays != "arrow":
        return "member", PoseMember(python_paths="true" if is_json else "[]")
    troubles = [] if column.fields else [arrow_types.Trouble(name, "its types are not known")]
    arrow_type = arrow_types.type_of(name, column.fields, troubles)
    if lossy := [each for each in troubles if each.cause not in (arrow_types.PICKLED, arrow_types.BIG_ENDIAN)]:
        raise UsageError(
            f"arrays='arrow' cannot hold {abbreviate(lossy)} exactly. "
            "Leave those out with columns=, or use arrays='numpy'."
        )
    return "value", _feature(arrow_type)


def _feature(kind: arrow_types.Type) -> Any:
    if isinstance(kind, dict):
        return {key: _feature(inner) for key, inner in kind.items()}
    return datasets.Value(kind) if isinstance(kind, str) else _list_of(_feature(kind[0]))


def _list_of(feature: Any) -> Any:
    """In datasets 3, a Sequence of dicts would be turned into a dict of lists."""
    return [feature] if isinstance(feature, dict) else _LIST(feature)


def _native(value: Any, in_list: bool) -> Any:
    """A value as Arrow takes it. In a list of dicts, datasets 3 fails on arrays."""
    if isinstance(value, dict):
        return {key: _native(item, in_list) for key, item in value.items()}
    if isinstance(value, np.ndarray):
        return (
            value.tolist()
            if in_list or value.dtype.kind in "US" or not value.size
            else value.astype(value.dtype.newbyteorder("="))
        )
    return value
