"""What the schema says of a file: the path, dtype and shape of each value in it."""

from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np

from . import npy, npz

Path = tuple[str | None, ...]  # The keys that lead to a value. None stands for the items of a list.
Field = tuple[Path, str, tuple[int, ...]]
Fields = tuple[Field, ...]
Picker = Callable[[str], Any]  # Gives the value at a dotted path inside one file, or None.

PICKLE, UNREADABLE = "pickle", "unreadable"
MOST_FIELDS = 1000  # Keys that differ in every sample must not grow the manifest without end.

_known_npz: dict[object, Fields] = {}


def of_npz(data: bytes) -> Fields:
    layout = npz.layout_of(data)
    if known := _known_npz.get(layout):
        return known
    fields: list[Field] = [((), "dict", ())]
    files = npz.bodies(data)
    pickled = {key for key, body in files.items() if body[:6] == npy.MAGIC and npy.header(body).dtype.hasobject}
    values = npz.decoded(files)[0] if pickled else {}
    for key, body in files.items():
        if key in pickled:
            fields += [((key,), PICKLE, ()), *_describe_value(values[key], (key,), {})]
        else:
            fields += _describe_npy(body, (key,)) if body[:6] == npy.MAGIC else [((key,), "bytes", ())]
    if layout is not None:
        if len(_known_npz) > 256:
            _known_npz.clear()
        _known_npz[layout] = tuple(fields)
    return tuple(fields)


def _describe_npy(data: npy.Buffer, path: Path) -> Iterator[Field]:
    header = npy.header(data)
    if header.dtype.hasobject:
        yield path, PICKLE, ()
        yield from _describe_value(npy.loads(data), path, {})
    else:
        yield path, _dtype_name(header.dtype), header.shape


def _dtype_name(dtype: np.dtype) -> str:
    return "str" if dtype.kind == "U" else str(dtype)


def _describe_value(
    value: Any, path: Path, fields: dict[Field, None], seen: set[int] | None = None
) -> dict[Field, None]:
    seen = set() if seen is None else seen
    if isinstance(value, (np.ndarray, np.generic)):
        fields[path, _dtype_name(value.dtype), value.shape] = None
        return fields
    plain = not isinstance(value, dict) or all(isinstance(key, str) for key in value)
    fields[path, ("null" if value is None else type(value).__name__) if plain else "object", ()] = None
    # A pickle can hold one list many times over, so each is entered once for each path.
    if plain and isinstance(value, (dict, list)) and len(path) < 32 and (mark := hash((id(value), path))) not in seen:
        seen.add(mark)
        if isinstance(value, list) and {int, float}.issuperset(kinds := dict.fromkeys(map(type, value))):
            value = [kind() for kind in kinds]  # One number stands for all of its type.
        for key, item in value.items() if isinstance(value, dict) else ((None, item) for item in value):
            if len(fields) >= MOST_FIELDS:
                break
            _describe_value(item, (*path, key), fields, seen)
    return fields


def of_npy(data: bytes) -> Fields:
    return tuple(_describe_npy(data, ()))


def of_value(value: Any) -> Fields:
    return tuple(_describe_value(value, (), {}))


def pick(value: Any, path: str) -> Any:
    """The value at a dotted path of keys, or None. A key may hold dots itself, and the longest one wins."""
    if not path:
        return value
    key = first_key(value, path) if isinstance(value, dict) else ""
    return pick(value[key], path[len(key) + 1 :]) if key else None


def open_npz(data: bytes) -> Picker:
    """Decodes each key alone, so a pickle that is refused raises only for those who ask for it."""
    layout = npz.layout_of(data)
    files: dict[str, npy.Buffer] = {}

    def at(path: str) -> Any:
        if layout and (found := layout.value(data, path)) is not None:
            return found
        if not files:
            files.update(npz.bodies(data))
        key = first_key(files, path)
        return pick(npz.value_of(files[key]), path[len(key) + 1 :]) if key else None

    return at


def first_key(keys: Container[str], path: str) -> str:
    while path and path not in keys:
        path = path.rpartition(".")[0]
    return path
