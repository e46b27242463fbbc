"""The one place that decides how a member is decoded, and what the schema says of it. Its ending decides."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..errors import DecodeError, LimitError, MissingError
from ..formats import images, npy, npz
from ..formats.schema import MOST_FIELDS, UNREADABLE, Field, Path

Kind = tuple[Field, ...]
PICKLE = "pickle"


def _text_decoder(parse: Callable[[str], Any], what: str, encoding: str) -> Callable[[bytes], Any]:
    def decode(data: bytes) -> Any:
        try:
            return parse(data.decode(encoding))
        except (ValueError, RecursionError) as error:
            raise DecodeError(f"it is not {what} ({str(error)[:200]})") from None

    return decode


def _integer(text: str) -> int:
    if not -(1 << 63) <= (value := int(text)) < 1 << 63:
        raise ValueError("it is too large for 64 bits")
    return value


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(images.FORMATS, images.decode),
    "exr": images.decode_exr,
    "npz": npz.loads,
    "npy": npy.loads,
    "json": _text_decoder(json.loads, "JSON in UTF-8", "utf-8-sig"),
    "txt": _text_decoder(str, "UTF-8 text", "utf-8"),
    "cls": _text_decoder(_integer, "a whole number", "utf-8-sig"),
}


def decoder(ending: str) -> Callable[[bytes], Any]:
    """The function from a member's bytes to its value. An unknown ending stays bytes."""
    return _DECODERS.get(ending, bytes)


def describe(ending: str, data: bytes) -> Kind:
    """The dtype and shape of each value in a member, mostly from its headers."""
    try:
        if ending in images.FORMATS:
            return (((), *images.describe(data)),)
        if ending == "npz":
            return _describe_npz(data)
        if ending == "npy":
            return tuple(_describe_npy(data, ()))
        if ending == "cls" and data.isdigit() and len(data) < 19:
            return (((), "int", ()),)
        if ending == "exr":
            return (((), "exr", ()),)  # The same with and without OpenEXR, so that the manifest is too.
        return tuple(_describe_value(decoder(ending)(data), (), {}))
    except (DecodeError, LimitError, MissingError):
        return (((), UNREADABLE, ()),)


_npz_kinds: dict[object, Kind] = {}


def _describe_npz(data: bytes) -> Kind:
    layout = npz.layout_of(data)
    if kind := _npz_kinds.get(layout):
        return kind
    fields: list[Field] = [((), "dict", ())]
    for key, body in npz.bodies(data).items():
        fields += _describe_npy(body, (key,)) if body[:6] == npy.MAGIC else [((key,), "bytes", ())]
    if layout is not None:
        if len(_npz_kinds) > 256:
            _npz_kinds.clear()
        _npz_kinds[layout] = tuple(fields)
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
        for key, item in value.items() if isinstance(value, dict) else ((None, item) for item in value):
            if len(fields) >= MOST_FIELDS:
                break
            _describe_value(item, (*path, key), fields, seen)
    return fields
