"""`PoseMember`: the `datasets` feature that keeps a file as its bytes, and so every dtype, shape and bit."""

import json
import warnings
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from datasets.features.features import register_feature

from ..codecs import npy, npz, registry
from ..codecs.fields import Path
from ..errors import ShardError, UsageError
from ..shards.shard import undecodable

_STORAGE = pa.struct({"bytes": pa.large_binary(), "path": pa.string()})
_WOULD_CHANGE = (
    "`datasets` would write a decoded column back through Arrow, which would change some of its values. Give `map` "
    "that column with input_columns=[...], and choose or rename columns with columns= when you load."
)


def stored(value: Any) -> dict[str, Any] | None:
    """The storage from which `decode_example` gives this value back."""
    if value is None or _is_stored(value):
        return value
    if type(value) is dict and all(
        type(key) is str and isinstance(item, (np.ndarray, np.generic)) for key, item in value.items()
    ):
        return {"bytes": npz.dumps({key: np.asarray(item) for key, item in value.items()}), "path": "value.npz"}
    return {"bytes": npy.dumps(npy.as_array(value)), "path": "value.npy"}


def _is_stored(value: Any) -> bool:
    return type(value) is dict and value.keys() == {"bytes", "path"} and type(value["bytes"]) is bytes


@dataclass
class PoseMember:
    """A file, decoded by its extension when a row is read. With `many`, a list of them: one for each view of a pose.

    A cached `map` writes the values that its function looked at back through Arrow, without asking the feature to
    encode them. `python_paths` lets `cast_storage` rebuild them: it lists, as JSON, the paths of the values that are
    no arrays, or is "true" if none is. It is None if Arrow would change some value of this column.
    """

    many: bool = False
    decode: bool = True
    python_paths: str | None = field(default="[]", repr=False, compare=False)
    id: str | None = field(default=None, repr=False)
    dtype: ClassVar[str] = "dict"
    _type: str = field(default="PoseMember", init=False, repr=False)

    def __call__(self) -> pa.DataType:
        return pa.list_(_STORAGE) if self.many else _STORAGE

    def encode_example(self, value: Any) -> Any:
        return list(map(stored, value)) if self.many else stored(value)

    def decode_example(self, value: Any, token_per_repo_id: Any = None) -> Any:
        return list(map(_decoded, value)) if self.many else _decoded(value)

    def cast_storage(self, storage: pa.Array) -> pa.Array:
        """A TypeError tells `datasets` that the column now holds something else, for which it finds a type itself."""
        if self.many and not pa.types.is_null(storage.type) and not pa.types.is_list(storage.type):
            raise TypeError(f"{storage.type} is no list")
        kind = storage.type.value_type if self.many and pa.types.is_list(storage.type) else storage.type
        if pa.types.is_null(kind) or (pa.types.is_struct(kind) and {each.name for each in kind} == {"bytes", "path"}):
            return storage if storage.type == self() else pa.array(storage.to_pylist(), self())
        if self.python_paths is None:
            raise UsageError(_WOULD_CHANGE)
        paths = json.loads(self.python_paths)
        python = None if paths is True else {tuple(path) for path in paths}
        if self.many:
            rows = [[stored(_rebuilt(item, (), python)) for item in row] if row.is_valid else None for row in storage]
            return pa.array(rows, self())
        return pa.array([stored(_rebuilt(row, (), python)) for row in storage], self())


def _decoded(value: Any) -> Any:
    if not _is_stored(value):
        return value
    try:
        return registry.codec_for(value["path"].rpartition(".")[2].lower()).decode(value["bytes"])
    except ShardError as error:
        raise undecodable(value["path"], error) from None


def _rebuilt(scalar: pa.Scalar, path: Path, python: set[Path] | None) -> Any:
    """Arrow gives every row all the keys of the column, so a key that is null was not there."""
    if python is None or not scalar.is_valid:
        return scalar.as_py()
    if pa.types.is_struct(scalar.type):
        return {key: _rebuilt(item, (*path, key), python) for key, item in scalar.items() if item.is_valid}
    if path in python:
        is_list = pa.types.is_list(scalar.type)
        return [_rebuilt(item, (*path, None), python) for item in scalar] if is_list else scalar.as_py()
    values, shape = pa.array([scalar], scalar.type), list[int]()
    while pa.types.is_list(values.type):
        lengths = np.unique(values.value_lengths())
        if len(lengths) != 1 or values.null_count:
            raise TypeError("the lists make no array")
        values, shape = values.flatten(), [*shape, int(lengths[0])]
    if pa.types.is_null(values.type) and not len(values):
        raise UsageError(_WOULD_CHANGE)  # An empty array has lost its shape and its dtype.
    if pa.types.is_string(values.type):
        return np.array(values.to_pylist()).reshape(shape) if shape else scalar.as_py()
    if values.null_count or not pa.types.is_primitive(values.type):
        raise TypeError(f"{values.type} makes no array")
    return values.to_numpy(zero_copy_only=False).reshape(shape)


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # It says that it is experimental.
    register_feature(PoseMember, "PoseMember")
