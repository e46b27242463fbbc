"""`export-rec`: one column of a shard set as a RecordIO set, without recompressing."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..codecs import images
from ..codecs.registry import codec_for
from ..errors import ConflictError, UsageError, abbreviate, warn
from ..format import schema as schemas
from ..format.recordio import Record
from ..naming import matching
from ..read import decoding, fetching
from ..read.reader import ShardReader
from ..rows.locations import Fetch
from ..rows.row_table import Location, RowTable
from ..rows.skipping import Skipper
from ..storage.local import PathLike, local_folder
from ..storage.source import Source
from .rec_builders import RecBuilder, RecFiles, stored_label


def export_rec(
    source: PathLike | Source | ShardReader,
    dest: PathLike,
    sequential: bool = False,
    column: str | None = None,
    split: str = "train",
    replace: bool = False,
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    storage_options: dict[str, Any] | None = None,
) -> int:
    """Write train.rec, train.idx and property into `dest`, and return the number of images.

    An image's label is its pose's label, or else its pose id. Poses with one label make one identity.
    """
    access: dict[str, Any] = {"revision": revision, "token": token, "storage_options": storage_options}
    whole = source if isinstance(source, ShardReader) else ShardReader(source, split, **access)
    table = whole.row_table
    if {"views", "frames"} & set(table.fixed) or any(each.computed or each.inside for each in table.columns.values()):
        raise UsageError("export_rec copies stored images, so it needs a reader of plain view rows.")
    if not replace and os.path.lexists(earlier := os.path.join(local_folder(dest), "train.rec")):
        raise ConflictError(f"{earlier} exists. Export into another folder, or pass --replace.")
    schema = {name: whole.schema[each.stored] for name, each in table.columns.items()}
    pictures = sorted(
        (
            name
            for name in schema
            if any(each == "bin" or codec_for(each).feature == "image" for each in schema[name]["endings"])
        ),
        key=matching.rank,
    )
    if column is None and (not pictures or (len(pictures) > 1 and matching.rank(pictures[0])[0])):
        raise UsageError(f"Say with --column which of {abbreviate(list(schema), 20)} holds the images.")
    column = column or pictures[0]
    if column not in schema:
        raise UsageError(f"There is no column {column!r}. The columns are {abbreviate(list(schema), 20)}.")
    label, reader = schemas.label_column(table.queryable), _Files(table, (column, *["record"] * sequential))
    if rest := [name for name in schema if name not in (column, label, "record")]:
        warn(f"A record holds one file, so {abbreviate(rest, 20)} stay behind. {column} is exported.")
    labels = whole.labels() if label else [None] * len(table)
    height, width = schemas.image_size({column: schema[column]}) or _first_size(reader, column)
    if sequential:
        with RecFiles(dest, (height, width)) as files:
            for position, (row, each) in enumerate(zip(reader.rows(range(len(table))), labels, strict=True)):
                ids = json.loads(row.get("record") or "{}")
                value = stored_label(_label(row, each, label))
                files.write(
                    [(ids.get("key", position), Record(value, ids.get("id", position), ids.get("id2", 0), row[column]))]
                )
        return len(table)
    keys = (table.locate(number, 0, ()).row for number in range(len(table)))
    identities = [_label(row, each, label) for row, each in zip(keys, labels, strict=True)]
    if not all(isinstance(each, int) for each in identities):
        raise UsageError("The grouped layout needs whole numbers as labels. Export with --sequential.")
    with RecBuilder(dest, (height, width)) as builder:
        for identity, numbers in itertools.groupby(
            np.argsort(identities, kind="stable").tolist(), identities.__getitem__
        ):
            builder.add(identity, [row[column] for row in reader.rows(numbers)])
    return len(table)


def _label(row: dict[str, Any], label: Any, column: str | None) -> Any:
    if label is None and (column or "pose_id" not in row):
        raise UsageError(f"{row['key']} has no label, and a record needs one.")
    return row["pose_id"] if label is None else label


class _Files(NamedTuple):
    """The bytes of some columns, of which every row must have the first."""

    table: RowTable
    columns: tuple[str, ...]

    def rows(self, numbers: Iterable[int]) -> Iterator[dict[str, Any]]:
        def as_bytes(location: Location, fetch: Fetch) -> dict[str, Any]:
            return decoding.row(location, fetch, lambda member, *_: fetch(member.shard, member.number))

        for _, row in Skipper("error").good(fetching.in_order(self.table, numbers, 0, self.columns), as_bytes):
            if row[self.columns[0]] is None:
                raise UsageError(f"{row['key']} has no {self.columns[0]}, so nothing was exported.")
            yield row


def _first_size(reader: _Files, column: str) -> tuple[int, ...]:
    """`property` has room for one size only."""
    data = next(reader.rows([0]))[column]
    return images.describe(data)[1][:2] if data and images.extension_of(data) else (112, 112)
