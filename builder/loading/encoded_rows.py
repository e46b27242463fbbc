"""The features of a table, and its rows in the encoded form that `datasets` takes from a builder."""

import contextlib
import enum
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import datasets
import numpy as np
import PIL.Image

from .. import limits
from ..codecs import images, jpeg, pillow, png, registry
from ..codecs.fields import UNREADABLE
from ..errors import DecodeError, LimitError, UsageError, abbreviate
from ..format import arrow_types
from ..read import decoding
from ..read.decoding import OpenFiles
from ..read.rows.columns import Column, Fetch, Location, Member, Row, SharedList
from ..read.rows.row_table import RowTable
from ..shards.shard import DATA_FAULTS
from .features import PoseMember, stored

_JSON_TYPES = {"str": "string", "int": "int64", "float": "float64", "bool": "bool"}
_LIST = getattr(datasets, "List", datasets.Sequence)
_FIXED_TYPES: dict[str, arrow_types.Type] = {
    "key": "string",
    "pose_id": "int64",
    "view": "string",
    "views": ["string"],
    "frames": ["int64"],
    "source": "int64",
    "instance": "int64",
}


class _Form(enum.Enum):
    """How a column reaches `datasets`."""

    BYTES = enum.auto()  # The file, which nobody decodes.
    VALUE = enum.auto()  # A plain Arrow value.
    IMAGE = enum.auto()  # A file that `datasets.Image` opens.
    MEMBER = enum.auto()  # A file that `PoseMember` decodes.


# Before Python 3.12, looking a member up on its enum is too slow for the loop over cells.
_BYTES, _VALUE, _IMAGE = _Form.BYTES, _Form.VALUE, _Form.IMAGE


class _Encoding(NamedTuple):
    name: str
    many: bool
    nested: bool
    form: _Form
    passes_files_on: bool  # The stored file is the value. If not, it is decoded here and its value is encoded.
    has_unreadable_files: bool


class RowEncoder:
    """Gives `features` for a table, and turns each of its located rows into what those features decode."""

    def __init__(self, table: RowTable, images: str, arrays: str, skipping: bool) -> None:
        self._skipping = skipping
        self._has_lists = any(column.many for column in table.columns.values())
        self._encodings: list[_Encoding] = []
        features = {name: _feature(_FIXED_TYPES[name]) for name in table.fixed}
        for name, column in table.columns.items():
            form, feature = _form(name, column, images == "pil" and _fits_pil(table, column), arrays)
            features[name] = _list_of_items(feature, column.nested) if column.many else feature
            # The parts of a concat may differ in what a column is, so each member's own column has the last word.
            is_plain = not (column.inside or column.has_own_decoders or column.computed)
            has_unreadable_files = any(field["dtype"] == UNREADABLE for field in column.fields)
            self._encodings.append(_Encoding(name, column.many, column.nested, form, is_plain, has_unreadable_files))
        self.features = datasets.Features(features)

    def encode(self, location: Location, fetch: Fetch) -> Row:
        """This uses the location up: its cells are replaced in place."""
        if self._has_lists:
            _check_size(location)
        if location.steps:  # Steps, such as a crop, work on values, so those rows are decoded now and encoded again.
            row = decoding.row(location, fetch)
            for encoding in self._encodings:
                cell = row[encoding.name]
                if encoding.nested:
                    row[encoding.name] = [[_of_value(encoding, item) for item in views] for views in cell]
                elif encoding.many:
                    row[encoding.name] = [_of_value(encoding, item) for item in cell]
                else:
                    row[encoding.name] = _of_value(encoding, cell)
            return row
        row = location.row
        files: OpenFiles = {}
        for encoding in self._encodings:
            cell = row[encoding.name]
            if encoding.nested:
                row[encoding.name] = [
                    [self._of_member(encoding, item, fetch, files) for item in views] for views in cell
                ]
            elif encoding.many:
                row[encoding.name] = [self._of_member(encoding, item, fetch, files) for item in cell]
            else:
                row[encoding.name] = self._of_member(encoding, cell, fetch, files)
        return row

    def _of_member(self, encoding: _Encoding, member: Member | None, fetch: Fetch, files: OpenFiles) -> Any:
        if member is None:
            return None
        shard, number, column = member
        form = encoding.form
        if form is _BYTES:
            return fetch(shard, number)
        if form is _VALUE or (not encoding.passes_files_on and (column.inside or column.has_own_decoders)):
            return _of_value(encoding, decoding.value(member, fetch, files))
        data = fetch(shard, number)
        # `datasets` decodes later, where a row can no longer be left out, and where Pillow does not name the member.
        if encoding.has_unreadable_files or (self._skipping and shard.entry is None):
            decoding.parsed(member, decoding.codec_of(member).decode, data)
        path = f"{shard.folder}{shard.name}: {shard.index.names()[number]}"
        if form is _IMAGE:
            return _image(decoding.parsed(member, from_file, data), path)
        if self._skipping and decoding.codec_of(member).is_image:
            decoding.parsed(member, images.check, data)
        return {"bytes": data, "path": path}


def _of_value(encoding: _Encoding, value: Any) -> Any:
    if value is None or encoding.form is _Form.MEMBER:
        return stored(list(value) if type(value) is SharedList and encoding.many else value)
    if encoding.form is _Form.IMAGE:
        return _image(from_pixels(value), f"A {encoding.name}")
    if type(value) is int and not -(1 << 63) <= value < 1 << 63:
        raise UsageError(f"{encoding.name} holds {value}, which Arrow's 64 bits cannot. Load its whole file instead.")
    return _for_arrow(value, encoding.many)


def _image(data: bytes | None, title: str) -> dict[str, Any]:
    if data is None:
        raise UsageError(f"{title} has values that no PIL image can hold. Load with images='numpy'.")
    return {"bytes": data, "path": None}


def _for_arrow(value: Any, in_list: bool) -> Any:
    """A value as Arrow takes it. In a list of dicts, datasets 3 fails on arrays."""
    if isinstance(value, dict):
        return {key: _for_arrow(item, in_list) for key, item in value.items()}
    if not isinstance(value, np.ndarray):
        return value
    # Arrow takes nested lists or arrays of several axes in a column, but not both, and an empty array must be a list.
    if in_list or value.dtype.kind in "US" or not value.size:
        return value.tolist()
    if value.ndim > 1:
        return [_for_arrow(item, in_list) for item in value]
    return value.astype(value.dtype.newbyteorder("="))


def _check_size(location: Location) -> None:
    for name, cell in location.row.items():
        if type(cell) is list:
            size = sum(item.shard.index.sizes[item.number] for item in Location({name: cell}).members())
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
    for field in fields:
        if not fits(field["dtype"], field["min_shape"]):
            return False
        if not fits(field["dtype"], field["max_shape"]):
            return False
    # The first release's schemas call 16-bit colour uint8 and give a TIFF one page, and a tar alone has no schema.
    # So the first file has a say.
    doubtful = {"tif", "tiff", "gif", "webp"}
    if not fields or any(len(field["min_shape"]) == 3 for field in fields):
        doubtful |= {"png", "ppm"}
    if column.decode and not doubtful.isdisjoint(column.codecs):
        with contextlib.suppress(*DATA_FAULTS):
            data = _first_file(table, column.stored)
            return data is None or fits(*images.describe(data))
    return True


def _first_file(table: RowTable, stored_column: str) -> bytes | None:
    """The first file of a column that can be had without scanning a tar."""
    for split in table.sets:
        for shard in split.shards:
            has_offsets = shard.has_index or (shard.entry and not shard.entry.compressed)
            if has_offsets and stored_column in shard.schema:
                return shard.read(next(member for member in shard.index.column(stored_column) if member >= 0))
    return None


def _form(name: str, column: Column, as_pil: bool, arrays: str) -> tuple[_Form, Any]:
    """The form of a column, and the feature of one of its values."""
    of_codecs = "member" if column.inside else registry.feature_of(column.codecs.values())
    if not column.decode or of_codecs == "binary":
        return _Form.BYTES, datasets.Value("binary")
    if as_pil:
        return _Form.IMAGE, datasets.Image()
    if of_codecs in ("string", "int64"):
        return _Form.VALUE, datasets.Value(of_codecs)
    is_json = column.codecs.keys() == {"json"}
    scalar = _scalar_type(column) if column.inside else None
    # In an npz, only text comes as a Python value. A number there is an array, and keeps its dtype.
    if scalar == "str" or (is_json and scalar in _JSON_TYPES):
        return _Form.VALUE, datasets.Value(_JSON_TYPES[scalar])
    if arrays != "arrow":
        return _Form.MEMBER, PoseMember(python_paths="true" if is_json else "[]")
    troubles = [] if column.fields else [arrow_types.Trouble(name, "its types are not known")]
    arrow_type = arrow_types.type_of(name, column.fields, troubles)
    lossy = [trouble for trouble in troubles if trouble.cause not in (arrow_types.PICKLED, arrow_types.BIG_ENDIAN)]
    if lossy:
        raise UsageError(
            f"arrays='arrow' cannot hold {abbreviate(lossy)} exactly. "
            "Leave those out with columns=, or use arrays='numpy'."
        )
    return _Form.VALUE, _feature(arrow_type)


def _scalar_type(column: Column) -> str | None:
    """The type of a column's values, if each is a single one of that type, or None."""
    if any(field["path"] or field["min_shape"] for field in column.fields):
        return None
    types = {field["dtype"] for field in column.fields} - {"null"}
    return types.pop() if len(types) == 1 else None


def _feature(arrow_type: arrow_types.Type) -> Any:
    if isinstance(arrow_type, dict):
        return {key: _feature(inner) for key, inner in arrow_type.items()}
    if isinstance(arrow_type, str):
        return datasets.Value(arrow_type)
    return _list_of(_feature(arrow_type[0]))


def _list_of_items(feature: Any, nested: bool) -> Any:
    """The feature of a column that has an item for each view or frame, or if `nested` for each view of each frame."""
    if isinstance(feature, PoseMember):
        return PoseMember(many=True, nested=nested, python_paths=feature.python_paths)
    return _list_of(_list_of(feature)) if nested else _list_of(feature)


def _list_of(feature: Any) -> Any:
    """In datasets 3, a Sequence of dicts would be turned into a dict of lists."""
    return [feature] if isinstance(feature, dict) else _LIST(feature)


def fits(dtype: str, shape: Sequence[int]) -> bool:
    """Whether a PIL image can hold such an array."""
    if len(shape) == 2:
        return dtype in ("bool", "uint8", "uint16", "int32", "float32")
    return len(shape) == 3 and dtype == "uint8" and 2 <= shape[2] <= 4


def from_file(data: bytes) -> bytes | None:
    """None if no PIL image can hold the file's values."""
    images.check(data)
    if data[:3] == jpeg.START:
        # For any image that has an orientation, `datasets` gives a copy with no format, which it saves without loss.
        return jpeg.marked_upright(data)
    if data[:16] == png.START and png.suits_pillow(data) and not png.is_rotated(data):
        return data
    pixels = images.decode(data)
    if not isinstance(pixels, np.ndarray) or not fits(*pillow.description_of(pixels)):
        return None
    with contextlib.suppress(DecodeError), pillow.opened(data) as image:
        opened = np.asarray(image)
        if opened.dtype == pixels.dtype and np.array_equal(opened, pixels):
            return _lossless(image.copy())  # It keeps its palette and its mode.
    return from_pixels(pixels)


def from_pixels(pixels: Any) -> bytes | None:
    if isinstance(pixels, np.ndarray) and fits(*pillow.description_of(pixels)):
        return _lossless(PIL.Image.fromarray(pixels))
    return None


def _lossless(image: PIL.Image.Image) -> bytes:
    image.info = {key: value for key, value in image.info.items() if key == "transparency"}
    kind = "PNG" if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA") else "TIFF"
    file = io.BytesIO()
    image.save(file, kind, compress_level=1)
    return file.getvalue()
