"""Keeping the table current: which parts a change leaves alone, and which it writes."""

import functools
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from ..codecs.fields import pick
from ..codecs.registry import codec_for
from ..errors import DamagedError, DecodeError, LimitError, MissingError
from ..format.manifest import CoveredShard, Entry, Manifest, TablePart, folder_of
from ..format.versions import ListedFile, Manifests
from ..read import fetching
from ..shards.frame_shard import as_read
from ..shards.indexed_shard import IndexedShard
from ..shards.shard import Shard
from ..shards.snapshot import Snapshot
from ..shards.table import fields, parts, values
from ..shards.table.parts import PartReader, ShardRows
from ..storage import local
from ..storage.store import NewFile, Store
from ..storage.workers import Runner
from .targets.target import Uploader

# A query costs three requests for each part, and a change to one shard rewrites that shard's part.
MOST_SHARDS = 128
MOST_BYTES = 64 << 20
_SMALL_BYTES = 256 << 10  # A part of this size is rewritten sooner than another is begun.
_MOST_IN_MEMORY = 128 << 20


class WaitingRows:
    """The rows of shards that are not committed yet. Past a limit, they wait on the disk."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY)  # noqa: SIM115
        self._spans: dict[CoveredShard, tuple[int, int]] = {}
        weakref.finalize(self, self._file.close)

    def add(self, entry: Entry, data: bytes) -> None:
        with local.writing(tempfile.gettempdir()):
            self._spans[CoveredShard.of(entry)] = self._file.seek(0, os.SEEK_END), len(data)
            self._file.write(data)

    def add_from_tars(self, shards: Sequence[IndexedShard], runner: Runner) -> None:
        lacking = [shard for shard in shards if CoveredShard.of(shard.entry) not in self._spans]
        for shard, result in runner.run(serialized_rows_of, lacking, "Making the table"):
            self.add(shard.entry, result())

    def add_uncovered(self, version: Manifests, shards: Sequence[IndexedShard], runner: Runner) -> None:
        """Add the rows of those `shards` that `version` lists, and that no part of its table has."""
        wanted = {entry.sha256 for manifest in version.values() for entry in uncovered(manifest)}
        self.add_from_tars([shard for shard in shards if shard.sha256 in wanted], runner)

    def size(self, entry: Entry) -> int:
        return self._spans.get(CoveredShard.of(entry), (0, 0))[1]

    def get(self, entry: Entry) -> pa.Table | None:
        if CoveredShard.of(entry) not in self._spans:
            return None
        start, size = self._spans[CoveredShard.of(entry)]
        self._file.seek(start)
        return deserialized(self._file.read(size))


def with_tables(
    version: Manifests, head: Snapshot, waiting: WaitingRows, upload: Uploader
) -> tuple[dict[str, Manifest], list[NewFile]]:
    """`version` with a current table in each split, and the new parts. It starts from the tables that it lists."""
    version = dict(version)
    files = []
    for split in version:
        folder = folder_of(split)

        def send(part: TablePart, data: bytes, folder: str = folder) -> None:
            files.extend(upload([NewFile(ListedFile(folder, part.name, part.sha256, part.bytes), part.bytes, data)]))

        table = _updated_table(version[split], head.store, folder, waiting, send)
        version[split] = replace(version[split], table=table)
    return version, files


def uncovered(manifest: Manifest) -> list[Entry]:
    """The shards that no part has the rows of."""
    covered = {shard for part in manifest.table or () for shard in part.shards}
    return [entry for entry in manifest.shards if CoveredShard.of(entry) not in covered]


def _updated_table(
    manifest: Manifest, store: Store, folder: str, waiting: WaitingRows, send: Callable[[TablePart, bytes], None]
) -> tuple[TablePart, ...]:
    """A shard's rows come from its present part, or from `waiting`, or from its tar. New parts go to `send`."""
    table = manifest.table or ()
    entries = {CoveredShard.of(entry): entry for entry in manifest.shards}
    order = {shard: position for position, shard in enumerate(entries)}
    kept = [part for part in table if entries.keys() >= set(part.shards)]
    outdated = [part for part in table if part not in kept]
    new_entries = uncovered(manifest)
    if not outdated and not new_entries:
        return tuple(table)

    def from_tar(entry: Entry) -> ShardRows:
        rows = waiting.get(entry)
        return ShardRows(entry, rows_of(IndexedShard(store, folder, entry)) if rows is None else rows)

    def from_part(part: TablePart) -> list[ShardRows]:
        ranges = {shard: rows for shard, rows in parts.row_ranges(part).items() if shard in entries}
        try:
            whole = PartReader(store, folder, part).read(part.columns) if ranges else None
        except (DamagedError, MissingError):
            whole = None
        if whole is None:
            return [from_tar(entries[shard]) for shard in ranges]
        return [ShardRows(entries[shard], whole.slice(rows.start, len(rows))) for shard, rows in ranges.items()]

    def write(shards: list[ShardRows]) -> None:
        if shards:
            part, data = parts.dumps(sorted(shards, key=lambda shard: order[CoveredShard.of(shard.entry)]))
            send(part, data)
            written.append(part)

    written: list[TablePart] = []
    small = _absorbed(kept, new_entries, waiting)
    for part in outdated:
        # What is left of a large part stays by itself, so that the next change to the same shard is cheap.
        if part.bytes > _SMALL_BYTES:
            write(from_part(part))
        else:
            small.append(part)

    def remaining() -> Iterator[ShardRows]:
        for part in sorted(small, key=lambda part: min(order.get(shard, len(order)) for shard in part.shards)):
            yield from from_part(part)
        yield from map(from_tar, new_entries)

    for group in _groups(remaining(), manifest):
        write(group)
    result = [part for part in kept if part not in small] + written
    return tuple(sorted(result, key=lambda part: order[part.shards[0]]))


def _absorbed(kept: list[TablePart], new_entries: list[Entry], waiting: WaitingRows) -> list[TablePart]:
    """The last parts, if they are no larger than the new rows. So many small appends still leave few parts."""
    absorbed: list[TablePart] = []
    shards = len(new_entries)
    rows = sum(entry.rows for entry in new_entries)
    size = sum(map(waiting.size, new_entries))
    for part in reversed(kept if new_entries else []):
        part_rows = sum(shard.rows for shard in part.shards)
        is_cheap = part.bytes <= _SMALL_BYTES or part_rows <= rows
        if not is_cheap or shards + len(part.shards) > MOST_SHARDS or size + part.bytes > MOST_BYTES:
            break
        absorbed.append(part)
        shards += len(part.shards)
        rows += part_rows
        size += part.bytes
    return absorbed


def _groups(shards: Iterator[ShardRows], manifest: Manifest) -> Iterator[list[ShardRows]]:
    group: list[ShardRows] = []
    size = 0
    for shard in shards:
        # An append most often goes into the last shard, so that one does not join a large part until it is full.
        has_room = shard.entry is manifest.shards[-1] and shard.entry.poses < (manifest.poses_per_shard or 0)
        is_full = len(group) == MOST_SHARDS or size + shard.rows.nbytes > MOST_BYTES
        if group and (is_full or (has_room and size > _SMALL_BYTES)):
            yield group
            group, size = [], 0
        group.append(shard)
        size += shard.rows.nbytes
    yield group


def rows_of(shard: Shard) -> pa.Table:
    shard = as_read(shard)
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
