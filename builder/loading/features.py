"""`PoseMember`: the `datasets` feature that keeps a file as its bytes, and so every dtype, shape and bit."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from datasets.features.features import register_feature

from ..codecs import npy, npz, registry
from ..codecs.fields import Path
from ..errors import ShardError, UsageError
from ..shards.shard import undecodable
from .datasets_internals import is_trial_decoding

_STORAGE = pa.struct({"bytes": pa.large_binary(), "path": pa.string()})

_MOST_PATHS = 10_000
_NULL = "null"
_WHOLE_FLOAT = "whole float"
_LOSSY = "lossy"  # The kind of a value that cannot be rebuilt.
_PLAIN = {type(None): _NULL, bool: "bool", int: "int", str: "str", bytes: "bytes"}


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

    With `nested` too, there is such a list for each frame of a clip.

    `python_paths` matters only where `map` fills the column without reading it: unless it is "[]" or None, lists stay
    lists and do not become arrays. Saved datasets name these fields.
    """

    many: bool = False
    decode: bool = True
    python_paths: str | None = field(default="[]", repr=False, compare=False)
    id: str | None = field(default=None, repr=False)
    nested: bool = field(default=False, repr=False)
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
        if self.nested:
            return pa.list_(pa.list_(_STORAGE))
        return pa.list_(_STORAGE) if self.many else _STORAGE

    def _each(self, function: Callable[[Any], Any], value: Any) -> Any:
        if self.nested:
            return [list(map(function, views)) for views in value]
        return list(map(function, value)) if self.many else function(value)

    def encode_example(self, value: Any) -> Any:
        return self._each(stored, value)

    def decode_example(self, value: Any, token_per_repo_id: Any = None) -> Any:
        if is_trial_decoding(value):
            return None
        return self._each(self._decoded, value)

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
        if self.nested and pa.types.is_list(item_type):
            item_type = item_type.value_type
        elif self.nested and not pa.types.is_null(item_type):
            raise TypeError(f"{storage.type} is no list of lists")
        holds_files = pa.types.is_struct(item_type) and {key.name for key in item_type} == {"bytes", "path"}
        if holds_files or pa.types.is_null(item_type):
            return storage if storage.type == self() else pa.array(storage.to_pylist(), self())

        # `map` has written decoded values back through Arrow.
        self._has_written = True
        rebuilder = self._kinds.rebuilder(keeps_lists=self.python_paths not in ("[]", None))

        def encoded(scalar: pa.Scalar) -> Any:
            return stored(rebuilder.value(scalar))

        if self.many:
            return pa.array([self._each(encoded, row) if row.is_valid else None for row in storage], self())
        return pa.array(list(map(encoded, storage)), self())


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # It says that it is experimental.
    register_feature(PoseMember, "PoseMember")


class _Array(NamedTuple):
    """The kind of an array or of a numpy scalar."""

    dtype: str
    rank: int | None  # None for a scalar.


class Kinds:
    """For each path, what has been there: the name of a Python type, the set of a dict's keys, or an `_Array`."""

    def __init__(self) -> None:
        self._seen: dict[Path, set[Any]] = {}
        self._last_form: object = None  # A value that is built like the last one has nothing new.

    def __reduce__(self) -> Any:
        return Kinds, ()  # What was read must not change a dataset's fingerprint.

    def note_npz(self, value: dict[str, Any], layout: object) -> None:
        """Files with one layout have the same keys, dtypes and shapes."""
        if layout is not self._last_form:
            self._note(value, (), set())
            has_text_arrays = any(isinstance(item, np.ndarray) and item.dtype.kind == "U" for item in value.values())
            self._last_form = None if has_text_arrays else layout  # The kind of those depends on their content.

    def note(self, value: Any) -> None:
        try:
            form = [(key, type(item), item.dtype, item.shape) for key, item in value.items()]
        except AttributeError:  # It is no dict of arrays.
            form = []
        if not form or form != self._last_form:
            self._note(value, (), set())
            has_only_numbers = all(dtype.kind in "biuf" for _, _, dtype, _ in form)
            self._last_form = form if has_only_numbers else None

    def _note(self, value: Any, path: Path, entered: set[tuple[int, Path]]) -> None:
        if len(self._seen) > _MOST_PATHS:
            self._seen[()].add(_LOSSY)
            return
        kinds = self._seen.setdefault(path, set())
        if type(value) is not dict and type(value) is not list:
            kinds.add(_kind(value))
            return
        if (id(value), path) in entered:  # A pickle can hold one list many times over.
            return
        entered.add((id(value), path))
        if type(value) is list:
            kinds.add("list")
            inner = (*path, None)
            for item in value:
                self._note(item, inner, entered)
        elif isinstance(value, dict) and all(type(key) is str for key in value) and len(kinds) < _MOST_PATHS:
            kinds.add(frozenset(value))
            for key, item in value.items():
                self._note(item, (*path, key), entered)
        else:
            kinds.add(_LOSSY)

    def rebuilder(self, keeps_lists: bool) -> "Rebuilder":
        """`keeps_lists` says whether lists stay lists and do not become arrays, in case no value was handed out."""
        seen = {path: set(kinds) for path, kinds in list(self._seen.items())}
        if seen:
            keeps_lists = not any(type(kind) is _Array for kinds in seen.values() for kind in kinds)
        return Rebuilder(seen, keeps_lists)


def _kind(value: Any) -> Any:
    if type(value) is float:
        return _WHOLE_FLOAT if value.is_integer() else "float"
    if not isinstance(value, (np.ndarray, np.generic)):
        return _PLAIN.get(type(value), _LOSSY)
    dtype = value.dtype
    if dtype.kind == "U" and value.ndim and value.size and np.array(value.tolist()).dtype == dtype:
        return _Array("U", value.ndim)
    if dtype.kind not in "biuf" or dtype.itemsize > 8 or not dtype.isnative or 0 in value.shape[:-1]:
        return _LOSSY
    return _Array(dtype.str, value.ndim if isinstance(value, np.ndarray) else None)


class Rebuilder:
    """Turns Arrow's values back into those that were handed out."""

    def __init__(self, seen: dict[Path, set[Any]], keeps_lists: bool) -> None:
        self._seen = seen
        self._keeps_lists = keeps_lists
        self._single_kinds: dict[Path, Any] = {}

    def _held_none(self, path: Path) -> bool:
        return _NULL in self._seen.get(path, ())

    def _single_kind(self, path: Path) -> Any:
        """The one kind that a path has, or None if nothing was there."""
        kinds = self._seen.get(path, set()) - {_NULL}
        if not kinds:
            return None
        if all(type(kind) is frozenset for kind in kinds):
            # Arrow gives each dict all the keys, so a None could have been a None or an absent key.
            sometimes_absent = frozenset.union(*kinds) - frozenset.intersection(*kinds)
            return _LOSSY if any(self._held_none((*path, key)) for key in sometimes_absent) else "dict"
        if kinds == {"int", "float"}:
            return "number"  # A mix in which every whole number was an integer.
        kinds = {"float" if kind == _WHOLE_FLOAT else kind for kind in kinds}
        return kinds.pop() if len(kinds) == 1 else _LOSSY

    def value(self, scalar: pa.Scalar, path: Path = ()) -> Any:
        if not scalar.is_valid:
            return None
        if path not in self._single_kinds:
            self._single_kinds[path] = self._single_kind(path)
        kind = self._single_kinds[path]
        if kind == _LOSSY:
            raise _refusal(path)
        if pa.types.is_struct(scalar.type):
            kept = {key: item for key, item in scalar.items() if item.is_valid or self._held_none((*path, key))}
            return {key: self.value(item, (*path, key)) for key, item in kept.items()}
        was_array = type(kind) is _Array
        if was_array or (kind in (None, "dict") and not self._keeps_lists):
            array = _array(scalar)
            if array is not None:
                return array[()] if was_array and kind.rank is None else array
        if pa.types.is_list(scalar.type):
            inner = (*path, None) if kind == "list" else path  # A list where there was none is a batch of such values.
            return [self.value(item, inner) for item in scalar]
        value = scalar.as_py()
        return int(value) if kind == "number" and type(value) is float and value.is_integer() else value


def _refusal(path: Path) -> UsageError:
    dotted = "".join("[]" if key is None else f".{key}" for key in path)
    where = f" at {dotted}" if path else ""
    return UsageError(
        f"`datasets` would write a decoded column back through Arrow, which would change its values{where}. Give `map` "
        "that column with input_columns=[...], and choose or rename columns with columns= when you load."
    )


def _array(scalar: pa.Scalar) -> np.ndarray | None:
    """None for a single text, and for lists that make no array."""
    values = pa.array([scalar], scalar.type)
    shape: list[int] = []
    while pa.types.is_list(values.type):
        if values.null_count:
            return None
        lengths = np.unique(values.value_lengths())
        if len(lengths) != 1:
            return None
        shape.append(int(lengths[0]))
        values = values.flatten()
    if values.null_count or pa.types.is_null(values.type):
        return None
    if pa.types.is_string(values.type) and shape:
        return np.array(values.to_pylist()).reshape(shape)
    if pa.types.is_primitive(values.type):
        return values.to_numpy(zero_copy_only=False).reshape(shape)
    return None
