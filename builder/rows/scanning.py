"""A few fields of every row, read without the rest of the row."""

import functools
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from ..codecs import fields as inside
from ..codecs import npy, registry
from ..errors import UsageError
from ..read import decoding, fetching
from ..read.decoding import Fetch, OpenFiles, Skipper
from ..storage.cache import SetCache
from .columns import Column, resolve
from .row_table import Location, Member, Row, RowTable

_FRAME_NAME = re.compile(r"(.+)/([0-9]{1,18})", re.DOTALL)
_CACHED_ROWS = 4096


def rows(table: RowTable, fields: Mapping[str, str], skipper: Skipper) -> Iterator[tuple[int, Row]]:
    """Each row's number, and the row with just these fields, by the names given. Bad rows go to the skipper."""
    from tqdm import tqdm

    picker = _Picker(table, fields)
    hidden = sys.stderr is None or not sys.stderr.isatty()
    with tqdm(total=len(table), desc="Scanning", unit="row", delay=0.5, disable=hidden) as bar:
        for found in _cached(table, picker, skipper):
            bar.update(len(found))
            yield from found
    skipper.report()


def values(table: RowTable, fields: Sequence[str], skipper: Skipper) -> tuple[np.ndarray, dict[str, list[Any]]]:
    """The numbers of the rows that can be read, and each field's values in those rows."""
    indexed = {field: found for field in fields if (found := table.from_index(field)) is not None}
    scanned: dict[str, list[Any]] = {field: [] for field in fields if field not in indexed}
    numbers = []
    for number, row in rows(table, {field: field for field in scanned}, skipper) if scanned else ():
        numbers.append(number)
        for field, column in scanned.items():
            column.append(row[field])
    kept = np.array(numbers, np.int64) if scanned else np.arange(len(table))
    for field, column in scanned.items():
        # Where the schema lists no keys, only the data can show that a field is mistyped.
        if "." in field and field not in table.queryable and column and all(value is None for value in column):
            name, _ = resolve(field, table.queryable)
            if not table.queryable[name].fields:
                raise UsageError(f"There is no field {field!r}: no {name} has that key.")
    return kept, {field: indexed[field][kept].tolist() if field in indexed else scanned[field] for field in fields}


class _Picker:
    def __init__(self, table: RowTable, fields: Mapping[str, str]) -> None:
        named = ("sequence", "frame") if "name" in table.queryable else ()
        self.fields: list[tuple[str, str, str, int]] = []  # The name, the column, the path, and the part of a name.
        for name, field in fields.items():
            if field in table.fixed:
                self.fields.append((name, field, "", 0))
            elif field in named and field not in table.queryable:
                self.fields.append((name, "name", "", 1 + named.index(field)))
            else:
                self.fields.append((name, *resolve(field, table.queryable, (*table.fixed, *named)), 0))
        self.names = tuple(dict.fromkeys(column for _, column, _, _ in self.fields if column not in table.fixed))
        self._fixed = table.fixed
        self._columns: dict[tuple[Column, str], Column] = {}

    def __call__(self, location: Location, fetch: Fetch) -> Row:
        cells, value = location.row, self._value
        if location.steps:
            cells = decoding.row(location, fetch, functools.partial(value, ""))
        files: OpenFiles = {}
        row = {name: cells[name] for name in self._fixed}
        for name, column, path, part in self.fields:
            cell = cells[column]
            many = type(cell) is list and (not location.steps or type(location.row.get(column)) is list)
            found = [value(path, each, fetch, files) for each in cell] if many else value(path, cell, fetch, files)
            row[name] = _part_of_name(found, part) if part else found
        return row

    def _value(self, path: str, cell: Any, fetch: Fetch, files: OpenFiles) -> Any:
        if type(cell) is not Member:
            return inside.pick(cell, path)
        shard, number, whole = cell
        column = self._columns.get((whole, path)) or self._columns.setdefault((whole, path), whole.at(path))
        return decoding.value(Member(shard, number, column), fetch, files)


def _part_of_name(name: Any, part: int) -> Any:
    if isinstance(name, list):
        return _part_of_name(name[0], part)  # A clip goes by its first frame.
    found = _FRAME_NAME.fullmatch(name) if isinstance(name, str) else None
    return found and (found[1] if part == 1 else int(found[2]))


def _cached(table: RowTable, picker: _Picker, skipper: Skipper) -> Iterator[list[tuple[int, Row]]]:
    """Runs of rows. With a cache, each run is kept under the checksums of its members, so an append keeps the rest."""

    def scanned(numbers: range) -> Iterator[tuple[int, Row]]:
        return skipper.good(fetching.in_order(table, numbers, 0, picker.names), picker)

    caches = [each.source.store.cache for each in table.sets]
    if not (picker.names and all(caches)) or any(table.queryable[name].has_own_decoders for name in picker.names):
        found = scanned(range(len(table)))
        yield from iter(lambda: list(itertools.islice(found, 256)), [])
        return
    for first, end in itertools.pairwise(table.shard_starts().tolist()):
        for start in range(first, end, _CACHED_ROWS):
            yield _cached_run(table, picker, range(start, min(start + _CACHED_ROWS, end)), scanned, caches[0])


def _cached_run(
    table: RowTable,
    picker: _Picker,
    numbers: range,
    scanned: Callable[[range], Iterator[tuple[int, Row]]],
    cache: SetCache,
) -> list[tuple[int, Row]]:
    located = [location for _, location, _ in fetching.in_order(table, numbers, 0, ())]
    if not all(isinstance(each, Location) for each in located):
        return list(scanned(numbers))
    locations = [table.locate(number, 0, picker.names) for number in numbers]
    if any(each.steps for each in locations):
        return list(scanned(numbers))
    marks = [_marks(cell) for each in locations for cell in each.row.values()]
    key = xxhash.xxh3_128_hexdigest(ascii((marks, picker.fields, registry.decoder_version())).encode())
    entries = [cache.get(f"{key} {at}") for at in range(len(picker.fields))]
    if all(entry is not None for entry in entries):
        columns = {name: _loads(entry) for (name, *_), entry in zip(picker.fields, entries, strict=True)}
        return [
            (
                number,
                {name: each.row[name] for name in table.fixed} | {name: column[at] for name, column in columns.items()},
            )
            for at, (number, each) in enumerate(zip(numbers, locations, strict=True))
        ]
    found = list(scanned(numbers))
    for at, (name, *_) in enumerate(picker.fields if len(found) == len(numbers) else ()):
        if data := _dumps([row[name] for _, row in found]):
            cache.put(f"{key} {at}", data)
    return found


def _marks(cell: Any) -> Any:
    if type(cell) is Member:
        return cell.shard.content_key(cell.number), cell.column.inside, decoding.codec_of(cell).name
    return list(map(_marks, cell)) if type(cell) is list else cell.tobytes() if isinstance(cell, np.ndarray) else cell


def _dumps(column: list[Any]) -> bytes | None:
    """Arrays of one dtype and shape as one npy file, and plain scalars as JSON. Other values are not cached."""
    if all(type(value) is np.ndarray and value.dtype.kind in "biufc" and value.dtype.isnative for value in column):
        return npy.dumps(np.stack(column)) if len({(value.dtype, value.shape) for value in column}) == 1 else None
    return json.dumps(column).encode() if set(map(type, column)) <= {str, int, float, bool, type(None)} else None


def _loads(entry: Any) -> list[Any]:
    if entry[:6] != npy.MAGIC:
        return list(json.loads(bytes(entry)))
    stacked = npy.loads(entry)
    return [stacked[at, ...] for at in range(len(stacked))]
