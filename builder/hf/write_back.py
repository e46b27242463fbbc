"""Rebuilding decoded values after `datasets` has passed them through Arrow.

A cached `map` writes the values that its function looked at back through Arrow, without asking the feature to encode
them. Arrow forgets whether a list was an array, which numbers were integers and which keys were absent. So the feature
notes what kinds of value it hands out, and that tells how to undo the conversion, or that it cannot be undone.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from ..codecs.fields import Path
from ..errors import UsageError

_MOST_PATHS = 10_000
_NULL, _WHOLE_FLOAT, _CHANGES = "null", "whole float", "changes"
_PLAIN = {type(None): _NULL, bool: "bool", int: "int", str: "str", bytes: "bytes"}


class Kinds:
    """For each path, what has been there: the name of a Python type, a dict's keys, or an array's dtype and rank."""

    def __init__(self) -> None:
        self._seen: dict[Path, set[Any]] = {}
        self._last: Any = None

    def __reduce__(self) -> Any:
        return Kinds, ()  # What was read must not change a dataset's fingerprint.

    def note(self, value: Any) -> None:
        """An npz of numbers that is built like the last one has nothing new."""
        try:
            form = [(key, type(item), item.dtype, item.shape) for key, item in value.items()]
        except AttributeError:
            form = []
        if not form or form != self._last:
            self._last = form if all(each[2].kind in "biuf" for each in form) else None
            self._note(value, (), None)

    def _note(self, value: Any, path: Path, entered: set[tuple[int, Path]] | None) -> None:
        if len(self._seen) > _MOST_PATHS:
            self._seen[()].add(_CHANGES)
            return
        kinds = self._seen.setdefault(path, set())
        if type(value) is not dict and type(value) is not list:
            kinds.add(_kind(value))
            return
        entered = set() if entered is None else entered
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
            kinds.add(_CHANGES)

    def rebuilder(self, python: bool) -> "Rebuilder":
        """`python` says whether lists stay lists, in case no value was handed out."""
        seen = {path: set(kinds) for path, kinds in list(self._seen.items())}
        has_arrays = any(type(kind) is tuple for kinds in seen.values() for kind in kinds)
        return Rebuilder(seen, not has_arrays if seen else python)


def _kind(value: Any) -> Any:
    if type(value) is float:
        return _WHOLE_FLOAT if value.is_integer() else "float"
    if not isinstance(value, (np.ndarray, np.generic)):
        return _PLAIN.get(type(value), _CHANGES)
    dtype = value.dtype
    if dtype.kind == "U" and value.ndim and value.size and np.array(value.tolist()).dtype == dtype:
        return "U", value.ndim
    if dtype.kind not in "biuf" or dtype.itemsize > 8 or not dtype.isnative or 0 in value.shape[:-1]:
        return _CHANGES
    return dtype.str, value.ndim if isinstance(value, np.ndarray) else None


class Rebuilder:
    def __init__(self, seen: dict[Path, set[Any]], python: bool) -> None:
        self._seen, self._python = seen, python
        self._forms: dict[Path, Any] = {}

    def _form(self, path: Path) -> Any:
        """The one kind that a path has. "number" is a mix in which every whole number was an integer."""
        if path not in self._forms:
            kinds = self._seen.get(path, set()) - {_NULL}
            if kinds and all(type(kind) is frozenset for kind in kinds):
                # Arrow gives each dict all the keys, so a None could have been a None or an absent key.
                absent = frozenset.union(*kinds) - frozenset.intersection(*kinds)
                kinds = {_CHANGES if any(_NULL in self._seen.get((*path, key), ()) for key in absent) else "dict"}
            kinds = {"number"} if kinds == {"int", "float"} else {"float" if k == _WHOLE_FLOAT else k for k in kinds}
            self._forms[path] = _CHANGES if len(kinds) > 1 else next(iter(kinds), None)
        return self._forms[path]

    def value(self, scalar: pa.Scalar, path: Path = ()) -> Any:
        if not scalar.is_valid:
            return None
        if (form := self._form(path)) == _CHANGES:
            where = "".join("[]" if key is None else f".{key}" for key in path)
            raise UsageError(
                "`datasets` would write a decoded column back through Arrow, which would change its values"
                f"{where and ' at '}{where}. Give `map` that column with input_columns=[...], and choose or rename "
                "columns with columns= when you load."
            )
        if pa.types.is_struct(scalar.type):
            return {
                key: self.value(item, (*path, key))
                for key, item in scalar.items()
                if item.is_valid or _NULL in self._seen.get((*path, key), ())
            }
        wants_array = type(form) is tuple or (form in (None, "dict") and not self._python)
        if wants_array and (array := _array(scalar)) is not None:
            return array[()] if type(form) is tuple and form[1] is None else array
        if pa.types.is_list(scalar.type):
            # A list where there was none is a batch of what was there.
            return [self.value(item, (*path, None) if form == "list" else path) for item in scalar]
        value = scalar.as_py()
        return int(value) if form == "number" and type(value) is float and value.is_integer() else value


def _array(scalar: pa.Scalar) -> np.ndarray | None:
    """None for text, and for lists that make no array."""
    values, shape = pa.array([scalar], scalar.type), list[int]()
    while pa.types.is_list(values.type):
        if values.null_count or len(lengths := np.unique(values.value_lengths())) != 1:
            return None
        values, shape = values.flatten(), [*shape, int(lengths[0])]
    if values.null_count or pa.types.is_null(values.type):
        return None
    if pa.types.is_string(values.type):
        return np.array(values.to_pylist()).reshape(shape) if shape else None
    return values.to_numpy(zero_copy_only=False).reshape(shape) if pa.types.is_primitive(values.type) else None
