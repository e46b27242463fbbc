"""A few fields of every row, decoded from the tars without the rest of the row."""

import functools
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ..codecs import fields as inside
from ..codecs import npy, registry
from ..storage.cache import SetCache
from . import decoding, fetching
from .decoding import OpenFiles
from .rows.columns import Column, resolve
from .rows.locations import Fetch, Location, Member, Row
from .rows.row_table import RowTable
from .rows.skipping import Skipper

_FRAME_NAME = re.compile(r"(?P<sequence>.+)/(?P<frame>[0-9]{1,18})", re.DOTALL)
_CACHED_ROWS = 4096
_ROWS_A_PROGRESS_STEP = 256

Rows = list[tuple[int, Row]]  # Rows, each after its number.


class Field(NamedTuple):
    name: str  # What the caller calls it.
    column: str
    path: str = ""  # Inside the column.
    part_of_name: str | None = None  # "sequence" or "frame", for a field that is taken from the pose's name.


def resolve_field(table: RowTable, name: str, field: str) -> Field:
    parts_of_name = ("sequence", "frame") if "name" in table.queryable else ()
    if field in table.fixed:
        return Field(name, field)
    if field in parts_of_name and field not in table.queryable:
        return Field(name, "name", part_of_name=field)
    return Field(name, *resolve(field, table.queryable, (*table.fixed, *parts_of_name)))


class TarScan:
    """One pass over a table for some fields."""

    def __init__(self, table: RowTable, fields: list[Field], epoch: int, skipper: Skipper) -> None:
        self._table = table
        self._epoch = epoch
        self._skipper = skipper
        self._fixed = table.fixed
        self._fields = [field for field in fields if not (field.name == field.column and field.name in table.fixed)]
        self._names = tuple(dict.fromkeys(field.column for field in self._fields if field.column not in table.fixed))
        self._inner_columns: dict[tuple[Column, str], Column] = {}

    def runs(self) -> Iterator[Rows]:
        """With a cache, each run is kept under the checksums of its members, so an append keeps the other runs."""
        cache = self._cache()
        if cache is None:
            scanned = self._scanned(range(len(self._table)))
            while run := list(itertools.islice(scanned, _ROWS_A_PROGRESS_STEP)):
                yield run
            return
        for first, end in itertools.pairwise(self._table.shard_starts().tolist()):
            for start in range(first, end, _CACHED_ROWS):
                yield self._cached_run(range(start, min(start + _CACHED_ROWS, end)), cache)

    def _scanned(self, numbers: range) -> Iterator[tuple[int, Row]]:
        return self._skipper.good(fetching.in_order(self._table, numbers, self._epoch, self._names), self._pick)

    def _pick(self, location: Location, fetch: Fetch) -> Row:
        cells = location.row
        if location.steps:
            cells = decoding.row(location, fetch, functools.partial(self._value, ""))
        files: OpenFiles = {}
        row = {name: cells[name] for name in self._fixed}
        for name, column, path, part in self._fields:
            cell = cells[column]
            # After a step, a list may also be the decoded value of a single file.
            if type(cell) is list and column not in self._fixed and self._table.queryable[column].many:
                value = [self._value(path, item, fetch, files) for item in cell]
            else:
                value = self._value(path, cell, fetch, files)
            row[name] = part_of_name(value, part) if part else value
        return row

    def _value(self, path: str, cell: Any, fetch: Fetch, files: OpenFiles) -> Any:
        if type(cell) is not Member:
            return inside.pick(cell, path)
        shard, number, column = cell
        if (column, path) not in self._inner_columns:
            self._inner_columns[column, path] = column.at(path)
        return decoding.value(Member(shard, number, self._inner_columns[column, path]), fetch, files)

    def _cache(self) -> SetCache | None:
        """Values of users' own decoders are never cached, since nothing tells when those have changed."""
        caches = [stored.source.store.cache for stored in self._table.sets]
        if not self._names or not all(caches):
            return None
        if any(self._table.queryable[name].has_own_decoders for name in self._names):
            return None
        return caches[0]

    def _cached_run(self, numbers: range, cache: SetCache) -> Rows:
        table = self._table
        if not all(
            isinstance(location, Location) for _, location, _ in fetching.in_order(table, numbers, self._epoch, ())
        ):
            return list(self._scanned(numbers))
        locations = [table.locate(number, self._epoch, self._names) for number in numbers]
        if any(location.steps for location in locations):
            return list(self._scanned(numbers))

        cells = [_cache_mark(cell) for location in locations for cell in location.row.values()]
        digest = xxhash.xxh3_128_hexdigest(ascii((cells, self._fields, registry.decoder_version())).encode())
        keys = {field.name: f"{digest} {position}" for position, field in enumerate(self._fields)}
        entries = {name: cache.get(key) for name, key in keys.items()}
        if all(entry is not None for entry in entries.values()):
            cached = [{name: location.row[name] for name in self._fixed} for location in locations]
            for name, entry in entries.items():
                for row, value in zip(cached, _loads(entry), strict=True):
                    row[name] = value
            return list(zip(numbers, cached, strict=True))

        run = list(self._scanned(numbers))
        if len(run) == len(numbers):
            for name, key in keys.items():
                data = _dumps([row[name] for _, row in run])
                if data:
                    cache.put(key, data)
        return run


def part_of_name(name: Any, part: str) -> str | int | None:
    if isinstance(name, list):
        return part_of_name(name[0], part)  # A clip goes by its first frame.
    match = _FRAME_NAME.fullmatch(name) if isinstance(name, str) else None
    if match is None:
        return None
    return int(match["frame"]) if part == "frame" else match["sequence"]


def _cache_mark(cell: Any) -> Any:
    """Something that prints the same only for cells with the same value."""
    if type(cell) is Member:
        place = "" if cell.shard.index.checked else cell.shard.label  # Only a checksum names bytes across sets.
        return place, cell.shard.content_key(cell.number), cell.column.inside, decoding.codec_of(cell).name
    if type(cell) is list:
        return list(map(_cache_mark, cell))
    if isinstance(cell, np.ndarray):
        return cell.dtype.str, cell.shape, cell.tobytes()
    return cell


def _dumps(column: list[Any]) -> bytes | None:
    """Arrays of one dtype and shape as one npy file, and plain scalars as JSON. Other values are not cached."""
    if all(type(value) is np.ndarray and value.dtype.kind in "biufc" and value.dtype.isnative for value in column):
        is_uniform = len({(value.dtype, value.shape) for value in column}) == 1
        return npy.dumps(np.stack(column)) if is_uniform else None
    if set(map(type, column)) <= {str, int, float, bool, type(None)}:
        return json.dumps(column).encode()
    return None


def _loads(entry: Any) -> list[Any]:
    if entry[:6] != npy.MAGIC:
        return list(json.loads(bytes(entry)))
    stacked = npy.loads(entry)
    return [stacked[position, ...] for position in range(len(stacked))]
