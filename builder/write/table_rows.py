"""The rows of the table for one shard, decoded from its tar in the same way as a reader decodes them."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa

from ..codecs.fields import pick
from ..codecs.registry import codec_for
from ..errors import DecodeError, LimitError
from ..read import fetching
from ..shards.shard import Shard
from ..shards.table import fields, values


def rows_of(shard: Shard) -> pa.Table:
    columns = [(pa.field(name, column.type), column) for name, column in _row_columns(shard).items()]
    if fields.NAME not in shard.schema:
        columns.append((pa.field(fields.NAME, pa.string()), pa.nulls(shard.count(False), pa.string())))
    for name, found in _small_values(shard).items():
        column = values.to_column(name, found)
        if column:
            columns.append(column)
    columns.sort(key=lambda column: _position(column[0].name))
    return pa.Table.from_arrays([array for _, array in columns], schema=pa.schema(field for field, _ in columns))


def _position(name: str) -> int:
    first = ("key", "pose_id", "view", fields.NAME, "shard")
    return first.index(name) if name in first else len(first)


def _row_columns(shard: Shard) -> dict[str, pa.Array]:
    index = shard.index
    views = [index.views[view] for view in index.view_of]
    columns = {"shard": pa.repeat(shard.name, len(views))}
    if index.flat:
        return columns | {"key": pa.array(views, pa.string())}
    keys = [f"pose_{pose:06d}/{view}" for pose, view in zip(index.pose_of, views, strict=True)]
    return columns | {
        "key": pa.array(keys, pa.string()),
        "pose_id": pa.array(np.asarray(index.pose_of)),
        "view": pa.array(views, pa.string()),
    }


def _small_values(shard: Shard) -> dict[str, list[Any]]:
    """For each field whose values are all small, its value in each row."""
    index = shard.index
    paths = fields.candidates(shard.schema)
    members = {column: index.column(column).tolist() for column in paths}
    column_of = {member: column for column in paths for member in members[column] if member >= 0}
    by_member: dict[str, dict[str, dict[int, Any]]] = {column: {path: {} for path in paths[column]} for column in paths}
    for member, fetch in fetching.members(shard, sorted(column_of)):
        by_path = by_member[column_of[member]]
        if not by_path:
            continue
        try:
            _decode_into(by_path, member, fetch(shard, member), index.extensions[index.extension_of[member]])
        except (DecodeError, LimitError):
            by_path.clear()  # A query reads this column from the tar, and meets the fault there.
    return {
        fields.field_name(column, path): [found.get(member) for member in members[column]]
        for column, by_path in by_member.items()
        for path, found in by_path.items()
    }


def _decode_into(by_path: dict[str, dict[int, Any]], member: int, data: bytes, extension: str) -> None:
    """Note a member's value at each path, and give up a path whose value is too large or cannot be decoded."""
    codec = codec_for(extension)
    value_at = codec.opener(data) if codec.opener else functools.partial(pick, codec.decode(data))
    for path in list(by_path):
        try:
            value = value_at(path) if path else codec.decode(data)
            fits = values.is_small(value)
        except (DecodeError, LimitError, RecursionError):
            fits = False
        if fits:
            by_path[path][member] = value
        else:
            del by_path[path]


def serialized_rows_of(shard: Shard) -> bytes:
    """For the way from a worker to the process that writes the parts."""
    rows = rows_of(shard)
    shard.release()
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows)
    return bytes(sink.getvalue().to_pybytes())


def deserialized(data: bytes) -> pa.Table:
    return pa.ipc.open_stream(data).read_all()
