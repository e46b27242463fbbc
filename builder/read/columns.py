"""`columns=`: which columns a row has, under which names, and how far inside a member they reach."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..codecs import registry
from ..errors import UsageError, abbreviate
from ..format import schema as schemas
from ..format.schema import Schema
from ..naming.layouts import RESERVED
from ..shards.shard import DATA_FAULTS, Shard

Columns = Sequence[str] | Mapping[str, str] | None


@dataclass(frozen=True)
class Output:
    name: str
    column: str
    inside: str  # A path of keys, joined by dots, or "" for the whole member.
    shared: bool


def outputs_of(schema: Schema, columns: Columns, shards: Sequence[Shard]) -> tuple[Output, ...]:
    if columns is None:
        columns = list(schema)
    wanted = (
        columns
        if isinstance(columns, Mapping)
        else {n: n for n in ([columns] if isinstance(columns, str) else columns)}
    )
    outputs = []
    for name, path in wanted.items():
        if name in RESERVED and name == path and name not in schema:
            continue
        if name in RESERVED and name not in schema:
            raise UsageError(f"A column cannot be called {name!r}: rows already have that.")
        fitting = [column for column in schema if path == column or path.startswith(column + ".")]
        if not fitting:
            raise UsageError(f"There is no column {path!r}. The columns are {abbreviate(list(schema), 20)}.")
        column = max(fitting, key=len)
        output = Output(name, column, path[len(column) + 1 :], schemas.is_shared(schema[column]))
        if output.inside and not _is_anywhere(output, schema[column], shards):
            keys = list(dict.fromkeys(field["path"][0] for field in schema[column]["fields"] if field["path"]))
            known = f" Its keys are {abbreviate(keys, 20)}." if keys else ""
            raise UsageError(f"No {column} has the key {output.inside!r}.{known}")
        outputs.append(output)
    return tuple(outputs)


def fields_inside(column: schemas.Column, inside: str) -> list[dict[str, Any]]:
    """The schema's fields at and below a path of keys, with paths that start there."""
    return [
        {**field, "path": field["path"][depth:]}
        for field in column["fields"]
        for depth in range(len(field["path"]) + 1)
        if ".".join(map(str, field["path"][:depth])) == inside
    ]


def _is_anywhere(output: Output, column: schemas.Column, shards: Sequence[Shard]) -> bool:
    """A mistyped key must not give a column of None."""
    if column["fields"]:
        opaque = len(column["fields"]) >= schemas.MOST_FIELDS or any(
            f["dtype"] in ("object", "exr") for f in column["fields"]
        )
        return opaque or bool(fields_inside(column, output.inside))
    # Only headers were scanned. Nearly always the first member settles it.
    faulty = False
    for shard in shards:
        index = shard.index
        if output.column in index.columns:
            for member in index.column(output.column):
                try:
                    decode = registry.codec_for(index.extensions[index.extension_of[member]]).decode
                    if member >= 0 and dig(decode(shard.read(member)), output.inside) is not None:
                        return True
                except DATA_FAULTS:
                    faulty = True  # Reading the row will name the fault.
    return faulty


def dig(value: Any, path: str) -> Any:
    """The value at a path of keys, or None. A key may hold dots itself, and the longest one wins."""
    if not path:
        return value
    if isinstance(value, dict):
        key = path
        while key:
            if key in value:
                return dig(value[key], path[len(key) + 1 :])
            key = key.rpartition(".")[0]
    return None
