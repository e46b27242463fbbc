"""What the schema says of a file: the path, dtype and shape of each value in it."""

from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

import numpy as np

from . import npy, npz

Path = tuple[str | None, ...]  # The keys that lead to a value. None stands for the items of a list.
Field = tuple[Path, str, tuple[int, ...]]
Fields = tuple[Field, ...]
Picker = Callable[[str], Any]  # Gives the value at a dotted path inside one file, or None.

PICKLE, UNREADABLE = "pickle", "unreadable"
MOST_FIELDS = 1000  # Keys that differ in every sample must not grow the manifest without end.
_DEEPEST_PATH = 32
_MOST_KNOWN_LAYOUTS = 256

_known_npz: dict[object, Fields] = {}


def of_npz(data: bytes) -> Fields:
    layout = npz.layout_of(data)
    known = _known_npz.get(layout)
    if known:
        return known
    fields: list[Field] = [((), "dict", ())]
    files = npz.bodies(data)
    pickled = {key for key, body in files.items() if body[:6] == npy.MAGIC and npy.header(body).dtype.hasobject}
    values = npz.decoded(files)[0] if pickled else {}
    for key, body in files.items():
        if key in pickled:
            fields += [((key,), PICKLE, ()), *of_value(values[key], (key,))]
        elif body[:6] == npy.MAGIC:
            fields += _describe_npy(body, (key,))
        else:
            fields.append(((key,), "bytes", ()))
    if layout is not None:
        if len(_known_npz) > _MOST_KNOWN_LAYOUTS:
            _known_npz.clear()
        _known_npz[layout] = tuple(fields)
    return tuple(fields)


def _describe_npy(data: npy.Buffer, path: Path) -> Iterator[Field]:
    header = npy.header(data)
    if header.dtype.hasobject:
        yield path, PICKLE, ()
        yield from of_value(npy.loads(data), path)
    else:
        yield path, _dtype_name(header.dtype), header.shape


def _dtype_name(dtype: np.dtype) -> str:
    return "str" if dtype.kind == "U" else str(dtype)


def of_npy(data: bytes) -> Fields:
    return tuple(_describe_npy(data, ()))


def of_value(value: Any, path: Path = ()) -> Fields:
    fields: dict[Field, None] = {}
    _add_fields(value, path, fields, set())
    return tuple(fields)


def _add_fields(value: Any, path: Path, fields: dict[Field, None], entered: set[int]) -> None:
    if isinstance(value, (np.ndarray, np.generic)):
        fields[path, _dtype_name(value.dtype), value.shape] = None
        return
    if isinstance(value, dict) and not all(isinstance(key, str) for key in value):
        fields[path, "object", ()] = None
        return
    fields[path, "null" if value is None else type(value).__name__, ()] = None
    if not isinstance(value, (dict, list)) or len(path) >= _DEEPEST_PATH:
        return
    visit = hash((id(value), path))  # A pickle can hold one list many times over, so each is entered once for a path.
    if visit in entered:
        return
    entered.add(visit)
    for key, item in _items(value):
        if len(fields) >= MOST_FIELDS:
            break
        _add_fields(item, (*path, key), fields, entered)


def _items(container: dict[str, Any] | list[Any]) -> Iterable[tuple[str | None, Any]]:
    if isinstance(container, dict):
        return container.items()
    types = dict.fromkeys(map(type, container))
    if {int, float}.issuperset(types):
        container = [number_type() for number_type in types]  # One number stands for all of its type.
    return ((None, item) for item in container)


def pick(value: Any, path: str) -> Any:
    """The value at a dotted path of keys, or None. A key may hold dots itself, and the longest one wins.

    A path that leads through a list of dicts, such as one for each person, gives a list.
    """
    if not path:
        return value
    if is_list_of_records(value):
        return [pick(item, path) for item in value]
    key = first_key(value, path) if isinstance(value, dict) else ""
    return pick(value[key], path[len(key) + 1 :]) if key else None


def is_list_of_records(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def open_npz(data: bytes) -> Picker:
    """Decodes each key alone, so a pickle that is refused raises only for those who ask for it."""
    layout = npz.layout_of(data)
    files: dict[str, npy.Buffer] = {}

    def at(path: str) -> Any:
        value = layout.value(data, path) if layout else None
        if value is not None:
            return value
        if not files:
            files.update(npz.bodies(data))
        key = first_key(files, path)
        return pick(npz.value_of(files[key]), path[len(key) + 1 :]) if key else None

    return at


def first_key(keys: Container[str], path: str) -> str:
    """The longest start of a dotted path that is one of the keys, or ""."""
    while path and path not in keys:
        path = path.rpartition(".")[0]
    return path
