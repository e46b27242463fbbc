"""`PoseMember`: the `datasets` feature that keeps a file as its bytes, and so every dtype, shape and bit."""

import copy
import sys
import threading
import warnings
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from datasets.features.features import register_feature

from ..codecs import npy, npz, registry
from ..errors import ShardError
from ..shards.shard import undecodable
from .write_back import Kinds

_STORAGE = pa.struct({"bytes": pa.large_binary(), "path": pa.string()})
_trials = threading.local()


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
        self._kinds, self._has_written = Kinds(), False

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
        if _is_trial(value):
            return None
        return list(map(self._decoded, value)) if self.many else self._decoded(value)

    def _decoded(self, value: Any) -> Any:
        if _is_stored(value):
            try:
                value = registry.codec_for(value["path"].rpartition(".")[2].lower()).decode(value["bytes"])
            except ShardError as error:
                raise undecodable(value["path"], error) from None
        self._kinds.note(value)
        return value

    def cast_storage(self, storage: pa.Array) -> pa.Array:
        """A TypeError tells `datasets` that the column now holds something else, for which it finds a type itself."""
        if self.many and not pa.types.is_null(storage.type) and not pa.types.is_list(storage.type):
            raise TypeError(f"{storage.type} is no list")
        kind = storage.type.value_type if self.many and pa.types.is_list(storage.type) else storage.type
        if pa.types.is_null(kind) or (pa.types.is_struct(kind) and {each.name for each in kind} == {"bytes", "path"}):
            return storage if storage.type == self() else pa.array(storage.to_pylist(), self())
        self._has_written = True
        rebuilt = self._kinds.rebuilder(self.python_paths not in ("[]", None)).value
        if self.many:
            return pa.array(
                [[stored(rebuilt(item)) for item in row] if row.is_valid else None for row in storage], self()
            )
        return pa.array([stored(rebuilt(row)) for row in storage], self())


def _is_trial(value: Any) -> bool:
    """Whether `datasets` only asks if a list, as `batch` makes them, needs decoding.

    It decodes the first item and tests `decoded != item`, which no array can answer. Then it decodes that item again.
    """
    caller = sys._getframe(3)
    if caller.f_code.co_name != "decode_nested_example" or caller.f_locals.get("first_elmt") is not value:
        return False
    _trials.last = None if getattr(_trials, "last", None) is value else value
    return _trials.last is value


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # It says that it is experimental.
    register_feature(PoseMember, "PoseMember")
