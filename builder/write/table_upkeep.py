"""Keeping the table current: which parts a change leaves alone, and which it writes."""

import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from ..errors import DamagedError, MissingError
from ..format.manifest import CoveredShard, Entry, Manifest, TablePart, folder_of
from ..format.versions import ListedFile, Manifests
from ..shards.indexed_shard import IndexedShard
from ..shards.table import parts
from ..shards.table.parts import PartReader, ShardRows
from ..storage import local
from ..storage.store import Store
from ..storage.workers import Runner
from . import table_rows
from .targets.target import Head, NewFile, Uploader

# A query costs three requests for each part, and a change to one shard rewrites that shard's part.
MOST_SHARDS = 128
MOST_BYTES = 64 << 20
_SMALL_BYTES = 256 << 10  # A part of this size is rewritten sooner than another is begun.
_MOST_IN_MEMORY = 128 << 20


class WaitingRows:
    """The rows of shards that have not landed yet. Past a limit, they wait on the disk."""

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
        for shard, result in runner.run(table_rows.serialized_rows_of, lacking, "Making the table"):
            self.add(shard.entry, result())

    def size(self, entry: Entry) -> int:
        return self._spans.get(CoveredShard.of(entry), (0, 0))[1]

    def get(self, entry: Entry) -> pa.Table | None:
        if CoveredShard.of(entry) not in self._spans:
            return None
        start, size = self._spans[CoveredShard.of(entry)]
        self._file.seek(start)
        return table_rows.deserialized(self._file.read(size))


def with_tables(
    version: Manifests, head: Head, waiting: WaitingRows, upload: Uploader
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
        return ShardRows(entry, table_rows.rows_of(IndexedShard(store, folder, entry)) if rows is None else rows)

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
