"""`PoseMember`: the `datasets` feature that keeps a file as its bytes, and so every dtype, shape and bit."""

import copy
import warnings
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from datasets.features.features import register_feature

from ..codecs import npy, npz, registry
from ..errors import ShardError
from ..shards.shard import undecodable
from .datasets_internals import is_trial_decoding
from .write_back import Kinds

_STORAGE = pa.struct({"bytes": pa.large_binary(), "path": pa.string()})


def stored(value: Any) -> dict[str, Any] | None:
    """The storage from which `decode_example` gives this value back."""
    if value is None or _is_stored(value):
        return value
    if _is_dict_of_arrays(value):
        return {"bytes": npz.dumps({key: np.asarray(item) for key, item in value.items()}), "path": "value.npz"}
    return {"bytes": npy.dumps(npy.as_array(value)), "path": "value.npy"}


def _is_dict_of_arrays(value: Any) -> bool:
    if type(value) is not dict:
        return False
    return all(type(key) is str and isinstance(item, (np.ndarray, np.generic)) for key, item in value.items())


def _is_stored(value: Any) -> bool:
    return type(value) is dict and len(value) == 2 and type(value.get("bytes")) is bytes and "path" in value


@dataclass
class PoseMember:
    """A file, decoded by its extension when a row is read. With `many`, a list of them: one for each view of a pose.

    `python_paths` matters only where `map` fills the column without reading it: unless it is "[]" or None, lists stay
    lists and do not become arrays. Saved datasets name these fields.
    """

    many: bool = False
    decode: bool = True
    python_paths: str | None = field(default="[]", repr=False, compare=False)
    id: str | None = field(default=None, repr=False)
    dtype: ClassVar[str] = "dict"
    _type: str = field(default="PoseMember", init=False, repr=False)

    def __post_init__(self) -> None:
        self._kinds = Kinds()
        self._has_written = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "PoseMember":
        """`map` decodes with one copy and writes with another. The result's copy starts afresh: its values are new."""
        twin = copy.copy(self)
        if self._has_written:
            twin.__post_init__()
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_has_written": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__post_init__()  # For a pickle of the first release.
        vars(self).update(state)

    def flatten(self) -> "PoseMember":
        return self

    def __call__(self) -> pa.DataType:
        return pa.list_(_STORAGE) if self.many else _STORAGE

    def encode_example(self, value: Any) -> Any:
        return list(map(stored, value)) if self.many else stored(value)

    def decode_example(self, value: Any, token_per_repo_id: Any = None) -> Any:
        if is_trial_decoding(value):
            return None
        return list(map(self._decoded, value)) if self.many else self._decoded(value)

    def _decoded(self, value: Any) -> Any:
        if _is_stored(value):
            data, path = value["bytes"], value["path"]
            layout = npz.layout_of(data) if path.endswith(".npz") else None
            try:
                if layout:
                    value = layout.values(data)
                    self._kinds.note_npz(value, layout)
                    return value
                value = registry.codec_for(path.rpartition(".")[2].lower()).decode(data)
            except ShardError as error:
                raise undecodable(path, error) from None
        self._kinds.note(value)
        return value

    def cast_storage(self, storage: pa.Array) -> pa.Array:
        """A TypeError tells `datasets` that the column now holds something else, for which it finds a type itself."""
        item_type = storage.type
        if self.many and pa.types.is_list(storage.type):
            item_type = storage.type.value_type
        elif self.many and not pa.types.is_null(storage.type):
            raise TypeError(f"{storage.type} is no list")
        holds_files = pa.types.is_struct(item_type) and {key.name for key in item_type} == {"bytes", "path"}
        if holds_files or pa.types.is_null(item_type):
            return storage if storage.type == self() else pa.array(storage.to_pylist(), self())

        # `map` has written decoded values back through Arrow.
        self._has_written = True
        rebuilder = self._kinds.rebuilder(keeps_lists=self.python_paths not in ("[]", None))

        def encoded(scalar: pa.Scalar) -> Any:
            return stored(rebuilder.value(scalar))

        if self.many:
            return pa.array([list(map(encoded, row)) if row.is_valid else None for row in storage], self())
        return pa.array(list(map(encoded, storage)), self())


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # It says that it is experimental.
    register_feature(PoseMember, "PoseMember")
