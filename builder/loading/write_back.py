"""Rebuilding decoded values after `datasets` has passed them through Arrow.

A cached `map` writes the values that its function looked at back through Arrow, without asking the feature to encode
them. Arrow forgets whether a list was an array, which numbers were integers and which keys were absent. So the feature
notes what kinds of value it hands out, and that tells how to undo the conversion, or that it cannot be undone.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ..codecs.fields import Path
from ..errors import UsageError

_MOST_PATHS = 10_000
_NULL = "null"
_WHOLE_FLOAT = "whole float"
_LOSSY = "lossy"  # The kind of a value that cannot be rebuilt.
_PLAIN = {type(None): _NULL, bool: "bool", int: "int", str: "str", bytes: "bytes"}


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
