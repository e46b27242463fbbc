"""One Parquet file of the table: writing it, and reading single columns of it, checked. See docs/format.md."""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from ...errors import DamagedError, MissingError, SetupError
from ...format import manifest as manifests
from ...format import versions
from ...format.manifest import CoveredShard, Entry, TablePart
from ...storage.file import File
from ...storage.store import Store
from . import fields, values

FOLDER = "table/"
_WIDEST_GAP = 256 << 10  # Between two columns that one request fetches.


class ShardRows(NamedTuple):
    """The rows of the table for one shard."""

    entry: Entry
    rows: pa.Table


def dumps(shards: Sequence[ShardRows]) -> tuple[TablePart, bytes]:
    """A part with the rows of these shards, and its record for the manifest."""
    covered = tuple(CoveredShard.of(shard.entry) for shard in shards)
    table = _concatenated(shards)
    shard_hashes = json.dumps({shard.name: shard.sha256 for shard in covered})
    sink = pa.BufferOutputStream()
    pq.write_table(
        table.replace_schema_metadata({"pose_shards.shards": shard_hashes}),
        sink,
        row_group_size=len(table),  # So each field is one range of bytes.
        compression="snappy",
        use_dictionary=[field.name for field in table.schema if _is_dictionary_encoded(field)],
    )
    data = sink.getvalue().to_pybytes()
    metadata = pq.read_metadata(pa.BufferReader(data))
    spans = _column_spans(metadata)
    footer_bytes = metadata.serialized_size + 8  # Its length and Parquet's mark follow it.
    sha256 = hashlib.sha256(data).hexdigest()
    view = memoryview(data)
    part = TablePart(
        name=f"{FOLDER}{manifests.stem(covered[0].name)}.{sha256[:16]}.parquet",
        bytes=len(data),
        sha256=sha256,
        footer_bytes=footer_bytes,
        footer_checksum=xxhash.xxh3_64_hexdigest(view[-footer_bytes:]),
        columns={name: xxhash.xxh3_64_hexdigest(view[start:end]) for name, (start, end) in spans.items()},
        shards=covered,
    )
    return part, data


def _concatenated(shards: Sequence[ShardRows]) -> pa.Table:
    """Join the rows of the shards, without the fields that one column cannot hold for all of them."""
    by_name = [dict(zip(shard.rows.column_names, shard.rows.columns, strict=True)) for shard in shards]
    kept_fields = _common_fields(shards)
    columns = []
    for field in kept_fields:
        chunks = []
        for shard, own in zip(shards, by_name, strict=True):
            column = own.get(field.name)
            if column is None or pa.types.is_null(column.type):
                chunks.append(pa.nulls(len(shard.rows), field.type))
            elif column.type == field.type:
                chunks += column.chunks
            else:  # Its lists are empty. pyarrow cannot cast all such lists.
                chunks.append(pa.array(column.to_pylist(), field.type))
        columns.append(pa.chunked_array(chunks, field.type))
    return pa.Table.from_arrays(columns, schema=pa.schema(kept_fields))


def _common_fields(shards: Sequence[ShardRows]) -> list[pa.Field]:
    """Leave a field out if the shards hold it in different types, or if one has values that its rows leave out."""
    common: dict[str, pa.Field | None] = {}
    for shard in shards:
        for field in shard.rows.schema:
            known = common.get(field.name, field)
            common[field.name] = None if known is None else values.common_field(known, field)
    for shard in shards:
        absent = common.keys() - set(shard.rows.column_names)
        if absent:
            known_fields = fields.KnownFields(shard.entry.as_read().schema)
            common |= {name: None for name in absent if not known_fields.lacks(name)}
    return [field for field in common.values() if field is not None]


def _column_spans(metadata: pq.FileMetaData) -> dict[str, tuple[int, int]]:
    """Every field has one column chunk, since a part has one row group and no struct."""
    spans = {}
    for number, name in enumerate(metadata.schema.to_arrow_schema().names):
        chunk = metadata.row_group(0).column(number)
        start = chunk.dictionary_page_offset if chunk.has_dictionary_page else chunk.data_page_offset
        spans[name] = start, start + chunk.total_compressed_size
    return spans


class PartReader:
    """Fetches the footer once, and then only the columns that are asked for. A set's cache keeps both."""

    def __init__(self, store: Store, folder: str, part: TablePart) -> None:
        self.part = part
        self.label = store.label(folder + part.name)
        self._store = store
        self._paths = folder + part.name, folder + versions.kept_name(part.sha256)
        self._cache = None if store.local else store.cache
        self._file: File | None = None
        start = part.bytes - part.footer_bytes
        [footer] = self._checked_ranges({"its footer": (start, part.bytes, part.footer_checksum)}).values()
        self._metadata = pq.read_metadata(pa.BufferReader(b"PAR1" + footer))
        self._spans = _column_spans(self._metadata)

    def open(self) -> File:
        """The part is among the kept files if a later version has replaced it."""
        if self._file is not None:
            return self._file
        for path in self._paths:
            try:
                file = self._store.open(path)
                size = file.size
            except SetupError:
                raise
            except MissingError:
                continue
            if size != self.part.bytes:
                raise DamagedError(f"{self.label} has {size:,} bytes, and the manifest says {self.part.bytes:,}.")
            if not self._store.local:  # A remote file holds no descriptor, and knows its address.
                self._file = file
            return file
        raise MissingError(f"{self.label} is missing.")

    def _checked_ranges(self, ranges: Mapping[str, tuple[int, int, str]]) -> dict[str, bytes]:
        """Each range is given by its start, its end and its checksum, under the words for it in a message."""
        found = {}
        for what, (_, _, checksum) in ranges.items():
            cached = self._cache.get(f"table {checksum}") if self._cache else None
            if cached is not None:
                found[what] = bytes(cached)
        lacking = {what: span for what, span in ranges.items() if what not in found}
        for first, last in _merged_spans((start, end) for start, end, _ in lacking.values()):
            data = self.open().read(first, last - first)
            for what, (start, end, checksum) in lacking.items():
                if first <= start < last:
                    found[what] = data[start - first : end - first]
                    if xxhash.xxh3_64_hexdigest(found[what]) != checksum:
                        raise DamagedError(f"{self.label} is damaged in {what}.")
                    if self._cache:
                        self._cache.put(f"table {checksum}", found[what])
        return found

    def column_bytes(self, name: str) -> int:
        start, end = self._spans[name]
        return end - start

    def read(self, names: Collection[str], keep_dictionaries: bool = False) -> pa.Table:
        """With `keep_dictionaries`, text comes as its distinct values and an index for each row, which is faster."""
        ranges = {f"the column {name}": (*self._spans[name], self.part.columns[name]) for name in names}
        # Pages of memory that are never written cost nothing, so this is only as large as the columns.
        sparse = np.zeros(self.part.bytes, np.uint8)
        for what, data in self._checked_ranges(ranges).items():
            start, end, _ = ranges[what]
            sparse[start:end] = np.frombuffer(data, np.uint8)
        schema = self._metadata.schema.to_arrow_schema()
        encoded = [name for name in names if keep_dictionaries and _is_dictionary_encoded(schema.field(name))]
        try:
            file = pq.ParquetFile(
                pa.BufferReader(pa.py_buffer(sparse)), metadata=self._metadata, read_dictionary=encoded
            )
            return file.read(list(names), use_threads=False)
        except (pa.ArrowException, OSError) as error:
            raise DamagedError(f"{self.label} cannot be read by pyarrow {pa.__version__} ({error}).") from None


def _is_dictionary_encoded(field: pa.Field) -> bool:
    """Only text, since a dictionary of floats may take 0.0 and -0.0, or two kinds of NaN, for one value."""
    return pa.types.is_string(field.type) and field.name != "key"


def _merged_spans(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if merged and start - merged[-1][1] <= _WIDEST_GAP:
            merged[-1] = merged[-1][0], end
        else:
            merged.append((start, end))
    return merged


def row_ranges(part: TablePart) -> dict[CoveredShard, range]:
    """Where the rows of each shard are in a part."""
    ranges = {}
    start = 0
    for shard in part.shards:
        ranges[shard] = range(start, start + shard.rows)
        start += shard.rows
    return ranges
