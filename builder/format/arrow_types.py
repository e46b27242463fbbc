"""A schema's fields in the standard types of Arrow and `datasets`, and what those types cannot hold."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from . import schema as schemas

Type = Any  # The name of a value type, a list with the type of its items, or a dict of types.

PICKLED, BIG_ENDIAN = "pickled", "big-endian"
_PYTHON = {"int": "int64", "float": "float64", "str": "string", "bytes": "binary"}


class Trouble(NamedTuple):
    field: str
    cause: str

    def __str__(self) -> str:
        return f"{self.field} ({self.cause})"


def type_of(name: str, fields: Sequence[dict[str, Any]], troubles: list[Trouble]) -> Type:
    """The nearest type for these fields, whose paths start at `name`. Where it is not exact, `troubles` grows."""
    kinds = {(field["dtype"], len(field["min_shape"])) for field in fields if not field["path"]}
    if ("pickle", 0) in kinds:
        troubles.append(Trouble(name, PICKLED))
    kinds -= {("pickle", 0), ("null", 0), (schemas.UNREADABLE, 0)}
    dtypes, ranks = {dtype for dtype, _ in kinds}, {rank for _, rank in kinds}
    if len(ranks) > 1 or (len(dtypes) > 1 and dtypes != {"int", "float"}):
        troubles.append(Trouble(name, "ranks differ" if len(ranks) > 1 else "dtypes differ"))
    if schemas.may_be_incomplete({"fields": fields}):
        troubles.append(Trouble(name, "too many keys"))
    inner: dict[str | None, list[dict[str, Any]]] = {}
    for field in fields:
        if field["path"]:
            inner.setdefault(field["path"][0], []).append({**field, "path": field["path"][1:]})
    if "dict" in dtypes:
        return {key: type_of(f"{name}.{key}", each, troubles) for key, each in inner.items() if key is not None}
    if "list" in dtypes:
        return [type_of(f"{name}[]", inner.get(None, []), troubles)]
    found: Type = _value_type(name, sorted(dtypes), troubles) if dtypes else "null"
    for _ in range(max(ranks, default=0)):
        found = [found]
    return found


def _value_type(name: str, dtypes: list[str], troubles: list[Trouble]) -> str:
    names = ["binary" if dtype.startswith("|S") else _PYTHON.get(dtype, dtype) for dtype in dtypes]
    if "string" in names or "binary" in names:
        return "binary" if "binary" in names else "string"
    if any(dtype.startswith(">") for dtype in names):
        troubles.append(Trouble(name, BIG_ENDIAN))
    try:
        widest = np.result_type(*names)
    except TypeError:
        widest = np.dtype(object)
    if widest.kind not in "biuf" or widest.itemsize > 8:
        troubles.append(Trouble(name, " or ".join(dtypes)[:60]))
        return "binary"
    return widest.name
