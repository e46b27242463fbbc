"""The features that plain `datasets.load_dataset` needs for the webdataset layout. It drops what is not declared."""

from typing import Any

from ..codecs.registry import codec_for, holds_images
from ..format import arrow_types
from ..format import schema as schemas
from ..format.arrow_types import Trouble, Type
from ..format.schema import Schema
from ..naming import layouts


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


def _types(schema: Schema, found: list[Trouble]) -> dict[str, Type]:
    types: dict[str, Type] = {}
    for name, column in schema.items():
        forms = [True] * (column["shared"] > 0) + [False] * (not schemas.is_shared(column))
        for extension in column["endings"]:
            kind: Type = "binary" if extension == "exr" else codec_for(extension).feature
            if kind == "member":
                # Of a column that mixes extensions, only an npz, a JSON file or a pickle can be a dict.
                mixed = len(column["endings"]) > 1 and extension != "json"
                fields = [
                    f
                    for f in column["fields"]
                    if not mixed or (bool(f["path"]) or f["dtype"] == "dict") == (extension == "npz")
                ]
                kind = arrow_types.type_of(name, fields, found)
            types |= {layouts.webdataset_field(name, extension, shared): kind for shared in forms}
    return types | {"__key__": "string", "__url__": "string"}


def _yaml(kind: Type) -> dict[str, Any]:
    if isinstance(kind, str):
        return {"dtype": kind}
    if isinstance(kind, dict):
        return {"struct": [{"name": name, **_yaml(inner)} for name, inner in kind.items()]}
    inner = _yaml(kind[0])
    return {"list": inner.get("dtype") or inner.get("struct") or inner}
