"""The features that plain `datasets.load_dataset` needs for the webdataset layout. It drops what is not declared."""

import itertools
from typing import Any

from ...codecs.registry import codec_for, holds_images
from ...format import arrow_types, layouts
from ...format import schema as schemas
from ...format.arrow_types import Trouble, Type
from ...format.schema import Schema

EMPTY_KEY = "_empty"
_GREY_OF_PILLOW = ("uint16", "int32", "float32")


def declared(schema: Schema, plain: bool, flat: bool) -> list[dict[str, Any]]:
    """As a card's `dataset_info.features` spells them. Where no plain loader can read, they are those of our rows."""
    if plain:
        return _yaml(_types(schema, []))["struct"]
    types: dict[str, Type] = {"key": "string"} | ({} if flat else {"pose_id": "int64", "view": "string"})
    for name, column in schema.items():
        types[name] = "image" if holds_images(column) else arrow_types.type_of(name, column["fields"], [])
    return _yaml(types)["struct"]


def troubles(schema: Schema) -> list[Trouble]:
    found: list[Trouble] = []
    _types(schema, found)
    return list(dict.fromkeys(found))


def column_names(name: str, column: schemas.Column) -> list[str]:
    """What plain readers call a column: one name for each extension, and another where a pose's views share it."""
    return [layouts.webdataset_field(name, *form) for form in _forms(column)]


def _forms(column: schemas.Column) -> list[tuple[str, bool]]:
    sharing = []
    if column["shared"] > 0:
        sharing.append(True)
    if not schemas.is_shared(column):
        sharing.append(False)
    return list(itertools.product(column["endings"], sharing))


def differences(schema: Schema) -> list[tuple[str, str]]:
    """Where plain `datasets` gives other values than pose-shards does: each field, and what happens to it."""
    found = [(trouble.field, f"fails or is changed: {trouble.cause}") for trouble in troubles(schema)]
    for name, column in schema.items():
        if holds_images(column):
            found += [(name, text) for text in _image_differences(column)]
        if "exr" in column["endings"]:
            found.append((name, "comes as the bytes of the EXR file"))
        parents = {tuple(field["path"][:-1]) for field in column["fields"] if field["path"]}
        for field in column["fields"]:
            if field["dtype"] == "dict" and tuple(field["path"]) not in parents:
                found.append((schemas.field_name(name, field["path"]), f"is empty, and gains the key {EMPTY_KEY}"))
    return found


def _image_differences(column: schemas.Column) -> list[str]:
    found = []
    for field in column["fields"]:
        has_channels = len(field["min_shape"]) > 2
        if has_channels and field["dtype"] == "uint16":
            found.append("has 16-bit colour, which Pillow cuts to 8 bits")
        elif field["dtype"] not in ("bool", "uint8") and (has_channels or field["dtype"] not in _GREY_OF_PILLOW):
            found.append(f"has {field['dtype']} pixels, which Pillow cannot give exactly")
    if {"jpg", "jpeg"} & set(column["endings"]):
        found.append("is turned by its EXIF orientation, if it has one")
    return found


def _types(schema: Schema, found: list[Trouble]) -> dict[str, Type]:
    types: dict[str, Type] = {}
    for name, column in schema.items():
        for extension, shared in _forms(column):
            kind: Type = "binary" if extension == "exr" else codec_for(extension).feature
            if kind == "member":
                kind = arrow_types.type_of(name, _fields_of(column, extension), found)
            types[layouts.webdataset_field(name, extension, shared)] = kind
    return types | {"__key__": "string", "__url__": "string"}


def _fields_of(column: schemas.Column, extension: str) -> list[dict[str, Any]]:
    """In a column that mixes extensions, the dicts are those of the npz files. A JSON file can hold anything."""
    if len(column["endings"]) == 1 or extension == "json":
        return list(column["fields"])
    dicts = [field for field in column["fields"] if field["path"] or field["dtype"] == "dict"]
    return dicts if extension == "npz" else [field for field in column["fields"] if field not in dicts]


def _yaml(kind: Type) -> dict[str, Any]:
    if isinstance(kind, str):
        return {"dtype": kind}
    if isinstance(kind, dict):
        kind = kind or {EMPTY_KEY: "null"}  # Parquet, which the Hub converts to, cannot hold a struct with no fields.
        return {"struct": [{"name": name, **_yaml(inner)} for name, inner in kind.items()]}
    inner = _yaml(kind[0])
    return {"list": inner.get("dtype") or inner.get("struct") or inner}
